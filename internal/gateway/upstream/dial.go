package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	connectTimeout = 30 * time.Second // for look-up, dial and TLS handshake together
	attemptTimeout = 5 * time.Second  // for each address but the last
)

// conn is a connection to a vetted address. Every byte that leaves passes its Write.
type conn struct {
	net.Conn
	client *Client
	addr   netip.AddrPort
}

// Write is where the barrier stands: p was read from the guest before this call, so
// whatever the guest did before sending it has been judged once the gate opens.
func (c *conn) Write(p []byte) (int, error) {
	if err := c.client.pass(); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func (c *conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.addr) }

func (c *conn) Close() error {
	c.client.mu.Lock()
	delete(c.client.conns, c)
	c.client.mu.Unlock()
	return c.Conn.Close()
}

func (c *Client) pass() error {
	if c.ctx.Err() != nil {
		return net.ErrClosed
	}
	return c.config.Gate()
}

// connect opens a connection to endpoint, a normalised host and a port. It outlives
// the request that wanted it, since another may use it.
func (c *Client) connect(endpoint string, secure bool, alpn []string) (net.Conn, error) {
	host, portText, err := net.SplitHostPort(endpoint)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, err
	}
	if err := c.beginDial(); err != nil {
		return nil, err
	}
	defer c.endDial()
	ctx, cancel := context.WithTimeout(c.ctx, connectTimeout)
	defer cancel()

	addrs, err := c.vettedAddrs(ctx, policy.Target{Host: host, Port: uint16(port)})
	if err != nil {
		return nil, err
	}
	raw, err := c.dialAny(ctx, addrs, uint16(port))
	if err != nil {
		return nil, err
	}
	if !secure {
		return raw, nil
	}
	config := &tls.Config{ServerName: host, RootCAs: c.roots(), NextProtos: alpn, Time: c.config.Now, ClientSessionCache: c.sessions}
	verified := tls.Client(raw, config)
	if err := verified.HandshakeContext(ctx); err != nil {
		_ = raw.Close() // the handshake's error says more
		return nil, wrap(err, raw.addr, "TLS with "+host+" failed")
	}
	return verified, nil
}

func (c *Client) beginDial() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	if c.dialing+len(c.conns) >= MaxConns {
		return &Error{Rule: record.RuleLimit, Reason: fmt.Sprintf("%d upstream connections are open", MaxConns), Denied: true}
	}
	c.dialing++
	c.dials.Add(1)
	return nil
}

func (c *Client) endDial() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dialing--
	c.dials.Done()
}

func (c *Client) dialAny(ctx context.Context, addrs []netip.Addr, port uint16) (*conn, error) {
	for _, addr := range addrs[:len(addrs)-1] {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		conn, err := c.dial(attempt, netip.AddrPortFrom(addr, port))
		cancel()
		if err == nil {
			return conn, nil
		}
	}
	return c.dial(ctx, netip.AddrPortFrom(addrs[len(addrs)-1], port))
}

func (c *Client) dial(ctx context.Context, addr netip.AddrPort) (*conn, error) {
	if err := c.pass(); err != nil {
		return nil, err
	}
	dial := c.config.Dial
	if dial == nil {
		dial = func(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", addr.String())
		}
	}
	socket, err := dial(ctx, addr)
	if err != nil {
		return nil, wrap(err, addr, "cannot connect")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		_ = socket.Close() // it was never used
		return nil, net.ErrClosed
	}
	opened := &conn{Conn: socket, client: c, addr: addr}
	c.conns[opened] = struct{}{}
	return opened, nil
}

// loadRoots runs at the first TLS connection, since it takes tens of milliseconds.
func (c *Client) loadRoots() *x509.CertPool {
	pool, err := x509.SystemCertPool()
	if err != nil {
		pool = x509.NewCertPool() // trusts less, and each failed handshake says so
	}
	for _, cert := range c.config.Rules.Current().Trust {
		pool.AddCert(cert)
	}
	return pool
}
