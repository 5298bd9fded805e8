package search

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
)

const (
	// eventBytes is about what a decoded event takes beside its strings.
	eventBytes = 640
	turnBytes  = 24
	// aheadBytes is how much of one log is read ahead, if its blocks are small.
	aheadBytes = 256 << 10
	// lookInterval is how often a stream that is behind still looks for news from the logs that it has caught up with.
	lookInterval = 250 * time.Millisecond
	// lateness is how long after the end of its range a stream that follows waits for events on their way.
	lateness = 2 * time.Second
)

// mergeBytes bounds the events that wait for their turn. Past it they are packed, and then blocks are read more than once.
var mergeBytes = 32 << 20

// Stream gives out the events of many logs in order.
type Stream struct {
	// Logs returns the logs to read. Follow has it called again and again.
	Logs func() ([]*Log, error)
	// Emit takes each event. Its error ends the stream.
	Emit func(Found) error
	// Limit ends the stream after so many events, if it is not 0.
	Limit uint64
	// Follow, if it is set, is called when all has been given out, and waits until there may be more. Events that
	// come late are given out late. The stream then ends with the query's range, or with its logs if they are Fixed.
	Follow func(context.Context) error
	Fixed  bool
}

// cursor is a stream's place in a log.
type cursor struct {
	log          *Log
	key          Key    // no later than that of its next event
	given, tried uint64 // the last events that were given out, and that were matched
	from, to     place  // around the blocks that waiting is from; the same if more of them has to be read again
	waiting      []turn
	packed       *evidence.Packed // has the events of waiting, once memory has been short
	bytes        int
	state        readState // at to
	queued       bool
}

// turn is an event that waits.
type turn struct {
	time  int64
	seq   uint64
	event *event.Event // nil if it is packed
}

// event must be called for each turn once, and in order.
func (c *cursor) event(t turn) *event.Event {
	if t.event != nil {
		return t.event
	}
	e := c.packed.Next()
	e.Seq, e.Sandbox = t.seq, c.log.ID
	return e
}

type place struct {
	evidence.Position
	time int64 // the latest before it
}

type merge struct {
	*Query
	cursors map[string]*cursor
	queue   queue[*cursor]
	bytes   int
}

// Stream runs s to its end.
func (q *Query) Stream(ctx context.Context, s Stream) error {
	m := &merge{Query: q, cursors: map[string]*cursor{}}
	m.queue.compare = func(a, b *cursor) int { return a.key.compare(b.key) }
	var given uint64
	emit := func(f Found) error {
		err := s.Emit(f)
		if given++; err == nil && given == s.Limit {
			return errEnough
		}
		return err
	}
	for {
		var deadline time.Time
		if s.Follow != nil {
			deadline = time.Now().Add(lookInterval)
		}
		over := time.Now().Add(-lateness).UnixNano() > q.until
		logs, err := s.Logs()
		if err != nil {
			return err
		}
		open := m.admit(logs, s.Follow != nil)
		switch err := m.run(ctx, deadline, emit); {
		case errors.Is(err, errEnough):
			return nil
		case err != nil:
			return err
		case m.queue.Len() > 0:
		case s.Follow == nil, over, s.Fixed && !open:
			return nil
		default:
			if err := s.Follow(ctx); err != nil {
				return err
			}
		}
	}
}

// admit queues the logs that may have news, and reports whether any has not ended.
func (m *merge) admit(logs []*Log, follow bool) (open bool) {
	listed := make(map[string]bool, len(logs))
	for _, l := range logs {
		c := m.cursors[l.ID]
		if listed[l.ID] = true; c == nil {
			start := place{time: math.MinInt64}
			c = &cursor{from: start, to: start}
			m.cursors[l.ID] = c
		}
		c.log = l
		switch idle := !m.wants(l) || l.Counted && c.to.Events >= l.Events; {
		case c.queued:
			open = true
		case c.state == ended:
		case idle:
			open = open || follow && l.Open
		default:
			c.key, c.state, c.queued, open = Key{max(c.to.time, l.first()), l.ID, 0}, stopped, true, true
			m.queue.add(c)
		}
	}
	maps.DeleteFunc(m.cursors, func(id string, c *cursor) bool { return !listed[id] && !c.queued })
	return open
}

