package hosting

import (
	"context"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/hub/hosting/guest"
)

// leaseTable holds, by a sandbox's id, what its caller has been told of it. The fleet stores the same, but a moment later.
var leaseTable = db.NewTable[zaribav1.Sandbox]("leases")

func copyLease(to, from *zaribav1.Sandbox) {
	to.Name, to.Labels, to.Identity, to.Task, to.Expires, to.Waiting = from.Name, from.Labels, from.Identity, from.Task, from.Expires, from.Waiting
}

func (h *Host) loadLeases() error {
	return h.DB.View(func(tx *db.Tx) error {
		return leaseTable.Scan(tx, "", func(id string, lease *zaribav1.Sandbox) error {
			if b := h.Fleet.Get(id); b != nil && b.Live() {
				b.Edit(func(info *zaribav1.Sandbox) { copyLease(info, lease) })
			}
			return nil
		})
	})
}

func (h *Host) leaseOf(b *fleet.Box) *zaribav1.Order {
	info := b.Info()
	if info.GetExpires() == nil {
		return nil
	}
	lease := &zaribav1.Lease{Expires: info.Expires, Cpu: info.Cpu, Memory: info.Memory, Waiting: info.Waiting, Task: info.Task}
	h.mu.Lock()
	defer h.mu.Unlock()
	if p := h.pools[db.Key(b.Tenant, info.GetPool())]; p != nil && info.GetWaiting() {
		lease.WarmUp = p.declared.GetWarmUp()
	}
	return &zaribav1.Order{Order: &zaribav1.Order_Lease{Lease: lease}}
}

// leaseAnswered keeps a refusal, which is final: the sandbox is ending.
func (h *Host) leaseAnswered(b *fleet.Box, _ *zaribav1.Order, response *zaribav1.ObeyResponse) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if m := h.members[b.ID]; m != nil && response.GetRefused() != "" {
		m.refused, m.spoiled = response.GetRefused(), true
	}
}

func (h *Host) lifetime(d *durationpb.Duration) (time.Duration, error) {
	if d == nil {
		return h.Expiry, nil
	} else if d.AsDuration() <= 0 || d.AsDuration() > h.MaxExpiry {
		return 0, invalid("expires_in must be above zero, and at most %v", h.MaxExpiry)
	}
	return d.AsDuration(), nil
}

// lease has a sandbox be its caller's for this long from now. It returns when the warden has agreed, and stored waits for the disk.
func (h *Host) lease(ctx context.Context, b *fleet.Box, lifetime time.Duration) (stored func() error, _ error) {
	b.Edit(func(info *zaribav1.Sandbox) {
		info.Expires, info.Waiting = timestamppb.New(time.Now().Add(lifetime)), false
	})
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if pending := h.leases.Push(ctx, []*fleet.Box{b}); len(pending) > 0 {
		return nil, fault(connect.CodeUnavailable, "sandbox %s has not heard of its new expiry, and is told when it can be reached", b.ID)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if m := h.members[b.ID]; m != nil && m.refused != "" {
		return nil, fault(connect.CodeFailedPrecondition, "sandbox %s: %.200s", b.ID, m.refused)
	}
	stored = sync.OnceValue(func() error {
		return h.DB.Batch(func(tx *db.Tx) error {
			if h.Fleet.Get(b.ID) != b {
				return nil
			}
			lease := new(zaribav1.Sandbox)
			copyLease(lease, b.Info())
			return leaseTable.Put(tx, b.ID, lease)
		})
	})
	h.background(func() { _ = stored() }) // whoever needs it asks again
	return stored, nil
}

// Usable refuses a sandbox that has ended, or that is not a caller's yet. It gives one that is not connected a moment, as after the hub has restarted.
func (h *Host) Usable(ctx context.Context, b *fleet.Box) error {
	ctx, cancel := context.WithTimeout(ctx, reconnection)
	defer cancel()
	if !b.Await(ctx, func() bool { return b.Connected() || !b.Live() }) {
		return fault(connect.CodeUnavailable, "sandbox %s is not connected to the hub; its state is %s", b.ID, b.State())
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch m := h.members[b.ID]; {
	case !b.Live():
		return fault(connect.CodeFailedPrecondition, "sandbox %s has ended: %s", b.ID, b.State())
	case m != nil && m.phase == launching:
		return fault(connect.CodeUnavailable, "sandbox %s is starting", b.ID)
	case m != nil && m.phase != inUse:
		return fault(connect.CodeFailedPrecondition, "sandbox %s waits in a pool; Create hands it out", b.ID)
	}
	return nil
}

// Guest returns the inside of a sandbox that is Usable.
func (h *Host) Guest(b *fleet.Box) guest.Guest {
	budget, _ := h.budgets.LoadOrStore(b.Tenant, new(guest.Budget))
	return guest.Guest{Warden: b.Warden(), Budget: budget.(*guest.Budget)}
}

// Extend has any sandbox of the fleet expire after d from now, and returns when that is.
func (h *Host) Extend(ctx context.Context, b *fleet.Box, d *durationpb.Duration) (*timestamppb.Timestamp, error) {
	lifetime, err := h.lifetime(d)
	if err == nil {
		err = h.Usable(ctx, b)
	}
	if err != nil {
		return nil, err
	}
	stored, err := h.lease(ctx, b, lifetime)
	if err == nil {
		err = stored()
	}
	if err == nil {
		err = h.Usable(ctx, b)
	}
	return b.Info().GetExpires(), err
}
