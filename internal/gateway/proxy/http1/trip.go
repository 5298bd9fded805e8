package http1

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"math"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"
)

const (
	continueTimeout = time.Second           // for 100 Continue, which a server need not send
	uploadGrace     = 50 * time.Millisecond // for an upload that ends just after its answer
	maxInterim      = 1000
)

var errAnswer = errors.New("the answer is not valid HTTP")

// trip is a connection's use for one request. It is also the Body of the response.
type trip struct {
	client   *Client
	conn     *clientConn
	unwatch  func() bool
	answered bool // a byte has come
	http2    bool // the answer began with a frame of HTTP/2
	keep     bool // the server leaves the connection open
	released atomic.Bool

	proceed  chan bool     // tells an upload that waits for 100 Continue whether to start
	uploaded chan struct{} // closed once sendErr is set; nil if there is no upload
	sendErr  error

	body framing // with no src if the body lasts until the connection closes
}

func (t *trip) run(req *http.Request, message []byte, whole bool, trace *httptrace.ClientTrace) (*http.Response, error) {
	if _, err := t.conn.Write(message); err != nil {
		return nil, err
	}
	if !whole {
		if t.uploaded = make(chan struct{}); strings.EqualFold(req.Header.Get("Expect"), "100-continue") {
			t.proceed = make(chan bool, 1)
		}
		go t.upload(req)
	}
	resp, err := t.readFinal(trace)
	t.tell(err == nil && resp.StatusCode < http.StatusMultipleChoices)
	if err != nil {
		select {
		case <-t.uploaded:
			if !errors.Is(t.sendErr, errDeclined) {
				err = cmp.Or(t.sendErr, err)
			}
		default:
		}
		return nil, err
	}
	resp.Request = req
	if resp.StatusCode == http.StatusSwitchingProtocols || req.Method == http.MethodConnect && resp.StatusCode < http.StatusMultipleChoices {
		t.unwatch()
		resp.Body, resp.ContentLength = &Tunnel{Reader: t.conn.src, trip: t}, -1
		return resp, nil
	}
	return resp, t.frame(resp)
}

func (t *trip) tell(proceed bool) {
	select {
	case t.proceed <- proceed:
	default:
	}
}

var errDeclined = errors.New("the server answered without asking for the body")

// upload ends when the body does, or when a read or a write fails.
func (t *trip) upload(req *http.Request) {
	if t.proceed != nil {
		select {
		case proceed := <-t.proceed:
			if !proceed {
				t.sendErr = errDeclined
				close(t.uploaded)
				return
			}
		case <-time.After(continueTimeout):
		}
	}
	readErr, writeErr := sendBody(t.conn, req)
	t.sendErr = cmp.Or(readErr, writeErr)
	close(t.uploaded)
	// A server that has hung up may have said why. Any other would wait for the rest.
	if readErr != nil || writeErr != nil && !isClosed(writeErr) {
		t.conn.abort()
	}
}

// readFinal reads heads up to the final one.
func (t *trip) readFinal(trace *httptrace.ClientTrace) (*http.Response, error) {
	for range maxInterim {
		resp, err := t.readHead()
		switch {
		case err != nil:
			return nil, err
		case resp.StatusCode >= http.StatusOK || resp.StatusCode == http.StatusSwitchingProtocols:
			return resp, nil
		case resp.StatusCode == http.StatusContinue:
			t.tell(true)
		case trace != nil && trace.Got1xxResponse != nil:
			if err := trace.Got1xxResponse(resp.StatusCode, textproto.MIMEHeader(resp.Header)); err != nil {
				return nil, err
			}
		}
	}
	return nil, errAnswer
}

