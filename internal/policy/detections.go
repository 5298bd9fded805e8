package policy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Detections holds what the policy's files of detection rules say. Their CEL is not checked here.
type Detections struct {
	Rules   []DetectionRule
	Waivers []Waiver
}

// Phrase is a text of a rule file that knows where it was written.
type Phrase struct {
	Text string
	at   *field
}

// Fault puts the phrase's place before err, and keeps err's hint.
func (p Phrase) Fault(err error) error {
	if h, ok := errors.AsType[interface {
		error
		Hint() string
	}](err); ok {
		err = hinted(h.Hint(), "%w", err)
	}
	if p.at == nil {
		return fmt.Errorf("%q: %w", p.Text, err)
	}
	return at(p.at.pos, p.at.name, err)
}

// Faultf is Fault with a new error.
func (p Phrase) Faultf(hint, format string, args ...any) error {
	return p.Fault(hinted(hint, format, args...))
}

// Unknown is the fault of a phrase that should be one of the ids.
func (p Phrase) Unknown(ids []string) error {
	return p.Faultf(suggest(p.Text, ids), "there is no rule %q", p.Text)
}

// DetectionRule is an entry of a rule file's rules.
type DetectionRule struct {
	ID     Phrase
	About  string
	Origin string // the file, as the policy names it
	Cases  []DetectionCase
	owner  *document // the policy that names the file
}

// DetectionCase is one way in which a rule fires. It has a When or a Sequence.
type DetectionCase struct {
	When      Phrase
	Threshold *Threshold
	Sequence  *Sequence
	// Profile, if set, narrows When to the acts that are not in it.
	Profile *Profile

	Severity  string
	Message   Phrase
	Attack    string
	Respond   Action
	Heuristic bool
	Scoped    bool          // an act in scope is expected
	Host      Phrase        // what the finding is about, if not the event's own host
	Quiet     time.Duration // how long a repeat goes unreported
}

// Threshold fires when the events of one group add up to AtLeast.
type Threshold struct {
	By            []Phrase
	Distinct, Sum Phrase // at most one is set
	AtLeast       int64
	Within        time.Duration
	// Regular, if set, asks for even intervals: it is how many percent one may be off their mean.
	Regular int
	// An event does not count if its Key is that of an earlier one that met IgnoreAfter.
	IgnoreAfter, Key Phrase
}

// Sequence fires when events with the same key meet its steps in turn.
type Sequence struct {
	Steps  []Step
	Follow []Step // each copies the progress of the key By to the key To
	Forget []Step // each drops the progress of the key By
	Within time.Duration
}

// Step is a condition, and the key of an event that meets it.
type Step struct {
	When   Phrase
	By, To []Phrase
}

// Waiver is an entry of exceptions, or one of disable if it has no When.
type Waiver struct {
	Rule, When Phrase
	Origin     string
	owner      *document
	inherited  Responses // of the policies that were read before its own
}

// Check refuses a waiver that would lift what another policy has asked for: a rule of that
// policy's own, or a response that it gives to the rule.
func (w Waiver) Check(rule DetectionRule) error {
	const hint = "a policy can only tighten what it extends; make the change in that policy"
	if rule.owner != nil && rule.owner != w.owner {
		return w.Rule.Faultf(hint, "the rule %q belongs to %s", w.Rule.Text, rule.owner.name)
	}
	for _, c := range rule.Cases {
		if r := w.inherited.For(rule.ID.Text, c.Severity, ""); rule.owner == nil && r.Action != Alert && r.Origin != DefaultRule {
			return w.Rule.Faultf(hint, "%s answers the rule %q with %s", r.by.pos, w.Rule.Text, r.Action)
		}
	}
	return nil
}

// Digest is the same for two sets of rules that say the same.
func (d Detections) Digest() string {
	hash := sha256.New()
	d.describe(func(origin, text string) { fmt.Fprintf(hash, "%q %q\n", origin, text) })
	return fmt.Sprintf("sha256:%x", hash.Sum(nil))
}

func (d *description) detections() {
	d.section = "detections"
	d.Detections.describe(func(origin, text string) { d.say(origin, "%s", text) })
}

func (d Detections) describe(say func(origin, text string)) {
	for _, rule := range d.Rules {
		for _, c := range rule.Cases {
			say(rule.Origin, rule.ID.Text+": "+c.String())
		}
	}
	for _, w := range d.Waivers {
		if w.When.Text == "" {
			say(w.Origin, "disable "+w.Rule.Text)
		} else {
			say(w.Origin, "keep from "+w.Rule.Text+" each event where "+w.When.code())
		}
	}
}

func (p Phrase) code() string { return fmt.Sprintf("%#q", strings.TrimSpace(p.Text)) }

func codes(label string, phrases ...Phrase) (words string) {
	for _, p := range slices.DeleteFunc(slices.Clone(phrases), func(p Phrase) bool { return p.Text == "" }) {
		words, label = words+label+p.code(), " and "
	}
	return words
}

// String says all that the case says, in words.
func (c DetectionCase) String() string {
	if p := c.Profile; p != nil {
		return fmt.Sprintf("%s finding for what is not in the profile %s (%s)", c.Severity, p.Name, p.digest)
	}
	words := c.Severity
	if c.Heuristic {
		words += " heuristic"
	}
	words += fmt.Sprintf(" finding %q", c.Message.Text) + codes(" about the host ", c.Host)
	if c.Attack != "" {
		words += " (" + c.Attack + ")"
	}
	if c.Scoped {
		words += ", expected in scope"
	}
	if c.Respond != "" {
		words += ", answered with " + string(c.Respond)
	}
	words += fmt.Sprintf(", at most every %v,", c.Quiet) + codes(" when ", c.When)
	if t := c.Threshold; t != nil {
		words += fmt.Sprintf(" reaches %d within %v", t.AtLeast, t.Within) + codes(" in distinct ", t.Distinct) + codes(" in the sum of ", t.Sum) +
			codes(" by ", t.By...) + codes(", ignoring each ", t.Key) + codes(" after ", t.IgnoreAfter)
		if t.Regular != 0 {
			words += fmt.Sprintf(", at intervals within %d%% of their mean", t.Regular)
		}
	}
	if s := c.Sequence; s != nil {
		words += fmt.Sprintf(" within %v", s.Within)
		for i, steps := range [][]Step{s.Steps, s.Follow, s.Forget} {
			for _, step := range steps {
				words += codes([]string{"; step ", "; follow ", "; forget "}[i], step.When) + codes(" by ", step.By...) + codes(" to ", step.To...)
			}
		}
	}
	return words
}
