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

	changing sync.Mutex // one Sweep at a time; it comes before the other locks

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
	rules     *Rules
	judge     func(*policy.Network) policy.Decision
	revoke    func(policy.Decision)
	asked     bool // its verdict was to ask a person
	allowedBy atomic.Pointer[policy.Network]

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
		h.asked = d.Ask
		h.allowedBy.Store(network)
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

// Check judges the hold by the rules in force, which a sweep may not have applied yet. It does not revoke.
func (h *Hold) Check() policy.Decision {
	network := h.rules.Current()
	if h.allowedBy.Load() == network {
		return policy.Decision{Allowed: true}
	}
	d := h.judge(network)
	if d.Allowed && d.Ask && !h.asked { // it is too late to hold it
		return policy.Decision{Rule: d.Rule, Reason: d.Reason}
	}
	if d.Allowed {
		h.allowedBy.Store(network)
	}
	return d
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

// Set is Swap and then Sweep.
func (r *Rules) Set(network *policy.Network) (revoked int) {
	r.Swap(network)
	return r.Sweep()
}

// Swap puts network in force for each new decision and each Check. It waits for nothing, so
// it may be called while an event is being logged. A Sweep must follow.
func (r *Rules) Swap(network *policy.Network) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current.Store(network)
}

// Sweep returns when all that the rules in force deny has been revoked, and says how many holds that was.
func (r *Rules) Sweep() (revoked int) {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.mu.Lock()
	holds := slices.Collect(maps.Keys(r.holds))
	r.mu.Unlock()
	for _, h := range holds {
		h.mu.Lock()
		if !h.ended {
			if d := h.Check(); !d.Allowed {
				h.ended = true
				h.revoke(d)
				revoked++
			}
		}
		h.mu.Unlock()
	}
	return revoked
}
