package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const hintOversized = "oversized-context"

// modelCall is one call to a model, from its verdict to its model.call event.
type modelCall struct {
	learnt    string // the reason, if only learn mode lets it through
	x         *Exchange
	rules     *policy.Models
	details   event.Model
	reviewed  bool // a tool call may be denied, so it is held until it is whole
	streamed  bool // known only under a limit of tokens
	hideUsage bool // the client did not ask for the chunk with the usage

	asked    uint64 // the estimate of the input
	reserved uint64
	said     int  // bytes of text and arguments in the answer
	counted  bool // the provider has given its final count
	cache    struct{ fresh, written uint64 }
	reply    []byte
	over     bool   // the answer has reached its end
	cut      string // why the gateway ended the answer, if it did
	finished bool   // it has its event, or needs none

	drafts []*draft
	judged map[digest]bool
	pause  func() // is called before a review, which may take long
}

func (x *Exchange) openModel(body object) (*Call, *Denial) {
	if x.Route.batch {
		return nil, x.judgeBatch(body)
	}
	m, d := x.admit(body)
	if m == nil {
		return nil, d
	}
	c := &Call{x: x, reader: m}
	if m.hideUsage {
		c.Body = body.with("stream_options", body.child("stream_options").with("include_usage", []byte("true")))
	}
	return c, nil
}

func (x *Exchange) newModelCall(name string) *modelCall {
	api := x.Route.api
	return &modelCall{
		x: x, rules: x.Watch.current(), pause: func() {},
		reviewed: x.Reviewer.WantsContent() && api != openAIEmbeddings,
		details:  event.Model{Request: x.ID, Call: x.Watch.lastCall.Add(1), Host: x.Host, API: api, Name: x.clean(name, maxName)},
	}
}

// admit judges a call, and logs the results that it brings. A call that costs nothing gives no modelCall.
func (x *Exchange) admit(body object) (*modelCall, *Denial) {
	r := readRequest(x.Route, body)
	m := x.newModelCall(r.models[0])
	m.asked = estimate(max(r.size, 0))
	most, background := mostOutput(r.api, body), body.flag("background")
	m.streamed = m.rules.Tokens > 0 && body.flag("stream")
	if m.streamed && (r.api == openAIChat || r.api == openAICompletions) {
		m.hideUsage = !body.child("stream_options").flag("include_usage")
	}
	if m.rules.StoreText {
		m.details.Prompt = x.stored(textOf(r.prompt, maxText+margin))
	}
	d := x.judge(m.rules, r, body)
	if d == nil && background {
		d = x.judgeDeferred(m.rules, "a call in the background")
	}
	m.learnt = x.learntModels(m.rules, r.models)
	if d == nil && x.Route.free {
		if m.learnt != "" {
			m.record(event.Allow, "", "")
		}
		return nil, nil
	}
	if d == nil {
		d = m.reserve(m.asked + most)
	}
	if d != nil {
		m.record(event.Deny, d.Rule, d.Reason)
		return nil, d
	}
	if slices.ContainsFunc(r.remote, func(t remoteTool) bool { return t.kind != "url" }) {
		x.Watch.granted.Store(true)
	}
	x.logResults(m.details.Call, r.results)
	return m, nil
}

func (m *modelCall) reserve(tokens uint64) *Denial {
	d, first := m.x.Watch.reserve(m.x.Context, tokens)
	if first {
		_ = m.x.record(&event.Event{Kind: event.SandboxLimit, Rule: d.Rule, Reason: d.Reason, Run: &event.Run{Limit: "tokens"}})
	}
	if d == nil {
		m.reserved = tokens
	}
	return d
}

const unlistedModel = "the model %.128q is not in models.allow"

// learntModels returns the reason of a call that only learn mode lets through, or "".
func (x *Exchange) learntModels(rules *policy.Models, models []string) string {
	var reasons []string
	for _, model := range models {
		if _, ok := rules.Allow.Match(model); rules.Learn && rules.Allow.Set && !ok {
			reasons = append(reasons, fmt.Sprintf(unlistedModel, x.clean(model, maxName)))
		}
	}
	if reasons == nil {
		return ""
	}
	return policy.NotEnforced + strings.Join(reasons, "; ")
}

// judge applies the rules for models and for the provider's tools.
func (x *Exchange) judge(rules *policy.Models, r *request, body object) *Denial {
	if len(r.remote) > maxRemote {
		body.doubtf("it has more than %d URLs and tools for the provider", maxRemote)
	}
	if *body.doubt != "" {
		return unjudged("the request cannot be judged: %s", *body.doubt)
	}
	for _, model := range r.models {
		if _, ok := rules.Allow.Match(model); rules.Allow.Set && model == "" {
			return deny(ruleModels, "the policy allows only some models, and the request names none")
		} else if rules.Allow.Set && !ok && !rules.Learn {
			return deny(ruleModels, unlistedModel, x.clean(model, maxName))
		}
	}
	for _, tool := range r.remote {
		if d := x.judgeRemote(rules, tool); d != nil {
			return d
		}
	}
	if r.continues && x.Watch.granted.Load() {
		if d := x.Network().DecidePublished(); !d.Allowed {
			return deny(d.Rule, "the conversation that the provider keeps may still have its tools, and %s", d.Reason)
		}
	}
	return nil
}

