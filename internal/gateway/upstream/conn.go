package upstream

import (
	"crypto/x509"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// route is one way to a target that the policy allows.
type route struct {
	target   policy.Target // with a normalised host and no caller
	verified bool          // the gateway verifies the target's certificate
	raw      bool          // it carries one flow, and is never pooled
	addr     netip.Addr    // vetted; invalid if the proxy is given the name
}

// conn is a socket of the host. Every byte that leaves passes its Write.
type conn struct {
	net.Conn
	route
	client    *Client
	peer      netip.AddrPort // the vetted address, or else the proxy's
	revoked   atomic.Pointer[Error]
	allowedBy atomic.Pointer[policy.Network]

	// anchors holds, for each TLS session on the socket that only network.trust vouches for,
	// the roots that do. The client's lock guards it.
	anchors [][]*x509.Certificate
}

// Write is where the barrier stands: p was read from the guest before this call, so
// whatever the guest did before sending it has been judged once the gate opens.
func (c *conn) Write(p []byte) (int, error) {
	if err := c.pass(); err != nil {
		return 0, err
	}
	n, err := c.client.budget.write(p, c.datagrams(), c.Conn.Write)
	return n, c.cause(err)
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return n, c.cause(err)
}

// cause replaces the error of a socket that a change of policy has closed with the denial.
func (c *conn) cause(err error) error {
	if err != nil {
		if denial := c.revoked.Load(); denial != nil {
			return denial
		}
	}
	return err
}

// CloseWrite ends the sending half of a TCP connection.
func (c *conn) CloseWrite() error {
	if err := c.pass(); err != nil {
		return err
	}
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return c.cause(half.CloseWrite())
	}
	return errors.ErrUnsupported
}

func (c *conn) RemoteAddr() net.Addr {
	if c.datagrams() {
		return net.UDPAddrFromAddrPort(c.peer)
	}
	return net.TCPAddrFromAddrPort(c.peer)
}

func (c *conn) Close() error {
	c.client.mu.Lock()
	delete(c.client.conns, c)
	c.client.mu.Unlock()
	return c.Conn.Close()
}

// revoke closes the socket and drops what the host has not sent yet.
func (c *conn) revoke(denial *Error) {
	c.revoked.CompareAndSwap(nil, denial)
	_ = c.SetLinger(0) // it may be closed already
	_ = c.Close()      // likewise
}

func (r route) datagrams() bool { return r.target.Transport != policy.ProtocolTCP }

// pass is the gate, and then holds the socket to the rules that the gate has left in force.
func (c *conn) pass() error {
	if err := c.client.Pass(); err != nil {
		return err
	}
	network := c.client.config.Rules.Current()
	if c.allowedBy.Load() != network {
		if refusal := c.judge(network, nil, c.client.interfaceAddrs); refusal != nil {
			return refusal
		}
		c.allowedBy.Store(network)
	}
	return nil
}

// Pass returns once all that the sandbox has done so far is judged, or with why nothing may leave.
func (c *Client) Pass() error {
	if c.ctx.Err() != nil {
		return net.ErrClosed
	}
	return c.config.Gate()
}

// passNew is Pass for a look-up or a dial, which carry data too and so need room in the budget.
func (c *Client) passNew() error {
	if err := c.Pass(); err != nil {
		return err
	}
	_, err := c.budget.take(0, true)
	return err
}
