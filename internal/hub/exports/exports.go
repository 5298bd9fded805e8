// Package exports sends a hub's events on: to an OpenTelemetry receiver, into Parquet files, or as webhooks.
//
// The logs are the only queue. Each export has a stored cursor in each of them, which moves when the
// receiver has taken what lies before it.
package exports

import (
	"context"
	"errors"
	"strings"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// The kinds of export.
const (
	kindLogs    = "otlp-logs"
	kindTraces  = "otlp-traces"
	kindParquet = "parquet"
	kindWebhook = "webhook"
)

var (
	cursorTable = db.NewTable[cursor]("export-cursors") // by feed, name and kind
	noteTable   = db.NewTable[string]("export-notes")   // by name and kind
)

// Exports is all exports of a hub.
type Exports struct {
	fleet   *fleet.Fleet
	gate    *access.Gate
	journal journal
	pumps   []*pump
}

// Open checks the settings and loads the cursors. It must be called before the fleet runs.
func Open(configs []Config, s Setting, f *fleet.Fleet, gate *access.Gate) (_ *Exports, err error) {
	x := &Exports{fleet: f, gate: gate}
	if x.pumps, err = plans(configs, s); err != nil {
		return nil, err
	}
	f.Watch(fleet.Watcher{Removed: x.forget})
	return x, f.DB.View(func(tx *db.Tx) error {
		if err := x.journal.load(tx); err != nil {
			return err
		}
		byKey := map[string]*pump{}
		for _, p := range x.pumps {
			p.init(x)
			byKey[db.Key(p.name, p.kind)] = p
			if note, err := noteTable.Get(tx, db.Key(p.name, p.kind)); err != nil {
				return err
			} else if note != nil {
				p.note = *note
			}
		}
		return cursorTable.Scan(tx, "", func(key string, c *cursor) error {
			if feed, rest, _ := strings.Cut(key, "\x00"); byKey[rest] != nil {
				byKey[rest].cursors[feed] = c
			}
			return nil
		})
	})
}

// forget drops a sandbox's cursors, also those of exports that the hub no longer has.
func (x *Exports) forget(tx *db.Tx, b *fleet.Box) error {
	for _, p := range x.pumps {
		p.mu.Lock()
		delete(p.cursors, b.ID)
		p.mu.Unlock()
	}
	var keys []string
	err := cursorTable.Scan(tx, db.Key(b.ID), func(key string, _ *cursor) error {
		keys = append(keys, key)
		return nil
	})
	for _, key := range keys {
		err = errors.Join(err, cursorTable.Delete(tx, key))
	}
	return err
}

// Run exports until ctx ends. No failure of an export stops it.
func (x *Exports) Run(ctx context.Context) error {
	var running sync.WaitGroup
	for _, p := range x.pumps {
		running.Go(func() { p.run(ctx) })
	}
	<-ctx.Done()
	running.Wait()
	return nil
}

// Unsent names an export that has yet to go through some of a sandbox's events, or returns "".
func (x *Exports) Unsent(b *fleet.Box) string {
	for _, p := range x.pumps {
		if p.covers(b.Tenant) && p.cursor(b.ID).Done < b.Position().Events {
			return p.name
		}
	}
	return ""
}

// Status describes the exports of a tenant's events.
func (x *Exports) Status(tenant string) (all []*zaribav1.ExportStatus) {
	for _, p := range x.pumps {
		if !p.covers(tenant) {
			continue
		}
		status := &zaribav1.ExportStatus{Name: p.name, Kind: p.kind}
		for _, f := range p.behind(tenant) {
			status.LagEvents += f.events - min(f.events, p.cursor(f.key).Done)
		}
		p.mu.Lock()
		t := p.totalsOf(tenant, false)
		status.Sent, status.Failures, status.Refused, status.Undecided = t.sent, t.failures, t.refused, t.undecided
		if !t.succeeded.IsZero() {
			status.LastSuccess = timestamppb.New(t.succeeded)
		}
		if status.LagEvents > 0 || p.broken != nil {
			status.Error = plain.Cut(p.problem(tenant), 1024)
		}
		p.mu.Unlock()
		all = append(all, status)
	}
	return all
}
