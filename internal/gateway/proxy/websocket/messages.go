package websocket

import (
	"bufio"
	"crypto/rand"
	"errors"
	"io"
	"slices"
)

// readStep is how much of a message is read before there must be room for more.
const readStep = 64 << 10

// Message is a whole message, or a control frame.
type Message struct {
	Opcode  byte
	Payload []byte
}

// Text returns a text message.
func Text(payload []byte) Message { return Message{1, payload} }

// PolicyViolation is the frame that closes a connection for what was said on it.
func PolicyViolation() Message { return Message{opClose, []byte{1008 >> 8, 1008 & 0xff}} }

// Control reports whether m is a control frame.
func (m Message) Control() bool { return m.Opcode >= opClose }

// Frame returns m as one frame.
func (m Message) Frame(fromClient bool) []byte {
	payload := m.Payload
	if m.Control() { // masking may have made it longer
		payload = payload[:min(len(payload), maxControl)]
	}
	framed := withHead(append(make([]byte, 0, len(payload)+maxHead), payload...), finalBit|m.Opcode)
	if !fromClient {
		return framed
	}
	var key [4]byte
	_, _ = rand.Read(key[:]) // never fails
	head := len(framed) - len(payload)
	framed[1] |= maskBit
	toggle(framed[head:], key[:])
	return slices.Insert(framed, head, key[:]...)
}

func toggle(payload, key []byte) {
	for i := range payload {
		payload[i] ^= key[i&3]
	}
}

// Messages gives handle each of one side's messages, which it may keep, until src ends. Room is asked before
// a message grows to a size, and told 0 after it. No extension may be in use.
func Messages(src *bufio.Reader, fromClient bool, room func(size int) bool, handle func(Message) error) error {
	r := frames{src: src, fromClient: fromClient}
	var data Message
	for {
		f, err := r.next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		m := &data
		if f.control() {
			m = new(Message)
		}
		if f.opcode() != opContinuation {
			m.Opcode = f.opcode()
		}
		start := len(m.Payload)
		for left := f.length; left > 0; {
			have, step := len(m.Payload), int(min(left, readStep))
			if !f.control() && !room(have+step) {
				return Error("a message is too long to be read")
			}
			m.Payload = slices.Grow(m.Payload, step)[:have+step]
			if _, err := io.ReadFull(src, m.Payload[have:]); err != nil {
				return unexpected(err)
			}
			left -= int64(step)
		}
		if fromClient {
			toggle(m.Payload[start:], f.raw[len(f.raw)-4:])
		}
		if f.final() {
			if err := handle(*m); err != nil {
				return err
			}
			if *m = (Message{}); !f.control() {
				room(0)
			}
		}
	}
}
