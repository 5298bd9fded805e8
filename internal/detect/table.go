package detect

import (
	"hash/maphash"
	"maps"
	"sync"
	"time"
)

// Limits on the tables of one case of a rule.
const (
	maxGroups     = 1 << 13 // of a threshold
	maxKeys       = 1 << 16 // of a sequence, whose state is smaller
	maxRemembered = 1 << 16 // values for distinct, keys for ignore_after, and reported subjects
	// sweepsPerWindow bounds how often a full table is searched for entries that have expired.
	sweepsPerWindow = 16
)

// digest stands for texts of any length. The seed is secret, so a workload cannot make two collide.
type digest uint64

var seed = sync.OnceValue(maphash.MakeSeed)

func (d digest) with(texts ...string) digest {
	for _, text := range texts {
		d = d.plus(maphash.String(seed(), text))
	}
	return d
}

func (d digest) plus(n uint64) digest {
	return digest(maphash.Comparable(seed(), [2]uint64{uint64(d), n}))
}

// digest evaluates a key. A part that fails is reported, and counts as empty.
func (g *Engine) digest(c *variant, key ...*expr) (d digest) {
	for _, x := range key {
		d = d.with(g.text(c, x))
	}
	return d
}

func (g *Engine) text(c *variant, x *expr) string {
	text, err := x.program().Text(&g.frame)
	if err != nil {
		g.fault(c, x.Source, err)
	}
	return text
}

// memory holds digests, each until a time. When it is full it takes no more, so each user must
// err towards a finding for what it does not hold.
type memory struct {
	until     map[digest]int64
	nextSweep int64
}

func (m *memory) holds(d digest, now int64) bool { return m.until[d] > now }

func (m *memory) add(d digest, now int64, keep time.Duration) {
	if m.until == nil {
		m.until = map[digest]int64{}
	}
	if len(m.until) >= maxRemembered && now >= m.nextSweep {
		m.nextSweep = now + int64(keep)/sweepsPerWindow
		maps.DeleteFunc(m.until, func(_ digest, until int64) bool { return until <= now })
	}
	if len(m.until) < maxRemembered || m.until[d] != 0 {
		m.until[d] = now + int64(keep)
	}
}

// groups holds a state for each key. It never drops one that is live, which would let a flood hide
// an act. Keys that find it full share one state, in which each has at least its own progress.
type groups[S any] struct {
	limit     int
	keep      time.Duration // how long a state outlives its last use
	byKey     map[digest]*group[S]
	shared    *group[S]
	nextSweep int64
}

type group[S any] struct {
	state S
	until int64
}

// find returns the key's state, or nil. Own is false for the shared one.
func (t *groups[S]) find(key digest, now int64) (found *group[S], own bool) {
	if found := t.byKey[key]; found != nil && found.until > now {
		return found, true
	}
	if t.shared != nil && t.shared.until > now {
		return t.shared, false
	}
	return nil, false
}

// use returns the key's state, which it makes if need be. While the shared state lives, no key
// gets one of its own: some of its progress may be there.
func (t *groups[S]) use(g *Engine, c *variant, key digest) (state *S, own bool) {
	found, own := t.find(key, g.now)
	if found == nil {
		if len(t.byKey) >= t.limit && g.now >= t.nextSweep {
			t.nextSweep = g.now + int64(t.keep)/sweepsPerWindow
			maps.DeleteFunc(t.byKey, func(_ digest, other *group[S]) bool { return other.until <= g.now })
		}
		if t.byKey == nil {
			t.byKey = map[digest]*group[S]{}
		}
		if found, own = new(group[S]), len(t.byKey) < t.limit; own {
			t.byKey[key] = found
		} else {
			t.shared = found
			g.crowded(c, t.limit)
		}
	}
	found.until = g.now + int64(t.keep) + 1
	return &found.state, own
}
