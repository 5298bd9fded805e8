package policy

import (
	"cmp"
	"slices"
	"strings"
)

// listedProtocols is Protocols, whatever the mode.
func (n *Network) listedProtocols(t Target) []string {
	host, err := NormalizeHost(t.Host)
	if err != nil {
		return nil
	}
	addr := literalAddr(host)
	var names []string
	inspected := false
	for _, r := range n.allow {
		if !r.coversHost(host, addr) || !r.reaches(t) || !r.coversCaller(t.Caller) {
			continue
		}
		if !r.inspects() {
			names = appendNew(names, r.protocol)
			continue
		}
		inspected = true
		if r.coversScheme(t.Port, false) {
			names = appendNew(names, ProtocolHTTP)
		}
		if r.coversScheme(t.Port, true) {
			names = appendNew(names, ProtocolHTTPS)
		}
	}
	if !inspected || !slices.ContainsFunc(names, carriesHTTP) {
		return names
	}
	getsSecret := slices.ContainsFunc(n.secretHosts, func(pattern string) bool { return MatchHost(pattern, host) })
	if getsSecret && slices.Contains(names, ProtocolHTTPS) || n.needsInspection(host, t) != nil {
		names = slices.DeleteFunc(names, carriesHTTP)
	}
	return names
}

// DecideCaller is DecideConnect, but also denies a caller that the binaries of every rule for
// the target leave out. If one of those rules inspects, that is left to DecideRequest.
func (n *Network) DecideCaller(t Target) Decision {
	d := n.DecideConnect(t)
	host, err := NormalizeHost(t.Host)
	if err != nil || !d.Allowed {
		return d
	}
	if left, by := n.capProtocols(n.uncappedProtocols(t), t); by != nil && len(left) == 0 {
		return by.denial("no rule allows " + host + " over the same protocol, from this program")
	}
	addr, denial := literalAddr(host), d
	for _, r := range n.allow {
		if !r.coversHost(host, addr) || !r.reaches(t) {
			continue
		}
		if r.inspects() || r.coversCaller(t.Caller) {
			return d
		}
		denial = byDefault("no rule allows this flow: %s allows %s only %s", r.id, host, r.callerWords(t.Caller))
	}
	return denial
}

// carriesHTTP reports whether requests could pass unseen under an allow rule for protocol.
func carriesHTTP(protocol string) bool { return protocol == ProtocolTCP || protocol == ProtocolTLS }

// needsInspection returns a deny rule for the target that can only be applied to requests.
func (n *Network) needsInspection(host string, t Target) *netRule {
	known := n.knownAddr(host)
	for _, r := range n.deny {
		if r.testsRequests() && r.coversHost(host, known) && r.coversPort(t.Port) && r.coversCaller(t.Caller) {
			return r
		}
	}
	return nil
}

// DecideStream says whether a flow may pass uninspected. Protocol is what its bytes are, in lower
// case, or "" if that is unknown or the client has not spoken; ask again once it has.
// The address that the flow goes to still needs DecideAddress.
func (n *Network) DecideStream(t Target, protocol string) Decision {
	if t.Peer != nil {
		return n.decidePeer(t, protocol)
	}
	d := n.capped(n.decideStream(t, protocol), func(rules *Network) Decision { return rules.decideStream(t, protocol) })
	return n.blame(d, func(n *Network) Decision { return n.decideStream(t, protocol) })
}

