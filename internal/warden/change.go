package warden

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxReason bounds what the log keeps of a refused change's faults.
const maxReason = 4096

func (a *api) Allow(ctx context.Context, r *zaribav1.AllowRequest) (*zaribav1.AllowResponse, error) {
	change, err := a.change(&event.Policy{Allow: r.GetDestination(), By: callerOf(ctx)}, func(now *policy.Policy) (*policy.Policy, []string, error) {
		next, err := now.WithAllow(r.GetDestination())
		warnings := loopbackWarnings([]string{r.GetDestination()})
		for _, denial := range now.StillDenied(r.GetDestination()) {
			warnings = append(warnings, denial.Origin+" still holds: "+denial.Text)
		}
		return next, warnings, err
	})
	return &zaribav1.AllowResponse{Change: change}, err
}

func (a *api) SetPolicy(ctx context.Context, r *zaribav1.SetPolicyRequest) (*zaribav1.SetPolicyResponse, error) {
	change, err := a.change(&event.Policy{File: r.GetPath(), By: callerOf(ctx)}, func(now *policy.Policy) (*policy.Policy, []string, error) {
		if !filepath.IsAbs(r.GetPath()) {
			return nil, nil, errors.New("the policy's path must be absolute")
		}
		// The file replaces each --allow too. A secret cannot change, so --secret stays.
		options := a.Options
		options.File, options.Allow, options.Running = r.GetPath(), nil, now
		next, err := policy.Parse(r.GetPolicy(), options)
		if err != nil {
			return nil, nil, err
		}
		if fixed := now.FixedChanges(next); len(fixed) > 0 {
			return nil, nil, fmt.Errorf("%s cannot change while the sandbox runs; only network and limits.egress can", strings.Join(fixed, ", "))
		}
		return next, a.exposureWarnings(next), nil
	})
	return &zaribav1.SetPolicyResponse{Change: change}, err
}

// exposureWarnings names the files of a new policy that the workload can write. Only
// those that the sandbox started with could be hidden from it.
func (w *warden) exposureWarnings(next *policy.Policy) (warnings []string) {
	writable := w.Policy.Files.Write
	if w.Policy.Files.Workspace == policy.WorkspaceWrite {
		writable = append(slices.Clone(writable), w.Workspace)
	}
	for _, file := range next.Sources {
		inside := func(dir string) bool { return file == dir || strings.HasPrefix(file, dir+"/") }
		if slices.ContainsFunc(writable, inside) && !slices.Contains(w.Policy.Sources, file) {
			warnings = append(warnings, "the sandbox can write to "+file+"; check that it says what you meant, and keep policies outside its folders")
		}
	}
	return warnings
}

// change logs a change of policy, and then puts it in force, or logs why it is refused.
func (w *warden) change(details *event.Policy, derive func(now *policy.Policy) (next *policy.Policy, warnings []string, err error)) (*zaribav1.PolicyChange, error) {
	w.changing.Lock()
	defer w.changing.Unlock()
	if w.ended {
		return nil, connect.NewError(connect.CodeUnavailable, errEnded)
	}
	details.Previous = w.inForce.Digest
	e := &event.Event{Time: time.Now(), Kind: event.PolicyChange, Verdict: event.Allow, Policy: details}
	next, warnings, err := derive(w.inForce)
	if err != nil {
		reason := w.secrets.Redact(err.Error())
		e.Verdict, e.Rule, e.Reason = event.Deny, "warden:policy", reason[:min(len(reason), maxReason)]
		_ = w.emit(e) // a log that fails ends the sandbox by itself
		return nil, refusal(err)
	}
	details.Digest = next.Digest
	if err := errors.Join(w.emit(e), w.record.Log.Flush()); err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	// Whichever of the two is tightened must not lag behind the other being loosened.
	was := w.inForce.Limits.Egress
	if now := next.Limits.Egress; now != 0 && (was == 0 || now < was) {
		w.gateway.SetEgress(now)
	}
	w.gateway.SetNetwork(next.Network)
	closed := w.gateway.Sweep()
	w.gateway.SetEgress(next.Limits.Egress)
	w.inForce = next
	return &zaribav1.PolicyChange{Digest: next.Digest, Closed: uint32(closed), Warnings: warnings}, nil
}
