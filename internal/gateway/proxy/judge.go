package proxy

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// methodOverrides are headers that many servers obey in place of the method.
var methodOverrides = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// overridesIn returns the names of the methodOverrides in a header. CGI reads _ as -.
func overridesIn(header http.Header) (found []string) {
	for name := range header {
		if strings.HasPrefix(name, "X") && slices.ContainsFunc(methodOverrides, func(override string) bool {
			return len(name) == len(override) && strings.EqualFold(strings.ReplaceAll(name, "_", "-"), override)
		}) {
			found = append(found, name)
		}
	}
	slices.Sort(found)
	return found
}

func denial(rule, format string, args ...any) policy.Decision {
	return policy.Decision{Rule: rule, Reason: fmt.Sprintf(format, args...)}
}

// isMereOffer reports whether a client can do without this upgrade, as Java's can without
// those that they ask for unbidden. It would carry requests that no rule sees, so it is dropped.
func isMereOffer(protocol string) bool {
	name, _, _ := strings.Cut(protocol, "/")
	return name == "h2c" || name == "h2" || name == "http" || name == "tls"
}

// examine refuses what no policy could allow, and words the question for the policy.
func (x *exchange) examine() *refusal {
	f, r := x.flow, x.r
	var err error
	if r.Method == http.MethodConnect {
		x.target, err = parseAuthority(r.RequestURI)
	} else {
		x.target, err = parseTarget(r.RequestURI)
	}
	x.question = policy.Request{Target: f.Target, TLS: f.secure, Method: r.Method, Path: x.target.path}
	if r.Header["Upgrade"] != nil {
		x.question.Upgrade = slices.DeleteFunc(tokens(r.Header, "Upgrade"), isMereOffer)
	}
	switch {
	case f.barred != nil:
		return forbid(*f.barred)
	case err != nil:
		return forbidden(record.RuleHTTP, "%v", err)
	case r.Method != http.MethodConnect && strings.EqualFold(r.Method, http.MethodConnect):
		return forbidden(record.RuleHTTP, "a server could take the method %q for CONNECT", r.Method)
	case r.Header[":protocol"] != nil:
		return forbidden(record.RuleTunnel, "upgrades are carried only over HTTP/1.1")
	case x.target.scheme != "" && x.target.scheme != x.scheme():
		return forbidden(record.RuleHost, "the connection is %s, but the request asks for %.16q", x.scheme(), x.target.scheme)
	}
	// A Host can stand beside an :authority or an absolute target. HTTP/1.0 may have none.
	// Those of CONNECT name the far end of the tunnel, and only the target is passed on.
	if r.Method != http.MethodConnect {
		if problem := x.checkAuthority(r.Host); problem != nil {
			return problem
		}
		for _, authority := range r.Header["Host"] {
			if problem := x.checkAuthority(authority); problem != nil {
				return problem
			}
		}
	}
	x.question.Header = x.headerUpstream()
	return nil
}

func (x *exchange) checkAuthority(authority string) *refusal {
	to := x.flow.Target
	if authority == "" || authority == to.Host || authority == x.endpoint() || names(authority, to.Host, to.Port) {
		return nil
	}
	return forbidden(record.RuleHost, "the connection is to %s, but the request asks for %.255q", x.endpoint(), authority)
}

// headerUpstream returns the fields that a rule can test as the server will get them,
// but for secrets. A field that is dropped on the way must not satisfy a rule.
func (x *exchange) headerUpstream() http.Header {
	header := x.r.Header
	connection := header["Connection"]
	usual := connection == nil || len(connection) == 1 && strings.EqualFold(connection[0], "keep-alive")
	if usual && header["Http2-Settings"] == nil && !x.scope.Entrusted() && !x.isTunnel() {
		return header
	}
	header = maps.Clone(header)
	dropHopByHop(header)
	if x.scope.Entrusted() {
		askScannable(header)
	}
	x.dropExtensions(header)
	return header
}

// judge gives the verdict on a request, short of the address that it will go to.
func (x *exchange) judge(network *policy.Network) policy.Decision {
	if !x.flow.Verdict.Allowed { // it was denied at its SYN, which says best why
		if d := x.flow.judge(network); !d.Allowed {
			return d
		}
	}
	d := x.decide(network, x.question)
	if d.Allowed && x.question.Method == http.MethodConnect {
		// The server dials the far end, so that needs no allow rule; but a deny rule holds.
		far := network.DecideConnect(policy.Target{Host: x.target.farHost, Port: x.target.farPort, Caller: x.flow.Target.Caller})
		if !far.Allowed && far.Rule != policy.DefaultRule {
			return denial(far.Rule, "the tunnel would lead to %s, and %s", x.target.path, far.Reason)
		}
	}
	return d
}

func (x *exchange) decide(network *policy.Network, question policy.Request) policy.Decision {
	d := x.decideMethod(network, question)
	for _, name := range overridesIn(question.Header) {
		for _, method := range tokens(question.Header, name) {
			if !d.Allowed {
				return d
			}
			question.Method = strings.ToUpper(method)
			if other := x.decideMethod(network, question); !other.Allowed {
				return denial(other.Rule, "%s names another method, and %s", name, other.Reason)
			} else if other.Ask && !d.Ask {
				d.Ask, d.Rule, d.Reason = true, other.Rule, other.Reason
			} else if other.Rule == policy.LearnRule && !d.Ask {
				d.Rule, d.Reason = other.Rule, other.Reason
			}
		}
	}
	return d
}

func (x *exchange) decideMethod(network *policy.Network, question policy.Request) policy.Decision {
	d, method := network.DecideRequest(question), question.Method
	if d.Allowed && (strings.EqualFold(method, http.MethodTrace) || strings.EqualFold(method, "TRACK")) && x.scope.Entrusted() {
		return denial(record.RuleSecret, "%s asks a host that holds a secret to send the request back", method)
	}
	return d
}
