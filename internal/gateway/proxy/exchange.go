package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/intent"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/http1"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// patience is how long the event of an allowed request waits for its status.
const patience = 3 * time.Second

// exchange is one request and its response.
type exchange struct {
	flow   *flow
	w      http.ResponseWriter
	r      *http.Request
	http1  *http1.Response    // under w; nil in HTTP/2
	cancel context.CancelFunc // ends r's context, and in HTTP/1 the connection

	id        uint64
	git       *event.Git
	push      *intent.Push
	graphQL   *event.GraphQL
	agent     agentCall
	ahead     readAhead
	sightings sightings
	hold      *live.Hold
	target    target
	question  policy.Request // what the policy is asked; it does not change once judged
	verdict   policy.Decision
	scope     *secrets.Scope
	masker    *mask.Masker
	body      *requestBody // nil if there is none
	relayed   bool         // the server's whole answer has been passed on

	control *http.ResponseController // of the client's own writer

	// cut is why the request was stopped after its verdict, if it was.
	cut       atomic.Pointer[refusal]
	stopping  sync.Mutex // keeps the handler from returning while it is being stopped
	stage     atomic.Int32
	explained bool          // cut has its event
	over      chan struct{} // closed once nothing more can be sent upstream

	// mu orders the handler, the transport's callbacks and the patience timer.
	mu       sync.Mutex
	upstream string // the address that was dialled
	recorded bool   // the verdict has its event
	settled  bool   // the wait for an answer is over
}

func (f *flow) handle(x *exchange) {
	f.active.Add(1)
	defer f.active.Add(-1)
	x.id, x.scope, x.masker = f.proxy.lastID.Add(1), f.scope, f.scope.Masker()
	if x.r.ContentLength != 0 {
		x.body = &requestBody{x: x, src: x.r.Body, http2: x.r.ProtoMajor == 2}
		defer x.body.release(x.w)
	}
	problem := x.examine()
	// The head has been read, so whatever the sandbox did before it sent that must be judged first.
	_ = f.proxy.config.Upstream.Pass() // if it fails, it fails again before anything leaves
	if x.scanHead(); problem != nil {
		x.deny(problem)
		return
	}
	x.over, x.control = make(chan struct{}), http.NewResponseController(x.w)
	verdict, hold := f.proxy.config.Rules.Hold(x.judge, x.revoke)
	if x.verdict, x.hold = verdict, hold; !verdict.Allowed {
		x.scanRefused()
		x.deny(forbid(verdict))
		return
	}
	defer hold.Release()
	defer x.conclude()
	if problem := x.checkTunnel(); problem != nil {
		x.deny(problem)
		return
	}
	if f.proxy.requests.Add(1) > MaxRequests {
		f.proxy.requests.Add(-1)
		x.deny(&refusal{http.StatusServiceUnavailable, record.RuleLimit, fmt.Sprintf("the sandbox has %d requests in flight", MaxRequests)})
		return
	}
	defer f.proxy.requests.Add(-1)
	defer x.dropContent()
	defer x.endAgent()
	if !x.review() {
		return
	}
	if failure := f.proxy.config.Upstream.Admit(verdict); failure != nil {
		x.fail(failure)
		return
	}
	if x.screen() {
		x.forward()
	}
}

// forward gets an allowed request its answer.
func (x *exchange) forward() {
	config := &x.flow.proxy.config
	// A body that came with its head can leave with it.
	atHand := x.http1 != nil && x.r.ContentLength > 0 && (x.ahead.ended || x.r.ContentLength <= int64(x.http1.Buffered())) && x.r.Header["Expect"] == nil
	if config.Record != nil {
		var done func(complete bool)
		x.w, x.r, done = config.Record.Wrap(x.w, x.r, x.origin())
		defer func() { done(x.relayed) }()
		if x.body != nil {
			x.body.src = x.r.Body
		}
	}
	if x.body != nil && x.r.Trailer != nil {
		x.body.src = &trailedBody{ReadCloser: x.body.src, x: x}
	}
	if config.Replay != nil {
		x.replay()
		return
	}
	x.amendCall()
	out, err := x.outgoing()
	if err != nil {
		x.deny(&refusal{http.StatusForbidden, record.RuleSecret, err.Error()})
		return
	}
	if x.isTunnel() {
		x.tunnel(out)
		return
	}
	if atHand && out.Body == io.ReadCloser(x.body) {
		content := make([]byte, out.ContentLength)
		if _, err := io.ReadFull(x.body, content); err != nil && x.cut.Load() != nil {
			x.refuseCut()
			return
		} else if failure, ok := errors.AsType[*upstream.Error](err); ok {
			x.fail(failure)
			return
		} else if err != nil {
			panic(http.ErrAbortHandler)
		}
		out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil }
		out.Body, _ = out.GetBody()
	}
	if resp := x.send(out); resp != nil { //nolint:bodyclose // answer closes it
		x.answer(resp)
	}
}

