// Package detect turns a sandbox's events into findings. It does no I/O and reads no clock,
// so a replay of a log gives the findings of the run.
package detect

import (
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// FaultRule is the id of a finding about a rule that could not do its work. It cannot be disabled.
const FaultRule = "detection-fault"

// Hit is a finding, with the response that its rule asks for, if it asks for one.
type Hit struct {
	Finding event.Finding
	Respond policy.Action
	// Overflow means that further acts get no finding of their own, and so no block.
	Overflow bool
}

// Engine runs detection rules. It is not safe for concurrent use.
type Engine struct {
	rules []*rule

	// An index is built at the first event of its kind, so a short run compiles little.
	indexes  map[event.Kind]*index
	lastKind event.Kind
	last     *index

	frame  query.Frame
	now    int64 // in Unix nanoseconds; it never goes back, as the times of events may
	hits   []Hit
	rearms int
}

// index holds the triggers that events of one kind can set off, in the order of the rules.
type index struct {
	all []entry
	// An allowed request is seen before it is sent, and again with its outcome.
	early, late []entry
}

type entry struct {
	*trigger
	program *query.Program
}

// IDs lists the rules in force.
func (g *Engine) IDs() []string {
	ids := make([]string, 0, len(g.rules)+1)
	for _, r := range g.rules {
		ids = append(ids, r.ID.Text)
	}
	return append(ids, FaultRule)
}

// Rules returns the rules in force, the default ones first.
func (g *Engine) Rules() (rules []policy.DetectionRule) {
	for _, r := range g.rules {
		rules = append(rules, *r.DetectionRule)
	}
	return rules
}

// Blocks reports whether a rule in force has respond: block.
func (g *Engine) Blocks() bool {
	return slices.ContainsFunc(g.rules, func(r *rule) bool {
		return slices.ContainsFunc(r.Cases, func(c policy.DetectionCase) bool { return c.Respond == policy.BlockIt })
	})
}

// Observe judges an event. An allowed request comes here before it is sent.
// Nothing of e is kept but its texts.
func (g *Engine) Observe(e *event.Event) []Hit {
	switch x := g.index(e.Kind); {
	case e.Kind == event.HTTPRequest && e.Verdict != event.Deny:
		return g.run(x.early, e)
	case e.Run != nil && e.Kind == event.SandboxStart:
		g.frame.Workspace = e.Run.Workspace
		fallthrough
	default:
		return g.run(x.all, e)
	}
}

// ObserveOutcome judges a later event of an allowed request, by the conditions that need its outcome.
func (g *Engine) ObserveOutcome(e *event.Event) []Hit { return g.run(g.index(e.Kind).late, e) }

// Rearm lets what has been reported be reported again. A group of a threshold that has fired starts afresh.
func (g *Engine) Rearm() {
	g.rearms++
	for _, r := range g.rules {
		r.reported, r.faults = memory{}, memory{}
	}
}

// Succeed makes g take over from the engine of the policy before. A rule that has not changed
// keeps its counts and its progress, so that a change of policy gives a workload no fresh start.
func (g *Engine) Succeed(old *Engine) {
	g.frame.Workspace, g.now, g.rearms, g.indexes, g.last = old.frame.Workspace, old.now, old.rearms, nil, nil
	for i, r := range g.rules {
		if at := slices.IndexFunc(old.rules, r.same); at >= 0 {
			kept := old.rules[at]
			kept.DetectionRule, kept.exceptions = r.DetectionRule, r.exceptions
			g.rules[i] = kept
		}
	}
}

func (g *Engine) index(kind event.Kind) *index {
	if kind == g.lastKind && g.last != nil {
		return g.last
	}
	x := g.indexes[kind]
	if x == nil {
		x = g.newIndex(kind)
		if g.indexes == nil {
			g.indexes = map[event.Kind]*index{}
		}
		if slices.Contains(event.Kinds, kind) { // which bounds the table
			g.indexes[kind] = x
		}
	}
	g.lastKind, g.last = kind, x
	return x
}

func (g *Engine) newIndex(kind event.Kind) *index {
	x := new(index)
	for _, r := range g.rules {
		for _, t := range r.triggers {
			program := t.when.For(kind)
			if program == nil {
				continue
			}
			if x.all = append(x.all, entry{t, program}); t.needsOutcome() {
				x.late = append(x.late, entry{t, program})
			} else {
				x.early = append(x.early, entry{t, program})
			}
		}
	}
	return x
}

func (g *Engine) run(entries []entry, e *event.Event) []Hit {
	g.frame.Event = e
	var settled *rule // a rule has at most one finding for an event, from the first case that gives one
	for _, x := range entries {
		if x.waits != nil && !*x.waits || x.plain && x.of.rule == settled {
			continue
		}
		met, err := x.program.Match(&g.frame)
		if !met && err == nil {
			continue
		}
		if !e.Time.IsZero() {
			g.now = max(g.now, e.Time.UnixNano())
		}
		c := x.of
		if err != nil {
			g.fault(c, x.when.Source, err)
		} else if !x.excusable || !g.excused(c) {
			if found := x.act(g); found != nil && c.rule != settled {
				settled = c.rule
				g.report(c, found)
			}
		}
	}
	hits := g.hits
	g.frame.Event, g.hits = nil, nil
	return hits
}

// excused reports whether an exception keeps the event from the rule. One that fails does not.
func (g *Engine) excused(c *variant) bool {
	for _, exception := range c.rule.exceptions {
		met, err := exception.program().Match(&g.frame)
		if err != nil {
			g.fault(c, exception.Source, err)
		} else if met {
			return true
		}
	}
	return false
}
