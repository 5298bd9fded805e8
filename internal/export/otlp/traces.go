package otlp

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

const (
	// maxOpen bounds the spans of one sandbox that have begun and not ended. One more is given out at once, as unfinished.
	maxOpen = 4096
	// maxText bounds each text in a span. The log record has it whole.
	maxText = 512
	// maxRequests is how many of the latest requests are remembered.
	maxRequests = 64
)

// Span is a span, for encoding/json.
type Span struct {
	Trace      string     `json:"traceId"`
	ID         string     `json:"spanId"`
	Parent     string     `json:"parentSpanId,omitempty"`
	Name       string     `json:"name"`
	Kind       int        `json:"kind"`
	Start      uint64     `json:"startTimeUnixNano,string"`
	End        uint64     `json:"endTimeUnixNano,string"`
	Attributes attributes `json:"attributes"`
	Links      []link     `json:"links,omitempty"`
	Status     status     `json:"status,omitzero"`
}

type link struct {
	Trace string `json:"traceId"`
	Span  string `json:"spanId"`
}

type status struct {
	Code    int    `json:"code"`
	Message string `json:"message,omitempty"`
}

// OTLP's numbers.
const (
	kindInternal = 1
	kindClient   = 3
	statusError  = 2
)

// Tracer turns the events of one sandbox into spans, each of which it gives out when it ends.
// The zero value is ready. It can be stored as JSON between two events.
type Tracer struct {
	// Open is keyed by what ends the span: a pid, for one, since an exec ends the program that had it.
	Open     map[string]Span `json:"open,omitempty"`
	Requests []request       `json:"requests,omitempty"`
	Last     uint64          `json:"last,omitempty"`

	ended []Span
}

type request struct {
	ID   uint64 `json:"id"`
	Time uint64 `json:"time"`
}

// Clone returns a copy that t does not change with.
func (t *Tracer) Clone() *Tracer {
	return &Tracer{Open: maps.Clone(t.Open), Requests: slices.Clone(t.Requests), Last: t.Last}
}

// Add takes the next event, and returns the spans that it ends.
func (t *Tracer) Add(e *event.Event) []Span {
	t.ended, t.Last = nil, max(t.Last, nanos(e.Time))
	if _, begun := t.Open[ofSandbox]; !begun {
		t.sandbox(e)
	}
	switch {
	case e.Verdict == event.Ask: // another event has the outcome
	case e.Kind == event.SandboxEnd:
		run := cmp.Or(e.Run, new(event.Run))
		t.finish(ofSandbox, e, func(s *Span) {
			s.Attributes.text("zariba.run.end", clip(string(run.End)))
			if s.exited(run.Status); run.End != event.EndExited && run.End != event.EndStopped {
				s.fail(cmp.Or(e.Reason, string(run.End)))
			}
		})
		ended := t.ended
		return append(ended, t.Close()...)
	case e.Tool != nil:
		t.tool(e)
	case e.Model != nil:
		t.model(e)
	case e.Kind == event.HTTPRequest && e.HTTP != nil:
		t.request(e)
	case e.Exec != nil:
		t.command(e)
	// The gateway's events can follow the end of their process, and so begin nothing.
	case e.Process != nil && (e.File != nil || strings.HasPrefix(string(e.Kind), "process.")):
		t.process(e)
	}
	return t.ended
}

// Close returns the spans that have not ended, as far as they have come.
func (t *Tracer) Close() (spans []Span) {
	for _, slot := range slices.Sorted(maps.Keys(t.Open)) {
		spans = append(spans, t.Open[slot].unfinished(t.Last))
	}
	*t = Tracer{}
	return spans
}

func (s Span) unfinished(at uint64) Span {
	s.End, s.Attributes = max(s.Start, at), append(slices.Clip(s.Attributes), attribute{"zariba.unfinished", value{Bool: new(true)}})
	return s
}

// clip also lets go of the block of the log that s is a part of.
func clip(s string) string {
	if len(s) > maxText {
		s = s[:maxText] + "…"
	}
	return strings.Clone(strings.ToValidUTF8(s, "\uFFFD"))
}

func count(n uint64) int64 { return int64(min(n, math.MaxInt64)) }

