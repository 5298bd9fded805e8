package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// AnyPeer stands for every member of the group.
const AnyPeer = "*"

// SharedNetworkPrefix begins the Rule of an allowance that a Compose network gives. The network's name follows.
const SharedNetworkPrefix = "networks:"

const maxPeerName = 63

// Peer is a member of the sandbox's group.
type Peer struct {
	Service string
	Names   []string // the PeerKey of Service, and of each alias
	Addr    netip.Addr
	Network string // one that it shares with the sandbox, if there is any
}

// PeerKey returns the form in which the names of members are compared.
func PeerKey(name string) string { return strings.ToLower(name) }

// CheckPeerName reports whether a member may be called name, which must work in DNS and as the name of a file.
func CheckPeerName(name string) error {
	key := PeerKey(name)
	host, err := NormalizeHost(name)
	if err != nil || host != key || len(name) > maxPeerName || literalAddr(host).IsValid() || key == "localhost" || strings.ContainsAny(key[:1], "_-") {
		return hinted(fmt.Sprintf("use up to %d letters, digits, '_', '-' and '.', starting with a letter or digit, and neither an address nor localhost; the part after the last dot cannot be a number", maxPeerName),
			"%.80q cannot be the name of a service", name)
	}
	return nil
}

// Is reports whether name, a PeerKey or AnyPeer, means the peer.
func (p *Peer) Is(name string) bool { return name == AnyPeer || slices.Contains(p.Names, name) }

func (f field) peerName() string {
	name, ok := f.word()
	if !ok || name != AnyPeer && f.fail(CheckPeerName(name)) {
		return ""
	}
	return PeerKey(name)
}

// checkPeer refuses what a rule for a peer cannot do.
func (r *netRule) checkPeer() error {
	switch {
	case r.host != "" || r.cidr.IsValid():
		return hinted("write two rules", "a rule has one of host, cidr and peer")
	case r.protocol != "" && !isTransport(r.protocol) || r.testsRequests() || r.upgrades != nil:
		return hinted("narrow it by port, binaries, and tcp, udp or icmp", "what peers say to each other is not inspected")
	case r.protocol == ProtocolICMP && r.ports != nil:
		return hinted("remove port", "icmp has no ports")
	case r.trusted:
		return hinted("remove it: a peer that is sent sensitive data takes the mark, and keeps only its own trusted rules", "a peer cannot be trusted")
	case r.denies && r.rate != Rate{}:
		return hinted("put rate on the allow rule", "a deny rule has no rate")
	}
	return nil
}

func (r *netRule) peerWords() string {
	words := "the peer " + r.peer
	if r.peer == AnyPeer {
		words = "every peer"
	}
	return words
}

// opensPeer reports whether an allow rule is about the target's peer, transport and port. What it leaves out does not narrow it.
func (r *netRule) opensPeer(t Target) bool {
	return r.peer != "" && t.Peer.Is(r.peer) && (r.protocol == "" || r.protocol == t.transport()) &&
		(r.ports == nil || t.transport() != ProtocolICMP && r.ports.has(t.Port))
}

// coversPeer reports whether a deny rule is about the peer. One for its name as a host, for its address or for any host is too.
func (r *netRule) coversPeer(p *Peer) bool {
	if r.peer != "" {
		return p.Is(r.peer)
	}
	return slices.ContainsFunc(p.Names, func(name string) bool { return r.coversHost(name, p.Addr) })
}

// closesPeer reports whether a deny rule covers a flow whose bytes are of this protocol. One that depends on
// requests does whatever the flow holds, as none is read.
func (r *netRule) closesPeer(t Target, protocol string) bool {
	return r.coversPeer(t.Peer) && r.coversCaller(t.Caller) && (r.forbidsBytes(t, protocol) || r.testsRequests() && r.reaches(t))
}

// peerDenial returns what closes a flow between the sandbox and t.Peer, whichever of them has dialled t.Port.
// A hub's blocks are about the world outside, where the names and addresses of a group mean nothing.
func (n *Network) peerDenial(t Target, protocol string) (Decision, bool) {
	for _, r := range n.deny {
		if r.closesPeer(t, protocol) {
			d := r.decision()
			if r.testsRequests() {
				d.Reason += ", which cannot be checked between peers; keep that rule to other hosts"
			}
			return d, true
		}
	}
	return Decision{}, false
}

