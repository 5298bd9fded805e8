package respond

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// MaxBlocks can be in force at once. One more isolates the sandbox instead.
	MaxBlocks = 256
	// maxAlike findings are remembered as grounds for one restriction.
	maxAlike = 8

	sensitive policy.Action = "sensitive" // the mark, which is lifted like a response
	release   policy.Action = "release"
)

// restriction is one ground for taking something away from the policy.
type restriction struct {
	action       policy.Action
	host, binary string // what a block closes
	finding      uint64 // 0 if there is none
	reason       string
	merged       bool // it stands for more grounds than are remembered, so only a whole release lifts it
}

func (r restriction) target() string { return cmp.Or(r.host, r.binary) }

func (r restriction) alike(other restriction) bool {
	return r.action == other.action && r.host == other.host && r.binary == other.binary
}

// State is what is in force.
type State struct {
	Network      *policy.Network // with the restrictions laid over it
	Digest       string
	Restrictions policy.Restrictions
	// Binaries may not start. MayBlock says that a response can add to them.
	Binaries []string
	MayBlock bool
	// Profiled means that a profile is in force, which needs the hash of all that runs.
	Profiled bool
	// Frozen and Killed say why, if the sandbox is to be.
	Frozen, Killed string
	// Words names the kinds of restriction: sensitive, blocked and isolated.
	Words []string
}

// State returns what is in force.
func (l *Loop) State() State { return l.state }

func (l *Loop) derive() State {
	r := policy.Restrictions{Fleet: l.fleet.rules}
	s := State{MayBlock: l.Rules.mayBlock(), Profiled: l.Rules.Policy.Detections.Profiled()}
	if l.mark != nil {
		r.Sensitive, s.Words = l.mark.reason, []string{"sensitive"}
	}
	for i, a := range l.active {
		switch {
		case slices.ContainsFunc(l.active[:i], a.alike):
		case a.action == policy.BlockIt:
			r.Blocks = append(r.Blocks, policy.Block{Host: a.host, Binary: a.binary, Reason: a.target() + " is blocked " + a.reason})
			if a.binary != "" {
				s.Binaries = append(s.Binaries, a.binary)
			}
		default:
			r.Isolated = cmp.Or(r.Isolated, "the sandbox is isolated "+a.reason)
			switch a.action {
			case policy.Freeze:
				s.Frozen = "frozen " + a.reason
			case policy.Kill:
				s.Killed = "killed " + a.reason
			}
		}
	}
	if l.above.layOver(&r, &s); l.fleet.alone != "" {
		r.Isolated = cmp.Or(r.Isolated, "the sandbox is isolated "+l.fleet.alone)
	}
	if s.Restrictions = r; len(r.Blocks) > 0 {
		s.Words = append(s.Words, "blocked")
	}
	if r.Isolated != "" {
		s.Words = append(s.Words, "isolated")
	}
	if s.Network, s.Digest = l.Rules.Policy.Network, l.Rules.Policy.DigestWith(r); len(s.Words) > 0 || r.Fleet != nil {
		s.Network = s.Network.Restricted(r)
	}
	return s
}

func (l *Loop) apply() {
	l.state = l.derive()
	l.Apply(l.state)
}

// change puts the restrictions in force, and then logs that as e.
func (l *Loop) change(e *event.Event) error {
	e.Kind, e.Verdict, e.Policy.Previous = event.PolicyChange, event.Allow, l.state.Digest
	l.apply()
	e.Policy.Digest = l.state.Digest
	return l.Log(e)
}

func (l *Loop) respond(w *verdict) error {
	f := w.event.Finding
	r := restriction{action: w.response.Action, finding: w.event.Seq, reason: fmt.Sprintf("after finding %d (%s)", w.event.Seq, f.Rule)}
	if r.action == policy.BlockIt {
		// A name that is no host's, as in a malformed query, leaves the program that sent it.
		if r.host = blockable(f.Host); r.host == "" {
			if r.binary = f.Binary; r.binary == "" && w.event.Process != nil {
				r.binary = w.event.Process.Exe
			}
		}
		if problem := l.cannotBlock(r); problem != "" {
			r.action, r.host, r.binary, w.why = policy.Isolate, "", "", problem
			w.response.Action = r.action
		}
	}
	return l.restrict(r, &event.Event{Time: w.event.Time, Rule: f.Rule, Reason: w.why, Process: w.event.Process}, w.response.Origin)
}

