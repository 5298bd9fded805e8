package proxy

import (
	"errors"
	"net/http"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
)

var errStopped = errors.New("the request has been stopped")

// review takes a request that the network rules allow past all who may still refuse it.
// It reports whether the request may go; if not, the client has had its answer.
func (x *exchange) review() bool {
	reviewer := x.flow.proxy.config.Reviewer
	action := &review.Action{Decision: x.verdict, Header: x.question.Header, Query: x.target.query}
	if !x.flow.Verdict.Allowed && reviewer.WantsContent() {
		// The rules have opened since they denied the connection, which has thus never been reviewed.
		x.deny(forbid(x.flow.Verdict))
		return false
	}
	problem := x.readIntent(action)
	if problem == nil && (x.verdict.Ask || reviewer.WantsContent()) {
		action.Event = x.describe(event.Allow, x.verdict.Rule, "", 0)
		if d := reviewer.Review(x.r.Context(), action); !d.Allowed {
			problem = forbid(d)
		}
	}
	if problem == nil {
		problem = x.readAgent()
	}
	switch {
	case x.cut.Load() != nil:
		x.refuseCut()
	case problem != nil:
		if !x.denyPush(problem) {
			x.deny(problem)
		}
	default:
		return true
	}
	return false
}

// screen lets the detections see the request before the server does. It reports as review does.
func (x *exchange) screen() bool {
	config := &x.flow.proxy.config
	x.countSent(headSize(x.r))
	if x.recheck() != nil && x.cut.Load() != nil { // any other failure is the gate's, which Send meets again
		x.refuseCut()
		return false
	}
	e := x.describe(event.Allow, x.verdict.Rule, "", 0)
	config.Recorder.Complete(e)
	if x.recorded = config.Reviewer.Screen(e); e.Verdict == event.Deny {
		x.explained = true
		x.refuse(&refusal{http.StatusForbidden, e.Rule, e.Reason})
	}
	return e.Verdict != event.Deny
}

// recheck must stand between each read from the client and the write of those bytes to the server.
// Whatever the sandbox did before it sent them is then judged, and the request is judged again if that
// has changed the rules. The gate on the socket cannot do this: it knows the host, but not the request.
func (x *exchange) recheck() error {
	if err := x.flow.proxy.config.Upstream.Pass(); err != nil {
		return err
	}
	if d := x.hold.Check(); !d.Allowed {
		x.stop(&refusal{http.StatusForbidden, d.Rule, takenBack(d)})
	}
	if x.cut.Load() != nil {
		return errStopped
	}
	return nil
}

func (x *exchange) countSent(n int) {
	x.flow.proxy.config.Recorder.Sending(&x.flow.Net, x.flow.Process, n)
}

func headSize(r *http.Request) int {
	size := len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	return size
}
