package wire

import (
	"bytes"
	"net/netip"
	"strconv"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// quoted is how much of a packet an ICMP error repeats: its header and the ports.
const quoted = header.IPv4MinimumSize + 8

// Datagram is a packet of any protocol but TCP. These never enter the stack.
type Datagram struct {
	Flow
	Payload []byte // of UDP; nil for other protocols

	link   *link
	packet header.IPv4
}

// receive checks one packet and passes it on.
func (w *Wire) receive(packet []byte) {
	if problem := check(packet); problem != "" {
		w.handler.Dropped(problem)
		return
	}
	ip := header.IPv4(packet)
	if ip.TransportProtocol() == header.TCPProtocolNumber {
		w.link.inject(header.IPv4ProtocolNumber, packet)
	} else if !isLateAnswer(ip) {
		w.datagrams <- newDatagram(w.link, bytes.Clone(packet))
	}
}

// check says what is wrong with a packet, or nothing.
func check(packet []byte) string {
	ip := header.IPv4(packet)
	switch {
	case len(packet) > MTU:
		return "larger than the MTU"
	case header.IPVersion(packet) != header.IPv4Version:
		return "not IPv4"
	case !ip.IsValid(len(packet)):
		return "malformed IP header"
	case ip.HeaderLength() != header.IPv4MinimumSize:
		return "IP options"
	case ip.More() || ip.FragmentOffset() != 0:
		return "IP fragment"
	case toAddr(ip.SourceAddress()) != GuestAddr:
		return "forged source address"
	}
	body := ip.Payload()
	switch ip.TransportProtocol() {
	case header.TCPProtocolNumber:
		if len(body) < header.TCPMinimumSize {
			return "malformed TCP header"
		}
		if size := int(header.TCP(body).DataOffset()); size < header.TCPMinimumSize || size > len(body) {
			return "malformed TCP header"
		}
		if !isRemote(toAddr(ip.DestinationAddress())) || header.TCP(body).SourcePort() == 0 || header.TCP(body).DestinationPort() == 0 {
			return "TCP between impossible endpoints"
		}
	case header.UDPProtocolNumber:
		if len(body) < header.UDPMinimumSize || int(header.UDP(body).Length()) != len(body) {
			return "malformed UDP header"
		}
	case header.ICMPv4ProtocolNumber:
		if len(body) < header.ICMPv4MinimumSize {
			return "malformed ICMP header"
		}
	}
	return ""
}

// isRemote reports whether addr can be that of one machine across the link.
func isRemote(addr netip.Addr) bool {
	return (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) && addr != GuestAddr
}

// isLateAnswer recognises the guest's kernel saying that a DNS answer of ours found
// its socket closed. That is no attempt to reach anything.
func isLateAnswer(ip header.IPv4) bool {
	if ip.TransportProtocol() != header.ICMPv4ProtocolNumber {
		return false
	}
	icmp := header.ICMPv4(ip.Payload())
	inner := header.IPv4(icmp.Payload())
	return icmp.Type() == header.ICMPv4DstUnreachable && icmp.Code() == header.ICMPv4PortUnreachable &&
		len(inner) >= quoted && inner.TransportProtocol() == header.UDPProtocolNumber &&
		header.UDP(inner[header.IPv4MinimumSize:]).SourcePort() == 53
}

func newDatagram(l *link, ip header.IPv4) *Datagram {
	d := &Datagram{link: l, packet: ip}
	var port uint16
	switch ip.TransportProtocol() {
	case header.UDPProtocolNumber:
		udp := header.UDP(ip.Payload())
		d.Protocol, d.SrcPort, port, d.Payload = "udp", udp.SourcePort(), udp.DestinationPort(), udp.Payload()
	case header.ICMPv4ProtocolNumber:
		d.Protocol = "icmp"
		if icmp := header.ICMPv4(ip.Payload()); icmp.Type() == header.ICMPv4Echo {
			d.SrcPort = icmp.Ident()
		}
	default:
		d.Protocol = "ip:" + strconv.Itoa(int(ip.Protocol()))
	}
	d.Dst = netip.AddrPortFrom(toAddr(ip.DestinationAddress()), port)
	return d
}

// Reply answers a UDP datagram from the address that it was sent to.
func (d *Datagram) Reply(payload []byte) {
	size := header.UDPMinimumSize + len(payload)
	if d.Protocol != "udp" || header.IPv4MinimumSize+size > MTU {
		return
	}
	udp := header.UDP(make([]byte, header.UDPMinimumSize))
	udp.Encode(&header.UDPFields{SrcPort: d.Dst.Port(), DstPort: d.SrcPort, Length: uint16(size)})
	d.link.send(ipHeader(d.Dst.Addr(), header.UDPProtocolNumber, size), udp, payload)
}

// Reject answers with an ICMP error, so that the sender fails at once.
func (d *Datagram) Reject() {
	code := header.ICMPv4ProtoUnreachable
	switch d.Protocol {
	case "udp":
		code = header.ICMPv4PortUnreachable // the one that sockets report, as ECONNREFUSED
	case "icmp":
		if header.ICMPv4(d.packet.Payload()).Type() != header.ICMPv4Echo {
			return // an error is never answered with another
		}
		code = header.ICMPv4AdminProhibited
	}
	if !isRemote(d.Dst.Addr()) {
		return
	}
	icmp := header.ICMPv4(append(make([]byte, header.ICMPv4MinimumSize), d.packet[:min(len(d.packet), quoted)]...))
	icmp.SetType(header.ICMPv4DstUnreachable)
	icmp.SetCode(code)
	icmp.SetChecksum(^checksum.Checksum(icmp, 0))
	d.link.send(ipHeader(GatewayAddr, header.ICMPv4ProtocolNumber, len(icmp)), icmp)
}

// ipHeader returns the header for size bytes on their way to the guest.
func ipHeader(src netip.Addr, protocol tcpip.TransportProtocolNumber, size int) []byte {
	ip := header.IPv4(make([]byte, header.IPv4MinimumSize))
	ip.Encode(&header.IPv4Fields{
		TotalLength: uint16(len(ip) + size),
		TTL:         64,
		Protocol:    uint8(protocol),
		SrcAddr:     tcpip.AddrFrom4(src.As4()),
		DstAddr:     tcpip.AddrFrom4(GuestAddr.As4()),
	})
	ip.SetChecksum(^ip.CalculateChecksum())
	return ip
}

func toAddr(a tcpip.Address) netip.Addr {
	addr, _ := netip.AddrFromSlice(a.AsSlice())
	return addr
}
