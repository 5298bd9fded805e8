package relay

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/sniff"
)

const (
	maxHeld       = sniff.MaxOpening + 4<<10 // room for the largest TLS record
	maxInterludes = 16                       // records between two ClientHellos
	maxStartups   = 3                        // asking for GSS, for TLS, then for a session
)

// side is one end of a flow, with the bytes that a check has read and not passed on.
type side struct {
	conn net.Conn
	who  string
	held []byte
}

func (s *side) Read(p []byte) (int, error) {
	if len(s.held) == 0 {
		s.held = nil
		return s.conn.Read(p)
	}
	n := copy(p, s.held)
	s.held = s.held[n:]
	return n, nil
}

// pass sends one message on, once parse has accepted it and it is all there.
func (s *side) pass(to *side, parse func([]byte) (size int, err error)) error {
	for {
		size, err := parse(s.held)
		switch {
		case err == nil && size <= len(s.held):
			_, err = to.conn.Write(s.held[:size])
			s.held = s.held[size:]
			return err
		case err != nil && !errors.Is(err, sniff.ErrShort):
			return &Mismatch{fmt.Sprintf("from %s, %v", s.who, err)}
		case len(s.held) >= maxHeld:
			return &Mismatch{fmt.Sprintf("%s has sent %d bytes and not yet the message that is due", s.who, maxHeld)}
		}
		s.held = slices.Grow(s.held, 512)
		n, err := s.conn.Read(s.held[len(s.held):min(cap(s.held), maxHeld)])
		if s.held = s.held[:len(s.held)+n]; n == 0 && err != nil {
			return s.unfinished(err)
		}
	}
}

// unfinished returns the error of a side that has stopped before the message that is due.
// One that has said nothing was refused nothing.
func (s *side) unfinished(cause error) error {
	if len(s.held) > 0 && (errors.Is(cause, io.EOF) || isTransport(cause)) {
		return &Mismatch{fmt.Sprintf("%s has sent %d bytes that are not the message that is due", s.who, len(s.held))}
	}
	return fmt.Errorf("%s did not finish opening the connection: %w", s.who, cause)
}

// check passes on the messages that open the flow, and returns the filter for the client's later bytes.
func (s *session) check() (filter, error) {
	var run func() (filter, error)
	switch s.Check {
	case sniff.TLS:
		run = s.checkTLS
	case sniff.SSH:
		run = s.checkSSH
	case sniff.Postgres:
		run = s.checkPostgres
	default:
		return naming(s.Named), nil
	}
	deadline := time.Now().Add(openTimeout)
	if err := errors.Join(s.Guest.SetReadDeadline(deadline), s.Server.SetReadDeadline(deadline)); err != nil {
		return nil, err
	}
	return run()
}

func (s *session) checkSSH() (filter, error) {
	if !s.ServerFirst {
		if err := s.client.pass(&s.server, sniff.SSHClient); err != nil {
			return nil, err
		}
	}
	if err := s.server.pass(&s.client, sniff.SSHServer); err != nil {
		return nil, err
	}
	s.openReplies() // a client may wait for the server's KEXINIT
	if s.ServerFirst {
		if err := s.client.pass(&s.server, sniff.SSHClient); err != nil {
			return nil, err
		}
	}
	return naming(nil), s.client.pass(&s.server, sniff.SSHKexInit)
}

func (s *session) checkTLS() (filter, error) {
	answer, err := s.exchangeHellos()
	if err == nil && answer.Retry {
		// The second hello could name another server.
		if err = s.passInterludes(); err == nil {
			answer, err = s.exchangeHellos()
		}
		if err == nil && answer.Retry {
			err = &Mismatch{"the server asks twice for another TLS ClientHello"}
		}
	}
	if answer.Alert {
		return nothingMore, err
	}
	return framed(sniff.Record), err
}

