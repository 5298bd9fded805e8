package detect

import (
	"math"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/query"
)

const (
	// slots is how many parts a window has. The part that it is leaving still counts, so a threshold
	// misses nothing within its window, and may count what is older by up to one part.
	slots = 16
	// maxRelated is how many earlier events a finding names.
	maxRelated = 8
	// maxAmount keeps sums from overflowing. It is above every total.
	maxAmount = math.MaxInt64 / 64
	// ignoreFor is how long ignore_after remembers a key.
	ignoreFor = 24 * time.Hour
	// burstGap is the silence that ends a burst of events, which regular takes for one beat.
	burstGap = 400 * time.Millisecond
)

// tally is the state of one group of a threshold.
type tally struct {
	id      uint64 // tells its distinct values from those of other tallies
	slot    int64  // the newest, counted from 1970
	amounts [slots + 1]int64
	recent  [maxRelated]uint64 // the Seq of the latest events, oldest first
	// staleAt, if set, is the count of Rearms at which the tally starts afresh. What follows a finding
	// belongs to the act that a release forgives, and must not make the next event fire again.
	staleAt int

	// For regular: the beats of the present run.
	beats                 int64
	first, latest, active int64 // when the first and the latest began, and when the last event was
}

type threshold struct {
	*variant
	by                 []*expr
	distinct, sum, key *expr
	width              int64 // of a slot

	tallies groups[tally]
	lastID  uint64
	// values holds the distinct ones. When it is full, a value that it lacks counts each time.
	values   memory
	ignored  memory
	requests memory // that have been counted: the outcome of one may take several events
}

func (b *builder) threshold(c *variant) (triggers []*trigger) {
	written := c.Threshold
	t := &threshold{
		variant: c, by: b.key(written.By), width: (int64(written.Within) + slots - 1) / slots,
		distinct: b.expr(written.Distinct, query.Other), sum: b.expr(written.Sum, query.Int), key: b.expr(written.Key, query.Other),
	}
	t.tallies.limit, t.tallies.keep = maxGroups, time.Duration(t.width*(slots+1))
	triggers = append(triggers, &trigger{
		of: c, when: b.expr(c.When, query.Bool), uses: append([]*expr{t.distinct, t.sum, t.key}, t.by...), act: t.count, excusable: true,
	})
	if written.IgnoreAfter.Text != "" {
		triggers = append(triggers, &trigger{of: c, when: b.expr(written.IgnoreAfter, query.Bool), uses: []*expr{t.key}, act: func(g *Engine) *found {
			t.ignored.add(g.digest(c, t.key), g.now, ignoreFor)
			return nil
		}})
	}
	return triggers
}

func (t *threshold) count(g *Engine) *found {
	e := g.frame.Event
	if t.key != nil && t.ignored.holds(g.digest(t.variant, t.key), g.now) || t.counted(e, g.now) {
		return nil
	}
	key := g.digest(t.variant, t.by...)
	if t.expects(e) { // counted together, acts in scope could have a finding pass for expected, and clear the count of the others
		key = key.with("in scope")
	}
	s, own := t.tallies.use(g, t.variant, key)
	if s.staleAt != 0 && s.staleAt <= g.rearms {
		*s = tally{}
	}
	var reached int64
	if t.Threshold.Regular != 0 {
		reached = s.beat(g.now, t.Threshold.Regular, t.Threshold.AtLeast, t.Threshold.Within)
	} else {
		reached = t.add(g, s)
	}
	related := s.recent
	if e.Seq != 0 {
		copy(s.recent[:], s.recent[1:])
		s.recent[maxRelated-1] = e.Seq
	}
	if reached < t.Threshold.AtLeast {
		return nil
	}
	result := &found{subject: key, count: reached, related: related, mixed: !own}
	if own { // the shared tally holds the counts of other groups too
		s.staleAt = g.rearms + 1
		result.reported = func() { *s = tally{staleAt: s.staleAt} }
	}
	return result
}

func (t *threshold) counted(e *event.Event, now int64) bool {
	if e.HTTP == nil || e.HTTP.ID == 0 {
		return false
	}
	again := t.requests.holds(digest(e.HTTP.ID), now)
	t.requests.add(digest(e.HTTP.ID), now, t.Threshold.Within)
	return again
}

// add puts the event into its slot, and returns the sum of them all.
func (t *threshold) add(g *Engine, s *tally) (total int64) {
	const ring = int64(len(s.amounts))
	slot := g.now / t.width
	for old := s.slot + 1; old <= min(slot, s.slot+ring); old++ {
		s.amounts[old%ring] = 0
	}
	s.slot = slot

	amount := int64(1)
	switch {
	case t.sum != nil:
		n, err := t.sum.program().Number(&g.frame)
		if err != nil {
			g.fault(t.variant, t.sum.Source, err)
		}
		amount = min(max(n, 0), maxAmount)
	case t.distinct != nil:
		if s.id == 0 {
			t.lastID++
			s.id = t.lastID
		}
		// A value counts in the slot where it was last seen.
		value := g.digest(t.variant, t.distinct).plus(s.id)
		if until := t.values.until[value]; until != 0 {
			if seen := (until - int64(t.tallies.keep)) / t.width; seen > slot-ring {
				s.amounts[seen%ring]--
			}
		}
		t.values.add(value, g.now, t.tallies.keep)
	}
	s.amounts[slot%ring] = min(s.amounts[slot%ring]+amount, maxAmount)
	for _, n := range s.amounts {
		total += n
	}
	return total
}

// beat notes an event, and returns how many evenly spaced beats it completes, or 0.
func (s *tally) beat(now int64, percent int, wanted int64, within time.Duration) int64 {
	inBurst := s.beats > 0 && now-s.active < int64(burstGap)
	if s.active = now; inBurst {
		return 0
	}
	switch interval := now - s.latest; {
	case s.beats == 0:
		s.first = now
	case s.beats > 1:
		mean := (s.latest - s.first) / (s.beats - 1)
		if max(interval-mean, mean-interval) > mean/100*int64(percent) {
			s.first, s.beats = s.latest, 1
		}
	}
	s.latest = now
	if s.beats++; s.beats < wanted || (now-s.first)/(s.beats-1) > int64(within)/(wanted-1) {
		return 0
	}
	return s.beats
}
