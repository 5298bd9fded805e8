// Package budgets keeps the ledgers of each tenant's labels, and leases slices of them to wardens.
package budgets

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
)

const (
	// timeSlice lets a sandbox run on through a restart of the hub.
	timeSlice = time.Minute
	// maxAbsence is how long a warden can be out of reach before what it holds is taken as used.
	maxAbsence = time.Minute
	sweepEvery = time.Second
)

// table is keyed by tenant and label.
var table = db.NewTable[budget.Ledger]("budgets")

// kept is one budget.
type kept struct {
	*budget.Ledger
	tenant string
	// A sandbox's order has the later of bell and its own in bells.
	bell  uint64
	bells map[string]uint64
	away  map[string]time.Time // since when a holder has not been connected
}

func (k *kept) key() string { return db.Key(k.tenant, k.Name) }

// Service implements BudgetService.
type Service struct {
	db     *db.DB
	fleet  *fleet.Fleet
	orders *fleet.Topic
	home   func(tenant string) string

	// saving lets changes that are made at once share one wait for the disk. It comes before mu.
	saving sync.Mutex

	mu      sync.Mutex
	tenants map[string]map[string]*kept // by label
	byID    map[string]*kept
	unsaved map[string]*kept // by key; nil for one that has been removed
	told    map[string]bool  // the sandboxes that have had an order
	bell    uint64           // the last; none repeats after a restart
}

// Open loads the budgets. Home returns the state folder of a tenant's hosted sandboxes, where its groups have theirs.
func Open(d *db.DB, f *fleet.Fleet, home func(tenant string) string) (*Service, error) {
	s := &Service{
		db: d, fleet: f, home: home, bell: uint64(time.Now().UnixNano()),
		tenants: map[string]map[string]*kept{}, byID: map[string]*kept{}, unsaved: map[string]*kept{}, told: map[string]bool{},
	}
	s.orders = f.Topic(s.orderOf, nil)
	return s, d.View(func(tx *db.Tx) error {
		return table.Scan(tx, "", func(key string, l *budget.Ledger) error {
			tenant, _, _ := strings.Cut(key, "\x00")
			s.add(tenant, l)
			return nil
		})
	})
}

// add needs mu.
func (s *Service) add(tenant string, l *budget.Ledger) *kept {
	k := &kept{Ledger: l, tenant: tenant, bell: s.bell, bells: map[string]uint64{}, away: map[string]time.Time{}}
	if s.tenants[tenant] == nil {
		s.tenants[tenant] = map[string]*kept{}
	}
	s.tenants[tenant][l.Name], s.byID[l.ID] = k, k
	return k
}

// orderOf says nothing to a sandbox that has never had a budget, which a warden of an earlier release thus need not know of.
func (s *Service) orderOf(b *fleet.Box) *zaribav1.Order {
	labels, order := budget.Names(b.RuleLabels()), new(zaribav1.Budgets)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, label := range labels {
		if k := s.tenants[b.Tenant][label]; k != nil {
			order.Entries = append(order.Entries, &zaribav1.Budgets_Entry{Id: k.ID, Label: label, Bell: max(k.bell, k.bells[b.ID])})
			s.told[b.ID] = true
		}
	}
	if !s.told[b.ID] {
		return nil
	}
	return &zaribav1.Order{Order: &zaribav1.Order_Budgets{Budgets: order}}
}

// save returns when every change so far is on the disk.
func (s *Service) save() error {
	s.saving.Lock()
	defer s.saving.Unlock()
	s.mu.Lock()
	changed, copies := s.unsaved, map[string]*budget.Ledger{}
	s.unsaved = map[string]*kept{}
	for key, k := range changed {
		if k != nil {
			copies[key] = k.Clone()
		}
	}
	s.mu.Unlock()
	if len(changed) == 0 {
		return nil
	}
	err := s.db.Update(func(tx *db.Tx) (err error) {
		for key := range changed {
			if l := copies[key]; l != nil {
				err = errors.Join(err, table.Put(tx, key, l))
			} else {
				err = errors.Join(err, table.Delete(tx, key))
			}
		}
		return err
	})
	if err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		maps.Copy(changed, s.unsaved)
		s.unsaved = changed
		return fmt.Errorf("storing the budgets: %w", err)
	}
	return nil
}

