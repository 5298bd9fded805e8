package query

import (
	"slices"
	"strings"

	"github.com/google/cel-go/common/ast"
	"github.com/google/cel-go/common/operators"
	"github.com/google/cel-go/common/types"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Type is the type of a Node's value.
type Type string

// The types.
const (
	Other  Type = ""
	Bool   Type = "bool"
	Int    Type = "int"
	Text   Type = "string"
	Texts  Type = "list(string)"
	Object Type = "object"
)

// Node is a part of a checked expression.
type Node struct {
	Op   string // one of those below, or the name that CEL gives a function
	Type Type
	Text string
	Int  int64
	Args []Node
}

const (
	opConst  = "const"  // Text or Int; a truth value is 0 or 1
	opNull   = "null"   // to compare an object with
	opList   = "list"   // of Args
	opField  = "field"  // Text is its path, as in process.exe
	opHas    = "has"    // whether the field at Text is set
	opItem   = "item"   // the variable of the loop
	opExists = "exists" // a list and a condition
	opAll    = "all"    // the same
	opOpaque = "opaque" // only cel-go can evaluate it; Args are its parts
)

func typeOf(t *types.Type) Type {
	switch t.Kind() {
	case types.BoolKind:
		return Bool
	case types.IntKind:
		return Int
	case types.StringKind:
		return Text
	case types.StructKind:
		return Object
	case types.ListKind:
		if t.Parameters()[0].Kind() == types.StringKind {
			return Texts
		}
	}
	return Other
}

func truth(value bool) Node {
	if value {
		return Node{Op: opConst, Type: Bool, Int: 1}
	}
	return Node{Op: opConst, Type: Bool}
}

// lowering turns cel-go's tree into Nodes.
type lowering struct {
	tree  *ast.AST
	bound []string // the variables of the loops around the current place, innermost last
}

func lower(tree *ast.AST) Node { return lowering{tree: tree}.node(tree.Expr()) }

func (l lowering) node(e ast.Expr) Node {
	n := Node{Op: opOpaque, Type: typeOf(l.tree.GetType(e.ID()))}
	switch e.Kind() {
	case ast.LiteralKind:
		switch v := e.AsLiteral().(type) {
		case types.Bool:
			return truth(bool(v))
		case types.Int:
			n.Op, n.Int = opConst, int64(v)
		case types.String:
			n.Op, n.Text = opConst, string(v)
		case types.Null:
			n.Op = opNull
		}
	case ast.IdentKind:
		if name := e.AsIdent(); !slices.Contains(l.bound, name) {
			n.Op, n.Text = opField, strings.TrimPrefix(name, ".")
		} else if len(l.bound) == 1 {
			n.Op = opItem
		}
	case ast.SelectKind:
		operand := l.node(e.AsSelect().Operand())
		if operand.Op != opField || operand.Type != Object {
			n.Args = []Node{operand}
		} else if n.Op, n.Text = opField, operand.Text+"."+e.AsSelect().FieldName(); e.AsSelect().IsTestOnly() {
			n.Op = opHas
		}
	case ast.ListKind:
		n.Op, n.Args = opList, l.nodes(e.AsList().Elements())
	case ast.CallKind:
		call := e.AsCall()
		if n.Op, n.Args = call.FunctionName(), l.nodes(call.Args()); call.IsMemberFunction() {
			n.Args = slices.Insert(n.Args, 0, l.node(call.Target()))
		}
	case ast.ComprehensionKind:
		return l.loop(n, e.AsComprehension())
	default:
		for _, child := range ast.NavigateExpr(l.tree, e).Children() {
			n.Args = append(n.Args, l.node(child))
		}
	}
	return n
}

func (l lowering) nodes(all []ast.Expr) (nodes []Node) {
	for _, e := range all {
		nodes = append(nodes, l.node(e))
	}
	return nodes
}

// loop knows exists and all by what those macros expand to: a step that joins the result so far
// to the condition. Every other macro has a step of another form.
func (l lowering) loop(n Node, c ast.ComprehensionExpr) Node {
	list, inner := l.node(c.IterRange()), lowering{l.tree, append(slices.Clone(l.bound), c.IterVar())}
	step := c.LoopStep().AsCall()
	op := map[string]string{operators.LogicalOr: opExists, operators.LogicalAnd: opAll}[step.FunctionName()]
	if op == "" || len(l.bound) > 0 {
		inner.bound = append(inner.bound, c.AccuVar())
		n.Args = []Node{list, inner.node(c.LoopStep())}
		return n
	}
	n.Op, n.Args = op, []Node{list, inner.node(step.Args()[1])}
	return n
}

// any reports whether n or a node within it passes the test.
func (n *Node) any(test func(*Node) bool) bool {
	for i := range n.Args {
		if n.Args[i].any(test) {
			return true
		}
	}
	return test(n)
}

// Reads reports whether the expression mentions one of the fields, which are written like http.status.
func (c *Checked) Reads(fields ...string) bool {
	return c.Root.any(func(n *Node) bool { return (n.Op == opField || n.Op == opHas) && slices.Contains(fields, n.Text) })
}

// given returns the condition n with the tests of kind decided.
func (n *Node) given(kind event.Kind) Node {
	switch n.Op {
	case operators.LogicalAnd, operators.LogicalOr:
		decisive := truth(n.Op == operators.LogicalOr).Int
		rest := Node{Op: n.Op, Type: Bool}
		for i := range n.Args {
			if arg := n.Args[i].given(kind); arg.Op != opConst {
				rest.Args = append(rest.Args, arg)
			} else if arg.Int == decisive {
				return arg
			}
		}
		if len(rest.Args) == 0 {
			return truth(decisive == 0)
		}
		return rest
	}
	if !n.any(func(n *Node) bool { return n.Op == opHas || n.Op == opField && n.Text != "kind" }) {
		if value, s := compileBool(n)(&Frame{Event: &event.Event{Kind: kind}}); s == known {
			return truth(value)
		}
	}
	return *n
}
