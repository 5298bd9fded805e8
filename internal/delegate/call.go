package delegate

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
)

// RequestTimeout is how long a workload has to send its request.
const RequestTimeout = 30 * time.Second

// linger is how long a workload has to read a refusal. Nothing else bounds how many of them it leaves open.
const linger = 5 * time.Second

// RuleHeader names, in a refusal, the rule that it is by.
const RuleHeader = "Zariba-Rule"

// Call is one connection from a workload, with one request. Its steps are Read, then Refuse, Acknowledge
// or Accept and End, and last Close. To close the connection ends whichever is under way.
type Call struct {
	conn   net.Conn
	limit  io.LimitedReader
	reader *bufio.Reader
	framed bool

	// Gone ends when the workload closes the connection, or breaks the protocol.
	Gone context.Context
	gone context.CancelFunc
	// Signals delivers those for the child. One that finds it full is dropped.
	Signals chan syscall.Signal

	writing sync.Mutex // keeps frames and lines whole

	mu       sync.Mutex
	input    bytes.Buffer // that has not been taken
	owed     int          // bytes that have come, and have not been credited
	inputEnd bool
	unread   bool      // nothing will take any more input
	arrived  sync.Cond // input has changed
}

// NewCall takes over conn.
func NewCall(conn net.Conn) *Call {
	c := &Call{conn: conn, limit: io.LimitedReader{R: conn}, Signals: make(chan syscall.Signal, 16)}
	c.reader, c.arrived.L = bufio.NewReader(&c.limit), &c.mu
	c.Gone, c.gone = context.WithCancel(context.Background())
	return c
}

// Read returns the request, or io.EOF if nothing was sent. Any other error is fit to be told to the workload.
func (c *Call) Read() (r *Request, err error) {
	_ = c.conn.SetDeadline(time.Now().Add(RequestTimeout)) // if it is closed, the read says so
	c.limit.N = 1
	if _, err = c.reader.Peek(1); err != nil {
		c.gone()
		return nil, io.EOF
	}
	r, err = readRequest(c.reader, &c.limit, func() { c.write([]byte("HTTP/1.1 100 Continue\r\n\r\n")) })
	if c.limit.N = math.MaxInt64; err == nil {
		_ = c.conn.SetDeadline(time.Time{})
		c.framed, c.inputEnd = r.framed, !r.framed
		c.input.WriteString(r.stdin)
	}
	go c.listen()
	return r, err
}

// listen never waits for the child, so a signal or the end of the connection is seen behind any amount of input.
func (c *Call) listen() {
	defer c.gone()
	defer c.take(nil)
	if !c.framed {
		_, _ = io.Copy(io.Discard, c.reader) // however it ends, the workload has gone
		return
	}
	for {
		f, err := guestinit.ReadFrame(c.reader, guestinit.MaxData)
		switch signal := syscall.Signal(f.Value); {
		case err != nil:
			return
		case f.Kind == guestinit.Input && c.take(f.Data):
		case f.Kind == guestinit.SignalJob && carried(signal):
			c.Signal(signal)
		default:
			return
		}
	}
}

// Signal puts a signal into Signals.
func (c *Call) Signal(s syscall.Signal) {
	select {
	case c.Signals <- s:
	default:
	}
}

// take reports whether data is within the window. No data ends the input.
func (c *Call) take(data []byte) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.arrived.Signal()
	if len(data) == 0 {
		c.inputEnd = true
		return true
	}
	if c.owed += len(data); c.inputEnd || c.owed > guestinit.Window {
		return false
	}
	if !c.unread {
		c.input.Write(data)
	}
	return true
}

// dropInput lets go of the input and of all that follows, however long the connection stays open.
func (c *Call) dropInput() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.input, c.unread = bytes.Buffer{}, true
}

