package policy

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"net/netip"
	"strings"
)

// DefaultRule is the Rule of a denial that no rule asked for: nothing allows the action.
const DefaultRule = "default"

// Network holds the network rules. It is safe for concurrent use, and its zero value denies all.
// Its methods take hosts in any spelling.
type Network struct {
	// Hosts sends normalised names to fixed addresses. An entry allows nothing by itself.
	Hosts map[string]netip.Addr
	// Resolvers replaces the host's DNS servers, unless it is empty.
	Resolvers []netip.AddrPort
	// Trust holds roots for upstream TLS, to add to the host's.
	Trust []*x509.Certificate
	// Proxy is the corporate proxy that connections go out through.
	Proxy Proxy

	allow, deny []*netRule // allow has the tightest rates first, so that no other rule lifts them
	ask         []*netRule // they match as deny rules do; allow has what each opens
	secretHosts []string   // patterns
	learning    bool       // see learn.go
	ceilings    []ceiling
	ownProxy    bool // the policy sets Proxy; only for Policy.ownNetwork

	// These are set by Restricted.
	unmarked            *Network // the rules but for the sensitive mark, if there is one
	marked, unpublished Decision
	unanswered          Decision // of a block that a published port could get round
	fleet               *Fleet
}

// Decision is a verdict with its grounds. The zero value denies.
type Decision struct {
	Allowed bool
	// Ask means that the allowance holds only once a person has approved. DecideRequest and DecideStream set it.
	Ask    bool
	Rule   string // the deciding rule's ID, or DefaultRule
	Reason string
	// Rate is the allowing rule's rate limit. Bucket then names what the rule covers: unlike
	// Rule, it is not shared with other rules and stays the same when the rule moves.
	Rate   Rate
	Bucket string
}

// Program is one process of a Caller. Either field may be empty.
type Program struct {
	Exe  string // the resolved file
	Name string // the last element of the path that it was started by
}

// Caller is the connecting process followed by its ancestors. It is empty if the process is unknown.
type Caller []Program

func (c Caller) known() bool { return len(c) > 0 && c[0] != Program{} }

// Target is where a connection goes, and who makes it.
type Target struct {
	Host   string // a name or an address
	Port   uint16
	Caller Caller
	// Transport is "tcp", "udp" or "icmp"; empty means "tcp". ICMP has no port.
	Transport string
	// Peer is set if the address is that of a member of the sandbox's group. Host then does not count.
	Peer *Peer
}

func (t Target) transport() string { return cmp.Or(t.Transport, ProtocolTCP) }

// Request is one HTTP request.
type Request struct {
	Target
	TLS    bool
	Method string
	Path   string // as it was sent, still percent-encoded, without the query
	// Header holds the headers as they were sent, with names in any letter case.
	Header map[string][]string
	// Upgrade lists the protocols that the request offers to switch to.
	Upgrade []string
}

func (r *netRule) decision() Decision {
	switch {
	case r.why != "":
		return Decision{Rule: r.id, Reason: r.why}
	case r.denies:
		return Decision{Rule: r.id, Reason: "the policy denies " + r.String()}
	case r.asks:
		return Decision{Allowed: true, Ask: true, Rule: r.id, Reason: askWords + r.String(), Rate: r.rate, Bucket: r.bucket}
	}
	return Decision{Allowed: true, Rule: r.id, Reason: "the policy allows " + r.destinationWords(), Rate: r.rate, Bucket: r.bucket}
}

// decisionOn also says how a name came under a rule for addresses.
func (r *netRule) decisionOn(host string, addr netip.Addr) Decision {
	d := r.decision()
	if r.cidr.IsValid() && !literalAddr(host).IsValid() {
		d.Reason = fmt.Sprintf("%s leads to %s, and %s", host, addr, d.Reason)
	}
	return d
}

func byDefault(format string, args ...any) Decision {
	return Decision{Rule: DefaultRule, Reason: fmt.Sprintf(format, args...)}
}

// DecideName says whether DNS may hand out an address for host: some allow rule could match,
// and no rule denies the host outright.
func (n *Network) DecideName(host string) Decision {
	// No query leaves the gateway, so a name that only the sensitive mark closes may as well
	// resolve. The client then learns why from a 403, and does not take it for a fault of DNS.
	n = cmp.Or(n.unmarked, n)
	d := n.capped(n.decideName(host), func(rules *Network) Decision { return rules.enforceName(host) })
	d.Ask = false
	return d
}

