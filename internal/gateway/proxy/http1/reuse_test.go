package http1

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

func TestABodyThatMayBeUnreadEndsItsConnection(t *testing.T) {
	for _, c := range []struct {
		status string
		closes bool
		idle   int
	}{{"200", false, 1}, {"200", true, 0}, {"404", false, 0}} {
		client := &Client{MaxHeaderBytes: 1 << 10, MaxIdle: 1, IdleTimeout: time.Minute, Quiet: func(net.Conn) bool { return true }}
		client.Dial = func(string, bool) (net.Conn, error) {
			return scripted{Reader: strings.NewReader("HTTP/1.1 " + c.status + " X\r\nContent-Length: 0\r\n\r\n")}, nil
		}
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://a:1/", strings.NewReader("hello"))
		req.Close = c.closes
		resp, err := client.RoundTrip(req)
		if err != nil {
			t.Fatal(err)
		}
		_ = resp.Body.Close()
		head, _, _ := appendRequest(nil, req)
		if client.count != c.idle || strings.Contains(string(head), "Connection: close") != c.closes {
			t.Errorf("%+v: %d kept after %q", c, client.count, head)
		}
		client.CloseIdleConnections()
	}
}

func TestAPostIsSentAgainOnlyAfterAFrame(t *testing.T) {
	server := &httptest.Server{Listener: idleListener{}, Config: &http.Server{ReadHeaderTimeout: time.Second}}
	server.StartTLS()
	defer server.Close()
	for answer, again := range map[string]bool{"": false, "\x00\x00\x00\x04\x00\x00\x00\x00\x00": true} {
		client := &Client{MaxHeaderBytes: 1 << 10, Dial: func(string, bool) (net.Conn, error) {
			near, far := net.Pipe()
			go func() {
				conn := tls.Server(far, server.TLS)
				_, _ = http.ReadRequest(bufio.NewReader(conn))
				_, _ = io.WriteString(conn, answer)
				_ = far.Close()
			}()
			config := server.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
			config.ServerName = "example.com"
			return tls.Client(near, config), nil
		}}
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://a:1/", nil)
		if _, err := client.RoundTrip(req); err == nil || errors.Is(err, ErrNotNegotiated) != again { //nolint:bodyclose // there is none
			t.Errorf("after %q: %v", answer, err)
		}
	}
}

// idleListener lets httptest make a certificate without a socket.
type idleListener struct{}

func (idleListener) Accept() (net.Conn, error) { return nil, net.ErrClosed }
func (idleListener) Close() error              { return nil }
func (idleListener) Addr() net.Addr            { return &net.TCPAddr{} }
