package sniff

import (
	"bytes"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"
)

var samples = map[string]Protocol{
	"GET / HTTP/1.1\r\n": HTTP, "PRI * HTTP/2.0\r\n": HTTP, "M-SEARCH *": HTTP, "\x16\x03\x01": TLS, "SSH-2.0-x y": SSH,
	"\x16\x01": Unknown, " GET": Unknown, "hello\n": Unknown, strings.Repeat("A", 40): Unknown,
	"\x00\x00\x00\x08\x04\xd2\x16\x2f": Postgres, "\x00\x00\x00\x29\x00\x03\x00\x00": Postgres, "\x00\x00\x00\x09\x04\xd2\x16\x2f": Unknown,
	"\x03\x00\x00\x13\x0e\xe0": RDP, "\x04\x01\x00\x50\x0a\x00\x00\x01": SOCKS4, "\x05\x01\x00": SOCKS5,
	"EHLO a.test\r\n": SMTP, "user anonymous\r\n": FTP, "hello there": Unknown,
}

func TestClassify(t *testing.T) {
	for text, want := range samples {
		if got, sure := Classify([]byte(text)); got != want || !sure {
			t.Errorf("%q: got %s, %v", text, got, sure)
		}
	}
}

type readerConn struct {
	net.Conn
	io.Reader
}

func (c readerConn) Read(p []byte) (int, error) { return c.Reader.Read(p) }

func FuzzPeek(f *testing.F) {
	for text := range samples {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		got, conn, err := Peek(readerConn{Reader: iotest.OneByteReader(bytes.NewReader(data))})
		if err != nil {
			if len(data) > 0 {
				t.Fatal(err)
			}
			return
		}
		want, _ := Classify(data)
		if again, _ := io.ReadAll(conn); got != want || !bytes.Equal(again, data) {
			t.Fatalf("byte by byte it is %s and %q; at once, %s", got, again, want)
		}
	})
}
