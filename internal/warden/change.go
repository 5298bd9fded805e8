package warden

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

// maxReason bounds what the log keeps of a refused change's faults.
const maxReason = 4096

func (a *api) Allow(ctx context.Context, r *zaribav1.AllowRequest) (*zaribav1.AllowResponse, error) {
	change, err := a.change(&event.Policy{Allow: r.GetDestination(), By: callerOf(ctx)}, func(now *policy.Policy) (*policy.Policy, []string, error) {
		if r.GetReach() != nil {
			if err := central.ReadReach(r.GetReach()).Allows(r.GetDestination()); err != nil {
				return nil, nil, err
			}
		}
		if err := a.checkNoMember(r.GetDestination()); err != nil {
			return nil, nil, err
		}
		next, err := now.WithAllow(r.GetDestination())
		warnings := loopbackWarnings([]string{r.GetDestination()})
		for _, denial := range now.StillDenied(r.GetDestination()) {
			warnings = append(warnings, denial.Origin+" still holds: "+denial.Text)
		}
		if reason := a.state().Network.FleetDenial(r.GetDestination()); reason != "" {
			warnings = append(warnings, "it stays closed, since "+reason)
		}
		return next, warnings, err
	})
	return &zaribav1.AllowResponse{Change: change}, err
}

func (a *api) SetPolicy(ctx context.Context, r *zaribav1.SetPolicyRequest) (*zaribav1.SetPolicyResponse, error) {
	change, err := a.change(&event.Policy{File: r.GetPath(), By: callerOf(ctx)}, func(now *policy.Policy) (*policy.Policy, []string, error) {
		// The file replaces each --allow too. A secret cannot change, so --secret stays.
		options := a.Options
		options.File, options.Allow, options.Running = r.GetPath(), nil, now
		next, err := parseReplacement(r, options)
		if err != nil {
			return nil, nil, err
		}
		if fixed := now.FixedChanges(next); len(fixed) > 0 {
			return nil, nil, fmt.Errorf("%s cannot change while the sandbox runs", strings.Join(fixed, ", "))
		}
		if err := a.checkPeers(now, next); err != nil {
			return nil, nil, err
		}
		return next, append(a.exposureWarnings(next), centralWarnings(next)...), nil
	})
	return &zaribav1.SetPolicyResponse{Change: change}, err
}

func parseReplacement(r *zaribav1.SetPolicyRequest, options policy.Options) (*policy.Policy, error) {
	switch {
	case r.GetReach() != nil && len(r.GetPolicy()) == 0:
		return nil, errors.New("the policy is empty")
	case r.GetReach() != nil:
		options.Package = &policy.Package{Text: r.GetPolicy(), Files: r.GetFiles(), Reach: central.ReadReach(r.GetReach())}
		return policy.Load(options)
	case !filepath.IsAbs(r.GetPath()):
		return nil, errors.New("the policy's path must be absolute")
	}
	return policy.Parse(r.GetPolicy(), options)
}

// exposureWarnings names the files of a new policy that the workload can write. Only
// those that the sandbox started with could be hidden from it.
func (w *warden) exposureWarnings(next *policy.Policy) (warnings []string) {
	writable := w.writableFolders()
	for _, file := range next.Sources {
		inside := func(dir string) bool { return file == dir || strings.HasPrefix(file, dir+"/") }
		if slices.ContainsFunc(writable, inside) && !slices.Contains(w.Policy.Sources, file) {
			warnings = append(warnings, "the sandbox can write to "+file+"; check that it says what you meant, and keep policies outside its folders")
		}
	}
	return warnings
}

// derivation makes the next policy from the one in force.
type derivation func(now *policy.Policy) (next *policy.Policy, warnings []string, err error)

// change logs a change of policy, and then puts it in force, or logs why it is refused.
func (w *warden) change(details *event.Policy, derive derivation) (change *zaribav1.PolicyChange, _ error) {
	if err := w.ownPolicy(); err != nil {
		derive = func(*policy.Policy) (*policy.Policy, []string, error) { return nil, nil, err }
	}
	err := w.whileRunning(func() (err error) {
		change, err = w.changeHeld(details, derive)
		return err
	})
	return change, err
}

// changeHeld is change for a caller that holds changing.
func (w *warden) changeHeld(details *event.Policy, derive derivation) (*zaribav1.PolicyChange, error) {
	e := &event.Event{Kind: event.PolicyChange, Verdict: event.Allow, Policy: details}
	now := w.rules.Load().Policy
	next, warnings, err := derive(now)
	var rules *respond.Rules
	if errors.Is(err, errUnchanged) {
		return nil, err
	} else if err == nil {
		e.Reason = next.Shortfall.Reason
		rules, err = respond.Compile(next)
	}
	if err != nil {
		reason := w.secrets.Redact(err.Error())
		e.Verdict, e.Rule, e.Reason, details.Previous = event.Deny, "warden:policy", reason[:min(len(reason), maxReason)], w.state().Digest
		_ = w.emit(e) // a log that fails ends the sandbox by itself
		return nil, refusal(err)
	}
	change := &zaribav1.PolicyChange{Warnings: warnings}
	// Whichever of the two is tightened must not lag behind the other being loosened.
	if was, egress := now.Limits.Egress, next.Limits.Egress; egress != 0 && (was == 0 || egress < was) {
		w.gateway.SetEgress(egress)
	}
	if change.Closed, err = w.settle(func() error { return w.setRules(rules, e) }); err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	w.gateway.SetEgress(next.Limits.Egress)
	w.followFamily()
	w.awaitDescendants()
	if change.Digest = details.Digest; len(w.state().Words) > 0 {
		change.Warnings = append(change.Warnings, "the sandbox is still "+strings.Join(w.state().Words, " and ")+"; zariba release lifts that")
	}
	return change, nil
}

// setRules needs mu. Nothing is opened before e is on the disk.
func (w *warden) setRules(rules *respond.Rules, e *event.Event) error {
	e.Policy.Previous, e.Policy.Digest = w.loop.State().Digest, rules.Policy.DigestWith(w.loop.State().Restrictions)
	if err := errors.Join(w.log(e), w.record.Log.Flush()); err != nil {
		return err
	}
	w.keepPolicy(e.Seq, rules.Policy)
	w.loop.SetRules(rules)
	w.rules.Store(rules)
	w.gateway.SetModels(rules.Policy.Models)
	return nil
}
