package proxy

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
)

// quiet takes net/http's complaints, which quote the workload and would land on the user's terminal.
var quiet = log.New(io.Discard, "", 0)

// serveHTTP runs a server for one connection, and waits for its handlers.
func (f *flow) serveHTTP(stream net.Conn) {
	var malformed sync.Once
	conn := &serverConn{Conn: stream, tcp: f.conn, refused: func(what string) {
		malformed.Do(func() { f.recordDenial(record.RuleHTTP, "the request is malformed or too large: "+what) })
	}}
	listener := &oneConn{next: make(chan net.Conn, 1), addr: stream.LocalAddr()}
	listener.next <- conn

	// TLS is already undone, so both versions are told apart by their first bytes.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			conn.handled.Store(true)
			if !f.enter() {
				panic(http.ErrAbortHandler)
			}
			defer f.handlers.Done()
			f.handle(w, r)
		}),
		Protocols:                    &protocols,
		DisableGeneralOptionsHandler: true,
		MaxHeaderBytes:               MaxHeaderBytes,
		ReadHeaderTimeout:            headerTimeout,
		IdleTimeout:                  idleTimeout,
		ErrorLog:                     quiet,
		BaseContext:                  func(net.Listener) context.Context { return f.conn.Context() },
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateIdle:
				conn.handled.Store(false)
			case http.StateClosed:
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
					conn.refused("HTTP/2 " + kind)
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

// serverConn notices when net/http turns a request down by itself, which it tells nobody.
type serverConn struct {
	net.Conn
	tcp     net.Conn
	handled atomic.Bool // the current HTTP/1 request has reached the handler
	http2   atomic.Bool
	closed  atomic.Bool
	refused func(what string)
}

func (c *serverConn) Write(p []byte) (int, error) {
	if !c.handled.Load() && !c.http2.Load() {
		if bytes.HasPrefix(p, []byte("HTTP/1.")) {
			status, _, _ := bytes.Cut(p, []byte("\r\n"))
			c.refused(string(status))
		} else {
			c.http2.Store(true)
		}
	}
	return c.Conn.Write(p)
}

func (c *serverConn) Read(p []byte) (int, error) {
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	return c.Conn.Read(p)
}

// Close ends TLS and wakes whoever is reading or writing. The TCP flow stays, to be drained.
func (c *serverConn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	err := c.Conn.Close()
	_ = c.tcp.SetDeadline(time.Unix(1, 0)) // never fails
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
