package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/http1"
)

// maxOnlyHTTP2 bounds the list of servers that are known not to speak HTTP/1.1.
const maxOnlyHTTP2 = 1024

// http1First sends the requests of HTTP/1 clients, in HTTP/2 if a server has nothing else.
type http1First struct {
	client   *http1.Client
	fallback *http.Transport

	mu        sync.Mutex
	onlyHTTP2 map[string]bool // by host and port
}

func (c *Client) newHTTP1() *http1First {
	var protocols http.Protocols
	protocols.SetHTTP2(true)
	fallback := c.transport(protocols)
	fallback.DialTLSContext = func(_ context.Context, _, endpoint string) (net.Conn, error) {
		stream, err := c.connect(c.ctx, endpoint, true, []string{"h2"})
		if secure, ok := stream.(*tls.Conn); ok && secure.ConnectionState().NegotiatedProtocol != "h2" {
			_ = stream.Close() // it was never used
			return nil, errNoHTTP2
		}
		return stream, err
	}
	return &http1First{fallback: fallback, onlyHTTP2: map[string]bool{}, client: &http1.Client{
		Dial: func(endpoint string, secure bool) (net.Conn, error) {
			return c.connect(c.ctx, endpoint, secure, []string{"http/1.1"})
		},
		Quiet: quiet, MaxIdle: maxIdle, IdleTimeout: idleTimeout, MaxHeaderBytes: MaxHeaderBytes,
	}}
}

var errNoHTTP2 = errors.New("the server does not speak HTTP/2")

func (t *http1First) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" || req.Method == http.MethodConnect || req.Header["Upgrade"] != nil {
		return t.client.RoundTrip(req)
	}
	t.mu.Lock()
	known := t.onlyHTTP2[req.URL.Host]
	t.mu.Unlock()
	var first error
	if !known {
		var resp *http.Response
		if resp, first = t.client.RoundTrip(req); first == nil {
			return resp, nil
		}
		ours, _ := errors.AsType[*Error](first)
		if ours != nil && !ours.noProtocol || ours == nil && !errors.Is(first, http1.ErrNotNegotiated) {
			return nil, first
		}
		if req.GetBody != nil {
			again := *req
			again.Body, _ = req.GetBody() // it is in memory
			req = &again
		}
	}
	resp, err := t.fallback.RoundTrip(req)
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case err == nil && len(t.onlyHTTP2) < maxOnlyHTTP2:
		t.onlyHTTP2[req.URL.Host] = true
	case errors.Is(err, errNoHTTP2) && first != nil:
		err = first
	case err != nil:
		delete(t.onlyHTTP2, req.URL.Host)
	}
	return resp, err
}

func (t *http1First) CloseIdleConnections() {
	t.client.CloseIdleConnections()
	t.fallback.CloseIdleConnections()
}

// refusesProtocol reports whether a handshake ended in the alert no_application_protocol.
// The alert's type is not exported, but its text is that of an AlertError.
func refusesProtocol(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error" && op.Err.Error() == tls.AlertError(120).Error()
}

// quiet reports, without waiting, that an idle connection is open and that nothing has come on it.
func quiet(stream net.Conn) bool {
	var one [1]byte
	if secure, ok := stream.(*tls.Conn); ok { // TLS may have read ahead
		_ = secure.SetReadDeadline(time.Unix(1, 0)) // if it is closed, the read says so
		_, err := secure.Read(one[:])
		timeout, ok := errors.AsType[net.Error](err)
		return ok && timeout.Timeout() && secure.SetReadDeadline(time.Time{}) == nil && quiet(secure.NetConn())
	}
	if socket, ok := stream.(*conn); ok {
		stream = socket.Conn
	}
	socket, ok := stream.(syscall.Conn)
	if !ok {
		return true // an injected dialer's; the next use finds out
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return false
	}
	var peeked error
	err = raw.Control(func(fd uintptr) {
		_, _, peeked = syscall.Recvfrom(int(fd), one[:], syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
	})
	return err == nil && errors.Is(peeked, syscall.EAGAIN)
}
