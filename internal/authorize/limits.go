package authorize

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"time"

	"github.com/open-policy-agent/opa/v1/topdown"
	"golang.org/x/sys/unix"
)

// Limits on one decision.
const (
	// waitLimit also covers the wait for a slot, and a built-in that never looks at the clock.
	waitLimit = 30 * time.Second
	// maxBuiltBytes bounds all that built-ins return, added up.
	maxBuiltBytes = 128 << 20

	clockInterval = time.Millisecond // reading the thread's clock is a system call
)

// cpuLimit counts the time that the evaluation's thread really ran, so that a busy machine denies nothing. Only tests change it.
var cpuLimit = 500 * time.Millisecond

var (
	errTime   = fmt.Errorf("it ran past its time limit, %v of CPU time", cpuLimit)
	errWait   = fmt.Errorf("it gave no answer within its time limit, %v", waitLimit)
	errMemory = fmt.Errorf("it would build more than %d MiB of values", maxBuiltBytes>>20)
)

// evaluation holds one decision to its limits. Only its own goroutine uses it.
type evaluation struct {
	ctx      context.Context
	deadline time.Duration // on the thread's clock
	looked   time.Time     // when that was last read
	built    int
	stopped  error
}

// run calls work on a thread of its own, once it has one of the slots, if there are any. That goroutine
// may outlive run by as long as one built-in takes, and keeps its slot until then.
func run[T any](ctx context.Context, slots chan struct{}, work func(*evaluation) (T, error)) (none T, _ error) {
	ctx, cancel := context.WithTimeoutCause(ctx, waitLimit, errWait)
	defer cancel()
	if slots != nil {
		select {
		case slots <- struct{}{}:
		case <-ctx.Done():
			return none, context.Cause(ctx)
		}
	}
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		runtime.LockOSThread()
		defer func() {
			runtime.UnlockOSThread()
			if p := recover(); p != nil { // the library must not take the warden down
				err = fmt.Errorf("the evaluator failed: %v", p)
			}
			if slots != nil {
				<-slots
			}
			done <- err
		}()
		e := &evaluation{ctx: ctx, deadline: threadTime() + cpuLimit, looked: time.Now()}
		if value, err = work(e); e.stopped != nil {
			err = e.stopped
		} else if failure, ok := errors.AsType[*topdown.Error](err); ok && failure.Location != nil {
			err = fmt.Errorf("%s:%d: %s", filepath.Base(failure.Location.File), failure.Location.Row, failure.Message)
		}
	}()
	select {
	case err := <-done:
		if err != nil {
			return none, err
		}
		return value, nil
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // without that clock, waitLimit still holds
	return time.Duration(now.Nano())
}

// Cancel implements topdown.Cancel.
func (e *evaluation) Cancel() { e.stopped = context.Canceled }

// Cancelled implements topdown.Cancel. OPA calls it before each expression.
func (e *evaluation) Cancelled() bool {
	if e.stopped == nil && time.Since(e.looked) > clockInterval {
		if e.looked, e.stopped = time.Now(), context.Cause(e.ctx); threadTime() > e.deadline {
			e.stopped = errTime
		}
	}
	return e.stopped != nil
}
