package websocket

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
)

const (
	finalBit, reservedBits, opcodeBits = 0x80, 0x70, 0x0f // of a frame's first byte
	maskBit                            = 0x80             // of its second

	opContinuation, opBinary, opClose, opPong = 0, 2, 8, 10

	maxControl = 125 // bytes in a control frame
	maxHead    = 14
)

// Error says how a frame breaks the protocol. It quotes nothing of the frame.
type Error string

func (e Error) Error() string { return string(e) }

// frame is the head of a frame.
type frame struct {
	first  byte
	length int64
	raw    []byte // valid until the next frame is read
}

func (f frame) opcode() byte  { return f.first & opcodeBits }
func (f frame) final() bool   { return f.first&finalBit != 0 }
func (f frame) control() bool { return f.opcode() >= opClose }

// frames reads the heads of one side's frames. Its caller takes each payload from src.
type frames struct {
	src        *bufio.Reader
	fromClient bool
	extended   bool // an extension gives the reserved bits a meaning
	inMessage  bool
	head       [maxHead]byte
}

// next returns io.EOF if the stream ends between frames.
func (r *frames) next() (frame, error) {
	if _, err := io.ReadFull(r.src, r.head[:2]); err != nil {
		return frame{}, err
	}
	f := frame{first: r.head[0], length: int64(r.head[1] &^ maskBit)}
	switch op := f.opcode(); {
	case op > opBinary && op < opClose || op > opPong:
		return f, Error("a frame has an unknown opcode")
	case f.first&reservedBits != 0 && !r.extended:
		return f, Error("a frame has a reserved bit set")
	case (r.head[1]&maskBit != 0) != r.fromClient:
		return f, Error("a frame's mask bit is wrong for its sender")
	case f.control() && (!f.final() || f.length > maxControl):
		return f, Error("a control frame is fragmented or too long")
	case !f.control() && (op == opContinuation) != r.inMessage:
		return f, Error("the fragments of a message are out of order")
	case !f.control():
		r.inMessage = !f.final()
	}
	size := 2
	switch f.length {
	case 126:
		size += 2
	case 127:
		size += 8
	}
	if r.fromClient {
		size += 4
	}
	f.raw = r.head[:size]
	if _, err := io.ReadFull(r.src, f.raw[2:]); err != nil {
		return f, unexpected(err)
	}
	switch f.length {
	case 126:
		f.length = int64(binary.BigEndian.Uint16(f.raw[2:]))
	case 127:
		length := binary.BigEndian.Uint64(f.raw[2:])
		if length > math.MaxInt64 {
			return f, Error("a frame's length is out of range")
		}
		f.length = int64(length)
	}
	return f, nil
}

func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// Copy relays one side's frames unchanged, until src ends or a frame is not valid.
// Extended says that the handshake agreed on an extension.
func Copy(dst io.Writer, src *bufio.Reader, fromClient, extended bool) error {
	r := frames{src: src, fromClient: fromClient, extended: extended}
	buf := make([]byte, 32<<10)
	for {
		f, err := r.next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		// The head goes out with the first bytes of the payload.
		for held, left := copy(buf, f.raw), f.length; held > 0 || left > 0; held = 0 {
			var n int
			if left > 0 {
				if n, err = src.Read(buf[held : held+int(min(left, int64(len(buf)-held)))]); n == 0 && err != nil {
					return unexpected(err)
				}
			}
			if _, err := dst.Write(buf[:held+n]); err != nil {
				return err
			}
			left -= int64(n)
		}
	}
}
