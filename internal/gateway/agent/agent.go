// Package agent reads an agent's own traffic: its calls to models and to MCP servers.
package agent

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/leak"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The rules under which calls are denied, beside the entries of mcp.deny and network.deny.
const (
	ruleModels   = "models.allow"
	ruleProvider = "models.provider_tools"
	ruleMCP      = "mcp.allow"
	ruleTokens   = "limits.tokens"
	ruleUnjudged = "gateway:agent" // a call that cannot be read, or can be read in two ways
)

const (
	// MaxMessage bounds a request, a plain answer, one event of a stream, and what is held of an answer.
	MaxMessage = 64 << 20
	// maxBuffered bounds the parts of answers and WebSocket messages in memory, over a whole sandbox.
	maxBuffered = 256 << 20
)

// Watch holds the rules for one sandbox's calls, and what they have used. It is safe for concurrent use.
type Watch struct {
	rules    atomic.Pointer[policy.Models]
	meter    meter
	purse    *budget.Purse // nil for none
	lastCall atomic.Uint64
	buffered atomic.Int64 // see maxBuffered
	granted  atomic.Bool  // a provider has been given a tool, which it may keep with a conversation
	results  recent[loggedResult]
	awaited  recent[event.Tool] // MCP calls whose results may come on another stream
}

// New returns a Watch under rules.
func New(rules policy.Models) *Watch {
	w := new(Watch)
	w.SetRules(rules)
	return w
}

// SetRules puts other rules in force. The tokens that have been used still count.
func (w *Watch) SetRules(rules policy.Models) {
	w.rules.Store(&rules)
	w.meter.setLimit(uint64(max(rules.Tokens, 0)))
}

// RestrictsMCP reports whether the policy allows or denies MCP tools by name.
func (w *Watch) RestrictsMCP() bool {
	rules := w.rules.Load()
	return rules.MCPAllow.Set || rules.MCPDeny.Set
}

// share is one reader's part of maxBuffered.
type share struct {
	watch *Watch
	size  int
}

// resize reports whether size bytes are within the limits. They count either way.
func (s *share) resize(size int) bool {
	grown := size - s.size
	s.size = size
	return (s.watch.buffered.Add(int64(grown)) <= maxBuffered || grown <= 0) && size <= 2*MaxMessage
}

// Denial is why a request must not leave, or an answer must not go on.
type Denial struct{ Rule, Reason string }

func (d *Denial) Error() string {
	return fmt.Sprintf("Zariba denied this. Rule: %s. Reason: %s", d.Rule, d.Reason)
}

func deny(rule, format string, args ...any) *Denial {
	return &Denial{rule, fmt.Sprintf(format, args...)}
}

func unjudged(format string, args ...any) *Denial { return deny(ruleUnjudged, format, args...) }

var cannotRecord = &Denial{record.RuleLog, "the event log cannot be written"}

// Exchange is the HTTP request that carries some calls, and what they need of the gateway.
type Exchange struct {
	Watch    *Watch
	Recorder *record.Recorder
	Reviewer review.Reviewer
	Leaks    *leak.Scanner
	Redact   func(string) string
	Network  func() *policy.Network // the rules in force
	// Recheck lets the responses to all events so far take effect, and fails if they end the request.
	Recheck func() error

	Context context.Context
	ID      uint64
	Host    string
	Process *event.Process
	Rule    string // that allowed the request
	Header  http.Header
	Route   Route
}

// Call is a request that may leave. One goroutine uses it.
type Call struct {
	// Body, if it is not nil, must be sent in place of the request's.
	Body   []byte
	x      *Exchange
	reader reader
	stream *Stream
}

