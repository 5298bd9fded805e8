package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// localBudgets is the budgetKeeper of a state folder.
type localBudgets struct {
	store  *state.Store
	labels budget.Labels
}

func (l localBudgets) find(label string) (budget.Share, error) {
	share, found, err := l.labels.Find(label)
	if err == nil && !found {
		err = fmt.Errorf("the label %s has no budget", label)
	}
	return share, err
}

func (l localBudgets) SetBudget(ctx context.Context, r *zaribav1.SetBudgetRequest) (*zaribav1.SetBudgetResponse, error) {
	if err := l.labels.Set(r.GetLabel(), func(limits *budget.Limits) error { return limits.Change(r.GetLimits()) }); err != nil {
		return nil, err
	}
	share, err := l.find(r.GetLabel())
	if err != nil {
		return nil, err
	}
	err = l.tell(ctx, r.GetLabel())
	return &zaribav1.SetBudgetResponse{Budget: share.Describe()}, err
}

// tell returns when the running sandboxes with the label are held to its budget. One that starts later finds that by itself.
func (l localBudgets) tell(ctx context.Context, label string) error {
	const atOnce = 16
	records, err := l.store.List()
	key, value, _ := strings.Cut(label, "=")
	errs, turns := make([]error, len(records)), make(chan struct{}, atOnce)
	var calls sync.WaitGroup
	for i, r := range records {
		if r.Outcome != "" || !r.Matches(map[string]string{key: value}) {
			continue
		}
		turns <- struct{}{}
		calls.Go(func() {
			defer func() { <-turns }()
			dir := l.store.Dir(r.ID)
			ctx, cancel := withPatience(ctx, dir, wardenTimeout)
			defer cancel()
			running := func(error) (bool, error) { return l.store.Running(r.ID) }
			err := callWarden(ctx, r.ID, nil, 10*time.Millisecond, running, func(ctx context.Context, _ wardenClient) error {
				_, err := client.LocalHolder(dir).FollowBudgets(ctx, new(zaribav1.FollowBudgetsRequest))
				return err
			})
			if connect.CodeOf(err) == connect.CodeUnimplemented {
				err = errors.New("an earlier release of Zariba runs it")
			}
			if err != nil && !errors.Is(err, errNotRunning) {
				errs[i] = fmt.Errorf("the budget is set, but may not bind sandbox %s: %w", r.ID, err)
			}
		})
	}
	calls.Wait()
	return errors.Join(append(errs, err)...)
}

func (l localBudgets) ListBudgets(context.Context, *zaribav1.ListBudgetsRequest) (*zaribav1.ListBudgetsResponse, error) {
	response := new(zaribav1.ListBudgetsResponse)
	shares, err := l.labels.List()
	for _, share := range shares {
		response.Budgets = append(response.Budgets, share.Describe())
	}
	response.Budgets = append(response.Budgets, budget.OfGroups(l.store.Home())...)
	return response, err
}

func (l localBudgets) ResetBudget(_ context.Context, r *zaribav1.ResetBudgetRequest) (*zaribav1.ResetBudgetResponse, error) {
	share, err := l.find(r.GetLabel())
	if err != nil {
		return nil, err
	}
	return new(zaribav1.ResetBudgetResponse), share.Edit(func(ledger *budget.Ledger) error {
		ledger.Reset()
		return nil
	})
}

func (l localBudgets) RemoveBudget(_ context.Context, r *zaribav1.RemoveBudgetRequest) (*zaribav1.RemoveBudgetResponse, error) {
	share, err := l.find(r.GetLabel())
	if err != nil {
		return nil, err
	}
	return new(zaribav1.RemoveBudgetResponse), l.labels.Remove(share)
}
