package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/relay"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// MaxInbound is how many TCP connections can be open to all published ports.
	MaxInbound = 1024

	acceptRetry = 100 * time.Millisecond // after a failure, such as a want of descriptors
)

// Publish carries what comes to listener, a net.Listener or a net.PacketConn, to a port
// of the sandbox. Call it after Serve. It takes over listener, also when it fails.
func (g *Gateway) Publish(listener io.Closer, guestPort uint16) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed || g.wire == nil || guestPort == 0 {
		return errors.Join(errors.New("the gateway is not serving, or the port is 0"), listener.Close())
	}
	port := &published{router: g.router, wire: g.wire, guestPort: guestPort}
	switch listener := listener.(type) {
	case net.Listener:
		port.reason = fmt.Sprintf("port %d is published on %s", guestPort, listener.Addr())
		g.router.workers.Go(func() { port.serveStreams(listener) })
	case net.PacketConn:
		port.reason = fmt.Sprintf("port %d is published on %s", guestPort, listener.LocalAddr())
		g.router.workers.Go(func() { port.serveDatagrams(listener) })
	default:
		return errors.Join(fmt.Errorf("cannot publish a %T", listener), listener.Close())
	}
	g.listeners = append(g.listeners, listener)
	return nil
}

// published is a port of the sandbox that is open to the host.
type published struct {
	*router
	wire      *wire.Wire
	guestPort uint16
	reason    string
}

// inboundTable holds what has come in through published ports.
type inboundTable struct {
	streams atomic.Int32

	mu       sync.Mutex
	byPeer   map[peerKey]*visitor
	byPort   map[uint16]*visitor // by the port of the gateway that stands for the peer
	lastPort uint16
}

// admit logs a peer's arrival, and reports whether it may come in.
func (p *published) admit(protocol string, peer net.Addr, full bool) (event.Net, bool) {
	details := event.Net{Conn: p.lastConn.Add(1), Protocol: protocol, Addr: p.guestAddr().String(), Port: p.guestPort, Peer: peer.String()}
	logged := details
	e := &event.Event{Kind: event.NetAccept, Verdict: event.Allow, Rule: record.RulePublish, Reason: p.reason, Net: &logged}
	if full {
		e.Verdict, e.Rule, e.Reason = event.Deny, record.RuleLimit, "too many peers use the published ports"
	} else if d := p.rules.Current().DecideAnswer(); !d.Allowed {
		e.Verdict, e.Rule, e.Reason = event.Deny, d.Rule, d.Reason
	}
	return details, p.recorder.Record(e) && e.Verdict == event.Allow
}

// pause waits after a listener's failure, and reports whether to try again.
func (r *router) pause(err error) bool {
	select {
	case <-r.ctx.Done():
		return false
	case <-time.After(acceptRetry):
		return !errors.Is(err, net.ErrClosed)
	}
}

func (p *published) serveStreams(listener net.Listener) {
	for {
		peer, err := listener.Accept()
		if err != nil {
			if !p.pause(err) {
				return
			}
			continue
		}
		details, ok := p.admit("tcp", peer.RemoteAddr(), p.inbound.streams.Add(1) > MaxInbound)
		if !ok {
			p.inbound.streams.Add(-1)
			abort(peer)
			continue
		}
		sent := p.awaitSending()
		p.workers.Go(func() {
			defer sent()
			defer p.inbound.streams.Add(-1)
			p.serveStream(peer, details, sent)
		})
	}
}

func (p *published) serveStream(peer net.Conn, details event.Net, sent func()) {
	ctx, cancel := context.WithCancelCause(p.ctx)
	defer cancel(nil)
	revoke := func(d policy.Decision) { cancel(errors.New(d.Reason)) }
	if d, hold := p.rules.Hold((*policy.Network).DecideAnswer, revoke); d.Allowed {
		defer hold.Release()
	} else {
		revoke(d)
	}
	err := p.wire.Connect(wire.GatewayAddr, p.guestPort, func(conn *wire.Conn) {
		from, _ := conn.LocalAddr().(*net.TCPAddr)
		if from != nil {
			defer p.label(p.flowOf("tcp", uint16(from.Port)), details, nil).Close()
		}
		err := p.relay.Carry(ctx, relay.Stream{Guest: conn, Server: p.metered(peer, details), Sent: sent})
		if err != nil && ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		details.Sent, details.Received = conn.Counts()
		p.leave(details, err)
		sent()
	})
	if err != nil {
		abort(peer)
		p.leave(details, err)
	}
}

// leave logs the end of an inbound flow.
func (p *published) leave(details event.Net, err error) {
	var reason string
	if err != nil && details.Protocol == "tcp" && p.ctx.Err() != nil {
		reason = reasonEnded
	} else if err != nil && !errors.Is(err, context.Canceled) {
		reason = err.Error()
	}
	p.recordClose(details, reason, nil)
}

// metered returns a peer's connection, on which the sandbox's bytes leave like any others.
func (p *published) metered(peer net.Conn, details event.Net) net.Conn {
	details.Host, _, _ = net.SplitHostPort(details.Peer)
	return &answering{checkedConn{peer, func(n int) error {
		p.recorder.Sending(&details, nil, n)
		return nil
	}}, p.upstream}
}

type answering struct {
	checkedConn
	upstream *upstream.Client
}

func (a *answering) Write(p []byte) (int, error) {
	_ = a.check(len(p)) // it only counts
	return a.upstream.Answer(p, false, a.Conn.Write)
}

// abort closes a host's connection, and drops what has not left yet.
func abort(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0) // it may be closed already
	}
	_ = conn.Close() // likewise
}
