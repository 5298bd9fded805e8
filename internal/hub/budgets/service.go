package budgets

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
)

// confirmTimeout is how long a change waits for the sandboxes under the budget.
const confirmTimeout = 10 * time.Second

// change runs edit under mu, on the label's budget or on nil. It returns when that is stored, and the sandboxes
// that can be reached have heard of it. Edit returns the budget as it is to be, or nil for none.
func (s *Service) change(ctx context.Context, label string, edit func(tenant string, k *kept) (*kept, error)) (now *zaribav1.Budget, pending []string, _ error) {
	tenant := access.From(ctx).Tenant
	if err := budget.CheckLabel(label); err != nil {
		return nil, nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	s.mu.Lock()
	was := s.tenants[tenant][label]
	k, err := edit(tenant, was)
	switch s.bell++; {
	case err != nil:
	case k != nil:
		k.bell, s.unsaved[k.key()] = s.bell, k
	default:
		s.unsaved[was.key()] = nil
		delete(s.tenants[tenant], label)
		delete(s.byID, was.ID)
	}
	s.mu.Unlock()
	if err == nil {
		err = s.save()
	}
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	bound := slices.DeleteFunc(s.fleet.Select(tenant, nil), func(b *fleet.Box) bool { return !b.Live() || !has(b.RuleLabels(), label) })
	for _, b := range s.orders.Push(ctx, bound) {
		pending = append(pending, b.ID)
	}
	if k != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		now = k.Describe()
	}
	return now, pending, nil
}

func noBudget(label string) error {
	return connect.NewError(connect.CodeNotFound, fmt.Errorf("the label %s has no budget", label))
}

// SetBudget implements BudgetService.
func (s *Service) SetBudget(ctx context.Context, r *zaribav1.SetBudgetRequest) (*zaribav1.SetBudgetResponse, error) {
	now, pending, err := s.change(ctx, r.GetLabel(), func(tenant string, k *kept) (*kept, error) {
		var limits budget.Limits
		if k != nil {
			limits = k.Limits
		}
		switch err := limits.Change(r.GetLimits()); {
		case err != nil:
			return nil, connect.NewError(connect.CodeInvalidArgument, err)
		case k != nil:
			k.SetLimits(limits)
			return k, nil
		case len(s.tenants[tenant]) >= budget.MaxBudgets:
			return nil, connect.NewError(connect.CodeResourceExhausted, fmt.Errorf("the tenant has %d budgets already; remove some", budget.MaxBudgets))
		}
		return s.add(tenant, budget.New(r.GetLabel(), limits)), nil
	})
	return &zaribav1.SetBudgetResponse{Budget: now, Pending: pending}, err
}

// ResetBudget implements BudgetService.
func (s *Service) ResetBudget(ctx context.Context, r *zaribav1.ResetBudgetRequest) (*zaribav1.ResetBudgetResponse, error) {
	now, _, err := s.change(ctx, r.GetLabel(), func(_ string, k *kept) (*kept, error) {
		if k == nil {
			return nil, noBudget(r.GetLabel())
		}
		k.Reset()
		return k, nil
	})
	return &zaribav1.ResetBudgetResponse{Budget: now}, err
}

// RemoveBudget implements BudgetService.
func (s *Service) RemoveBudget(ctx context.Context, r *zaribav1.RemoveBudgetRequest) (*zaribav1.RemoveBudgetResponse, error) {
	_, _, err := s.change(ctx, r.GetLabel(), func(_ string, k *kept) (*kept, error) {
		if k == nil {
			return nil, noBudget(r.GetLabel())
		}
		return nil, nil
	})
	return new(zaribav1.RemoveBudgetResponse), err
}

// ListBudgets implements BudgetService.
func (s *Service) ListBudgets(ctx context.Context, _ *zaribav1.ListBudgetsRequest) (*zaribav1.ListBudgetsResponse, error) {
	tenant, response := access.From(ctx).Tenant, new(zaribav1.ListBudgetsResponse)
	s.mu.Lock()
	for _, label := range slices.Sorted(maps.Keys(s.tenants[tenant])) {
		response.Budgets = append(response.Budgets, s.tenants[tenant][label].Describe())
	}
	s.mu.Unlock()
	response.Budgets = append(response.Budgets, budget.OfGroups(s.home(tenant))...)
	return response, nil
}
