package guestinit

import (
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"syscall"
)

// Message is one order from the warden, or one report to it. Its size is fixed,
// because the warden reads reports from a sandbox that it does not trust.
type Message struct {
	Kind  Kind
	Value int32
}

// Kind says what a Message means.
type Kind int32

// Orders. Their Value is a signal, apart from Start's.
const (
	// Start is followed by Value bytes that encode a Command.
	Start Kind = iota + 1
	SignalCommand
	SignalGroup      // the command's process group
	SignalForeground // whichever job has the terminal; without one, as SignalGroup
	SignalAll
	// Restored comes from a new warden, which is told Started, and Exited if its predecessor was.
	Restored
)

// Reports.
const (
	Started Kind = iota + 101
	// Failed means that the command could not start; Value is the errno.
	Failed
	// Stopped means that the signal Value has suspended the command.
	Stopped
	// Exited means that the command and all else have ended. Value is the
	// command's exit status, 128+N for signal N.
	Exited
)

// Write sends m.
func (m Message) Write(w io.Writer) error {
	_, err := w.Write(m.appendTo(nil))
	return err
}

func (m Message) appendTo(b []byte) []byte {
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(b, uint32(m.Kind)), uint32(m.Value))
}

// ReadMessage receives one message.
func ReadMessage(r io.Reader) (Message, error) {
	var b [8]byte
	_, err := io.ReadFull(r, b[:])
	return Message{Kind(binary.LittleEndian.Uint32(b[:])), int32(binary.LittleEndian.Uint32(b[4:]))}, err
}

// Command is a program for pid 1 to start.
type Command struct {
	Argv, Env []string
	Dir       string
	Umask     uint16
	Stdio     [3]Stream
	// Ignored has bit N set if the program starts with the Inheritable signal N ignored.
	Ignored uint8
}

// Inheritable are the signals that nohup and a script's & leave ignored. A Go program
// cannot tell that of any other.
var Inheritable = []syscall.Signal{syscall.SIGHUP, syscall.SIGINT}

// Stream says what one of a command's standard streams is connected to.
type Stream byte

// The kinds of stream.
const (
	Pipe Stream = iota // pid 1's own stream of that number
	Terminal
	Null
)

// Write sends the order to start c.
func (c *Command) Write(w io.Writer) error {
	b := binary.LittleEndian.AppendUint16(nil, c.Umask)
	b = append(b, byte(c.Stdio[0]), byte(c.Stdio[1]), byte(c.Stdio[2]), c.Ignored)
	b = binary.LittleEndian.AppendUint32(b, uint32(len(c.Argv)))
	texts := append(append([]string{c.Dir}, c.Argv...), c.Env...)
	for _, text := range texts {
		if strings.Contains(text, "\x00") {
			return errors.New("an argument or a variable holds a NUL byte")
		}
	}
	b = append(b, strings.Join(texts, "\x00")...)
	_, err := w.Write(append(Message{Start, int32(len(b))}.appendTo(nil), b...))
	return err
}

func decodeCommand(b []byte) (*Command, error) {
	const fixed = 10
	if len(b) > fixed {
		argc, texts := uint64(binary.LittleEndian.Uint32(b[6:])), strings.Split(string(b[fixed:]), "\x00")
		if argc > 0 && argc < uint64(len(texts)) {
			return &Command{
				Umask:   binary.LittleEndian.Uint16(b),
				Stdio:   [3]Stream{Stream(b[2]), Stream(b[3]), Stream(b[4])},
				Ignored: b[5],
				Dir:     texts[0], Argv: texts[1 : 1+argc], Env: texts[1+argc:],
			}, nil
		}
	}
	return nil, errors.New("malformed command")
}
