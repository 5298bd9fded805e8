package agent

import (
	"context"
	"sync"
	"time"
)

const (
	bytesPerToken = 4
	// usualOutput is set aside for a call that sets no bound on its answer.
	usualOutput = 32_000
	// maxWait is how long a call waits to learn whether those in flight leave it any tokens.
	maxWait = 10 * time.Minute
)

func estimate(size int) uint64 { return uint64(size+bytesPerToken-1) / bytesPerToken }

// meter counts tokens. A call in flight has its likely most set aside, so that many calls
// at once overrun the limit by no more than a single one can.
type meter struct {
	mu             sync.Mutex
	limit          uint64 // 0 for none
	used, reserved uint64
	announced      bool          // that this limit is reached
	changed        chan struct{} // closed when a waiting call should look again; nil if none waits
}

func (m *meter) setLimit(limit uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.limit, m.announced = limit, m.announced && limit == m.limit
	m.wake()
}

func (m *meter) wake() {
	if m.changed != nil {
		close(m.changed)
		m.changed = nil
	}
}

// reserve admits a call, which must then be settled. First is true for the first denial under a limit.
func (m *meter) reserve(ctx context.Context, tokens uint64) (d *Denial, first bool) {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.limit > 0 && m.used+m.reserved >= m.limit {
		if m.used >= m.limit {
			first, m.announced = !m.announced, true
			return deny(ruleTokens, "the sandbox has used %d tokens, and its limit is %d", m.used, m.limit), first
		}
		if ctx.Err() != nil {
			return deny(ruleTokens, "the calls in flight may use all of the %d tokens that are left", m.limit-m.used), false
		}
		if m.changed == nil {
			m.changed = make(chan struct{})
		}
		changed := m.changed
		m.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		m.mu.Lock()
	}
	m.reserved += tokens
	return nil, false
}

func (m *meter) settle(reserved, used uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.reserved, m.used = m.reserved-reserved, min(m.used+used, 1<<62)
	m.wake()
}

// CountTokens counts tokens that were used before a snapshot.
func (w *Watch) CountTokens(n uint64) { w.meter.settle(0, n) }

// Tokens returns how many tokens have been used.
func (w *Watch) Tokens() uint64 {
	w.meter.mu.Lock()
	defer w.meter.mu.Unlock()
	return w.meter.used
}