// Open judges a request by its body, or by the start of one that is longer than MaxMessage. It may wait
// for a person or for other calls. A request that is no call gives neither a Call nor a Denial.
func (x *Exchange) Open(body []byte, whole bool) (*Call, *Denial) {
	if x.Route.Model() && x.Route.provider && !MayBeJSON(body) { // such as a form
		return nil, unjudged("a call to a model must be JSON")
	}
	if blank(body) && whole || !MayBeJSON(body) {
		return nil, nil
	}
	if !x.Route.Model() && !mentions(body, toolsCall) && !x.GuardsTools() {
		return nil, nil
	}
	root, valid := parse(body)
	switch {
	case !whole && x.Route.Model():
		return nil, unjudged("a request to a model may have at most %d MiB", MaxMessage>>20)
	case !whole || !valid:
		return nil, x.judgeUnparsed(body)
	}
	top := root.object()
	if x.Route.isCall(top) {
		if x.Route.ambiguous {
			return nil, unjudged("servers could take the path for those of different APIs")
		}
		// A server that takes the body for something else than we do must find no call in it.
		if isToolCall(top) {
			return nil, unjudged("the body is both a call to a model and one to an MCP tool")
		}
		return x.openModel(top)
	}
	if *root.doubt != "" { // it has too many keys for all to have been seen
		return nil, x.judgeUnparsed(body)
	}
	return x.openMCP(root)
}

// tells reports whether a body has one of the keys without which it asks nothing of a model.
func tells(body []byte) bool {
	return slices.ContainsFunc([]string{"model", "tools", "messages", "input", "input_file_id"}, func(key string) bool { return mentions(body, key) })
}

// judgeUnparsed refuses a body in which a more lenient parser might find a call.
func (x *Exchange) judgeUnparsed(body []byte) *Denial {
	if x.Route.Model() && (x.Route.provider || x.Route.api == openAIChat || tells(body)) {
		return unjudged("the body seems to be a call to a model, but is not one JSON value in UTF-8 with at most %d keys", maxMembers)
	}
	if x.GuardsTools() && mentions(body, toolsCall) {
		return unjudged("the body seems to call an MCP tool, but is not one JSON value in UTF-8 of at most %d MiB", MaxMessage>>20)
	}
	return nil
}

// JudgeCoded refuses a compressed body that is also a call as it stands, to a server that ignores Content-Encoding.
func (x *Exchange) JudgeCoded(raw []byte, whole bool) *Denial {
	if MayBeJSON(raw) && (!whole || mentions(raw, toolsCall) || x.Route.Model() && tells(raw)) {
		return unjudged("the body is said to be compressed, but could be read as it is")
	}
	return nil
}

// GuardsTools reports whether a call to an MCP tool could be denied.
func (x *Exchange) GuardsTools() bool { return x.Watch.RestrictsMCP() || x.Reviewer.WantsContent() }

// Gated reports whether the answer may be cut short or changed, and must therefore be readable.
func (c *Call) Gated() bool {
	m, ok := c.reader.(*modelCall)
	return ok && (m.reviewed || m.hideUsage)
}

// Refused says that the server has answered with an error, for which it charges nothing.
func (c *Call) Refused(status int) {
	if m, ok := c.reader.(*modelCall); ok {
		m.refused(fmt.Sprint("http-", status))
	}
}

// End must follow Open, however the exchange went. Sent says whether the server may have the request.
func (c *Call) End(sent bool) {
	if c.stream != nil {
		c.stream.share.resize(0)
	}
	m, ok := c.reader.(*modelCall)
	switch {
	case !ok:
	case !sent:
		m.abandon()
	default:
		// A server goes on with a plain answer when its client hangs up, and may keep it to be fetched.
		if m.rules.Tokens > 0 && !m.streamed && !m.counted && !m.finished && c.x.Context.Err() != nil {
			m.details.OutputTokens = m.reserved - m.asked
		}
		m.finish()
	}
}

// record logs an event. Its failure may be ignored where only a send follows, which the gate then refuses.
func (x *Exchange) record(e *event.Event) *Denial {
	if e.Process = x.Process; !x.Recorder.Record(e) {
		return cannotRecord
	}
	return nil
}
