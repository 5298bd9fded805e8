package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/lestrrat-go/jwx/v3/jwk"
	"github.com/lestrrat-go/jwx/v3/jwt"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
)

func TestHubsSandboxPresentsItsIdentity(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	echo := func(rw http.ResponseWriter, r *http.Request) { fmt.Fprint(rw, r.Header.Get("Authorization")) }
	a, b, stranger := n.serve("a.corp.test", echo), n.serve("b.corp.test", echo), n.serve("stranger.test", echo)
	policy := n.policy("network: {allow: [{host: '*.corp.test'}, {host: stranger.test}]}\nsecrets: {ME: {from: identity, hosts: ['*.corp.test']}}")
	w.sh("true", policy).exits(125).says("only a hub gives a sandbox an identity")

	h := w.hostingHub("policies: {tenants: {default: {addresses: [127.77.0.0/16], trust: true}}}")
	// Or else the fleet blocks the stranger for being sent a placeholder, perhaps before that request has left.
	w.zariba("responses", "set", w.write(w.dir+"/responses.yaml", "version: 1\nresponses: []")).exits(0)
	keys := func() jwk.Set {
		set, err := jwk.ParseString(w.zariba("identity", "keys").exits(0).stdout)
		w.check(err)
		return set
	}
	published := keys()
	// presented returns the token that a mock has got, and the identity that it proves.
	presented := func(m *mock) (token, identity string) {
		w.Helper()
		token = strings.TrimPrefix(m.got("GET /")[0].Header.Get("Authorization"), "Bearer ")
		claims, err := jwt.ParseString(token, jwt.WithKeySet(published), jwt.WithAudience(m.name), jwt.WithIssuer("spiffe://zariba.local"),
			jwt.WithMaxDelta(5*time.Minute, jwt.ExpirationKey, jwt.IssuedAtKey))
		w.check(err)
		identity, _ = claims.Subject()
		return token, identity
	}
	call := func(box *client.Sandbox, m *mock) result {
		w.Helper()
		return w.in(box, `curl -sS -H "Authorization: Bearer $ME" https://`+m.name+"/; env").exits(0)
	}

	w.zariba("create", "--name=box", "--session=s1", policy).exits(0)
	box, info := h.client.Sandbox("box"), h.inState("box", "running")
	for _, m := range []*mock{a, b} {
		seen := call(box, m)
		token, identity := presented(m)
		if seen.neverSays(token[strings.LastIndex(token, "."):]); identity != "spiffe://zariba.local/tenant/default/owner/admin/session/s1/sandbox/"+info.GetId() {
			w.Fatal(identity)
		}
	}
	call(box, stranger).says("ME=" + strings.TrimPrefix(stranger.got("GET /")[0].Header.Get("Authorization"), "Bearer ") + "\n")
	w.logged(`kind == "secret.refresh" && secret.where == "identity" && secret.host == "b.corp.test"`)

	fork, err := box.Fork(t.Context(), "")
	w.check(err)
	w.zariba("identity", "rotate").exits(0)
	if published = keys(); published.Len() != 2 {
		w.Fatalf("%d keys", published.Len())
	}
	call(fork, a)
	if _, identity := presented(a); !strings.HasSuffix(identity, "/session/s1/parent/"+info.GetId()+"/sandbox/"+fork.ID) {
		w.Fatal(identity)
	}

	// The token that a warm-up has used is not the claimant's.
	w.zariba("pool", "set", "p", "--size=1", policy, `--warm-up=curl -fsS -H "Authorization: Bearer $ME" https://a.corp.test/`).exits(0)
	h.waiting(1)
	if _, identity := presented(a); !strings.Contains(identity, "/owner/hub/") {
		w.Fatal(identity)
	}
	w.zariba("quota", "set", "--sandboxes=3").exits(0) // so that no other warms up
	call(w.create(h.as(h.token("default", "operator")), &zaribav1.CreateRequest{Pool: "p"}), a)
	if _, identity := presented(a); !strings.Contains(identity, "/owner/operator-1/") {
		w.Fatal(identity)
	}

	// A sandbox of another machine has one too, and the keys outlast the hub.
	h.kill()
	h.start()
	w.zariba("pool", "rm", "p").exits(0)
	w.zariba("quota", "reset").exits(0)
	w.sh(`curl -sS -H "Authorization: Bearer $ME" https://b.corp.test/`, policy).exits(0)
	presented(b)
}