// send returns the server's answer, or else refuses the request and returns nil.
func (x *exchange) send(out *http.Request) *http.Response {
	timer := time.AfterFunc(patience, x.recordUnanswered)
	resp, failure := x.flow.proxy.config.Upstream.Send(out)
	timer.Stop()
	x.settle()
	if failure != nil {
		x.fail(failure)
		return nil
	}
	return resp
}

func (x *exchange) settle() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.settled = true
}

// replay answers from the tape. No secret is put in, and nothing is dialled.
func (x *exchange) replay() {
	r := *x.r
	if x.body != nil {
		r.Body = x.body
	}
	resp, err := x.flow.proxy.config.Replay.Answer(&r, x.origin())
	x.settle()
	switch {
	case x.cut.Load() != nil:
		if err == nil {
			_ = resp.Body.Close() // it was never read
		}
		x.refuseCut()
	case err != nil:
		x.deny(&refusal{http.StatusBadGateway, RuleReplay, err.Error()})
	default:
		x.answer(resp)
	}
}

// answer passes a response on, if it may be seen.
func (x *exchange) answer(resp *http.Response) {
	defer func() { _ = resp.Body.Close() }() // its errors have come from Read
	codings, problem := x.inspect(resp)
	if problem == nil {
		codings, x.agent.read, problem = x.inspectAnswer(resp, codings)
	}
	if problem != nil {
		x.withhold(problem)
		return
	}
	if !x.begin(resp.StatusCode) {
		return
	}
	if err := x.relay(resp, codings); errors.Is(err, errWithheld) {
		return
	} else if err != nil {
		x.blame("the server", err)
		panic(http.ErrAbortHandler) // so that the client sees a broken response, not a short one
	}
	x.relayed = true
}

// begin records the status of an answer. If that must not be passed on after all, it
// refuses the request and returns false.
func (x *exchange) begin(status int) bool {
	if !x.stage.CompareAndSwap(waiting, relaying) {
		x.refuseCut()
		return false
	}
	if !x.record(event.Allow, x.verdict.Rule, "", status) {
		x.refuse(cannotRecord)
		return false
	}
	return true
}

// withhold refuses an answer. The request did leave, so its verdict stands.
func (x *exchange) withhold(problem *refusal) {
	x.record(event.Allow, x.verdict.Rule, "the answer was withheld ("+problem.rule+"): "+problem.reason, problem.status)
	x.refuse(problem)
}

// fail ends an allowed request that got no answer.
func (x *exchange) fail(failure *upstream.Error) {
	if x.cut.Load() != nil {
		x.refuseCut()
		return
	}
	connected := x.upstream != ""
	x.agent.unsent = !connected
	if failure.Addr.IsValid() {
		x.upstream = failure.Addr.String()
	}
	r := &refusal{http.StatusBadGateway, failure.Rule, failure.Reason}
	switch {
	case failure.RetryAfter > 0:
		r.status = http.StatusTooManyRequests
		x.w.Header().Set("Retry-After", strconv.Itoa(int(failure.RetryAfter/time.Second)))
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
		if r.status == http.StatusForbidden {
			x.record(event.Deny, r.rule, r.reason, r.status)
		}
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

func (x *exchange) endpoint() string { return x.flow.address }

func (x *exchange) origin() string { return x.scheme() + "://" + x.endpoint() }
