package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/http1"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
)

const (
	// maxHeldBytes bounds the bodies that are read ahead, over all requests in flight.
	maxHeldBytes = 256 << 20
	// contentTimeout is how long a client may pause in a body that must be read before it is judged.
	contentTimeout = 30 * time.Second
	contentStep    = 32 << 10
)

// readAhead is the start of a request's body, which has been read and has not left.
type readAhead struct {
	src   io.ReadCloser // the rest
	raw   []byte
	ended bool
	held  int64 // what it counts against maxHeldBytes
}

// content returns up to limit bytes of the request's body with its codings undone, and whether that
// is all of it. The server still gets the whole body as it was sent. Call it before forward.
func (x *exchange) content(limit int) (content []byte, whole bool, _ *refusal) {
	if x.body == nil || x.isTunnel() {
		return nil, x.body == nil, nil
	}
	if problem := x.readRaw(limit + 1); problem != nil {
		return nil, false, problem
	}
	content, whole = x.ahead.raw, x.ahead.ended
	if codings := contentCodings(x.r.Header); len(codings) > 0 {
		var problem *refusal
		if content, whole, problem = x.decodeAhead(codings, limit+1); problem != nil {
			return nil, false, problem
		}
		x.scanDecoded(content)
	}
	return content[:min(len(content), limit)], whole && len(content) <= limit, nil
}

// reserve counts n more bytes against maxHeldBytes, until dropContent.
func (x *exchange) reserve(n int) *refusal {
	if x.ahead.held += int64(n); x.flow.proxy.held.Add(int64(n)) > maxHeldBytes {
		return &refusal{http.StatusServiceUnavailable, record.RuleLimit, fmt.Sprintf("the requests in flight hold %d bytes that have to be read", maxHeldBytes)}
	}
	return nil
}

func (x *exchange) dropContent() { x.flow.proxy.held.Add(-x.ahead.held) }

func (x *exchange) readRaw(size int) *refusal {
	a := &x.ahead
	if a.src == nil {
		a.src = x.r.Body
	}
	stalled := time.AfterFunc(contentTimeout, func() {
		x.stop(&refusal{http.StatusRequestTimeout, record.RuleHTTP, fmt.Sprintf("the body has to be read before it may leave, and nothing came for %v", contentTimeout)})
	})
	defer stalled.Stop()
	for !a.ended && len(a.raw) < size {
		if len(a.raw) == cap(a.raw) {
			step := min(max(contentStep, len(a.raw)), size-len(a.raw))
			if x.r.ContentLength > 0 {
				step = min(step, int(x.r.ContentLength)-len(a.raw)+1)
			}
			if problem := x.reserve(step); problem != nil {
				return problem
			}
			a.raw = slices.Grow(a.raw, step)
		}
		n, err := a.src.Read(a.raw[len(a.raw):cap(a.raw)])
		stalled.Reset(contentTimeout)
		a.raw, a.ended = a.raw[:len(a.raw)+n], errors.Is(err, io.EOF)
		x.scanBody(a.raw[len(a.raw)-n:], a.ended)
		if fault, ok := errors.AsType[*http1.Error](err); ok {
			return &refusal{fault.Status, record.RuleHTTP, malformed + fault.Reason}
		} else if err != nil && !a.ended {
			return &refusal{http.StatusBadRequest, record.RuleHTTP, "the request's body broke off"}
		}
	}
	x.setBody(a.raw)
	// What the sandbox did before it sent these bytes must be known to whoever reviews them.
	_ = x.recheck() // a failure shows in cut, or at the gate
	return nil
}

// setBody makes the body start, and then go on with what has not been read ahead.
func (x *exchange) setBody(start []byte) {
	var body io.Reader = bytes.NewReader(start)
	if !x.ahead.ended {
		body = io.MultiReader(body, x.ahead.src)
	}
	x.body.src = struct {
		io.Reader
		io.Closer
	}{body, x.ahead.src}
	x.r.Body, x.body.scanned = x.body.src, len(start)
}

// rewrite sends content in place of a body that has been read whole.
func (x *exchange) rewrite(content []byte) {
	x.r.Header = x.r.Header.Clone() // question shares it
	dropBodyHeaders(x.r.Header)
	x.r.Header.Set("Content-Length", strconv.Itoa(len(content)))
	x.r.ContentLength, x.r.Trailer, x.r.TransferEncoding = int64(len(content)), nil, nil
	x.setBody(content)
}

func (x *exchange) decodeAhead(codings []string, size int) (content []byte, whole bool, _ *refusal) {
	unreadable := &refusal{http.StatusUnsupportedMediaType, record.RuleHTTP, "the body has to be read before it may leave, and its Content-Encoding cannot be undone"}
	if len(codings) > maxCodings {
		return nil, false, unreadable
	}
	body, done, err := x.decoded(&http.Response{Body: io.NopCloser(bytes.NewReader(x.ahead.raw)), Request: x.r}, codings)
	if err != nil {
		return nil, false, unreadable
	}
	defer done()
	var out bytes.Buffer
	for err == nil && out.Len() < size {
		step := min(max(contentStep, out.Len()), size-out.Len())
		if problem := x.reserve(step); problem != nil {
			return nil, false, problem
		}
		_, err = io.CopyN(&out, body, int64(step))
	}
	if err != nil && !errors.Is(err, io.EOF) && x.ahead.ended { // otherwise it is only cut short
		return nil, false, unreadable
	}
	return out.Bytes(), errors.Is(err, io.EOF) && x.ahead.ended, nil
}