// blockable normalises a host or a wildcard such as *.example.com. It returns "" for anything else.
func blockable(host string) string {
	name, wild := strings.CutPrefix(host, "*.")
	name, err := policy.NormalizeHost(name)
	switch {
	case err != nil:
		return ""
	case wild:
		return "*." + name
	}
	return name
}

func (l *Loop) cannotBlock(r restriction) string {
	switch blocks := len(l.state.Restrictions.Blocks); {
	case r.target() == "":
		return "the finding names nothing to block"
	case blocks >= MaxBlocks && !slices.ContainsFunc(l.active, r.alike):
		return fmt.Sprintf("%d hosts and binaries are blocked already", blocks)
	}
	return ""
}

// restrict logs a response, whose common fields are in e, and puts it in force.
func (l *Loop) restrict(r restriction, e *event.Event, by string) error {
	change := *e
	e.Kind, e.Response = event.ResponseMade, &event.Response{Action: string(r.action), Finding: r.finding, Target: r.target(), By: by}
	err := l.Log(e)
	if r.action == policy.Alert {
		return err
	}
	var alike []int
	for i, other := range l.active {
		if r.alike(other) {
			alike = append(alike, i)
		}
	}
	if len(alike) < maxAlike {
		l.active = append(l.active, r)
	} else {
		l.active[alike[maxAlike-1]].merged = true
	}
	change.Reason, change.Policy = "", &event.Policy{Restrict: string(r.action), Target: r.target(), Finding: r.finding, By: by}
	return errors.Join(err, l.change(&change))
}

// Isolate cuts the sandbox off because somebody has asked.
func (l *Loop) Isolate(by string) error {
	return l.restrict(restriction{action: policy.Isolate, reason: "at its user's request"}, new(event.Event), by)
}

// Freeze also halts it.
func (l *Loop) Freeze(by string) error {
	return l.restrict(restriction{action: policy.Freeze, reason: "at its user's request"}, new(event.Event), by)
}

// Release says which restrictions to lift.
type Release struct {
	Finding   uint64 // only those that answer this finding; 0 for all
	Sensitive bool   // the mark, and no response unless Finding names one
	By        string
}

// ErrKilled means that a response has killed the sandbox, which nothing undoes.
var ErrKilled = errors.New("a response has killed the sandbox")

// Release lifts responses, and returns what it has lifted, in words.
func (l *Loop) Release(what Release) (lifted []string, err error) {
	if l.state.Killed != "" {
		return nil, ErrKilled
	}
	chosen := slices.DeleteFunc(slices.Clone(l.active), func(r restriction) bool {
		if what.Finding == 0 {
			return what.Sensitive
		}
		return r.finding != what.Finding || r.merged
	})
	if what.Sensitive && l.mark != nil {
		chosen = append(chosen, *l.mark)
	}
	if len(chosen) == 0 {
		return nil, nil
	}
	// Nothing is opened that the log does not show.
	if err := l.Log(&event.Event{Kind: event.ResponseMade, Response: &event.Response{Action: string(release), Finding: what.Finding, By: what.By}}); err != nil {
		return nil, err
	}
	l.Rules.engine.Rearm()
	for _, r := range chosen {
		if i := slices.Index(l.active, r); i >= 0 {
			l.active = slices.Delete(l.active, i, i+1)
		} else {
			l.mark = nil
		}
		err = errors.Join(err, l.change(&event.Event{Policy: &event.Policy{Lift: string(r.action), Target: r.target(), Finding: r.finding, By: what.By}}))
		if words := strings.TrimSpace(string(r.action) + " " + r.target()); !slices.Contains(lifted, words) {
			lifted = append(lifted, words)
		}
	}
	return lifted, err
}

// Thaw lets a frozen sandbox run again. It stays isolated.
func (l *Loop) Thaw(by string) (err error) {
	for i, r := range l.active {
		if r.action == policy.Freeze {
			l.active[i].action = policy.Isolate
			err = errors.Join(err, l.change(&event.Event{Policy: &event.Policy{Lift: string(r.action), Restrict: string(policy.Isolate), Finding: r.finding, By: by}}))
		}
	}
	return err
}
