package policy

import (
	"fmt"
	"maps"
	"slices"
)

// ceiling is one file's ceiling.network. Nothing that it leaves out is open, whatever allows it.
type ceiling struct {
	id     string
	rules  *Network // only allow rules
	marked bool     // it is cut down to its trusted rules
}

// shareCeiling is one file's ceiling.read or ceiling.write.
type shareCeiling struct {
	id       string
	writable bool
	paths    []string // resolved
}

func (l *loader) readCeiling(f field) {
	shares := func(writable bool) func(field) {
		return func(f field) {
			c := shareCeiling{id: f.ruleID(), writable: writable}
			each(func(f field) {
				if p, ok := f.path(l.workspace); ok {
					c.paths = append(c.paths, l.resolve(p).path)
				}
			})(f)
			l.policy.shareCeilings = append(l.policy.shareCeilings, c)
		}
	}
	names := func(to map[string]string) func(field) {
		return each(func(f field) {
			if name, ok := f.choice(lockNames); ok {
				to[name] = f.ruleID()
			}
		})
	}
	f.object(readers{"network": l.readNetworkCeiling, "read": shares(false), "write": shares(true), "locked": names(l.locked), "unlocked": names(l.unlocked)})
	for _, name := range lockNames {
		if l.locked[name] != "" && l.unlocked[name] != "" {
			f.failf("keep one of the two", "%s is both locked and unlocked", name)
		}
	}
}

func (l *loader) readNetworkCeiling(f field) {
	n, c := l.policy.Network, ceiling{id: f.ruleID(), rules: new(Network)}
	l.policy.Network = c.rules // for readRule to add to
	each(func(f field) {
		if rate, ok := f.lookup("rate"); ok {
			rate.failf("put rate on a rule of network.allow, which no other allow lifts", "a ceiling has no rate")
		}
		l.readRule(f, &netRule{id: f.ruleID()})
	})(f)
	l.policy.Network, n.ceilings = n, append(n.ceilings, c)
}

func (c ceiling) trusts() bool {
	return slices.ContainsFunc(c.rules.allow, func(r *netRule) bool { return r.trusted })
}

// trustedCeilings returns the ceilings that hold under the sensitive mark. One with no trusted rule has no say in trust.
func (n *Network) trustedCeilings() []ceiling {
	all := slices.Clone(n.ceilings)
	for i, c := range all {
		if c.trusts() {
			all[i] = ceiling{c.id, &Network{allow: slices.DeleteFunc(slices.Clone(c.rules.allow), func(r *netRule) bool { return !r.trusted })}, true}
		}
	}
	return all
}

func (c ceiling) denial(why string) Decision {
	if c.marked {
		return Decision{Rule: c.id, Reason: "the sandbox has opened a sensitive file, and this is beyond the trusted rules of the ceiling, where " + why}
	}
	return Decision{Rule: c.id, Reason: "this is beyond the ceiling, where " + why}
}

// capped turns an allowance into a denial, unless decide finds it within each ceiling.
func (n *Network) capped(d Decision, decide func(rules *Network) Decision) Decision {
	if !d.Allowed {
		return d
	}
	for _, c := range n.ceilings {
		if above := decide(c.rules); !above.Allowed {
			return c.denial(above.Reason)
		}
	}
	return d
}

// capRequest lets a ceiling that would pass the bytes unread pass the requests in them too.
func (n *Network) capRequest(d Decision, req Request) Decision {
	return n.capped(d, func(rules *Network) Decision {
		bytes := ProtocolHTTP
		if req.TLS {
			bytes = ProtocolTLS
		}
		if unread := rules.enforceStream(req.Target, bytes); unread.Allowed {
			return unread
		}
		return rules.enforceRequest(req)
	})
}

// capProtocols leaves out what a ceiling would not carry, and returns the last ceiling that has.
func (n *Network) capProtocols(names []string, t Target) (_ []string, by *ceiling) {
	for i, c := range n.ceilings {
		listed, before := c.rules.listedProtocols(t), len(names)
		names = slices.DeleteFunc(names, func(name string) bool {
			return !slices.Contains(listed, name) && !slices.Contains(listed, ProtocolTCP) && (name != ProtocolHTTPS || !slices.Contains(listed, ProtocolTLS))
		})
		if len(names) < before {
			by = &n.ceilings[i]
		}
	}
	return names, by
}

// capRemote is for a host that a model's provider would reach.
func (n *Network) capRemote(host string, subdomains bool) Decision {
	return n.capped(Decision{Allowed: true}, func(rules *Network) Decision {
		covers := func(host string) bool {
			return slices.ContainsFunc(rules.allow, func(r *netRule) bool { return !r.testsRequests() && r.coversHost(host, literalAddr(host)) })
		}
		if subdomains && covers(host) {
			host = "*." + host
		}
		if covers(host) {
			return Decision{Allowed: true}
		}
		return byDefault("no rule allows all of %s", host)
	})
}

// checkCeilings refuses a rule of zariba allow of which a ceiling would leave nothing.
func (n *Network) checkCeilings(hostport string, r *netRule) error {
	host := r.host
	if r.cidr.IsValid() {
		host = r.cidr.Addr().String()
	}
	for _, c := range n.ceilings {
		if !slices.ContainsFunc(c.rules.allow, func(above *netRule) bool {
			return (above.coversHost(host, literalAddr(host)) || r.host != "" && above.host != "" && matchName(r.host, above.host)) &&
				r.anyScheme(func(port uint16, _ bool) bool { return above.reaches(Target{Port: port}) })
		}) {
			return hinted("the ceiling must list it first", "%s stays closed: it is beyond %s", hostport, c.id)
		}
	}
	return nil
}

// checkShares holds the shares that have been read so far to the ceilings. A share that may be written may be read.
func (l *loader) checkShares(ceilings []shareCeiling) {
	for _, s := range l.shares {
		for _, c := range ceilings {
			paths := c.paths
			for _, other := range ceilings {
				if !c.writable && other.writable && other.id[:len(other.id)-len("write")] == c.id[:len(c.id)-len("read")] {
					paths = slices.Concat(paths, other.paths)
				}
			}
			if (s.writable || !c.writable) && !within(l.workspace, s.path) && !slices.ContainsFunc(paths, func(dir string) bool { return within(dir, s.path) }) {
				l.forbid(s.by, fmt.Sprintf("%s is beyond %s", s.written, c.id))
			}
		}
	}
}

func (d *description) ceilings() {
	d.section = "ceiling"
	for _, c := range d.Network.ceilings {
		for _, r := range c.rules.allow {
			if r.trusted {
				d.say(r.id, "rules may allow and trust %s", r)
			} else {
				d.say(r.id, "rules may allow %s", r)
			}
		}
		d.say(c.id, "deny everything else, whatever allows it")
	}
	for _, c := range d.shareCeilings {
		d.say(c.id, "outside the workspace, %s only within %q", map[bool]string{false: "share", true: "write"}[c.writable], c.paths)
	}
	for _, name := range slices.Sorted(maps.Keys(d.locks)) {
		d.say(d.locks[name], "lock %s for the policies below", name)
	}
}
