// Package quota counts what each tenant has, and makes those who want more wait their turn.
package quota

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// DefaultQueue is how many may wait unless the quota says so, and MaxQueue the most that it can say.
const (
	DefaultQueue = 64
	MaxQueue     = 4096
)

// Use is an amount of each thing that a quota bounds, snapshots aside.
type Use struct {
	Sandboxes  int64
	Millicores int64
	Memory     int64 // bytes
}

// Sandbox is the Use of one with so many cores and bytes.
func Sandbox(cpu float64, memory int64) Use { return Use{1, millicores(cpu), memory} }

func millicores(cpu float64) int64 { return int64(math.Round(cpu * 1000)) }

// Plus returns both together.
func (u Use) Plus(v Use) Use { return u.plus(v, 1) }

// Beyond returns what u has more of than v.
func (u Use) Beyond(v Use) Use {
	return Use{max(0, u.Sandboxes-v.Sandboxes), max(0, u.Millicores-v.Millicores), max(0, u.Memory-v.Memory)}
}

func (u Use) plus(v Use, times int64) Use {
	return Use{u.Sandboxes + times*v.Sandboxes, u.Millicores + times*v.Millicores, u.Memory + times*v.Memory}
}

// Ledger is safe for concurrent use.
type Ledger struct {
	fallback *zaribav1.Quota

	mu       sync.Mutex
	accounts map[string]*account
}

type account struct {
	own   *zaribav1.Quota // nil for the fallback
	used  Use
	queue []*Ticket
}

// Ticket is a share of a tenant's quota.
type Ticket struct {
	ledger  *Ledger
	account *account
	use     Use
	held    bool
	answer  chan error // has room for the one answer to a ticket in the queue
}

// New returns a Ledger in which each tenant has the quota fallback, which may be nil.
func New(fallback *zaribav1.Quota) *Ledger {
	return &Ledger{fallback: fallback, accounts: map[string]*account{}}
}

func (l *Ledger) account(tenant string) *account {
	if l.accounts[tenant] == nil {
		l.accounts[tenant] = new(account)
	}
	return l.accounts[tenant]
}

func (l *Ledger) quota(a *account) *zaribav1.Quota {
	switch {
	case a.own != nil:
		return a.own
	case l.fallback != nil:
		return l.fallback
	}
	return new(zaribav1.Quota)
}

// Set gives a tenant a quota, or with nil the fallback again. Nobody may change it afterwards.
func (l *Ledger) Set(tenant string, quota *zaribav1.Quota) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.account(tenant)
	a.own = quota
	a.queue = slices.DeleteFunc(a.queue, func(t *Ticket) bool {
		err := l.neverFits(a, t.use)
		if err != nil {
			t.answer <- err
		}
		return err != nil
	})
	l.serve(a)
}

// Get returns a tenant's quota, what it has, and how many wait.
func (l *Ledger) Get(tenant string) (*zaribav1.Quota, Use, int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.account(tenant)
	return l.quota(a), a.used, len(a.queue)
}

// lack names the bound that wanted would pass, on top of used.
func lack(q *zaribav1.Quota, used, wanted Use) string {
	switch sum := used.plus(wanted, 1); {
	case q.Sandboxes != nil && sum.Sandboxes > int64(q.GetSandboxes()):
		return fmt.Sprintf("quota of %d sandboxes", q.GetSandboxes())
	case q.Cpu != nil && wanted.Millicores > 0 && sum.Millicores > millicores(q.GetCpu()):
		return fmt.Sprintf("quota of %g cores", q.GetCpu())
	case q.Memory != nil && wanted.Memory > 0 && sum.Memory > q.GetMemory():
		return fmt.Sprintf("quota of %d MiB of memory", q.GetMemory()>>20)
	}
	return ""
}

func exhausted(format string, args ...any) error {
	return connect.NewError(connect.CodeResourceExhausted, fmt.Errorf(format, args...))
}

func (l *Ledger) neverFits(a *account, use Use) error {
	if bound := lack(l.quota(a), Use{}, use); bound != "" && use.Sandboxes > 1 {
		return exhausted("the %d sandboxes together would exceed the tenant's %s", use.Sandboxes, bound)
	} else if bound != "" {
		return exhausted("the sandbox alone would exceed the tenant's %s", bound)
	}
	return nil
}

// Take returns a ticket when there is room, and all who came earlier have had theirs. Unless wait is set, it does so at once or not at all.
func (l *Ledger) Take(ctx context.Context, tenant string, use Use, wait bool) (*Ticket, error) {
	t, bound, err := l.enter(tenant, use, wait)
	if err != nil || t.answer == nil {
		return t, err
	}
	select {
	case err = <-t.answer:
	case <-ctx.Done():
		err = exhausted("the tenant's %s is still used up, and the wait is over", bound)
	}
	if err != nil {
		t.Release()
		return nil, err
	}
	return t, nil
}

func (l *Ledger) enter(tenant string, use Use, wait bool) (t *Ticket, bound string, _ error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.account(tenant)
	if err := l.neverFits(a, use); err != nil {
		return nil, "", err
	}
	q, room := l.quota(a), DefaultQueue
	if q.Queue != nil {
		room = int(q.GetQueue())
	}
	if bound = lack(q, a.used, use); bound == "" && len(a.queue) > 0 {
		bound = lack(q, a.used, a.queue[0].use)
	}
	t = &Ticket{ledger: l, account: a, use: use}
	switch {
	case bound == "":
		t.hold()
	case !wait:
		return nil, "", exhausted("the tenant's %s is used up", bound)
	case len(a.queue) >= room:
		return nil, "", exhausted("the tenant's %s is used up, and its queue of %d is full", bound, room)
	default:
		t.answer, a.queue = make(chan error, 1), append(a.queue, t)
	}
	return t, bound, nil
}

// Grant returns a ticket whatever the quota, for a sandbox that runs already.
func (l *Ledger) Grant(tenant string, use Use) *Ticket {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := &Ticket{ledger: l, account: l.account(tenant), use: use}
	t.hold()
	return t
}

func (t *Ticket) hold() { t.held, t.account.used = true, t.account.used.plus(t.use, 1) }

func (l *Ledger) serve(a *account) {
	for len(a.queue) > 0 && lack(l.quota(a), a.used, a.queue[0].use) == "" {
		a.queue[0].hold()
		a.queue[0].answer <- nil
		a.queue = slices.Delete(a.queue, 0, 1)
	}
}

// Renew returns a ticket for use, at once or not at all. It is for what takes the place of sandboxes that hold had,
// and so needs room only for the rest. Both count until those have ended.
func (l *Ledger) Renew(tenant string, had, use Use) (*Ticket, error) {
	if more := use.Beyond(had); more != (Use{}) {
		room, _, err := l.enter(tenant, more, false)
		if err != nil {
			return nil, err
		}
		defer room.Release()
	}
	return l.Grant(tenant, use), nil
}

// Split moves use to a ticket of its own. T must be held, and have that much.
func (t *Ticket) Split(use Use) *Ticket {
	t.ledger.mu.Lock()
	defer t.ledger.mu.Unlock()
	t.use = t.use.plus(use, -1)
	return &Ticket{ledger: t.ledger, account: t.account, use: use, held: true}
}

// Release gives the share back. It may be called again.
func (t *Ticket) Release() {
	t.ledger.mu.Lock()
	defer t.ledger.mu.Unlock()
	a := t.account
	if t.held {
		t.held, a.used = false, a.used.plus(t.use, -1)
	}
	a.queue = slices.DeleteFunc(a.queue, func(other *Ticket) bool { return other == t })
	t.ledger.serve(a)
}
