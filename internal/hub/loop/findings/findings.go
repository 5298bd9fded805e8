// Package findings keeps a tenant's findings, within bounds. It does no I/O.
package findings

import (
	"cmp"
	"maps"
	"slices"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
)

// Limits. At each, what is acknowledged or expected goes first, then the mildest, then the oldest.
const (
	Max = 10_000
	// MaxEach can come from one sandbox.
	MaxEach = 256
	// many findings make a sandbox one whose findings go before those of others.
	many = 32
)

// Store is not safe for concurrent use. A finding in it is replaced, never changed, so it may be read without a lock.
type Store struct {
	Dropped uint64
	byID    map[string]*zaribav1.Finding
	byOwner map[string][]string
	changed map[string]struct{}
}

// New returns an empty Store.
func New() *Store {
	return &Store{byID: map[string]*zaribav1.Finding{}, byOwner: map[string][]string{}, changed: map[string]struct{}{}}
}

// owner keeps a sandbox's own findings apart from those about it, which it must not be able to push out.
func owner(f *zaribav1.Finding) string { return f.Source + " " + f.Sandboxes[0] }

// IsOpen reports whether a finding waits for a person.
func IsOpen(f *zaribav1.Finding) bool { return f.Acknowledged == nil && !f.Expected }

// Get returns nil if there is no such finding.
func (s *Store) Get(id string) *zaribav1.Finding { return s.byID[id] }

// All returns the findings in no order.
func (s *Store) All() []*zaribav1.Finding { return slices.Collect(maps.Values(s.byID)) }

// Load takes back a stored finding.
func (s *Store) Load(f *zaribav1.Finding) {
	if s.byID[f.Id] == nil {
		s.byOwner[owner(f)] = append(s.byOwner[owner(f)], f.Id)
	}
	s.byID[f.Id] = f
}

// Put adds a finding about at least one sandbox, or replaces that with its id.
func (s *Store) Put(f *zaribav1.Finding) {
	s.Load(f)
	s.changed[f.Id] = struct{}{}
	if ids := s.byOwner[owner(f)]; len(ids) > MaxEach {
		own := make([]*zaribav1.Finding, len(ids))
		for i, id := range ids {
			own[i] = s.byID[id]
		}
		slices.SortFunc(own, byWorth)
		s.drop(own[:MaxEach/8])
	}
	if len(s.byID) > Max {
		all, crowded := s.All(), map[*zaribav1.Finding]bool{}
		for _, f := range all {
			crowded[f] = len(s.byOwner[owner(f)]) > many
		}
		slices.SortFunc(all, func(a, b *zaribav1.Finding) int {
			return cmp.Or(first(!IsOpen(a), !IsOpen(b)), first(crowded[a], crowded[b]), byWorth(a, b))
		})
		s.drop(all[:Max/20])
	}
}

// first sorts true before false.
func first(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func byWorth(a, b *zaribav1.Finding) int {
	return cmp.Or(first(!IsOpen(a), !IsOpen(b)), first(len(a.FleetResponses) == 0, len(b.FleetResponses) == 0),
		event.Severity(a.Severity).Rank()-event.Severity(b.Severity).Rank(), ByAge(b, a))
}

// ByAge sorts the newest first.
func ByAge(a, b *zaribav1.Finding) int {
	return cmp.Or(b.Time.AsTime().Compare(a.Time.AsTime()), cmp.Compare(b.Id, a.Id))
}

func (s *Store) drop(findings []*zaribav1.Finding) {
	for _, f := range findings {
		key := owner(f)
		if s.byOwner[key] = slices.DeleteFunc(s.byOwner[key], func(id string) bool { return id == f.Id }); len(s.byOwner[key]) == 0 {
			delete(s.byOwner, key)
		}
		delete(s.byID, f.Id)
		s.changed[f.Id] = struct{}{}
		s.Dropped++
	}
}

// Save gives store each finding that has changed, or nil for one that is gone.
func (s *Store) Save(store func(id string, f *zaribav1.Finding) error) error {
	for id := range s.changed {
		if err := store(id, s.byID[id]); err != nil {
			return err
		}
	}
	clear(s.changed)
	return nil
}
