package budget

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/event"
)

func amountsMessage(a Amounts) *zaribav1.BudgetAmounts {
	return &zaribav1.BudgetAmounts{Tokens: a[Tokens], Egress: a[Egress], Time: durationpb.New(time.Duration(a[Time]))}
}

func readAmounts(m *zaribav1.BudgetAmounts) Amounts {
	return Amounts{m.GetTokens(), m.GetEgress(), int64(m.GetTime().AsDuration())}
}

// message has those of l that are set in which.
func (l Limits) message(which Limits) *zaribav1.BudgetLimits {
	m := new(zaribav1.BudgetLimits)
	if which.Tokens > 0 {
		m.Tokens = new(max(l.Tokens, 0))
	}
	if which.Egress > 0 {
		m.Egress = new(max(l.Egress, 0))
	}
	if which.Time > 0 {
		m.Time = durationpb.New(max(l.Time, 0))
	}
	if which.Sandboxes > 0 {
		m.Sandboxes = new(int32(min(max(l.Sandboxes, 0), 1<<31-1)))
	}
	if which.AtOnce > 0 {
		m.AtOnce = new(int32(min(max(l.AtOnce, 0), 1<<31-1)))
	}
	return m
}

func (l *Limits) take(m *zaribav1.BudgetLimits) {
	if m == nil {
		return
	}
	if m.Tokens != nil {
		l.Tokens = m.GetTokens()
	}
	if m.Egress != nil {
		l.Egress = m.GetEgress()
	}
	if m.Time != nil {
		l.Time = m.GetTime().AsDuration()
	}
	if m.Sandboxes != nil {
		l.Sandboxes = int(m.GetSandboxes())
	}
	if m.AtOnce != nil {
		l.AtOnce = int(m.GetAtOnce())
	}
}

// Change takes over the limits that m has. It fails if none is left.
func (l *Limits) Change(m *zaribav1.BudgetLimits) error {
	if l.take(m); *l == (Limits{}) {
		return errors.New("a budget needs a limit; to lift them all, remove it")
	}
	return l.Check()
}

func kindNames(set [Sandboxes]bool) (names []string) {
	for k := range Sandboxes {
		if set[k] {
			names = append(names, k.String())
		}
	}
	return names
}

func readKinds(names []string) (set [Sandboxes]bool) {
	for k := range Sandboxes {
		set[k] = slices.Contains(names, k.String())
	}
	return set
}

// Describe returns the budget as users see it.
func (l *Ledger) Describe() *zaribav1.Budget {
	limits, out := l.Limits, l.Spent()
	used := Limits{l.Used[Tokens], l.Used[Egress], time.Duration(l.Used[Time]).Round(time.Millisecond), l.Started, l.Running()}
	left := Limits{limits.Tokens - used.Tokens, limits.Egress - used.Egress, limits.Time - used.Time, limits.Sandboxes - used.Sandboxes, limits.AtOnce - used.AtOnce}
	// A remainder that was too small for whoever needed it is of use to nobody.
	if out[Egress] = out[Egress] || limits.Egress > 0 && left.Egress == 0; out[Egress] {
		left.Egress = 0
	}
	if out[Time] {
		left.Time = 0
	}
	b := &zaribav1.Budget{
		Name: l.Name, Limits: limits.message(limits), Used: used.message(Limits{1, 1, 1, 1, 1}), Left: left.message(limits),
		Held: amountsMessage(l.Held()), Spent: kindNames(out),
	}
	if limits.Sandboxes > 0 && left.Sandboxes <= 0 {
		b.Spent = append(b.Spent, Sandboxes.String())
	}
	return b
}

// Describe is Ledger.Describe, or says why the ledger cannot be read.
func (s Share) Describe() *zaribav1.Budget {
	l, err := s.Read()
	if err != nil {
		return &zaribav1.Budget{Name: s.Name, Error: cmp.Or(errors.Unwrap(err), err).Error()}
	}
	return l.Describe()
}

// ReadRequest is the hub's side of a Remote's request.
func ReadRequest(m *zaribav1.DrawBudgetRequest) Request {
	return Request{
		Seq: m.GetSeq(), Step: min(max(Step(m.GetStep()), Waiting), Withdrawn), Used: readAmounts(m.GetUsed()), Keep: readAmounts(m.GetKeep()),
		Tokens: m.GetTokens(), Bytes: m.GetBytes(), Running: m.GetRunning(), Insist: m.GetInsist(),
	}
}

// Message is the hub's answer to a Remote.
func (r Reply) Message() *zaribav1.DrawBudgetResponse {
	return &zaribav1.DrawBudgetResponse{
		Label: r.Name, Limits: r.Limits.message(r.Limits), Ceiling: amountsMessage(r.Ceiling),
		Spent: kindNames(r.Spent), Wait: kindNames(r.Wait), Full: r.Full, Every: durationpb.New(r.Every),
	}
}

// Remote is a ledger that a hub keeps. The hub rings through an order.
type Remote struct {
	Hub zaribav1connect.BudgetServiceClient // which calls as the sandbox
	ID  string
}

// Join is a Joiner.
func (h Remote) Join(func()) (Source, error) { return h, nil }

// Draw implements Source.
func (h Remote) Draw(ctx context.Context, r Request) (Reply, error) {
	m, err := h.Hub.DrawBudget(ctx, &zaribav1.DrawBudgetRequest{
		Id: h.ID, Seq: r.Seq, Step: zaribav1.DrawStep(r.Step), Used: amountsMessage(r.Used), Keep: amountsMessage(r.Keep),
		Tokens: r.Tokens, Bytes: r.Bytes, Running: r.Running, Insist: r.Insist,
	})
	if err != nil {
		return Reply{}, err
	} else if m.GetRemoved() {
		return Reply{}, ErrRemoved
	}
	reply := Reply{
		Name: m.GetLabel(), Ceiling: readAmounts(m.GetCeiling()), Spent: readKinds(m.GetSpent()), Wait: readKinds(m.GetWait()),
		Full: m.GetFull(), Every: max(m.GetEvery().AsDuration(), busyEvery),
	}
	reply.Limits.take(m.GetLimits())
	return reply, nil
}

// Close implements Source.
func (Remote) Close() {}

// EndHeader is on a hub's error for a sandbox that a budget has kept from starting. It has what would be its outcome.
const EndHeader = "Zariba-End"

// Mark gives a hub's error the EndHeader of k.
func (k Kind) Mark(err *connect.Error) *connect.Error {
	err.Meta().Set(EndHeader, string(k.End()))
	return err
}

// KindOfError returns that of a Refusal, or what a hub's error is marked with.
func KindOfError(err error) (Kind, bool) {
	if refusal, ok := errors.AsType[*Refusal](err); ok {
		return refusal.Kind, true
	}
	refused, ok := errors.AsType[*connect.Error](err)
	return findKind(func(k Kind) bool { return ok && refused.Meta().Get(EndHeader) == string(k.End()) })
}

// KindOfEnd returns what a sandbox with that outcome has run out of.
func KindOfEnd(end event.End) (Kind, bool) {
	return findKind(func(k Kind) bool { return k.End() == end })
}

func findKind(match func(Kind) bool) (Kind, bool) {
	for k := range Sandboxes + 1 {
		if match(k) {
			return k, true
		}
	}
	return 0, false
}
