package exports

import (
	"errors"
	"maps"
	"strings"
	"sync"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
)

// maxJournal is how many of a tenant's latest findings the journal keeps.
const maxJournal = 100_000

var (
	journalTable = db.NewTable[zaribav1.Finding]("export-findings") // by tenant and number
	latestTable  = db.NewTable[uint64]("export-findings-latest")    // by tenant
)

// journal is to the findings that the hub raises itself what a log is to a sandbox's. It numbers each tenant's from 1.
type journal struct {
	mu     sync.Mutex
	latest map[string]uint64 // of what has been committed
}

// fleetFinding is what such a finding has beside its event.
type fleetFinding struct {
	ID        string   `json:"id"`
	Source    string   `json:"source"`
	Sandboxes []string `json:"sandboxes"`
}

func (j *journal) load(tx *db.Tx) error {
	j.latest = map[string]uint64{}
	return latestTable.Scan(tx, "", func(key string, n *uint64) error {
		j.latest[strings.TrimSuffix(key, "\x00")] = *n
		return nil
	})
}

// Raised takes a finding that is in no log, in the transaction that first stores it.
func (x *Exports) Raised(tx *db.Tx, tenant string, f *zaribav1.Finding) error {
	n, err := latestTable.Get(tx, db.Key(tenant))
	if err != nil {
		return err
	} else if n == nil {
		n = new(uint64)
	}
	if *n++; *n > maxJournal {
		err = journalTable.Delete(tx, db.Key(tenant, db.Number(*n-maxJournal)))
	}
	tx.OnCommit(func() {
		j := &x.journal
		j.mu.Lock()
		defer j.mu.Unlock()
		j.latest[tenant] = max(j.latest[tenant], *n)
	})
	return errors.Join(err, latestTable.Put(tx, db.Key(tenant), n), journalTable.Put(tx, db.Key(tenant, db.Number(*n)), f))
}

func (j *journal) lengths() map[string]uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return maps.Clone(j.latest)
}

// readJournal is read for a tenant's journal.
func (p *pump) readJournal(f feed, c *cursor, take func(item) error) error {
	if oldest := f.events - min(f.events, maxJournal); c.Done < oldest {
		p.fleet.Log.Warn("an export has missed findings", "export", p.name, "tenant", f.tenant, "missed", oldest-c.Done)
		c.Done = oldest
	}
	for c.Done < f.events {
		var found *zaribav1.Finding
		err := p.fleet.DB.View(func(tx *db.Tx) (err error) {
			found, err = journalTable.Get(tx, db.Key(f.tenant, db.Number(c.Done+1)))
			return err
		})
		if err == nil && found == nil { // it has just been pushed out
			c.Done++
		} else if err == nil {
			err = take(p.itemOf(f.tenant, c.Done+1, found))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// itemOf gives a finding the form of an event of the first of its sandboxes, with no seq.
func (p *pump) itemOf(tenant string, number uint64, f *zaribav1.Finding) item {
	origin := &event.Origin{Name: f.GetSandboxName(), Tenant: tenant}
	if len(f.GetSandboxes()) > 0 {
		origin.ID = f.GetSandboxes()[0]
	}
	if b := p.fleet.Get(origin.ID); b != nil && b.Tenant == tenant {
		origin = b.Origin()
	}
	return item{number, origin, &event.Event{
		Time: f.GetTime().AsTime(), Sandbox: origin.ID, Kind: event.FindingRaised, Rule: f.GetRule(), Reason: f.GetMessage(),
		Finding: &event.Finding{
			Rule: f.GetRule(), Severity: event.Severity(f.GetSeverity()), Message: f.GetMessage(), Attack: f.GetAttack(),
			Heuristic: f.GetHeuristic(), Host: f.GetHost(), Binary: f.GetBinary(), By: f.GetSubmittedBy(),
		},
	}, &fleetFinding{f.GetId(), f.GetSource(), f.GetSandboxes()}}
}
