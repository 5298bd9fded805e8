// Package review is how the gateway puts an action that the network rules allow before
// those who may still refuse it: Rego, a person and the detections.
package review

import (
	"context"
	"net/http"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Action is a connection, a request or a tool call that has not happened yet.
type Action struct {
	// Event describes it as the log will: net.connect, http.request or tool.call.
	Event *event.Event
	// Decision is the allowance that it has so far, which may Ask.
	Decision policy.Decision

	// The rest is never logged. Header and Query are a request's, as the sandbox sent them.
	Header http.Header
	Query  string
	// Body is a request's JSON body, and Arguments are a tool call's; each is nil if there is none.
	Body, Arguments any
	// Unread says why a request's body is not in Body, if it has one.
	Unread string
}

// Reviewer is safe for concurrent use.
type Reviewer interface {
	// WantsContent reports whether anybody would look at Body and Arguments.
	WantsContent() bool
	// Review returns the action's Decision, without Ask, or else a denial. It may wait for a person
	// until ctx ends. It logs what it asks; the caller logs the outcome.
	Review(ctx context.Context, a *Action) policy.Decision
	// Screen puts an allowed http.request through the detections, just before it is sent. If one fires,
	// Screen logs e and says so; it has then made e a denial if the response stops the request.
	Screen(e *event.Event) (logged bool)
}

// Nobody is the Reviewer of a gateway that has none. It allows what needs no answer.
type Nobody struct{}

// WantsContent implements Reviewer.
func (Nobody) WantsContent() bool { return false }

// Review implements Reviewer.
func (Nobody) Review(_ context.Context, a *Action) policy.Decision {
	if a.Decision.Ask {
		return policy.Decision{Rule: a.Decision.Rule, Reason: "there is nobody to ask"}
	}
	return a.Decision
}

// Screen implements Reviewer.
func (Nobody) Screen(*event.Event) bool { return false }
