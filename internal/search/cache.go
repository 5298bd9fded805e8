package search

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"math"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/evidence"
)

const (
	// cacheBytes bounds a Cache. What has been used since it last filled half of that is kept.
	cacheBytes = 96 << 20
	// partBytes is about what a part takes beside its cells.
	partBytes = 400
)

// Cache remembers the counts of each segment, so that a question which is asked again reads only what is
// new, and what an end of its range has moved through. Its zero value is ready, and safe for concurrent use.
type Cache struct {
	mu            sync.Mutex
	recent, older map[partKey]*part
	bytes         int // of recent
}

type partKey struct {
	question [sha256.Size]byte // with the sandbox, and without the range
	from     uint64
}

// part is the counts of a segment, or of its start. It never changes once it is in the cache.
type part struct {
	table
	to      evidence.Position
	trouble Trouble
	// The times around the ends of the range. Any range that parts them likewise has the same counts.
	lastBefore, firstIn, lastIn, firstAfter int64
}

func (p *part) holdsFor(q *Query) bool {
	return (p.lastBefore < q.since || p.lastBefore == math.MinInt64) && q.since <= p.firstIn && p.lastIn < q.until && q.until <= p.firstAfter
}

func (p *part) note(q *Query, at int64) {
	switch {
	case at < q.since:
		p.lastBefore = max(p.lastBefore, at)
	case at >= q.until:
		p.firstAfter = min(p.firstAfter, at)
	default:
		p.firstIn, p.lastIn = min(p.firstIn, at), max(p.lastIn, at)
	}
}

func (c *Cache) get(key partKey) *part {
	c.mu.Lock()
	p, older := c.recent[key], c.older[key]
	c.mu.Unlock()
	if p == nil && older != nil {
		c.put(key, older)
		return older
	}
	return p
}

func (c *Cache) put(key partKey, p *part) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if replaced := c.recent[key]; replaced != nil {
		c.bytes -= partBytes + replaced.bytes
	}
	if c.bytes += partBytes + p.bytes; c.recent == nil || c.bytes > cacheBytes/2 {
		c.older, c.recent, c.bytes = c.recent, map[partKey]*part{}, partBytes+p.bytes
	}
	delete(c.older, key)
	c.recent[key] = p
}

// Count is t.Count for logs that have an Index. After the deadline, if there is one, it reads no more, and counts only what it remembers.
func (c *Cache) Count(ctx context.Context, t *Tally, logs []*Log, deadline time.Time) (*Counts, error) {
	question := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %d", t.where, t.By, t.Sum, t.Step))
	var all table
	partial := false
	for _, l := range logs {
		if !t.wants(l) {
			continue
		}
		known, whole := l.Index.known(), false
		if !passed(deadline) {
			var err error
			if known, whole, err = t.index(ctx, l, deadline); err != nil {
				return nil, err
			}
		}
		partial = partial || !whole && (!l.Counted || known.tail.to.Events < l.Events)
		key := partKey{question: t.about(question, l)}
		for i := range known.len() {
			s := known.at(i)
			if !t.needs(s) {
				continue
			}
			key.from = s.from.Events
			p, err := c.part(ctx, t, l, s, key, deadline)
			if err != nil {
				return nil, err
			}
			partial = partial || p.to.Events < s.to.Events && passed(deadline)
			t.Trouble.Undecided += p.trouble.Undecided
			t.Trouble.FirstFailure = cmp.Or(t.Trouble.FirstFailure, p.trouble.FirstFailure)
			for cell, amount := range p.cells {
				if err := all.add(cell, amount, t.MaxBytes); err != nil {
					return nil, err
				}
			}
		}
	}
	counts, err := t.answer(all)
	if err == nil {
		counts.Partial = partial
	}
	return counts, err
}

// about joins a question with a sandbox, whose name and labels can change.
func (t *Tally) about(question [sha256.Size]byte, l *Log) [sha256.Size]byte {
	text := append(question[:], l.ID...)
	for i, program := range t.by {
		if program == nil {
			value, _ := ofOrigin(t.By[i], l.Origin)
			text = fmt.Appendf(text, " %q", value)
		}
	}
	return sha256.Sum256(text)
}

func (c *Cache) part(ctx context.Context, t *Tally, l *Log, s *segment, key partKey, deadline time.Time) (*part, error) {
	p := c.get(key)
	if p == nil || !p.holdsFor(t.Query) {
		p = &part{to: s.from, lastBefore: math.MinInt64, firstIn: math.MaxInt64, lastIn: math.MinInt64, firstAfter: math.MaxInt64}
	}
	if p.to.Events >= s.to.Events || passed(deadline) {
		return p, nil
	}
	p = new(*p)
	p.cells = maps.Clone(p.cells)
	err := t.readUpTo(ctx, l, p.to, s.to, func(b Block) error {
		for _, e := range b.Events {
			p.note(t.Query, e.Time.UnixNano())
		}
		p.to = b.End
		return t.count(ctx, l.Origin, b, &p.table, &p.trouble)
	})
	if err == nil {
		c.put(key, p)
	}
	return p, err
}
