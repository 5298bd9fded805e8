package wire

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

const (
	icmpHeaderSize = 8
	echoPrefix     = 6 // type, code, checksum and identifier
	hopLimit       = 64
)

// icmpFamily holds the types and codes of ICMP or ICMPv6.
type icmpFamily struct {
	protocol                                     tcpip.TransportProtocolNumber
	echo, echoReply, portUnreachable, prohibited [2]byte
}

var (
	icmp4 = icmpFamily{header.ICMPv4ProtocolNumber, [2]byte{8, 0}, [2]byte{0, 0}, [2]byte{3, 3}, [2]byte{3, 13}}
	icmp6 = icmpFamily{header.ICMPv6ProtocolNumber, [2]byte{128, 0}, [2]byte{129, 0}, [2]byte{1, 4}, [2]byte{1, 1}}
)

func icmpOf(addr netip.Addr) *icmpFamily {
	if addr.Is4() {
		return &icmp4
	}
	return &icmp6
}

// Datagram is a UDP datagram or an ICMP echo request. These never enter the stack.
type Datagram struct {
	Sender
	// Payload is that of UDP, or the whole ICMP message.
	Payload []byte
}

// Sender is the way back to the socket that sent a Datagram. It holds on to no payload.
type Sender struct {
	Flow

	link   *link
	quoted []byte // what an ICMP error repeats: the IP header and eight bytes
}

func newDatagram(l *link, packet []byte, p parsed) *Datagram {
	quoted := header.IPv6MinimumSize + 8
	if p.dst.Is4() {
		quoted = header.IPv4MinimumSize + 8
	}
	d := &Datagram{Sender: Sender{link: l, quoted: bytes.Clone(packet[:quoted])}}
	if p.protocol == header.UDPProtocolNumber {
		udp := header.UDP(p.body)
		d.Flow, d.Payload = Flow{"udp", udp.SourcePort(), netip.AddrPortFrom(p.dst, udp.DestinationPort())}, udp.Payload()
	} else {
		d.Flow, d.Payload = Flow{"icmp", binary.BigEndian.Uint16(p.body[4:]), netip.AddrPortFrom(p.dst, 0)}, p.body
	}
	return d
}

// Reply answers from the address that the datagram was sent to, with a payload of the
// same form. It reports false if that does not fit in a packet.
func (s *Sender) Reply(payload []byte) bool {
	if s.Protocol == "udp" {
		return s.link.sendUDP(s.Dst, s.SrcPort, payload)
	}
	if len(payload) < icmpHeaderSize {
		return false
	}
	family := icmpOf(s.Dst.Addr())
	head := binary.BigEndian.AppendUint16([]byte{family.echoReply[0], 0, 0, 0}, s.SrcPort)
	return s.link.sendIP(s.Dst.Addr(), family.protocol, head, 2, payload[echoPrefix:])
}

// Reject answers with an ICMP error, so that the sender fails at once.
func (s *Sender) Reject() {
	if !isRemote(s.Dst.Addr()) {
		return
	}
	family, from := &icmp6, GatewayAddr6
	if s.Dst.Addr().Is4() {
		family, from = &icmp4, GatewayAddr
	}
	kind := family.prohibited
	if s.Protocol == "udp" {
		kind = family.portUnreachable // the one that sockets report, as ECONNREFUSED
	}
	s.link.sendIP(from, family.protocol, []byte{kind[0], kind[1], icmpHeaderSize - 1: 0}, 2, s.quoted)
}

// SendUDP sends a datagram from any address to a port of the guest.
// It reports false if that does not fit in a packet.
func (w *Wire) SendUDP(from netip.AddrPort, guestPort uint16, payload []byte) bool {
	return w.link.sendUDP(from, guestPort, payload)
}

func (l *link) sendUDP(from netip.AddrPort, guestPort uint16, payload []byte) bool {
	udp := header.UDP(make([]byte, header.UDPMinimumSize))
	udp.Encode(&header.UDPFields{SrcPort: from.Port(), DstPort: guestPort, Length: uint16(len(udp) + len(payload))})
	return l.sendIP(from.Addr(), header.UDPProtocolNumber, udp, 6, payload)
}

// sendIP sends head and payload to the guest, with their checksum at sumAt in head.
func (l *link) sendIP(src netip.Addr, protocol tcpip.TransportProtocolNumber, head []byte, sumAt int, payload []byte) bool {
	size, dst := len(head)+len(payload), guestOf(l.guest, src)
	ip := ipHeader(src, dst, protocol, size)
	if len(ip)+size > MTU {
		return false
	}
	var sum uint16
	if protocol != header.ICMPv4ProtocolNumber {
		sum = header.PseudoHeaderChecksum(protocol, fromAddr(src), fromAddr(dst), uint16(size))
	}
	if sum = ^checksum.Checksum(payload, checksum.Checksum(head, sum)); sum == 0 {
		sum = 0xffff // the same number; to UDP, zero means none
	}
	binary.BigEndian.PutUint16(head[sumAt:], sum)
	l.send(ip, head, payload)
	return true
}

// guestOf returns the guest's address in the family of peer.
func guestOf(guest4, peer netip.Addr) netip.Addr {
	if peer.Is4() {
		return guest4
	}
	return GuestAddr6
}

// ipHeader returns the header for size bytes.
func ipHeader(src, dst netip.Addr, protocol tcpip.TransportProtocolNumber, size int) []byte {
	if src.Is6() {
		ip := header.IPv6(make([]byte, header.IPv6MinimumSize))
		ip.Encode(&header.IPv6Fields{
			PayloadLength: uint16(size), TransportProtocol: protocol, HopLimit: hopLimit, SrcAddr: fromAddr(src), DstAddr: fromAddr(dst),
		})
		return ip
	}
	ip := header.IPv4(make([]byte, header.IPv4MinimumSize))
	ip.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(ip) + size), TTL: hopLimit, Protocol: uint8(protocol), SrcAddr: fromAddr(src), DstAddr: fromAddr(dst),
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	return ip
}
