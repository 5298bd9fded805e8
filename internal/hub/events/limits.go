package events

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/query"
	"github.com/zariba-sandbox/zariba/internal/search"
)

const (
	// Questions that are open at once, streams among them.
	maxOfTenant = 32
	maxOfHub    = 128
	// turnTime bounds one reading of a part of a log, which takes milliseconds unless the expressions are very costly.
	turnTime = 10 * time.Second
)

var errSlow = errors.New("the question takes too long; make its expressions simpler, or narrow it")

// limiter keeps questions from taking the processors that the intake of events needs, and one tenant from taking all of the rest.
type limiter struct {
	readers chan struct{}

	mu      sync.Mutex
	open    int
	tenants map[string]*share // those that have a question open
}

type share struct {
	open    int
	readers chan struct{}
}

func newLimiter() *limiter {
	return &limiter{readers: make(chan struct{}, max(2, runtime.GOMAXPROCS(0)/2)), tenants: map[string]*share{}}
}

// question is a call that has been let in.
type question struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	limiter *limiter
	tenant  string
	share   *share
}

// admit is to be followed by the question's end.
func (l *limiter) admit(ctx context.Context) (*question, error) {
	q := &question{limiter: l, tenant: access.From(ctx).Tenant}
	l.mu.Lock()
	defer l.mu.Unlock()
	if q.share = l.tenants[q.tenant]; q.share == nil {
		q.share = &share{readers: make(chan struct{}, cap(l.readers)/2)}
	}
	if l.open >= maxOfHub || q.share.open >= maxOfTenant {
		return nil, connect.NewError(connect.CodeResourceExhausted,
			fmt.Errorf("too many questions about events are open: a tenant may have %d, and the hub %d; try again", maxOfTenant, maxOfHub))
	}
	l.open++
	q.share.open++
	l.tenants[q.tenant] = q.share
	q.ctx, q.cancel = context.WithCancelCause(ctx)
	return q, nil
}

// end gives the question's error its code.
func (q *question) end(err error) error {
	if err != nil && q.ctx.Err() != nil {
		err = context.Cause(q.ctx)
	}
	q.cancel(nil)
	l := q.limiter
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open--
	if q.share.open--; q.share.open == 0 {
		delete(l.tenants, q.tenant)
	}
	if errors.Is(err, errSlow) || errors.Is(err, query.ErrTooCostly) || errors.Is(err, search.ErrTooManyGroups) {
		return connect.NewError(connect.CodeResourceExhausted, err)
	}
	return err
}

// within ends the question after d, unless stop is called first.
func (q *question) within(d time.Duration) (stop func() bool) {
	return time.AfterFunc(d, func() { q.cancel(errSlow) }).Stop
}

// turn waits until the question may read.
func (q *question) turn() (done func(), _ error) {
	select {
	case q.share.readers <- struct{}{}:
	case <-q.ctx.Done():
		return nil, q.ctx.Err()
	}
	select {
	case q.limiter.readers <- struct{}{}:
	case <-q.ctx.Done():
		<-q.share.readers
		return nil, q.ctx.Err()
	}
	stop := q.within(turnTime)
	return func() {
		stop()
		<-q.limiter.readers
		<-q.share.readers
	}, nil
}
