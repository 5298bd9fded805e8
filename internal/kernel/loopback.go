package kernel

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"

	"gvisor.dev/gvisor/pkg/state"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// maxBridging bounds the handshakes in progress. The gateway bounds the connections.
const maxBridging = 1024

// bridges let a published port reach a server that listens on loopback only, as
// development servers do. They take the connections that come from the gateway's own address and find no
// listener, so they occupy no port. A peer has another address, and so no way to loopback.
type bridges struct {
	// held is read-locked around each use of an endpoint, and write-locked while the kernel is saved.
	held sync.RWMutex

	mu    sync.Mutex
	inner map[tcpip.Endpoint]bool // the connections to loopback
}

func (b *bridges) serve(s *stack.Stack, p *plan.Plan) {
	own, gateway := tcpip.AddrFromSlice(p.Address.AsSlice()), tcpip.AddrFromSlice(p.Gateway.AsSlice())
	b.inner = map[tcpip.Endpoint]bool{}
	forwarder := tcp.NewForwarder(s, 0, maxBridging, func(r *tcp.ForwarderRequest) { b.bridge(s, r) })
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, func(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
		return id.LocalAddress == own && id.RemoteAddress == gateway && forwarder.HandlePacket(id, pkt)
	})
}

// hold keeps the bridges still until release, and returns their connections to loopback.
func (b *bridges) hold() (inner []tcpip.Endpoint, release func()) {
	b.held.Lock()
	return slices.Collect(maps.Keys(b.inner)), b.held.Unlock
}

// bridge and all that it calls hold b.held, but for the time that they wait.
func (b *bridges) bridge(s *stack.Stack, r *tcp.ForwarderRequest) {
	b.held.RLock()
	defer b.held.RUnlock()
	port := r.ID().LocalPort
	server := b.dial(s, header.IPv4ProtocolNumber, tcpip.FullAddress{Addr: tcpip.AddrFrom4([4]byte{127, 0, 0, 1}), Port: port})
	if server == nil {
		server = b.dial(s, header.IPv6ProtocolNumber, tcpip.FullAddress{Addr: header.IPv6Loopback, Port: port})
	}
	if server == nil {
		r.Complete(true)
		return
	}
	defer b.close(server)
	client := newEnd()
	var failure tcpip.Error
	client.Endpoint, failure = r.CreateEndpoint(client.queue)
	if r.Complete(failure != nil); failure != nil {
		return
	}
	defer client.Close()
	replied := make(wakeup, 1)
	go func() {
		defer close(replied)
		b.held.RLock()
		defer b.held.RUnlock()
		b.carry(client, server)
	}()
	b.carry(server, client)
	b.wait(replied)
}

func (b *bridges) wait(until wakeup) {
	b.held.RUnlock()
	defer b.held.RLock()
	<-until
}

func (b *bridges) dial(s *stack.Stack, protocol tcpip.NetworkProtocolNumber, to tcpip.FullAddress) *end {
	e := newEnd()
	var err tcpip.Error
	if e.Endpoint, err = s.NewEndpoint(tcp.ProtocolNumber, protocol, e.queue); err != nil {
		return nil
	}
	b.mu.Lock()
	b.inner[e.Endpoint] = true
	b.mu.Unlock()
	if err = e.Connect(to); is[*tcpip.ErrConnectStarted](err) {
		b.wait(e.writable)
		err = e.LastError()
	}
	if err != nil {
		b.close(e)
		return nil
	}
	return e
}

func (b *bridges) close(e *end) {
	e.Close()
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.inner, e.Endpoint)
}

func is[T tcpip.Error](err tcpip.Error) bool {
	_, ok := err.(T)
	return ok
}

// carry passes one direction on. If either end fails, it resets both.
func (b *bridges) carry(to, from *end) {
	var data bytes.Buffer
	for {
		var err tcpip.Error
		wake, reading := to.writable, data.Len() == 0
		if reading {
			wake = from.readable
			_, err = from.Read(&tcpip.LimitedWriter{W: &data, N: 64 << 10}, tcpip.ReadOptions{})
		} else {
			var n int64
			n, err = to.Write(bytes.NewReader(data.Bytes()), tcpip.WriteOptions{})
			data.Next(int(n))
		}
		switch {
		case err == nil:
			b.wait(ready) // a snapshot gets its turn
		case is[*tcpip.ErrWouldBlock](err):
			b.wait(wake)
		case reading && is[*tcpip.ErrClosedForReceive](err):
			_ = to.Shutdown(tcpip.ShutdownWrite) // it fails if the connection has ended already
			return
		default:
			to.Abort()
			from.Abort()
			return
		}
	}
}

// end is one of a bridge's two connections.
type end struct {
	tcpip.Endpoint
	queue              *waiter.Queue
	readable, writable wakeup
}

func newEnd() *end {
	e := &end{queue: new(waiter.Queue), readable: make(wakeup, 1), writable: make(wakeup, 1)}
	for events, wake := range map[waiter.EventMask]wakeup{waiter.ReadableEvents: e.readable, waiter.WritableEvents: e.writable} {
		entry := new(waiter.Entry)
		entry.Init(&listener{wake}, events|waiter.EventHUp|waiter.EventErr)
		e.queue.EventRegister(entry)
	}
	return e
}

type wakeup chan struct{}

// ready never has to be waited for.
var ready = func() wakeup {
	closed := make(wakeup)
	close(closed)
	return closed
}()

// listener is as gVisor's own for channels, but can be saved. Once it is restored it wakes nobody.
type listener struct{ wake wakeup }

func init() { state.Register(new(listener)) }

func (*listener) StateTypeName() string                   { return "zariba/kernel.listener" }
func (*listener) StateFields() []string                   { return nil }
func (*listener) StateSave(state.Sink)                    {}
func (*listener) StateLoad(context.Context, state.Source) {}

// NotifyEvent implements waiter.EventListener.
func (l *listener) NotifyEvent(waiter.EventMask) {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}
