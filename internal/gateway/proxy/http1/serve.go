// Package http1 is a strict HTTP/1 server for one connection, and a client to go with it.
//
// net/http repairs what a boundary has to refuse (two kinds of framing in one request,
// folded lines, bare LF) and hides that it did. It also adds and reorders fields, drops
// a client that half-closes, and hands each request from one goroutine to another.
package http1

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// How long a client may take.
const (
	HeaderTimeout = time.Minute
	IdleTimeout   = 5 * time.Minute
	// HalfClosedTimeout is how long an answer may be silent once the client has closed its
	// sending side. Until something is sent to it, such a client looks like one that left.
	HalfClosedTimeout = 5 * time.Second

	// watchAfter spares a quick request the goroutine that notices a client leaving.
	watchAfter = 100 * time.Millisecond

	usualFields = 64
)

// Handler answers requests, one at a time. A panic breaks the response off.
type Handler interface {
	// Handle answers a request. Reading its body gives an *Error if a chunk is malformed.
	// It may be interrupted with cancel, which ends the request's context and the connection.
	Handle(w *Response, r *http.Request, cancel context.CancelFunc)
	// Refuse answers what is not a request. The connection then ends.
	Refuse(w http.ResponseWriter, fault *Error)
}

// phase says what the connection waits for, and so what its timer means.
type phase int

const (
	idle       phase = iota // a request's first byte
	heading                 // the rest of its head
	busy                    // its body, or a tunnel; no timer runs
	answering               // the handler, with the whole request read
	halfClosed              // the same, and the client will send no more
)

var timeouts = [...]time.Duration{idle: IdleTimeout, heading: HeaderTimeout, answering: watchAfter, halfClosed: HalfClosedTimeout}

type spellingsKey struct{}

type conn struct {
	stream   *activeConn
	src      *bufio.Reader
	template *http.Request // carries the context
	cancel   context.CancelFunc
	timer    *time.Timer
	// spellings describes the current request's header. A Client finds it through the context.
	spellings []spelling

	mu      sync.Mutex
	phase   phase
	due     time.Time     // of the phase
	armed   time.Time     // when the timer fires, no later than due; zero if it is stopped
	watcher chan struct{} // closed when the goroutine that waits on src is done; nil if none started
}

// activeConn notes that something was written, or is being written.
type activeConn struct {
	net.Conn
	writing atomic.Int32
	wrote   atomic.Bool
}

func (c *activeConn) Write(p []byte) (int, error) {
	c.writing.Add(1)
	defer c.writing.Add(-1)
	defer c.wrote.Store(true)
	return c.Conn.Write(p)
}

// Serve answers the requests on stream, which it does not close. It calls sent after each
// response. It returns false if a response broke off whose end only the connection's marks:
// the caller must then reset the connection, or the response would look whole.
func Serve(ctx context.Context, stream net.Conn, handler Handler, sent func()) (orderly bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c := &conn{stream: &activeConn{Conn: stream}, src: bufio.NewReader(stream), cancel: cancel}
	c.template = new(http.Request).WithContext(context.WithValue(ctx, spellingsKey{}, &c.spellings))
	c.timer = time.AfterFunc(IdleTimeout, c.expire)
	defer func() {
		c.enter(busy)
		c.timer.Stop()
		c.interruptWatcher()
	}()
	header := http.Header{}
	for ctx.Err() == nil {
		c.enter(idle)
		c.awaitWatcher()
		if _, err := c.src.Peek(1); err != nil {
			break
		}
		c.enter(heading)
		w := &Response{conn: c, header: header, request: new(*c.template)}
		whole, more := c.exchange(w, handler)
		if sent(); !more {
			return whole || w.chunked || w.left >= 0
		}
		// An idle connection keeps nothing of its last exchange.
		clear(header)
		clear(c.spellings)
		if c.spellings = c.spellings[:0]; cap(c.spellings) > usualFields {
			c.spellings = nil
		}
	}
	return true
}

func (c *conn) exchange(w *Response, handler Handler) (whole, more bool) {
	defer func() {
		if recover() != nil {
			_ = w.FlushError() // the connection ends either way
		}
	}()
	r := w.request
	err := readRequest(c.src, r, &c.spellings)
	if err == nil && r.ContentLength < 0 {
		err = checkBuffered(c.src)
	}
	if fault, ok := errors.AsType[*Error](err); ok {
		r.Close = true
		handler.Refuse(w, fault)
		return w.finish(), false
	} else if err != nil {
		return true, false
	}
	var upload *body
	if r.ContentLength == 0 {
		r.Body = http.NoBody
		c.enter(answering)
	} else {
		upload = &body{
			framing: framing{src: c.src, left: max(r.ContentLength, 0), chunked: r.ContentLength < 0, trailer: r.Trailer},
			w:       w, invited: r.ProtoMinor == 0 || !strings.EqualFold(r.Header.Get("Expect"), "100-continue"),
		}
		r.Body = upload
		c.enter(busy)
	}
	handler.Handle(w, r, c.cancel)
	whole = w.finish()
	return whole, whole && !w.closing && (upload == nil || errors.Is(upload.err, io.EOF))
}

func (c *conn) enter(p phase) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.enterLocked(p)
}

// enterLocked moves the timer only to make it earlier, so most requests never touch it.
func (c *conn) enterLocked(p phase) {
	if c.phase = p; p == busy {
		return
	}
	if c.due = time.Now().Add(timeouts[p]); c.armed.IsZero() || c.due.Before(c.armed) {
		c.armed = c.due
		c.timer.Reset(timeouts[p])
	}
}

func (c *conn) expire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.armed = time.Time{}
	switch left := time.Until(c.due); {
	case c.phase == busy:
	case left > 0:
		c.armed = c.due
		c.timer.Reset(left)
	case c.phase == answering:
		if c.watcher == nil {
			c.watcher = make(chan struct{})
			go c.watch(c.watcher)
		}
	case c.phase == halfClosed && (c.stream.writing.Load() > 0 || c.stream.wrote.Swap(false)):
		c.enterLocked(halfClosed)
	default:
		c.cancel()
		_ = c.stream.SetReadDeadline(time.Unix(1, 0)) // fails only once it is closed
	}
}

// watch waits for the next request, or for the client to stop sending.
func (c *conn) watch(done chan struct{}) {
	defer close(done)
	_, err := c.src.Peek(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil && c.phase == answering {
		c.stream.wrote.Store(false)
		c.enterLocked(halfClosed)
	}
}

// awaitWatcher takes src back. The phase must not be answering.
func (c *conn) awaitWatcher() {
	c.mu.Lock()
	done := c.watcher
	c.watcher = nil
	c.mu.Unlock()
	if done != nil {
		<-done
	}
}

func (c *conn) interruptWatcher() {
	_ = c.stream.SetReadDeadline(time.Unix(1, 0)) // fails only once it is closed
	c.awaitWatcher()
}
