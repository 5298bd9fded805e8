package http1

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

const (
	post        = "POST / HTTP/1.1\r\nHost: a\r\n"
	chunkedPost = post + "Transfer-Encoding: chunked\r\n\r\n"
)

// parse reads one request and its body, and returns what is left.
func parse(text string) (r *http.Request, content, rest string, err error) {
	src := bufio.NewReader(strings.NewReader(text))
	r = new(http.Request)
	if err = readRequest(src, r, nil); err != nil {
		return nil, "", "", err
	}
	var body []byte
	if r.ContentLength != 0 {
		body, err = io.ReadAll(&framing{src: src, left: max(r.ContentLength, 0), chunked: r.ContentLength < 0, trailer: r.Trailer})
	}
	left, _ := io.ReadAll(src)
	return r, string(body), string(left), err
}

var faults = []struct{ text, why string }{
	{post + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "both"},
	{post + "Content-Length: 1\r\nContent-Length: 01\r\n\r\n", "differ"},
	{post + "Content-Length: 1, 1\r\n\r\n", "not a number"},
	{post + "Content-Length: +1\r\n\r\n", "not a number"},
	{post + "Content-Length:\r\n\r\n", "not a number"},
	{post + "Content-Length: 9223372036854775808\r\n\r\n", "not a number"},
	{post + "Transfer-Encoding: gzip, chunked\r\n\r\n", "not just chunked"},
	{post + "Transfer-Encoding: chun\u212aed\r\n\r\n", "not just chunked"},
	{post + "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n", "not just chunked"},
	{"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", "HTTP/1.0 has no"},
	{post + "A: b\r\n\tc\r\n\r\n", "folded"},
	{post + "A: b\nC: d\r\n\r\n", "bare LF"},
	{post + "A: b\rC: d\r\n\r\n", "bare CR"},
	{post + "A : b\r\n\r\n", "space before"},
	{post + ": b\r\n\r\n", "no valid name"},
	{post + "A: \x00\r\n\r\n", "control character"},
	{post + "Host: a\r\n\r\n", "two Host"},
	{post + "Connection: content-length\r\n\r\n", "Connection names"},
	{post + "A: " + strings.Repeat("b", MaxHeaderBytes) + "\r\n\r\n", "longer than"},
	{post + strings.Repeat("A: b\r\n", MaxFields) + "\r\n", "more than"},
	{"GET / HTTP/1.1\r\n\r\n", "no Host"},
	{"GET  / HTTP/1.1\r\n\r\n", "request line"},
	{"\r\n\r\n", "request line"},
	{"GET / HTTP/2.0\r\n\r\n", "version"},
	{"CONNECT a:1 HTTP/1.1\r\nContent-Length: 1\r\n\r\n", "has a body"},
	{chunkedPost + "0x1\r\n", "no valid size"},
	{chunkedPost + "1 \r\n", "no valid size"},
	{chunkedPost + "1;a\rb\r\n", "no valid size"},
	{chunkedPost + "ffffffffffffffff\r\n", "no valid size"},
	{chunkedPost + "1\n", "bare LF"},
	{chunkedPost + "1\r\nab\r\n", "longer than its size"},
	{chunkedPost + "0\r\nContent-Length: 1\r\n\r\n", "cannot be a trailer"},
}

func TestAmbiguousRequestsAreRefused(t *testing.T) {
	for _, c := range faults {
		_, _, _, err := parse(c.text)
		if fault, ok := errors.AsType[*Error](err); !ok || !strings.Contains(fault.Reason, c.why) {
			t.Errorf("%.80q: got %v, want %q", c.text, err, c.why)
		}
	}
	r, content, rest, err := parse("\r\n" + chunkedPost + "1 ;x=y\r\na\r\n00A\r\n0123456789\r\n0\r\nSum: 1\r\n\r\nnext")
	if err != nil || content != "a0123456789" || rest != "next" || r.Trailer.Get("Sum") != "1" {
		t.Errorf("got %q, %q, %v", content, rest, err)
	}
}

