package sandbox

import (
	"net/netip"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// batchDelay lets records gather, so that a busy workload does not pay for a wake-up each.
const batchDelay = 4 * time.Millisecond

func (s *Sandbox) readEvents() {
	for s.ring.Wait() && s.Barrier() == nil {
		select {
		case <-time.After(batchDelay):
		case <-s.exited:
			return
		}
	}
}

// Barrier returns once every event that the guard has published so far has been emitted.
// After Kill, that is all of them.
func (s *Sandbox) Barrier() error {
	if !s.ring.Pending() {
		return nil
	}
	err := s.ring.Drain(s.tracker.handle)
	if err != nil {
		select {
		case s.failed <- err:
		default:
		}
	}
	return err
}

// Owner returns the process behind a flow on the wire, then its ancestors, or nil.
// The guard names it before the flow's first packet, by the socket's local port.
func (s *Sandbox) Owner(protocol string, port uint16, dst netip.AddrPort) []*event.Process {
	if s.Barrier() != nil {
		return nil
	}
	return s.tracker.owners.find(flowOf(protocol, port, dst))
}
