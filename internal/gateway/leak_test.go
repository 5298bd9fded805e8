package gateway_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

var madeUpKey = "AKIA" + strings.Repeat("Z", 16)

// sightings returns each secret.seen as "class name where host".
func (w *world) sightings() string {
	var all []string
	for _, e := range w.logged(event.SecretSeen, "", "") {
		all = append(all, fmt.Sprint(e.Secret.Class, " ", e.Secret.Name, " ", e.Secret.Where, " ", e.Secret.Host))
	}
	return strings.Join(all, "; ")
}

func TestCredentialsInARequestAreSeen(t *testing.T) {
	for _, c := range []struct{ url, header, body, want string }{
		{"api.test/", "Bearer PLACEHOLDER", "PLACEHOLDER", ""},
		{"other.test/", "", "my environment has PLACEHOLDER", ""}, // which offers it to nobody
		{"other.test/", "Bearer PLACEHOLDER", "", "placeholder KEY Authorization other.test"},
		{"other.test/", "BASIC", "", "placeholder KEY basic other.test"},
		{"other.test/?k=PLACEHOLDER", "", "", "placeholder KEY query other.test"},
		{"other.test/%41" + madeUpKey[1:], "", "", "shape aws-key path other.test"},
		{"other.test/", "", "a " + madeUpKey + " b " + madeUpKey, "shape aws-key body other.test"},
	} {
		eachVersion(t, c.want, func(t *testing.T, version int) {
			w := newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
			fill := strings.NewReplacer("PLACEHOLDER", w.key, "BASIC", basic(w.key)).Replace
			resp, err := w.client(version).Do(request(t, "POST", "https://"+fill(c.url), strings.NewReader(fill(c.body)), "Authorization", fill(c.header)))
			w.allowed(readAnswer(t, resp, err))
			equal(t, "sightings", w.sightings(), c.want)
		})
	}
}

func TestARefusedRequestIsScannedToo(t *testing.T) {
	eachWay(t, func(t *testing.T, version int, scheme string) {
		w := newWorld(t, `allow: [{host: api.test, methods: [GET]}]`, nil)
		for attempt := 0; attempt < 20 && w.sightings() == ""; attempt++ { // on a busy machine, a body can come too late
			resp, err := w.client(version).Do(request(t, "POST", scheme+"://api.test/", strings.NewReader(madeUpKey)))
			w.refused(readAnswer(t, resp, err), "methods")
		}
		equal(t, "sightings", w.sightings(), "shape aws-key body api.test")
	})
}

// isolateAt isolates the sandbox within the first event of a kind, as a response would, and never sweeps.
func isolateAt(kind event.Kind, w **world) func(*gateway.Config) {
	return func(c *gateway.Config) {
		emit, isolated := c.Emit, c.Network.Restricted(policy.Restrictions{Isolated: "caught"})
		c.Emit = func(e *event.Event) error {
			if e.Kind == kind {
				(*w).gateway.SetNetwork(isolated)
			}
			return emit(e)
		}
	}
}

func TestNoPartOfASplitCredentialLeaves(t *testing.T) {
	for rest, want := range map[string]string{madeUpKey[12:]: "start ", "ZZZZ....": "start " + madeUpKey[:16] + "...."} {
		eachVersion(t, rest, func(t *testing.T, version int) {
			var w *world
			started, got := make(chan struct{}), make(chan string, 1)
			w = newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) {
				first := make([]byte, 6)
				_, _ = io.ReadFull(r.Body, first)
				close(started)
				more, _ := io.ReadAll(r.Body)
				got <- string(first) + string(more)
			}, isolateAt(event.SecretSeen, &w))
			body, upload := io.Pipe()
			go func() {
				_, _ = io.WriteString(upload, "start "+madeUpKey[:12])
				<-started
				_, _ = io.WriteString(upload, rest)
				drop(upload)
			}()
			req := request(t, "POST", "https://other.test/", body)
			req.ContentLength = 26
			if resp, err := w.client(version).Do(req); err == nil {
				_ = resp.Body.Close()
			}
			equal(t, "what the server got", <-got, want)
		})
	}
}

func TestALongUploadIsJudgedWhileItLasts(t *testing.T) {
	for size, cut := range map[int]bool{1<<20 - 4096: false, 8 << 20: true} {
		eachVersion(t, fmt.Sprint(size), func(t *testing.T, version int) {
			var w *world
			var got atomic.Int64
			done := make(chan struct{})
			w = newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) {
				defer close(done)
				n, _ := io.Copy(io.Discard, r.Body)
				got.Store(n)
			}, isolateAt(event.NetSend, &w))
			if resp, err := w.client(version).Do(request(t, "POST", "https://other.test/", strings.NewReader(strings.Repeat(".", size)))); err == nil {
				_ = resp.Body.Close()
			}
			if <-done; !cut {
				equal(t, "bytes", got.Load(), int64(size))
				return
			}
			w.expect(event.HTTPRequest, event.Deny, "caught")
			if sent := w.expect(event.NetSend, "", "").Net; sent.Host != "other.test" || sent.Sent < 1<<20 || got.Load() > 1<<20 {
				t.Errorf("%+v, and the server got %d bytes", sent, got.Load())
			}
		})
	}
}
