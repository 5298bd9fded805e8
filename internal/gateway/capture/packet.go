package capture

import (
	"encoding/binary"
	"net/netip"
	"strconv"
)

// maxHeaders holds an ICMP error's headers and those that it quotes, with all their options.
const maxHeaders = 192

// IP protocol numbers.
const (
	protocolICMP   = 1
	protocolTCP    = 6
	protocolUDP    = 17
	protocolICMPv6 = 58
)

// tuple identifies a flow. It is zero for what is not IP, and has no padding, so it hashes fast.
type tuple struct {
	guest, remote         [16]byte
	guestPort, remotePort uint16
	protocol              uint16 // protocolICMP for both versions
}

func tupleOf(f Flow) tuple {
	t := tuple{guest: f.Guest.Addr().As16(), remote: f.Remote.Addr().As16(), guestPort: f.Guest.Port(), remotePort: f.Remote.Port()}
	switch f.Protocol {
	case "tcp":
		t.protocol = protocolTCP
	case "udp":
		t.protocol = protocolUDP
	case "icmp":
		t.protocol, t.remotePort = protocolICMP, 0
	}
	return t
}

func (t tuple) label() label {
	l := label{Protocol: "ip:" + strconv.Itoa(int(t.protocol)), Addr: netip.AddrFrom16(t.remote).Unmap().String(), Port: t.remotePort, GuestPort: t.guestPort}
	switch t.protocol {
	case protocolTCP:
		l.Protocol = "tcp"
	case protocolUDP:
		l.Protocol = "udp"
	case protocolICMP:
		l.Protocol = "icmp"
	}
	return l
}

// packet is what the start of a packet says.
type packet struct {
	tuple
	headers int  // how many bytes come before the payload
	opens   bool // it could be the first of a flow
	isError bool // it is an ICMP error
}

// parse reads the start of a packet, which may be malformed. An ICMP error belongs to
// the flow that it quotes.
func parse(b []byte, fromGuest bool) packet {
	p := parseOne(b, fromGuest)
	if p.isError {
		if quoted := parseOne(b[p.headers:], !fromGuest); quoted.protocol != 0 {
			p.tuple, p.headers, p.opens = quoted.tuple, p.headers+quoted.headers, false
		}
	}
	return p
}

func parseOne(b []byte, fromGuest bool) (p packet) {
	var src, dst [16]byte
	var srcPort, dstPort uint16
	fragment := false // one that has no transport header
	switch {
	case len(b) >= 20 && b[0]>>4 == 4 && b[0]&15 >= 5:
		src, dst = netip.AddrFrom4([4]byte(b[12:])).As16(), netip.AddrFrom4([4]byte(b[16:])).As16()
		p.protocol, p.headers = uint16(b[9]), min(int(b[0]&15)*4, len(b))
		fragment = binary.BigEndian.Uint16(b[6:])&0x1fff != 0
	case len(b) >= 40 && b[0]>>4 == 6:
		src, dst = [16]byte(b[8:]), [16]byte(b[24:])
		p.protocol, p.headers = uint16(b[6]), 40
	default:
		return packet{headers: min(len(b), 20)}
	}
	p.opens = fromGuest
	switch rest := b[p.headers:]; {
	case fragment || len(rest) < 8:
	case p.protocol == protocolTCP:
		srcPort, dstPort = binary.BigEndian.Uint16(rest), binary.BigEndian.Uint16(rest[2:])
		size := 8 // all that an ICMP error need quote
		if p.opens = false; len(rest) >= 20 {
			const syn, ack = 0x02, 0x10
			size, p.opens = min(max(int(rest[12]>>4)*4, 20), len(rest)), rest[13]&(syn|ack) == syn
		}
		p.headers += size
	case p.protocol == protocolUDP:
		srcPort, dstPort = binary.BigEndian.Uint16(rest), binary.BigEndian.Uint16(rest[2:])
		p.headers += 8
	case p.protocol == protocolICMP || p.protocol == protocolICMPv6:
		kind := rest[0]
		isEcho := kind == 0 || kind == 8
		p.isError = kind == 3 || kind == 11 || kind == 12
		if p.protocol == protocolICMPv6 {
			isEcho, p.isError = kind == 128 || kind == 129, kind < 128
		}
		if isEcho && fromGuest {
			srcPort = binary.BigEndian.Uint16(rest[4:])
		} else if isEcho {
			dstPort = binary.BigEndian.Uint16(rest[4:])
		}
		p.protocol, p.headers = protocolICMP, p.headers+8
	}
	if !fromGuest {
		src, dst, srcPort, dstPort = dst, src, dstPort, srcPort
	}
	p.guest, p.remote, p.guestPort, p.remotePort = src, dst, srcPort, dstPort
	return p
}