func (n *Network) enforceStream(t Target, protocol string) Decision {
	host, err := NormalizeHost(t.Host)
	if err != nil {
		return byDefault("%v", err)
	}
	addr, known := literalAddr(host), n.knownAddr(host)
	for _, r := range n.deny {
		if !r.testsRequests() && r.coversHost(host, known) && r.forbidsBytes(t, protocol) && r.coversCaller(t.Caller) {
			d := r.decisionOn(host, known)
			if r.binaries != nil && !t.Caller.known() {
				d.Reason += "; the connecting process is unknown"
			}
			return d
		}
	}
	if d, denied := n.fleet.denies(host, known); denied {
		return d
	}
	var nearest, blocker *netRule
	for _, r := range n.allow {
		if !r.coversHost(host, addr) || !r.reaches(t) {
			continue
		}
		if !r.carries(protocol) || !r.coversCaller(t.Caller) {
			if nearest == nil || r.carries(protocol) {
				nearest = r
			}
			continue
		}
		// The first bytes do not settle what a tcp rule goes on to carry, so they do not count here.
		if carriesHTTP(r.protocol) || r.protocol == ProtocolUDP && (protocol == protocolQUIC || t.Port == 443) {
			if blocker = n.needsInspection(host, t); blocker != nil {
				continue
			}
		}
		return n.withStreamAsk(r.decision(), host, t, protocol)
	}
	switch {
	case blocker != nil:
		d := blocker.decisionOn(host, known)
		d.Reason += ", which cannot be checked on a flow that is not inspected; allow it as HTTP, or keep the deny rule to other hosts or ports"
		return d
	case nearest == nil:
		return n.blame(n.enforceConnect(t), func(n *Network) Decision { return n.enforceConnect(t) }) // a denial, as no allow rule reaches the target
	case nearest.carries(protocol):
		return byDefault("no rule allows this flow: %s allows %s only %s", nearest.id, host, nearest.callerWords(t.Caller))
	}
	what := cmp.Or(protocolWords(protocol), "an unknown protocol")
	if nearest.inspects() && (protocol == ProtocolHTTP || protocol == ProtocolTLS) {
		what = "uninspected " + what
	}
	return byDefault("no rule allows %s to port %d of %s: %s allows it only %s", what, t.Port, host, nearest.id, nearest.protocolAndPortWords())
}

// withStreamAsk is withAsk for a flow. Its requests stay unseen, so an ask rule for some of them is about all of it.
func (n *Network) withStreamAsk(d Decision, host string, t Target, protocol string) Decision {
	known := n.knownAddr(host)
	return n.withAsk(d, func(ask *netRule) bool {
		return ask.coversHost(host, known) && ask.coversCaller(t.Caller) &&
			(ask.forbidsBytes(t, protocol) || ask.testsRequests() && ask.coversPort(t.Port))
	})
}

// checkSecretsAreInspected refuses a secret that the gateway could never put into a request.
func (l *loader) checkSecretsAreInspected() {
	for _, s := range l.policy.Secrets {
		hosts := s.Hosts
		if s.OAuth != nil && !s.HasSource() { // the login is made from the sandbox, and its tokens must not reach it
			hosts = append(slices.Clone(hosts), s.OAuth.Host)
		}
		l.policy.Network.secretHosts = append(l.policy.Network.secretHosts, hosts...)
		for _, host := range hosts {
			if r := l.policy.Network.onlyUninspected(host); r != nil {
				l.report(at(position{file: l.policy.origins["secret "+s.Name]}, "", hinted(
					"allow the host with the protocol https, or remove it from the secret's hosts",
					"%s cannot reach %s: %s allows it only %s, which the gateway does not inspect", s.Name, host, r.id, r.portWords())))
			}
		}
	}
}

// onlyUninspected returns a rule that opens a host or wildcard uninspected, unless another opens it for HTTPS.
func (n *Network) onlyUninspected(pattern string) (found *netRule) {
	for _, r := range n.allow {
		switch overlaps := r.coversHost(pattern, literalAddr(pattern)) || r.host != "" && matchName(pattern, r.host); {
		case !overlaps:
		case !r.inspects():
			found = r
		case r.protocol != ProtocolHTTP:
			return nil
		}
	}
	return found
}

// carries reports whether an allow rule passes bytes of this protocol uninspected.
func (r *netRule) carries(protocol string) bool {
	return isTransport(r.protocol) || !r.inspects() && r.protocol == protocol
}

// forbidsBytes reports whether a deny rule covers a flow whose bytes are of this protocol.
func (r *netRule) forbidsBytes(t Target, protocol string) bool {
	if r.protocol == ProtocolTLS || r.protocol == ProtocolHTTPS { // TLS and QUIC may hold HTTPS
		return (protocol == ProtocolTLS || protocol == protocolQUIC) && r.coversPort(t.Port)
	}
	return r.reaches(t) && (r.protocol == "" || isTransport(r.protocol) || r.protocol == protocol)
}

func protocolWords(protocol string) string {
	if protocol == ProtocolPostgres {
		return "PostgreSQL"
	}
	return strings.ToUpper(protocol)
}