func (s *session) exchangeHellos() (answer sniff.Answer, err error) {
	err = s.client.pass(&s.server, func(data []byte) (int, error) {
		hello, err := sniff.ClientHello(data)
		if err == nil {
			err = s.Hello(hello)
		}
		return hello.Size, err
	})
	if err == nil {
		err = s.server.pass(&s.client, func(data []byte) (size int, err error) {
			answer, size, err = serverHello(data)
			return size, err
		})
	}
	return answer, err
}

// serverHello also steps over the ChangeCipherSpec that may follow a HelloRetryRequest.
func serverHello(data []byte) (answer sniff.Answer, size int, err error) {
	const cipherSpec = "\x14\x03\x03\x00\x01\x01"
	if len(data) > 0 && data[0] == cipherSpec[0] {
		if size = len(cipherSpec); len(data) < size {
			return answer, 0, sniff.ErrShort
		}
	}
	answer, err = sniff.ServerHello(data[size:])
	return answer, size + answer.Size, err
}

// passInterludes passes the client's records up to its next handshake message.
func (s *session) passInterludes() error {
	for range maxInterludes {
		reached := false
		err := s.client.pass(&s.server, func(data []byte) (int, error) {
			size, err := sniff.Record(data)
			if reached = err == nil && sniff.IsHandshake(data); reached {
				return 0, nil
			}
			return size, err
		})
		if err != nil || reached {
			return err
		}
	}
	return &Mismatch{"the client does not send the second TLS ClientHello"}
}

func (s *session) checkPostgres() (filter, error) {
	for range maxStartups {
		var kind sniff.Startup
		err := s.client.pass(&s.server, func(data []byte) (size int, err error) {
			kind, size, err = sniff.PostgresStartup(data)
			return size, err
		})
		switch {
		case err != nil || kind == sniff.StartupCancel:
			return nothingMore, err
		case kind == sniff.StartupSession:
			return framed(sniff.PostgresMessage), s.server.pass(&s.client, sniff.PostgresReply)
		}
		var reply byte
		err = s.server.pass(&s.client, func(data []byte) (int, error) {
			if len(data) == 0 {
				return 0, sniff.ErrShort
			}
			reply = data[0]
			agrees := reply == 'S' && kind == sniff.StartupTLS || reply == 'G' && kind == sniff.StartupGSS
			if reply != 'E' && (len(data) > 1 || !agrees && reply != 'N') {
				return 0, errors.New("the bytes are not a PostgreSQL reply")
			}
			return 1, nil
		})
		switch {
		case err != nil || reply == 'E':
			return nothingMore, err
		case reply == 'S':
			return s.checkTLS()
		case reply == 'G':
			return framed(sniff.GSSPacket), nil
		}
	}
	return nil, &Mismatch{"the client does not start a PostgreSQL session"}
}

func nothingMore([]byte) error { return io.EOF }

// framed holds a direction to messages whose header size can read.
func framed(size func(header []byte) (int, error)) filter {
	var header []byte
	left := 0 // of the current message
	return func(piece []byte) error {
		for len(piece) > left {
			header, piece, left = append(header, piece[left]), piece[left+1:], 0
			if n, err := size(header); err == nil {
				header, left = header[:0], n-len(header)
			} else if !errors.Is(err, sniff.ErrShort) {
				return &Mismatch{"from the client, " + err.Error()}
			}
		}
		left -= len(piece)
		return nil
	}
}

// naming passes everything, and tells named what the bytes are as soon as they show it.
// It holds nothing back, so a pause in the first bytes neither stalls nor hides a protocol.
func naming(named func(sniff.Protocol) error) filter {
	var prefix []byte
	return func(piece []byte) error {
		if named == nil {
			return nil
		}
		prefix = append(prefix, piece[:min(len(piece), sniff.Window)]...)
		protocol, sure := sniff.Classify(prefix)
		if !sure {
			return nil
		}
		report := named
		named, prefix = nil, nil
		return report(protocol)
	}
}
