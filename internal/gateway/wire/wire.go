// Package wire ends a sandbox's only network link in a TCP/IP stack of our own.
//
// The link is one SOCK_SEQPACKET socket. Each message is a bare IP packet with no
// link-layer header, and neither end checks checksums. The far end is hostile.
package wire

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/zariba-sandbox/zariba/internal/kernel/acks"
)

// MTU is what the guest's end of the link is configured with.
const MTU = 65535 // so that IPv4 never needs fragments

// The addresses on the link. Do not change them at run time.
//
// Those of IPv4 lie in 198.18.0.0/15, and Synthetic6 in 2001:2::/48. Both are reserved for
// benchmarks, so they hide no real network. GuestAddr6 is a unique local address, which makes
// resolvers sort IPv4 first (RFC 6724, rule 5).
var (
	GuestAddr   = netip.AddrFrom4([4]byte{198, 18, 0, 2}) // but for a member of a group
	GatewayAddr = netip.AddrFrom4([4]byte{198, 18, 0, 1}) // the default route and the resolver
	// Synthetic holds the addresses that stand for names.
	Synthetic = netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 19, 0, 0}), 16)

	GuestAddr6   = netip.AddrFrom16([16]byte{0xfd, 0x7a, 0x61, 0x72, 0x69, 0x62, 15: 2})
	GatewayAddr6 = netip.AddrFrom16([16]byte{0xfd, 0x7a, 0x61, 0x72, 0x69, 0x62, 15: 1})
	// Synthetic6 holds a twin of each address in Synthetic, which makes up its last four bytes.
	Synthetic6 = netip.PrefixFrom(netip.AddrFrom16([16]byte{0x20, 0x01, 0, 2, 12: 198, 19}), 112)
)

// Limits on what the guest can make us hold.
const (
	MaxFlows      = 12288 // TCP flows, from the SYN until both ends have closed
	MaxHalfOpen   = 1024  // of those, the ones whose handshake is not complete
	MaxLargeFlows = 256   // of those, the ones with large buffers

	// Buffers are per flow and direction; the stack's receive buffer is twice its window.
	// A flow has small ones until it has filled one. The guest drops what does not fit in
	// the socket's buffer, so a still larger window would only buy retransmissions.
	smallBuffer      = 8 << 10
	largeBuffer      = 256 << 10
	socketBuffer     = 4 << 20
	datagramQueue    = 64 // when it is full, the link is not read
	handshakeTimeout = 10 * time.Second
	lingerTimeout    = 2 * time.Minute // for the guest to take the last bytes of a closed flow
	probeInterval    = 10 * time.Second
	finWait2Timeout  = 10 * time.Second

	nic = 1
)

// Flow names a guest socket and its destination.
type Flow struct {
	Protocol string // "tcp", "udp" or "icmp"
	SrcPort  uint16 // for an ICMP echo, its identifier
	Dst      netip.AddrPort
}

// Src returns the guest's end of the flow, given its IPv4 address.
func (f Flow) Src(guest netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(guestOf(guest, f.Dst.Addr()), f.SrcPort)
}

// Tap sees each packet, in parts that it must not keep. It is called concurrently.
type Tap func(fromGuest bool, parts ...[]byte)

// Handler decides what becomes of the guest's traffic.
type Handler interface {
	// Stream serves one TCP flow on a goroutine of its own. If it returns without
	// having accepted the flow, the guest gets a reset.
	Stream(*Request)
	// Datagram handles a UDP datagram or an echo request. Calls come one at a time.
	Datagram(*Datagram)
	// Unreachable reports that the guest has no socket for a UDP datagram. The flow is as a reply would have shown it. It must not wait.
	Unreachable(Flow)
	// Overflow reports a TCP flow that is reset because a limit is reached.
	Overflow(flow Flow, reason string)
	// Dropped reports a packet that is malformed, forged or of a kind that is never carried.
	Dropped(reason string)
}

// Pair returns the two ends of a new link, with the largest buffers that the host grants.
func Pair() (gateway, guest *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("creating the wire: %w", err)
	}
	gateway, guest = os.NewFile(uintptr(fds[0]), "wire"), os.NewFile(uintptr(fds[1]), "guest wire")
	for _, fd := range fds {
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer) == nil {
			continue
		}
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer); err != nil {
			return nil, nil, errors.Join(fmt.Errorf("sizing the wire: %w", err), gateway.Close(), guest.Close())
		}
	}
	return gateway, guest, nil
}

