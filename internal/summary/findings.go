package summary

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const shownFindings = 5

// finding stands for all findings of one rule.
type finding struct {
	rule, message, response string
	severity                event.Severity
	seq, n                  uint64 // seq is that of the message
}

// findings gathers what was found and done about it, and what a person was asked.
type findings struct {
	list      []*finding
	others    uint64
	sensitive string
	answers   tally
	actions   tally // that people took
	ordered   tally // by a hub
	escalated tally // from children
}

func (f *findings) of(rule string) *finding {
	if i := slices.IndexFunc(f.list, func(f *finding) bool { return f.rule == rule }); i >= 0 {
		return f.list[i]
	}
	return nil
}

func (f *findings) observe(e *event.Event) {
	switch entry := f.of(e.Rule); {
	case e.Approval != nil:
		if e.Approval.State != event.Asked {
			f.answers.add(string(e.Approval.State), 1)
		}
	case e.Response != nil && e.Response.By == "hub":
		f.ordered.add(e.Response.Action, 1)
	case e.Response != nil && strings.HasPrefix(e.Response.By, "child "):
		f.escalated.add(e.Response.Action+" after a response in "+e.Response.By, 1)
	case e.Response != nil && (e.Response.Finding == 0 || e.Response.Action == "release"):
		f.actions.add(e.Response.Action, 1)
	case e.Response != nil:
		if entry != nil && e.Response.Action != "alert" {
			entry.response = e.Response.Action
		}
	case entry == nil && len(f.list) >= maxNames:
		f.others++
	default:
		if entry == nil {
			entry = &finding{rule: clip(e.Rule, shownRunes)}
			f.list = append(f.list, entry)
		}
		if entry.n++; entry.n == 1 || e.Finding.Severity.Rank() > entry.severity.Rank() {
			entry.severity, entry.message, entry.seq = e.Finding.Severity, clip(e.Finding.Message, 2*shownRunes), e.Seq
			if e.Finding.Expected {
				entry.message += ", as its scope expects"
			}
		}
	}
}

func (f *findings) write(line func(label, text string)) {
	counted := func(c *count) string { return c.name + times(c.n) }
	line("sensitive", f.sensitive)
	line("asked", f.answers.list(shownNames, counted))
	line("by hand", f.actions.list(shownNames, counted))
	line("by child", f.escalated.list(2, counted))
	line("by hub", f.ordered.list(shownNames, counted))
	gravest := slices.SortedStableFunc(slices.Values(f.list), func(a, b *finding) int { return cmp.Compare(b.severity.Rank(), a.severity.Rank()) })
	more := f.others
	for i, entry := range gravest {
		if i >= shownFindings {
			more += entry.n
			continue
		}
		text := fmt.Sprintf("%s %s%s: %s (event %d)", entry.severity, entry.rule, times(entry.n), entry.message, entry.seq)
		if entry.response != "" {
			text += " → " + entry.response
		}
		line("finding", text)
	}
	if more > 0 {
		line("finding", fmt.Sprintf("and %d more", more))
	}
}
