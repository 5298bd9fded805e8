package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// ingest has a hub take in the logs that the replay of the recording writes.
func (p *replay) ingest() []measurement {
	var hub *benchHub
	rate := measurement{
		name: "hub ingest", unit: "k/s", rounds: 5, needs: []string{"git", "npm", "tar"}, anyUser: true,
		prepare: func() (err error) {
			if err := p.prepare(); err != nil {
				return err
			}
			hub, err = p.startHub()
			return err
		},
		zariba:    func() (float64, error) { return p.deliver(hub) },
		baselines: []baseline{{name: "one warden's rules and log", atLeast: 0.25, run: p.round}},
	}
	memory := measurement{
		name: "hub memory, 20M events", unit: "MiB", rounds: 1, fresh: true, needs: rate.needs, anyUser: true, prepare: p.prepare,
		zariba:    func() (float64, error) { return p.peakAfter(10) },
		baselines: []baseline{{name: "2M events", atMost: 1.25, run: func() (float64, error) { return p.peakAfter(1) }}},
	}
	return []measurement{rate, memory}
}

func (p *replay) peakAfter(logs int) (float64, error) {
	hub, err := p.startHub()
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(hub.home) }() // it is in the temporary folder
	defer hub.stop()
	for range logs {
		if _, err := p.deliver(hub); err != nil {
			return 0, err
		}
	}
	_, peak, err := hub.usage()
	return peak, err
}

// deliver writes a log, and then sends it as a warden does. It returns thousands of events a second, from the first batch to the
// receipt for the end. The time is that of the clock or that of all the hub's threads, NATS included, whichever is longer.
func (p *replay) deliver(hub *benchHub) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	store, err := state.Open(p.dir + "/node")
	if err != nil {
		return 0, err
	}
	key, err := evidence.OwnKey(store.Log("").Keys)
	if err != nil {
		return 0, err
	}
	joined, err := link.Enrol(ctx, hub.Hub, &zaribav1.EnrolRequest{LogKey: key})
	if err != nil {
		return 0, err
	}
	box, err := store.Create(state.Record{ID: joined.ID()})
	if err != nil {
		return 0, err
	}
	loop, err := p.loop(box.Log)
	if err != nil {
		return 0, err
	}
	if err := errors.Join(joined.Keep(store), p.feed(box.Log, loop), box.Finish(event.EndExited, 0)); err != nil {
		return 0, err
	}
	before, _, beforeErr := hub.usage()
	start := time.Now()
	if err = joined.Close(); errors.Is(err, link.ErrPending) {
		err = link.Sync(ctx, store, box.ID)
	}
	took := time.Since(start)
	after, _, afterErr := hub.usage()
	held, heldErr := hub.Fleet.GetSandbox(ctx, &zaribav1.GetSandboxRequest{Sandbox: box.ID})
	if err := errors.Join(err, beforeErr, afterErr, heldErr, store.Remove(box.ID)); err != nil {
		return 0, err
	}
	if count := held.GetSandbox().GetEvents(); count < eventsPerRound || !held.GetReceipt().GetComplete() {
		return 0, fmt.Errorf("the hub holds %d of %d events", count, eventsPerRound)
	}
	return eventsPerRound / max(took, after-before).Seconds() / 1000, nil
}
