// Package respond turns a sandbox's events into findings, findings into responses, and responses into
// restrictions on its policy. It does no I/O, so that a past run can be put through it again.
package respond

import (
	"context"
	"errors"

	"github.com/zariba-sandbox/zariba/internal/authorize"
	"github.com/zariba-sandbox/zariba/internal/detect"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Rules is a policy with its detections and its Rego compiled. It serves one Loop.
type Rules struct {
	Policy *policy.Policy
	Rego   *authorize.Rego // nil for none
	engine *detect.Engine
}

// Compile checks and compiles what the policy's reader has left as text. Its error joins one for each fault.
func Compile(p *policy.Policy) (*Rules, error) {
	engine, detectErr := detect.New(p.Detections)
	rego, regoErr := authorize.New(p.Rego)
	errs := append(faults(detectErr), faults(regoErr)...)
	if detectErr == nil {
		errs = append(errs, p.Respond.CheckRules(engine.IDs())...)
	}
	if len(errs) > 0 {
		return nil, errors.Join(errs...)
	}
	return &Rules{p, rego, engine}, nil
}

func faults(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	} else if err != nil {
		return []error{err}
	}
	return nil
}

// mayBlock reports whether any finding could be answered with a block.
func (r *Rules) mayBlock() bool {
	for _, response := range r.Policy.Respond {
		if response.Action == policy.BlockIt {
			return true
		}
	}
	return r.engine.Blocks() || r.asksRego()
}

// asksRego reports whether Rego has a say in responses.
func (r *Rules) asksRego() bool { return r.Rego != nil && r.Rego.Responds() }

// choose returns the response to a finding. Rego can only strengthen it, and its failure isolates.
func (r *Rules) choose(finding *event.Event, own policy.Action, c authorize.Context) (chosen policy.Response, why string) {
	chosen = r.Policy.Respond.For(finding.Finding.Rule, string(finding.Finding.Severity), own)
	if !r.asksRego() {
		return chosen, ""
	}
	action, err := r.Rego.Respond(context.Background(), finding, c)
	origin := "rego"
	if err != nil && action.Rank() <= policy.Isolate.Rank() {
		action, origin, why = policy.Isolate, "rego:error", err.Error()
	}
	if action.Rank() > chosen.Action.Rank() {
		chosen = policy.Response{Action: action, Origin: origin}
	}
	return chosen, why
}
