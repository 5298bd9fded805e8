package proxy

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The headers that explain an answer made by the gateway.
const (
	RuleHeader   = "Zariba-Rule"
	ReasonHeader = "Zariba-Reason"
)

// RuleReplay is the rule of a refusal for what a recording does not hold.
const RuleReplay = "gateway:replay"

// refusal is an answer of our own.
type refusal struct {
	status       int
	rule, reason string
}

var cannotRecord = &refusal{http.StatusServiceUnavailable, record.RuleLog, "the event log cannot be written"}

func forbid(d policy.Decision) *refusal { return &refusal{http.StatusForbidden, d.Rule, d.Reason} }

func forbidden(rule, format string, args ...any) *refusal {
	return &refusal{http.StatusForbidden, rule, fmt.Sprintf(format, args...)}
}

// recordUnanswered logs a request whose answer is slow. Its status follows in a second event.
func (x *exchange) recordUnanswered() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if !x.settled {
		x.record(event.Allow, x.verdict.Rule, "", 0)
	}
}

// record emits an http.request event. An allowed request has a reason only if it failed or is learnt.
// Call it with mu held, or once settled is set.
func (x *exchange) record(verdict event.Verdict, rule, reason string, status int) bool {
	if x.recorded && verdict == event.Allow {
		verdict = "" // this only adds the outcome
	}
	x.recorded = true
	return x.flow.proxy.config.Recorder.Record(x.describe(verdict, rule, reason, status))
}

// describe returns the request as an event.
func (x *exchange) describe(verdict event.Verdict, rule, reason string, status int) *event.Event {
	f, path := x.flow, x.target.path
	if path == "" {
		path = x.r.URL.EscapedPath()
	}
	if verdict == event.Allow && rule == policy.LearnRule {
		reason = record.Learnt(x.verdict.Reason, reason)
	}
	e := &struct { // one allocation
		event   event.Event
		details event.HTTP
	}{details: event.HTTP{
		Conn: f.Net.Conn, Scheme: x.scheme(), Method: x.r.Method, Host: f.Target.Host, Port: f.Target.Port,
		Path: path, Status: status, Upstream: x.upstream, Upgrade: strings.Join(x.question.Upgrade, ", "),
		Replayed: f.proxy.config.Replay != nil && verdict != event.Deny,
		ID:       x.id, Git: x.git, GraphQL: x.graphQL,
	}}
	e.event = event.Event{Kind: event.HTTPRequest, Verdict: verdict, Rule: rule, Reason: reason, Process: f.Process, HTTP: &e.details}
	return &e.event
}

func (x *exchange) deny(r *refusal) {
	x.record(event.Deny, r.rule, r.reason, r.status)
	x.refuse(r)
}

func (x *exchange) refuse(r *refusal) {
	x.flow.refused.Store(time.Now().UnixNano())
	header := x.w.Header()
	text := explain(header, &refusal{r.status, r.rule, x.masker.String(r.reason)})
	// What a client sends after asking for a tunnel must not be taken for a request.
	if !x.flow.Verdict.Allowed || x.http1 != nil && (x.isTunnel() || x.cut.Load() != nil) {
		header.Set("Connection", "close")
	}
	x.writeHeader(r.status)
	_, _ = io.WriteString(x.w, text) // the client may have left
}

// explain sets the header of a refusal, and returns its body.
func explain(header http.Header, r *refusal) string {
	rule, reason := plain.Text(r.rule), plain.Text(r.reason)
	verb := "could not complete"
	if r.status < http.StatusInternalServerError {
		verb = "denied"
	}
	text := fmt.Sprintf("Zariba %s this request.\nRule: %s\nReason: %s\n", verb, rule, reason)
	header.Set(RuleHeader, rule)
	header.Set(ReasonHeader, reason)
	header.Set("Content-Type", "text/plain; charset=utf-8")
	header.Set("Content-Length", strconv.Itoa(len(text)))
	return text
}

func (x *exchange) writeHeader(status int) {
	if x.http1 != nil && x.body != nil && !x.body.finished.Load() {
		// The rest of the body may never be read, and must not be taken for a request.
		x.w.Header().Set("Connection", "close")
	}
	x.w.WriteHeader(status)
}
