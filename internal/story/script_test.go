package story

import (
	"fmt"
	"path"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// script makes up a log, as the warden would write it.
type script struct {
	testing.TB
	events []*event.Event
	ids    uint64
	agent  *event.Process
}

func newScript(t testing.TB) *script {
	s := &script{TB: t}
	s.add(event.Event{Kind: event.SandboxStart, Run: &event.Run{Name: "job", Command: []string{"agent"}}})
	s.agent = s.exec(nil, "agent")
	return s
}

func (s *script) add(e event.Event) uint64 {
	e.Seq, e.Task, e.TraceID = uint64(len(s.events)+1), "T-1", "abc123"
	e.Time = time.Unix(2e9-int64(e.Seq), 0) // backwards, so that nothing can rest on it
	s.events = append(s.events, &e)
	return e.Seq
}

func (s *script) id() uint64 {
	s.ids++
	return s.ids
}

// fork returns a child that runs its parent's program. It has no event.
func (s *script) fork(parent *event.Process) *event.Process {
	p := &event.Process{ID: s.id(), PID: int32(s.ids)}
	if parent != nil {
		p.Exe, p.Name, p.Argv = parent.Exe, parent.Name, parent.Argv
		p.Parent, p.Ancestors = parent.ID, append([]string{parent.Exe}, parent.Ancestors[:min(len(parent.Ancestors), 31)]...)
	}
	return p
}

func (s *script) exec(parent *event.Process, argv ...string) *event.Process {
	p := s.fork(parent)
	p.Exe, p.Name, p.Argv = "/bin/"+path.Base(argv[0]), path.Base(argv[0]), argv
	s.add(event.Event{Kind: event.ProcessExec, Verdict: event.Allow, Process: p})
	return p
}

func (s *script) exit(p *event.Process) { s.add(event.Event{Kind: event.ProcessExit, Process: p}) }

// request logs a connection and a request on it, and returns the latter.
func (s *script) request(p *event.Process, host string, verdict event.Verdict, rule string) *event.Event {
	conn := s.id()
	s.add(event.Event{Kind: event.NetConnect, Verdict: event.Allow, Process: p, Net: &event.Net{Conn: conn, Protocol: "tcp", Host: host, Port: 443}})
	s.add(event.Event{Kind: event.HTTPRequest, Verdict: verdict, Rule: rule, Process: p,
		HTTP: &event.HTTP{Conn: conn, ID: s.id(), Scheme: "https", Method: "POST", Host: host, Port: 443, Path: "/"}})
	return s.events[len(s.events)-1]
}

func (s *script) denied(p *event.Process) uint64 {
	return s.request(p, "far.test", event.Deny, "default").Seq
}

// answer logs a model's answer to p. A call's id is its command, up to a "#".
func (s *script) answer(p *event.Process, id string, calls ...string) {
	s.answerOn(s.request(p, "model.test", event.Allow, "model"), id, calls...)
}

func (s *script) answerOn(request *event.Event, id string, calls ...string) {
	call := s.id()
	for _, c := range calls {
		command, _, _ := strings.Cut(c, "#")
		s.add(event.Event{Kind: event.ToolCall, Process: request.Process, Tool: &event.Tool{Request: request.HTTP.ID, Call: call, Source: "model", Name: "shell", ID: c, Command: command}})
	}
	s.add(event.Event{Kind: event.ModelCall, Process: request.Process, Model: &event.Model{Request: request.HTTP.ID, Call: call, Name: "m", ID: id, InputTokens: 100, OutputTokens: 7}})
}

func (s *script) result(id string) uint64 {
	return s.add(event.Event{Kind: event.ToolResult, Process: s.agent, Tool: &event.Tool{Source: "model", ID: id}})
}

// finding logs a finding and what a response other than alert does.
func (s *script) finding(cause uint64, rule string, severity event.Severity, action, target string) uint64 {
	seq := s.add(event.Event{Kind: event.FindingRaised, Rule: rule, Process: s.events[cause-1].Process, Finding: &event.Finding{Rule: rule, Severity: severity, Message: "seen", Cause: cause}})
	s.add(event.Event{Kind: event.ResponseMade, Response: &event.Response{Action: action, Finding: seq, Target: target}})
	if action != "alert" {
		s.add(event.Event{Kind: event.PolicyChange, Verdict: event.Allow, Policy: &event.Policy{Restrict: action, Finding: seq, Target: target}})
	}
	return seq
}

func (s *script) log(visit func(*event.Event) error) error {
	for _, e := range s.events {
		if err := visit(e); err != nil {
			return err
		}
	}
	return nil
}

func surveyOf(log Log) *Survey {
	survey := NewSurvey()
	_ = log(survey.Add) // neither fails
	return survey
}

func (s *script) why(seq uint64) *Chain {
	s.Helper()
	c, err := surveyOf(s.log).Why(s.log, seq)
	if err != nil {
		s.Fatal(err)
	}
	return c
}

func reportOf(t testing.TB, log Log) *Report {
	t.Helper()
	r, err := surveyOf(log).Report(log, "id", Integrity{State: Intact})
	if err != nil {
		t.Fatal(err)
	}
	return r
}

// outline gives a chain in few words: programs by name, calls and answers by id, other events by kind.
func (s *script) outline(c *Chain) string {
	short := func(step Step) string {
		switch step.Role {
		case "process", "ancestor":
			program, _, _ := strings.Cut(step.Process, "[")
			return program
		case "tool call":
			if step.Seq == 0 {
				return ""
			}
			return s.events[step.Seq-1].Tool.ID
		case "model response":
			return s.events[step.Seq-1].Model.ID
		case "task":
			return "task"
		}
		return step.Kind
	}
	var words []string
	for _, step := range c.Steps {
		word := short(step)
		if i := step.Inferred; i != nil {
			for _, candidate := range i.Candidates {
				word += "?" + short(candidate)
			}
			word = fmt.Sprintf("%s(%s)", i.Basis, word)
		}
		words = append(words, word)
	}
	text := strings.Join(words, " < ")
	for _, cause := range c.Causes {
		text += "; " + cause.Relation + " " + s.outline(cause)
	}
	return text
}

func (s *script) explains(seq uint64, want string) *Chain {
	s.Helper()
	c := s.why(seq)
	if got := s.outline(c); got != want {
		s.Errorf("event %d:\n got %s\nwant %s", seq, got, want)
	}
	return c
}
