package wire

import (
	"errors"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// link moves packets between the socket and the stack. Unlike gVisor's own fdbased
// link it lets us check each packet first, survives empty messages, and waits for
// room in the socket where that one drops. A guest that does not read thus holds
// up its own network and nothing else, and Close ends the wait.
type link struct {
	file       *os.File
	raw        syscall.RawConn
	tap        Tap
	guest      netip.Addr // its IPv4 address
	dispatcher atomic.Pointer[stack.NetworkDispatcher]
}

// newLink replaces socket with a copy that Go's poller manages.
func newLink(socket *os.File) (*link, error) {
	fd, err := unix.FcntlInt(socket.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	_ = socket.Close() // nothing was written through it
	if err != nil {
		return nil, err
	}
	if kind, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil || kind != unix.SOCK_SEQPACKET {
		return nil, errors.Join(errors.New("not a SOCK_SEQPACKET socket"), unix.Close(fd))
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	l := &link{file: os.NewFile(uintptr(fd), "wire")}
	if l.raw, err = l.file.SyscallConn(); err != nil {
		return nil, errors.Join(err, l.file.Close())
	}
	return l, nil
}

// readLoop passes each message to receive, which must not keep it, until either end closes.
func (l *link) readLoop(receive func(packet []byte)) {
	buf := make([]byte, MTU+1) // one more, to tell an oversized message
	parts := make([][]byte, 1)
	var n int
	var err error
	read := func(fd uintptr) bool {
		n, err = unix.Read(int(fd), buf)
		if n == 0 && err == nil {
			// An empty message reads like the end of the link.
			fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
			if _, err = unix.Poll(fds, 0); err == nil && fds[0].Revents != 0 {
				err = unix.EPIPE
			}
		}
		return err != unix.EAGAIN
	}
	for l.raw.Read(read) == nil {
		if err == nil {
			if parts[0] = buf[:n]; l.tap != nil {
				l.tap(true, parts...)
			}
			receive(buf[:n])
		} else if err != unix.EINTR {
			return
		}
	}
}

// send writes one packet. A failure is a lost packet, or the end that readLoop sees too.
func (l *link) send(parts ...[]byte) {
	if l.tap != nil {
		l.tap(false, parts...)
	}
	_ = l.raw.Write(func(fd uintptr) bool {
		_, err := unix.Writev(int(fd), parts)
		return err != unix.EAGAIN
	})
}

// inject hands a copy of packet to the stack.
func (l *link) inject(protocol tcpip.NetworkProtocolNumber, packet []byte) {
	pkt := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(packet)})
	defer pkt.DecRef()
	(*l.dispatcher.Load()).DeliverNetworkPacket(protocol, pkt)
}

// The remaining methods implement stack.LinkEndpoint.

func (l *link) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	for _, pkt := range packets.AsSlice() {
		l.send(pkt.AsSlices()...)
	}
	return packets.Len(), nil
}

func (*link) Capabilities() stack.LinkEndpointCapabilities {
	return stack.CapabilityRXChecksumOffload | stack.CapabilityTXChecksumOffload
}

func (l *link) Attach(d stack.NetworkDispatcher) { l.dispatcher.Store(&d) }

func (l *link) IsAttached() bool {
	d := l.dispatcher.Load()
	return d != nil && *d != nil
}

func (l *link) Close() { _ = l.file.Close() } // may be called again

func (*link) MTU() uint32                             { return MTU }
func (*link) SetMTU(uint32)                           {}
func (*link) MaxHeaderLength() uint16                 { return 0 }
func (*link) LinkAddress() tcpip.LinkAddress          { return "" }
func (*link) SetLinkAddress(tcpip.LinkAddress)        {}
func (*link) Wait()                                   {}
func (*link) ARPHardwareType() header.ARPHardwareType { return header.ARPHardwareNone }
func (*link) AddHeader(*stack.PacketBuffer)           {}
func (*link) ParseHeader(*stack.PacketBuffer) bool    { return true }
func (*link) SetOnCloseAction(func())                 {}
