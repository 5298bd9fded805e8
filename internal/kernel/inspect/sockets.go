package inspect

import (
	"fmt"
	"net/netip"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/marshal"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/socket"
	"gvisor.dev/gvisor/pkg/syserr"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

var tcpStates = map[uint32]string{
	linux.TCP_ESTABLISHED: "established", linux.TCP_SYN_SENT: "syn-sent", linux.TCP_SYN_RECV: "syn-received",
	linux.TCP_FIN_WAIT1: "fin-wait-1", linux.TCP_FIN_WAIT2: "fin-wait-2", linux.TCP_TIME_WAIT: "time-wait", linux.TCP_CLOSE: "closed",
	linux.TCP_CLOSE_WAIT: "close-wait", linux.TCP_LAST_ACK: "last-ack", linux.TCP_LISTEN: "listening", linux.TCP_CLOSING: "closing",
}

func describeSocket(t *kernel.Task, s socket.Socket) *plan.Socket {
	d := new(plan.Socket)
	switch family, kind, protocol := s.Type(); {
	case family == linux.AF_UNIX:
		d.Protocol = "unix"
	case family != linux.AF_INET && family != linux.AF_INET6:
		return &plan.Socket{Protocol: fmt.Sprint("family ", family)}
	case kind == linux.SOCK_STREAM:
		d.Protocol, d.State = "tcp", tcpStates[s.State()]
	case protocol == linux.IPPROTO_ICMP || protocol == linux.IPPROTO_ICMPV6:
		d.Protocol = "icmp"
	default:
		d.Protocol = "udp"
	}
	d.Local, d.Remote = address(s.GetSockName(t)), address(s.GetPeerName(t))
	return d
}

// address returns "" for an end that has none.
func address(a linux.SockAddr, size uint32, err *syserr.Error) string {
	if err != nil {
		return ""
	}
	switch a := a.(type) {
	case *linux.SockAddrInet:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), socket.Ntohs(a.Port)).String()
	case *linux.SockAddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), socket.Ntohs(a.Port)).String()
	case *linux.SockAddrUnix:
		if raw := marshal.Marshal(a); size > 2 {
			name := string(raw[2:min(int(size), len(raw))])
			if name[0] == 0 {
				name = "@" + name[1:]
			}
			return strings.TrimRight(name, "\x00")
		}
	}
	return ""
}
