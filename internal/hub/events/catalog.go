// Package events answers questions about the events in a hub's copies of the logs.
package events

import (
	"errors"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/search"
)

// extent is the times that a log's first Events cover, by the clock of its node. With it, a
// question about a range of time opens no other log, even after a restart.
type extent struct {
	Events uint64    `json:"events"`
	First  time.Time `json:"first"`
	Last   time.Time `json:"last"`
}

var extentTable = db.NewTable[extent]("log-extents")

type entry struct {
	extent
	index search.Index
}

// catalog knows what each log holds.
type catalog struct {
	mu      sync.Mutex
	entries map[string]*entry
	dirty   map[string]*entry
}

func openCatalog(f *fleet.Fleet) (*catalog, error) {
	c := &catalog{entries: map[string]*entry{}, dirty: map[string]*entry{}}
	f.Watch(fleet.Watcher{Events: c.add, Save: c.save, Removed: c.remove})
	return c, f.DB.View(func(tx *db.Tx) error {
		return extentTable.Scan(tx, "", func(id string, x *extent) error {
			c.entries[id] = &entry{extent: *x}
			return nil
		})
	})
}

func (c *catalog) add(b *fleet.Box, events []*event.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	x := c.entries[b.ID]
	if x == nil {
		x = &entry{extent: extent{First: events[0].Time, Last: events[0].Time}}
		c.entries[b.ID] = x
	}
	for _, e := range events {
		if e.Time.After(x.Last) {
			x.Last = e.Time
		} else if e.Time.Before(x.First) {
			x.First = e.Time
		}
	}
	x.Events, c.dirty[b.ID] = events[len(events)-1].Seq, x
}

func (c *catalog) save(tx *db.Tx) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, x := range c.dirty {
		err = errors.Join(err, extentTable.Put(tx, id, &x.extent))
	}
	clear(c.dirty)
	return err
}

func (c *catalog) remove(tx *db.Tx, b *fleet.Box) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, b.ID)
	delete(c.dirty, b.ID)
	return extentTable.Delete(tx, b.ID)
}

// log describes a sandbox's log as it is now. Each reading of it waits for its turn.
func (c *catalog) log(b *fleet.Box, q *question) *search.Log {
	l := &search.Log{Origin: b.Origin(), Counted: true, Open: b.Live()} // before the count, which is then complete if it has ended
	l.Read = func(from evidence.Position, visit func(search.Block) error) (open bool, err error) {
		done, err := q.turn()
		if err != nil {
			return false, err
		}
		defer done()
		open = b.Live()
		_, err = b.ReadWith(from, func(r *evidence.Reader) func(*event.Event) error { return search.Blocks(r, visit) })
		return open, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if x := c.entries[b.ID]; x != nil {
		l.Events, l.First, l.Last, l.Index = x.Events, x.First, x.Last, &x.index
	}
	return l
}
