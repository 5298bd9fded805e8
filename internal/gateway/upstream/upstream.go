// Package upstream is the only route out of the gateway. It resolves a name, vets the
// address, dials exactly that address, verifies TLS and keeps connections for reuse.
package upstream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	shared "github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Limits on what upstream servers can make us hold.
const (
	MaxConns       = 2048 // open or being dialled
	MaxHeaderBytes = 256 << 10

	maxIdle      = 256
	idleTimeout  = 90 * time.Second
	streamWindow = 1 << 20 // unread bytes of one HTTP/2 response
)

// RuleTrust is the Rule of a connection that was closed because its root left the policy.
const RuleTrust = "network.trust"

// Config is what a Client needs.
type Config struct {
	Rules *live.Rules
	// Gate is called before each look-up, each dial and each write. While it blocks
	// nothing leaves, and if it fails nothing does; an *Error of its own reaches the caller of Send.
	Gate func() error
	Now  func() time.Time
	// Egress is how many bytes may leave in all, or 0 for any number. OnLimit, if set, is called
	// once, by the first write or dial that does not fit; it must not wait for the Client.
	Egress  int64
	OnLimit func(reason string)
	Purse   *shared.Purse // the budgets that it shares with others, or nil
	// Dial (for TCP), DialDatagram (for "udp" and "icmp") and Resolve replace the host's network, if set.
	Dial         func(ctx context.Context, addr netip.AddrPort) (net.Conn, error)
	DialDatagram func(ctx context.Context, transport string, addr netip.AddrPort) (net.Conn, error)
	Resolve      func(ctx context.Context, name string) ([]netip.Addr, error)
}

// Error says why a request got no answer. Its text holds nothing that the server
// sent after it could have seen a secret.
type Error struct {
	Rule, Reason string
	Denied       bool           // a refusal of ours, not a failure of the server
	Addr         netip.AddrPort // what was dialled, if anything
	RetryAfter   time.Duration  // in whole seconds; set only by a rate limit

	noProtocol bool // the server turned down every version of HTTP that it was offered
}

func (e *Error) Error() string { return e.Reason }

func failure(reason string) *Error { return &Error{Rule: record.RuleUpstream, Reason: reason} }

func denial(d policy.Decision) *Error { return &Error{Rule: d.Rule, Reason: d.Reason, Denied: true} }

// wrap describes a failure to connect, unless the gate was its cause.
func wrap(err error, addr netip.AddrPort, what string) *Error {
	if ours, ok := errors.AsType[*Error](err); ok {
		return ours
	}
	return &Error{Rule: record.RuleUpstream, Reason: what + ": " + err.Error(), Addr: addr}
}

// Client carries the requests and flows that the policy has allowed.
type Client struct {
	config         Config
	interfaceAddrs func() ([]net.Addr, error)
	budget         budget
	buckets        *buckets
	pools          atomic.Pointer[pools] // replaced under mu
	following      *live.Hold
	cut            atomic.Int64    // see TakeCut
	ctx            context.Context // ends with Close
	cancel         context.CancelFunc
	work           sync.WaitGroup // dials, and the closing of old pools

	mu      sync.Mutex
	closed  bool
	dialing int
	conns   map[*conn]struct{}
}

// New returns a Client. It opens nothing until the first request.
func New(config Config) *Client {
	silenceStrayResponses()
	if config.Now == nil {
		config.Now = time.Now
	}
	c := &Client{config: config, conns: make(map[*conn]struct{}), interfaceAddrs: net.InterfaceAddrs}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.budget.limit, c.budget.onLimit, c.budget.purse = config.Egress, config.OnLimit, config.Purse
	c.buckets = &buckets{byRule: map[string]*rate.Limiter{}}
	c.pools.Store(c.newPools(config.Rules.Current()))
	_, c.following = config.Rules.Hold(c.follow, func(policy.Decision) {})
	return c
}

// transport sets no limit on the wait for an answer. A dial outlives the request that
// wanted it, since another may use the connection.
func (c *Client) transport(protocols http.Protocols, alpn ...string) *http.Transport {
	return &http.Transport{
		DialContext: func(_ context.Context, _, target string) (net.Conn, error) {
			return c.connect(c.ctx, target, false, nil)
		},
		DialTLSContext: func(_ context.Context, _, target string) (net.Conn, error) {
			return c.connect(c.ctx, target, true, alpn)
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
// HTTP that req names where the server has it. It follows no redirect. The body of a 101,
// and of a 2xx to CONNECT, is an io.ReadWriteCloser that the caller must close.
func (c *Client) Send(req *http.Request) (*http.Response, *Error) {
	var resp *http.Response
	var err error
	switch pools := c.current(); {
	case req.Method == http.MethodConnect || req.ProtoMajor != 2 || req.Header["Upgrade"] != nil:
		resp, err = pools.http1.RoundTrip(req)
	case req.URL.Scheme == "http":
		resp, err = pools.h2c.RoundTrip(req)
	default:
		resp, err = pools.http2.RoundTrip(req)
	}
	if err == nil {
		return resp, nil
	}
	// The transport's own errors quote the request and the answer, either of which may hold a secret.
	ours := c.budget.refusal()
	switch {
	case errors.As(err, &ours), ours != nil:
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
	c.following.Release()
	c.mu.Lock()
	c.closed = true
	conns := c.conns
	c.conns = nil
	c.mu.Unlock()
	for conn := range conns {
		_ = conn.Conn.Close() // nothing more is to be sent
	}
	c.work.Wait()
	c.pools.Load().closeIdle()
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
