package proxy

import (
	"context"
	"errors"
	"io"
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// sniffBytes of a body show whether it can be JSON.
const sniffBytes = 16

// agentCall is the call to a model or to MCP tools that an exchange carries, if it does.
type agentCall struct {
	call      *agent.Call
	socket    *agent.Socket
	cancel    context.CancelFunc // ends the socket's waits
	listening bool               // the request was no call, but its answer may hold the results of some
	answered  bool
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
	guarded := config.Agent.RestrictsMCP() || config.Reviewer.WantsContent()
	likely := route.Model() || agent.LooksLikeMCP(x.r.Header, x.target.path, x.target.query)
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
	return x.readCall(lent, likely, guarded)
}

func (x *exchange) readCall(lent *agent.Exchange, likely, guarded bool) *refusal {
	kind := strings.ToLower(strings.Join(x.r.Header["Content-Type"], ","))
	strict, codings := guarded || lent.Route.Model(), contentCodings(x.r.Header)
	if strict && (strings.Contains(kind, "utf-7") || strings.Contains(kind, "utf7")) {
		return &refusal{http.StatusUnsupportedMediaType, record.RuleHTTP, "the body has to be read before it may leave, and it is in UTF-7"}
	}
	// The client of a stream may wait for an answer before it sends more, so that cannot be read ahead.
	media, _, _ := mime.ParseMediaType(kind) // "" if it is malformed
	stream := x.r.ContentLength < 0 && media != "application/json" && len(codings) == 0 && (!likely || strings.HasPrefix(media, "application/grpc"))
	opaque := slices.ContainsFunc(codings, func(c string) bool { return !isDecodable(c) })
	if !lent.Route.Model() && (stream || opaque && !(likely && guarded)) {
		x.layTripwire(guarded)
		return nil
	}
	body, whole, problem := x.content(sniffBytes)
	if problem == nil && !whole && agent.MayBeJSON(body) {
		body, whole, problem = x.content(agent.MaxMessage)
	}
	if problem != nil {
		return problem
	}
	call, d := lent.Open(body, whole)
	if x.agent.call = call; d != nil {
		return refusalOf(d)
	}
	if call != nil && call.Body != nil {
		x.rewrite(call.Body)
	}
	if !whole && agent.MayBeJSON(body) && guarded {
		if len(codings) > 0 {
			return &refusal{http.StatusRequestEntityTooLarge, record.RuleHTTP, "the body is compressed JSON, and too long to be searched for calls to MCP tools"}
		}
		x.layTripwire(guarded)
	}
	return nil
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
		sent := x.agent.answered || x.upstream != ""
		x.mu.Unlock()
		x.agent.call.End(sent)
	}
}

// inspectAnswer decides whether the answer to a call is read, and adds the codings that this must undo.
func (x *exchange) inspectAnswer(resp *http.Response, codings []string) (_ []string, read bool, _ *refusal) {
	call := x.agent.call
	if call == nil {
		return codings, false, nil
	}
	if x.agent.answered = true; resp.StatusCode >= http.StatusMultipleChoices {
		call.Refused(resp.StatusCode)
		return codings, false, nil
	}
	if !hasBody(x.r.Method, resp) || x.agent.listening && !isEventStream(resp) {
		return codings, false, nil
	}
	all := contentCodings(resp.Header)
	if len(all) <= maxCodings && !slices.ContainsFunc(all, func(c string) bool { return !isDecodable(c) }) {
		return all, true, nil
	}
	if call.Gated() {
		return nil, false, &refusal{http.StatusBadGateway, record.RuleUpstream, "the model's answer has to be read, and its Content-Encoding cannot be undone"}
	}
	return codings, false, nil
}

func isEventStream(resp *http.Response) bool {
	return strings.HasPrefix(strings.ToLower(resp.Header.Get("Content-Type")), "text/event-stream")
}

// errWithheld ends an answer whose client has been told why.
var errWithheld = errors.New("the rest of the answer is withheld")

// lateHead sends a response's header with the first bytes of its body.
type lateHead struct {
	io.Writer
	send func() // nil once it has been called
}

func (l *lateHead) Write(p []byte) (int, error) {
	l.begin()
	return l.Writer.Write(p)
}

func (l *lateHead) begin() {
	if send := l.send; send != nil {
		l.send = nil
		send()
	}
}

// relayAnswer passes on the header and the body of the answer to a call.
func (x *exchange) relayAnswer(out flusher, resp *http.Response, codings []string) error {
	header, call := x.w.Header(), x.agent.call
	client := &lateHead{out, func() { x.writeHeader(resp.StatusCode) }}
	if call.Gated() {
		delete(header, "Content-Length")
	}
	// A plain answer that is denied gets a status that says so.
	if !call.Gated() || isEventStream(resp) {
		if client.begin(); out.control.Flush() != nil {
			return http.ErrAbortHandler
		}
	}
	body, done, err := x.decoded(resp, codings)
	if err != nil {
		return err
	}
	defer done()
	stream := call.Answer(client)
	if err = x.masker.Copy(stream, body, false); err == nil {
		err = stream.End()
	}
	d, denied := errors.AsType[*agent.Denial](err)
	if !denied || !call.Gated() || x.cut.Load() != nil {
		client.begin()
		return err
	}
	d = &agent.Denial{Rule: d.Rule, Reason: x.masker.String(d.Reason)}
	text, isEvent := stream.Failure(d)
	x.record("", x.verdict.Rule, "the answer was cut short ("+d.Rule+"): "+d.Reason, resp.StatusCode)
	if client.send != nil && !isEvent {
		clear(header)
		header.Set(RuleHeader, plain.Text(d.Rule))
		header.Set(ReasonHeader, plain.Text(d.Reason))
		header.Set("Content-Type", "application/json")
		header.Set("Content-Length", strconv.Itoa(len(text)))
		client.send = func() { x.writeHeader(http.StatusForbidden) }
	}
	if _, err := client.Write(text); err != nil {
		return err
	}
	return errWithheld
}
