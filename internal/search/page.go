package search

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
)

// pageBytes bounds the events of a page, unless it has only one.
const pageBytes = 2 << 20

// Page asks for some of the events that a query chooses.
type Page struct {
	Size        int
	NewestFirst bool
	// Token is empty for the first page.
	Token string
	// Deadline, if it is not zero, is when to make do with a shorter page.
	Deadline time.Time
}

// ErrToken means that a page's token is none that was given out for this order.
var ErrToken = errors.New("the page token is not one from a search in this order")

const tokenFormat = "1 %t %d %q %d"

func (p *Page) token(after Key) string {
	return base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, tokenFormat, p.NewestFirst, after.Time, after.Sandbox, after.Seq))
}

// after returns the key that the page follows.
func (p *Page) after() (k Key, _ error) {
	switch {
	case p.Token == "" && p.NewestFirst:
		return Key{math.MaxInt64, "\xff", 0}, nil
	case p.Token == "":
		return Key{Time: math.MinInt64}, nil
	}
	text, err := base64.RawURLEncoding.DecodeString(p.Token)
	if err == nil {
		_, err = fmt.Sscanf(string(text), tokenFormat, new(bool), &k.Time, &k.Sandbox, &k.Seq)
	}
	if err != nil || p.token(k) != p.Token {
		return k, ErrToken
	}
	return k, nil
}

// lead is a segment, or a log whose index has not been looked at, that may have events for the page.
type lead struct {
	bound    Key // none of its events comes before it
	log      *Log
	segments *segments
	i        int
}

// pager reads the segments in the order of their bounds, until no other can change the page.
type pager struct {
	*Query
	Page
	step    int // 1, or -1 for the newest first
	start   Key
	leads   queue[lead]
	best    []Found
	leftOut *Key // the first of those that did not fit
}

func (p *pager) compare(a, b Key) int { return p.step * a.compare(b) }

// Page returns a page of the events of logs, which must have an Index, and the token of the next page if there may be one.
func (q *Query) Page(ctx context.Context, logs []*Log, page Page) (_ []Found, next string, err error) {
	p := &pager{Query: q, Page: page, step: 1}
	if p.start, err = page.after(); err != nil {
		return nil, "", err
	}
	if page.NewestFirst {
		p.step = -1
	}
	p.leads.compare = func(a, b lead) int { return p.compare(a.bound, b.bound) }
	for _, l := range logs {
		if q.wants(l) {
			p.offer(lead{log: l}, Key{l.first(), l.ID, 1}, Key{l.last(), l.ID, math.MaxInt64})
		}
	}
	for moved := false; p.leads.Len() > 0; moved = true {
		next := p.leads.take()
		reached := Key{next.bound.Time, next.bound.Sandbox, uint64(int64(next.bound.Seq) - int64(p.step))}
		if len(p.best) > 0 && (p.leftOut != nil || len(p.best) == p.Size) && p.compare(p.best[len(p.best)-1].key, next.bound) < 0 {
			return p.best, p.token(p.best[len(p.best)-1].key), nil
		}
		// Each page gets somewhere: in the order, or in an index.
		done := !moved || p.compare(reached, p.start) <= 0 || !passed(p.Deadline)
		if done {
			if done, err = p.follow(ctx, next); err != nil {
				return nil, "", err
			}
		}
		if !done {
			reached = slices.MaxFunc([]Key{reached, p.start}, p.compare)
			return slices.DeleteFunc(p.best, func(f Found) bool { return p.compare(f.key, reached) > 0 }), p.token(reached), nil
		}
	}
	if p.leftOut != nil {
		next = p.token(p.best[len(p.best)-1].key)
	}
	return p.best, next, nil
}

// offer queues a lead whose events lie from low to high, unless earlier pages have had them all.
func (p *pager) offer(l lead, low, high Key) bool {
	if p.NewestFirst {
		low, high = high, low
	}
	if p.compare(high, p.start) <= 0 {
		return false
	}
	l.bound = low
	p.leads.add(l)
	return true
}

// follow reads a lead, and queues the next one of its log. It reports whether there was time for that.
func (p *pager) follow(ctx context.Context, l lead) (bool, error) {
	if l.segments == nil {
		known, whole, err := p.index(ctx, l.log, p.Deadline)
		if !whole {
			return false, err
		}
		if l.segments, l.i = &known, -1; p.NewestFirst {
			l.i = known.len()
		}
	} else if err := p.read(ctx, l.log, l.segments.at(l.i)); err != nil {
		return false, err
	}
	for l.i += p.step; l.i >= 0 && l.i < l.segments.len(); l.i += p.step {
		if s := l.segments.at(l.i); p.needs(s) && p.offer(l, Key{s.opening, l.log.ID, s.from.Events + 1}, Key{s.closing, l.log.ID, s.to.Events}) {
			break
		}
	}
	return true, nil
}

func (p *pager) read(ctx context.Context, l *Log, s *segment) error {
	at := s.opening
	return p.readUpTo(ctx, l, s.from, s.to, func(b Block) error {
		var found []Found
		for _, e := range b.Events {
			at = max(at, e.Time.UnixNano())
			key := Key{at, l.ID, e.Seq}
			if p.compare(key, p.start) <= 0 || p.leftOut != nil && p.compare(key, *p.leftOut) > 0 {
				continue
			}
			if chosen, err := p.Match(ctx, e, &p.Trouble); err != nil {
				return err
			} else if chosen {
				found = append(found, Found{Origin: l.Origin, Event: e, key: key})
			}
		}
		p.keep(found)
		return nil
	})
}

// detach returns f with a copy of its event that keeps no block in memory, and with that copy's size.
func (f Found) detach() Found {
	original := f.Event
	packed := evidence.Pack(func(bytes int) *event.Event {
		if bytes > 0 {
			return nil
		}
		return original
	})
	f.Event, f.bytes = packed.Next(), eventBytes+packed.Bytes()
	f.Event.Seq, f.Event.Sandbox = original.Seq, original.Sandbox
	return f
}

// keep leaves in best the first of those that it had and of found.
func (p *pager) keep(found []Found) {
	if len(found) == 0 {
		return
	}
	all := append(p.best, found...)
	slices.SortFunc(all, func(a, b Found) int { return p.compare(a.key, b.key) })
	bytes := 0
	for i := range all {
		if all[i].bytes == 0 {
			all[i] = all[i].detach()
		}
		if bytes += all[i].bytes; i == p.Size || i > 0 && bytes > pageBytes {
			p.leftOut, all = new(all[i].key), slices.Delete(all, i, len(all))
			break
		}
	}
	p.best = all
}
