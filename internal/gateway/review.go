package gateway

import (
	"context"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// review puts a flow that the rules allow before the reviewer, and returns what is left of d.
func (r *router) review(ctx context.Context, details event.Net, d policy.Decision, process *event.Process) policy.Decision {
	if !d.Ask && !r.reviewer.WantsContent() {
		return d
	}
	e := &event.Event{Kind: event.NetConnect, Verdict: event.Allow, Rule: d.Rule, Process: process, Net: &details}
	r.recorder.Complete(e)
	return r.reviewer.Review(ctx, &review.Action{Event: e, Decision: d})
}

// review holds the SYN while the flow is reviewed. Where nothing is inspected, that is also when
// a person is asked: the client then waits as for a slow server. Requests are asked about one by one.
func (s *stream) review(rules *policy.Network) {
	if !s.inspects() {
		for _, protocol := range s.offered {
			if d := rules.DecideStream(s.Target, protocol); d.Ask {
				s.Verdict, s.approved = d, true
			}
		}
	}
	if !s.Verdict.Ask && !s.router.reviewer.WantsContent() {
		return
	}
	ctx, withdraw := context.WithCancel(s.router.ctx)
	defer withdraw()
	now, hold := s.router.rules.Hold(func(n *policy.Network) policy.Decision { return n.DecideConnect(s.Target) }, func(policy.Decision) { withdraw() })
	defer hold.Release()
	if now.Allowed {
		s.Verdict = s.router.review(ctx, s.Net, s.Verdict, s.Process)
		now = hold.Check()
	}
	if !now.Allowed { // the rules have changed meanwhile
		s.Verdict = now
	}
	s.Final = !s.Verdict.Allowed
}
