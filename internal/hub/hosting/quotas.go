package hosting

import (
	"context"
	"errors"
	"fmt"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/hub/hosting/quota"
)

// quotaTable is keyed by tenant.
var quotaTable = db.NewTable[zaribav1.Quota]("quotas")

func checkQuota(q *zaribav1.Quota) error {
	switch cores := q.GetCpu(); {
	case !(cores >= 0 && cores <= 1e6):
		return errors.New("cpu must be from 0 to 1,000,000 cores")
	case q.GetMemory() < 0:
		return errors.New("memory is negative")
	case q.GetQueue() > quota.MaxQueue:
		return fmt.Errorf("a queue holds at most %d", quota.MaxQueue)
	}
	return nil
}

func (h *Host) loadQuotas() error {
	return h.DB.View(func(tx *db.Tx) error {
		return quotaTable.Scan(tx, "", func(tenant string, q *zaribav1.Quota) error {
			h.ledger.Set(tenant, q)
			return nil
		})
	})
}

// SetQuota gives a tenant a quota, or with nil the default.
func (h *Host) SetQuota(tenant string, q *zaribav1.Quota) error {
	if err := checkQuota(q); err != nil {
		return invalid("%w", err)
	}
	h.editing.Lock()
	defer h.editing.Unlock()
	err := h.DB.Update(func(tx *db.Tx) error {
		if q == nil {
			return quotaTable.Delete(tx, tenant)
		}
		return quotaTable.Put(tx, tenant, q)
	})
	if err == nil {
		h.ledger.Set(tenant, q)
		h.replan(tenant) // their sandboxes may need limits now
	}
	return err
}

// Quota returns a tenant's quota, and what it has.
func (h *Host) Quota(tenant string) (*zaribav1.GetQuotaResponse, error) {
	snapshots, err := h.Launcher.Snapshots(tenant)
	q, used, queued := h.ledger.Get(tenant)
	if q = proto.CloneOf(q); q.Queue == nil {
		q.Queue = new(uint32(quota.DefaultQueue))
	}
	if q.Snapshots == nil {
		q.Snapshots = new(uint32(maxSnapshots))
	}
	return &zaribav1.GetQuotaResponse{Quota: q, Used: &zaribav1.Quota{
		Sandboxes: new(uint32(used.Sandboxes)), Cpu: new(float64(used.Millicores) / 1000), Memory: &used.Memory,
		Snapshots: new(uint32(countSnapshots(snapshots))), Queue: new(uint32(queued)),
	}}, err
}

func (h *Host) takeQuota(ctx context.Context, tenant string, use quota.Use, wait bool) (*quota.Ticket, error) {
	ctx, cancel := context.WithTimeout(ctx, h.QueueTimeout)
	defer cancel()
	defer context.AfterFunc(h.life, cancel)()
	return h.ledger.Take(ctx, tenant, use, wait)
}

// ticketed marks the context of an enrolment that has its share of the quota already.
type ticketed struct{}

// admit counts the sandboxes that run on other machines.
func (h *Host) admit(ctx context.Context, caller access.Caller, r *zaribav1.EnrolRequest) (func(), error) {
	if ctx.Value(ticketed{}) != nil {
		return nil, nil
	}
	// A child lives within its parent's CPU and memory, and must not wait for the place that its parent holds.
	parent := fleet.Delegator(ctx)
	hosted := parent != nil && parent.Info().GetHosted()
	h.mu.Lock()
	full := hosted && h.hosted >= h.MaxSandboxes
	h.mu.Unlock()
	if full {
		return nil, fault(connect.CodeResourceExhausted, "the hub hosts %d sandboxes, which is all that it may", h.MaxSandboxes)
	}
	ticket, err := h.takeQuota(ctx, caller.Tenant, quota.Sandbox(0, 0), parent == nil)
	if err != nil {
		return nil, err
	}
	h.admitted.Store(r, ticket)
	return func() {
		if _, unused := h.admitted.LoadAndDelete(r); unused {
			ticket.Release()
		}
	}, nil
}

func (h *Host) enrolled(r *zaribav1.EnrolRequest, b *fleet.Box) {
	if ticket, ok := h.admitted.LoadAndDelete(r); ok {
		h.follow(b, ticket.(*quota.Ticket), inUse)
	}
}
