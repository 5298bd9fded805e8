package exports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"time"

	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/query"
	"github.com/zariba-sandbox/zariba/internal/search"
)

// load is a batch, with what it does to the cursors.
type load struct {
	*pump
	batch  batch
	moves  map[string]*move
	events int // that have made records
}

type move struct {
	feed
	to                 cursor
	records, undecided uint64
}

func (l *load) full() bool { return l.batch.full() || l.events >= l.limit }

var errTurnOver = errors.New("the feed has had its turn")

// take adds what one turn gets of a feed, and reports whether it has more.
func (l *load) take(ctx context.Context, f feed) (more bool, sinkErr error) {
	m := l.moves[f.key]
	if m == nil {
		if m = (&move{feed: f, to: l.cursor(f.key)}); m.to.Tracer != nil {
			m.to.Tracer = m.to.Tracer.Clone()
		}
		l.moves[f.key] = m
	}
	var trouble search.Trouble
	seen := 0
	err := l.read(f, &m.to, func(it item) error {
		if seen++; l.full() || seen > turnEvents || ctx.Err() != nil {
			return errTurnOver
		}
		// A sandbox must not be able to keep an event back by making it costly.
		if chosen, err := l.query.Match(ctx, it.event, &trouble); !chosen && !errors.Is(err, query.ErrTooCostly) {
			return err
		}
		records, err := l.batch.add(it, &m.to)
		m.records, l.events, sinkErr = m.records+uint64(records), l.events+min(records, 1), err
		return err
	})
	switch m.undecided += trouble.Undecided; {
	case sinkErr != nil || ctx.Err() != nil:
		return false, cmp.Or(sinkErr, ctx.Err())
	case errors.Is(err, errTurnOver):
		return m.to.Done < f.events, nil
	case err != nil && (!errors.Is(err, fs.ErrNotExist) || l.fleet.Get(f.key) != nil):
		l.fleet.Log.Error("an export cannot read on", "export", l.name, "feed", f.key, "error", err)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.holds[f.key] = &hold{tenant: f.tenant, err: err, unreadable: true, failed: time.Now(), until: time.Now().Add(lastRetry)}
		l.totalsOf(f.tenant, true).failures++
	}
	return false, nil
}

// deliver sends the batch, and reports whether the cursors have moved. Its error concerns all feeds.
func (l *load) deliver(ctx context.Context) (bool, error) {
	if l.events == 0 {
		l.commit(0)
		return true, nil
	}
	stored := false
	refused, err := l.batch.send(ctx, func(note string) error {
		err := l.store(l.moves, &note)
		stored = err == nil
		return err
	})
	if err == nil || stored {
		l.successes, l.limit = l.successes+1, min(2*l.limit, math.MaxInt32)
		l.commit(refused)
		return true, err
	}
	if status, ok := errors.AsType[*statusError](err); !ok || !status.aboutContent() {
		return false, err
	}
	if l.events > 1 { // to find the one that it objects to, or the size that it takes
		l.limit = l.events / 2
		return false, nil
	}
	culprit, hopeless := l.failed(err)
	if !hopeless {
		return false, nil
	}
	detail := fmt.Sprintf("export %s has passed over an event of %s up to number %d: %v", l.name, culprit.key, culprit.to.Done, err)
	sandbox := ""
	if culprit.box != nil {
		sandbox = culprit.key
	}
	if err := l.gate.Record(access.Caller{Tenant: culprit.tenant}, "export/refused", sandbox, detail); err != nil {
		return false, err
	}
	l.commit(culprit.records)
	return true, nil
}

// failed notes that the batch was not taken. A refusal is about its one event: failed returns that
// event's move, and whether the receiver has refused it often enough, and has taken others meanwhile.
func (l *load) failed(refusal error) (culprit *move, hopeless bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	tenants := map[string]bool{}
	for key, m := range l.moves {
		if m.records == 0 {
			continue
		}
		h := cmp.Or(l.holds[key], &hold{tenant: m.tenant})
		if h.failed, l.holds[key], tenants[m.tenant] = time.Now(), h, true; refusal != nil {
			if h.refusals++; h.refusals == 1 {
				h.successesSince = l.successes
			}
			h.err, h.until = refusal, time.Now().Add(backOff(h.refusals))
			culprit, hopeless = m, h.refusals >= maxRefusals && l.successes > h.successesSince
		}
	}
	for tenant := range tenants {
		l.totalsOf(tenant, true).failures++
	}
	return culprit, hopeless
}

// commit moves the cursors in memory. A receiver does not say which records it has refused, so they count for the feeds in any order.
func (l *load) commit(refused uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for key, m := range l.moves {
		l.cursors[key], l.dirty[key] = &m.to, m.feed
		t, lost := l.totalsOf(m.tenant, true), min(refused, m.records)
		t.sent, t.refused, t.undecided, refused = t.sent+m.records-lost, t.refused+lost, t.undecided+m.undecided, refused-lost
		if m.records > lost {
			t.succeeded = time.Now()
		}
		if h := l.holds[key]; m.records > 0 && h != nil && !h.unreadable {
			delete(l.holds, key)
		}
	}
}