// run gives out events until the queue is empty, or until more must be read after the deadline.
func (m *merge) run(ctx context.Context, deadline time.Time, emit func(Found) error) error {
	for loaded := false; m.queue.Len() > 0; {
		switch c := m.queue.items[0]; {
		case len(c.waiting) > 0:
			if err := emit(m.next(c)); err != nil {
				return err
			}
		case c.state != stopped:
			m.queue.take().queued = false
		case loaded && passed(deadline):
			return nil
		default:
			if err := m.load(ctx, c); err != nil {
				return err
			}
			if m.queue.moved(); m.bytes > mergeBytes {
				m.shrink()
			}
			loaded = true
		}
	}
	return nil
}

// next takes the next event of the first cursor.
func (m *merge) next(c *cursor) Found {
	f := Found{Origin: c.log.Origin, Event: c.event(c.waiting[0]), key: c.key}
	c.waiting[0], c.waiting, c.given = turn{}, c.waiting[1:], f.key.Seq
	if len(c.waiting) == 0 {
		m.bytes -= c.bytes
		c.from, c.waiting, c.packed, c.bytes = c.to, nil, nil, 0
	} else {
		c.key.Time, c.key.Seq = c.waiting[0].time, c.waiting[0].seq
		m.queue.moved()
	}
	return f
}

// load reads on in c's log, for a segment's length at most.
func (m *merge) load(ctx context.Context, c *cursor) (err error) {
	known, err := m.skip(ctx, c)
	if err != nil {
		return err
	}
	read := segment{from: c.from.Position}
	c.state, err = m.Trouble.read(ctx, c.log, c.from.Position, func(b Block) error {
		before := len(c.waiting)
		for _, e := range b.Events {
			if c.to.time = max(c.to.time, e.Time.UnixNano()); e.Seq <= c.given {
				continue
			}
			trouble := &m.Trouble
			if e.Seq <= c.tried {
				trouble = new(Trouble) // it has been noted
			}
			c.tried = max(c.tried, e.Seq)
			if chosen, err := m.Match(ctx, e, trouble); err != nil {
				return err
			} else if chosen {
				c.waiting = append(c.waiting, turn{c.to.time, e.Seq, e})
			}
		}
		if c.to.Position = b.End; len(c.waiting) == 0 {
			c.from = c.to
		} else if len(c.waiting) > before {
			c.bytes += b.Bytes + (len(c.waiting)-before)*eventBytes
		}
		read.to, read.blocks = b.End, read.blocks+1
		if c.bytes >= min(aheadBytes, mergeBytes/2/m.queue.Len()) || read.full() || known.startingAt(b.End) != nil {
			return errEnough
		}
		return nil
	})
	if m.bytes += c.bytes; len(c.waiting) > 0 {
		c.key.Time, c.key.Seq = c.waiting[0].time, c.waiting[0].seq
	} else {
		c.key.Time = max(c.key.Time, c.to.time)
	}
	return err
}

// skip moves c past what the log's index shows to be of no use.
func (m *merge) skip(ctx context.Context, c *cursor) (known segments, err error) {
	switch {
	case c.log.Index == nil:
		return known, nil
	case c.from.Size == 0 && (m.since > c.log.first() || m.kinds != ^kinds(0)): // it pays, at least the next time
		known, _, err = m.index(ctx, c.log, time.Time{})
	default:
		known = c.log.Index.known()
	}
	for s := known.startingAt(c.from.Position); s != nil && !m.needs(s); s = known.startingAt(s.to) {
		c.from = place{s.to, s.closing}
	}
	c.to = c.from
	return known, err
}

// shrink packs what waits, and leaves each cursor an equal share of half of the memory. The first keeps at least its next event.
func (m *merge) shrink() {
	holders := 0
	for _, c := range m.queue.items {
		holders += min(c.bytes, 1)
	}
	share := mergeBytes / 2 / holders
	for i, c := range m.queue.items {
		if c.bytes <= share {
			continue
		}
		var kept []turn
		packed := evidence.Pack(func(bytes int) *event.Event {
			if len(kept) == len(c.waiting) || bytes+len(kept)*turnBytes > share {
				return nil
			}
			next := c.waiting[len(kept)]
			kept = append(kept, turn{next.time, next.seq, nil})
			return c.event(next)
		})
		bytes := packed.Bytes() + len(kept)*turnBytes
		if i > 0 && bytes > share+share/2 { // its last event is a large one
			kept, packed, bytes = nil, nil, 0
		}
		if len(kept) < len(c.waiting) {
			c.to, c.state = c.from, stopped
		}
		m.bytes += bytes - c.bytes
		c.waiting, c.packed, c.bytes = slices.Clone(kept), packed, bytes
	}
}
