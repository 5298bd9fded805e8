package gateway_test

import (
	"bufio"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"testing"
)

func TestHeadKeepsItsOrderAndCase(t *testing.T) {
	w := newWorld(t, `allow: [{host: other.test, port: 81, protocol: http}]`, nil)
	listener, err := net.Listen("tcp", "127.0.0.1:81")
	check(t, err)
	defer drop(listener)
	const sent = "POST /a/%zz/../b?%= HTTP/1.1\r\nzebra: 1\r\ncontent-LENGTH: 2\r\nX-twice: a\r\nhost: other.test:81\r\nPragma: no-cache\r\nx-TWICE: b\r\n\r\nhi"
	got := make(chan string, 1)
	go func() {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer drop(conn)
		raw := make([]byte, len(sent))
		_, _ = io.ReadFull(conn, raw)
		got <- string(raw)
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nPragma: no-cache\r\nContent-Length: 0\r\n\r\n")
	}()
	conn := w.dial("other.test:81")
	_, err = io.WriteString(conn, sent)
	check(t, err)
	equal(t, "answer", readHead(t, bufio.NewReader(conn)), "HTTP/1.1 200 OK\r\nContent-Length: 0\r\nPragma: no-cache\r\n\r\n")
	equal(t, "request", <-got, sent)
}

func TestHTTP1ClientReachesAnHTTP2OnlyServer(t *testing.T) {
	// Unless its list holds just h2, crypto/tls ends the handshake with an alert.
	for _, alpn := range [][]string{{"h2"}, {"other"}} {
		t.Run(alpn[0], func(t *testing.T) {
			w := newTrustingWorld(t, `allow: [{host: other.test}, {host: other.test, port: 444, protocol: https}]`, nil)
			config := mockTLS(t, w)
			config.NextProtos = alpn
			if alpn[0] != "h2" {
				config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
					if hello.SupportedProtos[0] != "h2" {
						return nil, nil
					}
					return &tls.Config{GetCertificate: config.GetCertificate, NextProtos: []string{"h2"}}, nil
				}
			}
			listener, err := tls.Listen("tcp", "127.0.0.1:444", config)
			check(t, err)
			server := &http.Server{Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0)}
			server.Protocols.SetHTTP2(true)
			server.Handler = http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				say(rw, r.Proto+" "+string(body))
			})
			go func() { _ = server.Serve(listener) }()
			defer drop(server)
			if alpn[0] == "h2" {
				// This server hangs up without a word, so it may have acted on a POST. A GET is safe to repeat.
				resp, err := w.client(1).Do(request(t, "POST", "https://other.test:444/", strings.NewReader("once")))
				if text := readAnswer(t, resp, err).text; !strings.Contains(text, "closed before the answer came") {
					t.Errorf("the first POST got %q", text)
				}
				resp, err = w.client(1).Do(request(t, "GET", "https://other.test:444/", nil))
				equal(t, "answer", readAnswer(t, resp, err).text, "HTTP/2.0 ")
			}
			for _, body := range []string{"small", strings.Repeat("large", 20000)} {
				resp, err := w.client(1).Do(request(t, "POST", "https://other.test:444/", strings.NewReader(body)))
				equal(t, "answer", readAnswer(t, resp, err).text, "HTTP/2.0 "+body)
			}
		})
	}
}
