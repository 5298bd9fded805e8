package proxy

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// methodOverrides are headers that many servers obey in place of the method.
var methodOverrides = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

func denial(rule, format string, args ...any) policy.Decision {
	return policy.Decision{Rule: rule, Reason: fmt.Sprintf(format, args...)}
}

// isTunnel reports whether a client needs this upgrade. h2c and TLS are mere offers
// that Java's clients make unasked; those are dropped.
func isTunnel(protocol string) bool { return protocol != "h2c" && !strings.HasPrefix(protocol, "tls/") }

// judge gives the verdict on a request, short of the address that it will go to.
func (x *exchange) judge() policy.Decision {
	f, r := x.flow, x.r
	var err error
	x.target, err = parseTarget(r.RequestURI)
	switch {
	case !f.Verdict.Allowed:
		return f.Verdict
	case strings.EqualFold(r.Method, http.MethodConnect):
		return denial(record.RuleTunnel, "CONNECT would open a tunnel that cannot be inspected")
	case slices.ContainsFunc(tokens(r.Header, "Upgrade"), isTunnel):
		return denial(record.RuleTunnel, "an upgrade to %.64q would open a tunnel that cannot be inspected", r.Header.Get("Upgrade"))
	case err != nil:
		return denial(record.RuleHTTP, "%v", err)
	case x.target.scheme != "" && x.target.scheme != x.scheme():
		return denial(record.RuleHost, "the connection is %s, but the request asks for %.16q", x.scheme(), x.target.scheme)
	}
	// HTTP/2 can carry a Host beside its :authority. HTTP/1.0 may have neither.
	for _, authority := range append([]string{r.Host}, r.Header["Host"]...) {
		if authority != "" && !names(authority, f.Target.Host, f.Target.Port) {
			return denial(record.RuleHost, "the connection is to %s, but the request asks for %.255q", x.endpoint(), authority)
		}
	}
	d := x.judgeAs(r.Method)
	for _, name := range methodOverrides {
		for _, method := range tokens(r.Header, name) {
			if !d.Allowed {
				return d
			}
			if other := x.judgeAs(strings.ToUpper(method)); !other.Allowed {
				return denial(other.Rule, "%s names another method, and %s", name, other.Reason)
			}
		}
	}
	return d
}

func (x *exchange) judgeAs(method string) policy.Decision {
	f := x.flow
	d := f.proxy.config.Rules.Current().DecideRequest(policy.Request{Target: f.Target, TLS: f.secure, Method: method, Path: x.target.path})
	if d.Allowed && f.scope.Entrusted() && (strings.EqualFold(method, http.MethodTrace) || strings.EqualFold(method, "TRACK")) {
		return denial(record.RuleSecret, "%s asks a host that holds a secret to send the request back", method)
	}
	return d
}
