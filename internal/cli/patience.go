package cli

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/forensics"
)

// patienceStep is how often a waiting command looks at what the warden is doing.
const patienceStep = 2 * time.Second

// withPatience is context.WithTimeout for a wait on the warden of the sandbox in dir. The time starts anew
// for as long as that is storing evidence, which holds up its orders. The cause is context.DeadlineExceeded.
func withPatience(ctx context.Context, dir string, limit time.Duration) (context.Context, context.CancelFunc) {
	told := false
	return renewing(ctx, limit, patienceStep, func(ctx context.Context) bool {
		if forensics.Unfinished(dir) == "" {
			return false
		}
		// A suspended warden does not answer this, and one that is ending refuses it at once.
		ctx, cancel := context.WithTimeout(ctx, patienceStep)
		defer cancel()
		if _, _ = client.Local(dir).ListApprovals(ctx, new(zaribav1.ListApprovalsRequest)); ctx.Err() != nil {
			return false
		}
		if !told {
			told = true
			fmt.Fprintf(os.Stderr, "zariba: waiting while sandbox %s stores its evidence\n", filepath.Base(dir))
		}
		return true
	})
}

// renewing ends a context once limit has passed since busy, which it asks at each step, was last true.
func renewing(ctx context.Context, limit, step time.Duration, busy func(context.Context) bool) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for end := time.Now().Add(limit); ; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(min(step, time.Until(end))):
			}
			if busy(ctx) {
				end = time.Now().Add(max(limit, step))
			} else if !time.Now().Before(end) {
				cancel(context.DeadlineExceeded)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}
