package policy

import (
	"net/netip"
	"path"
	"slices"
	"strings"
)

// The protocols that a rule can name. The last three are also the transports.
const (
	ProtocolHTTP     = "http"
	ProtocolHTTPS    = "https"
	ProtocolTLS      = "tls"
	ProtocolSSH      = "ssh"
	ProtocolPostgres = "postgres"
	ProtocolTCP      = "tcp"
	ProtocolUDP      = "udp"
	ProtocolICMP     = "icmp"
)

const (
	protocolQUIC  = "quic" // seen in the bytes, but no rule can name it
	methodConnect = "CONNECT"
)

func isTransport(protocol string) bool {
	return protocol == ProtocolTCP || protocol == ProtocolUDP || protocol == ProtocolICMP
}

// usualPort returns 0 for a protocol that has none.
func usualPort(protocol string) uint16 {
	switch protocol {
	case ProtocolHTTP:
		return 80
	case ProtocolHTTPS, ProtocolTLS:
		return 443
	case ProtocolSSH:
		return 22
	case ProtocolPostgres:
		return 5432
	}
	return 0
}

// netRule is one entry of network.allow or network.deny. A field left zero does not narrow it,
// except that an allow rule then means HTTP and HTTPS, the usual port, no CONNECT and no upgrade.
type netRule struct {
	id       string
	denies   bool
	asks     bool         // it allows only what a person approves
	trusted  bool         // it stays open once the sandbox has sensitive data
	why      string       // the reason of a restriction
	host     string       // a normalised name or wildcard
	cidr     netip.Prefix // set instead of host
	peer     string       // likewise: a PeerKey, or AnyPeer
	barred   []netip.Addr // the host's own addresses in cidr, which a package does not reach
	ports    portSet
	protocol string
	methods  []string
	paths    []pathPattern
	headers  []headerCondition
	upgrades []string // lower case
	binaries []string // names and absolute paths
	rate     Rate
	bucket   string // see Decision.Bucket
}

// setHost sets the rule's destination from a name, a wildcard or an address.
func (r *netRule) setHost(pattern string) error {
	host, err := normalizeHostPattern(pattern)
	if addr := literalAddr(host); addr.IsValid() {
		r.cidr = addressRange(addr)
	} else {
		r.host = host
	}
	return err
}

// inspects reports whether the rule's protocol is one whose requests the gateway reads.
func (r *netRule) inspects() bool {
	return r.protocol == "" || r.protocol == ProtocolHTTP || r.protocol == ProtocolHTTPS
}

// testsRequests reports whether the rule depends on what a request holds.
func (r *netRule) testsRequests() bool {
	return r.methods != nil || r.paths != nil || r.headers != nil || r.denies && r.upgrades != nil
}

// conditional reports whether the rule depends on more than host, port and transport.
func (r *netRule) conditional() bool {
	return r.protocol != "" && !isTransport(r.protocol) || r.testsRequests() || r.binaries != nil
}

// coversHost takes a normalised host and, if it is known, that host's address.
func (r *netRule) coversHost(host string, addr netip.Addr) bool {
	switch {
	case r.peer != "":
		return false
	case r.cidr.IsValid() && r.denies:
		return rangeForbids(r.cidr, addr)
	case r.cidr.IsValid():
		return rangeAdmits(r.cidr, addr) && !slices.Contains(r.barred, destination(addr))
	case r.denies:
		return r.host == "" || matchName(r.host, host)
	}
	return !addr.IsValid() && matchName(r.host, host)
}

// reaches reports whether the rule is about the target's transport and port.
func (r *netRule) reaches(t Target) bool {
	transport := t.transport()
	switch {
	case r.denies && r.protocol == "" && !r.testsRequests():
		return r.ports == nil || transport != ProtocolICMP && r.ports.has(t.Port)
	case r.protocol == ProtocolUDP || r.protocol == ProtocolICMP:
		return transport == r.protocol && (transport == ProtocolICMP || r.coversPort(t.Port))
	}
	return transport == ProtocolTCP && r.coversPort(t.Port)
}

func (r *netRule) coversPort(port uint16) bool {
	switch {
	case r.denies:
		return r.ports == nil || r.ports.has(port)
	case port == 0 || port == dnsPort:
		return false
	case r.ports != nil:
		return r.ports.has(port)
	case r.protocol == "":
		return port == 80 || port == 443
	}
	return port == usualPort(r.protocol)
}

// coversScheme reports whether the rule is about inspected HTTP, or HTTPS, on port.
func (r *netRule) coversScheme(port uint16, tls bool) bool {
	scheme := ProtocolHTTP
	if tls {
		scheme = ProtocolHTTPS
	}
	switch {
	case !r.coversPort(port):
		return false
	case r.protocol == "":
		return r.denies || r.ports != nil || port == usualPort(scheme)
	}
	return r.protocol == scheme || r.denies && (r.protocol == ProtocolTCP || r.protocol == ProtocolTLS && tls)
}

