package exports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/search"
)

const (
	// The wait after a failure doubles between these. A receiver may ask for more, up to maxRetryAfter.
	firstRetry    = 250 * time.Millisecond
	lastRetry     = time.Minute
	maxRetryAfter = 10 * time.Minute
	// maxRefusals is how often a receiver that takes other events may refuse one before it is passed over.
	maxRefusals = 4
	// turnEvents is how many events of one feed are looked at before the next has its turn.
	turnEvents = 64 << 10
	// roundTime is how long a pump that is behind works before it looks for new feeds and stores its cursors.
	roundTime = time.Second
	// idleSave is how long cursors that have only passed events over may wait to be stored.
	idleSave = 10 * time.Second
)

// sink is where an export goes.
type sink interface {
	// prepare comes before each round, with the note that was stored last.
	prepare(note string) error
	begin() batch
}

// batch is what a sink takes whole or not at all.
type batch interface {
	// add returns how many records the item has made. It may keep state in the cursor.
	add(item, *cursor) (records int, _ error)
	full() bool
	// send returns how many records the receiver has refused for good. It may call store, which
	// moves the cursors on the disk at once, with a note. Otherwise they move after it has succeeded.
	send(ctx context.Context, store func(note string) error) (refused uint64, _ error)
	close()
}

// pump runs one export.
type pump struct {
	*Exports
	name, kind, tenant string
	query              *search.Query
	pause              time.Duration // between rounds
	sink               sink
	onlyFindings       bool

	// These are the goroutine's alone.
	note      string
	dirty     map[string]feed // whose cursors are not stored yet
	saved     time.Time
	limit     int    // of the events in a batch; it shrinks around one that is refused
	successes uint64 // batches that the receiver has taken

	// mu is never held while waiting for the database.
	mu      sync.Mutex
	cursors map[string]*cursor
	totals  map[string]*totals // by tenant
	holds   map[string]*hold   // by feed
	broken  error              // why the last round failed
}

type totals struct {
	sent, failures, refused, undecided uint64
	succeeded                          time.Time
}

// hold has a feed that has failed wait, or at least come last, so that it keeps no other back.
type hold struct {
	tenant         string
	err            error // nil if the failure may not be this feed's
	failed, until  time.Time
	unreadable     bool
	refusals       int
	successesSince uint64 // the pump's, at the first refusal
}

func (p *pump) init(x *Exports) {
	p.Exports, p.limit = x, math.MaxInt32
	p.dirty, p.cursors, p.totals, p.holds = map[string]feed{}, map[string]*cursor{}, map[string]*totals{}, map[string]*hold{}
	p.onlyFindings = !slices.ContainsFunc(event.Kinds, func(kind event.Kind) bool { return kind != event.FindingRaised && p.query.Admits(kind) })
}

func (p *pump) cursor(feed string) cursor {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.cursors[feed]; c != nil {
		return *c
	}
	return cursor{}
}

// totalsOf needs mu.
func (p *pump) totalsOf(tenant string, keep bool) *totals {
	t := cmp.Or(p.totals[tenant], new(totals))
	if keep {
		p.totals[tenant] = t
	}
	return t
}

// problem needs mu.
func (p *pump) problem(tenant string) string {
	if p.broken != nil {
		return p.broken.Error()
	}
	for _, key := range slices.Sorted(maps.Keys(p.holds)) {
		if h := p.holds[key]; h.tenant == tenant && h.err != nil {
			return key + ": " + h.err.Error()
		}
	}
	return ""
}

func backOff(failures int) time.Duration {
	d := min(firstRetry<<min(failures-1, 16), lastRetry)
	return d/2 + rand.N(d/2)
}

