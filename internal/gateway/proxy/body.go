package proxy

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
)

// requestBody lends the client's body to the transport, which may go on reading after
// the handler has returned. net/http's HTTP/1 server does not allow that.
type requestBody struct {
	x        *exchange
	src      io.ReadCloser
	http2    bool
	finished atomic.Bool
	trade    *secrets.Trade // if the body went to a token URL; for the handler alone

	mu       sync.Mutex // held during Read
	released bool
	scanned  int    // how much of src has been scanned already
	withheld []byte // read, and perhaps the start of a credential
	ready    []byte // read and checked
	err      error  // of src, once ready is empty
}

func (b *requestBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.finished.Load() {
		return 0, io.EOF
	}
	if b.released {
		return 0, http.ErrBodyReadAfterClose
	}
	for len(b.ready) == 0 && b.err == nil && len(p) > 0 {
		n, err := b.src.Read(p)
		undecided, refusal := b.check(p[:n], err != nil)
		if b.err = err; refusal != nil {
			b.err = refusal
			return 0, refusal
		}
		if undecided == 0 && len(b.withheld) == 0 {
			b.finished.Store(err == io.EOF)
			return n, err
		}
		all := append(b.withheld, p[:n]...)
		cut := max(0, len(all)-undecided)
		b.ready, b.withheld = all[:cut:cut], all[cut:]
	}
	n := copy(p, b.ready)
	if b.ready = b.ready[n:]; len(b.ready) > 0 {
		return n, nil
	}
	b.finished.Store(errors.Is(b.err, io.EOF))
	return n, b.err
}

// check judges bytes that have just come from the client. It returns how many at the end of all that has
// come must wait for more. None do in a body without a length, whose client may be waiting for an answer.
func (b *requestBody) check(part []byte, last bool) (undecided int, _ error) {
	known := min(b.scanned, len(part))
	if b.scanned -= known; known < len(part) {
		undecided = b.x.scanBody(part[known:], last)
	} else if !last && len(part) == 0 {
		undecided = len(b.withheld)
	}
	if b.x.r.ContentLength < 0 {
		undecided = 0
	}
	b.x.countSent(len(part))
	return undecided, b.x.recheck()
}

// Close must interrupt a Read on HTTP/2, whose transport waits for it. On HTTP/1 it
// would itself wait for the client.
func (b *requestBody) Close() error {
	if b.http2 {
		return b.src.Close()
	}
	return nil
}

// release interrupts a Read that waits for the client, and takes the body back.
func (b *requestBody) release(w http.ResponseWriter) {
	b.trade.End()
	if b.http2 || b.finished.Load() {
		return
	}
	_ = http.NewResponseController(w).SetReadDeadline(time.Unix(1, 0)) // never fails on our connections
	b.mu.Lock()
	defer b.mu.Unlock()
	b.released = true
}
