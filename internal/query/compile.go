package query

import (
	"cmp"
	"reflect"
	"regexp"
	"strings"
	"sync"

	"github.com/google/cel-go/common/operators"
)

// status says whether a closure has a value. Of two statuses the greater prevails.
type status uint8

const (
	known     status = iota
	absent           // it depends on an object that the event lacks
	undecided        // cel-go must say: the operation is not compiled, has failed or is costly
)

type eval[T any] func(*Frame) (T, status)

func giveUp[T any](*Frame) (value T, s status) { return value, undecided }

func constant[T any](value T) eval[T] { return func(*Frame) (T, status) { return value, known } }

func unary[A, T any](arg eval[A], apply func(A) T) eval[T] {
	return func(f *Frame) (value T, s status) {
		a, s := arg(f)
		if s != known {
			return value, s
		}
		return apply(a), known
	}
}

func binary[A, B, T any](left eval[A], right eval[B], apply func(A, B) T) eval[T] {
	return func(f *Frame) (value T, s status) {
		a, s := left(f)
		b, s2 := right(f)
		if s|s2 != known {
			return value, max(s, s2)
		}
		return apply(a, b), known
	}
}

func choose[T any](n *Node, compile func(*Node) eval[T]) eval[T] {
	condition, yes, no := compileBool(&n.Args[0]), compile(&n.Args[1]), compile(&n.Args[2])
	return func(f *Frame) (value T, s status) {
		met, s := condition(f)
		switch {
		case s != known:
			return value, s
		case met:
			return yes(f)
		}
		return no(f)
	}
}

// charged counts a pass over the value against the limit of work.
func charged[T string | []string](arg eval[T], perStep int) eval[T] {
	return func(f *Frame) (T, status) {
		value, s := arg(f)
		if f.steps += len(value) / perStep; f.steps > maxCost {
			return value, undecided
		}
		return value, s
	}
}

// scanned is compileText for an operation that looks at every byte. CEL counts ten of them as a step.
func scanned(n *Node) eval[string] { return charged(compileText(n), 10) }

func compileBool(n *Node) eval[bool] {
	if n.Type != Bool {
		return giveUp[bool]
	}
	switch n.Op {
	case opConst:
		return constant(n.Int != 0)
	case opField:
		return field[bool](n.Text, reflect.Bool)
	case opHas:
		return isSet(n.Text)
	case opExists, opAll:
		return compileLoop(n, n.Op == opExists)
	case operators.LogicalAnd, operators.LogicalOr:
		return compileLogic(n, n.Op == operators.LogicalOr)
	case operators.LogicalNot:
		return not(compileBool(&n.Args[0]))
	case operators.Conditional:
		return choose(n, compileBool)
	case operators.Equals:
		return compileEquals(&n.Args[0], &n.Args[1])
	case operators.NotEquals:
		return not(compileEquals(&n.Args[0], &n.Args[1]))
	case operators.Less, operators.LessEquals, operators.Greater, operators.GreaterEquals:
		return compileOrder(n)
	case operators.In:
		return compileIn(&n.Args[0], &n.Args[1])
	case "startsWith":
		return binary(compileText(&n.Args[0]), compileText(&n.Args[1]), strings.HasPrefix)
	case "endsWith":
		return binary(compileText(&n.Args[0]), compileText(&n.Args[1]), strings.HasSuffix)
	case "contains":
		return binary(scanned(&n.Args[0]), compileText(&n.Args[1]), strings.Contains)
	case "matches":
		return compileMatches(&n.Args[0], &n.Args[1])
	}
	return giveUp[bool]
}

func not(arg eval[bool]) eval[bool] {
	return func(f *Frame) (bool, status) {
		value, s := arg(f)
		return !value, s
	}
}

// compileLogic follows CEL: a decisive operand decides, even if one before it has no value.
func compileLogic(n *Node, decisive bool) eval[bool] {
	var operands []eval[bool]
	var add func(*Node)
	add = func(part *Node) {
		if part.Op != n.Op && (len(part.Args) != 1 || part.Op != operators.LogicalAnd && part.Op != operators.LogicalOr) {
			operands = append(operands, compileBool(part))
			return
		}
		for i := range part.Args {
			add(&part.Args[i])
		}
	}
	if add(n); len(operands) == 1 {
		return operands[0]
	}
	return func(f *Frame) (bool, status) {
		worst := known
		for _, operand := range operands {
			value, s := operand(f)
			if s == known && value == decisive {
				return decisive, known
			}
			worst = max(worst, s)
		}
		return !decisive, worst
	}
}

func compileLoop(n *Node, decisive bool) eval[bool] {
	list, condition, cost := compileTexts(&n.Args[0]), compileBool(&n.Args[1]), 0
	n.Args[1].any(func(*Node) bool { cost++; return false })
	return func(f *Frame) (bool, status) {
		items, worst := list(f)
		if worst != known {
			return false, worst
		}
		for _, f.item = range items {
			if f.steps += cost; f.steps > maxCost {
				return false, undecided
			}
			value, s := condition(f)
			if s == known && value == decisive {
				return decisive, known
			}
			worst = max(worst, s)
		}
		return !decisive, worst
	}
}

func equal[T comparable](a, b T) bool { return a == b }

func compileEquals(a, b *Node) eval[bool] {
	if a.Op == opConst || a.Op == opNull {
		a, b = b, a
	}
	switch {
	case a.Type == Text && b.Type == Text && b.Op == opConst: // the commonest test of all
		text, want := compileText(a), b.Text
		return func(f *Frame) (bool, status) {
			value, s := text(f)
			return value == want, s
		}
	case a.Type == Text:
		return binary(compileText(a), compileText(b), equal)
	case a.Type == Int:
		return binary(compileInt(a), compileInt(b), equal)
	case a.Type == Bool:
		return binary(compileBool(a), compileBool(b), equal)
	case a.Type == Object && a.Op == opField && b.Op == opNull:
		return isNull(a.Text)
	}
	return giveUp[bool]
}

func compileOrder(n *Node) eval[bool] {
	holds := [3]bool{ // if the left is less, the same or greater
		n.Op == operators.Less || n.Op == operators.LessEquals,
		n.Op == operators.LessEquals || n.Op == operators.GreaterEquals,
		n.Op == operators.Greater || n.Op == operators.GreaterEquals,
	}
	return binary(compileInt(&n.Args[0]), compileInt(&n.Args[1]), func(a, b int64) bool { return holds[cmp.Compare(a, b)+1] })
}

func compileMatches(text, pattern *Node) eval[bool] {
	if pattern.Op != opConst {
		return giveUp[bool]
	}
	// Most patterns stand behind a cheaper test, and are never needed.
	compiled := sync.OnceValues(func() (*regexp.Regexp, error) { return regexp.Compile(pattern.Text) })
	subject := charged(compileText(text), max(1, 40/(len(pattern.Text)+1)))
	return func(f *Frame) (bool, status) {
		value, s := subject(f)
		if s != known {
			return false, s
		}
		re, err := compiled()
		if err != nil {
			return false, undecided
		}
		return re.MatchString(value), known
	}
}
