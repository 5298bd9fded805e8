package http1

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"sync"
	"syscall"
	"time"
)

const (
	maxAttempts   = 3
	sweepInterval = time.Second
)

// ErrNotNegotiated joins the failure of a request that can be sent again, if its new TLS
// connection never agreed on HTTP/1.1. The server may speak only HTTP/2.
var ErrNotNegotiated = errors.New("the server did not agree to HTTP/1.1")

// Client is an http.RoundTripper that works in its caller's goroutine, unless a body has
// to stream. It adds no field but those of framing, and Connection for Close.
// If a request's context comes from Serve,
// the fields go out in the order and letter case in which they came.
//
// The Body of a 101, or of a 2xx to CONNECT, is a Tunnel. Errors may quote the answer.
type Client struct {
	// Dial connects to a URL's host and port, with TLS if secure.
	Dial func(endpoint string, secure bool) (net.Conn, error)
	// Quiet reports, without waiting, that a connection from Dial is open and has nothing to read.
	Quiet          func(net.Conn) bool
	MaxIdle        int
	IdleTimeout    time.Duration
	MaxHeaderBytes int64

	mu      sync.Mutex
	idle    map[origin][]*clientConn // oldest first
	count   int
	sweeper *time.Timer // runs while there are idle connections
}

type origin struct {
	endpoint string
	secure   bool
}

type clientConn struct {
	net.Conn
	origin origin
	limit  io.LimitedReader // bounds a head
	src    *bufio.Reader
	text   textproto.Reader
	abort  func()    // closes at once; TLS would first try to write
	since  time.Time // when it fell idle; zero if it is new
}

// RoundTrip implements http.RoundTripper. It never closes the request's body, and may
// still be reading it when it returns.
func (c *Client) RoundTrip(req *http.Request) (*http.Response, error) {
	pooled := buffers.Get().(*[]byte)
	defer buffers.Put(pooled)
	message, whole, err := appendRequest((*pooled)[:0], req)
	if err != nil {
		return nil, err
	}
	ctx := req.Context()
	trace := httptrace.ContextClientTrace(ctx)
	for attempt := 1; ; attempt++ {
		conn, err := c.take(ctx, origin{req.URL.Host, req.URL.Scheme == "https"}, attempt < maxAttempts)
		if err != nil {
			return nil, err
		}
		reused := !conn.since.IsZero()
		if trace != nil && trace.GotConn != nil {
			trace.GotConn(httptrace.GotConnInfo{Conn: conn.Conn, Reused: reused})
		}
		t := &trip{client: c, conn: conn, unwatch: context.AfterFunc(ctx, conn.abort)}
		resp, err := t.run(req, message, whole, trace)
		if err == nil {
			return resp, nil
		}
		t.release(false)
		if secure, ok := conn.Conn.(*tls.Conn); ok && !reused && whole && (t.http2 || isIdempotent(req)) &&
			secure.ConnectionState().NegotiatedProtocol == "" {
			return nil, errors.Join(err, ErrNotNegotiated)
		}
		// The server may have closed an idle connection just as it was taken.
		if !reused || !whole || t.answered || !isClosed(err) || !isIdempotent(req) || attempt == maxAttempts {
			return nil, err
		}
	}
}

func isClosed(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func isIdempotent(req *http.Request) bool {
	return req.Method == http.MethodGet || req.Method == http.MethodHead || req.Method == http.MethodOptions ||
		req.Header["Idempotency-Key"] != nil
}

func (c *Client) take(ctx context.Context, to origin, reuse bool) (*clientConn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for reuse {
		conn := c.pop(to)
		if conn == nil {
			break
		}
		if c.Quiet(conn.Conn) {
			return conn, nil
		}
		conn.abort()
	}
	type result struct {
		conn *clientConn
		err  error
	}
	dialled := make(chan result)
	go func() { // ends with the dial, which is its owner's to bound
		conn, err := c.dial(to)
		select {
		case dialled <- result{conn, err}:
		case <-ctx.Done():
			if err == nil {
				conn.abort()
			}
		}
	}()
	select {
	case r := <-dialled:
		return r.conn, r.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (c *Client) dial(to origin) (*clientConn, error) {
	raw, err := c.Dial(to.endpoint, to.secure)
	if err != nil {
		return nil, err
	}
	conn := &clientConn{Conn: raw, origin: to, limit: io.LimitedReader{R: raw, N: math.MaxInt64}}
	conn.src = bufio.NewReader(&conn.limit)
	conn.text.R = conn.src
	if secure, ok := raw.(*tls.Conn); ok {
		raw = secure.NetConn()
	}
	conn.abort = func() { _ = raw.Close() } // it may be closed already
	return conn, nil
}

func (c *Client) pop(to origin) *clientConn {
	c.mu.Lock()
	defer c.mu.Unlock()
	conns := c.idle[to]
	if len(conns) == 0 {
		return nil
	}
	conn := conns[len(conns)-1]
	c.idle[to] = slices.Delete(conns, len(conns)-1, len(conns))
	c.count--
	return conn
}

func (c *Client) put(conn *clientConn) {
	conn.since = time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.count >= c.MaxIdle {
		conn.abort()
		return
	}
	if c.idle == nil {
		c.idle = map[origin][]*clientConn{}
	}
	c.idle[conn.origin] = append(c.idle[conn.origin], conn)
	if c.count++; c.sweeper == nil {
		c.sweeper = time.AfterFunc(sweepInterval, func() {
			c.closeIdle(func(conn *clientConn) bool { return time.Since(conn.since) >= c.IdleTimeout || !c.Quiet(conn.Conn) })
		})
	}
}

// CloseIdleConnections closes the connections that are kept for reuse.
func (c *Client) CloseIdleConnections() { c.closeIdle(func(*clientConn) bool { return true }) }

func (c *Client) closeIdle(stale func(*clientConn) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for to, conns := range c.idle {
		c.idle[to] = slices.DeleteFunc(conns, func(conn *clientConn) bool {
			if !stale(conn) {
				return false
			}
			conn.abort()
			c.count--
			return true
		})
		if len(c.idle[to]) == 0 {
			delete(c.idle, to)
		}
	}
	if c.count > 0 {
		c.sweeper.Reset(sweepInterval)
	} else if c.sweeper != nil {
		c.sweeper.Stop()
		c.sweeper = nil
	}
}
