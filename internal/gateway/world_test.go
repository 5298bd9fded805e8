package gateway_test

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/ca"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

// Dummy secrets: one in the usual shape, one that every encoding changes.
const (
	realKey      = "sk-ant-api03-DummyDummy0123456789abcdefXYZ"
	realPassword = "dummy/pass+word=&0123 456789"
)

// openRules allows api.test, which holds the secrets, and other.test, which holds none.
const openRules = `allow: [{host: api.test}, {host: other.test}]`

var curl = &event.Process{ID: 7, PID: 12, Exe: "/usr/bin/curl", Name: "curl"}

// world is a gateway between a guest and a mock server on ports 80 and 443 of loopback.
// When its test ends it checks that no goroutine or descriptor is left, and that no
// event holds a secret.
type world struct {
	*guest
	gateway  *gateway.Gateway
	key      string // the placeholder of realKey
	password string // the placeholder of realPassword

	leaf       atomic.Pointer[tls.Certificate] // replaces the mock's certificate
	lineage    atomic.Pointer[[]*event.Process]
	mockDialed atomic.Int32
	mockOpen   atomic.Int32

	mu       sync.Mutex
	events   []*event.Event
	received []*http.Request
}

// newWorld takes the lines under the policy's network key. A nil handler answers "ok".
func newWorld(t testing.TB, rules string, handler http.HandlerFunc, adjust ...func(*gateway.Config)) *world {
	t.Helper()
	checkLeaks(t)
	w := new(world)
	w.lineage.Store(&[]*event.Process{curl})
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "mock.pem"), w.startMock(t, handler), 0o600))
	text := fmt.Sprintf(`version: 1
network:
  %s
  hosts: {api.test: 127.0.0.1, other.test: 127.0.0.1}
  trust: [mock.pem]
`, strings.ReplaceAll(rules, "\n", "\n  "))
	parsed, err := policy.Parse([]byte(text), policy.Options{Workspace: dir, Home: dir})
	check(t, err)
	set, err := secrets.Load([]policy.Secret{
		{Name: "KEY", Env: "KEY", Hosts: []string{"api.test"}},
		{Name: "PASSWORD", Env: "PASSWORD", Hosts: []string{"api.test"}},
	}, func(name string) string { return map[string]string{"KEY": realKey, "PASSWORD": realPassword}[name] })
	check(t, err)

	config := gateway.Config{
		Network: parsed.Network,
		Secrets: set,
		Barrier: func() error { return nil },
		Owner:   func(gateway.Flow) []*event.Process { return *w.lineage.Load() },
		Emit: func(e *event.Event) error {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.events = append(w.events, e)
			return nil
		},
	}
	for _, f := range adjust {
		f(&config)
	}
	w.gateway, err = gateway.New(config)
	check(t, err)
	w.key, w.password = w.gateway.Placeholders()["KEY"], w.gateway.Placeholders()["PASSWORD"]
	near, far, err := wire.Pair()
	check(t, err)
	check(t, w.gateway.Serve(near))
	w.guest = newGuest(t, far, w.gateway.CACertPEM())
	t.Cleanup(func() {
		_ = w.gateway.Close() // tests that make Emit fail check this themselves
		w.close()
		if all := w.dump(); strings.Contains(strings.ToLower(all), "dummy") {
			t.Errorf("an event holds a secret:\n%s", all)
		}
	})
	return w
}

func (w *world) startMock(t testing.TB, handler http.HandlerFunc) (caPEM []byte) {
	authority, err := ca.New(time.Now)
	check(t, err)
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	server := &http.Server{
		Protocols: &protocols,
		ErrorLog:  log.New(io.Discard, "", 0),
		Handler: http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
			w.mu.Lock()
			w.received = append(w.received, r.Clone(r.Context()))
			w.mu.Unlock()
			if handler != nil {
				handler(rw, r)
			} else {
				say(rw, "ok")
			}
		}),
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				w.mockDialed.Add(1)
				w.mockOpen.Add(1)
			case http.StateClosed, http.StateHijacked:
				w.mockOpen.Add(-1)
			}
		},
		TLSConfig: &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if leaf := w.leaf.Load(); leaf != nil {
				return leaf, nil
			}
			if hello.ServerName == "wrong-name.test" {
				return authority.Leaf("api.test")
			}
			return authority.Leaf(hello.ServerName)
		}},
	}
	plain, err := net.Listen("tcp", "127.0.0.1:80")
	check(t, err)
	secure, err := net.Listen("tcp", "127.0.0.1:443")
	check(t, err)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.ServeTLS(secure, "", "") })
	serving.Go(func() { _ = server.Serve(plain) })
	t.Cleanup(func() {
		drop(server)
		serving.Wait()
	})
	return authority.CertPEM()
}

