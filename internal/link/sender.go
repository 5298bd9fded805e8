package link

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

const publishTimeout = 3 * time.Second

// sender publishes a log from its file, which so is the only queue. One goroutine sends at a time.
type sender struct {
	link    *Link
	path    string
	batches Batches
	conn    *nats.Conn   // nil before the first batch
	sent    atomic.Int64 // what NATS has taken; reports move it too

	servers atomic.Pointer[zaribav1.Transport] // whose URLs and roots say where NATS is
	via     *zaribav1.Transport                // what servers was when conn was made
}

type dialer func() (net.Conn, error)

func (d dialer) Dial(string, string) (net.Conn, error) { return d() }

// moveTo reports whether the servers are other than those in use.
func (s *sender) moveTo(servers *zaribav1.Transport) bool {
	old := s.servers.Load()
	if servers == nil || slices.Equal(servers.GetUrls(), old.GetUrls()) && bytes.Equal(servers.GetRoots(), old.GetRoots()) {
		return false
	}
	s.servers.Store(servers)
	return true
}

// connect is tried again by the caller, at a pace that a fleet can keep.
func (s *sender) connect(ctx context.Context) (err error) {
	servers := s.servers.Load()
	if s.conn != nil && !s.conn.IsClosed() && s.via == servers {
		return nil
	}
	s.conn.Close() // which takes nil
	t := s.link.enrolment.GetTransport()
	urls, options := servers.GetUrls(), []nats.Option{
		nats.UserJWTAndSeed(t.GetUserJwt(), t.GetUserSeed()), nats.CustomInboxPrefix(Inbox(s.link.ID())), nats.NoReconnect(), nats.Timeout(publishTimeout),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}), // the default one prints
	}
	if len(urls) == 0 {
		urls = []string{"nats://hub"}
		options = append(options, nats.SkipHostLookup(), nats.SetCustomDialer(dialer(func() (net.Conn, error) {
			conn, err := s.link.upgrade(ctx, NATSRoute)
			if err != nil {
				return nil, err
			}
			return conn, nil
		})))
	} else if servers.GetRoots() != nil {
		options = append(options, NATSRoots(servers.GetRoots()))
	}
	// Connect takes no context, and the sandbox's end must not wait for it.
	type result struct {
		conn *nats.Conn
		err  error
	}
	done := make(chan result)
	go func() {
		conn, err := nats.Connect(strings.Join(urls, ","), options...)
		select {
		case done <- result{conn, err}:
		case <-ctx.Done():
			conn.Close() // which takes nil
		}
	}()
	select {
	case r := <-done:
		s.conn, s.via = r.conn, servers
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// send publishes the log up to size.
func (s *sender) send(ctx context.Context, size int64) error {
	if s.sent.Load() >= size {
		return nil
	}
	if err := s.connect(ctx); err != nil {
		return fmt.Errorf("connecting to NATS: %w", err)
	}
	file, err := os.Open(s.path)
	if err != nil {
		return err
	}
	defer file.Close()
	for from := s.sent.Load(); from < size; from = s.sent.Load() {
		data := make([]byte, min(size-from, MaxBatchBytes))
		if _, err := file.ReadAt(data, from); err != nil {
			return fmt.Errorf("reading the log: %w", err)
		}
		if err := s.publish(ctx, s.batches.Seal(from, data)); err != nil {
			return fmt.Errorf("publishing to NATS: %w", err)
		}
		s.sent.CompareAndSwap(from, from+int64(len(data)))
	}
	return nil
}

func (s *sender) publish(ctx context.Context, batch []byte) error {
	bounded, cancel := context.WithTimeout(ctx, publishTimeout+time.Duration(len(batch))*time.Minute/MaxBatchBytes)
	defer cancel()
	reply, err := s.conn.RequestWithContext(bounded, LogSubjects+s.link.ID(), batch)
	if err != nil {
		if ctx.Err() == nil { // another server may do better
			s.conn.Close()
		}
		return err
	}
	var ack struct {
		Error *struct{ Description string }
	}
	if err := json.Unmarshal(reply.Data, &ack); err != nil || ack.Error == nil {
		return err
	}
	return fmt.Errorf("the stream refuses the batch: %s", ack.Error.Description)
}
