package respond

import (
	"cmp"
	"fmt"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Mark says how a sandbox has come by sensitive data.
type Mark struct {
	Reason string // completes to "…, so only trusted rules are open"
	By     string
	Target string // the file, or the sandbox that the data is from
	Cause  uint64 // the Seq of the event that brought it, or 0
}

// Mark closes all but the trusted rules, unless that is so already.
func (l *Loop) Mark(m Mark) error {
	if l.mark != nil {
		return nil
	}
	return l.setMark(m, new(event.Event))
}

func (l *Loop) markByFile(e *event.Event) error {
	m := Mark{Reason: fmt.Sprintf("the sandbox has opened a sensitive file (event %d)", e.Seq), Target: e.File.Path, Cause: e.Seq}
	return l.setMark(m, &event.Event{Time: e.Time, Process: e.Process})
}

func (l *Loop) setMark(m Mark, e *event.Event) error {
	if l.Rules.asksRego() {
		l.Rules.engine.Rearm() // Rego may answer the same act more strongly from now on
	}
	l.mark = &restriction{action: sensitive, reason: m.Reason + ", so only trusted rules are open"}
	e.Rule, e.Reason = policy.SensitiveRule, l.mark.reason
	e.Policy = &event.Policy{Restrict: string(sensitive), Target: m.Target, Cause: m.Cause, By: cmp.Or(m.By, policy.SensitiveRule)}
	return l.change(e)
}
