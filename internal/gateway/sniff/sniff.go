// Package sniff tells a protocol from the first bytes that a client sends.
package sniff

import (
	"bytes"
	"net"
)

// Protocol is what the bytes look like.
type Protocol string

// The protocols that are told apart.
const (
	Unknown Protocol = "unknown"
	HTTP    Protocol = "HTTP" // version 1, or version 2 with prior knowledge
	TLS     Protocol = "TLS"
	SSH     Protocol = "SSH"
)

// window is how many bytes always suffice.
const window = 32

// Classify returns the protocol that starts with prefix, or false if it takes more bytes to tell.
func Classify(prefix []byte) (Protocol, bool) {
	if bytes.HasPrefix(prefix, []byte("SSH-")) {
		return SSH, true
	}
	if len(prefix) > 0 && prefix[0] == 0x16 { // a handshake record
		if len(prefix) > 1 && prefix[1] == 3 {
			return TLS, true
		}
		return Unknown, len(prefix) > 1
	}
	for i, c := range prefix[:min(len(prefix), window)] {
		switch {
		case c == ' ' && i > 0:
			return HTTP, true
		case 'A' <= c && c <= 'Z', 'a' <= c && c <= 'z', c == '-', c == '_': // a method
		default:
			return Unknown, true
		}
	}
	return Unknown, len(prefix) >= window
}

// Peek reads from conn until it can tell the protocol, and returns a connection that
// yields those bytes again. It fails only if there was not one byte to read.
func Peek(conn net.Conn) (Protocol, net.Conn, error) {
	seen := make([]byte, 0, window)
	for {
		n, err := conn.Read(seen[len(seen):window])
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
