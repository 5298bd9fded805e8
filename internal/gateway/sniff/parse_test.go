package sniff

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"golang.org/x/crypto/cryptobyte"
)

// realHello returns what Go's TLS client sends first.
func realHello(t testing.TB, config *tls.Config) []byte {
	near, far := net.Pipe()
	defer far.Close()
	go func() { _ = tls.Client(near, config).Handshake() }() // it fails when far closes
	buf := make([]byte, MaxOpening)
	n, err := far.Read(buf)
	if err != nil {
		t.Fatal(err)
	}
	return buf[:n]
}

// records wraps handshake bytes in records of at most size bytes.
func records(message []byte, size int) (out []byte) {
	for part := range slices.Chunk(message, size) {
		out = append(append(out, recordHandshake, 3, 1, byte(len(part)>>8), byte(len(part))), part...)
	}
	return out
}

func helloWith(extensions string) []byte {
	b := cryptobyte.NewBuilder([]byte{clientHello})
	b.AddUint24LengthPrefixed(func(b *cryptobyte.Builder) {
		b.AddBytes([]byte("\x03\x03" + strings.Repeat("r", 32) + "\x00\x00\x02\x13\x01\x01\x00"))
		b.AddUint16LengthPrefixed(func(b *cryptobyte.Builder) { b.AddBytes([]byte(extensions)) })
	})
	return b.BytesOrPanic()
}

func TestHelloIsReadHoweverItIsSplit(t *testing.T) {
	message := realHello(t, &tls.Config{ServerName: "db.test"})[RecordHeader:]
	for _, size := range []int{1, 3, 100, len(message)} {
		data := records(message, size)
		for cut := 0; cut < len(data); cut += 37 {
			if _, err := ClientHello(data[:cut]); !errors.Is(err, ErrShort) {
				t.Fatalf("records of %d, cut at %d: %v", size, cut, err)
			}
		}
		want := Hello{Size: len(data), ServerName: "db.test"}
		if got, err := ClientHello(append(data, "later"...)); got != want || err != nil {
			t.Errorf("records of %d: %+v, %v", size, got, err)
		}
	}
}

func TestAmbiguousHellosAreRefused(t *testing.T) {
	const name = "\x00\x00\x00\x06\x00\x04\x00\x00\x01a"
	if got, err := ClientHello(records(helloWith(name+"\xfe\x0d\x00\x01x"), 999)); err != nil || got.ServerName != "a" || !got.ECH {
		t.Fatalf("got %+v, %v", got, err)
	}
	for what, message := range map[string][]byte{
		"two extensions":  helloWith(name + name),
		"two names":       helloWith("\x00\x00\x00\x0a\x00\x08\x00\x00\x01a\x00\x00\x01b"),
		"a NUL":           helloWith("\x00\x00\x00\x07\x00\x05\x00\x00\x02a\x00"),
		"a cut extension": helloWith(name[:7]),
		"trailing bytes":  append(helloWith(name), 1),
	} {
		if _, err := ClientHello(records(message, 999)); !errors.Is(err, errHello) {
			t.Errorf("%s: %v", what, err)
		}
	}
}

func TestNaming(t *testing.T) {
	quic := append([]byte{0xc0, 0, 0, 0, 1}, make([]byte, 1195)...)
	got := []Protocol{
		Greeting([]byte("220 a.test ESMTP\r\n"), 1), Greeting([]byte("220 (vsFTPd)\r\n"), 1), Greeting([]byte("220 hi\r\n"), 21),
		Greeting([]byte("220 hi\r\n"), 1), Datagram(quic), Datagram(quic[:100]),
	}
	if want := []Protocol{SMTP, FTP, FTP, Unknown, QUIC, Unknown}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// FuzzClientHello compares the name with the one that Go's TLS server reads.
func FuzzClientHello(f *testing.F) {
	f.Add(realHello(f, &tls.Config{ServerName: "a.test", MaxVersion: tls.VersionTLS12}))
	f.Add(records(helloWith("\x00\x00\x00\x06\x00\x04\x00\x00\x01a"), 7))
	f.Fuzz(func(t *testing.T, data []byte) {
		hello, err := ClientHello(data)
		if err != nil {
			return
		}
		_ = tls.Server(deafConn{readerConn{Reader: bytes.NewReader(data[:hello.Size])}}, &tls.Config{
			GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
				if info.ServerName != hello.ServerName {
					t.Errorf("we read %q, and a server %q", hello.ServerName, info.ServerName)
				}
				return nil, errHello
			},
		}).Handshake()
	})
}

type deafConn struct{ readerConn }

func (deafConn) Write(p []byte) (int, error) { return len(p), nil }

// FuzzOpenings checks that a parser claims no byte that it has not seen, and needs no later one.
func FuzzOpenings(f *testing.F) {
	for _, seed := range []string{
		"SSH-2.0-x\r\n", "hi\r\nSSH-1.99-x\n", "\x00\x00\x00\x10\x00\x03\x00\x00user\x00a\x00\x00", "\x15\x03\x03\x00\x02\x02\x28",
		"\x00\x00\x00\x4c\x09\x14" + strings.Repeat("c", 16) + strings.Repeat("\x00\x00\x00\x01a", 4) + strings.Repeat("\x00", 38),
	} {
		f.Add([]byte(seed))
	}
	parsers := []func([]byte) (int, error){
		SSHClient, SSHServer, SSHKexInit,
		func(data []byte) (int, error) { _, size, err := PostgresStartup(data); return size, err },
		func(data []byte) (int, error) { answer, err := ServerHello(data); return answer.Size, err },
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for i, parse := range parsers {
			if size, err := parse(data); err == nil {
				if again, err := parse(data[:size:len(data)]); size == 0 || again != size || err != nil {
					t.Fatalf("parser %d: %d, then %d, %v", i, size, again, err)
				}
			}
		}
		for i, header := range []func([]byte) (int, error){Record, PostgresMessage, PostgresReply, GSSPacket} {
			if size, err := header(data); err == nil && size < MessageHeader {
				t.Fatalf("header %d: size %d", i, size)
			}
		}
	})
}
