package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// explainNetwork takes a request or a flow through the gateway's steps, as far as they need no look-up.
func explainNetwork(n *policy.Network, q policyQuestion) (policyVerdict, error) {
	req, scheme, err := requestFor(q.destination)
	if err != nil {
		return policyVerdict{}, err
	}
	for _, binary := range q.binaries {
		exe, _ := findProgram(binary) // one that is not installed still has its name
		req.Caller = append(req.Caller, policy.Program{Exe: exe, Name: filepath.Base(binary)})
	}
	endpoint := net.JoinHostPort(req.Host, strconv.Itoa(int(req.Port)))
	if scheme == policy.ProtocolICMP {
		endpoint = req.Host
	}
	v := policyVerdict{action: scheme + "://" + endpoint, Decision: n.DecideConnect(req.Target)}
	bytes, isRequest := strings.ToLower(q.protocol), scheme == policy.ProtocolHTTP || scheme == policy.ProtocolHTTPS
	switch {
	case bytes != "" && scheme != policy.ProtocolTCP && scheme != policy.ProtocolUDP:
		return v, errors.New("--protocol needs a tcp:// or udp:// URL")
	case bytes != "":
		v.action += " carrying " + bytes
	case req.TLS:
		bytes = policy.ProtocolTLS
	case scheme != policy.ProtocolTCP && req.Transport == "":
		bytes = scheme
	}
	if isRequest {
		if err := q.fill(&req); err != nil {
			return v, err
		}
		v.action = req.Method + " " + v.action + req.Path
		if req.Upgrade != nil {
			v.action += " with an upgrade to " + strings.Join(req.Upgrade, " or ")
		}
	} else if q.method != "" || q.headers != nil || q.upgrades != nil {
		return v, errors.New("--method, --header and --upgrade need an HTTP request")
	}
	offered := n.Protocols(req.Target)
	pinnedTLS := req.TLS && slices.Contains(offered, policy.ProtocolTLS)
	passesRaw := pinnedTLS || slices.Contains(offered, policy.ProtocolTCP) && !slices.Contains(offered, scheme)
	switch {
	case req.Port == 53:
		v.Decision = policy.Decision{Rule: policy.DefaultRule, Reason: "the gateway's own resolver answers on port 53, and nothing is forwarded"}
	case !v.Allowed:
	case isRequest && !passesRaw:
		v.Decision = n.DecideRequest(req)
	default:
		if v.Decision = n.DecideStream(req.Target, bytes); v.Allowed {
			v.Reason += ", uninspected"
		}
	}
	if v.Allowed && v.Rate.Count > 0 {
		v.Reason += ", at most " + v.Rate.String()
	}
	addr, pinned := n.Hosts[req.Host]
	if !pinned {
		addr, _ = netip.ParseAddr(req.Host) // the zero Addr for a name
	}
	if v.Allowed && !addr.IsValid() {
		v.Reason += "; its address is checked once it is looked up"
	} else if d := n.DecideAddress(req.Target, addr, pinned); v.Allowed && !d.Allowed {
		v.Decision = d
	}
	return v, nil
}

// fill adds what the flags say of a request.
func (q policyQuestion) fill(req *policy.Request) error {
	req.Method, req.Header = strings.ToUpper(cmp.Or(q.method, "GET")), map[string][]string{}
	req.Upgrade = append(req.Upgrade, q.upgrades...)
	if req.Method == "CONNECT" {
		req.Path = ""
	}
	for _, header := range q.headers {
		name, value, ok := strings.Cut(header, ":")
		if !ok || name == "" || strings.ContainsAny(name, " \t") { // it is not quoted: it might hold a credential
			return errors.New(`--header takes "NAME: VALUE"`)
		}
		value = strings.TrimSpace(value)
		req.Header[name] = append(req.Header[name], value)
		if strings.EqualFold(name, "upgrade") {
			req.Upgrade = append(req.Upgrade, strings.Split(value, ",")...)
		}
	}
	return nil
}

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
