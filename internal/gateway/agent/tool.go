package agent

import (
	"bytes"
	"cmp"
	"encoding/json"
	"hash/maphash"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The sources of a tool call.
const (
	sourceModel    = "model"
	sourceMCP      = "mcp"
	sourceProvider = "provider"
)

// maxArguments bounds the arguments that are decoded, which takes many times their size.
const maxArguments = 4 << 20

// toolCall is a call that is about to be logged.
type toolCall struct {
	event.Tool
	text     string // its arguments
	freeform bool   // they are not meant to be JSON
}

// arguments returns the call's arguments as Rego takes them, or why they cannot be judged.
func (c *toolCall) arguments(room *share) (decoded any, doubt string) {
	if len(c.text) > maxArguments {
		return nil, "they are longer than 4 MiB"
	}
	if c.freeform {
		return c.text, ""
	}
	v, valid := parse([]byte(c.text))
	if !valid {
		return c.text, "they are not JSON"
	}
	var values int
	if decoded = v.decode(0, &values); !room.resize(len(c.text) + values*valueBytes) {
		return nil, "the sandbox has too much in flight"
	}
	return decoded, *v.doubt
}

// judgeTool has a call reviewed, unless it is denied already, and logs it.
func (x *Exchange) judgeTool(c *toolCall, rule string, d *Denial) *Denial {
	room := share{watch: x.Watch}
	defer room.resize(0)
	arguments, doubt := c.arguments(&room)
	arguments = mapStrings(arguments, x.Redact) // a secret that came in pieces has not been masked
	c.Request, c.Host, c.ID, c.Name = x.ID, x.Host, x.clean(c.ID, maxName), x.clean(c.Name, maxName)
	command := commandOf(c.Name, arguments)
	if c.Command = x.clean(command, maxCommand); len(command) > maxCommand { // a rule would miss its end
		doubt = cmp.Or(doubt, "their command is longer than 64 KiB")
	}
	if x.Watch.rules.Load().StoreText && arguments != nil {
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(arguments) // it came from JSON
		c.Arguments = x.stored(strings.TrimSuffix(text.String(), "\n"))
	}
	describe := func(verdict event.Verdict, rule, reason string) *event.Event {
		details := c.Tool
		return &event.Event{Kind: event.ToolCall, Verdict: verdict, Rule: rule, Reason: reason, Process: x.Process, Tool: &details}
	}
	if c.Source == sourceProvider { // it has run by now
		return x.record(describe("", "", ""))
	}
	var reason string
	if d == nil && x.Reviewer.WantsContent() {
		action := &review.Action{Event: describe(event.Allow, rule, ""), Decision: policy.Decision{Allowed: true, Rule: rule}, Arguments: arguments}
		if doubt != "" {
			action.Arguments, action.Unread = nil, "the tool's arguments cannot be read: "+x.Redact(doubt)
		}
		x.Recorder.Complete(action.Event)
		decision := x.Reviewer.Review(x.Context, action)
		if rule, reason = decision.Rule, decision.Reason; !decision.Allowed {
			d = &Denial{rule, reason}
		}
	}
	if d != nil {
		_ = x.record(describe(event.Deny, d.Rule, d.Reason))
		return d
	}
	if c.Source == sourceMCP && rule == policy.LearnRule { // it has no reason if only its request is learnt
		reason = DecideTool(*x.Watch.rules.Load(), c.Name).Reason
	}
	return x.record(describe(event.Allow, rule, reason))
}

func mapStrings(v any, change func(string) string) any {
	switch v := v.(type) {
	case string:
		return change(v)
	case []any:
		for i := range v {
			v[i] = mapStrings(v[i], change)
		}
	case map[string]any:
		for key := range v {
			v[key] = mapStrings(v[key], change)
		}
	}
	return v
}

// loggedResult is what is remembered of a result that a model has been sent.
type loggedResult struct {
	content uint64 // a hash
	hinted  bool
}

var seed = maphash.MakeSeed()

// logResults logs each result once, and once more only if other content under its id meets a heuristic.
func (x *Exchange) logResults(call uint64, results []toolResult) {
	for _, result := range results {
		key, sum := digestOf(x.Host, result.id), maphash.Bytes(seed, result.content.raw)
		var was loggedResult
		var known bool
		x.Watch.results.update(key, func(old loggedResult, found bool) loggedResult {
			was, known = old, found
			return loggedResult{sum, old.hinted}
		})
		if known && (was.content == sum || was.hinted) {
			continue
		}
		hints := hintsFor(result.content)
		if hints != nil {
			x.Watch.results.update(key, func(loggedResult, bool) loggedResult { return loggedResult{sum, true} })
		}
		if !known || hints != nil {
			_ = x.record(&event.Event{Kind: event.ToolResult, Tool: &event.Tool{
				Request: x.ID, Call: call, Host: x.Host, Source: sourceModel, ID: x.clean(result.id, maxName), Hints: hints,
			}})
		}
	}
}