func (n *Network) enforceName(host string) Decision {
	host, err := NormalizeHost(host)
	if err != nil {
		return byDefault("%v", err)
	}
	addr := literalAddr(host)
	for _, r := range n.deny {
		if r.ports == nil && r.protocol == "" && !r.conditional() && r.coversHost(host, addr) {
			return r.decision()
		}
	}
	if d, denied := n.fleet.denies(host, addr); denied {
		return d
	}
	for _, r := range n.allow {
		if r.coversHost(host, addr) {
			return r.decision()
		}
	}
	return unlisted(host, addr)
}

func unlisted(host string, addr netip.Addr) Decision {
	if r, special := classify(addr); special {
		return byDefault("no rule allows the %s address %s; that takes a cidr within %s", r.kind, host, r.Prefix)
	}
	return byDefault("no rule allows %s", host)
}

// DecideConnect says whether anything could be allowed to the target, going by host, port and
// transport alone. The flow still needs DecideStream, or each request on it DecideRequest.
func (n *Network) DecideConnect(t Target) Decision {
	if t.Peer != nil {
		d := n.decidePeer(t, "")
		d.Ask = false
		return d
	}
	d := n.capped(n.decideConnect(t), func(rules *Network) Decision { return rules.enforceConnect(t) })
	d.Ask = false
	return n.blame(d, func(n *Network) Decision { return n.decideConnect(t) })
}

func (n *Network) enforceConnect(t Target) Decision {
	host, err := NormalizeHost(t.Host)
	if err != nil {
		return byDefault("%v", err)
	}
	addr := literalAddr(host)
	for _, r := range n.deny {
		if !r.conditional() && r.reaches(t) && r.coversHost(host, addr) {
			return r.decision()
		}
	}
	if d, denied := n.fleet.denies(host, addr); denied {
		return d
	}
	var nearest *netRule
	for _, r := range n.allow {
		if !r.coversHost(host, addr) {
			continue
		}
		if r.reaches(t) {
			return r.decision()
		}
		nearest = r
	}
	if nearest == nil {
		return unlisted(host, addr)
	}
	what, only := fmt.Sprintf("port %d of", t.Port), nearest.portWords()
	switch t.transport() {
	case ProtocolUDP:
		what, only = "UDP to "+what, nearest.protocolAndPortWords()
	case ProtocolICMP:
		what, only = "ICMP to", nearest.protocolAndPortWords()
	}
	return byDefault("no rule allows %s %s: %s allows it only %s", what, host, nearest.id, only)
}

// DecideRequest says whether a request may be sent. The address that it is sent to
// still needs DecideAddress.
func (n *Network) DecideRequest(req Request) Decision {
	return n.blame(n.capRequest(n.decideRequest(req), req), func(n *Network) Decision { return n.decideRequest(req) })
}

func (n *Network) enforceRequest(req Request) Decision {
	host, err := NormalizeHost(req.Host)
	if err != nil {
		return byDefault("%v", err)
	}
	addr, known, path := literalAddr(host), n.knownAddr(host), &requestPath{raw: req.Path}
	for _, r := range n.deny {
		if r.coversHost(host, known) && r.shortfall(&req, path) == covered {
			d := r.decisionOn(host, known)
			if r.paths != nil && path.readings() == nil {
				d.Reason += "; this path is malformed or too ambiguous to rule out"
			}
			if r.binaries != nil && !req.Caller.known() {
				d.Reason += "; the connecting process is unknown"
			}
			return d
		}
	}
	if d, denied := n.fleet.denies(host, known); denied {
		return d
	}
	var nearest *netRule
	var nearestMiss miss
	for _, r := range n.allow {
		if !r.coversHost(host, addr) {
			continue
		}
		m := r.shortfall(&req, path)
		if m == covered {
			return n.withAsk(r.decision(), func(r *netRule) bool { return r.coversHost(host, known) && r.shortfall(&req, path) == covered })
		}
		if m > nearestMiss {
			nearest, nearestMiss = r, m
		}
	}
	if nearest == nil {
		return unlisted(host, addr)
	}
	return byDefault("no rule allows this request: %s allows %s only %s", nearest.id, host, nearest.missWords(nearestMiss, &req, path))
}