// peerAllowance returns the first rule that passes test, or else a network that the two share.
func (n *Network) peerAllowance(p *Peer, test func(*netRule) bool) Decision {
	if i := slices.IndexFunc(n.allow, test); i >= 0 {
		return n.allow[i].decision()
	}
	if p.Network == "" {
		return Decision{}
	}
	return Decision{Allowed: true, Rule: SharedNetworkPrefix + p.Network, Reason: p.Service + " is on the network " + p.Network + " too"}
}

// capPeer holds an allowance to the ceilings, which know nothing of networks.
func (n *Network) capPeer(d Decision, p *Peer, test func(*netRule) bool) Decision {
	return n.capped(d, func(rules *Network) Decision {
		if slices.ContainsFunc(rules.allow, test) {
			return Decision{Allowed: true}
		}
		return byDefault("no rule allows this of the peer %s", p.Service)
	})
}

// forPeers returns the rules that hold between peers. The sensitive mark closes none of them: it goes along.
func (n *Network) forPeers() *Network {
	if n.unmarked != nil {
		return n.unmarked
	}
	return n
}

// Marked reports whether the sandbox has sensitive data.
func (n *Network) Marked() bool { return n.unmarked != nil }

// decidePeer is DecideStream for a flow to a peer. Learn mode opens none.
func (n *Network) decidePeer(t Target, protocol string) Decision {
	n = n.forPeers()
	if d, denied := n.peerDenial(t, protocol); denied {
		return d
	}
	opens := func(r *netRule) bool { return r.opensPeer(t) && r.coversCaller(t.Caller) }
	d := n.peerAllowance(t.Peer, opens)
	if d.Allowed {
		return n.capPeer(n.withAsk(d, func(r *netRule) bool { return r.closesPeer(t, protocol) }), t.Peer, opens)
	}
	for _, r := range n.allow {
		if r.opensPeer(t) {
			return byDefault("no rule allows this flow: %s allows the peer %s only %s", r.id, t.Peer.Service, r.callerWords(t.Caller))
		} else if r.peer != "" && t.Peer.Is(r.peer) {
			d = byDefault("no rule allows this flow: %s allows the peer %s only %s", r.id, t.Peer.Service, r.portWords())
		}
	}
	if d.Rule == "" {
		return noWayTo(t.Peer)
	}
	return d
}

func noWayTo(p *Peer) Decision {
	return byDefault("no rule allows the peer %s, and it is on none of the sandbox's networks", p.Service)
}

// DecidePeerName is DecideName for a peer.
func (n *Network) DecidePeerName(p *Peer) Decision {
	n = n.forPeers()
	for _, r := range n.deny {
		if r.ports == nil && r.protocol == "" && !r.conditional() && r.coversPeer(p) {
			return r.decision()
		}
	}
	names := func(r *netRule) bool { return r.peer != "" && p.Is(r.peer) }
	d := n.peerAllowance(p, names)
	if d.Ask = false; !d.Allowed {
		return noWayTo(p)
	}
	return n.capPeer(d, p, names)
}

// DecideVisit says whether t.Peer, whose own policy allows that, may reach t.Port of the sandbox. The caller
// is the process that serves the port. A ceiling must list the peer, as answers are data that leave.
func (n *Network) DecideVisit(t Target) Decision {
	n = n.forPeers()
	if d, denied := n.peerDenial(t, ""); denied {
		return d
	}
	// The process that listens need not be the one that answers.
	if i := slices.IndexFunc(n.deny, func(r *netRule) bool { return r.id == BlockRule && r.binaries != nil }); i >= 0 {
		return n.deny[i].decision()
	}
	return n.capPeer(Decision{Allowed: true}, t.Peer, func(r *netRule) bool { return r.peer != "" && t.Peer.Is(r.peer) })
}

// Peers returns the names that the rules have for peers, sorted.
func (n *Network) Peers() (names []string) {
	for _, r := range slices.Concat(n.allow, n.deny) {
		if r.peer != "" && r.peer != AnyPeer {
			names = append(names, r.peer)
		}
	}
	return asSet(names)
}

// OnlyPeers reports whether no rule opens anything but peers.
func (n *Network) OnlyPeers() bool {
	return !n.learning && !slices.ContainsFunc(n.allow, func(r *netRule) bool { return r.peer == "" })
}
