package gateway_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	tunnelRules = `allow: [{host: api.test}, {host: other.test}, {host: "*.test", upgrade: [websocket, raw]}, {host: "*.test", methods: [CONNECT]}]`
	// The key and its answer are those of RFC 6455.
	socketOffer  = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
	socketAccept = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n"
	rawOffer     = "Connection: Upgrade\r\nUpgrade: raw\r\n"
	rawAccept    = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: raw\r\n\r\n"
)

func offerTo(host, fields string) string {
	return "GET / HTTP/1.1\r\nHost: " + host + "\r\n" + fields + "\r\n"
}

// serverFrame and clientFrame make short frames. The client's mask is zero.
func serverFrame(first byte, text string) string {
	return string([]byte{first, byte(len(text))}) + text
}

func clientFrame(first byte, text string) string {
	return string([]byte{first, 0x80 | byte(len(text)), 0, 0, 0, 0}) + text
}

// takingOver answers with raw bytes, reads until the client has closed, and then says bye.
func takingOver(reply, bye string, got chan<- string) http.HandlerFunc {
	return func(rw http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(rw).Hijack()
		if err != nil {
			return
		}
		defer drop(conn)
		_, _ = io.WriteString(conn, reply)
		rest, _ := io.ReadAll(buffered)
		got <- string(rest)
		_, _ = io.WriteString(conn, bye)
	}
}

func send(t testing.TB, conn io.Writer, raw string) {
	t.Helper()
	_, err := io.WriteString(conn, raw)
	check(t, err)
}

func readHead(t testing.TB, src *bufio.Reader) (head string) {
	t.Helper()
	for !strings.HasSuffix(head, "\r\n\r\n") {
		line, err := src.ReadString('\n')
		check(t, err)
		head += line
	}
	return head
}

// opens sends a request and checks the status of its answer.
func opens(t testing.TB, conn net.Conn, raw, status string) *bufio.Reader {
	t.Helper()
	send(t, conn, raw)
	src := bufio.NewReader(conn)
	if head := readHead(t, src); !strings.HasPrefix(head, "HTTP/1.1 "+status) {
		t.Fatalf("got %q, want %s", head, status)
	}
	return src
}

func receives(t testing.TB, src io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(src, got)
	check(t, err)
	equal(t, "bytes", fmt.Sprintf("%q", got), fmt.Sprintf("%q", want))
}

func halfClose(t testing.TB, conn net.Conn) {
	check(t, conn.(interface{ CloseWrite() error }).CloseWrite())
}

func (w *world) dialScheme(scheme, host string) net.Conn {
	if scheme == "https" {
		return w.dialTLS(host+":443", host)
	}
	return w.dial(host + ":80")
}

func TestTunnelsNeedTheirPermission(t *testing.T) {
	for name, c := range map[string]struct{ request, reply, status, up, down, missing string }{
		"websocket": {offerTo("other.test", socketOffer), socketAccept, "101", clientFrame(0x81, "hi"), serverFrame(0x81, "hello"), "upgrade: [websocket]"},
		"raw":       {offerTo("other.test", rawOffer), rawAccept, "101", "\x00hi", "\x00hello\n", "upgrade"},
		"connect":   {"CONNECT far.example:22 HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", "200", "\x00hi", "\x00hello\n", "methods: [CONNECT]"},
	} {
		for _, scheme := range []string{"http", "https"} {
			t.Run(name+"-"+scheme, func(t *testing.T) {
				got := make(chan string, 1)
				w := newTrustingWorld(t, openRules, takingOver(c.reply+c.down, c.down, got))
				w.refused(speak(t, w.dialScheme(scheme, "other.test"), c.request+c.up), c.missing)
				equal(t, "upstream connections", w.mockDialed.Load(), 0)

				changeRules(t, w, tunnelRules)
				conn := w.dialScheme(scheme, "other.test")
				src := opens(t, conn, c.request+c.up, c.status)
				receives(t, src, c.down) // the server speaks first
				send(t, conn, c.up)
				halfClose(t, conn)
				equal(t, "bytes upstream", <-got, c.up+c.up)
				rest, err := io.ReadAll(src)
				check(t, err)
				equal(t, "last words", string(rest), c.down)
				e := w.expect(event.HTTPRequest, event.Allow, "").HTTP
				equal(t, "event", fmt.Sprint(e.Status, e.Upgrade), c.status+strings.TrimPrefix(name, "connect"))
			})
		}
	}
}

