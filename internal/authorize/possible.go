package authorize

import (
	"bytes"
	"cmp"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"

	"github.com/zariba-sandbox/zariba/internal/event"
	filter "github.com/zariba-sandbox/zariba/internal/query"
)

// kinds is a set of the kinds of input.
type kinds uint8

const (
	connection kinds = 1 << iota
	httpRequest
	toolCall
	childRequest
	finding
	actions = connection | httpRequest | toolCall | childRequest
)

var (
	kindNamed = map[event.Kind]kinds{event.NetConnect: connection, event.HTTPRequest: httpRequest, event.ToolCall: toolCall, event.ChildRequest: childRequest, event.FindingRaised: finding}
	kindWith  = map[string]kinds{"net": connection, "http": httpRequest, "tool": toolCall, "child": childRequest, "finding": finding}
)

const whatRegoSees = "deny and ask see one of net.connect (input.net), http.request (input.http), tool.call (input.tool) and child.request (input.child) at a time, " +
	"and respond sees finding (input.finding); for the rest use processes, files or network in the policy, or a detection"

// reach is the kinds for which something may hold, or else why there are none.
type reach struct {
	kinds kinds
	why   error
}

// prover shows that a rule can never fire. It reads compiled rules, in which imports are resolved and
// nested terms have become conditions of their own. Whatever it does not understand may hold.
type prover struct {
	*ast.Compiler
	seen  kinds
	known map[*ast.Rule]reach
}

// checkPossible refuses each deny, ask and respond that can never fire. A helper counts only through those that need it.
func checkPossible(c *ast.Compiler) (faults []error) {
	used, mocks := reachable(c, queried...), false
	for rule := range used {
		ast.WalkWiths(rule, func(*ast.With) bool { mocks = true; return true })
	}
	byActions, byRespond := reachable(c, "deny", "ask"), reachable(c, "respond")
	for _, name := range queried {
		rules := c.GetRulesExact(ruleRef(name))
		slices.SortFunc(rules, func(a, b *ast.Rule) int { return a.Location.Compare(b.Location) })
		p := &prover{Compiler: c, known: map[*ast.Rule]reach{}}
		for _, rule := range rules {
			if byActions[rule] {
				p.seen |= actions
			}
			if byRespond[rule] {
				p.seen |= finding
			}
		}
		// Another of the three may evaluate this one with an input of its own making.
		others := reachable(c, slices.DeleteFunc(slices.Clone(queried), func(other string) bool { return other == name })...)
		if mocks && slices.ContainsFunc(rules, func(rule *ast.Rule) bool { return others[rule] }) {
			continue
		}
		alternatives, alive := alternativesOf(rules), map[string]bool{}
		for i, rule := range rules {
			alive[alternatives[i]] = alive[alternatives[i]] || p.rule(rule).kinds != 0
		}
		for i, rule := range rules {
			if !alive[alternatives[i]] {
				faults, alive[alternatives[i]] = append(faults, p.rule(rule).why), true
			}
		}
	}
	return faults
}

// alternativesOf gives the same key to bodies that are one rule: those of one head, or with one constant message.
func alternativesOf(rules []*ast.Rule) []string {
	keys := make([]string, len(rules))
	for i, rule := range rules {
		switch message := cmp.Or(rule.Head.Key, rule.Head.Value); {
		case message != nil && ast.IsConstant(message.Value):
			keys[i] = message.String()
		case i > 0 && bytes.HasPrefix(rule.Location.Text, []byte("{")):
			keys[i] = keys[i-1]
		default:
			keys[i] = "at " + rule.Location.String()
		}
	}
	return keys
}

func (p *prover) rule(rule *ast.Rule) reach {
	r, ok := p.known[rule]
	if !ok {
		if r = p.body(rule); rule.Else != nil {
			r.kinds |= p.rule(rule.Else).kinds
		}
		p.known[rule] = r
	}
	return r
}

