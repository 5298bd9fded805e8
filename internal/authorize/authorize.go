// Package authorize runs a policy's Rego, which can only tighten: it denies an action that
// the other rules allow, asks a person about it, or chooses a stronger response to a finding.
package authorize

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The rules under which Rego decides.
const (
	Rule      = "rego"
	ErrorRule = "rego:error" // it failed, ran out of time, or needs what could not be read
)

// Limits on a reason.
const (
	maxMessages     = 8
	maxMessageBytes = 512
)

// Context is what Rego knows of the run so far.
type Context struct {
	Findings  []event.Finding
	Sensitive bool
	Labels    map[string]string
}

// Decide returns a.Decision as it is, or with Ask set, or else a denial.
func (r *Rego) Decide(ctx context.Context, a *review.Action, c Context) policy.Decision {
	verdict := a.Decision
	for _, g := range r.all() {
		if !verdict.Allowed || g.deny == nil && g.ask == nil {
			continue
		}
		d, err := run(ctx, g.slots, func(e *evaluation) (policy.Decision, error) { return g.decide(e, a, c) })
		if err != nil {
			return policy.Decision{Rule: ErrorRule, Reason: clip("Rego could not decide: " + err.Error())}
		}
		if !d.Allowed || verdict == a.Decision {
			verdict = d
		}
	}
	return verdict
}

func (r *Rego) all() []*group {
	if r == nil {
		return nil
	}
	return r.groups
}

func (r *group) decide(e *evaluation, a *review.Action, c Context) (policy.Decision, error) {
	inputs, err := r.inputs(a, c)
	if err != nil {
		return policy.Decision{}, err
	}
	gaps, d := gapsOf(a), a.Decision
	for _, q := range []*query{r.deny, r.ask} {
		reason, certain, err := q.objection(e, inputs, gaps)
		switch {
		case err != nil:
			return policy.Decision{}, err
		case reason == "":
		case q == r.ask:
			d.Ask, d.Rule, d.Reason = true, Rule, reason
		case certain:
			return policy.Decision{Rule: Rule, Reason: reason}, nil
		default:
			return policy.Decision{Rule: ErrorRule, Reason: reason}, nil
		}
	}
	return d, nil
}

// objection returns the query's messages for the first input that has any. Failing that,
// it says so if there could be one, were the gaps filled.
func (q *query) objection(e *evaluation, inputs []*ast.Term, gaps []gap) (reason string, certain bool, _ error) {
	if q == nil {
		return "", false, nil
	}
	for _, input := range inputs {
		needs, regardless, err := q.needs(e, input, gaps)
		if err != nil {
			return "", false, err
		}
		if len(regardless) > 0 {
			return words(regardless), true, nil
		}
		if len(needs) > 0 {
			reason = clip(fmt.Sprintf("a Rego rule needs %s, but %s", needs[0].ref, needs[0].why))
			continue
		}
		value, err := q.value(e, input)
		if err != nil {
			return "", false, err
		}
		if set, ok := value.(ast.Set); ok && set.Len() > 0 {
			return words(set.Slice()), true, nil
		} else if !ok && value != nil {
			return "", false, fmt.Errorf("%s must be a set of messages, not of type %s", q.name, ast.ValueName(value))
		}
	}
	return reason, false, nil
}

// Needs names the parts of input that could change the decision on an action from a log, which
// holds no headers, query or body, and arguments only if a has them.
func (r *Rego) Needs(ctx context.Context, a *review.Action, c Context) (names []string, _ error) {
	for _, g := range r.all() {
		more, err := g.needs(ctx, a, c)
		if names = append(names, slices.DeleteFunc(more, func(name string) bool { return slices.Contains(names, name) })...); err != nil {
			return names, err
		}
	}
	return names, nil
}

func (r *group) needs(ctx context.Context, a *review.Action, c Context) ([]string, error) {
	return run(ctx, r.slots, func(e *evaluation) (names []string, _ error) {
		inputs, err := r.inputs(a, c)
		if err != nil {
			return nil, err
		}
		for _, q := range []*query{r.deny, r.ask} {
			for _, input := range inputs {
				needs, regardless, err := q.needs(e, input, unlogged(a))
				if err != nil || len(regardless) > 0 {
					return names, err
				}
				for _, g := range needs {
					if name := g.ref.String(); !slices.Contains(names, name) {
						names = append(names, name)
					}
				}
			}
		}
		return names, nil
	})
}

// Responds reports whether any module defines respond.
func (r *Rego) Responds() bool {
	return slices.ContainsFunc(r.all(), func(g *group) bool { return g.respond != nil })
}

// Respond returns the strongest response that Rego chooses for a finding, or "" if it chooses none.
// If one group fails, the choice of the others comes with the error.
func (r *Rego) Respond(ctx context.Context, finding *event.Event, c Context) (strongest policy.Action, failure error) {
	for _, g := range r.all() {
		action, err := g.choose(ctx, finding, c)
		if failure = cmp.Or(failure, err); err == nil && action.Rank() > strongest.Rank() {
			strongest = action
		}
	}
	return strongest, failure
}

func (r *group) choose(ctx context.Context, finding *event.Event, c Context) (policy.Action, error) {
	if r.respond == nil {
		return "", nil
	}
	// It takes no slot: a workload must not put off a response by keeping Decide busy.
	return run(ctx, nil, func(e *evaluation) (strongest policy.Action, _ error) {
		inputs, err := r.inputs(&review.Action{Event: finding}, c)
		if err != nil {
			return "", err
		}
		value, err := r.respond.value(e, inputs[0])
		if value == nil {
			return "", err
		}
		choices := []*ast.Term{ast.NewTerm(value)}
		if set, ok := value.(ast.Set); ok {
			choices = set.Slice()
		}
		for _, choice := range choices {
			action, err := actionOf(choice.Value)
			if err != nil {
				return "", err
			}
			if action.Rank() > strongest.Rank() {
				strongest = action
			}
		}
		return strongest, nil
	})
}

func actionOf(v ast.Value) (policy.Action, error) {
	name, _ := v.(ast.String)
	if action := policy.Action(strings.ToLower(string(name))); action.Rank() >= 0 {
		return action, nil
	}
	return "", fmt.Errorf("respond is %s, which is not alert, block, isolate, freeze or kill", clip(v.String()))
}

// words joins messages. It never returns "".
func words(messages []*ast.Term) string {
	var all []string
	for _, m := range messages[:min(len(messages), maxMessages)] {
		if s, ok := m.Value.(ast.String); ok && s != "" {
			all = append(all, clip(string(s)))
		} else if weight(m.Value, maxMessageBytes*cell) > maxMessageBytes*cell {
			all = append(all, "a message of type "+ast.ValueName(m.Value))
		} else {
			all = append(all, clip(m.String()))
		}
	}
	if more := len(messages) - len(all); more > 0 {
		all = append(all, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(all, "; ")
}

func clip(s string) string {
	if len(s) > maxMessageBytes {
		return strings.ToValidUTF8(s[:maxMessageBytes], "") + "…"
	}
	return s
}
