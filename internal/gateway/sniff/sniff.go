// Package sniff tells a protocol from its first bytes, and parses the messages that open one.
package sniff

import (
	"bytes"
	"encoding/binary"
	"net"
	"strings"
)

// Protocol is what the bytes look like.
type Protocol string

// The protocols that are told apart.
const (
	Unknown  Protocol = "unknown"
	HTTP     Protocol = "HTTP" // version 1, or version 2 with prior knowledge
	TLS      Protocol = "TLS"
	SSH      Protocol = "SSH"
	Postgres Protocol = "Postgres"
	RDP      Protocol = "RDP"
	FTP      Protocol = "FTP"
	SMTP     Protocol = "SMTP"
	SOCKS4   Protocol = "SOCKS4"
	SOCKS5   Protocol = "SOCKS5"
	QUIC     Protocol = "QUIC"
)

// Name returns the word for p in rules and events, which is empty for Unknown.
func (p Protocol) Name() string {
	if p == Unknown {
		return ""
	}
	return strings.ToLower(string(p))
}

// Window is how many bytes always suffice for Classify.
const Window = 32

// Classify returns the protocol of a client that starts with prefix. If it takes more bytes
// to tell, it returns Unknown and false. No later byte changes an answer that is sure.
func Classify(prefix []byte) (Protocol, bool) {
	if len(prefix) == 0 {
		return Unknown, false
	}
	var protocol Protocol
	var need int
	var matches func() bool
	switch prefix[0] {
	case 0: // the length of a start-up message
		protocol, need, matches = Postgres, 8, func() bool { return isPostgres(prefix) }
	case 3: // TPKT around an X.224 connection request
		protocol, need, matches = RDP, 6, func() bool { return prefix[1] == 0 && prefix[5]&0xf0 == 0xe0 }
	case 4: // CONNECT or BIND, a port and an address
		protocol, need, matches = SOCKS4, 8, func() bool { return prefix[1] == 1 || prefix[1] == 2 }
	case 5: // a short list of ways to authenticate
		protocol, need, matches = SOCKS5, 3, func() bool { return prefix[1] > 0 && prefix[1] < 16 && prefix[2] < 16 }
	case recordHandshake:
		protocol, need, matches = TLS, 2, func() bool { return prefix[1] == 3 }
	default:
		return classifyText(prefix[:min(len(prefix), Window)])
	}
	if len(prefix) < need || !matches() {
		return Unknown, len(prefix) >= need
	}
	return protocol, true
}

func classifyText(prefix []byte) (Protocol, bool) {
	if bytes.HasPrefix(prefix, []byte("SSH-")) {
		return SSH, true
	}
	for i, c := range prefix {
		switch {
		case c == ' ' && i > 0:
			return classifyCommand(prefix[:i], prefix[i+1:], len(prefix) == Window)
		case 'A' <= c && c <= 'Z', 'a' <= c && c <= 'z', c == '-', c == '_': // a method
		default:
			return Unknown, true
		}
	}
	return Unknown, len(prefix) == Window
}

func classifyCommand(word, rest []byte, full bool) (Protocol, bool) {
	switch strings.ToUpper(string(word)) {
	case "EHLO", "HELO":
		return SMTP, true
	case "USER", "AUTH":
		return FTP, true
	case "CONNECT", "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH", "TRACE", "PRI":
		return HTTP, true
	}
	// Any word can be a method, but then a path or an asterisk follows.
	if len(rest) == 0 {
		return Unknown, full
	}
	if rest[0] == '/' || rest[0] == '*' {
		return HTTP, true
	}
	return Unknown, true
}

// Greeting returns the protocol of a server that opens with these bytes on this port.
func Greeting(greeting []byte, port uint16) Protocol {
	line, _, _ := bytes.Cut(greeting[:min(len(greeting), 512)], []byte("\n"))
	switch {
	case bytes.HasPrefix(line, []byte("SSH-")):
		return SSH
	case !bytes.HasPrefix(line, []byte("220")):
		return Unknown
	case bytes.Contains(bytes.ToUpper(line), []byte("SMTP")):
		return SMTP
	case bytes.Contains(bytes.ToUpper(line), []byte("FTP")):
		return FTP
	}
	if usual := Usual(port); usual == FTP || usual == SMTP {
		return usual
	}
	return Unknown
}

// Usual returns the protocol that a TCP port is known for, to name a flow that shows no bytes.
func Usual(port uint16) Protocol {
	switch port {
	case 21:
		return FTP
	case 22, 2222:
		return SSH
	case 25, 587:
		return SMTP
	case 3389:
		return RDP
	}
	return Unknown
}

// SpokenBy returns the protocol that a program is a client of, to name a flow that shows no bytes.
func SpokenBy(program string) Protocol {
	switch program {
	case "ssh", "ssh-keyscan", "dbclient", "plink", "putty", "pscp", "psftp":
		return SSH
	case "rdesktop", "xfreerdp", "xfreerdp3", "wlfreerdp", "sdl-freerdp":
		return RDP
	}
	return Unknown
}

// Datagram returns the protocol of a UDP flow that starts with payload.
func Datagram(payload []byte) Protocol {
	const minInitial, longHeader = 1200, 0x80 // RFC 9000, sections 14.1 and 17.2
	if len(payload) < minInitial || payload[0]&longHeader == 0 {
		return Unknown
	}
	// Versions 1 and 2, the drafts, and those that ask for negotiation.
	if v := binary.BigEndian.Uint32(payload[1:]); v == 1 || v == 0x6b3343cf || v>>8 == 0xff0000 || v&0x0f0f0f0f == 0x0a0a0a0a {
		return QUIC
	}
	return Unknown
}

// Peek reads from conn until it can tell the protocol, and returns a connection that
// yields those bytes again. It fails only if there was not one byte to read.
func Peek(conn net.Conn) (Protocol, net.Conn, error) {
	seen := make([]byte, 0, Window)
	for {
		n, err := conn.Read(seen[len(seen):Window])
		if seen = seen[:len(seen)+n]; err != nil && len(seen) == 0 {
			return Unknown, nil, err
		}
		if protocol, sure := Classify(seen); sure || err != nil {
			return protocol, &replay{conn, seen}, nil
		}
	}
}

type replay struct {
	net.Conn
	seen []byte
}

func (r *replay) Read(p []byte) (int, error) {
	if len(r.seen) == 0 {
		return r.Conn.Read(p)
	}
	n := copy(p, r.seen)
	r.seen = r.seen[n:]
	return n, nil
}