// say writes text and sends it at once.
func say(w http.ResponseWriter, text string) {
	_, _ = io.WriteString(w, text)
	_ = http.NewResponseController(w).Flush()
}

func countDescriptors(t testing.TB) int {
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

func checkLeaks(t testing.TB) {
	time.Sleep(time.Microsecond) // starts Go's poller, whose descriptors stay
	// gVisor's link, which only the guest uses, never closes its eventfd.
	goroutines, descriptors := goleak.IgnoreCurrent(), countDescriptors(t)+1
	t.Cleanup(func() {
		eventually(t, "goroutines and descriptors return to their baseline", func() bool {
			return goleak.Find(goroutines) == nil && countDescriptors(t) <= descriptors
		}, func() string { return fmt.Sprint(countDescriptors(t)-descriptors, goleak.Find(goroutines)) })
	})
}

func eventually(t testing.TB, what string, holds func() bool, details func() string) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never came true that %s:\n%s", what, details())
		}
	}
}

func (w *world) dump() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	var text strings.Builder
	for _, e := range w.events[max(0, len(w.events)-100):] {
		check(w.t, json.NewEncoder(&text).Encode(e))
	}
	return text.String()
}

// logged returns the events so far with this kind and verdict whose "rule: reason" holds text.
func (w *world) logged(kind event.Kind, verdict event.Verdict, text string) []*event.Event {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.events), func(e *event.Event) bool {
		return e.Kind != kind || e.Verdict != verdict || !strings.Contains(e.Rule+": "+e.Reason, text)
	})
}

// expect waits for such an event, and returns the last.
func (w *world) expect(kind event.Kind, verdict event.Verdict, text string) *event.Event {
	w.t.Helper()
	var found []*event.Event
	eventually(w.t, fmt.Sprintf("an event %s %s holds %q", kind, verdict, text), func() bool {
		found = w.logged(kind, verdict, text)
		return len(found) > 0
	}, w.dump)
	return found[len(found)-1]
}

// taken returns what the mock has received since the last call.
func (w *world) taken() []*http.Request {
	w.mu.Lock()
	defer w.mu.Unlock()
	received := w.received
	w.received = nil
	return received
}

// allowed checks that one request reached the mock and got its 200, and returns it.
func (w *world) allowed(a answer) *http.Request {
	w.t.Helper()
	received := w.taken()
	if a.StatusCode != http.StatusOK || len(received) != 1 {
		w.t.Fatalf("got %s %q, and the mock received %d requests", a.Status, a.text, len(received))
	}
	return received[0]
}

// refused checks that nothing reached the mock, and that the 403 and the log agree on why.
func (w *world) refused(a answer, why string) *event.Event {
	w.t.Helper()
	rule, reason := a.Header.Get("Zariba-Rule"), a.Header.Get("Zariba-Reason")
	if a.StatusCode != http.StatusForbidden || !strings.Contains(rule+": "+reason, why) ||
		!strings.Contains(a.text, rule) || !strings.Contains(a.text, reason) {
		w.t.Fatalf("got %s %q, want a 403 with %q", a.Status, a.text, why)
	}
	if received := w.taken(); len(received) > 0 {
		w.t.Fatalf("the mock received %s %s", received[0].Method, received[0].RequestURI)
	}
	return w.expect(event.HTTPRequest, event.Deny, rule+": "+reason)
}

// eachWay runs a test over HTTP/1.1 and HTTP/2, each with and without TLS.
func eachWay(t *testing.T, test func(t *testing.T, version int, scheme string)) {
	for _, scheme := range []string{"http", "https"} {
		eachVersion(t, scheme, func(t *testing.T, version int) { test(t, version, scheme) })
	}
}

func eachVersion(t *testing.T, name string, test func(t *testing.T, version int)) {
	for version := 1; version <= 2; version++ {
		t.Run(fmt.Sprint(name, "-", version), func(t *testing.T) { test(t, version) })
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.300v, want %.300v", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}
