package gateway

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
)

// The ports of the gateway that stand for peers.
const firstVisitorPort, visitorPorts = 32768, 32768

type peerKey struct {
	port *published
	peer string
}

// visitor is one peer of a published UDP port.
type visitor struct {
	key            peerKey
	port           uint16 // of the gateway
	socket         net.PacketConn
	peer           net.Addr
	idle           *time.Timer // only the peer keeps it from running out
	end            context.CancelCauseFunc
	sent, received atomic.Uint64
}

// flowOf returns an inbound flow as the guest's replies show it.
func (p *published) flowOf(protocol string, gatewayPort uint16) Flow {
	return Flow{Protocol: protocol, SrcPort: p.guestPort, Dst: netip.AddrPortFrom(wire.GatewayAddr, gatewayPort)}
}

func (p *published) serveDatagrams(socket net.PacketConn) {
	buf := make([]byte, maxDatagram)
	for {
		n, peer, err := socket.ReadFrom(buf)
		if err != nil {
			if !p.pause(err) {
				return
			}
			continue
		}
		switch v := p.visitor(socket, peer); {
		case v == nil:
		case p.wire.SendUDP(netip.AddrPortFrom(wire.GatewayAddr, v.port), p.guestPort, buf[:n]):
			v.idle.Reset(datagramIdle)
			v.received.Add(uint64(n))
		default:
			p.Dropped("an inbound datagram larger than the MTU")
		}
	}
}

// visitor returns the entry of a peer, which it makes if there is room.
func (p *published) visitor(socket net.PacketConn, peer net.Addr) *visitor {
	table, key := &p.inbound, peerKey{p, peer.String()}
	table.mu.Lock()
	v, full := table.byPeer[key], len(table.byPeer) >= MaxDatagramFlows
	if d := p.rules.Current().DecideAnswer(); !d.Allowed {
		table.mu.Unlock()
		p.Dropped(d.Reason)
		return nil
	}
	if v != nil || full {
		table.mu.Unlock()
		if v == nil {
			p.Dropped("too many peers use the published UDP ports")
		}
		return v
	}
	ctx, end := context.WithCancelCause(p.ctx)
	v = &visitor{key: key, socket: socket, peer: peer, end: end, idle: time.AfterFunc(datagramIdle, func() { end(errIdle) })}
	table.add(v)
	table.mu.Unlock()

	details, ok := p.admit("udp", peer, false)
	stream := p.label(p.flowOf("udp", v.port), details, nil)
	p.workers.Go(func() {
		defer stream.Close()
		<-ctx.Done()
		p.forget(v, details, context.Cause(ctx))
	})
	if !ok {
		end(p.recorder.Err())
		return nil
	}
	return v
}

// add gives v a free port. The caller holds the lock, and has seen that there is room.
func (t *inboundTable) add(v *visitor) {
	if t.byPeer == nil {
		t.byPeer, t.byPort = map[peerKey]*visitor{}, map[uint16]*visitor{}
	}
	for v.port == 0 || t.byPort[v.port] != nil {
		t.lastPort = (t.lastPort + 1) % visitorPorts
		v.port = firstVisitorPort + t.lastPort
	}
	t.byPeer[v.key], t.byPort[v.port] = v, v
}

func (p *published) forget(v *visitor, details event.Net, cause error) {
	v.idle.Stop()
	p.inbound.mu.Lock()
	delete(p.inbound.byPeer, v.key)
	delete(p.inbound.byPort, v.port)
	p.inbound.mu.Unlock()
	details.Sent, details.Received = v.sent.Load(), v.received.Load()
	p.leave(details, cause)
}

// answerInbound reports whether d goes from a published port to one of its peers, and sends it there.
func (r *router) answerInbound(d *wire.Datagram) bool {
	if d.Protocol != "udp" || d.Dst.Addr() != wire.GatewayAddr {
		return false
	}
	r.inbound.mu.Lock()
	v := r.inbound.byPort[d.Dst.Port()]
	r.inbound.mu.Unlock()
	if v == nil || v.key.port.guestPort != d.SrcPort {
		return false
	}
	n, err := r.upstream.Answer(d.Payload, true, func(p []byte) (int, error) { return v.socket.WriteTo(p, v.peer) })
	if v.sent.Add(uint64(n)); err != nil {
		v.end(err)
	}
	return true
}
