package authorize

import (
	"slices"

	"github.com/open-policy-agent/opa/v1/ast"
	"github.com/open-policy-agent/opa/v1/storage"
	"github.com/open-policy-agent/opa/v1/storage/inmem"
	"github.com/open-policy-agent/opa/v1/topdown"
)

const result = ast.Var("result")

// query evaluates one of deny, ask and respond. It uses OPA's evaluator without the
// rego package around it, which would link bundles, plugins and a Wasm compiler.
type query struct {
	name          string
	compiler      *ast.Compiler
	store         storage.Store // empty
	whole, member ast.Body      // they bind result to the rule's value, and to each thing in it
	reads         []ast.Ref     // the references to input in all that it is made of
}

func newQuery(c *ast.Compiler, name string) *query {
	rules := reachable(c, name)
	if len(rules) == 0 {
		return nil
	}
	q := &query{
		name: name, compiler: c, store: inmem.New(),
		whole:  ast.NewBody(ast.Equality.Expr(ast.NewTerm(result), ast.NewTerm(ruleRef(name)))),
		member: ast.NewBody(ast.NewExpr(ast.NewTerm(ruleRef(name).Append(ast.NewTerm(result))))),
	}
	for rule := range rules {
		q.reads = append(q.reads, inputRefs(rule)...)
	}
	return q
}

func inputRefs(node any) (refs []ast.Ref) {
	ast.WalkRefs(node, func(ref ast.Ref) bool {
		if ref.HasPrefix(ast.InputRootRef) {
			refs = append(refs, ref)
		}
		return false
	})
	return refs
}

// touches reports whether any of refs could lead to part, into it or to something around it.
func touches(refs []ast.Ref, part ast.Ref) bool {
	return slices.ContainsFunc(refs, func(ref ast.Ref) bool {
		for i := 1; i < min(len(ref), len(part)); i++ {
			if ast.IsScalar(ref[i].Value) && !ref[i].Equal(part[i]) {
				return false
			}
		}
		return true
	})
}

func (q *query) prepare(e *evaluation, body ast.Body, input *ast.Term) (_ *topdown.Query, done func(), _ error) {
	txn, err := q.store.NewTransaction(e.ctx)
	prepared := topdown.NewQuery(body).WithCompiler(q.compiler).WithStore(q.store).WithTransaction(txn).
		WithInput(input).WithCancel(e).WithStrictBuiltinErrors(true)
	return prepared, func() { q.store.Abort(e.ctx, txn) }, err
}

// value returns nil if the rule is undefined.
func (q *query) value(e *evaluation, input *ast.Term) (value ast.Value, _ error) {
	prepared, done, err := q.prepare(e, q.whole, input)
	if err != nil {
		return nil, err
	}
	defer done()
	if err := prepared.Iter(e.ctx, func(r topdown.QueryResult) error { value = r[result].Value; return nil }); err != nil {
		return nil, err
	}
	return value, nil
}

// needs returns the gaps on which the set depends, and messages that it holds whatever is in them.
// An undefined value makes a rule fail, and so would allow; partial evaluation instead leaves
// over each rule that nothing else rules out.
func (q *query) needs(e *evaluation, input *ast.Term, gaps []gap) (needed []gap, regardless []*ast.Term, _ error) {
	var unknowns []*ast.Term
	for _, g := range gaps {
		if q != nil && touches(q.reads, g.ref) {
			unknowns = append(unknowns, ast.NewTerm(g.ref))
		}
	}
	if len(unknowns) == 0 {
		return nil, nil, nil
	}
	prepared, done, err := q.prepare(e, q.member, input)
	if err != nil {
		return nil, nil, err
	}
	defer done()
	bodies, support, err := prepared.WithUnknowns(unknowns).WithPartialNamespace("partial").PartialRun(e.ctx)
	if err != nil {
		return nil, nil, err
	}
	bodies = slices.DeleteFunc(bodies, func(body ast.Body) bool {
		return slices.ContainsFunc(body, func(expr *ast.Expr) bool { return q.fails(e, expr, input, gaps) })
	})
	var left []ast.Ref
	seen := map[*ast.Rule]bool{}
	var follow func(node any)
	follow = func(node any) { // a rule that was not inlined is left over by name
		left = append(left, inputRefs(node)...)
		ast.WalkRefs(node, func(ref ast.Ref) bool {
			if ref.HasPrefix(ast.DefaultRootRef) {
				for _, rule := range q.compiler.GetRulesDynamicWithOpts(ref, ast.RulesOptions{}) {
					if !seen[rule] {
						seen[rule] = true
						follow(rule)
					}
				}
			}
			return false
		})
	}
	for _, body := range bodies {
		if message := constantResult(body); message != nil {
			regardless = append(regardless, message)
		}
		follow(body)
	}
	for _, module := range support {
		if len(bodies) > 0 {
			follow(module)
		}
	}
	slices.SortFunc(regardless, func(a, b *ast.Term) int { return a.Value.Compare(b.Value) })
	needed = slices.DeleteFunc(slices.Clone(gaps), func(g gap) bool { return !touches(left, g.ref) })
	return needed, slices.CompactFunc(regardless, (*ast.Term).Equal), nil
}

// fails reports whether a left-over condition is false whatever is in the gaps. Such conditions
// are left where a rule passes all of input to a function.
func (q *query) fails(e *evaluation, expr *ast.Expr, input *ast.Term, gaps []gap) bool {
	refs, variables := inputRefs(expr), expr.Vars(ast.VarVisitorParams{SkipRefCallHead: true})
	if len(variables) != 1 || len(refs) == 0 || slices.ContainsFunc(gaps, func(g gap) bool { return touches(refs, g.ref) }) {
		return false
	}
	body, err := q.compiler.QueryCompiler().Compile(ast.NewBody(expr.Copy()))
	if err != nil {
		return false
	}
	prepared, done, err := q.prepare(e, body, input)
	if err != nil {
		return false
	}
	defer done()
	holds := false
	return prepared.Iter(e.ctx, func(topdown.QueryResult) error { holds = true; return nil }) == nil && !holds
}

// constantResult returns the message if body says only "result = message".
func constantResult(body ast.Body) *ast.Term {
	if len(body) == 1 && body[0].IsEquality() && !body[0].Negated {
		for i, side := range body[0].Operands() {
			if other := body[0].Operand(1 - i); result.Equal(side.Value) && ast.IsConstant(other.Value) {
				return other
			}
		}
	}
	return nil
}
