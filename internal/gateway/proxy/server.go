package proxy

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/http1"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
)

const (
	malformed = "the request is malformed or too large: "
	// preface is the first line of HTTP/2.
	preface = "PRI * HTTP/2.0\r\n"
)

// quiet takes net/http's complaints, which quote the workload and would land on the user's terminal.
var quiet = log.New(io.Discard, "", 0)

// serveHTTP serves one connection, and waits for its handlers. TLS is already undone,
// so both versions are told apart by their first bytes.
func (f *flow) serveHTTP(stream net.Conn) {
	conn := &serverConn{Conn: stream, flow: f}
	defer func() { _ = conn.Close() }() // the client may have left
	seen := make([]byte, 0, len(preface))
	for len(seen) < len(preface) && strings.HasPrefix(preface, string(seen)) {
		n, err := stream.Read(seen[len(seen):len(preface)])
		if seen = seen[:len(seen)+n]; err != nil {
			break
		}
	}
	conn.seen = seen
	_ = f.conn.SetDeadline(time.Time{}) // never fails
	if string(seen) == preface {
		f.serveHTTP2(conn)
	} else if !http1.Serve(f.conn.Context(), conn, f, f.cork.push) {
		f.conn.Reset()
	}
}

// Handle implements http1.Handler.
func (f *flow) Handle(w *http1.Response, r *http.Request, cancel context.CancelFunc) {
	f.handle(&exchange{flow: f, w: w, r: r, http1: w, cancel: cancel})
}

// Refuse implements http1.Handler.
func (f *flow) Refuse(w http.ResponseWriter, fault *http1.Error) {
	reason := fmt.Sprintf("%sHTTP/1.1 %d, as %s", malformed, fault.Status, fault.Reason)
	f.recordDenial(record.RuleHTTP, reason)
	text := explain(w.Header(), &refusal{fault.Status, record.RuleHTTP, reason})
	w.WriteHeader(fault.Status)
	_, _ = io.WriteString(w, text) // the client may have left
}

func (f *flow) serveHTTP2(conn net.Conn) {
	listener := &oneConn{next: make(chan net.Conn, 1), addr: conn.LocalAddr()}
	listener.next <- conn
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	var faulted sync.Once
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !f.enter() {
				panic(http.ErrAbortHandler)
			}
			defer f.handlers.Done()
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			f.handle(&exchange{flow: f, w: w, r: r.WithContext(ctx), cancel: cancel})
		}),
		Protocols:                    &protocols,
		DisableGeneralOptionsHandler: true,
		MaxHeaderBytes:               MaxHeaderBytes,
		ReadHeaderTimeout:            http1.HeaderTimeout,
		IdleTimeout:                  http1.IdleTimeout,
		ErrorLog:                     quiet,
		BaseContext:                  func(net.Listener) context.Context { return f.conn.Context() },
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				close(listener.next)
			}
		},
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          MaxStreams,
			MaxReadFrameSize:              64 << 10,
			MaxReceiveBufferPerConnection: uploadWindow,
			MaxReceiveBufferPerStream:     uploadWindow / 2, // one stalled upload leaves room for the others
			CountError: func(kind string) {
				if strings.Contains(kind, "PROTOCOL_ERROR") || strings.HasPrefix(kind, "frame_") {
					faulted.Do(func() { f.recordDenial(record.RuleHTTP, malformed+"HTTP/2 "+kind) })
				}
			},
		},
	}
	_ = server.Serve(listener) // always the listener's end

	f.mu.Lock()
	f.ended = true
	f.mu.Unlock()
	f.handlers.Wait()
}

// enter counts a handler in, unless the flow is over: those of HTTP/2 can start late.
func (f *flow) enter() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.ended {
		f.handlers.Add(1)
	}
	return !f.ended
}

// serverConn is the stream of HTTP in a flow.
type serverConn struct {
	net.Conn
	flow   *flow
	seen   []byte // read to tell the version, and yet to be read by the server
	closed atomic.Bool
}

func (c *serverConn) Read(p []byte) (int, error) {
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	if len(c.seen) > 0 {
		n := copy(p, c.seen)
		c.seen = c.seen[n:]
		return n, nil
	}
	return c.Conn.Read(p)
}

// Close ends TLS and wakes whoever is reading or writing. The TCP flow stays, to be drained.
func (c *serverConn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	err := c.Conn.Close()
	_ = c.flow.conn.SetDeadline(longAgo) // never fails
	return err
}

// oneConn is a listener that yields one connection, then waits until that is closed.
type oneConn struct {
	next chan net.Conn
	addr net.Addr
}

func (l *oneConn) Accept() (net.Conn, error) {
	if conn, ok := <-l.next; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *oneConn) Addr() net.Addr { return l.addr }
func (*oneConn) Close() error     { return nil }
