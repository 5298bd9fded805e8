package policy

import (
	"slices"
	"strings"
)

// PathReadings returns a request's path as it was sent, and then each other path that a server
// might take it for. It returns nil when there is no telling.
func PathReadings(raw string) []string {
	all := readings(raw)
	if all == nil {
		return nil
	}
	paths := []string{raw}
	for _, segments := range all {
		paths = appendNew(paths, "/"+strings.Join(segments, "/"))
	}
	return paths
}

// OverridingMethods returns the methods that a request's headers tell a server to use in place of its own.
func OverridingMethods(header map[string][]string) (methods []string) {
	for name, values := range header {
		if name = strings.ToLower(strings.ReplaceAll(name, "_", "-")); name == "x-http-method-override" || name == "x-http-method" || name == "x-method-override" {
			methods = append(methods, strings.Fields(strings.ToUpper(strings.ReplaceAll(strings.Join(values, " "), ",", " ")))...)
		}
	}
	return asSet(methods)
}

// TestsHeaders reports whether the decision on a request could depend on its headers.
func (n *Network) TestsHeaders(req Request) bool {
	if slices.ContainsFunc(n.ceilings, func(c ceiling) bool { return c.rules.TestsHeaders(req) }) {
		return true
	}
	host, _ := NormalizeHost(req.Host) // one that is malformed is covered by no rule
	return slices.ContainsFunc(slices.Concat(n.allow, n.deny, n.ask), func(r *netRule) bool {
		return r.headers != nil && (r.coversHost(host, literalAddr(host)) || r.coversHost(host, n.knownAddr(host))) &&
			r.coversCaller(req.Caller) && r.shortfall(&req, &requestPath{raw: req.Path}) >= missHeader
	})
}