func TestTunnelOutlastsTheServersHalf(t *testing.T) {
	got := make(chan []byte, 1)
	w := newWorld(t, tunnelRules, func(rw http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := http.NewResponseController(rw).Hijack()
		defer drop(conn)
		_, _ = io.WriteString(conn, rawAccept)
		_ = conn.(*net.TCPConn).CloseWrite()
		rest, _ := io.ReadAll(buffered)
		got <- rest
	})
	conn := w.dial("other.test:80")
	_, err := io.ReadAll(opens(t, conn, offerTo("other.test", rawOffer), "101"))
	check(t, err)
	text := strings.Repeat("upload", 100_000)
	send(t, conn, text)
	halfClose(t, conn)
	equal(t, "bytes upstream", len(<-got), len(text))
}

func TestConnectOverHTTP2(t *testing.T) {
	got := make(chan string, 1)
	w := newWorld(t, tunnelRules+"\ndeny: [{host: denied.example}]", takingOver("HTTP/1.1 200 OK\r\n\r\nhello\n", "bye\n", got))
	connect := func(far string) answer {
		req := request(t, "CONNECT", "https://other.test", strings.NewReader("hi"))
		req.Host, req.ContentLength = far, -1
		resp, err := w.client(2).Do(req)
		return readAnswer(t, resp, err)
	}
	w.refused(connect("denied.example:22"), "the tunnel would lead to denied.example:22")
	a := connect("far.example:22")
	equal(t, "target", w.allowed(a).RequestURI, "far.example:22")
	equal(t, "bytes", <-got+" "+a.text, "hi hello\nbye\n")
}

func TestOnlyARealSwitchOpensATunnel(t *testing.T) {
	for why, c := range map[string]struct{ reply, status string }{
		"":                   {"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", "200"},
		"not asked for":      {rawAccept, "502"},
		"answer the key":     {strings.Replace(socketAccept, "s3p", "xxx", 1), "502"},
		"it was not offered": {strings.Replace(socketAccept, "\r\n\r\n", "\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n", 1), "502"},
	} {
		t.Run(why, func(t *testing.T) {
			got := make(chan string, 1)
			w := newWorld(t, tunnelRules, takingOver(c.reply, "", got))
			offer := offerTo("other.test", socketOffer+"Sec-WebSocket-Extensions: permessage-deflate\r\n")
			_, err := io.ReadAll(opens(t, w.dial("other.test:80"), offer+offerTo("other.test", ""), c.status))
			check(t, err)
			w.expect(event.HTTPRequest, event.Allow, why)
			check(t, w.gateway.Close())
			equal(t, "early bytes upstream", <-got, "")
		})
	}
}

func TestWebSocketMessagesAreMasked(t *testing.T) {
	got := make(chan string, 1)
	frames := serverFrame(0x01, "key "+realKey[:20]) + serverFrame(0x89, realKey) + serverFrame(0x80, realKey[20:]+".") +
		serverFrame(0x82, realKey[:5]) + serverFrame(0x01, "first\n")
	w := newWorld(t, tunnelRules, takingOver(socketAccept+frames, "", got))
	w.refused(speak(t, w.dialTLS("api.test:443", "api.test"), offerTo("api.test", rawOffer)), "gateway:secret")
	w.refused(speak(t, w.dialTLS("api.test:443", "api.test"), "CONNECT api.test:443 HTTP/1.1\r\n\r\n"), "gateway:secret")

	conn := w.dialTLS("api.test:443", "api.test")
	src := opens(t, conn, offerTo("api.test", socketOffer+"Authorization: "+w.key+"\r\nSec-WebSocket-Extensions: permessage-deflate\r\n"), "101")
	header := w.taken()[0].Header
	equal(t, "handshake", header.Get("Authorization")+header.Get("Sec-WebSocket-Extensions"), realKey)
	var text bytes.Buffer
	for first := byte(0); first != 0x80; {
		head, err := src.Peek(2)
		check(t, err)
		if first = head[0]; first == 0x89 {
			receives(t, src, serverFrame(0x89, w.key))
			continue
		}
		frame := make([]byte, 2+head[1])
		_, err = io.ReadFull(src, frame)
		check(t, err)
		text.Write(frame[2:])
	}
	equal(t, "message", text.String(), "key "+w.key+".")
	receives(t, src, serverFrame(0x82, realKey[:5])+serverFrame(0x01, "first\n")) // neither waits for more

	send(t, conn, clientFrame(0x81, "fine")+"SSH-2.0-mock\r\n")
	equal(t, "bytes upstream", <-got, clientFrame(0x81, "fine"))
	w.expect(event.HTTPRequest, event.Deny, "gateway:tunnel: the sandbox broke the WebSocket protocol")
}
