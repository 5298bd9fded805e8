package warden

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

// maxDetail bounds what a question shows of a query or of a tool's arguments, in bytes.
const maxDetail = 4096

// reviewer is the warden as the gateway's review.Reviewer.
type reviewer struct{ *warden }

// inForce waits for a change of policy that is under way, so that what the new
// network rules allow is never put before the old Rego or the old rules for models.
func (r reviewer) inForce() *respond.Rules {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.loop.Rules
}

func (r reviewer) WantsContent() bool { return r.inForce().Rego != nil }

func (r reviewer) Screen(e *event.Event) bool {
	r.noteScope(e)
	r.mu.Lock()
	defer r.mu.Unlock()
	logged, err := r.loop.Screen(e)
	if err != nil && e.Verdict != event.Deny {
		e.Verdict, e.Rule, e.Reason = event.Deny, record.RuleLog, "the event log cannot be written"
	}
	return logged
}

func (r reviewer) Review(ctx context.Context, a *review.Action) policy.Decision {
	r.stampForRego(a.Event)
	r.noteScope(a.Event)
	d := r.authorize(ctx, a)
	if !d.Allowed || !d.Ask {
		return d
	}
	for approved := []policy.Decision{a.Decision}; ; {
		if answer := r.approvals.Ask(ctx, a.Event, d, r.detail(a), r.rules.Load().Policy.Approvals.Timeout); !answer.Allowed {
			return answer
		}
		approved = append(approved, d)
		// The run has gone on while the action waited, and Rego may now deny it, or have another question.
		if d = r.authorize(ctx, a); !d.Allowed {
			return d
		}
		if slices.Contains(approved, d) {
			break
		}
	}
	d = a.Decision
	d.Ask = false
	return d
}

func (r reviewer) authorize(ctx context.Context, a *review.Action) policy.Decision {
	rego := r.inForce().Rego
	if rego == nil {
		return a.Decision
	}
	if err := r.barriers(); err != nil {
		return policy.Decision{Rule: record.RuleBarrier, Reason: "earlier events could not be judged"}
	}
	r.mu.Lock()
	known := r.loop.Context()
	r.mu.Unlock()
	return rego.Decide(ctx, a, known)
}

func (r reviewer) detail(a *review.Action) string {
	detail := a.Query
	if a.Arguments != nil {
		text, _ := json.Marshal(a.Arguments) // it has come from JSON
		detail = string(text)
	}
	if detail = r.secrets.Redact(detail); len(detail) > maxDetail {
		detail = detail[:maxDetail] + "…"
	}
	return strings.ToValidUTF8(detail, "\ufffd")
}