// knownAddr returns the address of a normalised host if it takes no look-up to tell.
func (n *Network) knownAddr(host string) netip.Addr {
	if addr, ok := n.Hosts[host]; ok {
		return addr
	}
	return literalAddr(host)
}

// miss is the first condition of a rule that a request fails. Larger is nearer to a match.
type miss int

const (
	missScheme miss = iota + 1
	missMethod
	missPath
	missUpgrade
	missHeader
	missCaller
	covered
)

func (r *netRule) shortfall(req *Request, path *requestPath) miss {
	switch {
	case !r.coversScheme(req.Port, req.TLS):
		return missScheme
	case !r.coversMethod(req.Method):
		return missMethod
	case !r.coversPath(path):
		return missPath
	case !r.coversUpgrade(req.Upgrade):
		return missUpgrade
	case r.unmetHeader(req.Header) != nil:
		return missHeader
	case !r.coversCaller(req.Caller):
		return missCaller
	}
	return covered
}

func (r *netRule) missWords(m miss, req *Request, path *requestPath) string {
	switch {
	case m == missScheme:
		return r.portWords()
	case m == missMethod && r.methods == nil:
		return "without CONNECT, which takes methods: [CONNECT]"
	case m == missMethod:
		return "with the methods " + strings.Join(r.methods, " ")
	case m == missUpgrade && r.upgrades == nil:
		return "without an upgrade, which takes a permission such as upgrade: [websocket]"
	case m == missUpgrade:
		return "with upgrades to " + strings.Join(r.upgrades, " or ")
	case m == missHeader:
		return "if the header " + r.unmetHeader(req.Header).words
	case m == missCaller:
		return r.callerWords(req.Caller)
	}
	words := "for the paths " + r.pathWords()
	if all := path.readings(); all == nil {
		words += ", and this path is malformed or too ambiguous to judge"
	} else if pathsAllow(r.paths, all[:1]) {
		words += ", and a server could read this path as another"
	}
	return words
}

// DecideAddress says whether addr may be dialled for the target. Pinned says that
// addr is the target's entry in Hosts, which lets it be a loopback, private or other special
// address. A denied range wins over everything.
func (n *Network) DecideAddress(t Target, addr netip.Addr, pinned bool) Decision {
	d := n.decideAddress(t, addr, pinned)
	if pinned {
		return d
	}
	return n.capped(d, func(rules *Network) Decision { return rules.decideAddress(t, addr, false) })
}

func (n *Network) decideAddress(t Target, addr netip.Addr, pinned bool) Decision {
	host, err := NormalizeHost(t.Host)
	if err != nil {
		return byDefault("%v", err)
	}
	addr = addr.Unmap()
	known := destination(n.knownAddr(host)) == destination(addr)
	literal := literalAddr(host).IsValid()
	if !addr.IsValid() || literal && !known {
		return byDefault("%s is not an address of %s", addr, host)
	}
	for _, r := range n.deny {
		// DecideRequest or DecideStream has applied a rule's conditions if it knew the address. For an
		// address that came from DNS it could not, so there the rule denies whatever they say.
		if rangeForbids(r.cidr, addr) && r.reaches(t) && (!known || !r.conditional()) {
			return r.decisionOn(host, addr)
		}
	}
	if d, denied := n.fleet.denies(host, addr); denied {
		return d
	}
	d := n.DecideConnect(t)
	class, special := classify(addr)
	if !d.Allowed || !special || literal || pinned && known {
		return d
	}
	for _, r := range n.allow {
		// A name must not get round a rule's conditions, so only a plain range is open to names.
		// A port that is only learnt must be one that the range itself opens.
		anyPort := r.ports == nil && r.protocol == "" && d.Rule != LearnRule
		if !r.conditional() && !r.asks && r.rate == (Rate{}) && (anyPort || r.reaches(t)) && rangeAdmits(r.cidr, addr) {
			return r.decision()
		}
	}
	return byDefault("%s resolves to the %s address %s; that takes a network.hosts entry, or a rule with just a cidr within %s",
		host, class.kind, addr, class.Prefix)
}
