package learn

import (
	"cmp"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// finding flags what a finding is about, and what the events behind it were about. A host goes as
// a whole, so that no rule for its other requests can be widened over the one that was flagged.
func (r *Run) finding(e *event.Event) {
	f := e.Finding
	flag := func(s subject) { r.flagged[s] = cmp.Or(r.flagged[s], f.Rule, "finding") }
	if f.Host != "" {
		flag(subject{kindHost, f.Host})
	}
	if f.Binary != "" {
		flag(subject{kindProgram, f.Binary})
	}
	for _, seq := range append([]uint64{f.Cause}, f.Related...) {
		if i, ok := slices.BinarySearchFunc(r.causes, seq, func(c cause, seq uint64) int { return cmp.Compare(c.seq, seq) }); ok {
			flag(*r.causes[i].subject)
		}
	}
	// Ordinary tools raise the milder findings, and would lose every host to them.
	if f.Host == "" && e.Process != nil && f.Severity.Rank() >= event.High.Rank() {
		r.suspects[e.Process.ID] = cmp.Or(f.Rule, "finding")
	}
}

// flagContacts flags the hosts that suspects, and what they started, were in contact with.
func (r *Run) flagContacts() {
	if len(r.suspects) == 0 {
		return
	}
	ids := make([]uint64, 0, len(r.parents))
	for id := range r.parents {
		ids = append(ids, id)
	}
	slices.Sort(ids) // a parent's ID is below its children's
	for _, id := range ids {
		if rule := r.suspects[r.parents[id]]; rule != "" && r.suspects[id] == "" {
			r.suspects[id] = rule
		}
	}
	for c := range r.contacts {
		if s, rule := (subject{kindHost, c.host}), r.suspects[c.process]; rule != "" && (r.flagged[s] == "" || rule < r.flagged[s]) {
			r.flagged[s] = rule
		}
	}
}

// findingOn returns the rule of the finding that leaves s out, or "".
func (r *Run) findingOn(s subject) string {
	rule := r.flagged[s]
	// A finding can be about a whole domain.
	for i := 0; s.kind == kindHost && rule == "" && i < len(s.name); i++ {
		if s.name[i] == '.' {
			rule = r.flagged[subject{kindHost, "*" + s.name[i:]}]
		}
	}
	return rule
}
