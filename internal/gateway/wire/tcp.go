package wire

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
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
		if endpoint := r.wire.stack.FindTransportEndpoint(header.IPv4ProtocolNumber, tcp.ProtocolNumber, r.id, nic); endpoint != nil {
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
	c := &Conn{TCPConn: gonet.NewTCPConn(queue, endpoint), endpoint: endpoint}
	c.ctx, c.cancel = context.WithCancel(r.wire.ctx)
	check := func(waiter.EventMask) {
		switch tcp.EndpointState(endpoint.State()) {
		case tcp.StateClose, tcp.StateError, tcp.StateTimeWait:
			c.cancel()
		}
	}
	entry := waiter.NewFunctionEntry(waiter.EventHUp|waiter.EventErr, check)
	queue.EventRegister(&entry) // the queue ends with the endpoint
	check(0)
	r.accepted = c
	return c, nil
}

// Conn is an accepted TCP flow.
type Conn struct {
	*gonet.TCPConn

	endpoint       tcpip.Endpoint
	ctx            context.Context
	cancel         context.CancelFunc
	closing        sync.Once
	sent, received atomic.Uint64
}

// Context ends when the flow does, even if nobody is reading from it.
func (c *Conn) Context() context.Context { return c.ctx }

// Counts returns how many bytes were read from the guest and written to it.
func (c *Conn) Counts() (sent, received uint64) { return c.sent.Load(), c.received.Load() }

// Read reads what the guest sent.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	c.sent.Add(uint64(n))
	return n, err
}

// Write sends p to the guest.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.TCPConn.Write(p)
	c.received.Add(uint64(n))
	return n, err
}

// Close ends the flow once the guest has taken what was written.
func (c *Conn) Close() error {
	c.closing.Do(c.endpoint.Close)
	return nil
}

// Reset ends the flow at once.
func (c *Conn) Reset() { c.endpoint.Abort() }

// finish waits until the stack has let go of the flow, whose buffers count
// against MaxFlows for as long as they exist.
func (c *Conn) finish() {
	defer c.cancel()
	c.closing.Do(c.endpoint.Close)
	timeout := time.NewTimer(lingerTimeout)
	defer timeout.Stop()
	select {
	case <-c.ctx.Done():
	case <-timeout.C:
		c.Reset()
	}
}
