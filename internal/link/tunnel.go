package link

import (
	"context"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
)

const (
	minRetry = 50 * time.Millisecond
	maxRetry = 2 * time.Second
)

// backOff is the wait after that many failures in a row. It varies, so that a fleet does not come back in step.
func backOff(failures int) time.Duration {
	d := min(minRetry<<min(failures, 10), maxRetry)
	return d/2 + rand.N(d/2)
}

// tunnel serves the warden's API on a connection that it keeps to the hub. It is its own server's listener.
type tunnel struct {
	link   *Link
	ctx    context.Context
	cancel context.CancelFunc
	server *http.Server
	served sync.WaitGroup
	conn   atomic.Pointer[Conn]

	// calls is held for reading by each call, and for writing from the sandbox's end on.
	calls sync.RWMutex
}

func newTunnel(l *Link, handler http.Handler) *tunnel {
	t := &tunnel{link: l}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	t.server = &http.Server{
		ErrorLog: log.New(io.Discard, "", 0), // it would land in the command's terminal
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// This one reads only the folder, and the last of the output comes after EndCalls.
			if r.URL.Path == zaribav1connect.WardenServiceReadOutputProcedure {
				handler.ServeHTTP(w, r)
				return
			}
			if !t.calls.TryRLock() {
				http.Error(w, "the sandbox has ended", http.StatusServiceUnavailable)
				return
			}
			defer t.calls.RUnlock()
			handler.ServeHTTP(w, r)
		}),
	}
	t.server.Protocols, t.server.HTTP2 = TunnelSettings()
	return t
}

// Accept waits until the last connection is lost, and makes the next.
func (t *tunnel) Accept() (net.Conn, error) {
	for failures := 0; ; failures++ {
		if last := t.conn.Load(); last != nil {
			select {
			case <-last.Closed():
			case <-t.ctx.Done():
			}
		}
		if (failures > 0 || t.conn.Load() != nil) && !Pause(t.ctx, backOff(failures)) {
			return nil, net.ErrClosed
		}
		if conn, err := t.link.upgrade(t.ctx, TunnelRoute); err == nil {
			if t.conn.Swap(conn) != nil || failures > 0 {
				t.link.ReportSoon()
			}
			return conn, nil
		}
	}
}

func (t *tunnel) Close() error   { t.cancel(); return nil }
func (t *tunnel) Addr() net.Addr { return new(net.TCPAddr) }

func (t *tunnel) up() bool {
	conn := t.conn.Load()
	if conn == nil {
		return false
	}
	select {
	case <-conn.Closed():
		return false
	default:
		return true
	}
}

// EndCalls refuses further calls from the hub, and returns when none is under way. Those that take longer than patience are cut off.
func (l *Link) EndCalls(patience time.Duration) {
	if t := l.tunnel; t != nil {
		defer time.AfterFunc(patience, func() { t.server.Close() }).Stop()
		t.calls.Lock()
	}
}
