package agent

import (
	"bytes"
	"encoding/json"
	"fmt"
	"iter"
	"strconv"
	"strings"
)

const (
	maxMembers = 1024    // of an object that is part of a protocol
	maxValues  = 1 << 16 // that are decoded, at about valueBytes each
	valueBytes = 128
	maxDepth   = 64 // of what is walked or decoded
	space      = " \t\r\n"
	bom        = "\xef\xbb\xbf"
)

// value is a part of a valid JSON text, or nothing. It is cut up only as far as it is looked at, so
// it costs little beyond the text. A look that two parsers might answer differently sets doubt.
type value struct {
	raw   []byte
	doubt *string // shared by the whole text
}

func parse(text []byte) (value, bool) {
	text = bytes.Trim(bytes.TrimPrefix(text, []byte(bom)), space)
	if !json.Valid(text) {
		return value{doubt: new(string)}, false
	}
	return value{text, new(string)}, true
}

func (v value) doubtf(format string, args ...any) {
	if *v.doubt == "" {
		*v.doubt = fmt.Sprintf(format, args...)
	}
}

func (v value) is(first byte) bool { return len(v.raw) > 0 && v.raw[0] == first }
func (v value) present() bool      { return len(v.raw) > 0 && !v.is('n') }

// parts yields the elements of an array, or the keys and values of an object in turn.
func (v value) parts(yield func(value) bool) {
	for rest := v.raw[1 : len(v.raw)-1]; ; {
		if rest = bytes.TrimLeft(rest, space+",:"); len(rest) == 0 {
			return
		}
		size := bytes.IndexAny(rest[:1], `"[{`)
		if size == 0 {
			size, _ = new(nesting).scan(rest)
		} else if size = bytes.IndexAny(rest, space+","); size < 0 {
			size = len(rest)
		}
		if !yield(value{rest[:size], v.doubt}) {
			return
		}
		rest = rest[size:]
	}
}

// items yields the elements of an array. Anything else stands for a list of itself, as lenient servers have it.
func (v value) items() iter.Seq[value] {
	return func(yield func(value) bool) {
		if v.is('[') {
			v.parts(yield)
		} else if v.present() {
			yield(v)
		}
	}
}

// text returns a string's content, and "" for anything else.
func (v value) text() (s string) {
	if !v.is('"') {
		return ""
	}
	if bytes.IndexByte(v.raw, '\\') < 0 {
		return strings.ToValidUTF8(string(v.raw[1:len(v.raw)-1]), "\ufffd")
	}
	_ = json.Unmarshal(v.raw, &s) // it is valid
	return s
}

// count returns a number of tokens, capped so that sums cannot overflow.
func (v value) count() uint64 {
	n, _ := strconv.ParseFloat(string(v.raw[:min(len(v.raw), 32)]), 64) // 0 for anything else
	return uint64(min(max(n, 0), 1<<40))
}

type member struct {
	name, folded string
	key, value   value
}

// object is a value's members; anything but an object has none.
type object struct {
	value
	members []member
}

func (v value) object() object {
	o := object{value: v}
	if !v.is('{') {
		return o
	}
	var key value
	for part := range v.parts {
		if key.raw == nil {
			key = part
			continue
		}
		if len(o.members) == maxMembers {
			v.doubtf("an object has more than %d keys", maxMembers)
			break
		}
		name := key.text()
		o.members, key = append(o.members, member{name, fold(name), key, part}), value{}
	}
	return o
}

// fold reduces a name to what the most lenient of parsers would make of it.
func fold(name string) string {
	name, _, _ = strings.Cut(name, "\x00")
	return strings.Map(func(r rune) rune {
		switch {
		case 'a' <= r && r <= 'z' || '0' <= r && r <= '9':
			return r
		case 'A' <= r && r <= 'Z':
			return r - 'A' + 'a'
		case r == '\u212a':
			return 'k'
		case r == '\u017f':
			return 's'
		case r == '\u0130' || r == '\u0131':
			return 'i'
		}
		return -1
	}, name)
}

