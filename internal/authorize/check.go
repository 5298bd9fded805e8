package authorize

import (
	"maps"
	"slices"
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/types"
)

const packageName = "zariba"

var queried = []string{"deny", "ask", "respond"}

func ruleRef(name string) ast.Ref {
	return ast.Ref{ast.DefaultRootDocument, ast.StringTerm(packageName), ast.StringTerm(name)}
}

// reachable returns the rules that the named ones are made of.
func reachable(c *ast.Compiler, names ...string) map[*ast.Rule]bool {
	found := map[*ast.Rule]bool{}
	var visit func(*ast.Rule)
	visit = func(rule *ast.Rule) {
		if rule == nil || found[rule] {
			return
		}
		found[rule] = true
		visit(rule.Else)
		for next := range c.Graph.Dependencies(rule) {
			if next, ok := next.(*ast.Rule); ok {
				visit(next)
			}
		}
	}
	for _, name := range names {
		for _, rule := range c.GetRules(ruleRef(name)) {
			visit(rule)
		}
	}
	return found
}

// check refuses what is sound Rego but would quietly decide nothing.
func check(c *ast.Compiler, parsed map[string]*ast.Module) (faults []error) {
	used := reachable(c, queried...)
	for _, name := range slices.Sorted(maps.Keys(c.Modules)) {
		m := c.Modules[name]
		ours := m.Package.Path.Equal(ruleRef("")[:2])
		switch isUsed := slices.ContainsFunc(m.Rules, func(rule *ast.Rule) bool { return used[rule] }); {
		case len(m.Package.Path) > 2 && slices.ContainsFunc(queried, func(name string) bool { return m.Package.Path.HasPrefix(ruleRef(name)) }):
			faults = append(faults, faultAt(m.Package.Location, `begin the file with "package zariba"`, "%v takes the name of a rule", m.Package))
			continue
		case !isUsed && ours:
			faults = append(faults, faultAt(m.Package.Location, `write a rule such as: deny contains "why" if { ... }`,
				"the file defines no deny, ask or respond, and nothing that they use"))
			continue
		case !isUsed:
			faults = append(faults, faultAt(m.Package.Location, `begin the file with "package zariba", or use it from a file that does`,
				"nothing in %v would ever be evaluated", m.Package))
			continue
		}
		faults = append(faults, checkComparisons(parsed[name])...)
		for _, rule := range m.Rules {
			if err := checkRule(c, rule, ours, used[rule]); err != nil {
				faults = append(faults, err)
			} else if used[rule] {
				faults = append(faults, slices.Concat(checkRefs(c, rule), checkOrder(c, rule))...)
			}
		}
	}
	if len(faults) == 0 {
		return checkPossible(c)
	}
	return faults
}

func checkRule(c *ast.Compiler, rule *ast.Rule, ours, used bool) error {
	name := rule.Head.Ref()[0].String()
	isQueried := slices.Contains(queried, name)
	switch {
	case !used && name == "allow" && ours:
		return faultAt(rule.Location, `Rego can only tighten; write: deny contains "why" if not allow`, "allow would never be evaluated")
	case !used && (ours && rule.Head.RuleKind() == ast.MultiValue || slices.Contains(queried, strings.ToLower(name))):
		return faultAt(rule.Location, "Zariba reads deny, ask and respond in package zariba", "%s would never be evaluated", name)
	case !ours || !isQueried:
		return nil
	}
	kind, plain := c.TypeEnv.GetByRef(ruleRef(name)), len(rule.Head.Ref()) == 1 && len(rule.Head.Args) == 0
	canBeSet := plain && canBe[*types.Set](kind)
	if name != "respond" {
		if !canBeSet {
			return faultAt(rule.Location, "write: "+name+` contains "why" if { ... }`, "%s must be a set of messages", name)
		}
		return nil
	}
	const hint = `write: respond contains "isolate" if { ... }`
	if !canBeSet && (!plain || !canBe[types.String](kind)) {
		return faultAt(rule.Location, hint, "respond must be the name of a response, or a set of them")
	}
	for ; rule != nil; rule = rule.Else {
		for _, choice := range []*ast.Term{rule.Head.Key, rule.Head.Value} {
			if choice != nil && ast.IsScalar(choice.Value) {
				if _, err := actionOf(choice.Value); err != nil {
					return faultAt(rule.Location, hint, "%v", err)
				}
			}
		}
	}
	return nil
}

func canBe[T types.Type](t types.Type) bool {
	if choices, ok := t.(types.Any); ok {
		return len(choices) == 0 || slices.ContainsFunc(choices, canBe[T])
	}
	_, ok := t.(T)
	return ok || t == nil
}

// checkRefs refuses references that can never be defined.
func checkRefs(c *ast.Compiler, rule *ast.Rule) (faults []error) {
	headers := inputRef("headers")
	ast.WalkTerms(rule, func(t *ast.Term) bool {
		ref, _ := t.Value.(ast.Ref)
		at := t.Location
		if at == nil {
			at = rule.Location
		}
		if ref.HasPrefix(ast.DefaultRootRef) && len(c.GetRulesDynamicWithOpts(ref, ast.RulesOptions{})) == 0 {
			faults = append(faults, faultAt(at, "list the file that defines it under rego; there is no other data", "no rule defines %v", ref))
		} else if len(ref) > len(headers) && ref.HasPrefix(headers) {
			if name, _ := ref[len(headers)].Value.(ast.String); string(name) != strings.ToLower(string(name)) {
				faults = append(faults, faultAt(at, "write the name in lower case", "input.headers never has %v", name))
			}
		}
		return false
	})
	return faults
}

// checkComparisons refuses to compare a header's or a parameter's list of values with text.
// OPA's schemas cannot give a type to the values of an object whose keys are open.
func checkComparisons(m *ast.Module) (faults []error) {
	ast.WalkExprs(m, func(e *ast.Expr) bool {
		if len(e.Operands()) != 2 || !slices.Contains([]string{"eq", "equal", "neq"}, e.Operator().String()) {
			return false
		}
		for i, side := range e.Operands() {
			ref, _ := side.Value.(ast.Ref)
			if other := e.Operand(1 - i); len(ref) == 3 && ast.IsScalar(other.Value) && (ref.HasPrefix(inputRef("headers")) || ref.HasPrefix(inputRef("query"))) {
				faults = append(faults, faultAt(e.Location, "write: "+other.String()+" in "+ref.String(), "%v is a list, which never equals %v", ref, other))
			}
		}
		return false
	})
	return faults
}