func (r *netRule) coversMethod(method string) bool {
	switch {
	case r.methods == nil:
		return r.denies || !strings.EqualFold(method, methodConnect)
	case r.denies: // some servers take "delete" for DELETE
		method = strings.ToUpper(method)
	}
	return slices.Contains(r.methods, method)
}

// coversUpgrade takes the protocols that a request offers to switch to. The server picks
// one, so an allow rule must name them all.
func (r *netRule) coversUpgrade(offers []string) bool {
	named := func(offer string) bool {
		offer = strings.ToLower(strings.TrimSpace(offer))
		name, _, _ := strings.Cut(offer, "/")
		return slices.Contains(r.upgrades, offer) || slices.Contains(r.upgrades, name) && !strings.Contains(offer, ",")
	}
	if r.denies {
		return r.upgrades == nil || slices.ContainsFunc(offers, func(list string) bool { return anyItem(list, named) })
	}
	return !slices.ContainsFunc(offers, func(offer string) bool { return !named(offer) })
}

// unmetHeader returns the first header condition that does not hold, or nil.
func (r *netRule) unmetHeader(header map[string][]string) *headerCondition {
	for i := range r.headers {
		if c := &r.headers[i]; !c.holds(header, r.denies) {
			return c
		}
	}
	return nil
}

func (r *netRule) coversPath(p *requestPath) bool {
	switch {
	case r.paths == nil:
		return true
	case r.denies:
		return pathsForbid(r.paths, p.readings())
	}
	return pathsAllow(r.paths, p.readings())
}

func (r *netRule) coversCaller(caller Caller) bool {
	switch {
	case r.binaries == nil:
		return true
	case !caller.known():
		return r.denies
	}
	return slices.ContainsFunc(caller, func(p Program) bool {
		return slices.ContainsFunc(r.binaries, func(binary string) bool {
			if path.IsAbs(binary) {
				return binary == p.Exe
			}
			return binary == p.Name || binary == path.Base(p.Exe)
		})
	})
}

// requestPath works out a path's readings when the first rule asks for them.
type requestPath struct {
	raw  string
	done bool
	all  [][]string
}

func (p *requestPath) readings() [][]string {
	if !p.done {
		p.all, p.done = readings(p.raw), true
	}
	return p.all
}

// String says in words what the rule covers.
func (r *netRule) String() string {
	words := r.destinationWords() + " " + r.portWords()
	if r.methods != nil {
		words += ", methods " + strings.Join(r.methods, " ")
	}
	if r.paths != nil {
		words += ", paths " + r.pathWords()
	}
	for _, c := range r.headers {
		words += ", header " + c.words
	}
	if r.upgrades != nil {
		words += ", upgrades to " + strings.Join(r.upgrades, " or ")
	}
	if r.binaries != nil {
		words += ", from " + strings.Join(r.binaries, " or ")
	}
	return words
}

func (r *netRule) callerWords(caller Caller) string {
	words := "from " + strings.Join(r.binaries, " or ")
	if !caller.known() {
		words += ", and the connecting process is unknown"
	}
	return words
}

func (r *netRule) destinationWords() string {
	switch {
	case r.peer != "":
		return r.peerWords()
	case r.cidr.IsSingleIP():
		return r.cidr.Addr().String()
	case r.cidr.IsValid():
		return r.cidr.String()
	case r.host == "":
		return "any host"
	}
	return r.host
}

func (r *netRule) portWords() string {
	where := "on any port"
	switch {
	case r.protocol == ProtocolICMP:
		return "over ICMP"
	case r.ports != nil && !r.denies && r.peer == "" && r.ports.has(dnsPort):
		where = "on " + r.ports.String() + " (but not 53, where the gateway's resolver answers)"
	case r.ports != nil:
		where = "on " + r.ports.String()
	case r.peer != "":
	case !r.denies && r.protocol == "":
		return "over HTTP on port 80 or HTTPS on port 443"
	case !r.denies:
		where = "on " + onePort(usualPort(r.protocol)).String()
	}
	if r.protocol == "" {
		return where
	}
	return "over " + protocolWords(r.protocol) + " " + where
}

// protocolAndPortWords is portWords that spells out what an allow rule with only a port implies.
func (r *netRule) protocolAndPortWords() string {
	if r.protocol == "" && r.ports != nil {
		return "over HTTP or HTTPS " + r.portWords()
	}
	return r.portWords()
}

func (r *netRule) pathWords() string {
	texts := make([]string, len(r.paths))
	for i, p := range r.paths {
		texts[i] = p.text
	}
	return strings.Join(texts, " ")
}
