package story

import (
	"errors"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func surveyed(sandbox string, events ...*event.Event) (*Survey, Log) {
	log := func(visit func(*event.Event) error) (err error) {
		for i := 0; i < len(events) && err == nil; i++ {
			events[i].Seq, events[i].Sandbox = uint64(i+1), sandbox
			err = visit(events[i])
		}
		return err
	}
	s := NewSurvey()
	_ = log(s.Add)
	return s, log
}

func TestWhyGoesOnToTheToolCallOfAParentThatNamesTheChild(t *testing.T) {
	const parent, child, stranger = "aaaaaaaaaaaa", "bbbbbbbbbbbb", "cccccccccccc"
	agent := &event.Process{ID: 1, PID: 2, Exe: "/agent", Argv: []string{"agent"}}
	asker := &event.Process{ID: 2, PID: 3, Parent: 1, Exe: "/bin/sh", Argv: []string{"sh", "-c", "/.zariba/init run make"}}
	above, aboveLog := surveyed(parent,
		&event.Event{Kind: event.ProcessExec, Process: agent},
		&event.Event{Kind: event.ToolCall, Process: agent, Tool: &event.Tool{ID: "call_7", Name: "shell", Source: "model", Command: "/.zariba/init run make"}},
		&event.Event{Kind: event.ProcessExec, Process: asker},
		&event.Event{Kind: event.ChildRequest, Verdict: event.Allow, Process: asker, Child: &event.Child{Command: []string{"make"}}},
		&event.Event{Kind: event.ChildStart, Process: asker, Child: &event.Child{Request: 4, Sandbox: child}},
	)
	for _, c := range []struct{ id, claims, want string }{
		{child, parent, "call_7"},
		{stranger, parent, "does not name " + stranger + " as a child"},
		{child, stranger, "not followed here: it is gone"},
		{child, "../bundle", "is no id"},
	} {
		s, log := surveyed(c.id, &event.Event{Kind: event.SandboxStart, Run: &event.Run{Delegator: &event.Delegator{Sandbox: c.claims, Seq: 4}}})
		chain, err := s.Why(log, 1)
		if err != nil {
			t.Fatal(err)
		}
		s.Ascend(chain, func(sandbox string, use func(*Survey, Log) error) error {
			if sandbox != parent {
				return errors.New("it is gone")
			}
			return use(above, aboveLog)
		})
		var text strings.Builder
		if _ = chain.WriteText(&text); !strings.Contains(text.String(), c.want) || (chain.Parent != nil) != (c.want == "call_7") {
			t.Errorf("want %q, got:\n%s", c.want, &text)
		}
	}
}
