package http1

import (
	"bufio"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"
)

// bufferSize holds a full read of a relayed body, with its chunk framing.
const bufferSize = 33 << 10

var buffers = sync.Pool{New: func() any { return new(make([]byte, 0, bufferSize)) }}

// Response is the http.ResponseWriter of one request. It adds no field but those of framing.
type Response struct {
	conn    *conn
	request *http.Request
	header  http.Header

	mu    sync.Mutex // orders heads, since the body's reader may send 100 Continue
	begun bool       // the final head is written

	pending  *[]byte // not yet flushed; nil if there is nothing
	left     int64   // of a declared length, or -1
	chunked  bool
	bodiless bool
	closing  bool // the connection ends with this response
	err      error
}

// Buffered returns how many bytes after the request's head can be read without waiting.
// Call it before the body is read, and only if there is one.
func (w *Response) Buffered() int { return w.conn.src.Buffered() }

// Unread returns up to n of the Buffered bytes, without taking them. They are valid until the body is read.
func (w *Response) Unread(n int) []byte {
	unread, _ := w.conn.src.Peek(min(n, w.Buffered())) // never fails
	return unread
}

// Header implements http.ResponseWriter.
func (w *Response) Header() http.Header { return w.header }

func (w *Response) buffer() *[]byte {
	if w.pending == nil {
		w.pending = buffers.Get().(*[]byte)
		*w.pending = (*w.pending)[:0]
	}
	return w.pending
}

func (w *Response) invite() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.begun {
		_, _ = io.WriteString(w.conn.stream, "HTTP/1.1 100 Continue\r\n\r\n") // the read that follows fails too
	}
}

// WriteHeader implements http.ResponseWriter. An interim status is sent at once.
func (w *Response) WriteHeader(status int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.begun {
		return
	}
	var own string
	if w.begun = status >= http.StatusOK || status == http.StatusSwitchingProtocols; w.begun {
		own = w.frame(status)
	}
	buf := w.buffer()
	b := strconv.AppendInt(append(*buf, "HTTP/1.1 "...), int64(status), 10)
	b = append(append(append(b, ' '), http.StatusText(status)...), "\r\n"...)
	*buf = append(append(appendFields(b, w.header, ""), own...), "\r\n"...)
	if !w.begun {
		_ = w.FlushError() // kept in w.err
	}
}

// frame decides how the body ends, and returns the lines that say so.
func (w *Response) frame(status int) (lines string) {
	r := w.request
	w.left = -1
	delete(w.header, "Transfer-Encoding")
	if status == http.StatusSwitchingProtocols || r.Method == http.MethodConnect && status < http.StatusMultipleChoices {
		delete(w.header, "Content-Length")
		w.closing = true
		return ""
	}
	w.closing = r.Close || httpguts.HeaderValuesContainsToken(w.header["Connection"], "close")
	delete(w.header, "Connection")
	w.bodiless = r.Method == http.MethodHead || status == http.StatusNoContent || status == http.StatusNotModified
	if !w.bodiless {
		lengths := w.header["Content-Length"]
		if len(lengths) == 1 && (w.header["Trailer"] == nil || r.ProtoMinor == 0) {
			if n, err := strconv.ParseUint(lengths[0], 10, 63); err == nil {
				w.left = int64(n)
			}
		}
		if w.left < 0 {
			delete(w.header, "Content-Length")
			if w.chunked = r.ProtoMinor == 1; w.chunked {
				lines = "Transfer-Encoding: chunked\r\n"
			} else {
				w.closing = true
			}
		}
	}
	switch {
	case w.closing:
		lines += "Connection: close\r\n"
	case r.ProtoMinor == 0:
		lines += "Connection: keep-alive\r\n"
	}
	return lines
}

// appendFields writes the valid fields whose names have prefix, without it.
func appendFields(b []byte, header http.Header, prefix string) []byte {
	names := make([]string, 0, 32)
	for name := range header {
		if rest, ok := strings.CutPrefix(name, prefix); ok && httpguts.ValidHeaderFieldName(rest) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range names {
		for _, value := range header[name] {
			if httpguts.ValidHeaderFieldValue(value) {
				b = append(append(append(append(b, name[len(prefix):]...), ": "...), value...), "\r\n"...)
			}
		}
	}
	return b
}

// Write implements http.ResponseWriter.
func (w *Response) Write(p []byte) (int, error) {
	if !w.begun {
		w.WriteHeader(http.StatusOK)
	}
	if w.left >= 0 && int64(len(p)) > w.left && w.err == nil {
		w.err = http.ErrContentLength
	}
	if w.err != nil {
		return 0, w.err
	}
	if w.bodiless || len(p) == 0 {
		return len(p), nil
	}
	if w.left >= 0 {
		w.left -= int64(len(p))
	}
	if w.pending == nil && !w.chunked {
		var n int
		n, w.err = w.conn.stream.Write(p)
		return n, w.err
	}
	buf := w.buffer()
	if w.chunked {
		*buf = append(strconv.AppendInt(*buf, int64(len(p)), 16), "\r\n"...)
		*buf = append(append(*buf, p...), "\r\n"...)
	} else {
		*buf = append(*buf, p...)
	}
	if len(*buf) >= bufferSize/2 {
		return len(p), w.FlushError()
	}
	return len(p), nil
}

// FlushError sends what has been written.
func (w *Response) FlushError() error {
	if buf := w.pending; buf != nil {
		if w.pending = nil; w.err == nil {
			_, w.err = w.conn.stream.Write(*buf)
		}
		if cap(*buf) <= 2*bufferSize {
			buffers.Put(buf)
		}
	}
	return w.err
}

// finish ends the response, and reports whether it is whole.
func (w *Response) finish() bool {
	if !w.begun {
		w.WriteHeader(http.StatusOK)
	}
	if w.chunked {
		buf := w.buffer()
		*buf = append(appendFields(append(*buf, "0\r\n"...), w.header, http.TrailerPrefix), "\r\n"...)
	}
	return w.FlushError() == nil && w.left <= 0
}

// EnableFullDuplex serves http.ResponseController. A body can always be read beside the answer.
func (*Response) EnableFullDuplex() error { return nil }

// SetReadDeadline serves http.ResponseController.
func (w *Response) SetReadDeadline(t time.Time) error { return w.conn.stream.SetReadDeadline(t) }

// SetWriteDeadline serves http.ResponseController.
func (w *Response) SetWriteDeadline(t time.Time) error { return w.conn.stream.SetWriteDeadline(t) }

// Switch hands over the client's side of a tunnel, with any bytes that came early.
// The reader must be done by the time that the handler returns.
func (w *Response) Switch() *bufio.Reader {
	w.conn.enter(busy)
	w.conn.interruptWatcher()
	_ = w.conn.stream.SetReadDeadline(time.Time{}) // or else the first read fails
	return w.conn.src
}
