package sniff

import (
	"bytes"
	"encoding/binary"
	"errors"

	"golang.org/x/crypto/cryptobyte"
)

// MaxOpening bounds each message that is parsed here, with its framing, in bytes.
const MaxOpening = 16 << 10

// ErrShort says that the bytes so far are the start of a message.
var ErrShort = errors.New("the message is incomplete")

// RecordHeader is the size of the header of a TLS record.
const RecordHeader = 5

const (
	recordCipherSpec = 20
	recordAlert      = 21
	recordHandshake  = 22
	recordData       = 23
	maxRecord        = 1<<14 + 2048

	clientHello = 1
	serverHello = 2

	extensionServerName = 0
	extensionECH        = 0xfe0d

	// retryRandom marks a ServerHello as a HelloRetryRequest (RFC 8446, section 4.1.3).
	retryRandom = "\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\x65\xb8\x91\xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c"
)

var errHello = errors.New("the TLS ClientHello is malformed")

// Hello is what a ClientHello says in the clear.
type Hello struct {
	Size       int    // of its records
	ServerName string // empty if there is none
	// ECH says that it has an Encrypted Client Hello. A real one and the decoy
	// that browsers send look the same, by design.
	ECH bool
}

// Record returns the size of the TLS record that data starts with. It needs only the header.
func Record(data []byte) (int, error) {
	if len(data) < RecordHeader {
		return 0, ErrShort
	}
	size := int(binary.BigEndian.Uint16(data[3:]))
	if data[0] < recordCipherSpec || data[0] > recordData || data[1] != 3 || data[2] > 4 || size > maxRecord {
		return 0, errors.New("the bytes are not a TLS record")
	}
	return RecordHeader + size, nil
}

// IsHandshake reports whether a record holds handshake messages.
func IsHandshake(record []byte) bool { return record[0] == recordHandshake }

// handshake joins records until they hold one whole message. It returns the body of that
// message, the size of those records, and how many bytes they hold beyond the message.
func handshake(data []byte, kind byte) (body []byte, size, beyond int, err error) {
	var joined []byte
	for {
		n, err := Record(data[size:])
		switch {
		case err != nil:
			return nil, 0, 0, err
		case !IsHandshake(data[size:]) || n == RecordHeader:
			return nil, 0, 0, errors.New("the TLS handshake is interrupted")
		case size+n > len(data):
			return nil, 0, 0, ErrShort
		}
		joined, size = append(joined, data[size+RecordHeader:size+n]...), size+n
		if joined[0] != kind {
			return nil, 0, 0, errors.New("the TLS handshake does not start with a hello")
		}
		if len(joined) >= 4 {
			if end := 4 + int(binary.BigEndian.Uint32(joined)&0xffffff); end <= len(joined) {
				return joined[4:end], size, len(joined) - end, nil
			}
		}
	}
}

// ClientHello parses the hello that data starts with, over however many records. It refuses
// whatever two servers could read differently, such as a second name.
func ClientHello(data []byte) (Hello, error) {
	body, size, beyond, err := handshake(data, clientHello)
	if err != nil {
		return Hello{}, err
	}
	hello, s := Hello{Size: size}, cryptobyte.String(body)
	var session, suites, compression, extensions cryptobyte.String
	if beyond > 0 || !s.Skip(2+32) || body[0] != 3 || !s.ReadUint8LengthPrefixed(&session) || len(session) > 32 ||
		!s.ReadUint16LengthPrefixed(&suites) || len(suites) == 0 || len(suites)%2 != 0 ||
		!s.ReadUint8LengthPrefixed(&compression) || len(compression) == 0 ||
		!s.Empty() && (!s.ReadUint16LengthPrefixed(&extensions) || !s.Empty()) {
		return Hello{}, errHello
	}
	seen := map[uint16]bool{}
	for !extensions.Empty() {
		var kind uint16
		var content cryptobyte.String
		if !extensions.ReadUint16(&kind) || !extensions.ReadUint16LengthPrefixed(&content) || seen[kind] || !hello.read(kind, content) {
			return Hello{}, errHello
		}
		seen[kind] = true
	}
	return hello, nil
}

func (h *Hello) read(extension uint16, s cryptobyte.String) (ok bool) {
	var list, item cryptobyte.String
	switch extension {
	case extensionServerName:
		var kind uint8
		if !s.ReadUint16LengthPrefixed(&list) || !s.Empty() || !list.ReadUint8(&kind) || kind != 0 ||
			!list.ReadUint16LengthPrefixed(&item) || !list.Empty() || item.Empty() ||
			bytes.ContainsFunc(item, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return false
		}
		h.ServerName = string(item)
	case extensionECH:
		h.ECH = true
	}
	return true
}

// Answer is a server's answer to a ClientHello.
type Answer struct {
	Size  int  // of its records
	Alert bool // the server declines
	Retry bool // the server asks for another ClientHello
}

// ServerHello parses the answer that data starts with.
func ServerHello(data []byte) (Answer, error) {
	if size, err := Record(data); err == nil && data[0] == recordAlert && size == RecordHeader+2 {
		if len(data) < size {
			return Answer{}, ErrShort
		}
		return Answer{Size: size, Alert: true}, nil
	}
	body, size, _, err := handshake(data, serverHello)
	if err != nil {
		return Answer{}, err
	}
	if len(body) < 2+32+1+2+1 || body[0] != 3 {
		return Answer{}, errors.New("the TLS ServerHello is malformed")
	}
	return Answer{Size: size, Retry: string(body[2:34]) == retryRandom}, nil
}
