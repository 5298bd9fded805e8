package secrets

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// rejectionGap is the least time between two refreshes that 401s bring forward.
	// The workload can provoke those.
	rejectionGap = 30 * time.Second
	// After a failure the wait doubles, between these bounds.
	minRetry, maxRetry = 2 * time.Second, 5 * time.Minute
)

// renewer refreshes one secret. All attempts run in its goroutine, so no two overlap.
type renewer struct {
	set    *Set
	secret *secret
	first  time.Duration // until the first attempt; 0 to wait until a request needs it
	gap    time.Duration
	renew  func(context.Context) (next time.Duration, err error)

	rejected chan struct{}   // a server has answered 401
	needed   chan chan error // a request has no value to send
	stopped  chan struct{}   // closed by run
	failing  atomic.Bool
}

func (s *Set) addRenewer(sec *secret, first, gap time.Duration, renew func(context.Context) (time.Duration, error)) {
	sec.renewer = &renewer{
		set: s, secret: sec, first: first, gap: gap, renew: renew,
		rejected: make(chan struct{}, 1), needed: make(chan chan error), stopped: make(chan struct{}),
	}
	s.renewers = append(s.renewers, sec.renewer)
}

func (r *renewer) run(ctx context.Context) {
	defer close(r.stopped)
	var (
		due       time.Time // of the next attempt; zero for none
		rejection time.Time // when the last attempt that a 401 asked for was due
		failures  int
		err       error
	)
	if r.first > 0 {
		due = time.Now().Add(r.first)
	}
	attempt := func() {
		var next time.Duration
		if next, err = r.renew(ctx); err != nil && ctx.Err() == nil {
			retry := min(minRetry<<min(failures, 16), maxRetry)
			if next == 0 || retry < next {
				next = retry
			}
			if failures++; failures&(failures-1) == 0 {
				r.report(true, fmt.Sprintf("%v; any last value stays in use (failure %d in a row)", err, failures))
			}
		} else if err == nil && failures > 0 {
			failures = 0
			r.report(false, "refreshing works again")
		}
		r.failing.Store(err != nil)
		due = time.Now().Add(next)
	}
	for ctx.Err() == nil {
		var timer <-chan time.Time
		if !due.IsZero() {
			timer = time.After(time.Until(due))
		}
		select {
		case <-ctx.Done():
		case <-timer:
			attempt()
		case <-r.rejected:
			at := rejection.Add(r.gap)
			if now := time.Now(); rejection.After(now) {
				continue // one is waiting already
			} else if at.Before(now) {
				at = now
			}
			if failures == 0 && at.Before(due) {
				due, rejection = at, at
			}
		case reply := <-r.needed:
			if h := r.set.get(r.secret); failures == 0 && (h.value == "" || h.expired()) {
				attempt()
			}
			reply <- err
		}
	}
}

func (r *renewer) report(failed bool, reason string) {
	where := "oauth"
	if r.secret.source != nil {
		where = r.secret.source.kind()
	}
	r.set.report(r.secret, where, failed, reason)
}

// reject asks for an early refresh, and does not wait.
func (r *renewer) reject() {
	select {
	case r.rejected <- struct{}{}:
	default:
	}
}

// await returns a value for a secret that has none, or an expired one. After a failed
// attempt it starts no other, and an expired value is better than a wait.
func (r *renewer) await(ctx context.Context) (string, error) {
	if h := r.set.get(r.secret); h.value != "" && r.failing.Load() {
		return h.value, nil
	}
	reply := make(chan error, 1)
	needed, err := r.needed, errors.New("the sandbox is ending")
	for waiting := true; waiting; {
		select {
		case needed <- reply:
			needed = nil
		case err = <-reply:
			waiting = false
		case <-r.stopped:
			waiting = false
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
	if h := r.set.get(r.secret); h.value != "" {
		return h.value, nil
	}
	return "", fmt.Errorf("there is no access token for %s: %w", r.secret.name, err)
}
