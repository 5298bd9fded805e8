package proxy

import (
	"context"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
)

const (
	// sniffBytes of a body show whether it can be JSON; if it is compressed, that may take a whole block.
	sniffBytes, sniffCodedBytes = 4, 256 << 10
	// sniffBlankBytes are read if those could all be white space, as the first four of an MP4 file can.
	sniffBlankBytes = 512
	// smallJSON is the size up to which any JSON body is looked at, in case it calls an MCP tool.
	smallJSON = 32 << 10
)

// agentCall is the call to a model or to MCP tools that an exchange carries, if it does.
type agentCall struct {
	call      *agent.Call
	socket    *agent.Socket
	cancel    context.CancelFunc // ends the socket's waits
	listening bool               // the request was no call, but its answer may hold the results of some
	answered  bool
	unsent    bool // no connection was made for it
	read      bool // the answer goes through the call
}

// readAgent applies the rules for models and tools to a request that is otherwise allowed.
func (x *exchange) readAgent() *refusal {
	if x.body == nil && !x.isTunnel() {
		if x.r.Method == http.MethodGet && agent.AcceptsEvents(x.r.Header) {
			x.agent = agentCall{call: x.lend(agent.Route{}).Listen(), listening: true}
		}
		return nil
	}
	config := &x.flow.proxy.config
	route := agent.Find(x.flow.Target.Host, x.target.path)
	if route.Model() && x.isGRPC() {
		route = agent.Route{}
	}
	guarded := config.Agent.RestrictsMCP() || config.Reviewer.WantsContent()
	likely := route.Model() || agent.LooksLikeMCP(x.r.Header, x.target.path, x.target.query) || x.isSmallJSON()
	if route == (agent.Route{}) && !guarded && !likely {
		return nil
	}
	lent := x.lend(route)
	if d := lent.JudgeService(); d != nil {
		return refusalOf(d)
	}
	switch {
	case x.isTunnel():
		if route.Socket() && slices.ContainsFunc(x.question.Upgrade, isWebSocket) {
			lent.Context, x.agent.cancel = context.WithCancel(lent.Context)
			x.agent.socket = lent.Socket()
		}
		return nil
	case !guarded && !likely:
		return nil
	}
	return x.readCall(lent, guarded)
}

var grpcMethod = regexp.MustCompile(`^/(?:[A-Za-z_]\w*\.)+[A-Z]\w*/\w+$`)

// isGRPC tells a method such as /chat.Rooms/Messages from a model's API. The label alone would not do.
func (x *exchange) isGRPC() bool {
	kind := x.r.Header.Get("Content-Type")
	return (strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect+")) && grpcMethod.MatchString(x.target.path)
}

func (x *exchange) isSmallJSON() bool {
	header := x.r.Header
	return x.r.ContentLength > 0 && x.r.ContentLength <= smallJSON && header["Expect"] == nil && header["Content-Encoding"] == nil &&
		strings.HasPrefix(header.Get("Content-Type"), "application/json")
}

// plainJSON leaves out the types of streams, such as application/jsonl and application/json-seq.
var plainJSON = regexp.MustCompile(`^application/json(?:-rpc)?(?:$|[\s;,])`)

func (x *exchange) readCall(lent *agent.Exchange, guarded bool) *refusal {
	kind := strings.ToLower(strings.Join(x.r.Header["Content-Type"], ","))
	strict, codings := guarded || lent.Route.Model(), contentCodings(x.r.Header)
	if strict && (strings.Contains(kind, "utf-7") || strings.Contains(kind, "utf7")) {
		return &refusal{http.StatusUnsupportedMediaType, record.RuleHTTP, "the body has to be read before it may leave, and it is in UTF-7"}
	}
	// A long upload cannot be read ahead, nor can a stream, whose client may wait for an answer before it sends more.
	unheld := x.r.ContentLength > agent.MaxMessage || x.r.ContentLength < 0 && !plainJSON.MatchString(kind)
	if !lent.Route.Model() && (unheld && len(codings) == 0 || slices.Equal(codings, []string{"aws-chunked"})) {
		x.layTripwire(guarded)
		return nil
	}
	body, whole, problem := x.readJSON(len(codings) > 0)
	if problem != nil && (strict || problem.status != http.StatusUnsupportedMediaType) {
		return problem
	} else if problem != nil { // it can still be sent
		return nil
	}
	if strict && len(codings) > 0 {
		if !whole && agent.MayBeJSON(body) {
			return &refusal{http.StatusRequestEntityTooLarge, record.RuleHTTP, "the body is compressed JSON, and too long to be read before it leaves"}
		}
		if d := lent.JudgeCoded(x.ahead.raw, x.ahead.ended); d != nil {
			return refusalOf(d)
		}
	}
	call, d := lent.Open(body, whole)
	switch x.agent.call = call; {
	case d != nil:
		return refusalOf(d)
	case !whole && agent.MayBeJSON(body):
		x.layTripwire(guarded)
	}
	return nil
}

// readJSON is content for a body that may be JSON. Of any other it reads only enough to tell.
func (x *exchange) readJSON(coded bool) (body []byte, whole bool, problem *refusal) {
	sniff := sniffBytes
	if coded {
		sniff = sniffCodedBytes
	}
	body, whole, problem = x.content(sniff)
	if problem == nil && !coded && x.r.ContentLength > 0 && agent.MayBeJSON(body) {
		body, whole, problem = x.content(sniffBlankBytes)
	}
	if problem == nil && (!whole && agent.MayBeJSON(body) || !x.ahead.ended && agent.MayBeJSON(x.ahead.raw)) {
		return x.content(agent.MaxMessage)
	}
	return body, whole, problem
}

// amendCall puts in the body that the server must get. A tape has the client's own, so that
// it matches in a replay under any policy.
func (x *exchange) amendCall() {
	if call := x.agent.call; call != nil && call.Body != nil {
		_, _ = io.Copy(io.Discard, x.body.src) // it is in memory
		x.rewrite(call.Body)
	}
}

func (x *exchange) layTripwire(guarded bool) {
	if guarded {
		x.body.src = struct {
			io.Reader
			io.Closer
		}{agent.Tripwire(x.body.src, func(d *agent.Denial) { x.stop(refusalOf(d)) }), x.body.src}
		x.r.Body = x.body.src
	}
}

func (x *exchange) lend(route agent.Route) *agent.Exchange {
	config := &x.flow.proxy.config
	return &agent.Exchange{
		Watch: config.Agent, Recorder: config.Recorder, Reviewer: config.Reviewer, Leaks: config.Leaks,
		Redact: config.Secrets.Redact, Network: config.Rules.Current, Recheck: x.recheck,
		Context: x.r.Context(), ID: x.id, Host: x.flow.Target.Host, Process: x.flow.Process,
		Rule: x.verdict.Rule, Header: x.r.Header, Route: route,
	}
}

func refusalOf(d *agent.Denial) *refusal {
	if d.Rule == record.RuleLog {
		return cannotRecord
	}
	return &refusal{http.StatusForbidden, d.Rule, d.Reason}
}

// endAgent runs when the handler is done, whichever way.
func (x *exchange) endAgent() {
	if x.agent.socket != nil {
		x.agent.cancel()
		x.agent.socket.Close()
	}
	if x.agent.call != nil {
		x.mu.Lock()
		sent := x.agent.answered || x.upstream != "" && !x.agent.unsent
		x.mu.Unlock()
		x.agent.call.End(sent)
	}
}
