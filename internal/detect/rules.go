package detect

import (
	_ "embed"
	"errors"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// Defaults is the file of the default rules. Reading it would slow each start by tens of
// milliseconds, so defaults_gen.go holds it ready-made.
//
//go:embed defaults.yaml
var Defaults string

//go:generate go test -run TestDefaultsAreCurrent -update

// maxErrors bounds how many faults New reports.
const maxErrors = 50

// rule is a detection in force. It shares no table with another, so no flood of one can blind another.
type rule struct {
	*policy.DetectionRule
	triggers   []*trigger
	exceptions []*expr

	reported, faults memory
}

func (r *rule) same(other *rule) bool {
	return r.ID.Text == other.ID.Text && slices.EqualFunc(r.Cases, other.Cases, func(a, b policy.DetectionCase) bool { return a.String() == b.String() })
}

// variant is one of a rule's cases.
type variant struct {
	*policy.DetectionCase
	rule    *rule
	message template
	host    *expr // may be nil
	// aboutSocket means that its condition tests a program's input and output.
	aboutSocket bool
}

// trigger is a condition, and what follows when an event meets it.
type trigger struct {
	of   *variant
	when *expr
	uses []*expr // what act evaluates
	// act returns what has been found, if anything has.
	act func(*Engine) *found
	// waits, if set, points to whether the trigger has anything to do yet.
	waits *bool
	// plain means that act keeps no state, and excusable that exceptions apply.
	plain, excusable bool
}

// needsOutcome reports whether the trigger must wait for the answer to a request.
func (t *trigger) needsOutcome() bool {
	all := append([]*expr{t.when}, t.uses...)
	if t.excusable {
		all = append(all, t.of.rule.exceptions...)
	}
	return slices.ContainsFunc(all, func(x *expr) bool { return x != nil && x.Reads("http.status", "http.upstream", "reason") })
}

// expr is an expression that is compiled at its first use.
type expr struct {
	*query.Checked
	compiled *query.Program
}

func (x *expr) program() *query.Program {
	if x.compiled == nil {
		x.compiled = x.Program()
	}
	return x.compiled
}

// New returns an engine with the default rules and those of p. Its error joins one error
// for each fault, which names its place in the file and has a method Hint() string.
func New(p policy.Detections) (*Engine, error) {
	b := &builder{check: readyMade}
	rules := b.rules(defaultRules)
	b.check = query.Check
	for _, r := range b.rules(p.Rules) {
		if r.ID.Text == FaultRule || slices.ContainsFunc(rules, func(other *rule) bool { return other.ID.Text == r.ID.Text }) {
			b.fail(r.ID.Faultf("give yours another id; to replace the default rule, also list that under disable", "%q is the id of a default rule", r.ID.Text))
		}
		rules = append(rules, r)
	}
	g := &Engine{rules: rules}
	ids, disabled := g.IDs()[:len(rules)], map[*rule]bool{}
	for _, w := range p.Waivers {
		at := slices.Index(ids, w.Rule.Text)
		switch {
		case w.Rule.Text == FaultRule:
			b.fail(w.Rule.Faultf("correct the rule that its findings name", "%s cannot be silenced", FaultRule))
		case at < 0:
			b.fail(w.Rule.Unknown(ids))
		case b.fail(w.Check(*rules[at].DetectionRule)):
		case w.When.Text == "":
			disabled[rules[at]] = true
		default:
			rules[at].exceptions = append(rules[at].exceptions, b.expr(w.When, query.Bool))
		}
	}
	if len(b.errs) > 0 {
		return nil, errors.Join(b.errs...)
	}
	g.rules = slices.DeleteFunc(rules, func(r *rule) bool { return disabled[r] })
	return g, nil
}

// readyMade is query.Check for the expressions of the default rules.
func readyMade(source string, want query.Type) (*query.Checked, error) {
	at, ok := slices.BinarySearchFunc(defaultExpressions, source, func(c query.Checked, s string) int { return strings.Compare(c.Source, s) })
	if !ok {
		return query.Check(source, want)
	}
	return &defaultExpressions[at], nil
}

// builder checks rules. It carries on after a fault, so that one pass finds them all.
type builder struct {
	check func(source string, want query.Type) (*query.Checked, error)
	errs  []error
}

func (b *builder) fail(err error) bool {
	// Cases that share a message share its faults.
	if err != nil && len(b.errs) < maxErrors && !slices.ContainsFunc(b.errs, func(e error) bool { return e.Error() == err.Error() }) {
		b.errs = append(b.errs, err)
	}
	return err != nil
}

// expr returns nil for a phrase that is empty or at fault.
func (b *builder) expr(p policy.Phrase, want query.Type) *expr {
	if p.Text == "" {
		return nil
	}
	checked, err := b.check(p.Text, want)
	if err != nil {
		b.fail(p.Fault(err))
		return nil
	}
	return &expr{Checked: checked}
}

func (b *builder) key(phrases []policy.Phrase) (key []*expr) {
	for _, p := range phrases {
		key = append(key, b.expr(p, query.Other))
	}
	return key
}

func (b *builder) rules(written []policy.DetectionRule) []*rule {
	rules := make([]*rule, len(written))
	for i := range written {
		r := &rule{DetectionRule: &written[i]}
		for j := range r.Cases {
			c := &variant{DetectionCase: &r.Cases[j], rule: r}
			c.message, c.host = b.template(c.Message, c.Threshold != nil), b.expr(c.Host, query.Text)
			switch {
			case c.Profile != nil:
				r.triggers = append(r.triggers, b.drift(c))
			case c.Sequence != nil:
				r.triggers = append(r.triggers, b.sequence(c)...)
			case c.Threshold != nil:
				r.triggers = append(r.triggers, b.threshold(c)...)
			default:
				r.triggers = append(r.triggers, &trigger{
					of: c, when: b.expr(c.When, query.Bool), plain: true, excusable: true,
					act: func(g *Engine) *found { return &found{subject: subjectOf(g.frame.Event)} },
				})
			}
			c.aboutSocket = c.Scoped && slices.ContainsFunc(r.triggers, func(t *trigger) bool {
				return t.of == c && t.when != nil && t.when.Reads("process.stdio_socket", "process.stdio_remotes")
			})
		}
		rules[i] = r
	}
	return rules
}
