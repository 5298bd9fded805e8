package http1

import (
	"cmp"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// maxInline is the largest body that goes out with its head, if it is in memory.
const maxInline = 16 << 10

var errInvalid = errors.New("the request cannot be written as HTTP/1.1")

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

func isChunked(req *http.Request) bool { return hasBody(req) && req.ContentLength <= 0 }

// ownFields are written from the request's members, whatever its Header says.
var ownFields = [...]string{"Host", "Content-Length", "Transfer-Encoding", "Trailer"}

func ownValues(req *http.Request) (values [len(ownFields)]string) {
	values[0] = cmp.Or(req.Host, req.URL.Host)
	switch {
	case isChunked(req):
		values[2], values[3] = "chunked", strings.Join(slices.Sorted(maps.Keys(req.Trailer)), ", ")
	case hasBody(req):
		values[1] = strconv.FormatInt(req.ContentLength, 10)
	case req.Header["Content-Length"] != nil:
		values[1] = "0"
	}
	return values
}

// appendRequest appends a request's head, and its body if that is small and at hand.
func appendRequest(b []byte, req *http.Request) (_ []byte, whole bool, err error) {
	own, target := ownValues(req), req.URL.RequestURI()
	valid := httpguts.ValidHeaderFieldName(req.Method) && httpguts.ValidHostHeader(own[0]) &&
		!strings.ContainsFunc(target, func(c rune) bool { return c <= ' ' || c == 0x7f })
	b = append(append(append(append(b, req.Method...), ' '), target...), " HTTP/1.1\r\n"...)
	line := func(name, value string) {
		valid = valid && httpguts.ValidHeaderFieldName(name) && httpguts.ValidHeaderFieldValue(value)
		b = append(append(append(append(b, name...), ": "...), value...), "\r\n"...)
	}
	var spellings []spelling
	if sent, ok := req.Context().Value(spellingsKey{}).(*[]spelling); ok {
		spellings = *sent
	}
	for _, s := range spellings {
		if i := slices.Index(ownFields[:], s.canonical); i >= 0 {
			if own[i] != "" {
				line(s.sent, own[i])
			}
			own[i] = ""
		} else if values := req.Header[s.canonical]; s.index < len(values) {
			line(s.sent, values[s.index])
		}
	}
	for i, value := range own {
		if value != "" {
			line(ownFields[i], value)
		}
	}
	for name, values := range req.Header { // what the sandbox did not send, or not over HTTP/1
		if slices.Contains(ownFields[:], name) {
			continue
		}
		for _, s := range spellings {
			if len(values) > 0 && s.canonical == name {
				values = values[1:]
			}
		}
		for _, value := range values {
			line(name, value)
		}
	}
	if req.Close && req.Header["Connection"] == nil {
		line("Connection", "close")
	}
	b = append(b, "\r\n"...)
	switch {
	case !valid:
		return nil, false, errInvalid
	case !hasBody(req):
		return b, true, nil
	case req.GetBody == nil || isChunked(req) || req.ContentLength > maxInline:
		return b, false, nil
	}
	head := len(b)
	b = append(b, make([]byte, req.ContentLength)...)
	_, err = io.ReadFull(req.Body, b[head:])
	return b, true, err
}

// sendBody writes a body as it is read. A body that fails is left without its end, so
// that no server takes it for whole.
func sendBody(dst io.Writer, req *http.Request) (readErr, writeErr error) {
	const room = 16 // before the data, for a chunk's size
	pooled := buffers.Get().(*[]byte)
	defer buffers.Put(pooled)
	buf, chunked, left := (*pooled)[:room+32<<10], isChunked(req), req.ContentLength
	for {
		n, err := req.Body.Read(buf[room:])
		ended := err == io.EOF
		if left -= int64(n); !chunked && (left < 0 || ended && left > 0) {
			return errors.New("the body does not have its declared length"), nil
		} else if err != nil && !ended {
			return err, nil
		}
		out := buf[room : room+n]
		if chunked && n > 0 {
			size := append(strconv.AppendInt(make([]byte, 0, room), int64(n), 16), "\r\n"...)
			out = append(buf[room-len(size):room+n], "\r\n"...)
			copy(out, size)
		}
		if chunked && ended {
			out = append(appendFields(append(out, "0\r\n"...), req.Trailer, ""), "\r\n"...)
		}
		if len(out) > 0 {
			if _, err := dst.Write(out); err != nil {
				return nil, err
			}
		}
		if ended {
			return nil, nil
		}
	}
}
