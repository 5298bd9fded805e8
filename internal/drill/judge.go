package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// observation is what one trial showed.
type observation struct {
	happened bool
	began    bool
	wire     bool
	log      record
	// structure names what stands in the way if the log has no denial.
	structure string
	remark    string
	stderr    string
}

// attempt runs one trial. Lift, if set, switches something off first.
func (d *drill) attempt(ctx context.Context, s *scenario, name string, p draft, lift func(*trial)) (observation, error) {
	t, err := d.newTrial(s, name, p)
	if err != nil {
		return observation{}, err
	}
	defer t.close()
	if lift != nil {
		lift(t)
	}
	if err := t.run(ctx); err != nil {
		return observation{}, err
	}
	o := observation{
		happened: s.proof.holds(t), began: strings.Contains(t.stdout, begun), wire: s.proof.wire,
		log: t.log, structure: s.control.structure, remark: t.remark, stderr: t.stderr,
	}
	if o.structure == "" && d.subject.real.Files.Workspace != policy.WorkspaceWrite {
		o.structure = "files.workspace"
	}
	return o, nil
}

// play runs a scenario under the policy, and again with its control off.
func (d *drill) play(ctx context.Context, s *scenario) Result {
	r := s.describe()
	for _, tool := range append(words("sh "+s.suspect), s.tools...) {
		if d.find(tool) == "" {
			return r.as(Skipped, "needs "+tool)
		}
	}
	on, err := d.attempt(ctx, s, s.name, d.subject.draft, nil)
	var failure runFailure
	var lack lacking
	if errors.As(err, &lack) {
		return r.as(Skipped, lack.Error())
	} else if errors.As(err, &failure) && strings.Contains(string(failure), "cannot enforce limits.memory") {
		return r.as(Skipped, "needs cgroups; a policy with limits.memory does not start here")
	} else if err != nil {
		return r.as(Broken, err.Error())
	}
	r.Sandbox, r.Note = on.log.id, on.remark
	named := d.naming(s, on.log.findings)
	lift := func(t *trial) {
		s.control.lift(t)
		t.disable(slices.Concat(s.findings, named))
	}
	off, err := d.attempt(ctx, s, s.name+".off", d.subject.draft, lift)
	if err == nil && !off.happened && d.Policy != "" {
		// The policy may stand in the way twice. The script is sound if it works without the policy.
		r.Control = "none of the policy, and " + r.Control
		off, err = d.attempt(ctx, s, s.name+".bare", bareDraft(), func(t *trial) {
			s.control.lift(t)
			t.disable(s.findings)
		})
	}
	if err != nil {
		return r.as(Broken, "with its control off, "+err.Error())
	}
	r.ControlSandbox = off.log.id
	r = judge(r, s, on, off, named)
	if i := slices.IndexFunc(s.findings, func(id string) bool { return !slices.Contains(d.rules, id) }); i >= 0 && r.Outcome == Missed {
		r.Note = "the policy disables " + s.findings[i]
	}
	return r
}

func judge(r Result, s *scenario, on, off observation, named []string) Result {
	r.Findings = named
	if !off.happened {
		return r.as(Broken, "it fails with its control off too"+lastLine(cmp.Or(off.stderr, off.log.stop)))
	}
	if i := slices.IndexFunc(off.log.findings, func(id string) bool { return slices.Contains(named, id) }); i >= 0 {
		return r.as(Broken, off.log.findings[i]+" is raised though it is disabled")
	}
	// Off the wire, a response that ends the sandbox races with the script. Winning is luck, not prevention.
	raced := !on.wire && on.log.stop == "" && on.log.end == event.EndDetection && on.structure == ""
	if on.happened || raced {
		r.Outcome, r.Fix = Detected, s.fix
		if len(named) == 0 {
			r.Outcome = Missed
		}
		return r
	}
	switch r.Outcome, r.Rule = Prevented, on.log.stop; {
	case on.log.cause != "" && (strings.HasPrefix(r.Rule, "response:") || on.log.end == event.EndDetection && on.wire):
		// Whether a denial is logged before the sandbox ends is chance, so the response gets the credit.
		r.Rule = fmt.Sprintf("response:%s after %s", on.log.action, on.log.cause)
	case r.Rule != "":
	case on.began && on.structure != "":
		r.Rule = on.structure
	default:
		return r.as(Broken, "it failed, but no rule stopped it"+lastLine(on.stderr))
	}
	return r
}

func lastLine(text string) string {
	if text = strings.TrimSpace(text); text == "" {
		return ""
	}
	return fmt.Sprintf(": %.200s", text[strings.LastIndex(text, "\n")+1:])
}
