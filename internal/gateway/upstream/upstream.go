// Package upstream is the only route out of the gateway. It resolves a name, vets the
// address, dials exactly that address, verifies TLS and keeps connections for reuse.
package upstream

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
)

// Limits on what upstream servers can make us hold.
const (
	MaxConns       = 2048 // open or being dialled
	MaxHeaderBytes = 256 << 10

	maxIdle      = 256
	idleTimeout  = 90 * time.Second
	streamWindow = 1 << 20 // unread bytes of one HTTP/2 response
)

// Config is what a Client needs.
type Config struct {
	Rules *live.Rules
	// Gate is called before each look-up, each dial and each write. While it blocks
	// nothing leaves, and if it fails nothing does; an *Error of its own reaches the caller of Send.
	Gate func() error
	Now  func() time.Time
	// Dial and Resolve replace the host's network, if set.
	Dial    func(ctx context.Context, addr netip.AddrPort) (net.Conn, error)
	Resolve func(ctx context.Context, name string) ([]netip.Addr, error)
}

// Error says why a request got no answer. Its text holds nothing that the server
// sent after it could have seen a secret.
type Error struct {
	Rule, Reason string
	Denied       bool           // a refusal of ours, not a failure of the server
	Addr         netip.AddrPort // what was dialled, if anything
}

func (e *Error) Error() string { return e.Reason }

func failure(reason string) *Error { return &Error{Rule: record.RuleUpstream, Reason: reason} }

// wrap describes a failure to connect, unless the gate was its cause.
func wrap(err error, addr netip.AddrPort, what string) *Error {
	if ours, ok := errors.AsType[*Error](err); ok {
		return ours
	}
	return &Error{Rule: record.RuleUpstream, Reason: what + ": " + err.Error(), Addr: addr}
}

// Client sends requests that the policy has allowed.
type Client struct {
	config            Config
	roots             func() *x509.CertPool
	interfaceAddrs    func() ([]net.Addr, error)
	sessions          tls.ClientSessionCache
	http1, http2, h2c *http.Transport
	ctx               context.Context // ends with Close
	cancel            context.CancelFunc
	dials             sync.WaitGroup

	mu      sync.Mutex
	closed  bool
	dialing int
	conns   map[*conn]struct{}
}

// New returns a Client. It opens nothing until the first request.
func New(config Config) *Client {
	silenceStrayResponses()
	c := &Client{config: config, conns: make(map[*conn]struct{}), sessions: tls.NewLRUClientSessionCache(128)}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.roots, c.interfaceAddrs = sync.OnceValue(c.loadRoots), net.InterfaceAddrs
	var http1, http2, h2c http.Protocols
	http1.SetHTTP1(true)
	http2.SetHTTP1(true)
	http2.SetHTTP2(true)
	h2c.SetUnencryptedHTTP2(true)
	c.http1, c.http2, c.h2c = c.transport(http1, "http/1.1"), c.transport(http2, "h2", "http/1.1"), c.transport(h2c)
	return c
}

// transport has no Proxy, so proxy variables mean nothing, and no limit on the wait for an answer.
func (c *Client) transport(protocols http.Protocols, alpn ...string) *http.Transport {
	return &http.Transport{
		DialContext: func(_ context.Context, _, target string) (net.Conn, error) {
			return c.connect(target, false, nil)
		},
		DialTLSContext: func(_ context.Context, _, target string) (net.Conn, error) {
			return c.connect(target, true, alpn)
		},
		Protocols:              &protocols,
		DisableCompression:     true,
		MaxIdleConns:           maxIdle,
		MaxIdleConnsPerHost:    maxIdle,
		IdleConnTimeout:        idleTimeout,
		ExpectContinueTimeout:  time.Second,
		MaxResponseHeaderBytes: MaxHeaderBytes,
		HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: streamWindow},
	}
}

// Send sends req, whose URL holds a normalised host and a port, in the version of
// HTTP that req names where the server has it. It follows no redirect.
func (c *Client) Send(req *http.Request) (*http.Response, *Error) {
	transport := c.http1
	if req.ProtoMajor == 2 {
		transport = c.http2
		if req.URL.Scheme == "http" {
			transport = c.h2c
		}
	}
	resp, err := transport.RoundTrip(req)
	if err == nil {
		return resp, nil
	}
	// The transport's own errors quote the request and the answer, either of which may hold a secret.
	var ours *Error
	switch {
	case errors.As(err, &ours):
		return nil, ours
	case req.Context().Err() != nil || c.ctx.Err() != nil:
		return nil, failure("the sandbox left before the answer came")
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return nil, failure("the connection closed before the answer came")
	}
	return nil, failure("the exchange broke off, or the answer was not valid HTTP")
}

// Close ends all connections and waits for the dials in progress.
func (c *Client) Close() {
	c.cancel()
	c.mu.Lock()
	c.closed = true
	conns := c.conns
	c.conns = nil
	c.mu.Unlock()
	for conn := range conns {
		_ = conn.Conn.Close() // nothing more is to be sent
	}
	c.dials.Wait()
	for _, transport := range []*http.Transport{c.http1, c.http2, c.h2c} {
		transport.CloseIdleConnections()
	}
}

// When a server sends bytes that nobody asked for, such as a body after HEAD, net/http
// prints them to the standard logger and offers no way to stop it. They may echo a secret.
var silenceStrayResponses = sync.OnceFunc(func() { log.SetOutput(strayFilter{log.Writer()}) })

type strayFilter struct{ next io.Writer }

func (f strayFilter) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("Unsolicited response received")) {
		return len(line), nil
	}
	return f.next.Write(line)
}
