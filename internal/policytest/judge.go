// Package policytest asks a policy what it would decide, with no sandbox and no network: about
// one action, about a table of cases, or about all that a past run did. The rules, Rego and the
// detections are those that the warden runs; only the order of the steps is repeated here.
package policytest

import (
	"cmp"
	"context"
	"path/filepath"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

// maxRemembered bounds each table that grows with a log.
const maxRemembered = 1 << 18

// Judge stands in for the warden of one run.
type Judge struct {
	ctx              context.Context
	policy           *policy.Policy
	workspace        string
	loop             *respond.Loop
	files, sensitive *access.Matcher
	watch            *agent.Watch
	programs         map[programAsked]policy.Decision

	task, traceID string
	seq           uint64    // of the event being judged. What follows from it gets the same.
	now           time.Time // likewise
	raised        []raised
	marked        []mark
}

// raised is a finding with the response to it.
type raised struct {
	event.Finding
	response policy.Action
}

// mark is an opening of a sensitive file that closed the untrusted rules.
type mark struct {
	seq  uint64
	path string
}

// New returns a Judge for a run that has done nothing yet. Workspace is the resolved folder for which p was loaded.
func New(ctx context.Context, p *policy.Policy, workspace string, labels map[string]string) (*Judge, error) {
	j := &Judge{ctx: ctx, policy: p, workspace: workspace, programs: map[programAsked]policy.Decision{}, now: time.Now(), watch: newWatch(p.Models)}
	rules, err := respond.Compile(p)
	if err != nil {
		return nil, err
	}
	if j.files, err = access.Compile(p.Files.Rules); err != nil {
		return nil, err
	}
	if j.sensitive, err = access.Compile(p.Files.Sensitive); err != nil {
		return nil, err
	}
	j.loop = respond.New(respond.Config{Rules: rules, Labels: labels, Stamp: j.stamp, Log: j.log, Apply: func(respond.State) {}})
	return j, nil
}

func (j *Judge) stamp(e *event.Event) {
	e.Task, e.TraceID = cmp.Or(e.Task, j.task), cmp.Or(e.TraceID, j.traceID)
	if e.Time.IsZero() {
		e.Time = j.now
	}
}

// log never fails, and so neither do the loop's methods.
func (j *Judge) log(e *event.Event) error {
	e.Seq = j.seq
	j.raised, j.marked = note(e, j.raised, j.marked)
	return nil
}

// note adds what e says of findings, responses and the sensitive mark.
func note(e *event.Event, findings []raised, marks []mark) ([]raised, []mark) {
	switch last := len(findings) - 1; {
	case e.Finding != nil && len(findings) < maxRemembered:
		findings = append(findings, raised{Finding: *e.Finding})
	case e.Response != nil && e.Response.Finding != 0 && last >= 0 && findings[last].response == "":
		findings[last].response = policy.Action(e.Response.Action)
	case e.Policy != nil && e.Policy.Restrict == "sensitive" && len(marks) < maxRemembered:
		marks = append(marks, mark{e.Policy.Cause, e.Policy.Target})
	}
	return findings, marks
}

// next makes e the newest event of a made-up run.
func (j *Judge) next(e *event.Event) *event.Event {
	j.seq++
	j.now, e.Seq = j.now.Add(time.Millisecond), j.seq
	j.stamp(e)
	return e
}

// observe shows the detections a made-up action with its verdict.
func (j *Judge) observe(e *event.Event, d policy.Decision) {
	e.Verdict, e.Rule = verdictOf(d), d.Rule
	if !d.Allowed {
		e.Reason = d.Reason
	}
	_ = j.loop.Observe(j.next(e)) // see log
}

// MarkSensitive does what opening a sensitive file does.
func (j *Judge) MarkSensitive() {
	j.observe(&event.Event{Kind: event.FileOpen, File: &event.File{Op: "read", Sensitive: true}}, policy.Decision{Allowed: true})
}

// Drift returns the message of each finding so far about the policy's profile, with the response to it.
func (j *Judge) Drift() (words []string) {
	for _, f := range j.raised {
		if f.Rule == policy.DriftRule {
			words = append(words, f.Message+" ("+string(f.response)+")")
		}
	}
	return words
}

// review is Rego's step.
func (j *Judge) review(a *review.Action) policy.Decision {
	j.stamp(a.Event)
	a.Event.Verdict, a.Event.Rule, a.Event.Reason = event.Allow, a.Decision.Rule, ""
	return j.loop.Rules.Rego.Decide(j.ctx, a, j.loop.Context())
}

// Verdict is a policy's decision on an action.
type Verdict struct {
	Action string // in words
	policy.Decision
}

// Word returns allow, ask or deny.
func (v Verdict) Word() event.Verdict { return verdictOf(v.Decision) }

func verdictOf(d policy.Decision) event.Verdict {
	switch {
	case !d.Allowed:
		return event.Deny
	case d.Ask:
		return event.Ask
	}
	return event.Allow
}

// Read judges opening a file of the host to read it.
func (j *Judge) Read(name string) Verdict { return j.file(name, false, nil) }

// Write judges opening a file of the host to change it.
func (j *Judge) Write(name string) Verdict { return j.file(name, true, nil) }

// Exec judges running a program of this machine.
func (j *Judge) Exec(name string) Verdict {
	process := ProcessOf(name)
	d := j.program(process.Name, process.Exe)
	if j.policy.Detections.Profiled() {
		process.SHA256 = programDigest(process.Exe)
	}
	j.observe(&event.Event{Kind: event.ProcessExec, Process: process}, d)
	return Verdict{"run " + cmp.Or(process.Exe, name), d}
}

// ProcessOf describes a program of this machine, started by the others, parent first.
// One that is not installed still has its name.
func ProcessOf(programs ...string) *event.Process {
	if len(programs) == 0 {
		return nil
	}
	p := &event.Process{Name: filepath.Base(programs[0]), Argv: programs[:1]}
	p.Exe, _ = findProgram(programs[0])
	for _, ancestor := range programs[1:] {
		exe, _ := findProgram(ancestor)
		p.Ancestors = append(p.Ancestors, cmp.Or(exe, ancestor))
	}
	return p
}

func toolDecision(rules policy.Models, t *event.Tool) policy.Decision {
	d := policy.Decision{Allowed: true, Rule: policy.DefaultRule, Reason: "no rule denies the tool"}
	if t.Source != "mcp" {
		return d
	}
	if named := agent.DecideTool(rules, t.Name); !named.Allowed {
		return named
	} else if named.Rule != "" {
		d.Rule, d.Reason = named.Rule, "the policy allows the tool "+t.Name
	}
	return d
}