// newSpan returns a span of no length at e.
func newSpan(e *event.Event, of, id, parent, name string) Span {
	s := Span{Trace: traceOf(e), ID: id, Parent: parent, Name: plain.Text(clip(name)), Kind: kindInternal, Start: nanos(e.Time), End: nanos(e.Time)}
	s.Attributes.text("zariba.span", of)
	s.Attributes.number("zariba.seq", count(e.Seq))
	s.Attributes.text("zariba.task", clip(e.Task))
	return s
}

func (s *Span) fail(why string) { s.Status = status{statusError, clip(why)} }

func (s *Span) judged(e *event.Event) {
	s.Attributes.text("zariba.verdict", clip(string(e.Verdict)))
	if s.Attributes.text("zariba.rule", clip(e.Rule)); e.Verdict == event.Deny {
		s.fail("denied: " + e.Reason)
	}
}

func (s *Span) exited(status *int) {
	if status == nil {
		return
	}
	if s.Attributes = append(s.Attributes, attribute{"process.exit.code", number(int64(*status))}); *status != 0 {
		s.fail(fmt.Sprint("exit status ", *status))
	}
}

func (t *Tracer) begin(slot string, s Span) {
	if before, taken := t.Open[slot]; taken {
		t.ended = append(t.ended, before.unfinished(s.Start))
	} else if len(t.Open) >= maxOpen {
		t.ended = append(t.ended, s.unfinished(s.Start))
		return
	}
	if t.Open == nil {
		t.Open = map[string]Span{}
	}
	t.Open[slot] = s
}

// finish ends the span in slot at e, if there is one.
func (t *Tracer) finish(slot string, e *event.Event, edit func(*Span)) {
	if s, open := t.Open[slot]; open {
		delete(t.Open, slot)
		s.End, s.Attributes = max(s.Start, nanos(e.Time)), slices.Clip(s.Attributes)
		edit(&s)
		t.ended = append(t.ended, s)
	}
}

func (t *Tracer) sandbox(e *event.Event) {
	s := newSpan(e, ofSandbox, spanID(e, ofSandbox, 0), "", "sandbox")
	if e.Kind == event.SandboxStart && e.Run != nil {
		s.Attributes.text("process.command_line", clip(plain.Command(e.Run.Command)))
	}
	t.begin(ofSandbox, s)
}

// inSandbox puts s below the sandbox's span, or links the two if s has a trace of its own.
func (t *Tracer) inSandbox(s *Span) {
	if root := t.Open[ofSandbox]; root.Trace == s.Trace {
		s.Parent = root.ID
	} else {
		s.Links = []link{{root.Trace, root.ID}}
	}
}

func commandSlot(id uint64) string { return fmt.Sprint("command:", id) }

func (t *Tracer) command(e *event.Event) {
	if e.Kind == event.ExecEnd {
		t.finish(commandSlot(e.Exec.ID), e, func(s *Span) { s.exited(e.Exec.Status) })
		return
	}
	name := "exec"
	if e.Exec.Copy != "" {
		name = "copy " + e.Exec.Copy
	}
	s := newSpan(e, ofCommand, spanOf(e), "", name)
	s.Attributes.text("process.command_line", clip(plain.Command(e.Exec.Command)))
	s.Attributes.text("zariba.exec.by", clip(e.Exec.By))
	s.judged(e)
	t.inSandbox(&s)
	t.begin(commandSlot(e.Exec.ID), s)
}

func (t *Tracer) process(e *event.Event) {
	p, id := e.Process, processSpan(e)
	slot, starts := fmt.Sprint("pid:", p.PID), e.Kind == event.ProcessExec || e.Kind == event.ProcessFork
	// A fork has no event for its start, and so begins at its first deed. One with no Exe had ended before this.
	if t.Open[slot].ID != id && p.Exe != "" && (starts || len(t.Open) < maxOpen) {
		s := newSpan(e, ofProcess, id, "", cmp.Or(p.Name, path.Base(p.Exe)))
		s.Attributes.number("process.pid", int64(p.PID))
		s.Attributes.text("process.executable.path", clip(p.Exe))
		s.Attributes.text("process.command_line", clip(plain.Command(p.Argv)))
		if command, open := t.Open[commandSlot(p.Exec)]; p.Parent != 0 {
			s.Parent = spanID(e, ofProcess, p.Parent)
		} else if open {
			s.Parent = command.ID
		} else {
			t.inSandbox(&s)
		}
		if e.Kind == event.ProcessExec {
			if s.judged(e); e.Verdict == event.Deny {
				t.ended = append(t.ended, s)
				return
			}
		}
		t.finish(slot, e, func(*Span) {})
		t.begin(slot, s)
	}
	if e.Kind == event.ProcessExit {
		t.finish(slot, e, func(s *Span) { s.exited(p.Status) })
	}
}