func (p *prover) body(rule *ast.Rule) reach {
	names, left := namesIn(p.Compiler, rule.Body), p.seen
	for _, e := range rule.Body {
		if e.Negated || len(e.With) > 0 {
			continue
		}
		at := cmp.Or(e.Location, rule.Location)
		field, words := names.comparison(e)
		if why := never(field, words); why != nil {
			return reach{why: faultAt(at, why.Hint(), "the rule can never fire: %v", why)}
		}
		if field == "kind" {
			var named kinds
			for _, word := range words {
				named |= kindNamed[event.Kind(word)]
			}
			if named&p.seen == 0 {
				return reach{why: faultAt(at, whatRegoSees, "the rule can never fire: it never sees the kind %.80q", words[0])}
			}
			if left &= named; left == 0 {
				return reach{why: faultAt(at, whatRegoSees, "the rule can never fire: its other conditions rule out the kind %.80q", words[0])}
			}
		}
		for _, ref := range needed(e) {
			r, what := p.defined(ref, e), ref.String()
			if object, _, _ := strings.Cut(names.field(ast.NewTerm(ref)), "."); kindWith[object] != 0 {
				r, what = reach{kinds: kindWith[object]}, "input."+object
			}
			switch left &= r.kinds; {
			case r.kinds == 0:
				return r
			case r.kinds&p.seen == 0:
				return reach{why: faultAt(at, whatRegoSees, "the rule can never fire: it never sees %s", what)}
			case left == 0:
				return reach{why: faultAt(at, whatRegoSees, "the rule can never fire: %s never comes with what its other conditions need", what)}
			}
		}
	}
	return reach{kinds: left}
}

// never explains why a field equals none of the words, if that is so.
func never(field string, words []string) (why *filter.Error) {
	if field == "kind" {
		return nil
	}
	for _, word := range slices.Backward(words) {
		if why = filter.Never(field, word); why == nil {
			break
		}
	}
	return why
}

// needed returns the references without which a condition fails.
func needed(e *ast.Expr) (refs []ast.Ref) {
	terms, _ := e.Terms.([]*ast.Term)
	if term, ok := e.Terms.(*ast.Term); ok {
		terms = []*ast.Term{term}
	}
	for _, term := range terms {
		if ref, ok := term.Value.(ast.Ref); ok {
			refs = append(refs, ref)
		}
	}
	return refs
}

// defined says when a reference to a helper may let the condition e hold.
func (p *prover) defined(ref ast.Ref, e *ast.Expr) (r reach) {
	always := reach{kinds: p.seen}
	if !ref.HasPrefix(ast.DefaultRootRef) {
		return always
	}
	rules := p.GetRulesForVirtualDocument(ref.ConstantPrefix())
	slices.SortFunc(rules, func(a, b *ast.Rule) int { return a.Location.Compare(b.Location) })
	for _, rule := range rules {
		// A set or an object with no members is still defined.
		if len(rule.Head.Ref()) > 1 || rule.Head.RuleKind() == ast.MultiValue && len(ref) <= len(rule.Module.Package.Path)+1 {
			return always
		}
		if _, bare := e.Terms.(*ast.Term); rule.Default && bare && rule.Head.Value.Equal(ast.BooleanTerm(false)) {
			continue
		}
		one := p.rule(rule)
		r = reach{r.kinds | one.kinds, cmp.Or(r.why, one.why)}
	}
	if r.kinds == 0 && r.why == nil {
		return always
	}
	return r
}

// checkOrder refuses to order severities, which Rego would do by the alphabet.
func checkOrder(c *ast.Compiler, rule *ast.Rule) (faults []error) {
	names := names{c, map[ast.Var]*ast.Term{}}
	ast.WalkExprs(rule, func(e *ast.Expr) bool { names.learn(e); return false })
	ast.WalkExprs(rule, func(e *ast.Expr) bool {
		if e.IsCall() && slices.Contains([]string{"lt", "lte", "gt", "gte"}, e.Operator().String()) &&
			slices.ContainsFunc(e.Operands(), func(t *ast.Term) bool {
				return names.field(t) == "finding.severity" || names.field(t) == "findings.*.severity"
			}) {
			faults = append(faults, faultAt(cmp.Or(e.Location, rule.Location), "compare the finding's rank, which is 0 for info, 1 for low, 2 for medium, 3 for high and 4 for critical",
				`severities are text, and would be ordered by the alphabet, with "critical" below "low"`))
		}
		return false
	})
	return faults
}
