// Package story tells why something happened in a sandbox, and what happened in a whole run.
//
// It keeps no index. It reads the log once to learn what is worth telling, and once more for
// each step from an effect to its cause, so its memory does not grow with the log.
// Every string that it returns is inert text of bounded length.
package story

import (
	"errors"
	"fmt"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Version is that of the JSON forms of Chain and Report.
const Version = 1

// Log shows a log's events to visit, from the first on, until visit fails.
type Log func(visit func(*event.Event) error) error

// Survey is what a first reading of a log has shown.
type Survey struct {
	events      uint64
	first, last time.Time
	// telling is the last denial or finding of weight; failing that, fallback is explained.
	telling, fallback uint64
	fallbackRank      int

	id        string
	delegator *event.Delegator // nil unless the sandbox is a child

	findings findingGroups
	denials  denialGroups
}

// NewSurvey returns a Survey to which no event has been added.
func NewSurvey() *Survey { return new(Survey) }

// Add takes the next event. It never fails; its form is that of a Log's visitor.
func (s *Survey) Add(e *event.Event) error {
	if s.events++; s.events == 1 {
		if s.first, s.id = e.Time, e.Sandbox; e.Run != nil && e.Run.Delegator != nil {
			s.delegator = new(*e.Run.Delegator)
			s.delegator.Sandbox = name(s.delegator.Sandbox)
		}
	}
	if e.Time.After(s.last) {
		s.last = e.Time
	}
	rank := 0
	switch {
	case e.Finding != nil:
		s.findings.add(e)
		if rank = 3; e.Finding.Severity.Rank() >= event.Medium.Rank() {
			s.telling = e.Seq
		}
	case e.Verdict == event.Deny:
		s.denials.add(e)
		s.telling = e.Seq
	case e.Verdict == event.Ask:
		s.telling = e.Seq
	case e.Kind == event.HTTPRequest || e.Kind == event.NetConnect:
		rank = 2
	case e.Kind == event.ProcessExec:
		rank = 1
	}
	if rank >= s.fallbackRank {
		s.fallback, s.fallbackRank = e.Seq, rank
	}
	return nil
}

// Events returns how many events have been added.
func (s *Survey) Events() uint64 { return s.events }

var errEnough = errors.New("enough")

// reread shows visit the events that were surveyed, and none that a running sandbox has added since.
func (s *Survey) reread(log Log, visit func(*event.Event)) error {
	var seen uint64
	if s.events == 0 {
		return nil
	}
	err := log(func(e *event.Event) error {
		visit(e)
		if seen++; seen == s.events {
			return errEnough
		}
		return nil
	})
	switch {
	case seen == s.events:
		return nil
	case err == nil:
		return fmt.Errorf("the log had %d events and now has %d", s.events, seen)
	}
	return err
}

// recent is a map that forgets what has not been used for limit insertions.
type recent[V any] struct {
	limit    int
	now, old map[uint64]V
}

func (r *recent[V]) put(key uint64, v V) {
	if r.now == nil || len(r.now) >= r.limit {
		r.old, r.now = r.now, map[uint64]V{}
	}
	r.now[key] = v
}

func (r *recent[V]) get(key uint64) V {
	v, ok := r.now[key]
	if !ok {
		if v, ok = r.old[key]; ok {
			r.put(key, v)
		}
	}
	return v
}
