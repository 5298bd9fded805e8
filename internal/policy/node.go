package policy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// maxRewritten bounds the text of a file once its aliases are expanded and Rewrite has been over it.
const maxRewritten = 8 << 20

// Node is a value in a YAML file of another format that holds policies, such as Compose.
// Its methods collect faults and carry on, so that one reading finds them all. Err returns them.
type Node struct{ f field }

// ReadForeign parses such a file within a policy's limits. Unlike a policy, it may have merge keys and values of several lines.
func ReadForeign(name string, data []byte) (Node, error) {
	root, err := parseDialect(name, data, true)
	return Node{field{value: root, doc: &document{loader: &loader{}}}}, err
}

// ReadFile reads a file that the user has named, which may be a pipe, as far as ReadForeign takes one.
func ReadFile(name string) ([]byte, error) {
	data, err := readTop(name)
	if err != nil {
		return nil, fileError("check the path of the file", name, err)
	}
	return data, nil
}

// Err joins the faults of the whole file by their lines, and then those of the files that it names.
func (n Node) Err() error {
	lineOf := func(err error) int {
		line := math.MaxInt
		if rest, own := strings.CutPrefix(err.Error(), n.f.pos.file+":"); own {
			_, _ = fmt.Sscanf(rest, "%d:", &line) // it may have none
		}
		return line
	}
	return errors.Join(slices.SortedStableFunc(slices.Values(n.f.doc.loader.errs), func(a, b error) int { return cmp.Compare(lineOf(a), lineOf(b)) })...)
}

// Failf reports a fault at the node's place.
func (n Node) Failf(hint, format string, args ...any) { n.f.failf(hint, format, args...) }

// Fail reports err at the node's place, if there is one, and says whether there was.
func (n Node) Fail(err error) bool { return n.f.fail(err) }

// Where returns the node's file, line and column.
func (n Node) Where() string { return n.f.pos.String() }

// IsNull reports whether the node has no value.
func (n Node) IsNull() bool { return n.f.kind == kindNull }

// IsList reports whether the node is a list.
func (n Node) IsList() bool { return n.f.kind == kindList }

// IsMap reports whether the node is a mapping.
func (n Node) IsMap() bool { return n.f.kind == kindMap }

// Text reads text, a number or a truth value as it is written.
func (n Node) Text() (string, bool) {
	if n.f.kind == kindNumber || n.f.kind == kindBoolean {
		return n.f.text, true
	}
	return n.f.anyText()
}

// Size reads a number of bytes as a policy spells it.
func (n Node) Size() (int64, bool) { return n.f.bytes(1) }

// Duration reads a length of time above zero as a policy spells it.
func (n Node) Duration() (time.Duration, bool) { return n.f.duration() }

// Integer reads a whole number as a policy spells it.
func (n Node) Integer(least, most int) (int, bool) { return n.f.integer(least, most) }

// Each reads a list. Null counts as empty.
func (n Node) Each(read func(Node)) { each(func(f field) { read(Node{f}) })(n.f) }

// Pairs reads a mapping. Null counts as empty.
func (n Node) Pairs(read func(key, value Node)) {
	n.f.pairs(func(key, val field) { read(Node{key}, Node{val}) })
}

// Rewrite returns a copy in which change has had each text that is no key. A text that it
// calls computed becomes a number or a truth value if it looks like one.
func (n Node) Rewrite(change func(at Node, text string) (_ string, computed bool)) Node {
	l := n.f.doc.loader
	var walk func(v *value) *value
	walk = func(v *value) *value {
		next := *v
		if l.rewritten > maxRewritten {
			return &value{kind: kindNull, pos: v.pos}
		}
		if v.kind == kindText {
			var computed bool
			switch next.text, computed = change(Node{field{value: v, doc: n.f.doc}}, v.text); {
			case computed && plainDecimal.MatchString(next.text):
				next.kind = kindNumber
			case computed && (next.text == "true" || next.text == "false"):
				next.kind = kindBoolean
			}
		}
		l.rewritten += len(next.text)
		for _, key := range v.keys {
			l.rewritten += len(key.text)
		}
		if l.rewritten > maxRewritten {
			n.Failf("use fewer aliases or shorter values", "the file holds more than %d MiB once aliases and variables are expanded", maxRewritten>>20)
		}
		next.items = slices.Clone(v.items)
		for i, item := range v.items {
			next.items[i] = walk(item)
		}
		return &next
	}
	return Node{field{walk(n.f.value), n.f.name, n.f.doc}}
}

// Suggest names the choice that word is likely a slip for, or else all the choices.
func Suggest(word string, choices []string) string {
	if strings.Contains(word, ":") {
		return "put a space after the colon"
	}
	return suggest(word, choices)
}

// merge adds to v the keys of YAML's << that it lacks. Of several mappings, the first wins.
func (b *treeBuilder) merge(v *value, merged []*value, taken map[string]int) error {
	for _, m := range merged {
		sources := []*value{m}
		if m.kind == kindList {
			sources = m.items
		}
		for _, source := range sources {
			if source.kind != kindMap {
				return at(v.pos, "", hinted("write <<: *NAME or <<: [*A, *B], with anchors on mappings", "only a mapping can be merged, not %s", source.kind))
			}
			for i, key := range source.keys {
				if _, has := taken[key.text]; !has {
					taken[key.text], v.keys, v.items = key.pos.line, append(v.keys, key), append(v.items, source.items[i])
				}
			}
		}
	}
	return nil
}

// FindPeer returns the first peer or scope's entry within the node that is name in any letter case, or else the node.
func (n Node) FindPeer(name string) Node {
	var find func(v *value, names bool) *value
	find = func(v *value, names bool) *value {
		if names && v.kind == kindText && strings.EqualFold(v.text, name) {
			return v
		}
		for i, item := range v.items {
			within := names && v.kind == kindList || v.kind == kindMap && (v.keys[i].text == "peer" || v.keys[i].text == "scope")
			if found := find(item, within); found != nil {
				return found
			}
		}
		return nil
	}
	return Node{field{cmp.Or(find(n.f.value, false), n.f.value), n.f.name, n.f.doc}}
}

// Null returns a node at the same place that has no value.
func (n Node) Null() Node {
	return Node{field{&value{kind: kindNull, pos: n.f.pos}, n.f.name, n.f.doc}}
}
