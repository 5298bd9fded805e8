// Package fleettest gives tests a real fleet, with no transport: they write real logs, and it takes their bytes.
package fleettest

import (
	"context"
	"crypto/ed25519"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// Hub is the core of a hub. Its Store stands for both its own state folder and those of its nodes.
type Hub struct {
	*testing.T
	Store *state.Store
	Fleet *fleet.Fleet
	Gate  *access.Gate

	stop    func()
	watched sync.Map // by sandbox, the last event that every watcher has had
}

// New returns a hub that has not started.
func New(t *testing.T) *Hub {
	store, err := state.Open(t.TempDir())
	h := &Hub{T: t, Store: store, stop: func() {}}
	h.Must(err)
	t.Cleanup(h.Stop)
	return h
}

// Must ends the test at an error.
func (h *Hub) Must(errs ...error) {
	h.Helper()
	if err := errors.Join(errs...); err != nil {
		h.Fatal(err)
	}
}

// Start stops the hub if it runs, opens its state and has add join something to it. That may return a worker.
func (h *Hub) Start(add func() (worker func(context.Context) error)) {
	h.Helper()
	h.Stop()
	home := h.Store.Home()
	d, err := db.Open(filepath.Join(home, "hub.db"))
	h.Must(err)
	h.Gate, err = access.Open(d, filepath.Join(home, "admin.token"))
	h.Must(err)
	h.Fleet, err = fleet.Open(fleet.Config{
		DB: d, Dir: filepath.Join(home, "logs"), Key: ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), TrustDomain: "test",
		Transport: func(string) (*zaribav1.Transport, error) { return new(zaribav1.Transport), nil }, Log: slog.New(slog.NewTextHandler(h.Output(), nil)),
	})
	h.Must(err)
	stopWorker := start(add())
	h.Fleet.Watch(fleet.Watcher{Events: func(b *fleet.Box, events []*event.Event) { h.watched.Store(b.ID, events[len(events)-1].Seq) }})
	stopFleet := start(h.Fleet.Run)
	h.stop = func() { h.Must(stopWorker(), stopFleet(), d.Close()) }
}

func start(worker func(context.Context) error) (stop func() error) {
	if worker == nil {
		return func() error { return nil }
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- worker(ctx) }()
	return func() error {
		cancel()
		return <-done
	}
}

// Stop stops the hub, if it runs.
func (h *Hub) Stop() {
	stop := h.stop
	h.stop = func() {}
	stop()
}

// As returns the context of a call by an admin of the tenant.
func (h *Hub) As(tenant string) context.Context {
	return access.With(h.Context(), access.Caller{Tenant: tenant, Name: "tester", Role: zaribav1.Role_ROLE_ADMIN})
}

// Audit returns a tenant's trail, the newest first.
func (h *Hub) Audit(tenant string) []*zaribav1.AuditEntry {
	h.Helper()
	trail, err := access.Service{Gate: h.Gate}.ListAudit(h.As(tenant), new(zaribav1.ListAuditRequest))
	h.Must(err)
	return trail.GetEntries()
}

// Eventually waits for a condition. Its limit only keeps a fault from hanging the tests.
func (h *Hub) Eventually(what string, condition func() bool) {
	h.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			h.Fatal("it never happened that", what)
		}
	}
}

// Sandbox is one whose warden the test plays.
type Sandbox struct {
	*state.Sandbox
	hub     *Hub
	batches link.Batches
}

// Sandbox enrols one, and logs its start. Each of prepare may change what the hub knows of it.
func (h *Hub) Sandbox(tenant, name string, prepare ...func(*zaribav1.Sandbox)) *Sandbox {
	h.Helper()
	key, err := evidence.OwnKey(h.Store.Log("").Keys)
	h.Must(err)
	ctx := h.As(tenant)
	b, enrolled, err := h.Fleet.Enrol(ctx, access.From(ctx), &zaribav1.EnrolRequest{Name: name, LogKey: key, Labels: map[string]string{"for": name}}, prepare...)
	h.Must(err)
	s := &Sandbox{hub: h}
	s.batches, err = link.NewBatches(enrolled.GetTransport().GetBatchKey())
	h.Must(err)
	s.Sandbox, err = h.Store.Create(state.Record{ID: b.ID})
	h.Must(err)
	h.Cleanup(func() { _ = s.Finish(event.EndExited, 0) }) // its folder may be gone
	return s.Add(&event.Event{Kind: event.SandboxStart, Run: &event.Run{Name: name}})
}

// Add logs events as one block, and returns when the hub has them.
func (s *Sandbox) Add(events ...*event.Event) *Sandbox {
	s.hub.Helper()
	for _, e := range events {
		s.hub.Must(s.Log.Append(e))
	}
	s.hub.Must(s.Log.Flush())
	return s.send()
}

// End ends the log.
func (s *Sandbox) End() *Sandbox {
	s.hub.Helper()
	s.hub.Must(s.Log.Append(&event.Event{Kind: event.SandboxEnd, Run: &event.Run{End: event.EndExited}}), s.Finish(event.EndExited, 0))
	return s.send()
}

// Tear sends what is no block, which raises an alarm.
func (s *Sandbox) Tear() {
	f := s.hub.Fleet
	f.Take(s.ID, s.batches.Seal(f.Get(s.ID).Position().Size, make([]byte, 100)), 0)
}

func (s *Sandbox) send() *Sandbox {
	data, err := os.ReadFile(s.hub.Store.Log(s.ID).Path())
	s.hub.Must(err)
	s.hub.Fleet.Take(s.ID, s.batches.Seal(0, data), 0)
	b := s.hub.Fleet.Get(s.ID)
	s.hub.Eventually("the hub has the log", func() bool {
		at := b.Position()
		watched, _ := s.hub.watched.Load(s.ID)
		return at.Size == int64(len(data)) && watched == at.Events && b.Live() != at.Complete()
	})
	return s
}

// Finding returns the event of a finding.
func Finding(message string) *event.Event {
	return &event.Event{Kind: event.FindingRaised, Finding: &event.Finding{Rule: "test", Severity: event.High, Message: message}}
}

// Opens returns n events of little interest.
func Opens(n int) (events []*event.Event) {
	for range n {
		events = append(events, &event.Event{Kind: event.FileOpen, Verdict: event.Allow, File: &event.File{Path: "/a\xff"}})
	}
	return events
}
