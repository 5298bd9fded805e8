package warden

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
)

// budgets is what the sandbox shares with others.
type budgets struct {
	purse     *budget.Purse
	announced sync.Once   // that one has run out
	stopping  atomic.Bool // that is why the sandbox is being stopped

	// mu comes after changing, and before the purse's locks.
	mu     sync.Mutex
	family *budget.Share     // nil until the first child
	bells  map[string]uint64 // by the id of a hub's budget, the last that has been answered
}

// openBudgets makes the purse, which is under no budget yet.
func (w *warden) openBudgets() {
	var tokens, bytes int64
	if w.From != nil {
		tokens, bytes = int64(min(w.From.state.Gateway.Tokens, 1<<61)), w.From.state.Gateway.Sent
	}
	w.budgets.purse = budget.NewPurse(tokens, bytes)
	if w.budgets.purse.OnDenied = w.emitSpent; w.child != nil {
		w.budgets.purse.Parent = w.child.parent.budgets.purse
	}
}

// joinBudgets comes before anything of the sandbox runs, and after its record is there, by which a budget that is set later finds it.
func (w *warden) joinBudgets() error {
	purse := w.budgets.purse
	for _, share := range w.Budgets {
		if err := purse.Add(share.Dir, share.Name, false, share.Join(w.record.ID)); err != nil {
			return err
		}
	}
	if err := w.joinLabels(); err != nil {
		return err
	}
	if w.Hub != nil {
		for _, order := range w.Hub.Orders() {
			w.joinHubBudgets(order.GetBudgets())
		}
	}
	w.workers.Go(w.endWhenSpent)
	if w.lease.waiting.Load() { // it counts, and its clock runs, from when it is handed out
		return cmp.Or(purse.Refresh(func(string) bool { return true }), purse.Err())
	}
	return purse.Admit()
}

