package gateway

import (
	"context"
	"sync"
	"time"
)

const (
	drainStall = 2 * time.Second  // without a byte leaving
	drainLimit = 30 * time.Second // in all
	drainPoll  = 2 * time.Millisecond

	reasonEnded = "the sandbox ended"
)

// awaitSending makes Drain wait for a flow until sent is first called.
func (r *router) awaitSending() (sent func()) {
	r.sending.Add(1)
	return sync.OnceFunc(func() { r.sending.Add(-1) })
}

// Sending reports whether a relayed or published TCP flow may have more to take from the sandbox.
func (g *Gateway) Sending() bool { return g.router.sending.Load() > 0 }

// Ending closes the relayed and published flows. Call it before the kernel is killed, so that
// a flow that this cuts is not taken for one that the sandbox has abandoned.
func (g *Gateway) Ending() { g.cancel() }

// Drain waits until Sending is false. It gives up when no byte has left for drainStall,
// after drainLimit, and when ctx ends. The rules, the barrier and the budget hold meanwhile.
func (g *Gateway) Drain(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, drainLimit)
	defer cancel()
	for moved := time.Now(); g.Sending() && ctx.Err() == nil && time.Since(moved) < drainStall; {
		time.Sleep(drainPoll)
		if g.router.relay.Moved() {
			moved = time.Now()
		}
	}
}
