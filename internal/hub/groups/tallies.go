package groups

import (
	"errors"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/traffic"
)

// tallyTable is keyed by sandbox. It is written with how far the fleet has read, so a crash counts nothing twice.
var tallyTable = db.NewTable[traffic.Tally]("group-traffic.v1")

// tallies counts the traffic of each sandbox that is in a group. Only those that may still run are in memory.
type tallies struct {
	db *db.DB

	mu   sync.Mutex
	live map[*fleet.Box]*tally
}

type tally struct {
	traffic.Tally
	unsaved bool
}

func watchTraffic(f *fleet.Fleet) (*tallies, error) {
	t := &tallies{db: f.DB, live: map[*fleet.Box]*tally{}}
	f.Watch(fleet.Watcher{Events: t.add, Save: t.save, Removed: t.remove})
	return t, f.DB.View(func(tx *db.Tx) error {
		for _, b := range f.All() {
			if b.Group == "" || !b.Live() {
				continue
			}
			if stored, err := tallyTable.Get(tx, b.ID); err != nil {
				return err
			} else if stored != nil {
				t.live[b] = &tally{Tally: *stored}
			}
		}
		return nil
	})
}

func (t *tallies) add(b *fleet.Box, events []*event.Event) {
	if b.Group == "" {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	own := t.live[b]
	if own == nil {
		own = &tally{unsaved: true}
		t.live[b] = own
	}
	for _, e := range events {
		own.unsaved = own.Add(e) || own.unsaved
	}
}

func (t *tallies) save(tx *db.Tx) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for b, own := range t.live {
		if own.unsaved {
			err, own.unsaved = errors.Join(err, tallyTable.Put(tx, b.ID, &own.Tally)), false
		} else if !b.Live() { // and an earlier transaction has it
			delete(t.live, b)
		}
	}
	return err
}

func (t *tallies) remove(tx *db.Tx, b *fleet.Box) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.live, b)
	return tallyTable.Delete(tx, b.ID)
}

// of returns nil if nothing of the sandbox's log has come.
func (t *tallies) of(b *fleet.Box) (found *traffic.Tally, err error) {
	t.mu.Lock()
	if own := t.live[b]; own != nil {
		found = own.Settled()
	}
	if t.mu.Unlock(); found != nil {
		return found, nil
	}
	err = t.db.View(func(tx *db.Tx) error {
		found, err = tallyTable.Get(tx, b.ID)
		return err
	})
	return found, err
}
