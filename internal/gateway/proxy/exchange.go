package proxy

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The headers that explain an answer made by the gateway.
const (
	RuleHeader   = "Zariba-Rule"
	ReasonHeader = "Zariba-Reason"
)

// patience is how long the event of an allowed request waits for its status.
const patience = 3 * time.Second

// refusal is an answer of our own.
type refusal struct {
	status       int
	rule, reason string
}

var cannotRecord = &refusal{http.StatusServiceUnavailable, record.RuleLog, "the event log cannot be written"}

// exchange is one request and its response.
type exchange struct {
	flow    *flow
	w       http.ResponseWriter
	r       *http.Request
	target  target
	verdict policy.Decision
	scope   *secrets.Scope
	masker  *mask.Masker
	body    *requestBody // nil if there is none

	// mu orders the handler, the transport's callbacks and the patience timer.
	mu       sync.Mutex
	upstream string // the address that was dialled
	recorded bool   // the verdict has its event
	settled  bool   // the wait for an answer is over
}

func (f *flow) handle(w http.ResponseWriter, r *http.Request) {
	x := &exchange{flow: f, w: w, r: r, scope: f.scope, masker: f.scope.Masker()}
	if r.ContentLength != 0 {
		x.body = &requestBody{src: r.Body, http2: r.ProtoMajor == 2}
		defer x.body.release(w)
	}
	if x.verdict = x.judge(); !x.verdict.Allowed {
		x.deny(&refusal{http.StatusForbidden, x.verdict.Rule, x.verdict.Reason})
		return
	}
	select {
	case f.proxy.requests <- struct{}{}:
		defer func() { <-f.proxy.requests }()
		x.forward()
	default:
		x.deny(&refusal{http.StatusServiceUnavailable, record.RuleLimit, fmt.Sprintf("the sandbox has %d requests in flight", MaxRequests)})
	}
}

func (x *exchange) forward() {
	out, err := x.outgoing()
	if err != nil {
		x.deny(&refusal{http.StatusForbidden, record.RuleSecret, err.Error()})
		return
	}
	timer := time.AfterFunc(patience, x.recordUnanswered)
	resp, failure := x.flow.proxy.config.Upstream.Send(out)
	timer.Stop()

	x.mu.Lock()
	x.settled = true
	x.mu.Unlock()
	if failure != nil {
		x.fail(failure)
		return
	}
	defer func() { _ = resp.Body.Close() }() // its errors have come from Read

	codings, problem := x.inspect(resp)
	if problem != nil {
		// The request did leave, so its verdict stands.
		x.record(event.Allow, x.verdict.Rule, "the answer was withheld ("+problem.rule+"): "+problem.reason, problem.status)
		x.refuse(problem)
		return
	}
	if !x.record(event.Allow, x.verdict.Rule, "", resp.StatusCode) {
		x.refuse(cannotRecord)
		return
	}
	if x.relay(resp, codings) != nil {
		panic(http.ErrAbortHandler) // so that the client sees a broken response, not a short one
	}
}

// fail ends an allowed request that got no answer.
func (x *exchange) fail(failure *upstream.Error) {
	connected := x.upstream != ""
	if failure.Addr.IsValid() {
		x.upstream = failure.Addr.String()
	}
	r := &refusal{http.StatusBadGateway, failure.Rule, failure.Reason}
	switch {
	case failure.Rule == record.RuleLimit || failure.Rule == record.RuleLog || failure.Rule == record.RuleBarrier:
		r.status = http.StatusServiceUnavailable
	case failure.Denied:
		r.status = http.StatusForbidden
	}
	switch {
	case failure.Denied && !connected:
		x.record(event.Deny, r.rule, r.reason, r.status)
	case failure.Denied: // a part may have left, so the log must not say that nothing did
		x.record(event.Allow, x.verdict.Rule, "the request was cut short ("+r.rule+"): "+r.reason, r.status)
	case x.r.Context().Err() != nil:
		x.record(event.Allow, x.verdict.Rule, r.reason, 0)
		panic(http.ErrAbortHandler)
	default:
		x.record(event.Allow, x.verdict.Rule, r.reason, r.status)
	}
	x.refuse(r)
}

func (x *exchange) scheme() string {
	if x.flow.secure {
		return "https"
	}
	return "http"
}

func (x *exchange) endpoint() string {
	return net.JoinHostPort(x.flow.Target.Host, strconv.Itoa(int(x.flow.Target.Port)))
}

// recordUnanswered logs a request whose answer is slow. Its status follows in a second event.
func (x *exchange) recordUnanswered() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if !x.settled {
		x.record(event.Allow, x.verdict.Rule, "", 0)
	}
}

// record emits an http.request event. An allowed request has a reason only if it failed.
// Call it with mu held, or once settled is set.
func (x *exchange) record(verdict event.Verdict, rule, reason string, status int) bool {
	if x.recorded && verdict == event.Allow {
		verdict = "" // this only adds the outcome
	}
	x.recorded = true
	f := x.flow
	return f.proxy.config.Recorder.Record(&event.Event{
		Kind: event.HTTPRequest, Verdict: verdict, Rule: rule, Reason: reason, Process: f.Process,
		HTTP: &event.HTTP{
			Conn: f.Net.Conn, Scheme: x.scheme(), Method: x.r.Method, Host: f.Target.Host, Port: f.Target.Port,
			Path: cmp.Or(x.target.path, x.r.URL.EscapedPath()), Status: status, Upstream: x.upstream,
		},
	})
}

func (x *exchange) deny(r *refusal) {
	x.record(event.Deny, r.rule, r.reason, r.status)
	x.refuse(r)
}

func (x *exchange) refuse(r *refusal) {
	rule, reason := plain.Text(r.rule), plain.Text(x.masker.String(r.reason))
	verb := "could not complete"
	if r.status == http.StatusForbidden {
		verb = "denied"
	}
	text := fmt.Sprintf("Zariba %s this request.\nRule: %s\nReason: %s\n", verb, rule, reason)
	header := x.w.Header()
	header.Set(RuleHeader, rule)
	header.Set(ReasonHeader, reason)
	header.Set("Content-Type", "text/plain; charset=utf-8")
	header.Set("Content-Length", strconv.Itoa(len(text)))
	if !x.flow.Verdict.Allowed || x.r.ProtoMajor == 1 && x.r.Method == http.MethodConnect {
		header.Set("Connection", "close")
	}
	x.writeHeader(r.status)
	_, _ = io.WriteString(x.w, text) // the client may have left
}

func (x *exchange) writeHeader(status int) {
	if x.r.ProtoMajor == 1 && x.body != nil && !x.body.finished.Load() {
		// The rest of the body may never be read, and must not be taken for a request.
		x.w.Header().Set("Connection", "close")
	}
	x.w.WriteHeader(status)
}