// has reports whether any parser could find one of the names.
func (o object) has(names ...string) bool {
	for _, name := range names {
		name = fold(name)
		for _, m := range o.members {
			if m.folded == name {
				return true
			}
		}
	}
	return false
}

func (o object) get(name string) value {
	found, folded := value{doubt: o.doubt}, fold(name)
	for _, m := range o.members {
		if m.folded != folded {
			continue
		}
		if m.name != name {
			o.doubtf("the key %.40q may or may not be taken for %q", m.name, name)
		} else if found.raw != nil {
			o.doubtf("the key %q is there twice", name)
		}
		found = m.value
	}
	return found
}

func (o object) child(name string) object { return o.get(name).object() }

// word returns a member that must be a string, if it is there.
func (o object) word(name string) string {
	v := o.get(name)
	if v.present() && !v.is('"') {
		o.doubtf("%q is not a string", name)
	}
	return v.text()
}

// flag returns a member that must be a boolean, if it is there.
func (o object) flag(name string) bool {
	v := o.get(name)
	if v.present() && !v.is('t') && !v.is('f') {
		o.doubtf("%q is neither true nor false", name)
	}
	return v.is('t')
}

// with returns the object's text with one member set.
func (o object) with(name string, raw []byte) []byte {
	text := append(make([]byte, 0, len(o.raw)+len(name)+len(raw)+8), '{')
	for _, m := range o.members {
		if m.name != name {
			text = append(append(append(append(text, m.key.raw...), ':'), m.value.raw...), ',')
		}
	}
	return fmt.Appendf(text, "%q:%s}", name, raw)
}

// decode returns v as Rego takes it. At the top, where a server binds keys to its parameters,
// they must differ in more than letter case.
func (v value) decode(depth int, values *int) any {
	switch *values++; {
	case *values > maxValues:
		v.doubtf("it has more than %d values", maxValues)
	case depth > maxDepth:
		v.doubtf("it nests more than %d deep", maxDepth)
	case v.is('{'):
		members, seen := map[string]any{}, map[string]bool{}
		var key value
		for part := range v.parts {
			if key.raw == nil {
				key = part
				continue
			}
			name := key.text()
			alike := name
			if depth == 0 {
				alike = strings.ToLower(strings.ToUpper(name))
			}
			if seen[alike] {
				v.doubtf("the key %.40q is there twice", name)
			}
			members[name], seen[alike], key = part.decode(depth+1, values), true, value{}
			if *values > maxValues {
				break
			}
		}
		return members
	case v.is('['):
		list := []any{}
		for item := range v.parts {
			if list = append(list, item.decode(depth+1, values)); *values > maxValues {
				break
			}
		}
		return list
	case v.is('"'):
		return v.text()
	case v.is('t') || v.is('f'):
		return v.is('t')
	case v.present():
		return json.Number(v.raw)
	}
	return nil
}

// nesting finds the end of a string, an array or an object that comes in pieces.
type nesting struct {
	depth           int
	quoted, escaped bool
}

// scan returns how much of p belongs to the value, and whether that ends it.
func (n *nesting) scan(p []byte) (size int, closed bool) {
	for i := 0; i < len(p); i++ {
		if n.quoted && !n.escaped {
			i += n.skipText(p[i:])
			if i == len(p) {
				break
			}
		}
		switch c := p[i]; {
		case n.escaped:
			n.escaped = false
		case c == '"':
			if n.quoted = !n.quoted; !n.quoted && n.depth == 0 {
				return i + 1, true
			}
		case c == '{' || c == '[':
			n.depth++
		case c == '}' || c == ']':
			if n.depth--; n.depth == 0 {
				return i + 1, true
			}
		}
	}
	return len(p), false
}

// skipText returns the length of the text before the next quote, and notes whether that is escaped.
func (n *nesting) skipText(p []byte) int {
	end := bytes.IndexByte(p, '"')
	if end < 0 {
		end = len(p)
	}
	for i := end - 1; i >= 0 && p[i] == '\\'; i-- {
		n.escaped = !n.escaped
	}
	return end
}
