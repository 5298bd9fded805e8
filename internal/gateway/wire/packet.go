package wire

import (
	"bytes"
	"net/netip"
	"slices"
	"strconv"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// extensionHeaders are hop-by-hop options, routing, ESP, AH, destination options,
// mobility, HIP and Shim6.
var extensionHeaders = [...]uint8{0, 43, 50, 51, 60, 135, 139, 140}

// parsed is a packet whose IP header has been checked.
type parsed struct {
	dst      netip.Addr
	protocol tcpip.TransportProtocolNumber
	body     []byte
}

// receive checks one packet and passes it on.
func (w *Wire) receive(packet []byte) {
	p, problem := check(packet, w.link.guest)
	switch {
	case problem != "":
		w.handler.Dropped(problem)
	case p.protocol == header.TCPProtocolNumber:
		w.link.inject(networkOf(p.dst), packet)
	case p.protocol == header.UDPProtocolNumber || p.isEcho():
		packet = bytes.Clone(packet)
		p, _ = check(packet, w.link.guest)
		w.datagrams <- newDatagram(w.link, packet, p)
	default:
		if flow, ok := p.unanswered(); ok {
			w.handler.Unreachable(flow)
		}
	}
}

// unanswered returns the flow of the UDP datagram that a "port unreachable" of IPv4 quotes.
func (p parsed) unanswered() (_ Flow, ok bool) {
	quoted := header.IPv4(p.body[icmpHeaderSize:])
	if !p.dst.Is4() || len(quoted) < header.IPv4MinimumSize+header.UDPMinimumSize || quoted.TransportProtocol() != header.UDPProtocolNumber {
		return Flow{}, false
	}
	udp := header.UDP(quoted[header.IPv4MinimumSize:]) // ours have no options
	return Flow{"udp", udp.DestinationPort(), netip.AddrPortFrom(p.dst, udp.SourcePort())}, true
}

// check says what is wrong with a packet, or nothing. It goes by this packet alone.
func check(packet []byte, guest netip.Addr) (p parsed, problem string) {
	switch version := header.IPVersion(packet); {
	case len(packet) > MTU:
		problem = "larger than the MTU"
	case version == header.IPv4Version:
		p, problem = checkIPv4(packet, guest)
	case version == header.IPv6Version:
		p, problem = checkIPv6(packet)
	default:
		problem = "neither IPv4 nor IPv6"
	}
	if problem == "" {
		problem = p.checkTransport()
	}
	return p, problem
}

func checkIPv4(ip header.IPv4, guest netip.Addr) (p parsed, problem string) {
	switch {
	case !ip.IsValid(len(ip)):
		return p, "malformed IP header"
	case ip.HeaderLength() != header.IPv4MinimumSize:
		return p, "IP options"
	case ip.More() || ip.FragmentOffset() != 0:
		return p, "IP fragment"
	case toAddr(ip.SourceAddress()) != guest:
		return p, "forged source address"
	case toAddr(ip.DestinationAddress()) == guest && guest != GuestAddr:
		return p, "addressed to the sandbox itself"
	}
	return parsed{toAddr(ip.DestinationAddress()), ip.TransportProtocol(), ip.Payload()}, ""
}

func checkIPv6(ip header.IPv6) (p parsed, problem string) {
	if !ip.IsValid(len(ip)) {
		return p, "malformed IP header"
	}
	p = parsed{toAddr(ip.DestinationAddress()), ip.TransportProtocol(), ip.Payload()}
	switch {
	case ip.NextHeader() == header.IPv6FragmentHeader:
		return p, "IP fragment"
	case slices.Contains(extensionHeaders[:], ip.NextHeader()):
		return p, "IPv6 extension header"
	case toAddr(ip.SourceAddress()) != GuestAddr6:
		return p, "forged source address"
	case p.dst.Is4In6(): // a socket that is given such an address sends IPv4
		return p, "IPv4-mapped address in an IPv6 packet"
	}
	return p, ""
}

func (p parsed) checkTransport() (problem string) {
	switch p.protocol {
	case header.TCPProtocolNumber:
		tcp := header.TCP(p.body)
		if len(tcp) < header.TCPMinimumSize || tcp.DataOffset() < header.TCPMinimumSize || int(tcp.DataOffset()) > len(tcp) {
			return "malformed TCP header"
		}
		if !isRemote(p.dst) || tcp.SourcePort() == 0 || tcp.DestinationPort() == 0 {
			return "TCP between impossible endpoints"
		}
	case header.UDPProtocolNumber:
		udp := header.UDP(p.body)
		if len(udp) < header.UDPMinimumSize || int(udp.Length()) != len(udp) || udp.DestinationPort() == 0 {
			return "malformed UDP header"
		}
	case icmpOf(p.dst).protocol:
		if len(p.body) < icmpHeaderSize {
			return "malformed ICMP header"
		}
		// The guest's kernel says so when a datagram of ours finds its socket closed.
		// That is no attempt to reach anything, and goes no further.
		late := [2]byte(p.body) == icmpOf(p.dst).portUnreachable
		if !late && !p.isEcho() {
			return "ICMP other than an echo request"
		}
	default:
		return "IP protocol " + strconv.Itoa(int(p.protocol))
	}
	return ""
}

func (p parsed) isEcho() bool { return [2]byte(p.body) == icmpOf(p.dst).echo }

// isRemote reports whether addr can be that of one machine across the link.
func isRemote(addr netip.Addr) bool {
	return (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) && addr != GuestAddr && addr != GuestAddr6
}

func networkOf(addr netip.Addr) tcpip.NetworkProtocolNumber {
	if addr.Is4() {
		return header.IPv4ProtocolNumber
	}
	return header.IPv6ProtocolNumber
}

func toAddr(a tcpip.Address) netip.Addr {
	addr, _ := netip.AddrFromSlice(a.AsSlice())
	return addr
}

func fromAddr(addr netip.Addr) tcpip.Address { return tcpip.AddrFromSlice(addr.AsSlice()) }
