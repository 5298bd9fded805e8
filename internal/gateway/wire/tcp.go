package wire

import (
	"fmt"
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

// Request is a TCP flow that the guest has asked for and that is not yet answered.
type Request struct {
	Flow

	wire     *Wire
	id       stack.TransportEndpointID
	syn      *tcp.ForwarderRequest // nil once answered
	accepted *Conn
}

func tcpFlow(id stack.TransportEndpointID) Flow {
	return Flow{Protocol: "tcp", SrcPort: id.RemotePort, Dst: netip.AddrPortFrom(toAddr(id.LocalAddress), id.LocalPort)}
}

// admit sees each segment that belongs to no flow. Returning false resets its sender.
// It reserves the flow before the forwarder starts a goroutine for it, so that the
// number of those is bounded and run can wait for each.
func (w *Wire) admit(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
	flags := header.TCP(pkt.TransportHeader().Slice()).Flags()
	if flags&(header.TCPFlagSyn|header.TCPFlagAck|header.TCPFlagRst|header.TCPFlagFin) != header.TCPFlagSyn {
		return false
	}
	var full string
	w.mu.Lock()
	_, repeated := w.halfOpen[id]
	switch {
	case repeated:
	case w.flows >= MaxFlows:
		full = fmt.Sprintf("the sandbox has %d connections open", MaxFlows)
	case len(w.halfOpen) >= MaxHalfOpen:
		full = fmt.Sprintf("the sandbox has %d half-open connections", MaxHalfOpen)
	default:
		w.flows++
		w.halfOpen[id] = struct{}{}
	}
	w.mu.Unlock()
	if repeated {
		return true
	}
	if full != "" {
		w.handler.Overflow(tcpFlow(id), full)
		return false
	}
	w.workers.Add(1)
	if w.forwarder.HandlePacket(id, pkt) {
		return true
	}
	w.answered(id)
	w.release()
	return false
}

func (w *Wire) answered(id stack.TransportEndpointID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.halfOpen, id)
}

func (w *Wire) release() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flows--
	w.workers.Done()
}

func (w *Wire) serveFlow(syn *tcp.ForwarderRequest) {
	defer w.release()
	r := &Request{Flow: tcpFlow(syn.ID()), wire: w, id: syn.ID(), syn: syn}
	w.handler.Stream(r)
	if r.syn != nil {
		r.complete(true)
	}
	if r.accepted != nil {
		r.accepted.finish()
	}
}

func (r *Request) complete(reset bool) {
	r.syn.Complete(reset)
	r.syn = nil
	r.wire.answered(r.id)
}

// Accept completes the handshake. Call it at most once. The connection is closed
// when the handler returns.
func (r *Request) Accept() (*Conn, error) {
	timeout := time.AfterFunc(handshakeTimeout, func() {
		if endpoint := r.wire.stack.FindTransportEndpoint(networkOf(r.Dst.Addr()), tcp.ProtocolNumber, r.id, nic); endpoint != nil {
			endpoint.Abort()
		}
	})
	queue := new(waiter.Queue)
	endpoint, err := r.syn.CreateEndpoint(queue)
	timeout.Stop()
	r.complete(err != nil)
	if err != nil {
		return nil, fmt.Errorf("the TCP handshake failed: %s", err)
	}
	r.accepted = r.wire.newConn(queue, endpoint)
	return r.accepted, nil
}
