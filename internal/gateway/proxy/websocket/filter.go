package websocket

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"
)

// MaxFrame is the size, give or take one read, at which Filter cuts a frame into fragments.
const MaxFrame = 256 << 10

// Filter relays a server's frames, and passes each message through filter as one stream,
// whatever its fragments. A frame is sent on as soon as it has come in full, less what
// filter still holds. No extension may be in use.
func Filter(dst io.Writer, src *bufio.Reader, filter func(dst io.Writer, src io.Reader) error) error {
	m := &message{frames: frames{src: src}, dst: dst, filter: filter}
	for {
		err := m.nextData()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		m.opcode = m.frame.opcode()
		if err := filter(m, m); err != nil {
			return err
		}
		if err := m.send(finalBit); err != nil {
			return err
		}
		if cap(m.out) > 32<<10 {
			m.out = nil // an idle tunnel holds little
		}
	}
}

// message reads the payload of the current message, and frames what is written to it.
type message struct {
	frames
	dst    io.Writer
	filter func(io.Writer, io.Reader) error
	frame  frame  // its length counts down
	opcode byte   // of the next frame to send
	out    []byte // filtered, and not yet sent
}

// nextData moves to the next data frame, and relays the control frames before it.
func (m *message) nextData() (err error) {
	for {
		if m.frame, err = m.next(); err != nil || !m.frame.control() {
			return err
		}
		payload := make([]byte, m.frame.length)
		if _, err := io.ReadFull(m.src, payload); err != nil {
			return unexpected(err)
		}
		var filtered bytes.Buffer
		if err := m.filter(&filtered, bytes.NewReader(payload)); err != nil {
			return err
		}
		if payload = filtered.Bytes(); len(payload) > maxControl {
			if payload = payload[:maxControl]; m.frame.opcode() == opClose { // a status, then text
				payload = append(payload[:2], bytes.ToValidUTF8(payload[2:], nil)...)
			}
		}
		if _, err := m.dst.Write(withHead(payload, m.frame.first)); err != nil {
			return err
		}
	}
}

func (m *message) Read(p []byte) (int, error) {
	for m.frame.length == 0 {
		if m.frame.final() {
			return 0, io.EOF
		}
		if len(m.out) > 0 {
			if err := m.send(0); err != nil {
				return 0, err
			}
		}
		if err := m.nextData(); err != nil {
			return 0, unexpected(err)
		}
	}
	n, err := m.src.Read(p[:min(int64(len(p)), m.frame.length)])
	if m.frame.length -= int64(n); m.frame.length == 0 && m.frame.final() {
		return n, io.EOF
	}
	return n, unexpected(err)
}

func (m *message) Write(p []byte) (int, error) {
	if len(m.out) >= MaxFrame {
		if err := m.send(0); err != nil {
			return 0, err
		}
	}
	m.out = append(m.out, p...)
	return len(p), nil
}

func (m *message) send(final byte) error {
	framed := withHead(m.out, final|m.opcode)
	m.out, m.opcode = framed[:0], opContinuation
	_, err := m.dst.Write(framed)
	return err
}

// withHead makes payload a server's frame, in place if there is room.
func withHead(payload []byte, first byte) []byte {
	head := append(make([]byte, 0, maxHead), first)
	switch n := len(payload); {
	case n <= maxControl:
		head = append(head, byte(n))
	case n <= math.MaxUint16:
		head = binary.BigEndian.AppendUint16(append(head, 126), uint16(n))
	default:
		head = binary.BigEndian.AppendUint64(append(head, 127), uint64(n))
	}
	return slices.Insert(payload, 0, head...)
}