// judgeDeferred refuses work whose answer comes in some later request, if the answer has to be seen.
func (x *Exchange) judgeDeferred(rules *policy.Models, what string) *Denial {
	switch {
	case rules.Tokens > 0:
		return unread(rules, what)
	case x.Reviewer.WantsContent():
		return unjudged("the policy has Rego judge each tool call, and those of %s cannot be seen", what)
	}
	return nil
}

func (x *Exchange) judgeBatch(body object) *Denial {
	rules := x.Watch.current()
	if d := x.judgeDeferred(rules, "a batch"); d != nil {
		return d
	}
	if x.Route.api == "" { // its calls are in a file
		return cmp.Or(unread(rules, "a batch"), x.judgeRemote(rules, remoteTool{kind: "batches"}))
	}
	for item := range body.get("requests").items() {
		call := item.object().child("params")
		if d := x.judge(rules, readRequest(x.Route, call), call); d != nil {
			return d
		}
	}
	return x.judge(rules, new(request), body) // for any doubt about the list itself
}

func (m *modelCall) record(verdict event.Verdict, rule, reason string) {
	if verdict == event.Allow && m.learnt != "" {
		rule, reason = policy.LearnRule, record.Learnt(m.learnt, reason)
	}
	details := m.details
	size := details.InputTokens
	if size == 0 {
		size = m.asked
	}
	if size > uint64(cmp.Or(m.rules.Context, policy.DefaultContextTokens)) {
		details.Hints = []string{hintOversized}
	}
	_ = m.x.record(&event.Event{Kind: event.ModelCall, Verdict: verdict, Rule: rule, Reason: reason, Model: &details})
}

// say takes in a piece of the answer's text.
func (m *modelCall) say(text string) {
	if m.said += len(text); m.rules.StoreText {
		m.reply = append(m.reply, text[:min(len(text), maxText+margin-len(m.reply))]...)
	}
}

func (m *modelCall) identify(answer object) {
	if id := answer.get("id").text(); m.details.ID == "" {
		m.details.ID = m.x.clean(id, maxName)
	}
	if m.details.Name == "" {
		m.details.Name = m.x.clean(answer.get("model").text(), maxName)
	}
}

func (m *modelCall) stopped(why string) {
	if why != "" {
		m.details.Stop = m.x.clean(why, maxName)
	}
}

func (m *modelCall) refused(why string) {
	m.stopped(why)
	m.counted = true
}

// withhold notes that the client will not get the rest of the answer.
func (m *modelCall) withhold(d *Denial) {
	m.details.Stop, m.cut = "denied", "the answer was cut short ("+d.Rule+"): "+d.Reason
}

// finish charges the call and logs it, once.
func (m *modelCall) finish() {
	if m.finished {
		return
	}
	m.finished = true
	d := &m.details
	// A client can ask some servers to leave fields out, and others send zeros.
	if !m.counted || m.said > 0 && (d.InputTokens == 0 || d.OutputTokens == 0) {
		d.Estimated, d.InputTokens, d.OutputTokens = true, cmp.Or(d.InputTokens, m.asked), max(d.OutputTokens, estimate(m.said))
	}
	if len(m.reply) > 0 {
		d.Reply = m.x.stored(string(m.reply))
	}
	m.record(event.Allow, m.x.Rule, m.cut)
	m.x.Watch.settle(m.reserved, d.InputTokens+d.OutputTokens)
}

// abandon ends a call that never left.
func (m *modelCall) abandon() {
	if !m.finished {
		m.finished = true
		m.x.Watch.settle(m.reserved, 0)
	}
}

// read implements reader.
func (m *modelCall) read(data value) (drop bool, d *Denial) {
	for item := range data.items() {
		switch e := item.object(); m.details.API {
		case anthropicMessages:
			d = m.readAnthropic(e)
		case openAIResponses:
			d = m.readResponses(e)
		default:
			drop, d = m.readChat(e)
		}
		if d != nil {
			return false, d
		}
	}
	if m.reviewed && *data.doubt != "" {
		return false, unjudged("the model's answer cannot be judged: %s", *data.doubt)
	}
	if m.over {
		d = m.end()
	}
	return drop, d
}

// end implements reader.
func (m *modelCall) end() *Denial {
	if d := m.closeDrafts(func(*draft) bool { return true }); d != nil {
		return d
	}
	m.finish()
	return nil
}

// holding implements reader.
func (m *modelCall) holding() bool {
	return m.reviewed && slices.ContainsFunc(m.drafts, func(d *draft) bool { return !d.remote })
}

// size implements reader.
func (m *modelCall) size() (n int) {
	for _, d := range m.drafts {
		n += len(d.arguments)
	}
	return n
}
