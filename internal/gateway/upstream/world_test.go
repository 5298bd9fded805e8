package upstream

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

// world is a Client whose resolver and TCP dialler are tables, so that an address which is
// not loopback never reaches a socket.
type world struct {
	*testing.T
	*Client
	rules       *live.Rules
	dir         string
	env         map[string]string
	certificate tls.Certificate // for *.corp.test; ca.pem holds it

	mu      sync.Mutex
	names   map[string]string // to addresses
	servers map[string]string // from a made-up endpoint to a listener, or "silent"
	dialled []string
	limits  []string
}

func newWorld(t *testing.T) *world {
	w := &world{T: t, dir: t.TempDir(), env: map[string]string{}, names: map[string]string{}, servers: map[string]string{}}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	w.check(err)
	template := &x509.Certificate{DNSNames: []string{"*.corp.test"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	w.check(err)
	w.certificate = tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
	w.check(os.WriteFile(w.dir+"/ca.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
	return w
}

func (w *world) check(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) network(text string) *policy.Network {
	w.Helper()
	p, err := policy.Parse([]byte("version: 1\nnetwork: {"+text+"}"), policy.Options{Workspace: w.dir, Getenv: func(name string) string { return w.env[name] }})
	w.check(err)
	return p.Network
}

func (w *world) start(network string, adjust ...func(*Config)) *world {
	w.Helper()
	w.rules = live.New(w.network(network))
	config := Config{Rules: w.rules, Gate: func() error { return nil }, Dial: w.fakeDial, Resolve: w.fakeResolve, OnLimit: func(reason string) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.limits = append(w.limits, reason)
	}}
	for _, f := range adjust {
		f(&config)
	}
	w.Client = New(config)
	w.Cleanup(w.Close)
	return w
}

func (w *world) set(table map[string]string, key, value string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	table[key] = value
}

func (w *world) fakeResolve(_ context.Context, name string) (addrs []netip.Addr, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for s := range strings.FieldsSeq(w.names[name]) {
		addrs = append(addrs, netip.MustParseAddr(s))
	}
	if addrs == nil {
		err = errors.New("no such host")
	}
	return addrs, err
}

func (w *world) fakeDial(ctx context.Context, addr netip.AddrPort) (net.Conn, error) {
	w.mu.Lock()
	w.dialled = append(w.dialled, addr.String())
	server := w.servers[addr.String()]
	w.mu.Unlock()
	switch {
	case server == "silent":
		<-ctx.Done()
		return nil, ctx.Err()
	case server != "":
		return net.Dial("tcp", server)
	case addr.Addr().Is6():
		return nil, syscall.ENETUNREACH
	}
	return nil, syscall.ECONNREFUSED
}

// wantDialled checks the dials since its last call.
func (w *world) wantDialled(want ...string) {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(w.dialled, want) {
		w.Errorf("dialled %v, want %v", w.dialled, want)
	}
	w.dialled = nil
}

func (w *world) listen(endpoint string, secure bool) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	w.check(err)
	w.Cleanup(func() { listener.Close() })
	w.set(w.servers, endpoint, listener.Addr().String())
	if secure {
		return tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{w.certificate}, NextProtos: []string{"h2", "http/1.1"}})
	}
	return listener
}

func (w *world) serve(endpoint string, secure bool, handle func(net.Conn)) {
	listener := w.listen(endpoint, secure)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
}

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

func (w *world) serveHTTP(endpoint string, secure bool, handler http.HandlerFunc) {
	server, listener := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}, w.listen(endpoint, secure)
	w.Cleanup(func() { server.Close() })
	go func() { _ = server.Serve(listener) }()
}

func says(text string) http.HandlerFunc {
	return func(rw http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(rw, text) }
}

// get returns the body, or the error as "RULE: REASON".
func (w *world) get(url string, major int) string {
	w.Helper()
	req, err := http.NewRequestWithContext(w.Context(), http.MethodGet, url, nil)
	w.check(err)
	req.ProtoMajor = major
	resp, failure := w.Send(req)
	if failure != nil {
		return failure.Rule + ": " + failure.Reason
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	w.check(err)
	return string(body)
}

func (w *world) want(got string, parts ...string) {
	w.Helper()
	if slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(got, part) }) || strings.Contains(got, "hunter2") {
		w.Errorf("got %q, want %q", got, parts)
	}
}

func (w *world) flow(transport, host string, port uint16) net.Conn {
	w.Helper()
	conn, failure := w.Dial(w.Context(), policy.Target{Host: host, Port: port, Transport: transport})
	if failure != nil {
		w.Fatal(failure)
	}
	w.Cleanup(func() { conn.Close() })
	w.check(conn.SetDeadline(time.Now().Add(20 * time.Second)))
	return conn
}

func (w *world) refusal(transport, host string, port uint16) string {
	w.Helper()
	_, failure := w.Dial(w.Context(), policy.Target{Host: host, Port: port, Transport: transport})
	if failure == nil {
		w.Fatalf("%s:%d was dialled", host, port)
	}
	return failure.Rule + ": " + failure.Reason
}

func (w *world) echoes(conn io.ReadWriter) {
	w.Helper()
	_, err := io.WriteString(conn, "ping")
	w.check(err)
	answer := make([]byte, 4)
	_, err = io.ReadFull(conn, answer)
	w.check(err)
	w.want(string(answer), "ping")
}

func ruleOf(err error) string {
	if ours, ok := errors.AsType[*Error](err); ok && ours.Denied {
		return ours.Rule
	}
	return "no denial"
}
