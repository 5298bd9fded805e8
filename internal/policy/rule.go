package policy

import (
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
)

// The protocols that a rule can name.
const (
	protocolHTTP  = "http"
	protocolHTTPS = "https"
)

// netRule is one entry of network.allow or network.deny. A field left zero does not narrow it,
// except that an allow rule without a port means port 80 for HTTP and 443 for HTTPS.
type netRule struct {
	id       string
	denies   bool
	host     string       // a normalised name or wildcard
	cidr     netip.Prefix // set instead of host
	port     uint16
	protocol string
	methods  []string
	paths    []pathPattern
	binaries []string // names and absolute paths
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

// perRequest reports whether the rule depends on more than host and port.
func (r *netRule) perRequest() bool {
	return r.protocol != "" || r.methods != nil || r.paths != nil || r.binaries != nil
}

// coversHost takes a normalised host and, if it is known, that host's address.
func (r *netRule) coversHost(host string, addr netip.Addr) bool {
	switch {
	case r.cidr.IsValid() && r.denies:
		return rangeForbids(r.cidr, addr)
	case r.cidr.IsValid():
		return rangeAdmits(r.cidr, addr)
	case r.denies:
		return r.host == "" || matchName(r.host, host)
	}
	return !addr.IsValid() && matchName(r.host, host)
}

func (r *netRule) coversPort(port uint16) bool {
	return r.coversScheme(port, false) || r.coversScheme(port, true)
}

func (r *netRule) coversScheme(port uint16, tls bool) bool {
	protocol, usual := protocolHTTP, uint16(80)
	if tls {
		protocol, usual = protocolHTTPS, 443
	}
	switch {
	case r.protocol != "" && r.protocol != protocol:
		return false
	case r.port != 0:
		return r.port == port
	}
	return r.denies || port == usual
}

func (r *netRule) coversMethod(method string) bool {
	if r.denies { // some servers take "delete" for DELETE
		method = strings.ToUpper(method)
	}
	return r.methods == nil || slices.Contains(r.methods, method)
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
	if r.binaries != nil {
		words += ", from " + strings.Join(r.binaries, " or ")
	}
	return words
}

func (r *netRule) destinationWords() string {
	switch {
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
	protocol := strings.ToUpper(r.protocol)
	switch {
	case r.port != 0 && protocol == "":
		return fmt.Sprintf("on port %d", r.port)
	case r.port != 0:
		return fmt.Sprintf("over %s on port %d", protocol, r.port)
	case r.denies && protocol == "":
		return "on any port"
	case r.denies:
		return "over " + protocol + " on any port"
	case r.protocol == protocolHTTP:
		return "over HTTP on port 80"
	case r.protocol == protocolHTTPS:
		return "over HTTPS on port 443"
	}
	return "over HTTP on port 80 or HTTPS on port 443"
}

func (r *netRule) pathWords() string {
	texts := make([]string, len(r.paths))
	for i, p := range r.paths {
		texts[i] = p.text
	}
	return strings.Join(texts, " ")
}
