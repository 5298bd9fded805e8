package wire

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"
)

// ErrRefused means that nothing listens on a port of the guest.
var ErrRefused = errors.New("connection was refused")

// Connect opens a TCP flow from an IPv4 address to a port of the guest, and calls serve with it.
// The flow counts against MaxFlows, and is closed when serve returns.
func (w *Wire) Connect(from netip.Addr, guestPort uint16, serve func(*Conn)) error {
	if err := w.reserve(); err != nil {
		return err
	}
	defer w.release()
	queue := new(waiter.Queue)
	endpoint, failure := w.stack.NewEndpoint(tcp.ProtocolNumber, header.IPv4ProtocolNumber, queue)
	if failure != nil {
		return errors.New(failure.String())
	}
	if failure := w.handshake(endpoint, queue, from, guestPort); failure != nil {
		endpoint.Close()
		err := ErrRefused
		if _, refused := failure.(*tcpip.ErrConnectionRefused); !refused {
			err = errors.New(failure.String())
		}
		return fmt.Errorf("connecting to port %d of the sandbox: %w", guestPort, err)
	}
	conn := w.newConn(queue, endpoint)
	defer conn.finish()
	serve(conn)
	return nil
}

func (w *Wire) reserve() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() != nil {
		return net.ErrClosed
	}
	if w.flows >= MaxFlows {
		return fmt.Errorf("the sandbox has %d connections open", MaxFlows)
	}
	w.flows++
	w.workers.Add(1)
	return nil
}

func (w *Wire) handshake(endpoint tcpip.Endpoint, queue *waiter.Queue, from netip.Addr, guestPort uint16) tcpip.Error {
	entry, ready := waiter.NewChannelEntry(waiter.WritableEvents)
	queue.EventRegister(&entry)
	defer queue.EventUnregister(&entry)
	if err := endpoint.Bind(tcpip.FullAddress{NIC: nic, Addr: fromAddr(from)}); err != nil {
		return err
	}
	err := endpoint.Connect(tcpip.FullAddress{NIC: nic, Addr: fromAddr(w.link.guest), Port: guestPort})
	if _, started := err.(*tcpip.ErrConnectStarted); !started {
		return err
	}
	select {
	case <-ready:
		return endpoint.LastError()
	case <-w.ctx.Done():
		return &tcpip.ErrAborted{}
	case <-time.After(handshakeTimeout):
		return &tcpip.ErrTimeout{}
	}
}
