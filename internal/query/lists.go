package query

import (
	"slices"
	"unicode/utf8"
)

// literals returns the items of a list whose items are all constants of that type.
func literals[T any](list *Node, of Type, value func(Node) T) (items []T, ok bool) {
	for _, item := range list.Args {
		if item.Op != opConst || item.Type != of {
			return nil, false
		}
		items = append(items, value(item))
	}
	return items, list.Op == opList
}

func textOf(n Node) string { return n.Text }

func compileIn(item, list *Node) eval[bool] {
	if numbers, ok := literals(list, Int, func(n Node) int64 { return n.Int }); ok && item.Type == Int {
		return unary(compileInt(item), func(n int64) bool { return slices.Contains(numbers, n) })
	}
	words, ok := literals(list, Text, textOf)
	if !ok {
		return binary(charged(compileTexts(list), 1), compileText(item), slices.Contains)
	}
	// Nearly every text is in no list, and a glance at its end shows that. The last element and the
	// extension of a path end as it does, so they need not be cut out first.
	text, cut := compileText(item), func(s string) string { return s }
	if (item.Op == "base" || item.Op == "ext") && !slices.ContainsFunc(words, func(w string) bool { return len(w) < glanceBytes }) {
		if text, cut = compileText(&item.Args[0]), base; item.Op == "ext" {
			cut = ext
		}
	}
	var maybe [256]bool
	for _, word := range words {
		maybe[glance(word)] = true
	}
	maybe[0] = true
	return func(f *Frame) (bool, status) {
		value, s := text(f)
		return maybe[glance(value)] && slices.Contains(words, cut(value)), s
	}
}

const glanceBytes = 3

// glance hashes the end of a text, whatever its case. It gives 0 for an end that is not ASCII,
// whose lower case may be of another length.
func glance(s string) (hash byte) {
	for i := max(len(s)-glanceBytes, 0); i < len(s); i++ {
		if s[i] >= utf8.RuneSelf {
			return 0
		}
		hash = hash*31 + (s[i] | 0x20)
	}
	return hash
}
