package upstream

import (
	"crypto/tls"
	"crypto/x509"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// ownerGrace is how long the owner of a flow has to close what a change has taken from it.
const ownerGrace = time.Second

// pools holds all that is reused under one version of the rules. Connections are pooled by
// host and port alone, and a resumed TLS session skips verification, so none of it outlives a change.
type pools struct {
	network    *policy.Network
	roots      func() *x509.CertPool // loaded at the first use, since it takes tens of milliseconds
	sessions   tls.ClientSessionCache
	http1      *http1First
	http2, h2c *http.Transport
}

func (c *Client) newPools(network *policy.Network) *pools {
	var http2, h2c http.Protocols
	http2.SetHTTP1(true)
	http2.SetHTTP2(true)
	h2c.SetUnencryptedHTTP2(true)
	return &pools{
		network:  network,
		roots:    sync.OnceValue(func() *x509.CertPool { return loadRoots(network.Trust) }),
		sessions: tls.NewLRUClientSessionCache(128),
		http1:    c.newHTTP1(), http2: c.transport(http2, "h2", "http/1.1"), h2c: c.transport(h2c),
	}
}

func loadRoots(extra []*x509.Certificate) *x509.CertPool {
	pool, err := x509.SystemCertPool()
	if err != nil {
		pool = x509.NewCertPool() // trusts less, and each failed handshake says so
	}
	for _, cert := range extra {
		pool.AddCert(cert)
	}
	return pool
}

func (p *pools) closeIdle() {
	p.http1.CloseIdleConnections()
	for _, transport := range []*http.Transport{p.http2, p.h2c} {
		transport.CloseIdleConnections()
	}
}

// current returns the pools of the rules in force.
func (c *Client) current() *pools {
	if p := c.pools.Load(); p.network == c.config.Rules.Current() {
		return p
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if old, network := c.pools.Load(), c.config.Rules.Current(); old.network != network && !c.closed {
		c.pools.Store(c.newPools(network))
		c.work.Go(old.closeIdle) // closing TLS writes, and so waits for the gate
	}
	return c.pools.Load()
}

// follow runs within each change of the rules, and closes the sockets that it no longer allows.
// It is the judge of a hold that is never revoked, so that it does not count as a flow.
func (c *Client) follow(network *policy.Network) policy.Decision {
	c.mu.Lock()
	open := slices.Collect(maps.Keys(c.conns))
	c.mu.Unlock()
	own := sync.OnceValues(c.interfaceAddrs)
	for _, socket := range open {
		c.mu.Lock()
		anchors := socket.anchors
		c.mu.Unlock()
		switch refusal := socket.judge(network, anchors, own); {
		case refusal == nil:
		case ownerSees(network, socket.route, refusal):
			// The hold of the flow or request closes it and records why. Were it to end here first, nothing would.
			time.AfterFunc(ownerGrace, func() { socket.revoke(refusal) })
		default:
			if socket.raw {
				c.cut.Add(1)
			}
			socket.revoke(refusal)
		}
	}
	c.current()
	return policy.Decision{Allowed: true}
}

// TakeCut returns how many raw flows changes have closed for their address or trust since the
// last call. Their owners' holds know of neither, so live.Rules does not count them.
func (c *Client) TakeCut() int { return int(c.cut.Swap(0)) }

// ownerSees reports whether DecideRequest and DecideStream give this refusal too.
// They know nothing of trust, of the proxy or of an address that came from DNS.
func ownerSees(network *policy.Network, r route, refusal *Error) bool {
	byRange := refusal.Rule != policy.DefaultRule && refusal.Rule != record.RuleAddress && refusal.Rule != RuleTrust
	return !network.DecideConnect(r.target).Allowed || byRange && r.addr.IsValid() && network.Hosts[r.target.Host] == r.addr
}

// judge returns why network does not allow the route, or nil.
func (r route) judge(network *policy.Network, anchors [][]*x509.Certificate, own func() ([]net.Addr, error)) *Error {
	var d policy.Decision
	if r.addr.IsValid() {
		d = vet(network, r.target, r.addr, own)
	} else {
		d = network.DecideUnresolved(r.target, r.verified)
	}
	if !d.Allowed {
		return denial(d)
	}
	for _, roots := range anchors {
		if !slices.ContainsFunc(roots, func(root *x509.Certificate) bool { return slices.ContainsFunc(network.Trust, root.Equal) }) {
			return &Error{Rule: RuleTrust, Reason: "the policy no longer trusts the root that vouched for the way to " + r.target.Host, Denied: true}
		}
	}
	return nil
}

// anchorsIn returns the roots of chains if all of them are in trust, and otherwise nil.
func anchorsIn(trust []*x509.Certificate, chains [][]*x509.Certificate) (roots []*x509.Certificate) {
	for _, chain := range chains {
		root := chain[len(chain)-1]
		if !slices.ContainsFunc(trust, root.Equal) {
			return nil
		}
		roots = append(roots, root)
	}
	return roots
}

// track puts socket, with the anchors of a new TLS session if any, where Close and changes find it.
// Network is what it was judged by. If it is no longer allowed, track closes it.
func (c *Client) track(socket *conn, network *policy.Network, anchors []*x509.Certificate) error {
	socket.allowedBy.Store(network)
	c.mu.Lock()
	closed := c.closed
	if !closed {
		c.conns[socket] = struct{}{}
	}
	if anchors != nil {
		socket.anchors = append(socket.anchors, anchors)
	}
	all := socket.anchors
	c.mu.Unlock()
	if closed {
		_ = socket.Close() // nothing more is to be sent
		return net.ErrClosed
	}
	if now := c.config.Rules.Current(); now != network {
		if refusal := socket.judge(now, all, c.interfaceAddrs); refusal != nil {
			socket.revoke(refusal)
			return refusal
		}
	}
	return nil
}
