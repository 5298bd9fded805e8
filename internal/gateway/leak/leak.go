// Package leak finds credentials in what a sandbox sends: text that has the shape of one, and the
// values of decoys. It reports what kind it found, never the text.
package leak

import (
	"bytes"
	"encoding/base64"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	// Shortest is the length below which text holds nothing to find.
	Shortest = needleBytes
	// needleBytes of a decoy, from either end, give it away. One of the two survives a line break.
	needleBytes = 12
	// reach is the most that a match spans.
	reach = 256
)

// Match is a credential that has been found.
type Match struct {
	Class event.SecretClass
	Name  string
}

// pattern is a fixed start, and a test of what follows it.
type pattern struct {
	Match
	anchor []byte
	shape  *shape // nil for a decoy, whose anchor says all
}

// Scanner is safe for concurrent use.
type Scanner struct {
	starts   [1 << 16 / 8]byte // a bit for the first two bytes of each anchor
	patterns map[uint16][]pattern
	harmless func(text []byte) bool
}

// New returns a Scanner. Decoys maps the random part of each decoy's values to its name.
// Harmless says whether text that has the shape of a credential is known to be none.
func New(decoys map[string]string, harmless func(text []byte) bool) *Scanner {
	s := &Scanner{patterns: map[uint16][]pattern{}, harmless: harmless}
	for i := range shapes {
		for _, anchor := range shapes[i].anchors {
			s.add(pattern{Match{event.ClassShape, shapes[i].name}, []byte(anchor), &shapes[i]})
		}
	}
	for value, name := range decoys {
		found := Match{event.ClassDecoy, name}
		for _, needle := range []string{value[:needleBytes+2], value[len(value)-needleBytes-2:]} {
			s.add(pattern{Match: found, anchor: []byte(needle)})
			for skip := range 3 { // base64 spells a text in one of three ways, by where it starts
				s.add(pattern{Match: found, anchor: base64.StdEncoding.AppendEncode(nil, []byte(needle[skip:skip+needleBytes]))})
			}
		}
	}
	return s
}

func (s *Scanner) add(p pattern) {
	start := uint16(p.anchor[0])<<8 | uint16(p.anchor[1])
	s.starts[start>>3] |= 1 << (start & 7)
	s.patterns[start] = append(s.patterns[start], p)
}

// Scan reports each credential in a whole text.
func (s *Scanner) Scan(text []byte, report func(Match)) { s.scan(text, 0, len(text), true, report) }

// scan looks at the matches that start in text[from:to]. It returns where the first one
// starts that only more text can decide, or len(text).
func (s *Scanner) scan(text []byte, from, to int, last bool, report func(Match)) (undecided int) {
	undecided = len(text)
	for i := from; i < min(to, len(text)-1); i++ {
		start := uint16(text[i])<<8 | uint16(text[i+1])
		if s.starts[start>>3]&(1<<(start&7)) == 0 {
			continue
		}
		for _, p := range s.patterns[start] {
			switch {
			case !bytes.HasPrefix(text[i:], p.anchor):
			case p.shape == nil:
				report(p.Match)
			case p.shape.rest != nil && !startsWord(text, i):
			default:
				candidate := text[i:min(len(text), i+reach)]
				if size, open := p.shape.match(candidate, len(p.anchor)); size > 0 && !s.harmless(candidate[:size]) {
					report(p.Match)
				} else if size == 0 && open && !last && len(candidate) < reach {
					undecided = min(undecided, i)
				}
			}
		}
	}
	return undecided
}

// startsWord passes over an anchor within a longer run, as in base64. An escape such as \n or %20 ends a run.
func startsWord(text []byte, i int) bool {
	return i == 0 || !isAlphanumeric(text[i-1]) && text[i-1] != '+' || i >= 2 && text[i-2] == '\\' || i >= 3 && text[i-3] == '%'
}

// Stream is a Scanner's place in a text that comes in parts. The zero Stream is at the start.
type Stream struct {
	tail []byte // the end of what has come
	cut  bool   // the text began before it
}

// context is how far startsWord looks back.
const context = 3

// Next reports each credential that ends in part, and may repeat one that ended shortly before it.
// It returns how many bytes at the end of the text so far may be the start of one.
func (s *Scanner) Next(stream *Stream, part []byte, last bool, report func(Match)) (undecided int) {
	from, kept := 0, len(stream.tail)
	if stream.cut {
		from = context
	}
	// Only the seam is copied. Matches that start further on have their context within part.
	seam := append(stream.tail, part[:min(len(part), reach+context)]...)
	if len(part) <= reach+context {
		undecided = len(seam) - s.scan(seam, from, len(seam), last, report)
	} else {
		s.scan(seam, from, kept+context, true, report)
		undecided = len(part) - s.scan(part, context, len(part), last, report)
		seam = append(seam[:0], part[len(part)-reach-context-1:]...)
	}
	if extra := len(seam) - reach - context; extra > 0 {
		seam, stream.cut = seam[:copy(seam, seam[extra:])], true
	}
	stream.tail = seam
	return undecided
}
