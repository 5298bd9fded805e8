package exports

import (
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/export/otlp"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
)

// cursor is how far an export has come in a feed. Once the pump's table has it, it never changes.
type cursor struct {
	At     evidence.Position `json:"at"`   // no later than the block of the next event
	Done   uint64            `json:"done"` // the last event that has been sent or passed over
	Tracer *otlp.Tracer      `json:"tracer,omitempty"`
}

// item is an event on its way out.
type item struct {
	number uint64 // in its feed
	origin *event.Origin
	event  *event.Event
	fleet  *fleetFinding
}

// feed is a sandbox's log, or a tenant's journal.
type feed struct {
	key, tenant string
	events      uint64     // that it had when it was listed
	box         *fleet.Box // nil for a journal
}

func (p *pump) covers(tenant string) bool { return p.tenant == "" || p.tenant == tenant }

// behind lists the feeds of a tenant, or with "" of all, that have more than their cursors have passed, the oldest first.
func (p *pump) behind(tenant string) (feeds []feed) {
	add := func(f feed) {
		if p.cursor(f.key).Done < f.events {
			feeds = append(feeds, f)
		}
	}
	if p.kind == kindWebhook && p.query.Admits(event.FindingRaised) {
		for of, latest := range p.journal.lengths() {
			if tenant == "" || of == tenant {
				add(feed{key: "findings:" + of, tenant: of, events: latest})
			}
		}
	}
	boxes := p.fleet.Select(tenant, nil)
	if tenant == "" {
		boxes = p.fleet.All()
	}
	for i := range boxes {
		b := boxes[len(boxes)-1-i]
		add(feed{b.ID, b.Tenant, b.Position().Events, b})
	}
	return feeds
}

// read shows visit what follows c, until it fails, and moves c behind the last item that it has taken.
func (p *pump) read(f feed, c *cursor, visit func(item) error) (err error) {
	take := func(it item) error {
		if it.number <= c.Done {
			return nil
		}
		err := visit(it)
		if err == nil {
			c.Done = it.number
		}
		return err
	}
	if f.box == nil {
		return p.readJournal(f, c, take)
	}
	// Most webhooks want only findings, and most logs have none.
	if end := f.box.Position(); p.onlyFindings && f.box.Info().GetFindings() == 0 && end.Events >= c.Done {
		c.At, c.Done = end, end.Events
		return nil
	}
	origin := f.box.Origin()
	c.At, err = f.box.Read(c.At, func(e *event.Event) error { return take(item{e.Seq, origin, e, nil}) })
	return err
}
