package agent

import (
	"context"
	"errors"
	"math"

	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Share has calls draw on the sandbox's shared budgets too. It comes before the first call.
func (w *Watch) Share(purse *budget.Purse) { w.purse = purse }

// current returns the rules in force. A shared limit of tokens needs every call to be counted, just as the sandbox's own does.
func (w *Watch) current() *policy.Models {
	rules := w.rules.Load()
	if rules.Tokens > 0 || w.purse == nil || !w.purse.LimitsTokens() {
		return rules
	}
	counted := *rules
	counted.Tokens = math.MaxInt64
	return &counted
}

// reserve is the meter's, and then the purse's.
func (w *Watch) reserve(ctx context.Context, tokens uint64) (d *Denial, first bool) {
	if d, first = w.meter.reserve(ctx, tokens); d != nil || w.purse == nil {
		return d, first
	}
	if err := w.purse.Reserve(ctx, tokens); err != nil {
		w.meter.settle(tokens, 0)
		d = &Denial{ruleTokens, err.Error()}
		if refusal, ok := errors.AsType[*budget.Refusal](err); ok {
			d.Rule = refusal.Rule()
		}
	}
	return d, false
}

func (w *Watch) settle(reserved, used uint64) {
	if w.purse != nil {
		w.purse.Settle(reserved, used)
	}
	w.meter.settle(reserved, used)
}
