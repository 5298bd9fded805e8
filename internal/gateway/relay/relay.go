// Package relay carries the flows that are not inspected, in bounded memory, and holds
// their bytes to the protocol that a rule names.
package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/sniff"
)

const (
	// MaxLarge is how many directions of all flows can have a large buffer at once.
	MaxLarge = 512

	smallBuffer = 2 << 10
	largeBuffer = 64 << 10

	openTimeout  = 30 * time.Second // for the messages that a check waits for
	drainTimeout = 30 * time.Second // for the server to take the last bytes of an ended flow
)

// Guest is the sandbox's end of a flow.
type Guest interface {
	net.Conn
	CloseWrite() error
	Reset()
	Context() context.Context // ends with the flow
}

// Stream is a TCP flow to carry.
type Stream struct {
	Guest  Guest
	Server net.Conn // half-closed through CloseWrite

	// Check is TLS, SSH or Postgres to hold the flow to that protocol.
	Check sniff.Protocol
	// ServerFirst says that the client of an SSH flow waits for the server's identification.
	ServerFirst bool
	// Hello judges each TLS ClientHello that a check meets, before it leaves.
	Hello func(sniff.Hello) error

	// Named, if set on a flow with no Check, learns what the client's bytes are before
	// the last of those that tell has left. Its error ends the flow.
	Named func(sniff.Protocol) error
	// Greeted, if set, sees the server's first bytes.
	Greeted func([]byte)
	// Sent, if set, is called once all that the guest sends is written out.
	Sent func()
}

// Mismatch is the error of a flow whose bytes are not the protocol that was allowed.
type Mismatch struct{ Reason string }

func (m *Mismatch) Error() string { return m.Reason }

// filter sees each piece of one direction before it is passed on. With io.EOF it ends
// that direction in good order, and with another error the whole flow.
type filter func(piece []byte) error

// Relay carries the streams of one sandbox. The zero value is not ready; use New.
type Relay struct {
	large   chan struct{} // a semaphore
	buffers sync.Pool
	moved   atomic.Bool
}

// New returns a Relay.
func New() *Relay {
	return &Relay{large: make(chan struct{}, MaxLarge), buffers: sync.Pool{New: func() any { return new([largeBuffer]byte) }}}
}

// Moved reports whether a guest's bytes were written out since the last call.
func (r *Relay) Moved() bool { return r.moved.Swap(false) }

// session is a Stream that is being carried.
type session struct {
	Stream
	relay          *Relay
	client, server side
	replying       sync.WaitGroup
	open           bool // the server's bytes flow freely

	ctx     context.Context
	sent    atomic.Bool // the guest's direction has ended in good order
	failing sync.Once
	err     error
}

// Carry relays both ways until each has ended, one has failed, or ctx ends. It closes
// the server's end, and returns the first failure, after which the guest's end is reset.
// A plain cancellation is no failure once all that the guest sends is written out.
func (r *Relay) Carry(ctx context.Context, stream Stream) error {
	s := &session{Stream: stream, relay: r, ctx: ctx, client: side{conn: stream.Guest, who: "the client"}, server: side{conn: stream.Server, who: "the server"}}
	defer stream.Server.Close()
	defer context.AfterFunc(ctx, func() { s.fail(context.Cause(ctx)) })()
	// Setting a deadline fails only on a closed connection, which the next read reports.
	defer context.AfterFunc(stream.Guest.Context(), func() {
		_ = stream.Server.SetReadDeadline(time.Now())
		_ = stream.Server.SetWriteDeadline(time.Now().Add(drainTimeout))
	})()

	outbound, err := s.check()
	if err == nil {
		_ = s.Guest.SetReadDeadline(time.Time{})
		s.openReplies()
		err = r.pump(s.Server, &s.client, outbound)
	}
	if err != nil {
		s.fail(err)
	} else if s.sent.Store(true); s.Sent != nil {
		s.Sent()
	}
	s.replying.Wait()
	s.failing.Do(func() {})
	return s.err
}

func (s *session) fail(err error) {
	s.failing.Do(func() {
		cancelled := errors.Is(context.Cause(s.ctx), context.Canceled)
		left := s.Guest.Context().Err() != nil && isTransport(err)
		finished := s.sent.Load() && (cancelled || left)
		if !finished && (cancelled || !left) {
			s.err = err // the guest's own leaving is no failure
		}
		if tcp, ok := s.Server.(interface{ SetLinger(int) error }); ok && !finished {
			_ = tcp.SetLinger(0) // so that a flow that was cut does not look complete
		}
		_ = s.Server.Close() // err says more
		s.Guest.Reset()
	})
}

func isTransport(err error) bool {
	_, ok := errors.AsType[*net.OpError](err)
	return ok
}

func (s *session) openReplies() {
	if s.open {
		return
	}
	s.open = true
	if _ = s.Server.SetReadDeadline(time.Time{}); s.Guest.Context().Err() != nil {
		_ = s.Server.SetReadDeadline(time.Now())
	}
	greeted := s.Greeted
	s.replying.Go(func() {
		err := s.relay.pump(s.Guest, &s.server, func(piece []byte) error {
			if greeted != nil {
				greeted(piece)
				greeted = nil
			}
			return nil
		})
		if err != nil {
			s.fail(err)
		}
	})
}

// pump copies one direction, then half-closes it. It takes a large buffer only
// for as long as reads fill the small one, so an idle flow holds next to nothing.
func (r *Relay) pump(to net.Conn, from io.Reader, check filter) error {
	small := make([]byte, smallBuffer)
	_, inbound := to.(Guest)
	step := func(buf []byte) (busy bool, err error) {
		n, err := from.Read(buf)
		if n > 0 {
			if err := check(buf[:n]); err != nil {
				return false, err
			}
			if _, err := to.Write(buf[:n]); err != nil {
				return false, err
			}
			if !inbound && !r.moved.Load() {
				r.moved.Store(true)
			}
		}
		return n >= smallBuffer && err == nil, err
	}
	for {
		busy, err := step(small)
		if busy {
			select {
			case r.large <- struct{}{}:
				large, _ := r.buffers.Get().(*[largeBuffer]byte)
				for busy {
					busy, err = step(large[:])
				}
				r.buffers.Put(large)
				<-r.large
			default:
			}
		}
		if errors.Is(err, io.EOF) {
			if half, ok := to.(interface{ CloseWrite() error }); ok {
				_ = half.CloseWrite() // if that end has gone, the other direction finds out
			}
			return nil
		} else if err != nil {
			return err
		}
	}
}