// Feed writes the workload's input to the child until either ends.
func (c *Call) Feed(child io.Writer) {
	defer c.dropInput()
	for buffer := make([]byte, guestinit.MaxData); ; {
		c.mu.Lock()
		for c.input.Len() == 0 && !c.inputEnd {
			c.arrived.Wait()
		}
		n, _ := c.input.Read(buffer) // it fails only at the end
		c.owed -= n
		c.mu.Unlock()
		if n == 0 {
			return
		}
		if _, err := child.Write(buffer[:n]); err != nil {
			return
		}
		if c.framed {
			c.frame(guestinit.Frame{Kind: guestinit.Credit, Value: uint32(n)})
		}
	}
}

func (c *Call) write(data []byte) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if _, err := c.conn.Write(data); err != nil {
		c.gone()
	}
}

func (c *Call) frame(f guestinit.Frame) {
	var b bytes.Buffer
	_ = f.Write(&b) // a Buffer does not fail
	c.write(b.Bytes())
}

// line is one of a response that has no frames.
type line struct {
	Sandbox      string `json:"sandbox,omitempty"`
	Name         string `json:"name,omitempty"`
	Stdout       string `json:"stdout,omitempty"`
	Stderr       string `json:"stderr,omitempty"`
	StdoutBase64 []byte `json:"stdout_base64,omitempty"`
	StderrBase64 []byte `json:"stderr_base64,omitempty"`
	End          string `json:"end,omitempty"`
	Status       *int   `json:"status,omitempty"`
}

// send says the same as a frame or as a line.
func (c *Call) send(f guestinit.Frame, l line) {
	if c.framed {
		c.frame(f)
		return
	}
	text, _ := json.Marshal(l) // it has only text and numbers
	c.write(append(text, '\n'))
}

// Refuse answers with an HTTP status. Rule and reason must be plain text.
func (c *Call) Refuse(status int, rule, reason string) {
	c.dropInput()
	_ = c.conn.SetDeadline(time.Now().Add(linger)) // if it is closed, the write says so
	c.write(fmt.Appendf(nil, "HTTP/1.1 %d %s\r\nConnection: close\r\nContent-Type: text/plain; charset=utf-8\r\n%s: %s\r\nContent-Length: %d\r\n\r\n%s\n",
		status, http.StatusText(status), RuleHeader, rule, len(reason)+1, reason))
}

// Acknowledge answers a request for a signal.
func (c *Call) Acknowledge() { c.write([]byte("HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")) }

// Accept says that there is a child.
func (c *Call) Accept(id, name string) {
	head := "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/x-ndjson"
	if c.framed {
		head = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + guestinit.ChildProtocol
	}
	if c.write([]byte(head + "\r\nZariba-Sandbox: " + id + "\r\n\r\n")); !c.framed {
		c.send(guestinit.Frame{}, line{Sandbox: id, Name: name})
	}
}

// Output carries one of the child's streams, Stdout or Stderr, to its end.
func (c *Call) Output(kind guestinit.FrameKind, from io.Reader) {
	for buffer := make([]byte, guestinit.MaxData); ; {
		n, err := from.Read(buffer)
		if data := buffer[:n]; n > 0 {
			c.send(guestinit.Frame{Kind: kind, Data: data}, c.lineOf(kind, data))
		}
		if err != nil {
			return
		}
	}
}

func (c *Call) lineOf(kind guestinit.FrameKind, data []byte) line {
	switch {
	case c.framed:
		return line{}
	case !utf8.Valid(data) && kind == guestinit.Stdout:
		return line{StdoutBase64: data}
	case !utf8.Valid(data):
		return line{StderrBase64: data}
	case kind == guestinit.Stdout:
		return line{Stdout: string(data)}
	}
	return line{Stderr: string(data)}
}

// End says how the child has ended, after all of its output.
func (c *Call) End(end string, status int) {
	c.send(guestinit.Frame{Kind: guestinit.Ended, Value: uint32(status), Data: []byte(end)}, line{End: end, Status: &status})
}

// Close waits until the workload has closed its end, which it may be slow to read to: to close first could reset what is on its way.
func (c *Call) Close() {
	if half, ok := c.conn.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		<-c.Gone.Done()
	}
	_ = c.conn.Close() // it may be closed already
}
