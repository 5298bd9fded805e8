// Package mask replaces secret strings in text and in streams.
//
// A stream may break off in the middle of a secret, so its last bytes sometimes wait
// for the next ones. Whoever controls the stream can see that wait. If it depended on
// whether the tail is a true prefix of the secret, they could find the secret one
// byte after another. It therefore depends on the first few bytes alone (the
// trigger) and on the kind of characters after them. For the same reason, the bytes
// after the trigger are compared in constant time.
package mask

import (
	"bytes"
	"crypto/subtle"
	"slices"
	"strings"
	"sync/atomic"
)

// A trigger is a quarter of the string, within these bounds. A longer one gives more
// away; a shorter one holds back more innocent text.
const minTrigger, maxTrigger = 2, 4

// Pair is a string to hide and the string to show for it. Real holds no control
// character but tab.
type Pair struct{ Real, Fake string }

type form struct {
	real, fake []byte
	shared     int  // how many leading bytes real and fake have in common
	trigger    int  // at least shared
	token      bool // real consists of token characters
}

// table is a fixed set of forms.
type table struct {
	forms             []*form // longest first
	shortest, longest int
	resizes           bool
	// starts has a bit for each two bytes that a form can start with, so that one
	// pass finds all forms.
	starts  [1 << 16 / 8]uint8
	byFirst [256][]*form // longest first
}

// Masker replaces a set of strings. The nil Masker replaces nothing.
type Masker struct {
	fixed  *table
	latest func() *Masker // set in place of fixed
}

// Follow returns a Masker that does what the result of latest does, and asks anew
// for each text and each piece of a stream. An open stream thus learns of new strings.
func Follow(latest func() *Masker) *Masker { return &Masker{latest: latest} }

// now returns the table in force, or nil if there is nothing to replace.
func (m *Masker) now() *table {
	for m != nil && m.latest != nil {
		m = m.latest()
	}
	if m == nil {
		return nil
	}
	return m.fixed
}

// With returns a Masker that replaces pairs as well. Where two have the same Real,
// the earlier one counts.
func (m *Masker) With(pairs ...Pair) *Masker {
	if len(pairs) == 0 {
		return m
	}
	if m == nil || m.latest == nil {
		return &Masker{fixed: m.now().with(pairs)}
	}
	type derived struct {
		from *table
		Masker
	}
	var last atomic.Pointer[derived]
	return Follow(func() *Masker {
		d := last.Load()
		if from := m.now(); d == nil || d.from != from {
			d = &derived{from, Masker{fixed: from.with(pairs)}}
			last.Store(d)
		}
		return &d.Masker
	})
}

func (t *table) with(pairs []Pair) *table {
	var forms []*form
	if t != nil {
		forms = slices.Clone(t.forms)
	}
	for _, p := range pairs {
		if p.Real != "" {
			forms = append(forms, newForm(p))
		}
	}
	if len(forms) == 0 {
		return nil
	}
	slices.SortStableFunc(forms, func(a, b *form) int { return len(b.real) - len(a.real) })
	next := &table{longest: len(forms[0].real), shortest: len(forms[len(forms)-1].real)}
	for _, f := range forms {
		alike := &next.byFirst[f.real[0]]
		if slices.ContainsFunc(*alike, func(other *form) bool { return bytes.Equal(other.real, f.real) }) {
			continue
		}
		next.forms, *alike = append(next.forms, f), append(*alike, f)
		first, last := 0, 0xff // the second byte; any, after a form of one byte
		if len(f.real) > 1 {
			first, last = int(f.real[1]), int(f.real[1])
		}
		for second := first; second <= last; second++ {
			pair := int(f.real[0])<<8 | second
			next.starts[pair/8] |= 1 << (pair % 8)
		}
		next.resizes = next.resizes || len(f.real) != len(f.fake)
	}
	return next
}

func newForm(p Pair) *form {
	f := &form{real: []byte(p.Real), fake: []byte(p.Fake)}
	for f.shared < min(len(f.real), len(f.fake)) && f.real[f.shared] == f.fake[f.shared] {
		f.shared++
	}
	f.trigger = min(len(f.real), max(f.shared, minTrigger, min(len(f.real)/4, maxTrigger)))
	f.token = !slices.ContainsFunc(f.real, func(c byte) bool { return !isToken(c) })
	return f
}