// Wire is the gateway's end of a link.
type Wire struct {
	handler   Handler
	link      *link
	stack     *stack.Stack
	forwarder *tcp.Forwarder
	datagrams chan *Datagram // closed by run
	workers   sync.WaitGroup // one for each flow, one for datagrams; others than run add under mu, while ctx lasts
	ctx       context.Context
	done      chan struct{} // closed by run

	mu       sync.Mutex
	large    atomic.Int32 // flows with large buffers; may be read without mu
	flows    int
	halfOpen map[stack.TransportEndpointID]struct{}
}

// Start serves the link until the guest closes it or Close is called.
// It takes over socket, also when it fails. Guest is the guest's IPv4 address; tap may be nil.
func Start(socket *os.File, guest netip.Addr, handler Handler, tap Tap) (*Wire, error) {
	l, err := newLink(socket)
	if err != nil {
		return nil, fmt.Errorf("opening the wire: %w", err)
	}
	l.tap, l.guest = tap, guest
	ctx, cancel := context.WithCancel(context.Background())
	w := &Wire{
		handler:   handler,
		link:      l,
		datagrams: make(chan *Datagram, datagramQueue),
		ctx:       ctx,
		done:      make(chan struct{}),
		halfOpen:  make(map[stack.TransportEndpointID]struct{}),
		stack: stack.New(stack.Options{
			NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, ipv6.NewProtocol},
			TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol},
		}),
	}
	if err := w.configure(); err != nil {
		cancel()
		l.Close()
		w.stack.Destroy()
		return nil, fmt.Errorf("configuring the network stack: %s", err)
	}
	go w.run(cancel)
	return w, nil
}

func (w *Wire) configure() tcpip.Error {
	sack, linger := tcpip.TCPSACKEnabled(true), tcpip.TCPLingerTimeoutOption(finWait2Timeout)
	// The link neither reorders nor repeats packets, so TIME-WAIT has nothing to guard
	// against; it would only make the stack ignore a guest that reuses a port.
	timeWait := tcpip.TCPTimeWaitTimeoutOption(0)
	for _, option := range []tcpip.SettableTransportProtocolOption{
		&sack, &linger, &timeWait,
		&tcpip.TCPSendBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: smallBuffer, Max: smallBuffer},
		&tcpip.TCPReceiveBufferSizeRangeOption{Min: tcp.MinBufferSize, Default: 2 * smallBuffer, Max: 2 * largeBuffer}, // Max sets the window scale
	} {
		if err := w.stack.SetTransportProtocolOption(tcp.ProtocolNumber, option); err != nil {
			return err
		}
	}
	w.forwarder = tcp.NewForwarder(w.stack, 2*smallBuffer, MaxHalfOpen, w.serveFlow)
	w.stack.SetTransportProtocolHandler(tcp.ProtocolNumber, w.admit)
	if err := w.stack.CreateNIC(nic, acks.Delay(w.link)); err != nil {
		return err
	}
	w.stack.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}, {Destination: header.IPv6EmptySubnet, NIC: nic}})
	if err := w.stack.SetPromiscuousMode(nic, true); err != nil {
		return err
	}
	return w.stack.SetSpoofing(nic, true)
}

func (w *Wire) run(cancel context.CancelFunc) {
	defer close(w.done)
	w.workers.Go(func() {
		for d := range w.datagrams {
			w.handler.Datagram(d)
		}
	})
	w.link.readLoop(w.receive)
	w.link.Close()
	w.mu.Lock()
	cancel()
	w.mu.Unlock()
	close(w.datagrams)

	idle := make(chan struct{})
	go func() {
		w.workers.Wait()
		close(idle)
	}()
	// A flow may begin its handshake after one sweep, so sweep until none is left.
	for {
		for _, endpoint := range w.stack.RegisteredEndpoints() {
			endpoint.Abort()
		}
		select {
		case <-idle:
			w.stack.Destroy()
			return
		case <-time.After(2 * time.Millisecond):
		}
	}
}

// Close ends every flow and waits until all calls to the handler have returned.
func (w *Wire) Close() {
	w.link.Close()
	<-w.done
}
