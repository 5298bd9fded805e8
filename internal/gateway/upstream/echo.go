package upstream

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync/atomic"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

const echoHeader = 8 // type, code, checksum, identifier and sequence number

var errNotEcho = errors.New("only ICMP echo requests are sent")

// echoConn exchanges ICMP echoes with one address. The identifier on the host's network is
// not the guest's, so the guest cannot receive the replies to another program's pings.
type echoConn struct {
	*icmp.PacketConn
	peer   netip.Addr
	to     net.Addr
	raw    bool
	id     uint16        // on a raw socket; the kernel sets and matches it on a ping socket
	latest atomic.Uint32 // the type and identifier of the guest's latest request
}

// dialEcho prefers a ping socket, which needs no privilege.
func dialEcho(peer netip.Addr) (net.Conn, error) {
	ping, raw, wildcard := "udp4", "ip4:1", "0.0.0.0"
	if peer.Is6() {
		ping, raw, wildcard = "udp6", "ip6:58", "::"
	}
	// Connecting a UDP socket sends nothing, and finds out whether there is a route.
	probe, err := net.DialUDP(ping, nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, 9)))
	if err != nil {
		if cause, ok := errors.AsType[*os.SyscallError](err); ok {
			return nil, cause
		}
		return nil, err
	}
	_ = probe.Close() // it was never used
	c := &echoConn{peer: peer, to: &net.UDPAddr{IP: peer.AsSlice()}}
	if c.PacketConn, err = icmp.ListenPacket(ping, wildcard); err == nil {
		return c, nil
	}
	c.to, c.raw, c.id = &net.IPAddr{IP: peer.AsSlice()}, true, uint16(rand.Uint32())
	if c.PacketConn, err = icmp.ListenPacket(raw, wildcard); errors.Is(err, os.ErrPermission) {
		return nil, errors.New("the host lets Zariba open no ICMP socket; add its group to the sysctl net.ipv4.ping_group_range")
	} else if err != nil {
		return nil, fmt.Errorf("opening an ICMP socket: %w", err)
	}
	return c, nil
}

func (c *echoConn) RemoteAddr() net.Addr { return c.to }

func (c *echoConn) Write(p []byte) (int, error) {
	if len(p) < echoHeader || p[0] != byte(ipv4.ICMPTypeEcho) && p[0] != byte(ipv6.ICMPTypeEchoRequest) || p[1] != 0 {
		return 0, errNotEcho
	}
	c.latest.Store(uint32(p[0])<<16 | uint32(binary.BigEndian.Uint16(p[4:])))
	var kind icmp.Type = ipv4.ICMPTypeEcho
	if c.peer.Is6() {
		kind = ipv6.ICMPTypeEchoRequest
	}
	request, err := withEchoHeader(p, kind, c.id)
	if err != nil {
		return 0, err
	}
	return c.WriteTo(request, c.to)
}

// Read leaves the checksum of an ICMPv6 reply zero, since it covers the guest's addresses.
func (c *echoConn) Read(p []byte) (int, error) {
	for {
		n, from, err := c.ReadFrom(p)
		if err != nil {
			return 0, err
		}
		if !c.isReply(p[:n], from) {
			continue
		}
		latest := c.latest.Load()
		var kind icmp.Type = ipv4.ICMPTypeEchoReply
		if latest>>16 == uint32(ipv6.ICMPTypeEchoRequest) {
			kind = ipv6.ICMPTypeEchoReply
		}
		reply, err := withEchoHeader(p[:n], kind, uint16(latest))
		return copy(p, reply), err
	}
}

func (c *echoConn) isReply(message []byte, from net.Addr) bool {
	var sender net.IP
	switch from := from.(type) {
	case *net.UDPAddr:
		sender = from.IP
	case *net.IPAddr:
		sender = from.IP
	}
	kind := byte(ipv4.ICMPTypeEchoReply)
	if c.peer.Is6() {
		kind = byte(ipv6.ICMPTypeEchoReply)
	}
	return sender.Equal(c.peer.AsSlice()) && len(message) >= echoHeader && message[0] == kind && message[1] == 0 &&
		(!c.raw || binary.BigEndian.Uint16(message[4:]) == c.id)
}

// withEchoHeader returns an echo message with another type and identifier.
func withEchoHeader(message []byte, kind icmp.Type, id uint16) ([]byte, error) {
	body := &icmp.Echo{ID: int(id), Seq: int(binary.BigEndian.Uint16(message[6:])), Data: message[echoHeader:]}
	return (&icmp.Message{Type: kind, Body: body}).Marshal(nil)
}
