package detect

import (
	"slices"

	"github.com/zariba-sandbox/zariba/internal/query"
)

// progress is the state of one key of a sequence: for each step, the latest attempt that got so far.
// It has the most time left, so no other needs keeping.
type progress []attempt

type attempt struct {
	until int64
	steps [maxRelated]uint64 // the Seq of their events
}

type sequence struct {
	*variant
	keys groups[progress]
	// begun is false while no key has any progress, as is usual. Only the first step is then tested.
	begun bool
}

func (b *builder) sequence(c *variant) (triggers []*trigger) {
	s := &sequence{variant: c}
	s.keys.limit, s.keys.keep = maxKeys, c.Sequence.Within
	// An event first undoes progress, then carries it, then adds to it.
	for _, step := range c.Sequence.Forget {
		by := b.key(step.By)
		triggers = append(triggers, &trigger{of: c, when: b.expr(step.When, query.Bool), uses: by, waits: &s.begun, act: func(g *Engine) *found {
			delete(s.keys.byKey, g.digest(c, by...))
			s.begun = len(s.keys.byKey) > 0 || s.keys.shared != nil
			return nil
		}})
	}
	for _, step := range c.Sequence.Follow {
		from, to := b.key(step.By), b.key(step.To)
		triggers = append(triggers, &trigger{of: c, when: b.expr(step.When, query.Bool), uses: slices.Concat(from, to), waits: &s.begun, act: func(g *Engine) *found {
			s.follow(g, from, to)
			return nil
		}})
	}
	// The last step comes first, so that one event does not take two.
	for i, step := range slices.Backward(c.Sequence.Steps) {
		by := b.key(step.By)
		t := &trigger{of: c, when: b.expr(step.When, query.Bool), uses: by, excusable: true, act: func(g *Engine) *found {
			return s.step(g, i, g.digest(c, by...))
		}}
		if i > 0 {
			t.waits = &s.begun
		}
		triggers = append(triggers, t)
	}
	return triggers
}

func (s *sequence) step(g *Engine, i int, key digest) *found {
	next := attempt{until: g.now + int64(s.Sequence.Within)}
	if i > 0 {
		before, _ := s.keys.find(key, g.now)
		if before == nil || before.state[i-1].until < g.now {
			return nil
		}
		next = before.state[i-1]
	}
	if i == len(s.Sequence.Steps)-1 {
		return &found{subject: key, related: next.steps}
	}
	next.steps[i] = g.frame.Event.Seq
	s.keep(g, key, i, next)
	return nil
}

func (s *sequence) follow(g *Engine, from, to []*expr) {
	source, _ := s.keys.find(g.digest(s.variant, from...), g.now)
	if source == nil {
		return
	}
	for i, a := range source.state {
		if a.until >= g.now {
			s.keep(g, g.digest(s.variant, to...), i, a)
		}
	}
}

func (s *sequence) keep(g *Engine, key digest, step int, a attempt) {
	p, _ := s.keys.use(g, s.variant, key)
	if *p == nil {
		*p = make(progress, len(s.Sequence.Steps)-1)
	}
	if s.begun = true; a.until >= (*p)[step].until {
		(*p)[step] = a
	}
}
