package guard

import (
	"net/netip"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/socket"
	syscalls "gvisor.dev/gvisor/pkg/sentry/syscalls/linux"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

// The gateway decides on all that leaves. The guard tells it who owns each socket,
// and records what stays inside the sandbox.

var noRouteDenial = &denial{"guard:no-route", "the sandbox has no route to this address"}

// withSocket calls use with the socket that fd refers to.
func (c call) withSocket(fd int32, use func(s socket.Socket, blocking bool) outcome) outcome {
	f := c.t.GetFile(fd)
	if f == nil {
		return failure(linuxerr.EBADF)
	}
	defer f.DecRef(c.t)
	s, ok := f.Impl().(socket.Socket)
	if !ok {
		return failure(linuxerr.ENOTSOCK)
	}
	return use(s, f.StatusFlags()&linux.O_NONBLOCK == 0)
}

// protocolOf returns "" for a socket that cannot reach another process.
func protocolOf(s socket.Socket) string {
	switch family, kind, protocol := s.Type(); {
	case family == linux.AF_UNIX:
		return "unix"
	case family != linux.AF_INET && family != linux.AF_INET6:
		return ""
	case kind == linux.SOCK_STREAM:
		return "tcp"
	case protocol == linux.IPPROTO_ICMP || protocol == linux.IPPROTO_ICMPV6:
		return "icmp"
	}
	return "udp"
}

// socketRecord describes an address, and returns it too if it is an IP address.
func socketRecord(recordType ring.Type, protocol string, raw []byte) (*ring.Record, netip.Addr) {
	r := &ring.Record{Type: recordType, Op: protocol}
	if protocol == "unix" && len(raw) > 2 {
		if r.Path = string(raw[2:]); r.Path[0] == 0 {
			r.Path = "@" + r.Path[1:]
		}
		r.Path, _, _ = strings.Cut(r.Path, "\x00")
		return r, netip.Addr{}
	}
	full, family, err := socket.AddressAndFamily(raw)
	if err != nil || family != linux.AF_INET && family != linux.AF_INET6 {
		return r, netip.Addr{}
	}
	addr, ok := netip.AddrFromSlice(full.Addr.AsSlice())
	if !ok {
		if addr = netip.IPv4Unspecified(); family == linux.AF_INET6 {
			addr = netip.IPv6Unspecified()
		}
	}
	addr = addr.Unmap()
	r.Path, r.Num = addr.String(), uint64(full.Port)
	return r, addr
}

// localRecord describes the socket's own address.
func (c call) localRecord(recordType ring.Type, s socket.Socket) *ring.Record {
	var raw []byte
	if name, _, err := s.GetSockName(c.t); err == nil && name != nil {
		raw = make([]byte, name.SizeBytes())
		name.MarshalBytes(raw)
	}
	r, _ := socketRecord(recordType, protocolOf(s), raw)
	return r
}

// localPort binds the socket if need be, so that its port is known before its first packet.
// It returns 0 if no port is free. The call must then fail, or its flow would have no owner.
func (c call) localPort(s socket.Socket) uint64 {
	if port := c.localRecord(ring.Socket, s).Num; port != 0 {
		return port
	}
	family, _, _ := s.Type()
	anyAddress := make([]byte, (*linux.SockAddrInet6)(nil).SizeBytes())
	anyAddress[0] = byte(family)
	_ = s.Bind(c.t, anyAddress) // another thread may have bound it
	return c.localRecord(ring.Socket, s).Num
}

func (c call) connect() outcome {
	return c.withSocket(c.args[0].Int(), func(s socket.Socket, blocking bool) outcome {
		raw, err := syscalls.CaptureAddress(c.t, c.args[1].Pointer(), c.uint(2))
		if err != nil {
			return failure(err)
		}
		r, addr := socketRecord(ring.Connect, protocolOf(s), raw)
		leaves := addr.IsValid() && !addr.IsLoopback() && !addr.IsUnspecified() && addr != c.plan.Address && addr != c.plan.Address6
		if leaves {
			owner := *r
			if owner.Type, owner.Num2 = ring.Socket, c.localPort(s); owner.Num2 == 0 && r.Op != "" && r.Op != "unix" {
				return failure(linuxerr.EADDRNOTAVAIL)
			}
			if r.Op == "udp" {
				c.senders[owner.Num2].Store(c.proc.id.Load())
			}
			c.report(&owner, nil)
		}
		err = s.Connect(c.t, raw, blocking).ToError()
		switch {
		case leaves && linuxerr.Equals(linuxerr.ENETUNREACH, err):
			c.report(r, noRouteDenial)
		case leaves || r.Op == "" || r.Path == "":
		case err == nil || r.Op == "tcp" && (linuxerr.Equals(linuxerr.EINPROGRESS, err) || linuxerr.Equals(linuxerr.ECONNREFUSED, err)):
			c.report(r, nil)
		}
		return failure(linuxerr.ConvertIntr(err, linuxerr.ERESTARTSYS))
	})
}

// send names the sender of datagrams, whenever it is another than last time.
func (c call) send() outcome {
	return c.withSocket(c.args[0].Int(), func(s socket.Socket, _ bool) outcome {
		if protocol := protocolOf(s); protocol == "udp" || protocol == "icmp" {
			port, id := c.localPort(s), c.proc.id.Load()
			if port == 0 {
				return failure(linuxerr.EAGAIN)
			}
			// A ping socket's port is the identifier that gVisor writes into each echo
			// request. Those are numbered apart from UDP's ports, which senders holds.
			if protocol == "icmp" || c.senders[port].Load() != id {
				c.report(&ring.Record{Type: ring.Socket, Op: protocol, Num2: port}, nil)
			}
			if protocol == "udp" {
				c.senders[port].Store(id)
			}
		}
		return c.proceed()
	})
}

// bind names the server of a UDP port, which has no other call to show it.
func (c call) bind() outcome {
	return c.withSocket(c.args[0].Int(), func(s socket.Socket, _ bool) outcome {
		o := c.proceed()
		if o.err == nil && protocolOf(s) == "udp" {
			c.report(c.localRecord(ring.Bound, s), nil)
		}
		return o
	})
}

// remoteOf returns the address and port that an IP socket is connected to, or "".
func (c call) remoteOf(s socket.Socket) string {
	name, _, err := s.GetPeerName(c.t)
	if err != nil || name == nil {
		return ""
	}
	raw := make([]byte, name.SizeBytes())
	name.MarshalBytes(raw)
	if r, addr := socketRecord(ring.Socket, "", raw); addr.IsValid() {
		return netip.AddrPortFrom(addr, uint16(r.Num)).String()
	}
	return ""
}

func (c call) listen() outcome { return c.serve(ring.Listen) }
func (c call) accept() outcome { return c.serve(ring.Accept) }

// serve records a successful call with the address that the socket listens on.
func (c call) serve(recordType ring.Type) outcome {
	return c.withSocket(c.args[0].Int(), func(s socket.Socket, _ bool) outcome {
		o := c.proceed()
		if o.err == nil {
			c.report(c.localRecord(recordType, s), nil)
		}
		return o
	})
}
