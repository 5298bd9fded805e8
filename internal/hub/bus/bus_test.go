package bus

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/zariba-sandbox/zariba/internal/link"
	"github.com/zariba-sandbox/zariba/internal/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

// open starts a server with no authentication, unless options is nil, and opens a bus to it.
func open(t *testing.T, options *server.Options, roots []byte) (*Bus, error) {
	t.Helper()
	keys, err := NewKeys(make([]byte, 32))
	if err != nil {
		t.Fatal(err)
	}
	config := Config{Roots: roots, Dir: t.TempDir(), Keys: keys, Log: slog.New(slog.DiscardHandler)}
	if options != nil {
		options.Host, options.Port, options.NoSigs, options.StoreDir, options.TLSTimeout = "127.0.0.1", server.RANDOM_PORT, true, t.TempDir(), 60
		s, err := server.NewServer(options)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(s.Shutdown)
		if s.Start(); !s.ReadyForConnections(time.Minute) {
			t.Fatal("NATS did not start")
		}
		config.URLs = []string{"nats://" + s.Addr().String()}
	}
	b, err := Open(t.Context(), config)
	if err == nil {
		t.Cleanup(b.Close)
	}
	return b, err
}

func TestWardensGetOnlyTheCertificatesOfTheRoots(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	if err := errors.Join(err, keyErr); err != nil {
		t.Fatal(err)
	}
	root := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	file := slices.Concat([]byte("\ufeff"), root, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	secure := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
	b, err := open(t, &server.Options{JetStream: true, TLSConfig: secure}, file)
	if err != nil {
		t.Fatal(err)
	}
	if transport, err := b.Transport("id"); err != nil || !bytes.Equal(transport.GetRoots(), root) {
		t.Fatalf("got %s, %v", transport.GetRoots(), err)
	}
	for words, options := range map[string]*server.Options{"secure connection not available": {JetStream: true}, "needs --nats": nil} {
		if _, err := open(t, options, root); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("want %q, got %v", words, err)
		}
	}
}

func TestAServerThatCannotCarryBatchesIsRefused(t *testing.T) {
	if _, err := open(t, &server.Options{JetStream: true, MaxPayload: link.MaxMessageBytes - 1}, nil); err == nil || !strings.Contains(err.Error(), "max_payload") {
		t.Errorf("with too small a payload: %v", err)
	}
	if _, err := open(t, new(server.Options), nil); err == nil || errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "needs JetStream") {
		t.Errorf("without JetStream: %v", err)
	}
	b, err := open(t, &server.Options{JetStream: true, MaxPayload: link.MaxMessageBytes}, nil)
	batches, keyErr := link.NewBatches(make([]byte, 32))
	if err := errors.Join(err, keyErr); err != nil {
		t.Fatal(err)
	}
	if _, err := b.js.Publish(t.Context(), link.LogSubjects+"id", batches.Seal(0, make([]byte, link.MaxBatchBytes))); err != nil {
		t.Errorf("the largest batch: %v", err)
	}
}
