package http1

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"
)

// scripted is a server that takes any request and says what it was given to say.
type scripted struct {
	net.Conn
	io.Reader
}

func (s scripted) Read(p []byte) (int, error) { return s.Reader.Read(p) }
func (scripted) Write(p []byte) (int, error)  { return len(p), nil }
func (scripted) Close() error                 { return nil }

// ask sends requests to servers that each give one answer, and describes the last outcome.
func ask(t *testing.T, answer string, methods ...string) (outcome string, dials, idle int) {
	client := &Client{MaxHeaderBytes: 1 << 10, MaxIdle: 1, IdleTimeout: time.Minute, Quiet: func(net.Conn) bool { return true }}
	client.Dial = func(string, bool) (net.Conn, error) {
		dials++
		return scripted{Reader: strings.NewReader(answer)}, nil
	}
	defer client.CloseIdleConnections()
	for _, method := range methods {
		req, _ := http.NewRequestWithContext(t.Context(), method, "http://a:1/", nil)
		outcome = "failed"
		if resp, err := client.RoundTrip(req); err == nil {
			if content, err := io.ReadAll(resp.Body); err == nil {
				outcome = fmt.Sprint(resp.StatusCode, " ", string(content), resp.Trailer.Get("Sum"))
			}
			_ = resp.Body.Close()
		}
	}
	client.mu.Lock()
	defer client.mu.Unlock()
	return outcome, dials, client.count
}

const ok = "HTTP/1.1 200 OK\r\n"

var answers = []struct {
	text, want string
	idle       int
}{
	{ok + "Content-Length: 2\r\n\r\nab", "200 ab", 1},
	{ok + "Content-Length: 2\r\n\r\nabstray", "200 ab", 0},
	{ok + "Content-Length: 2\r\nConnection: close\r\n\r\nab", "200 ab", 0},
	{ok + "Content-Length: 3\r\n\r\nab", "failed", 0},
	{ok + "Content-Length: 2\r\nContent-Length: 1\r\n\r\nab", "failed", 0},
	{ok + "Transfer-Encoding: chunked\r\n\r\n2 \r\nab\r\n0\r\nSum: c\r\n\r\n", "200 abc", 1},
	{ok + "Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n2\r\nab\r\n0\r\n\r\n", "200 ab", 0},
	{ok + "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n", "failed", 0},
	{ok + "Transfer-Encoding: gzip\r\n\r\n", "failed", 0},
	{ok + "Big: " + strings.Repeat("x", 1<<10) + "\r\n\r\n", "failed", 0},
	{"HTTP/1.0 200\n\nab", "200 ab", 0},
	{"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 304 Not Modified\r\nContent-Length: 2\r\n\r\n", "304 ", 1},
	{"SSH-2.0-mock\r\n", "failed", 0},
}

func TestAnswersAreFramed(t *testing.T) {
	for _, c := range answers {
		if got, _, idle := ask(t, c.text, "GET"); got != c.want || idle != c.idle {
			t.Errorf("%.80q: got %q with %d connections kept, want %q with %d", c.text, got, idle, c.want, c.idle)
		}
	}
}

func TestOnlyIdempotentRequestsAreSentAgain(t *testing.T) {
	for method, want := range map[string]string{"GET": "200 ab2", "POST": "failed1"} {
		if outcome, dials, _ := ask(t, answers[0].text, "GET", method); fmt.Sprint(outcome, dials) != want {
			t.Errorf("%s: got %q after %d dials", method, outcome, dials)
		}
	}
}

func TestFieldsLeaveAsTheyCame(t *testing.T) {
	const head = "GET /%7e/../a?b HTTP/1.1\r\nz: 1\r\nX-a: 1\r\nhOST: a\r\nx-A: 2\r\nPragma: no-cache\r\n"
	near, far := net.Pipe()
	sent := make(chan string, 1)
	go serve(far, func(_ *Response, r *http.Request) {
		r.Header.Add("X-A", "3")
		message, _, _ := appendRequest(nil, r)
		sent <- string(message)
	})
	defer func() { _ = near.Close() }()
	_, _ = io.WriteString(near, head+"\r\n")
	if got := <-sent; got != head+"X-A: 3\r\n\r\n" {
		t.Errorf("got %q", got)
	}
}

func FuzzAnswer(f *testing.F) {
	for _, c := range answers {
		f.Add(c.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, _, idle := ask(t, text, "GET")
		if got == "failed" && idle > 0 {
			t.Error("a connection was kept after a failure")
		}
		resp, err := http.ReadResponse(bufio.NewReader(strings.NewReader(text)), nil)
		if err != nil || got == "failed" || resp.StatusCode < 200 || resp.Proto != "HTTP/1.1" {
			return
		}
		defer func() { _ = resp.Body.Close() }()
		if content, err := io.ReadAll(resp.Body); err == nil && !strings.HasPrefix(got, fmt.Sprint(resp.StatusCode, " ", string(content))) {
			t.Errorf("got %q, but net/http got %q", got, content)
		}
	})
}
