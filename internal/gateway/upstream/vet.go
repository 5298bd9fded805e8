package upstream

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const maxAttempts = 4 // addresses tried for one connection

var (
	sharedRange = netip.MustParsePrefix("100.64.0.0/10")
	nat64Range  = netip.MustParsePrefix("64:ff9b::/96")
)

// vettedAddrs returns the addresses of t that may be dialled, best first: at least one.
func (c *Client) vettedAddrs(ctx context.Context, t policy.Target) ([]netip.Addr, error) {
	fixed, pinned := c.config.Rules.Current().Hosts[t.Host]
	if !pinned {
		fixed, _ = netip.ParseAddr(t.Host) // invalid for a name
	}
	found := []netip.Addr{fixed}
	if !fixed.IsValid() {
		if err := c.pass(); err != nil { // a name carries data too
			return nil, err
		}
		var err error
		if found, err = c.resolve(ctx, t.Host); err != nil {
			return nil, failure(fmt.Sprintf("cannot resolve %s: %s", t.Host, describe(err)))
		}
	}
	var v4, v6 []netip.Addr
	refusal := failure(t.Host + " has no address")
	for _, addr := range found {
		addr = addr.Unmap()
		switch d := c.vet(t, addr, pinned); {
		case !d.Allowed:
			refusal = &Error{Rule: d.Rule, Reason: d.Reason, Denied: true}
		case addr.Is4():
			v4 = append(v4, addr)
		default:
			v6 = append(v6, addr)
		}
	}
	// IPv4 goes first, since a broken IPv6 route is common and costs a time-out.
	addrs := slices.Concat(v4[:min(len(v4), maxAttempts-min(len(v6), 1))], v6)
	if len(addrs) == 0 {
		return nil, refusal
	}
	return addrs[:min(len(addrs), maxAttempts)], nil
}

// vet adds to the policy what it cannot know: a public address of this machine leads
// to its own services just as loopback does.
func (c *Client) vet(t policy.Target, addr netip.Addr, pinned bool) policy.Decision {
	network := c.config.Rules.Current()
	d := network.DecideAddress(t, addr, pinned)
	guarded := !addr.IsGlobalUnicast() || addr.IsPrivate() || sharedRange.Contains(addr) // by the policy
	if !d.Allowed || pinned || guarded {
		return d
	}
	own, err := c.isOwn(addr)
	if err != nil {
		return policy.Decision{Rule: record.RuleAddress, Reason: "cannot list this machine's addresses: " + err.Error()}
	}
	if !own {
		return d
	}
	if t.Host == addr.String() {
		// A rule that covers neither neighbour names this very address.
		covers := func(other netip.Addr) bool {
			return network.DecideConnect(policy.Target{Host: other.String(), Port: t.Port}).Rule == d.Rule
		}
		if !covers(addr.Prev()) && !covers(addr.Next()) {
			return d
		}
	}
	return policy.Decision{Rule: record.RuleAddress, Reason: fmt.Sprintf(
		"%s leads to %s, an address of this machine; that takes a network.hosts entry, or a rule and a request for just that address", t.Host, addr)}
}

func (c *Client) isOwn(addr netip.Addr) (bool, error) {
	if nat64Range.Contains(addr) {
		addr, _ = netip.AddrFromSlice(addr.AsSlice()[12:])
	}
	own, err := c.interfaceAddrs()
	return slices.ContainsFunc(own, func(a net.Addr) bool {
		subnet, ok := a.(*net.IPNet)
		return ok && subnet.IP.Equal(addr.AsSlice())
	}), err
}