// Whatever is accepted, net/http must find the same body and the same end.
func FuzzRequest(f *testing.F) {
	for _, c := range faults {
		f.Add(c.text[:min(len(c.text), 200)])
	}
	f.Add(chunkedPost + "1\r\na\r\n0\r\nSum: 1\r\n\r\nnext")
	f.Add(post + "Content-Length: 1\r\n\r\nanext")
	f.Fuzz(func(t *testing.T, text string) {
		r, content, rest, err := parse(text)
		if err != nil {
			return
		}
		src := bufio.NewReader(strings.NewReader(strings.TrimPrefix(text, "\r\n")))
		other, err := http.ReadRequest(src)
		if err != nil {
			return
		}
		body, err := io.ReadAll(other.Body)
		left, _ := io.ReadAll(src)
		if err == nil && (other.Method != r.Method || other.RequestURI != r.RequestURI || string(body) != content || string(left) != rest) {
			t.Errorf("got %q then %q, but net/http got %q then %q", content, rest, body, left)
		}
	})
}

type handlerFunc func(*Response, *http.Request)

func (f handlerFunc) Handle(w *Response, r *http.Request, _ context.CancelFunc) { f(w, r) }
func (handlerFunc) Refuse(w http.ResponseWriter, fault *Error)                  { w.WriteHeader(fault.Status) }

// halfClosing is a connection on which the client sends text, and then closes its side.
type halfClosing struct {
	net.Conn
	text io.Reader
}

func (c halfClosing) Read(p []byte) (int, error) { return c.text.Read(p) }

func serve(stream net.Conn, handler handlerFunc) {
	Serve(context.Background(), stream, handler, func() {})
	_ = stream.Close()
}

// relay passes each request to a server that handler runs.
func relay(t *testing.T, handler handlerFunc) handlerFunc {
	client := &Client{MaxHeaderBytes: 1 << 10, MaxIdle: 1, IdleTimeout: time.Minute, Quiet: func(net.Conn) bool { return true }}
	client.Dial = func(string, bool) (net.Conn, error) {
		near, far := net.Pipe()
		go serve(far, handler)
		return near, nil
	}
	t.Cleanup(client.CloseIdleConnections)
	return func(w *Response, r *http.Request) {
		resp, err := client.RoundTrip(r)
		if err != nil {
			panic(err)
		}
		defer func() { _ = resp.Body.Close() }()
		content, _ := io.ReadAll(resp.Body)
		_, _ = w.Write(content)
	}
}

func TestNoTimeoutWhileARequestIsInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go serve(far, relay(t, func(w *Response, r *http.Request) {
			content, _ := io.ReadAll(r.Body)
			for range 2 {
				time.Sleep(24 * time.Hour)
				_, _ = w.Write(content)
				_ = w.FlushError()
			}
		}))
		src := bufio.NewReader(near)
		for range 2 {
			_, _ = io.WriteString(near, post+"Content-Length: 2\r\n\r\na")
			time.Sleep(24 * time.Hour)
			_, _ = io.WriteString(near, "b")
			resp, err := http.ReadResponse(src, nil)
			if err != nil {
				t.Fatal(err)
			}
			if content, err := io.ReadAll(resp.Body); string(content) != "abab" || err != nil {
				t.Fatalf("got %q, %v", content, err)
			}
			_ = resp.Body.Close()
		}
		start := time.Now()
		if _, err := src.ReadByte(); !errors.Is(err, io.EOF) || time.Since(start) != IdleTimeout {
			t.Errorf("an idle connection ended with %v after %v", err, time.Since(start))
		}
	})
}

func TestAHalfClosedClientIsServedUntilTheAnswerFallsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go serve(halfClosing{far, strings.NewReader("GET / HTTP/1.0\r\n\r\n")}, func(w *Response, r *http.Request) {
			for i := 0; i < 10 && r.Context().Err() == nil; i++ {
				time.Sleep(HalfClosedTimeout - time.Second)
				_, _ = fmt.Fprint(w, i)
				_ = w.FlushError()
			}
			<-r.Context().Done()
		})
		if all, err := io.ReadAll(near); !strings.HasSuffix(string(all), "\r\n\r\n0123456789") || err != nil {
			t.Errorf("got %q, %v", all, err)
		}
	})
}

func TestAnUnfinishedHeadTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go serve(far, nil)
		start := time.Now()
		_, _ = io.WriteString(near, post)
		if all, _ := io.ReadAll(near); len(all) > 0 || time.Since(start) != HeaderTimeout {
			t.Errorf("got %q after %v", all, time.Since(start))
		}
	})
}
