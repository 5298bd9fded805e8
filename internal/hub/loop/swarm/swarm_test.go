package swarm

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
)

type world struct {
	*Detector
	now   time.Time
	seen  map[string]bool
	found []Finding
}

func newWorld() *world {
	return &world{Detector: New(10 * time.Minute), now: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC), seen: map[string]bool{}}
}

func (w *world) start(job string, n int) (ids []string) {
	for range n {
		ids = append(ids, fmt.Sprint(job, len(w.members)))
		w.Join(ids[len(ids)-1], job, w.now)
	}
	return ids
}

func (w *world) reach(ids []string, host string, port int, verdict event.Verdict) {
	for _, id := range ids {
		c := &inventory.Contact{Sandbox: id, Host: host, Port: uint16(port), Kind: event.NetConnect, Verdict: verdict, Time: w.now}
		w.found, w.seen[host] = append(w.found, w.Observe(c, !w.seen[host])...), true
	}
}

func (w *world) pass(d time.Duration) {
	for end := w.now.Add(d); w.now.Before(end); {
		w.now = w.now.Add(10 * time.Second)
		w.found = append(w.found, w.Tick(w.now)...)
	}
}

func (w *world) want(t *testing.T, rules ...string) {
	t.Helper()
	if !slices.EqualFunc(w.found, rules, func(f Finding, rule string) bool { return f.Rule == rule }) {
		t.Fatalf("found %+v, want %v", w.found, rules)
	}
}

func TestOrdinarySwarmsRaiseNothing(t *testing.T) {
	w := newWorld()
	for _, job := range []string{"first", "second"} { // the second is a new job on a hub that is warm
		copies := w.start(job, 100)
		for _, some := range [][]string{copies[:1], copies[1:]} { // one is ahead
			for i := range 10 {
				w.reach(some, fmt.Sprintf("%s%d.test", job, i), 443, event.Allow)
				w.reach(some, "telemetry.test", 4317+i, event.Deny)
			}
			w.pass(time.Minute)
		}
		for range 30 {
			w.reach(copies, job+"0.test", 443, event.Allow)
			w.pass(time.Minute)
		}
	}
	for i, id := range w.start("research", 50) { // each goes its own way
		for site := range 5 {
			w.reach([]string{id}, fmt.Sprintf("site%d-%d.test", i, site), 443, event.Allow)
		}
	}
	w.pass(time.Hour)
	w.want(t)
	if len(w.fresh)+len(w.scans) > 0 {
		t.Errorf("it still follows %d hosts and %d scans", len(w.fresh), len(w.scans))
	}
}

func TestManyAtOneNewDestination(t *testing.T) {
	w := newWorld()
	copies := w.start("job", 20)
	w.pass(time.Hour)
	for i := range 2 * maxTracks { // one cannot fill the table
		w.reach(copies[:1], fmt.Sprintf("%d.flood.test", i), 443, event.Allow)
	}
	for range 3 {
		w.reach(copies[1:crowd], "new.test", 443, event.Deny)
	}
	w.want(t)
	w.reach(copies[crowd:], "new.test", 443, event.Allow)
	if w.want(t, NewDestination); w.found[0].Host != "new.test" || len(w.found[0].Sandboxes) != crowd {
		t.Errorf("%+v", w.found[0])
	}
}

func TestAScanSpreadOverMany(t *testing.T) {
	w := newWorld()
	copies := w.start("job", 12)
	for port := range 100 {
		w.reach(copies[:2], "two.test", port, event.Deny)
		w.reach(copies[port%12:][:1], "allowed.test", port, event.Allow)
	}
	w.want(t)
	for i := range 100 {
		w.reach(copies[i%12:][:1], "db.test", i, event.Deny)
		w.reach(copies[i%12:][:1], fmt.Sprint("10.0.0.", i), 22, event.Deny)
	}
	if w.want(t, SpreadScan, SpreadScan); w.found[0].Host != "db.test" || w.found[1].Host != "" || len(w.found[1].Sandboxes) != 12 {
		t.Errorf("%+v", w.found)
	}
}

func TestOneThatDiffersFromItsPeers(t *testing.T) {
	w := newWorld()
	copies := w.start("job", 30)
	w.reach(copies, "registry.test", 443, event.Allow)
	for i := range oddDomains {
		w.reach(copies[3:4], fmt.Sprintf("odd%d.test", i), 443, event.Deny)
		w.reach(copies[4:5], fmt.Sprintf("shard%d.registry.test", i), 443, event.Allow)
	}
	w.Observe(&inventory.Contact{Sandbox: copies[5], Kind: event.NetSend, Host: "registry.test", Sent: oddBytes, Time: w.now}, false)
	w.pass(time.Minute)
	w.want(t)
	w.pass(time.Hour)
	if w.want(t, Outlier, Outlier); w.found[0].Sandboxes[0] != copies[3] || w.found[1].Sandboxes[0] != copies[5] {
		t.Errorf("%+v", w.found)
	}
}
