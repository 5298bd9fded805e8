package policytest

import (
	"cmp"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/intent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Question is a request or a flow to judge.
type Question struct {
	Destination string // a URL, or HOST[:PORT]
	Protocol    string // what the bytes of a tcp:// or udp:// flow are
	Process     *event.Process
	// Ancestors holds the names by which Process.Ancestors were started, as far as they are known.
	Ancestors []string

	// The rest is for a request.
	Method   string
	Header   http.Header
	Upgrades []string
	Body     []byte
}

// Network takes a request or a flow through the gateway's steps, as far as they need no look-up.
func (j *Judge) Network(q Question) (Verdict, error) {
	req, scheme, err := requestFor(q.Destination)
	if err != nil {
		return Verdict{}, err
	}
	req.Caller = callerOf(q.Process, q.Ancestors)
	endpoint := net.JoinHostPort(req.Host, strconv.Itoa(int(req.Port)))
	if scheme == policy.ProtocolICMP {
		endpoint = req.Host
	}
	n := j.loop.State().Network
	v := Verdict{Action: scheme + "://" + endpoint, Decision: n.DecideConnect(req.Target)}
	bytes, isRequest := strings.ToLower(q.Protocol), scheme == policy.ProtocolHTTP || scheme == policy.ProtocolHTTPS
	switch {
	case bytes != "" && scheme != policy.ProtocolTCP && scheme != policy.ProtocolUDP:
		return v, errors.New("a protocol needs a tcp:// or udp:// URL")
	case bytes != "":
		v.Action += " carrying " + bytes
	case req.TLS:
		bytes = policy.ProtocolTLS
	case scheme != policy.ProtocolTCP && req.Transport == "":
		bytes = scheme
	}
	if isRequest {
		q.fill(&req)
		v.Action = req.Method + " " + v.Action + req.Path
		if req.Upgrade != nil {
			v.Action += " with an upgrade to " + strings.Join(req.Upgrade, " or ")
		}
	} else if q.Method != "" || len(q.Header) > 0 || q.Upgrades != nil || q.Body != nil {
		return v, errors.New("a method, headers, an upgrade and a body need an HTTP request")
	}
	inspected := isRequest && !passesRaw(n, req)
	switch {
	case req.Port == 53:
		v.Decision = policy.Decision{Rule: policy.DefaultRule, Reason: "the gateway's own resolver answers on port 53, and nothing is forwarded"}
	case v.Allowed && !inspected:
		if v.Decision = n.DecideStream(req.Target, bytes); v.Allowed {
			v.Reason += ", uninspected"
		}
	}
	flow := &event.Event{Kind: event.NetConnect, Process: q.Process, Net: &event.Net{
		Conn: j.seq + 1, Protocol: cmp.Or(req.Transport, policy.ProtocolTCP), Host: req.Host, Port: req.Port,
	}}
	if _, err := netip.ParseAddr(req.Host); err == nil {
		flow.Net.Addr = req.Host
	}
	v.Decision = j.review(&review.Action{Event: flow, Decision: v.Decision})
	if j.observe(flow, v.Decision); v.Allowed && inspected {
		e := &event.Event{Kind: event.HTTPRequest, Process: q.Process, HTTP: &event.HTTP{
			Conn: flow.Net.Conn, ID: j.seq + 1, Scheme: scheme, Method: req.Method, Host: req.Host, Port: req.Port,
			Path: req.Path, Upgrade: strings.Join(req.Upgrade, ", "),
		}}
		if d := j.request(q, req, e); !d.Allowed || !v.Ask {
			v.Decision = d
		}
	}
	if v.Allowed && v.Rate.Count > 0 {
		v.Reason += ", at most " + v.Rate.String()
	}
	if d, known := decideAddress(n, req.Target, ""); v.Allowed && !known {
		v.Reason += "; its address is checked once it is looked up"
	} else if v.Allowed && !d.Allowed {
		v.Decision = d
	}
	return v, nil
}

// request judges a request on a connection that is allowed and inspected.
func (j *Judge) request(q Question, req policy.Request, e *event.Event) policy.Decision {
	n := j.loop.State().Network
	d := n.DecideRequest(req)
	for _, method := range policy.OverridingMethods(req.Header) {
		req.Method = method
		if other := n.DecideRequest(req); d.Allowed && (!other.Allowed || other.Ask) {
			d = other
		}
	}
	_, query, _ := strings.Cut(strings.Split(q.Destination, "#")[0], "?")
	in, err := intent.Read(intent.Request{
		Path: req.Path, Query: query, Header: q.Header, Length: int64(len(q.Body)), Upgrade: req.Upgrade != nil,
		Content: func(limit int) ([]byte, bool, error) {
			return q.Body[:min(limit, len(q.Body))], len(q.Body) <= limit, nil
		},
	}, j.loop.Rules.Rego != nil)
	if d.Allowed && err != nil && j.loop.Rules.Rego != nil {
		d = intent.Unjudged(err)
	}
	if e.HTTP.GraphQL = in.GraphQL; in.Push != nil {
		e.HTTP.Git = &in.Push.Git
	}
	d = j.review(&review.Action{Event: e, Decision: d, Header: q.Header, Query: query, Body: in.Body, Unread: in.Unread})
	if !d.Allowed {
		j.observe(e, d)
		return d
	}
	call, denied := j.openModel(e, q)
	if denied != nil {
		j.observe(e, denial(denied))
		return denial(denied)
	}
	if d = j.screen(j.next(e), d); call != nil {
		call.End(d.Allowed)
	}
	return d
}

// screen is the detections' step, which comes just before an allowed request is sent.
func (j *Judge) screen(e *event.Event, d policy.Decision) policy.Decision {
	if _, _ = j.loop.Screen(e); e.Verdict == event.Deny { // see log
		return policy.Decision{Rule: e.Rule, Reason: e.Reason}
	}
	return d
}

// passesRaw reports whether a request would go through without being looked at.
func passesRaw(n *policy.Network, req policy.Request) bool {
	offered, scheme := n.Protocols(req.Target), policy.ProtocolHTTP
	if req.TLS {
		scheme = policy.ProtocolHTTPS
	}
	return req.TLS && slices.Contains(offered, policy.ProtocolTLS) || slices.Contains(offered, policy.ProtocolTCP) && !slices.Contains(offered, scheme)
}

// decideAddress judges the address of a target, if it is pinned, is the host itself, or is the one that was dialled.
func decideAddress(n *policy.Network, t policy.Target, dialled string) (_ policy.Decision, known bool) {
	addr, pinned := n.Hosts[t.Host]
	if !pinned {
		addr, _ = netip.ParseAddr(t.Host) // the zero Addr for a name
	}
	if !addr.IsValid() && n.Proxy.HTTP == nil && n.Proxy.HTTPS == nil {
		withPort, _ := netip.ParseAddrPort(dialled)
		addr, _ = netip.ParseAddr(dialled)
		addr = cmp.Or(addr, withPort.Addr())
	}
	return n.DecideAddress(t, addr, pinned), addr.IsValid()
}

func callerOf(p *event.Process, names []string) policy.Caller {
	if p == nil {
		return nil
	}
	caller := policy.Caller{{Exe: p.Exe, Name: p.Name}}
	for i, exe := range p.Ancestors {
		name := exe
		if i < len(names) && names[i] != "" {
			name = names[i]
		}
		caller = append(caller, policy.Program{Exe: exe, Name: filepath.Base(name)})
	}
	return caller
}

func (q Question) fill(req *policy.Request) {
	req.Method, req.Header = strings.ToUpper(cmp.Or(q.Method, "GET")), q.Header
	req.Upgrade = append(req.Upgrade, q.Upgrades...)
	if req.Method == "CONNECT" {
		req.Path = ""
	}
	for _, value := range q.Header["Upgrade"] {
		req.Upgrade = append(req.Upgrade, strings.Split(value, ",")...)
	}
}
