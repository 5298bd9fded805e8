package cli

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheWaitForAWardenStartsAnewWhileItIsBusy(t *testing.T) {
	for _, work := range []time.Duration{0, 10 * time.Minute} {
		synctest.Test(t, func(t *testing.T) { // on a fake clock
			start := time.Now()
			ctx, cancel := renewing(t.Context(), wardenTimeout, patienceStep, func(context.Context) bool { return time.Since(start) <= work })
			defer cancel()
			<-ctx.Done()
			if waited := time.Since(start); waited != work+wardenTimeout || !errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
				t.Errorf("busy for %v: gave up after %v with %v", work, waited, context.Cause(ctx))
			}
		})
	}
}
