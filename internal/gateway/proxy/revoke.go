package proxy

import (
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/http1"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// takenBack returns the reason of a denial that takes a permission back. A restriction's own says what has changed.
func takenBack(d policy.Decision) string {
	if d.Rule == policy.SensitiveRule || d.Rule == policy.IsolateRule || d.Rule == policy.BlockRule || d.Rule == policy.FleetBlockRule || d.Rule == policy.FleetListRule {
		return d.Reason
	}
	return "the policy has changed, and " + d.Reason
}

// revokeTimeout bounds the wait for a handler that the log or the barrier holds up.
const revokeTimeout = time.Second

var longAgo = time.Unix(1, 0)

// The stages of an allowed exchange. It moves only to a later one, except that
// stop leaves finished for stopped.
const (
	waiting  = iota // nothing of the answer has been passed on
	relaying        // the client can no longer be told why
	stopped
	finished
)

// revoke ends a request that the policy no longer allows, and waits until it has its event.
func (x *exchange) revoke(d policy.Decision) {
	x.stop(&refusal{http.StatusForbidden, d.Rule, takenBack(d)})
	select {
	case <-x.over:
	case <-time.After(revokeTimeout):
	}
}

// stop ends an allowed exchange from any goroutine, and wakes its handler.
func (x *exchange) stop(why *refusal) {
	if !x.cut.CompareAndSwap(nil, why) {
		return
	}
	x.stopping.Lock()
	defer x.stopping.Unlock()
	was := x.stage.Swap(stopped)
	if was == finished {
		return
	}
	x.cancel()
	if x.body != nil {
		_ = x.control.SetReadDeadline(longAgo) // fails only once the client has left
	}
	if was == relaying {
		_ = x.control.SetWriteDeadline(longAgo) // likewise
	}
}

// refuseCut tells the client why its request was stopped.
func (x *exchange) refuseCut() {
	why := x.cut.Load()
	x.recordCut(why.status)
	x.refuse(why)
}

func (x *exchange) recordCut(status int) {
	if x.explained {
		return
	}
	x.explained = true
	if !x.recorded && x.upstream != "" { // a part may have left, so the log must not say that nothing did
		x.record(event.Allow, x.verdict.Rule, "", 0)
	}
	why := x.cut.Load()
	x.record(event.Deny, why.rule, why.reason, status)
}

// conclude runs when the handler is done with the server, whichever way.
func (x *exchange) conclude() {
	defer close(x.over)
	x.stopping.Lock()
	was := x.stage.Swap(finished)
	x.stopping.Unlock()
	if was == stopped && !x.explained {
		x.settle()
		x.recordCut(0)
		panic(http.ErrAbortHandler)
	}
}

// trailedBody is a request body that may end in a trailer, or in a malformed chunk.
// Some servers add trailers to the header, so the policy judges the two together
// before the body's end is passed on.
type trailedBody struct {
	io.ReadCloser
	x *exchange
}

func (b *trailedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	x := b.x
	if fault, ok := errors.AsType[*http1.Error](err); ok {
		x.stop(&refusal{fault.Status, record.RuleHTTP, malformed + fault.Reason})
	} else if errors.Is(err, io.EOF) && len(x.r.Trailer) > 0 {
		question := x.question
		merged := http.Header(question.Header).Clone()
		for name, values := range x.r.Trailer {
			if len(values) > 0 {
				merged[name] = append(merged[name], values...)
			}
		}
		question.Header = merged
		if d := x.decide(x.flow.proxy.config.Rules.Current(), question); !d.Allowed || d.Ask && !x.verdict.Ask {
			x.stop(forbidden(d.Rule, "the request has a trailer, and with it %s", d.Reason))
			return 0, errors.New("the trailer is denied")
		}
	}
	return n, err
}
