package evidence

import (
	"encoding/binary"
	"errors"
)

// A block is a series of objects, and an object is a series of fields and a zero byte.
// A field starts with a varint tag, number<<2 | type. A field with a zero value is left out.
const (
	wireNumber = iota // a varint
	wireText          // a varint length and that many bytes
	wireObject        // fields and a zero byte
	wireRepeat        // a varint: where in the block the same text or process was spelt out
)

// maxRepeatBytes is the longest text that a wireRepeat may stand for.
const maxRepeatBytes = 127

var errEncoding = errors.New("its events are not well formed")

func appendTag(b []byte, field, wire uint64) []byte {
	return binary.AppendUvarint(b, field<<2|wire)
}

func appendNumber(b []byte, field, v uint64) []byte {
	if v == 0 {
		return b
	}
	return binary.AppendUvarint(appendTag(b, field, wireNumber), v)
}

func appendFlag(b []byte, field uint64, set bool) []byte {
	if !set {
		return b
	}
	return appendNumber(b, field, 1)
}

func zigzag(v int64) uint64 { return uint64(v<<1) ^ uint64(v>>63) }

// appendOptional writes a zero too: only nil is left out.
func appendOptional(b []byte, field uint64, v *int) []byte {
	if v == nil {
		return b
	}
	return binary.AppendUvarint(appendTag(b, field, wireNumber), zigzag(int64(*v)))
}

func appendText(b []byte, field uint64, s string) []byte {
	if s == "" {
		return b
	}
	return appendList(b, field, s)
}

// appendList repeats the field for each item, empty ones included.
func appendList(b []byte, field uint64, items ...string) []byte {
	for _, s := range items {
		b = append(binary.AppendUvarint(appendTag(b, field, wireText), uint64(len(s))), s...)
	}
	return b
}

// scanner reads fields. After the first error it returns only zeros.
type scanner struct {
	block string // texts are slices of it
	at    int
	wire  uint64 // the type of the field that next returned
	err   error
}

func (s *scanner) fail() {
	s.err, s.at = errEncoding, len(s.block)
}

func (s *scanner) varint() (v uint64) {
	for shift := 0; shift < 64 && s.at < len(s.block); shift += 7 {
		c := s.block[s.at]
		s.at++
		v |= uint64(c&0x7f) << shift
		if c < 0x80 {
			return v
		}
	}
	s.fail()
	return 0
}

// next returns the number of the object's next field, or 0 at its end.
func (s *scanner) next() uint64 {
	tag := s.varint()
	if s.wire = tag & 3; tag>>2 == 0 && tag != 0 {
		s.fail()
	}
	return tag >> 2
}

// fields yields the numbers of an object's fields. The caller reads or skips each.
func (s *scanner) fields(yield func(uint64) bool) {
	s.expect(wireObject)
	for field := s.next(); field != 0; field = s.next() {
		if !yield(field) {
			return
		}
	}
}

func (s *scanner) expect(wire uint64) {
	if s.wire != wire {
		s.fail()
	}
}

func (s *scanner) number() uint64 {
	s.expect(wireNumber)
	return s.varint()
}

func (s *scanner) signed() int64 {
	v := s.number()
	return int64(v>>1) ^ -int64(v&1)
}

func (s *scanner) optional() *int { return new(int(s.signed())) }

func (s *scanner) text() string {
	if s.wire == wireRepeat {
		here := uint64(s.at)
		if at := s.varint(); at < here {
			if n := uint64(s.block[at]); n <= maxRepeatBytes && at+n < here {
				return s.block[at+1 : at+1+n]
			}
		}
		s.fail()
		return ""
	}
	s.expect(wireText)
	n := s.varint()
	if n > uint64(len(s.block)-s.at) {
		s.fail()
		return ""
	}
	s.at += int(n)
	return s.block[s.at-int(n) : s.at]
}

// skip passes over a field that a later release added.
func (s *scanner) skip() {
	for depth := 0; s.err == nil; {
		switch s.wire {
		case wireText:
			s.text()
		case wireObject:
			depth++
		default:
			s.varint()
		}
		for depth > 0 && s.err == nil && s.next() == 0 {
			depth--
		}
		if depth == 0 {
			return
		}
	}
}
