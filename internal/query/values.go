package query

import (
	"reflect"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/google/cel-go/common/operators"
)

func compileText(n *Node) eval[string] {
	if n.Type != Text {
		return giveUp[string]
	}
	switch n.Op {
	case opConst:
		return constant(n.Text)
	case opField:
		if n.Text == workspaceName {
			return func(f *Frame) (string, status) { return f.Workspace, known }
		}
		return field[string](n.Text, reflect.String)
	case opItem:
		return func(f *Frame) (string, status) { return f.item, known }
	case operators.Conditional:
		return choose(n, compileText)
	case operators.Add:
		return binary(scanned(&n.Args[0]), scanned(&n.Args[1]), func(a, b string) string { return a + b })
	case operators.Index:
		return compileIndex(n)
	case "string":
		return unary(compileInt(&n.Args[0]), func(n int64) string { return strconv.FormatInt(n, 10) })
	case "trimPrefix":
		return binary(compileText(&n.Args[0]), compileText(&n.Args[1]), strings.TrimPrefix)
	case "target":
		if n.Args[0].Op == opField {
			return fileTarget
		}
	}
	for _, m := range textMethods {
		if m.name == n.Op {
			return unary(compileText(&n.Args[0]), m.apply)
		}
	}
	return giveUp[string]
}

func fileTarget(f *Frame) (string, status) {
	if f.Event.File == nil {
		return "", absent
	}
	return target(f.Event.File), known
}

func compileIndex(n *Node) eval[string] {
	list, index := compileTexts(&n.Args[0]), compileInt(&n.Args[1])
	return func(f *Frame) (string, status) {
		items, s := list(f)
		i, s2 := index(f)
		switch {
		case s2 != known: // to cel-go, an index that is absent is a fault
			return "", undecided
		case s != known:
			return "", s
		case i < 0 || i >= int64(len(items)):
			return "", undecided
		}
		return items[i], known
	}
}

func compileTexts(n *Node) eval[[]string] {
	if n.Type == Texts && n.Op == opField {
		return field[[]string](n.Text, reflect.Slice)
	}
	if words, ok := literals(n, Text, textOf); ok {
		return constant(words)
	}
	return giveUp[[]string]
}

func compileInt(n *Node) eval[int64] {
	if n.Type != Int {
		return giveUp[int64]
	}
	switch n.Op {
	case opConst:
		return constant(n.Int)
	case opField:
		return intField(n.Text)
	case operators.Conditional:
		return choose(n, compileInt)
	case "size":
		if n.Args[0].Type == Text {
			return unary(scanned(&n.Args[0]), func(s string) int64 { return int64(utf8.RuneCountInString(s)) })
		}
		return unary(compileTexts(&n.Args[0]), func(list []string) int64 { return int64(len(list)) })
	}
	return giveUp[int64]
}
