package proxy

import (
	"errors"
	"net"
	"net/url"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// target is a request's target, cut into pieces that are not decoded.
type target struct {
	scheme   string // only in the absolute form
	path     string
	query    string
	hasQuery bool
	farHost  string // where CONNECT asks to go; path then holds that as it was sent
	farPort  uint16
}

// parseTarget refuses whatever a server might cut up differently.
func parseTarget(raw string) (target, error) {
	var t target
	// HTTP/2 can carry a space, which in HTTP/1.1 would end the target.
	if strings.ContainsFunc(raw, func(r rune) bool { return r <= ' ' || r == 0x7f || r == '#' }) {
		return t, errors.New("the request target holds a space, a control character or a fragment")
	}
	t.path, t.query, t.hasQuery = strings.Cut(raw, "?")
	if strings.HasPrefix(t.path, "/") || raw == "*" {
		return t, nil
	}
	scheme, rest, ok := strings.Cut(t.path, "://")
	authority, path, _ := strings.Cut(rest, "/")
	if !ok || scheme == "" || authority == "" || strings.Contains(authority, "@") {
		return target{}, errors.New("the request target is neither a path nor a URL without credentials")
	}
	t.scheme, t.path = strings.ToLower(scheme), "/"+path
	return t, nil
}

// parseAuthority reads the target of CONNECT.
func parseAuthority(raw string) (target, error) {
	host, portText, _ := net.SplitHostPort(raw)
	host, hostErr := policy.NormalizeHost(host)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if hostErr != nil || portErr != nil || !httpguts.ValidHostHeader(raw) {
		return target{}, errors.New("the target of CONNECT is not a host and a port")
	}
	return target{path: raw, farHost: host, farPort: uint16(port)}, nil
}

// url returns a URL that net/http writes out as exactly t. It dials endpoint.
func (t target) url(scheme, endpoint, authority string) *url.URL {
	u := &url.URL{Scheme: scheme, Host: endpoint, Opaque: t.path, RawQuery: t.query, ForceQuery: t.hasQuery}
	if strings.HasPrefix(t.path, "//") {
		// As Opaque this would be read as a host. Path serves unless net/url would escape
		// it anew; what is left is the absolute form, which every server must accept.
		u.Opaque, u.RawPath = "", t.path
		if u.Path, _ = url.PathUnescape(t.path); u.EscapedPath() != t.path {
			u.Opaque = "//" + authority + t.path
		}
	}
	return u
}

// names reports whether authority, a host with an optional port, means host and port.
func names(authority, host string, port uint16) bool {
	name := authority
	if h, p, err := net.SplitHostPort(authority); err == nil {
		if p != strconv.Itoa(int(port)) {
			return false
		}
		name = h
	}
	normal, err := policy.NormalizeHost(name)
	return err == nil && normal == host
}
