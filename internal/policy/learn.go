package policy

import (
	"net/url"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// LearnRule is the Rule of an allowance that only learn mode gives. Its reason is
// NotEnforced, followed by the reason of the denial that it replaces.
const (
	LearnRule   = access.LearnRule
	NotEnforced = access.NotEnforced
)

const modeLearn, modeEnforce = "learn", "enforce"

// Learning reports whether the policy lets through what only the default would deny.
func (p *Policy) Learning() bool { return p.Network.learning }

func (l *loader) readMode(f field) {
	mode, ok := f.choice([]string{modeEnforce, modeLearn})
	switch {
	case !ok:
	case mode == modeEnforce:
		l.enforcer = f.doc.name
		l.policy.Network.learning = false
	case l.enforcer != "":
		f.failf(`remove "mode: enforce" there, or "mode: learn" here`, "%s enforces its rules, which a later file cannot undo", l.enforcer)
	default:
		l.policy.Network.learning, l.policy.origins[f.name] = true, f.ruleID()
	}
}

// finishMode hands the mode to the rules that are enforced elsewhere.
func (l *loader) finishMode() {
	p := l.policy
	p.Models.Learn, p.Processes.Learn = p.Learning() && !l.firmModels, p.Learning() && p.Processes.Restricted && !l.firmPrograms
}

func (d *description) mode() {
	if d.section = "mode"; d.Learning() {
		d.say(d.origins["mode"], "learn: let through and record the hosts, requests, programs, models and MCP tools that no rule allows")
	}
}

// Learns reports whether learn mode is open to the target, deny rules aside. It never is to
// an address outside the public internet, whatever the rules open there on other terms.
func (n *Network) Learns(t Target) bool {
	if !n.learning || t.Peer != nil || t.transport() != ProtocolICMP && (t.Port == 0 || t.Port == dnsPort) {
		return false
	}
	return n.learnsHost(t.Host)
}

func (n *Network) learnsHost(host string) bool {
	if !n.learning {
		return false
	}
	host, err := NormalizeHost(host)
	addr := literalAddr(host)
	return err == nil && (!addr.IsValid() || IsPublic(addr))
}

// learnt turns a denial by default into an allowance, if open is set.
func learnt(d Decision, open bool) Decision {
	if !open || d.Allowed || d.Rule != DefaultRule {
		return d
	}
	return Decision{Allowed: true, Rule: LearnRule, Reason: NotEnforced + d.Reason}
}

func (n *Network) decideName(host string) Decision {
	return learnt(n.enforceName(host), n.learnsHost(host))
}

func (n *Network) decideConnect(t Target) Decision {
	return learnt(n.enforceConnect(t), n.Learns(t))
}

// decideRequest learns no CONNECT, since the requests within a tunnel would pass unseen.
func (n *Network) decideRequest(req Request) Decision {
	d := learnt(n.enforceRequest(req), n.Learns(req.Target) && !strings.EqualFold(req.Method, methodConnect))
	if d.Rule != LearnRule {
		return d
	}
	host, _ := NormalizeHost(req.Host) // Learns has checked it
	known, path := n.knownAddr(host), &requestPath{raw: req.Path}
	return n.withAsk(d, func(r *netRule) bool { return r.coversHost(host, known) && r.shortfall(&req, path) == covered })
}

func (n *Network) decideStream(t Target, protocol string) Decision {
	switch protocol {
	case "postgresql":
		protocol = ProtocolPostgres
	case "http2", "http/2", "h2c":
		protocol = ProtocolHTTP
	}
	d := n.enforceStream(t, protocol)
	if d.Allowed || d.Rule != DefaultRule || !n.Learns(t) {
		return d
	}
	host, _ := NormalizeHost(t.Host) // Learns has checked it
	if n.mayHideRequests(host, t, protocol) {
		d.Reason += "; learn mode carries nothing uninspected that could be HTTP or HTTPS"
		return d
	}
	return n.withStreamAsk(learnt(d, true), host, t, protocol)
}

// mayHideRequests reports whether a flow could take HTTP past the rules if it went uninspected.
// SSH and PostgreSQL are held to their protocols, but other first bytes settle nothing.
func (n *Network) mayHideRequests(host string, t Target, protocol string) bool {
	switch {
	case protocol == ProtocolHTTP || protocol == ProtocolTLS || protocol == protocolQUIC:
		return true
	case t.transport() == ProtocolICMP, t.transport() == ProtocolTCP && (protocol == ProtocolSSH || protocol == ProtocolPostgres):
		return false
	}
	return t.Port == 80 || t.Port == 443 || n.needsInspection(host, t) != nil || slices.ContainsFunc(n.allow, func(r *netRule) bool {
		return r.inspects() && r.coversHost(host, literalAddr(host)) && r.reaches(t)
	})
}

// Protocols returns the protocols that allow rules name at the target for its caller.
// A rule that names none gives http, https or both. It is no verdict: deny rules do not count,
// except that tls and tcp give way to inspection where a deny rule or a secret needs it.
// Learn mode adds http and https, unless a rule carries them uninspected.
func (n *Network) Protocols(t Target) []string {
	if t.Peer != nil {
		return []string{t.transport()}
	}
	names, _ := n.capProtocols(n.uncappedProtocols(t), t)
	return names
}

func (n *Network) uncappedProtocols(t Target) []string {
	names := n.listedProtocols(t)
	if !n.Learns(t) || t.transport() != ProtocolTCP || slices.Contains(names, ProtocolTCP) {
		return names
	}
	if names = appendNew(names, ProtocolHTTP); !slices.Contains(names, ProtocolTLS) {
		names = appendNew(names, ProtocolHTTPS)
	}
	return names
}

// AllowedHosts returns the names and wildcards that allow rules have, sorted.
func (n *Network) AllowedHosts() (hosts []string) {
	for _, r := range n.allow {
		if r.host != "" {
			hosts = append(hosts, r.host)
		}
	}
	return asSet(hosts)
}

// LiteralPaths returns the entries of paths that it takes to allow a request's path, one for
// each way in which a server might read it. They hold no wildcard, and only printable ASCII.
// It returns nil if no such entries exist.
func LiteralPaths(raw string) (texts []string) {
	all := readings(raw)
	var patterns []pathPattern
	for _, segments := range all {
		var text string
		for _, segment := range segments {
			text += "/" + url.PathEscape(segment) // which escapes * as well
		}
		p, err := parsePathPattern(text, false)
		if err != nil {
			return nil
		}
		texts, patterns = appendNew(texts, text), append(patterns, p)
	}
	if !pathsAllow(patterns, all) {
		return nil
	}
	return texts
}
