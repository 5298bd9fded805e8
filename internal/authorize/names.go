package authorize

import (
	"strings"

	"github.com/open-policy-agent/opa/v1/ast"
)

// maxAliases bounds a chain of variables that stand for each other, which may be a circle.
const maxAliases = 16

// names knows what the variables of a compiled body stand for.
type names struct {
	compiler *ast.Compiler
	bound    map[ast.Var]*ast.Term
}

func namesIn(c *ast.Compiler, body ast.Body) names {
	n := names{c, map[ast.Var]*ast.Term{}}
	for _, e := range body {
		n.learn(e)
	}
	return n
}

func (n names) learn(e *ast.Expr) {
	bind := func(name, value *ast.Term) bool {
		v, ok := name.Value.(ast.Var)
		if ok = ok && n.bound[v] == nil; ok {
			n.bound[v] = value
		}
		return ok
	}
	if e.Negated || len(e.With) > 0 {
		return
	}
	if every, ok := e.Terms.(*ast.Every); ok {
		bind(every.Value, ast.RefTerm(every.Domain, ast.VarTerm("_")))
	} else if e.IsEquality() && len(e.Operands()) == 2 && !bind(e.Operand(0), e.Operand(1)) {
		bind(e.Operand(1), e.Operand(0))
	}
}

// resolve replaces variables, and the names of constants, by what they stand for.
func (n names) resolve(t *ast.Term) ast.Value {
	value := t.Value
	for range maxAliases {
		switch v := value.(type) {
		case ast.Var:
			if n.bound[v] == nil {
				return v
			}
			value = n.bound[v].Value
		case ast.Ref:
			if v.HasPrefix(ast.DefaultRootRef) && v.IsGround() {
				if rules := n.compiler.GetRulesExact(v); len(rules) == 1 && isConstant(rules[0]) {
					return rules[0].Head.Value.Value
				}
			}
			head, _ := v[0].Value.(ast.Var)
			if n.bound[head] == nil {
				return v
			}
			switch start := n.bound[head].Value.(type) {
			case ast.Ref:
				value = start.Concat(v[1:])
			case ast.Var:
				value = ast.Ref{ast.NewTerm(start)}.Concat(v[1:])
			default:
				return v
			}
		default:
			return v
		}
	}
	return value
}

func isConstant(rule *ast.Rule) bool {
	return rule.Else == nil && len(rule.Head.Ref()) == 1 && len(rule.Head.Args) == 0 && rule.Head.Value != nil && ast.IsConstant(rule.Head.Value.Value)
}

// field names the part of input that t is, as query.Never takes it, or returns "".
func (n names) field(t *ast.Term) string {
	ref, _ := n.resolve(t).(ast.Ref)
	if !ref.HasPrefix(ast.InputRootRef) {
		return ""
	}
	var path []string
	for _, part := range ref[1:] {
		name, ok := part.Value.(ast.String)
		if !ok {
			name = "*"
		}
		path = append(path, string(name))
	}
	return strings.Join(path, ".")
}

// comparison returns a field and the words of which e needs it to be one, if e says just that.
func (n names) comparison(e *ast.Expr) (field string, words []string) {
	if !e.IsCall() || len(e.Operands()) != 2 {
		return "", nil
	}
	a, b := e.Operand(0), e.Operand(1)
	switch e.Operator().String() {
	case ast.Equality.Name, ast.Equal.Name:
		if n.field(a) == "" {
			a, b = b, a
		}
		if word, ok := n.resolve(b).(ast.String); ok {
			return n.field(a), []string{string(word)}
		}
	case ast.Member.Name:
		if word, ok := n.resolve(a).(ast.String); ok {
			return n.field(b) + ".*", []string{string(word)}
		}
		list, ok := n.resolve(b).(interface {
			Until(func(*ast.Term) bool) bool
		})
		if ok && !list.Until(func(item *ast.Term) bool {
			word, isText := item.Value.(ast.String)
			words = append(words, string(word))
			return !isText
		}) && len(words) > 0 {
			return n.field(a), words
		}
	}
	return "", nil
}
