package story

import (
	"fmt"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// Child is a sandbox that this one has asked for.
type Child struct {
	Seq     uint64 `json:"seq"` // of the request
	Sandbox string `json:"sandbox"`
	Name    string `json:"name"`
	Process string `json:"process,omitempty"` // that asked
	Command string `json:"command"`
	End     string `json:"end,omitempty"` // absent if the log lacks it
	Status  *int   `json:"status,omitempty"`
}

// Outcome says how the child has ended.
func (c *Child) Outcome() string { return join(c.End, statusText(c.Status)) }

func (g *gatherer) seeChild(e *event.Event) {
	switch c := e.Child; e.Kind {
	case event.ChildStart:
		if g.Totals.Children++; len(g.Children) < maxRows {
			g.Children = append(g.Children, &Child{Seq: c.Request, Sandbox: name(c.Sandbox), Name: name(c.Name), Process: processName(e.Process), Command: commandText(c.Command)})
		}
		g.moment("child", e)
	case event.ChildEnd:
		for _, row := range g.Children {
			if row.Seq == c.Request {
				row.End, row.Status = name(string(c.End)), c.Status
			}
		}
	}
}

// Opener calls use with the survey of another sandbox's log, and that log.
type Opener func(sandbox string, use func(*Survey, Log) error) error

// Ascend adds to c, which explains an event of s, the request for that sandbox in its parent's log, and so on upwards.
// A log that cannot be had, or that does not name the child in turn, ends that with a note.
func (s *Survey) Ascend(c *Chain, open Opener) {
	for depth := 0; s.delegator != nil && depth < policy.MaxDepth; depth++ {
		child, up := s.id, *s.delegator
		err := fmt.Errorf("%q is no id", name(up.Sandbox))
		if state.IsID(up.Sandbox) {
			err = open(up.Sandbox, func(parent *Survey, log Log) (err error) {
				s = parent
				c.Parent, err = parent.whyChild(log, child, up.Seq)
				return err
			})
		}
		if err != nil {
			c.Parent, c.Notes = nil, append(c.Notes, fmt.Sprintf("Sandbox %s has asked for this one in its event %d, which is not followed here: %s.", name(up.Sandbox), up.Seq, text(err.Error())))
			return
		}
		c = c.Parent
		c.Sandbox, c.Child = up.Sandbox, name(child)
	}
}

func (s *Survey) whyChild(log Log, child string, request uint64) (*Chain, error) {
	named := false
	err := s.reread(log, func(e *event.Event) {
		named = named || e.Kind == event.ChildStart && e.Child != nil && e.Child.Sandbox == child && e.Child.Request == request
	})
	if err != nil {
		return nil, err
	} else if !named || request == 0 {
		return nil, fmt.Errorf("its log does not name %s as a child, so far", name(child))
	}
	return s.Why(log, request)
}