func (t *trip) readHead() (*http.Response, error) {
	c := t.conn
	c.limit.N = t.client.MaxHeaderBytes
	defer func() { c.limit.N = math.MaxInt64 }()
	if _, err := c.src.Peek(1); err != nil {
		return nil, err
	}
	t.answered = true
	if first, _ := c.src.Peek(1); first[0] == 0 { // it is buffered
		const settings, goAway = 4, 7
		head, err := c.src.Peek(9)
		t.http2 = err == nil && (head[3] == settings || head[3] == goAway) && string(head[5:]) == "\x00\x00\x00\x00"
		return nil, errAnswer
	}
	line, err := c.text.ReadLine()
	if err != nil {
		return nil, err
	}
	resp := new(http.Response)
	resp.Proto, resp.Status, _ = strings.Cut(line, " ")
	code, _, _ := strings.Cut(strings.TrimLeft(resp.Status, " "), " ")
	var ok bool
	resp.ProtoMajor, resp.ProtoMinor, ok = http.ParseHTTPVersion(resp.Proto)
	if resp.StatusCode, err = strconv.Atoi(code); err != nil || !ok || resp.ProtoMajor != 1 || len(code) != 3 || resp.StatusCode < http.StatusContinue {
		return nil, errAnswer
	}
	fields, err := c.text.ReadMIMEHeader()
	if c.limit.N == 0 {
		return nil, errAnswer
	}
	resp.Header = http.Header(fields)
	return resp, err
}

// frame gives a response its body, by section 6.3 of RFC 9112.
func (t *trip) frame(resp *http.Response) error {
	header := resp.Header
	connection, lengths, codings := header["Connection"], header["Content-Length"], header["Transfer-Encoding"]
	t.keep = !httpguts.HeaderValuesContainsToken(connection, "close") && (codings == nil || lengths == nil) &&
		(resp.ProtoMinor > 0 || httpguts.HeaderValuesContainsToken(connection, "keep-alive"))
	// A server that turns a request down may not have read its body.
	if req := resp.Request; req.Close || hasBody(req) && resp.StatusCode >= http.StatusMultipleChoices {
		t.keep = false
	}
	resp.Body, resp.ContentLength = t, -1
	if codings != nil {
		delete(header, "Content-Length")
		delete(header, "Transfer-Encoding")
	} else if lengths != nil {
		n, err := strconv.ParseUint(lengths[0], 10, 63)
		for _, other := range lengths {
			if err != nil || other != lengths[0] {
				return errAnswer
			}
		}
		resp.ContentLength, header["Content-Length"] = int64(n), lengths[:1]
	}
	switch {
	case resp.Request.Method == http.MethodHead || resp.StatusCode == http.StatusNoContent ||
		resp.StatusCode == http.StatusNotModified || resp.ContentLength == 0:
		resp.Body = http.NoBody
		t.release(true)
	case codings != nil:
		if len(codings) > 1 || !strings.EqualFold(codings[0], "chunked") {
			return errAnswer
		}
		resp.Trailer = http.Header{}
		for name := range strings.SplitSeq(strings.Join(header["Trailer"], ","), ",") {
			if name = textproto.TrimString(name); name != "" && httpguts.ValidTrailerHeader(name) {
				resp.Trailer[textproto.CanonicalMIMEHeaderKey(name)] = nil
			}
		}
		delete(header, "Trailer")
		t.body = framing{src: t.conn.src, chunked: true, lenient: true, trailer: resp.Trailer}
	case lengths != nil:
		t.body = framing{src: t.conn.src, left: resp.ContentLength}
	}
	return nil
}

func (t *trip) Read(p []byte) (int, error) {
	if t.body.src == nil {
		return t.conn.src.Read(p)
	}
	if t.released.Load() && t.body.err == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	n, err := t.body.Read(p)
	if err == io.EOF { //nolint:errorlint // only a bare EOF ends a body
		t.release(true)
	}
	return n, err
}

func (t *trip) Close() error {
	t.release(false)
	return nil
}

// release keeps the connection for reuse if both messages are whole and nothing follows them.
func (t *trip) release(whole bool) {
	if t.released.Swap(true) {
		return
	}
	whole = whole && t.keep && t.conn.src.Buffered() == 0
	if whole && t.uploaded != nil {
		select {
		case <-t.uploaded:
			whole = t.sendErr == nil
		case <-time.After(uploadGrace):
			whole = false
		}
	}
	if t.unwatch() && whole {
		t.client.put(t.conn)
	} else {
		t.conn.abort()
	}
}

// Tunnel is a connection that has left HTTP. It outlives the request's context.
type Tunnel struct {
	*bufio.Reader
	trip *trip
}

// Write sends p to the server.
func (t *Tunnel) Write(p []byte) (int, error) { return t.trip.conn.Write(p) }

// CloseWrite tells the server that no more will be sent.
func (t *Tunnel) CloseWrite() error {
	if conn, ok := t.trip.conn.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}

// Close ends the tunnel at once. It may be called from any goroutine.
func (t *Tunnel) Close() error { return t.trip.Close() }