// requested returns when a recent request was logged.
func (t *Tracer) requested(id uint64) (uint64, bool) {
	if i := slices.IndexFunc(t.Requests, func(r request) bool { return r.ID == id }); i >= 0 && id != 0 {
		return t.Requests[i].Time, true
	}
	return 0, false
}

func (t *Tracer) request(e *event.Event) {
	h := e.HTTP
	s := newSpan(e, ofRequest, spanOf(e), processSpan(e), h.Method+" "+h.Host)
	if _, again := t.requested(h.ID); again { // such as a message on its WebSocket that is denied
		s.ID, s.Parent = spanID(e, ofEvent, e.Seq), s.ID
	} else {
		t.Requests = append(t.Requests[max(0, len(t.Requests)-maxRequests+1):], request{h.ID, s.Start})
	}
	s.Kind = kindClient
	s.Attributes.text("http.request.method", clip(h.Method))
	s.Attributes.text("url.scheme", clip(h.Scheme))
	s.Attributes.text("server.address", clip(h.Host))
	s.Attributes.number("server.port", int64(h.Port))
	s.Attributes.text("url.path", clip(h.Path))
	if s.Attributes.number("http.response.status_code", int64(h.Status)); h.Status >= 400 {
		s.fail(e.Reason)
	}
	s.judged(e)
	t.ended = append(t.ended, s)
}

func (t *Tracer) model(e *event.Event) {
	m := e.Model
	operation := cmp.Or(map[string]string{"openai-completions": "text_completion", "openai-embeddings": "embeddings"}[m.API], "chat")
	s := newSpan(e, ofModel, spanOf(e), requestSpan(e), operation+" "+m.Name)
	if at, known := t.requested(m.Request); known {
		s.Start = min(s.Start, at)
	}
	s.Kind = kindClient
	s.Attributes.text("gen_ai.operation.name", operation)
	s.Attributes.text("gen_ai.request.model", clip(m.Name))
	s.Attributes.text("gen_ai.response.id", clip(m.ID))
	s.Attributes.number("gen_ai.usage.input_tokens", count(m.InputTokens))
	s.Attributes.number("gen_ai.usage.output_tokens", count(m.OutputTokens))
	s.Attributes.text("server.address", clip(m.Host))
	s.judged(e)
	t.ended = append(t.ended, s)
}

func (t *Tracer) tool(e *event.Event) {
	call := e.Tool
	slot := "tool:" + clip(call.ID)
	if call.Source == "mcp" { // whose clients number their calls
		slot = fmt.Sprint("mcp:", call.Request, ":", clip(call.ID))
	}
	if e.Kind != event.ToolCall {
		t.finish(slot, e, func(s *Span) { s.Attributes.text("zariba.tool.hints", clip(strings.Join(call.Hints, " "))) })
		return
	}
	s := newSpan(e, ofTool, spanOf(e), requestSpan(e), "execute_tool "+call.Name)
	if call.Call != 0 {
		s.Parent = spanID(e, ofModel, call.Call)
	}
	s.Attributes.text("gen_ai.operation.name", "execute_tool")
	s.Attributes.text("gen_ai.tool.name", clip(call.Name))
	s.Attributes.text("gen_ai.tool.call.id", clip(call.ID))
	s.Attributes.text("zariba.tool.source", clip(call.Source))
	s.Attributes.text("zariba.tool.command", clip(call.Command))
	if s.judged(e); e.Verdict == event.Deny || call.ID == "" || call.Source == "provider" { // no result will come
		t.ended = append(t.ended, s)
	} else {
		t.begin(slot, s)
	}
}
