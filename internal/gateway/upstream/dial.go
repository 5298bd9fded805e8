package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	connectTimeout = 30 * time.Second       // for look-up, dial and TLS handshake together
	attemptDelay   = 250 * time.Millisecond // before the next address is tried as well
)

// Dial opens a flow that the policy has allowed, over the target's transport. Ctx bounds only
// the dialling. The address is vetted, and each Write passes the gate and the egress budget;
// where that, or a change of policy, ends the flow, Read and Write return an *Error.
//
// A TCP connection has a method CloseWrite() error. For UDP each Read and Write is one datagram.
// For ICMP each Write is one echo request of either IP version, from its type byte on, and
// each Read one reply, with the version and identifier of the latest request.
func (c *Client) Dial(ctx context.Context, t policy.Target) (net.Conn, *Error) {
	host, err := policy.NormalizeHost(t.Host)
	if err != nil {
		return nil, &Error{Rule: record.RuleAddress, Reason: err.Error(), Denied: true}
	}
	t = policy.Target{Host: host, Port: t.Port, Transport: cmp.Or(t.Transport, policy.ProtocolTCP)}
	opened, err := c.open(ctx, route{target: t, raw: true}, false, nil)
	if err != nil {
		return nil, wrap(err, netip.AddrPort{}, "cannot connect")
	}
	return opened, nil
}

// connect opens a connection for HTTP to endpoint, a normalised host and a port.
func (c *Client) connect(ctx context.Context, endpoint string, secure bool, alpn []string) (net.Conn, error) {
	host, portText, err := net.SplitHostPort(endpoint)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return nil, err
	}
	t := policy.Target{Host: host, Port: uint16(port), Transport: policy.ProtocolTCP}
	return c.open(ctx, route{target: t, verified: secure}, !secure, alpn)
}

// open finds a way for want, which holds only a target and whether to speak TLS to it.
func (c *Client) open(ctx context.Context, want route, plainHTTP bool, alpn []string) (net.Conn, error) {
	if err := c.Pass(); err != nil { // it may change the rules
		return nil, err
	}
	// A look-up carries the name out, so it must not happen for a target that nothing allows.
	pools := c.current()
	if d := pools.network.DecideConnect(want.target); !d.Allowed {
		return nil, denial(d)
	}
	if err := c.beginDial(); err != nil {
		return nil, err
	}
	defer c.endDial()
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()

	proxy, err := pools.proxyFor(want.target, plainHTTP)
	if err != nil {
		return nil, err
	}
	var stream net.Conn
	var socket *conn
	if proxy != nil {
		stream, socket, err = c.openBehind(ctx, pools, proxy, want)
	} else {
		var addrs []netip.Addr
		if addrs, err = c.vettedAddrs(ctx, pools.network, want.target); err == nil {
			socket, err = c.dialDirect(ctx, pools.network, want, addrs)
			stream = socket
		}
	}
	switch {
	case err != nil:
		return nil, err
	case want.verified:
		return c.handshake(ctx, pools, stream, socket, want.target.Host, alpn)
	}
	return stream, nil
}

// handshake speaks TLS to host over stream, which runs on socket. It closes socket if it fails.
func (c *Client) handshake(ctx context.Context, pools *pools, stream net.Conn, socket *conn, host string, alpn []string) (net.Conn, error) {
	config := &tls.Config{ServerName: host, RootCAs: pools.roots(), NextProtos: alpn, Time: c.config.Now, ClientSessionCache: pools.sessions}
	verified := tls.Client(stream, config)
	err := verified.HandshakeContext(ctx)
	if err == nil {
		err = c.track(socket, pools.network, anchorsIn(pools.network.Trust, verified.ConnectionState().VerifiedChains))
	}
	if err != nil {
		_ = socket.Close() // the handshake's error says more
		failed := wrap(err, socket.peer, "TLS with "+host+" failed")
		if refusesProtocol(err) {
			failed.noProtocol = true
		}
		return nil, failed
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
	c.work.Add(1)
	return nil
}

func (c *Client) endDial() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dialing--
	c.work.Done()
}

// dialDirect connects to one of addrs, which network has vetted.
func (c *Client) dialDirect(ctx context.Context, network *policy.Network, r route, addrs []netip.Addr) (*conn, error) {
	socket, peer, err := c.dialAny(ctx, r.target.Transport, addrs, r.target.Port)
	if err != nil {
		return nil, wrap(err, peer, "cannot connect")
	}
	r.addr = peer.Addr()
	opened := &conn{Conn: socket, route: r, client: c, peer: peer}
	return opened, c.track(opened, network, nil)
}

// dialAny tries addrs in order and returns the first that answers. It does not wait for an
// address to fail before it tries the next, so a family whose packets vanish costs little.
func (c *Client) dialAny(ctx context.Context, transport string, addrs []netip.Addr, port uint16) (net.Conn, netip.AddrPort, error) {
	type attempt struct {
		socket net.Conn
		peer   netip.AddrPort
		err    error
	}
	ctx, cancel := context.WithCancel(ctx)
	results, pending := make(chan attempt, len(addrs)), 0
	defer func() {
		cancel()
		for ; pending > 0; pending-- {
			if late := <-results; late.err == nil {
				_ = late.socket.Close() // it was never used
			}
		}
	}()
	var failed attempt
	for len(addrs) > 0 || pending > 0 {
		var next <-chan time.Time
		if len(addrs) > 0 {
			peer := netip.AddrPortFrom(addrs[0], port)
			addrs, next, pending = addrs[1:], time.After(attemptDelay), pending+1
			go func() {
				socket, err := c.dial(ctx, transport, peer)
				results <- attempt{socket, peer, err}
			}()
		}
		select {
		case <-next:
		case result := <-results:
			pending--
			if result.err == nil {
				return result.socket, result.peer, nil
			}
			if failed.err == nil || errors.Is(failed.err, syscall.ENETUNREACH) { // a missing route says the least
				failed = result
			}
		}
	}
	return nil, failed.peer, failed.err
}

func (c *Client) dial(ctx context.Context, transport string, peer netip.AddrPort) (net.Conn, error) {
	if err := c.passNew(); err != nil {
		return nil, err
	}
	switch {
	case transport == policy.ProtocolTCP && c.config.Dial != nil:
		return c.config.Dial(ctx, peer)
	case transport != policy.ProtocolTCP && c.config.DialDatagram != nil:
		return c.config.DialDatagram(ctx, transport, peer)
	case transport == policy.ProtocolICMP:
		return dialEcho(peer.Addr())
	}
	return new(net.Dialer).DialContext(ctx, transport, peer.String())
}
