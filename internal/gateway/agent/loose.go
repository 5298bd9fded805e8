package agent

import (
	"bytes"
	"io"
	"strings"
)

// filler may stand before the first character of JSON in any Unicode encoding.
const filler = space + "\x00\xfe\xff" + bom

// MayBeJSON reports whether some parser could take a body that starts so for an object or an array.
func MayBeJSON(start []byte) bool {
	if bytes.HasPrefix(start, []byte{0, 0, 0, 0}) { // in no encoding; it is how gRPC begins
		return false
	}
	first, found := firstByte(start)
	return !found || first == '{' || first == '[' || first == '/' // a comment
}

func firstByte(p []byte) (first byte, found bool) {
	for _, c := range p {
		if strings.IndexByte(filler, c) < 0 {
			return c, true
		}
	}
	return 0, false
}

// finder looks for a quoted word in text that cannot be parsed, however it is encoded, escaped or capitalised.
type finder struct {
	word    string // in lower case, with its quotes
	matched int
	escaped bool
	digits  int // that the escape still takes
	code    int
}

func mentions(text []byte, word string) bool { return (&finder{word: `"` + word + `"`}).find(text) }

func (f *finder) find(p []byte) bool {
	for _, b := range p {
		c := int(b)
		switch {
		case b == 0:
			continue
		case f.digits > 0:
			f.code = f.code<<4 | strings.IndexByte("0123456789abcdef", b|0x20)&15
			if f.digits--; f.digits > 0 {
				continue
			}
			c = f.code
		case f.escaped && (b == 'u' || b == 'x'):
			if f.escaped, f.code, f.digits = false, 0, 4; b == 'x' {
				f.digits = 2
			}
			continue
		case f.escaped:
			if f.escaped = false; b == '"' { // within a string, so no edge of one
				c = '\\'
			}
		case b == '\\':
			f.escaped = true
			continue
		case b == '\'':
			c = '"'
		}
		if 'A' <= c && c <= 'Z' {
			c += 'a' - 'A'
		}
		if c != int(f.word[f.matched]) {
			f.matched = 0
		}
		if c == int(f.word[f.matched]) {
			if f.matched++; f.matched == len(f.word) {
				f.matched = 0
				return true
			}
		}
	}
	return false
}

// Tripwire passes on a body that cannot be held until it is judged. If that turns out to be
// JSON with an MCP tool call, Tripwire calls trip and fails, before the call has passed whole.
func Tripwire(body io.Reader, trip func(*Denial)) io.Reader {
	return &tripwire{body: body, trip: trip, finder: finder{word: `"` + toolsCall + `"`}}
}

type tripwire struct {
	body         io.Reader
	trip         func(*Denial)
	finder       finder
	begun, other bool
	err          error
}

func (t *tripwire) Read(p []byte) (int, error) {
	if t.err != nil {
		return 0, t.err
	}
	n, err := t.body.Read(p)
	if !t.begun {
		_, t.begun = firstByte(p[:n])
		t.other = !MayBeJSON(p[:n])
	}
	if !t.other && t.finder.find(p[:n]) {
		d := unjudged("the body holds an MCP tool call, and is too long or too oddly labelled to be read ahead")
		t.err = d
		t.trip(d)
		return 0, d
	}
	return n, err
}

func blank(p []byte) bool { return len(bytes.TrimLeft(p, space)) == 0 }