func (w *warden) joinLabels() error {
	labels := budget.LabelsIn(w.Store.Home())
	for _, label := range budget.Names(w.eldest().Labels) { // a child lacks the label of its parent's service
		share, found, err := labels.Find(label)
		if found {
			if err = w.budgets.purse.Add(share.Dir, label, false, share.Join(w.record.ID)); err != nil {
				if _, found, failed := labels.Find(label); !found { // it has just been removed
					err = failed
				}
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// FollowBudgets implements HolderService.
func (a *api) FollowBudgets(context.Context, *zaribav1.FollowBudgetsRequest) (*zaribav1.FollowBudgetsResponse, error) {
	defer a.withDescendants(func(child *warden) { _ = child.followLabels() }) // one whose budget is lost ends by itself
	return new(zaribav1.FollowBudgetsResponse), a.followLabels()
}

// suspend stops the warden, as Ctrl-Z does. Nobody can tell it of a new budget meanwhile.
func (w *warden) suspend() {
	w.budgets.purse.Aside(w.console.Suspend)
	_ = w.followLabels() // a budget that has not answered lets nothing out, and one that is lost ends the sandbox
}

func (w *warden) followLabels() error {
	purse := w.budgets.purse
	local := func(key string) bool { return key[0] == '/' }
	// The first finds those that have been removed, of which a label may have a successor.
	err := cmp.Or(purse.Refresh(local), w.joinLabels(), purse.Refresh(local))
	if _, broken := errors.AsType[*budget.Broken](err); broken {
		purse.Fail(err)
	}
	return err
}

const hubKey = "hub:"

func (w *warden) joinHubBudgets(order *zaribav1.Budgets) {
	for _, entry := range order.GetEntries() {
		remote := budget.Remote{Hub: w.Hub.Hub().Budgets, ID: entry.GetId()}
		_ = w.budgets.purse.Add(hubKey+entry.GetId(), entry.GetLabel(), false, remote.Join) // which cannot fail
	}
}

// obeyBudgets reports to each of the hub's budgets that is new, has rung, or is no longer listed.
func (w *warden) obeyBudgets(order *zaribav1.Budgets) (*zaribav1.ObeyResponse, error) {
	b := &w.budgets
	b.mu.Lock()
	defer b.mu.Unlock()
	w.joinHubBudgets(order)
	bells := map[string]uint64{}
	for _, entry := range order.GetEntries() {
		bells[hubKey+entry.GetId()] = entry.GetBell()
	}
	err := b.purse.Refresh(func(key string) bool {
		was, answered := b.bells[key]
		now, listed := bells[key]
		return key[0] != '/' && (!answered || !listed || was != now)
	})
	if err != nil {
		return nil, connect.NewError(connect.CodeUnavailable, err)
	}
	b.bells = bells
	return new(zaribav1.ObeyResponse), nil
}

// budgetsForChild returns the sandbox's shares, and one that makes its own limits.tokens and limits.egress a pool
// for it and all of its descendants. A child finds the budgets of its labels by itself.
func (w *warden) budgetsForChild() ([]budget.Share, error) {
	b := &w.budgets
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.family == nil {
		share, err := budget.CreateFamily(w.record.Dir, w.record.ID, w.familyLimits())
		if err == nil {
			err = b.purse.Add(share.Dir, share.Name, true, share.Join(w.record.ID))
		}
		if err != nil {
			return nil, err
		}
		b.family = &share
	}
	// The child must find all that has been used so far.
	if err := b.purse.Refresh(func(key string) bool { return key == b.family.Dir }); err != nil {
		return nil, err
	}
	return append(slices.Clone(w.Budgets), *b.family), nil
}

func (w *warden) familyLimits() budget.Limits {
	p := w.rules.Load().Policy
	return budget.Limits{Tokens: p.Models.Tokens, Egress: p.Limits.Egress}
}

// followFamily gives the family's pool the limits of the policy in force. If it cannot, the sandbox ends.
func (w *warden) followFamily() {
	b := &w.budgets
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.family == nil {
		return
	}
	err := b.family.Edit(func(l *budget.Ledger) error {
		l.SetLimits(w.familyLimits())
		return nil
	})
	if err = cmp.Or(err, b.purse.Refresh(func(key string) bool { return key == b.family.Dir })); err != nil {
		b.purse.Fail(fmt.Errorf("its descendants cannot be held to its new limits: %w", err))
	}
}

// countFamily adds what descendants have used to a snapshot, so that a restore does not get that back.
func (w *warden) countFamily(lineage *gateway.Lineage) error {
	b := &w.budgets
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.family == nil {
		return nil
	}
	l, err := b.family.Read()
	if err == nil {
		lineage.Sent, lineage.Tokens = max(lineage.Sent, l.Used[budget.Egress]), max(lineage.Tokens, uint64(l.Used[budget.Tokens]))
	}
	return err
}

// followClock has the budgets count the time in which the sandbox can act.
func (s *supervision) followClock() {
	s.budgets.purse.SetRunning(s.started && !s.paused && !s.lease.waiting.Load())
}

func (w *warden) emitSpent(r *budget.Refusal) {
	limit := string(r.Kind.End())
	if r.Family {
		limit = r.Kind.String()
	}
	// A log that fails ends the sandbox by itself.
	_ = w.emit(&event.Event{Time: time.Now(), Kind: event.SandboxLimit, Rule: r.Rule(), Reason: r.Reason, Run: &event.Run{Limit: limit}})
}

// endWhenSpent takes the steps of a time limit once a budget has run out.
func (w *warden) endWhenSpent() {
	b := &w.budgets
	select {
	case <-b.purse.Ended():
	case <-w.over:
		return
	}
	if _, err := w.order(func(*supervision) error { return nil }); err != nil { // it never started
		return
	}
	if r, ok := errors.AsType[*budget.Refusal](b.purse.Err()); ok {
		b.announced.Do(func() { w.emitSpent(r) })
	}
	b.purse.AwaitAnswers()
	_, _ = w.order(func(s *supervision) error { // or else it has ended by itself
		if s.overtime == 0 && s.stopping == "" {
			b.stopping.Store(true)
			s.stopFor("its budget", grace)
		}
		return nil
	})
}

// closeBudgets makes the last report. A sandbox whose budget has run out ends for that, however quickly its command did.
func (w *warden) closeBudgets(end ending) ending {
	b := &w.budgets
	if err := b.purse.Close(end.started); err != nil && b.purse.Err() == nil {
		w.Warn(err.Error())
	}
	cause := end.err // of a start that was refused
	// A child's parent may have been quicker to end.
	stopped := end.how == event.EndParent || end.how == event.EndStopped && (b.stopping.Load() || end.reason == askerGone)
	if end.started && (end.how == event.EndExited || stopped) {
		cause = b.purse.Err()
		if _, ok := errors.AsType[*budget.Refusal](cause); !ok {
			return end.spoiledBy(cause)
		}
	}
	if r, ok := errors.AsType[*budget.Refusal](cause); ok {
		b.announced.Do(func() { w.emitSpent(r) })
		end.how, end.limit, end.status, end.reason, end.rule = r.Kind.End(), string(r.Kind.End()), statusKilled, r.Reason, r.Rule()
		if !end.started {
			end.status = StatusFailed
		} else if r.Kind == budget.Time {
			end.status = StatusOutOfTime
		}
	}
	return end
}