// ring needs mu. The sandboxes must then be passed to send.
func (s *Service) ring(k *kept, ids []string) {
	s.bell++
	for _, id := range ids {
		k.bells[id] = s.bell
	}
}

func (s *Service) send(ids []string) {
	for _, id := range ids {
		if b := s.fleet.Get(id); b != nil {
			s.orders.Send([]*fleet.Box{b})
		}
	}
}

// DrawBudget implements BudgetService. A slice is on the disk before its warden has it.
func (s *Service) DrawBudget(ctx context.Context, r *zaribav1.DrawBudgetRequest) (*zaribav1.DrawBudgetResponse, error) {
	b, err := s.fleet.Lookup(ctx, access.From(ctx).Sandbox)
	if err != nil {
		return nil, err
	}
	live, labels := b.Live(), b.RuleLabels()
	s.mu.Lock()
	k := s.byID[r.GetId()]
	if k == nil || k.tenant != b.Tenant || !has(labels, k.Name) {
		s.mu.Unlock()
		return &zaribav1.DrawBudgetResponse{Removed: true}, s.save()
	} else if !live {
		s.mu.Unlock()
		return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("the hub takes the sandbox to have ended"))
	}
	reply, ring, err := k.Draw(b.ID, budget.ReadRequest(r), timeSlice)
	if !reply.Idle {
		s.unsaved[k.key()] = k
	}
	s.ring(k, ring)
	s.mu.Unlock()
	if err != nil {
		return nil, connect.NewError(connect.CodeAborted, err)
	}
	s.send(ring)
	return reply.Message(), s.save()
}

func has(labels map[string]string, label string) bool {
	key, want, _ := strings.Cut(label, "=")
	value, ok := labels[key]
	return ok && value == want
}

// Refuses says why no sandbox with these labels may start now, or returns nil. It is only the early answer: each warden asks for itself.
func (s *Service) Refuses(tenant string, labels map[string]string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, label := range budget.Names(labels) {
		if k := s.tenants[tenant][label]; k != nil {
			if refusal := k.Refuses(); refusal != nil {
				return refusal.Kind.Mark(connect.NewError(connect.CodeResourceExhausted, refusal))
			}
		}
	}
	return nil
}

// Run settles with the wardens that have gone, until ctx ends.
func (s *Service) Run(ctx context.Context) error {
	ticker := time.NewTicker(sweepEvery)
	defer ticker.Stop()
	for {
		select {
		case now := <-ticker.C:
			s.send(s.sweep(now))
			if err := s.save(); err != nil {
				return err
			}
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *Service) sweep(now time.Time) (ring []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.told, func(id string, _ bool) bool {
		b := s.fleet.Get(id)
		return b == nil || !b.Live()
	})
	for _, k := range s.byID {
		was := k.Spent()
		for id, h := range k.Holders {
			switch b := s.fleet.Get(id); {
			case b == nil || !b.Live() || !has(b.RuleLabels(), k.Name):
				k.Drop(id)
				delete(k.bells, id)
				delete(k.away, id)
				s.unsaved[k.key()] = k
			case b.Connected():
				delete(k.away, id)
			case k.away[id].IsZero():
				k.away[id] = now
			case now.Sub(k.away[id]) >= maxAbsence && h.Ceiling != h.Charged:
				k.Forfeit(id)
				s.unsaved[k.key()] = k
			}
		}
		if k.Spent() != was {
			s.ring(k, k.Everyone())
			ring = append(ring, k.Everyone()...)
		}
	}
	return ring
}
