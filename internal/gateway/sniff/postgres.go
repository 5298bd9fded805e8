package sniff

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strings"
)

// Startup is the kind of a message that opens a PostgreSQL connection.
type Startup uint32

// The requests have these numbers in place of a protocol version.
const (
	StartupSession Startup = 3 << 16
	StartupCancel  Startup = 1234<<16 | 5678
	StartupTLS     Startup = 1234<<16 | 5679
	StartupGSS     Startup = 1234<<16 | 5680
)

// MessageHeader is the size of the type and length of a PostgreSQL message.
const MessageHeader = 5

// The server's own limits.
const (
	maxStartup   = 10000
	maxCancel    = 12 + 256
	maxMessage   = 1 << 30
	maxGSSPacket = 64 << 10
)

func startupHeader(data []byte) (kind Startup, size int, ok bool) {
	length, kind := binary.BigEndian.Uint32(data), Startup(binary.BigEndian.Uint32(data[4:]))
	switch {
	case kind == StartupTLS || kind == StartupGSS:
		ok = length == 8
	case kind == StartupCancel:
		ok = length >= 16 && length <= maxCancel
	case kind>>16 == StartupSession>>16:
		kind, ok = StartupSession, length > 8 && length <= maxStartup
	}
	return kind, int(length), ok
}

func isPostgres(prefix []byte) bool {
	_, _, ok := startupHeader(prefix)
	return ok
}

// PostgresStartup parses the start-up message that data starts with.
func PostgresStartup(data []byte) (kind Startup, size int, err error) {
	if len(data) < 8 {
		return 0, 0, ErrShort
	}
	kind, size, ok := startupHeader(data)
	if ok && len(data) < size {
		return 0, 0, ErrShort
	}
	if !ok || kind == StartupSession && !namesUser(data[8:size]) {
		return 0, 0, errors.New("the bytes are not a PostgreSQL start-up message")
	}
	return kind, size, nil
}

// namesUser reports whether parameters is a list of names and values, with a user among them.
func namesUser(parameters []byte) (found bool) {
	for len(parameters) > 1 {
		name, rest, _ := bytes.Cut(parameters, []byte{0})
		_, rest, ended := bytes.Cut(rest, []byte{0})
		if !ended || len(name) == 0 {
			return false
		}
		found, parameters = found || string(name) == "user", rest
	}
	return found && len(parameters) == 1 && parameters[0] == 0
}

// PostgresReply checks the header of a server's answer to StartupSession: a request to
// authenticate, an error, or an offer of another version. It returns that message's size.
func PostgresReply(data []byte) (int, error) { return message(data, "REv", maxStartup) }

// PostgresMessage returns the size of the client's message that data starts with.
// It needs only the header.
func PostgresMessage(data []byte) (int, error) { return message(data, "BCDEFHPQSXcdfp", maxMessage) }

func message(data []byte, types string, limit uint32) (int, error) {
	if len(data) < MessageHeader {
		return 0, ErrShort
	}
	length := binary.BigEndian.Uint32(data[1:])
	if strings.IndexByte(types, data[0]) < 0 || length < 4 || length > limit {
		return 0, errors.New("the bytes are not a PostgreSQL message")
	}
	return 1 + int(length), nil
}

// GSSPacket is PostgresMessage for a connection that GSSAPI encrypts.
func GSSPacket(data []byte) (int, error) {
	if len(data) < 4 {
		return 0, ErrShort
	}
	length := binary.BigEndian.Uint32(data)
	if length == 0 || length > maxGSSPacket {
		return 0, errors.New("the bytes are not a GSSAPI packet")
	}
	return 4 + int(length), nil
}
