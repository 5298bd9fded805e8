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
	"io"
	"slices"
	"strings"
	"sync"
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

// Masker replaces a fixed set of strings. The nil Masker replaces nothing.
type Masker struct {
	forms   []form // longest first
	resizes bool
	// starts has a bit for each two bytes that a form can start with, so that one
	// pass finds all forms.
	starts [1 << 16 / 8]uint8
}

// With returns a Masker that replaces pairs as well. Where two have the same Real,
// the earlier one counts.
func (m *Masker) With(pairs ...Pair) *Masker {
	if len(pairs) == 0 {
		return m
	}
	next := new(Masker)
	if m != nil {
		*next = *m
		next.forms = slices.Clone(m.forms)
	}
	for _, p := range pairs {
		if p.Real == "" || slices.ContainsFunc(next.forms, func(f form) bool { return string(f.real) == p.Real }) {
			continue
		}
		f := form{real: []byte(p.Real), fake: []byte(p.Fake)}
		for f.shared < min(len(f.real), len(f.fake)) && f.real[f.shared] == f.fake[f.shared] {
			f.shared++
		}
		f.trigger = min(len(f.real), max(f.shared, minTrigger, min(len(f.real)/4, maxTrigger)))
		f.token = !slices.ContainsFunc(f.real, func(c byte) bool { return !isToken(c) })
		next.forms = append(next.forms, f)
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
	slices.SortStableFunc(next.forms, func(a, b form) int { return len(b.real) - len(a.real) })
	return next
}

func isToken(c byte) bool {
	return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || strings.IndexByte("-_.~+/=%", c) >= 0
}

func isText(c byte) bool { return c >= ' ' && c != 0x7f || c == '\t' }

// Resizes reports whether masking can change the length of its input.
func (m *Masker) Resizes() bool { return m != nil && m.resizes }

// String masks s.
func (m *Masker) String(s string) string {
	if m == nil {
		return s
	}
	if _, f := m.find([]byte(s), 0); f == nil {
		return s
	}
	out, _ := m.replace(nil, []byte(s), 0, len(s))
	return string(out)
}

// ContainsFold reports whether s holds one of the strings in any letter case.
// It is for header names, whose case does not survive parsing.
func (m *Masker) ContainsFold(s string) bool {
	return m != nil && slices.ContainsFunc(m.forms, func(f form) bool {
		return len(s) >= len(f.real) && bytes.Contains(bytes.ToLower([]byte(s)), bytes.ToLower(f.real))
	})
}

// find returns the first match from an index on, the longest if several start there.
// If there is none it returns len(in) and nil.
func (m *Masker) find(in []byte, from int) (int, *form) {
	for i := m.skip(in, from); i < len(in); i = m.skip(in, i+1) {
		for j := range m.forms {
			f := &m.forms[j]
			if rest := in[i:]; rest[0] == f.real[0] && len(rest) >= len(f.real) && bytes.HasPrefix(rest, f.real[:f.trigger]) &&
				subtle.ConstantTimeCompare(rest[:len(f.real)], f.real) == 1 {
				return i, f
			}
		}
	}
	return len(in), nil
}

// skip passes the indexes, from i on, at which no form can start.
func (m *Masker) skip(in []byte, i int) int {
	for ; i+1 < len(in); i++ {
		if pair := uint16(in[i])<<8 | uint16(in[i+1]); m.starts[pair/8]&(1<<(pair%8)) != 0 {
			break
		}
	}
	return i
}

// replace appends in[done:limit] to out, with every match that starts before limit
// replaced, and returns how far it got. in[:done] is already out; of a match that
// began there, as of one that overlaps another, the rest is replaced.
func (m *Masker) replace(out, in []byte, done, limit int) ([]byte, int) {
	for start, f := m.find(in, 0); start < limit; start, f = m.find(in, start+1) {
		if end := start + len(f.real); end > done {
			out = append(out, in[done:max(done, start)]...)
			out = append(out, f.fake[min(max(done-start, 0), len(f.fake)):]...)
			done = end
		}
	}
	return append(out, in[done:max(done, limit)]...), max(done, limit)
}

// unfinished looks for matches that the next bytes might complete. The first of them
// starts at keep. Bytes from limit on must not go out yet.
func (m *Masker) unfinished(in []byte, eager bool) (keep, limit int) {
	keep, limit = len(in), len(in)
	for _, f := range m.forms {
		free, fits := f.shared, isText
		if eager {
			free = f.trigger
		}
		if f.token {
			fits = isToken
		}
		for i := len(in) - 1; i >= 0 && len(in)-i < len(f.real) && fits(in[i]); i-- {
			if n := min(len(in)-i, f.trigger); bytes.Equal(in[i:i+n], f.real[:n]) {
				keep = min(keep, i)
				if len(in)-i > free {
					limit = min(limit, i)
				}
			}
		}
	}
	return keep, limit
}

const chunkSize = 32 << 10

var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// Copy masks src into dst, writing after each read. If src fails, bytes that were
// waiting are dropped.
//
// Set eager for a protocol whose messages can end in any byte and whose sender then
// waits for a reply. No tail as short as a trigger waits then; the price is that a
// secret cut just there keeps those first bytes.
func (m *Masker) Copy(dst io.Writer, src io.Reader, eager bool) error {
	chunk := chunks.Get().(*[chunkSize]byte)
	defer chunks.Put(chunk)
	var tail, out []byte // the end of the input so far, and the output's buffer
	var done int         // how much of tail is out already
	for {
		n, err := src.Read(chunk[:])
		if err != nil && err != io.EOF && n == 0 {
			return err
		}
		ready := chunk[:n]
		if m != nil && len(m.forms) > 0 {
			in := ready
			if len(tail) > 0 {
				tail = append(tail, in...)
				in = tail
			}
			keep, limit := len(in), len(in)
			if err != io.EOF {
				keep, limit = m.unfinished(in, eager)
			}
			out, done = m.replace(out[:0], in, done, limit)
			ready, tail, done = out, append(tail[:0], in[keep:]...), done-keep
		}
		if len(ready) > 0 {
			if _, err := dst.Write(ready); err != nil {
				return err
			}
		}
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}
