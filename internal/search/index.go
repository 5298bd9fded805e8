package search

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/evidence"
)

// A segment takes a few milliseconds to read: each block has a signature to check.
const (
	segmentBlocks = 48
	segmentEvents = 4096
)

// segment describes some blocks that follow each other.
type segment struct {
	from, to         evidence.Position
	earliest, latest int64 // the times of its events
	opening, closing int64 // the places in time of its first and its last event
	kinds            kinds
	blocks           int
}

func (s *segment) full() bool {
	return s.blocks >= segmentBlocks || s.to.Events-s.from.Events >= segmentEvents
}

func (q *Query) needs(s *segment) bool {
	return q.kinds&s.kinds != 0 && q.overlaps(s.earliest, s.latest)
}

// Index says which times and kinds each part of a log has. Its zero value is ready, and it
// grows as questions need it. It is safe for concurrent use.
type Index struct {
	mu   sync.Mutex
	full []segment // only ever appended to
	tail segment   // it has no blocks if the last one is full
}

// segments is an Index at one moment.
type segments struct {
	full []segment
	tail segment
}

func (s *segments) len() int { return len(s.full) + min(s.tail.blocks, 1) }

func (s *segments) at(i int) *segment {
	if i < len(s.full) {
		return &s.full[i]
	}
	return &s.tail
}

// startingAt returns the segment that starts at p, or nil.
func (s *segments) startingAt(p evidence.Position) *segment {
	i, found := slices.BinarySearchFunc(s.full, p.Events, func(s segment, events uint64) int { return cmp.Compare(s.from.Events, events) })
	if found || i == len(s.full) && s.tail.blocks > 0 && s.tail.from.Events == p.Events {
		return s.at(i)
	}
	return nil
}

func (x *Index) known() segments {
	x.mu.Lock()
	defer x.mu.Unlock()
	return segments{x.full, x.tail}
}

// index brings l's index up to date, and reports whether that was done by the deadline, if there is one.
func (q *Query) index(ctx context.Context, l *Log, deadline time.Time) (_ segments, whole bool, err error) {
	x := l.Index
	for state := stopped; state == stopped; {
		if state, err = x.extend(ctx, l, &q.Trouble); err != nil || state == stopped && passed(deadline) {
			return x.known(), false, err
		}
	}
	return x.known(), true, nil
}

func passed(deadline time.Time) bool { return !deadline.IsZero() && time.Now().After(deadline) }

// extend reads no more than a few segments, so that other questions get their turn.
func (x *Index) extend(ctx context.Context, l *Log, t *Trouble) (readState, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if l.Counted && x.tail.to.Events >= l.Events {
		return caughtUp, nil
	}
	before := len(x.full)
	return t.read(ctx, l, x.tail.to, func(b Block) error {
		if x.add(b); len(x.full) >= before+4 {
			return errEnough
		}
		return nil
	})
}

func (x *Index) add(b Block) {
	s, bits := &x.tail, kindBits()
	if s.blocks == 0 {
		s.earliest, s.latest, s.opening = math.MaxInt64, math.MinInt64, b.Events[0].Time.UnixNano()
		if len(x.full) > 0 {
			s.opening = max(s.opening, x.full[len(x.full)-1].closing)
		}
	}
	for _, e := range b.Events {
		at := e.Time.UnixNano()
		s.earliest, s.latest = min(s.earliest, at), max(s.latest, at)
		s.kinds |= cmp.Or(bits[e.Kind], otherKinds)
	}
	s.closing, s.to = max(s.opening, s.latest), b.End
	if s.blocks++; s.full() {
		x.full, x.tail = append(x.full, *s), segment{from: b.End, to: b.End}
	}
}

// readUpTo reads the blocks between two positions.
func (q *Query) readUpTo(ctx context.Context, l *Log, from, to evidence.Position, visit func(Block) error) error {
	_, err := q.Trouble.read(ctx, l, from, func(b Block) error {
		if err := visit(b); err != nil || b.End.Events < to.Events {
			return err
		}
		return errEnough
	})
	return err
}