func isToken(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || strings.IndexByte("-_.~+/=%", c) >= 0
}

func isText(c byte) bool { return c >= ' ' && c != 0x7f || c == '\t' }

// Resizes reports whether masking can change the length of its input, as things stand.
func (m *Masker) Resizes() bool {
	t := m.now()
	return t != nil && t.resizes
}

// String masks s.
func (m *Masker) String(s string) string {
	t := m.now()
	if t == nil || len(s) < t.shortest {
		return s
	}
	if _, f := t.find([]byte(s), 0); f == nil {
		return s
	}
	out, _ := t.replace(new([]byte), []byte(s), 0, len(s))
	return string(out)
}

// ContainsFold reports whether s holds one of the strings in any letter case.
// It is for header names, whose case does not survive parsing.
func (m *Masker) ContainsFold(s string) bool {
	t := m.now()
	if t == nil || len(s) < t.shortest {
		return false
	}
	lower := bytes.ToLower([]byte(s))
	return slices.ContainsFunc(t.forms, func(f *form) bool {
		return len(s) >= len(f.real) && bytes.Contains(lower, bytes.ToLower(f.real))
	})
}

// find returns the first match from an index on, the longest if several start there.
// If there is none it returns len(in) and nil.
func (t *table) find(in []byte, from int) (int, *form) {
	for i := t.skip(in, from); i < len(in); i = t.skip(in, i+1) {
		rest := in[i:]
		for _, f := range t.byFirst[rest[0]] {
			if last := f.trigger - 1; len(rest) >= len(f.real) && rest[last] == f.real[last] && bytes.HasPrefix(rest, f.real[:last]) &&
				subtle.ConstantTimeCompare(rest[:len(f.real)], f.real) == 1 {
				return i, f
			}
		}
	}
	return len(in), nil
}

// skip passes the indexes, from i on, at which no form can start.
func (t *table) skip(in []byte, i int) int {
	for ; i+1 < len(in); i++ {
		if pair := uint16(in[i])<<8 | uint16(in[i+1]); t.starts[pair/8]&(1<<(pair%8)) != 0 {
			break
		}
	}
	return i
}

// replace returns in[done:limit] with every match that starts before limit replaced,
// and how far it got. The result is in buffer, or is a part of in if nothing matches.
// in[:done] is already out; of a match that began there, as of one that overlaps
// another, the rest is replaced.
func (t *table) replace(buffer *[]byte, in []byte, done, limit int) ([]byte, int) {
	start, f := t.find(in, 0)
	if start >= limit {
		return in[done:max(done, limit)], max(done, limit)
	}
	out := (*buffer)[:0]
	for ; start < limit; start, f = t.find(in, start+1) {
		if end := start + len(f.real); end > done {
			out = append(out, in[done:max(done, start)]...)
			out = append(out, f.fake[min(max(done-start, 0), len(f.fake)):]...)
			done = end
		}
	}
	*buffer = append(out, in[done:max(done, limit)]...)
	return *buffer, max(done, limit)
}

// unfinished looks for matches that the next bytes might complete. The first of them
// starts at keep. Bytes from limit on must not go out yet.
func (t *table) unfinished(in []byte, eager bool) (keep, limit int) {
	keep, limit = len(in), len(in)
	token := true // in[i:] consists of token characters
	for i := len(in) - 1; i >= 0 && len(in)-i < t.longest && isText(in[i]); i-- {
		token = token && isToken(in[i])
		rest := in[i:]
		for _, f := range t.byFirst[rest[0]] {
			if n := min(len(rest), f.trigger); len(rest) >= len(f.real) || f.token && !token || !bytes.Equal(rest[:n], f.real[:n]) {
				continue
			}
			free := f.shared
			if eager {
				free = f.trigger
			}
			if keep = i; len(rest) > free {
				limit = i
			}
		}
	}
	return keep, limit
}
