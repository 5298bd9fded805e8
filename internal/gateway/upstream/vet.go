package upstream

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const maxAttempts = 4 // addresses tried for one connection

var (
	sharedRange = netip.MustParsePrefix("100.64.0.0/10")
	nat64Range  = netip.MustParsePrefix("64:ff9b::/96")
)

// vettedAddrs returns the addresses of t that may be dialled, best first: at least one.
// Nothing is cached, so a name that has come to lead elsewhere is judged by where it leads now.
func (c *Client) vettedAddrs(ctx context.Context, network *policy.Network, t policy.Target) ([]netip.Addr, error) {
	found, err := c.addrsOf(ctx, network, t.Host)
	if err != nil {
		return nil, err
	}
	addrs, _, err := c.choose(network, t, found)
	return addrs, err
}

// choose is vettedAddrs for the addresses found. Clean says that none was refused.
func (c *Client) choose(network *policy.Network, t policy.Target, found []netip.Addr) (addrs []netip.Addr, clean bool, err error) {
	refusal, own := failure(t.Host+" has no address"), sync.OnceValues(c.interfaceAddrs)
	for _, addr := range found {
		if d := vet(network, t, addr.Unmap(), own); d.Allowed {
			addrs = append(addrs, addr)
		} else {
			refusal = denial(d)
		}
	}
	if len(addrs) == 0 {
		return nil, false, refusal
	}
	return inOrder(addrs), len(addrs) == len(found), nil
}

// inOrder picks the addresses to try, from each family in turn. IPv4 goes first, since
// a broken IPv6 route is common.
func inOrder(addrs []netip.Addr) (ordered []netip.Addr) {
	var v4, v6 []netip.Addr
	for _, addr := range addrs {
		if addr = addr.Unmap(); addr.Is4() {
			v4 = append(v4, addr)
		} else {
			v6 = append(v6, addr)
		}
	}
	for i := range maxAttempts {
		for _, family := range [][]netip.Addr{v4, v6} {
			if i < len(family) && len(ordered) < maxAttempts {
				ordered = append(ordered, family[i])
			}
		}
	}
	return ordered
}

// vet adds to the policy what it cannot know: a public address of this machine leads
// to its own services just as loopback does.
func vet(network *policy.Network, t policy.Target, addr netip.Addr, interfaceAddrs func() ([]net.Addr, error)) policy.Decision {
	pinned := network.Hosts[t.Host] == addr
	d := network.DecideAddress(t, addr, pinned)
	guarded := !addr.IsGlobalUnicast() || addr.IsPrivate() || sharedRange.Contains(addr) // by the policy
	if !d.Allowed || pinned || guarded {
		return d
	}
	own, err := isOwn(addr, interfaceAddrs)
	if err != nil {
		return policy.Decision{Rule: record.RuleAddress, Reason: "cannot list this machine's addresses: " + err.Error()}
	}
	if !own {
		return d
	}
	if t.Host == addr.String() && d.Rule != policy.LearnRule {
		// A rule that covers neither neighbour names this very address.
		covers := func(other netip.Addr) bool {
			return network.DecideConnect(policy.Target{Host: other.String(), Port: t.Port, Transport: t.Transport}).Rule == d.Rule
		}
		if !covers(addr.Prev()) && !covers(addr.Next()) {
			return d
		}
	}
	return policy.Decision{Rule: record.RuleAddress, Reason: fmt.Sprintf(
		"%s leads to %s, an address of this machine; that takes a network.hosts entry, or a rule and a request for just that address", t.Host, addr)}
}

func isOwn(addr netip.Addr, interfaceAddrs func() ([]net.Addr, error)) (bool, error) {
	if nat64Range.Contains(addr) {
		addr, _ = netip.AddrFromSlice(addr.AsSlice()[12:])
	}
	own, err := interfaceAddrs()
	return slices.ContainsFunc(own, func(a net.Addr) bool {
		subnet, ok := a.(*net.IPNet)
		return ok && subnet.IP.Equal(addr.AsSlice())
	}), err
}
