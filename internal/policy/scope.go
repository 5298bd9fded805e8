package policy

import (
	"net/netip"
	"slices"
	"strings"
)

const maxScope = 1024 // entries, over all files

// Scope names the targets that the sandbox is meant to test. It allows nothing.
type Scope []scopeEntry

// scopeEntry has one of peer, host and cidr.
type scopeEntry struct {
	id         string
	peer, host string
	cidr       netip.Prefix
	ports      portSet // nil for all, and for ICMP
}

// readScope takes a bare word for a range if it is one, for a host if it has a dot, and else for a peer.
func (l *loader) readScope(f field) {
	r, faults := new(netRule), len(l.errs)
	all := r.readers()
	if f.kind == kindMap {
		f.object(readers{"peer": all["peer"], "host": all["host"], "cidr": all["cidr"], "port": all["port"]})
	} else if text, ok := f.word(); ok && strings.Contains(text, "/") {
		all["cidr"](f)
	} else if ok && strings.ContainsAny(text, ".:") {
		all["host"](f)
	} else if ok {
		all["peer"](f)
	}
	switch named := len(slices.DeleteFunc([]string{"peer", "host", "cidr"}, func(key string) bool { return f.kind != kindMap || !f.has(key) })); {
	case len(l.errs) > faults:
	case f.kind == kindMap && named != 1:
		f.failf("write entries like web, lab.example.com, 10.0.0.0/24 or {host: lab.example.com, port: 22}", "a target has exactly one of peer, host and cidr")
	case len(l.policy.Scope) >= maxScope:
		f.failf("use wildcards or ranges", "more than %d targets in all", maxScope)
	default:
		l.policy.Scope = append(l.policy.Scope, scopeEntry{f.ruleID(), r.peer, r.host, r.cidr, r.ports})
	}
}

func (e scopeEntry) String() string {
	r := netRule{peer: e.peer, host: e.host, cidr: e.cidr}
	if e.ports == nil {
		return r.destinationWords()
	}
	return r.destinationWords() + " on " + e.ports.String()
}

func (d *description) scope() {
	d.section = "scope"
	for _, e := range d.Scope {
		d.say(e.id, "expect tests of %s", e)
	}
}

func (m merger) scope() {
	m.p.Scope = slices.Concat(m.up.Scope, slices.DeleteFunc(m.p.Scope, func(e scopeEntry) bool { return m.locked(lockScope, e.id) }))
}

// Peers returns the names that the scope has for peers, sorted.
func (s Scope) Peers() (names []string) {
	for _, e := range s {
		if e.peer != "" && e.peer != AnyPeer {
			names = append(names, e.peer)
		}
	}
	return asSet(names)
}

// InScope reports whether a port of a host outside the group is a target. Port 0 is in none that lists ports.
// A name is in a range only if network.hosts sends it there: what DNS says is not the policy's word.
func (p *Policy) InScope(host string, port uint16) bool {
	return p.hasTarget(host, func(e scopeEntry) bool { return e.ports == nil || e.ports.has(port) })
}

// NameInScope is InScope for whichever port.
func (p *Policy) NameInScope(host string) bool {
	return p.hasTarget(host, func(scopeEntry) bool { return true })
}

func (p *Policy) hasTarget(host string, test func(scopeEntry) bool) bool {
	if len(p.Scope) == 0 {
		return false
	}
	host, err := NormalizeHost(host)
	return err == nil && slices.ContainsFunc(p.Scope, func(e scopeEntry) bool {
		return test(e) && (e.host != "" && !literalAddr(host).IsValid() && matchName(e.host, host) || e.cidr.IsValid() && rangeAdmits(e.cidr, p.Network.knownAddr(host)))
	})
}

// Ports is some of the ports of a target, as pairs of the first and the last. Nil stands for all of them, and for ICMP.
type Ports [][2]uint16

// Has reports whether port is one of them.
func (ports Ports) Has(port uint16) bool {
	return ports == nil || slices.ContainsFunc(ports, func(r [2]uint16) bool { return r[0] <= port && port <= r[1] })
}

// Within returns the members that are targets, by service. AnyPeer stands for the rest of their subnet.
func (s Scope) Within(members []*Peer, subnet netip.Prefix) map[string]Ports {
	targets := map[string]Ports{}
	add := func(service string, e scopeEntry) {
		ports, known := targets[service]
		if e.ports == nil || known && ports == nil {
			targets[service] = nil
			return
		}
		for _, r := range e.ports {
			ports = append(ports, [2]uint16{r.first, r.last})
		}
		targets[service] = ports
	}
	for _, e := range s {
		if e.peer == AnyPeer || e.cidr == subnet {
			add(AnyPeer, e)
		}
		for _, p := range members {
			if e.peer != "" && p.Is(e.peer) || e.host != "" && slices.ContainsFunc(p.Names, func(name string) bool { return matchName(e.host, name) }) ||
				e.cidr.IsValid() && rangeAdmits(e.cidr, p.Addr) {
				add(p.Service, e)
			}
		}
	}
	return targets
}
