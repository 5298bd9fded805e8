// Package live holds the network rules that are in force, and takes back from open
// flows and requests what a change of the rules no longer allows.
package live

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Rules is safe for concurrent use.
type Rules struct {
	current atomic.Pointer[policy.Network]

	changing sync.Mutex // one Set at a time; it comes before the other locks

	mu    sync.Mutex
	holds map[*Hold]struct{}
}

// New returns Rules that start as network.
func New(network *policy.Network) *Rules {
	r := &Rules{holds: map[*Hold]struct{}{}}
	r.current.Store(network)
	return r
}

// Current returns the rules in force. One decision should call it once.
func (r *Rules) Current() *policy.Network { return r.current.Load() }

// Hold is a permission in use.
type Hold struct {
	rules  *Rules
	judge  func(*policy.Network) policy.Decision
	revoke func(policy.Decision)

	mu    sync.Mutex // held while revoking
	ended bool
}

// Hold judges something that will last. If it is allowed, each later change judges it again
// until Release, and calls revoke at most once, with the denial. By the time that revoke
// returns, no further byte may be able to leave under this permission; it must neither wait
// for the workload nor call Release. A denial comes with a nil Hold.
func (r *Rules) Hold(judge func(*policy.Network) policy.Decision, revoke func(policy.Decision)) (policy.Decision, *Hold) {
	h := &Hold{rules: r, judge: judge, revoke: revoke}
	for {
		network := r.Current()
		d := judge(network)
		if !d.Allowed {
			return d, nil
		}
		r.mu.Lock()
		unchanged := r.Current() == network
		if unchanged {
			r.holds[h] = struct{}{}
		}
		r.mu.Unlock()
		if unchanged {
			return d, h
		}
	}
}

// Release ends the hold; revoke is not called once it has returned. A nil Hold may be released.
func (h *Hold) Release() {
	if h == nil {
		return
	}
	h.rules.mu.Lock()
	delete(h.rules.holds, h)
	h.rules.mu.Unlock()
	h.mu.Lock()
	h.ended = true
	h.mu.Unlock()
}

// Set puts network in force. When it returns, all that network denies has been revoked,
// and it says how many holds that was.
func (r *Rules) Set(network *policy.Network) (revoked int) {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.mu.Lock()
	r.current.Store(network)
	holds := slices.Collect(maps.Keys(r.holds))
	r.mu.Unlock()
	for _, h := range holds {
		h.mu.Lock()
		if !h.ended {
			if d := h.judge(network); !d.Allowed {
				h.ended = true
				h.revoke(d)
				revoked++
			}
		}
		h.mu.Unlock()
	}
	return revoked
}
