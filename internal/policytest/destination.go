package policytest

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// requestFor reads a URL, and returns its scheme as a rule's protocol. Without a scheme
// it is HTTPS, unless the port is 80.
func requestFor(destination string) (req policy.Request, protocol string, err error) {
	scheme, rest, hasScheme := strings.Cut(destination, "://")
	if !hasScheme {
		scheme, rest = "https", destination
	}
	// The path is cut out by hand, since url.Parse would re-encode it.
	authority, path := rest, "/"
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		authority, path = rest[:i], rest[i:]
		path = cmp.Or(path[:strings.IndexAny(path+"?", "?#")], "/")
	}
	if addr, err := netip.ParseAddr(authority); err == nil && addr.Is6() {
		authority = "[" + authority + "]"
	}
	u, err := url.Parse(scheme + "://" + authority)
	if err != nil {
		return req, "", fmt.Errorf("%q is not a host or a URL", destination)
	}
	switch protocol = u.Scheme; protocol {
	case "ws", "wss":
		protocol, req.Upgrade = strings.Replace(protocol, "ws", "http", 1), []string{"websocket"}
	case "postgresql":
		protocol = policy.ProtocolPostgres
	case policy.ProtocolUDP, policy.ProtocolICMP:
		req.Transport = protocol
	}
	usual, known := map[string]string{"http": "80", "https": "443", "tls": "443", "ssh": "22", "postgres": "5432", "tcp": "", "udp": "", "icmp": ""}[protocol]
	port, err := strconv.ParseUint(cmp.Or(u.Port(), usual), 10, 16)
	switch {
	case !known:
		return req, "", fmt.Errorf("unknown scheme %q: the choices are http, https, ws, wss, tls, ssh, postgres, tcp, udp and icmp", u.Scheme)
	case protocol == policy.ProtocolICMP && u.Port() != "":
		return req, "", errors.New("icmp has no ports")
	case protocol == policy.ProtocolICMP:
	case u.Port() == "" && usual == "":
		return req, "", fmt.Errorf("a %s URL needs a port", protocol)
	case err != nil || port == 0:
		return req, "", fmt.Errorf("%q is not a port from 1 to 65535", u.Port())
	case !hasScheme && port == 80:
		protocol = policy.ProtocolHTTP
	}
	req.Port, req.Path, req.TLS = uint16(port), path, protocol == policy.ProtocolHTTPS
	req.Host, err = policy.NormalizeHost(u.Hostname())
	return req, protocol, err
}