func (p *pump) run(ctx context.Context) {
	for failures := 0; ctx.Err() == nil; {
		changed, successes, began := p.fleet.Changed(), p.successes, time.Now()
		more, err := p.round(ctx)
		if p.successes != successes || time.Since(p.saved) > idleSave {
			err = cmp.Or(err, p.store(nil, nil))
		}
		if ctx.Err() != nil {
			break
		}
		p.mu.Lock()
		p.broken = err
		p.mu.Unlock()
		if p.successes != successes || err == nil {
			failures = 0
		}
		switch {
		case err != nil:
			failures++
			delay := backOff(failures)
			if status, ok := errors.AsType[*statusError](err); ok {
				delay = max(delay, min(status.retryAfter, maxRetryAfter))
			}
			p.fleet.Log.Warn("an export has failed", "export", p.name, "kind", p.kind, "error", err, "retry", delay.Round(time.Millisecond))
			wait(ctx, nil, delay)
		case !more:
			wait(ctx, nil, max(p.pause, min(time.Since(began), roundTime)))
			wait(ctx, changed, time.Second)
		}
	}
	if err := p.store(nil, nil); err != nil {
		p.fleet.Log.Warn("cannot store an export's cursors", "export", p.name, "error", err)
	}
}

func wait(ctx context.Context, news <-chan struct{}, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-news:
	case <-time.After(d):
	}
}

// round gives the feeds that are behind their turns, and reports whether it has left some.
func (p *pump) round(ctx context.Context) (more bool, _ error) {
	if err := p.sink.prepare(p.note); err != nil {
		return false, err
	}
	began, feeds := time.Now(), p.behind(p.tenant)
	p.mu.Lock()
	holds := map[string]*hold{}
	feeds = slices.DeleteFunc(feeds, func(f feed) bool {
		if h := p.holds[f.key]; h != nil {
			holds[f.key] = h
			return began.Before(h.until)
		}
		return false
	})
	p.holds = holds
	p.mu.Unlock()
	never := new(hold)
	slices.SortStableFunc(feeds, func(a, b feed) int {
		return cmp.Or(holds[a.key], never).failed.Compare(cmp.Or(holds[b.key], never).failed)
	})

	// Each has one turn at least, however slow the receiver is.
	for owed := len(feeds); len(feeds) > 0; {
		if owed <= 0 && time.Since(began) > roundTime {
			return true, nil
		}
		load := &load{pump: p, batch: p.sink.begin(), moves: map[string]*move{}}
		var err error
		for len(feeds) > 0 && err == nil && !load.full() && (owed > 0 || p.kind == kindParquet || time.Since(began) <= roundTime || len(load.moves) == 0) {
			f, again := feeds[0], false
			if again, err = load.take(ctx, f); again {
				feeds = append(feeds, f)
			}
			feeds, owed = feeds[1:], owed-1
		}
		delivered := false
		if err == nil {
			delivered, err = load.deliver(ctx)
		}
		if load.batch.close(); err != nil {
			load.failed(nil)
			return false, err
		} else if !delivered {
			return true, nil
		}
	}
	return false, nil
}

// store writes the cursors that have moved, those of moves, and the note if there is one.
func (p *pump) store(moves map[string]*move, note *string) error {
	if len(p.dirty) == 0 && len(moves) == 0 {
		return nil
	}
	err := p.fleet.DB.Update(func(tx *db.Tx) (err error) {
		put := func(f feed, c cursor) {
			if f.box == nil || p.fleet.Get(f.key) != nil {
				err = errors.Join(err, cursorTable.Put(tx, db.Key(f.key, p.name, p.kind), &c))
			} else {
				p.mu.Lock()
				defer p.mu.Unlock()
				delete(p.cursors, f.key)
			}
		}
		for _, f := range p.dirty {
			put(f, p.cursor(f.key))
		}
		for _, m := range moves {
			put(m.feed, m.to)
		}
		if note != nil {
			err = errors.Join(err, noteTable.Put(tx, db.Key(p.name, p.kind), note))
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("storing its cursors: %w", err)
	}
	if clear(p.dirty); note != nil {
		p.note = *note
	}
	p.saved = time.Now()
	return nil
}
