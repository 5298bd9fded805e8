package policy

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// Proxy says which corporate proxy the gateway goes out through. The zero value is none.
// Its URLs may hold credentials, so only their Scheme and Host are fit to show.
type Proxy struct {
	// HTTP is for plain HTTP, and HTTPS for everything else over TCP. Each has the scheme
	// http or https and a normalised host with a port, or is nil for a direct connection.
	HTTP, HTTPS *url.URL
	// NoProxy lists the destinations that go direct, as NO_PROXY does.
	NoProxy string
	// Err says why a proxy variable cannot be used. No connection that could need it is made.
	Err error
}

// DecideUnresolved says whether a proxy may be given the target's name, so that DecideAddress
// never sees the address. Verified says that the server must show a certificate for the name.
// The workload must not be free to choose a name that leads where it likes, and no denied range may apply.
func (n *Network) DecideUnresolved(t Target, verified bool) Decision {
	host, err := NormalizeHost(t.Host)
	if err != nil {
		return byDefault("%v", err)
	}
	if d := n.DecideConnect(t); !d.Allowed {
		return d
	}
	for _, r := range n.deny {
		if r.cidr.IsValid() && r.reaches(t) {
			d := r.decision()
			d.Reason += ", which cannot be checked without the address"
			return d
		}
	}
	if d, denied := n.fleet.deniesSomeAddress(); denied {
		d.Reason += "; that cannot be checked without the address"
		return d
	}
	for _, r := range n.allow {
		narrow := r.host == host || verified && strings.Count(r.host, ".") >= 2
		if narrow && r.coversHost(host, literalAddr(host)) && r.reaches(t) {
			return r.decision()
		}
	}
	return byDefault("that takes a rule for %s itself or, for inspected HTTPS, a wildcard within one domain", host)
}

const proxyOrigin = "network.proxy"

func (l *loader) readProxy(f field) {
	s, ok := f.word()
	if !ok {
		return
	}
	l.policy.origins[proxyOrigin], l.policy.Network.Proxy = f.ruleID(), Proxy{}
	if s == "none" {
		return
	}
	u, err := parseProxy(s)
	if err != nil {
		f.failf("write it like http://proxy.example.com:3128, or none", "%w", err)
	}
	l.policy.Network.Proxy = Proxy{HTTP: u, HTTPS: u}
}

// parseProxy never quotes s, which may hold a password.
func parseProxy(s string) (*url.URL, error) {
	u, err := url.Parse(s)
	switch {
	case err != nil || u.Host == "" || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "":
		return nil, errors.New("it is not a proxy's URL; special characters in a password need percent-encoding")
	case u.Scheme != ProtocolHTTP && u.Scheme != ProtocolHTTPS:
		return nil, errors.New("only http:// and https:// proxies are supported")
	}
	port := usualPort(u.Scheme)
	if u.Port() != "" {
		port = parsePort(u.Port())
	}
	host, err := NormalizeHost(u.Hostname())
	if err != nil || port == 0 {
		return nil, errors.New("the proxy's host or port is not valid")
	}
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	return &url.URL{Scheme: u.Scheme, User: u.User, Host: fmt.Sprint(host, ":", port)}, nil
}

// finishProxy takes from the host's environment what the policy leaves open.
func (l *loader) finishProxy() {
	getenv := func(name string) (string, string) {
		if s := strings.TrimSpace(l.opts.Getenv(name)); s != "" {
			return name, s
		}
		name = strings.ToLower(name)
		return name, strings.TrimSpace(l.opts.Getenv(name))
	}
	p := &l.policy.Network.Proxy
	fromHost := func(name string) *url.URL {
		name, s := getenv(name)
		if s == "" {
			return nil
		}
		if !strings.Contains(s, "://") {
			s = "http://" + s
		}
		u, err := parseProxy(s)
		if err != nil {
			p.Err = fmt.Errorf("cannot use the host's %s: %w; correct it, or set network.proxy to a URL or none", name, err)
		}
		return u
	}
	if l.policy.origins[proxyOrigin] == "" {
		p.HTTP, p.HTTPS = fromHost("HTTP_PROXY"), fromHost("HTTPS_PROXY")
	}
	if *p != (Proxy{}) {
		_, p.NoProxy = getenv("NO_PROXY")
	}
	for i, v := range l.policy.Env {
		if v.FromHost && strings.HasSuffix(strings.ToUpper(v.Name), "_PROXY") && strings.Contains(l.opts.Getenv(v.Name), "@") {
			l.env[i].failf("remove it from env: the gateway uses the proxy, and the sandbox needs no setting",
				"%s would carry the proxy's credentials into the sandbox", v.Name)
		}
	}
}
