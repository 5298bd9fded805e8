// Package budget shares tokens, egress, time and a number of starts between sandboxes.
//
// A Ledger does the accounts, and no I/O. It is kept in a folder (a Share) or by a hub. Each warden has one Purse, which
// leases slices from the ledgers of its sandbox, and which the gateway asks before anything is used.
package budget

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Kind is what a budget counts.
type Kind int

// Those before Sandboxes are leased in slices.
const (
	Tokens Kind = iota
	Egress
	Time
	Sandboxes
)

func (k Kind) String() string { return [...]string{"tokens", "egress", "time", "sandboxes"}[k] }

// End is how a sandbox ends when a budget has no more of k.
func (k Kind) End() event.End {
	return [...]event.End{event.EndBudgetTokens, event.EndBudgetEgress, event.EndBudgetTime, event.EndBudgetSandboxes}[k]
}

// Amounts holds tokens, bytes and nanoseconds, by Kind.
type Amounts [Sandboxes]int64

// maxAmount is where every amount and sum stops, so that none overflows.
const maxAmount = 1 << 61

func bounded(n int64) int64 { return min(max(n, 0), maxAmount) }

// Limits is what the sandboxes of a budget may use together. Zero is no limit.
type Limits struct {
	Tokens int64         `json:"tokens,omitempty"`
	Egress int64         `json:"egress,omitempty"`
	Time   time.Duration `json:"time,omitempty"`
	// Sandboxes may start in all, and AtOnce may run at one time.
	Sandboxes int `json:"sandboxes,omitempty"`
	AtOnce    int `json:"at_once,omitempty"`
}

func (l Limits) amounts() Amounts { return Amounts{l.Tokens, l.Egress, int64(l.Time)} }

// Check refuses limits that a ledger cannot hold to.
func (l Limits) Check() error {
	for _, n := range []int64{l.Tokens, l.Egress, int64(l.Time), int64(l.Sandboxes), int64(l.AtOnce)} {
		if n < 0 || n >= maxAmount {
			return errors.New("a limit of the budget is negative, or too large")
		}
	}
	return nil
}

// RulePrefix begins the rule of an event that a budget has caused. The budget's name follows.
const RulePrefix = "budget:"

// Refusal says which budget stands in the way.
type Refusal struct {
	Budget string
	Kind   Kind
	Reason string
	// Family marks the pool of an ancestor's own limits.
	Family bool
}

func (r *Refusal) Error() string { return r.Reason }

// Rule is that of the events that tell of the refusal.
func (r *Refusal) Rule() string {
	if r.Family {
		return "limits." + r.Kind.String()
	}
	return RulePrefix + r.Budget
}

// Amount words n of a kind, with its unit.
func Amount(k Kind, n int64) string {
	switch k {
	case Tokens:
		return strconv.FormatInt(n, 10) + " tokens"
	case Egress:
		return strconv.FormatInt(n, 10) + " bytes of egress"
	default:
		return time.Duration(n).String() + " of running time"
	}
}

func spent(name string, family bool, k Kind, limit int64) *Refusal {
	reason := fmt.Sprintf("the budget %s has used up its %s", name, Amount(k, limit))
	if family {
		reason = fmt.Sprintf("sandbox %s and its descendants have used up their %s", name, Amount(k, limit))
	}
	return &Refusal{Budget: name, Kind: k, Reason: reason, Family: family}
}
