package bundles

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/open-policy-agent/opa/v1/bundle"

	"github.com/zariba-sandbox/zariba/internal/hub/db"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func archive(t testing.TB, files map[string]string) []byte {
	var out bytes.Buffer
	zip := gzip.NewWriter(&out)
	w := tar.NewWriter(zip)
	for name, text := range files {
		check(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(text))}))
		_, err := io.WriteString(w, text)
		check(t, err)
	}
	check(t, w.Close())
	check(t, zip.Close())
	return out.Bytes()
}

const denies = "package zariba\ndeny contains \"no\" if input.http.method == \"PUT\"\n"

// farSide stands in for the network and a bundle server.
type farSide struct {
	body     []byte
	status   int
	requests []*http.Request
}

func (f *farSide) RoundTrip(r *http.Request) (*http.Response, error) {
	f.requests = append(f.requests, r)
	etag := fmt.Sprintf(`"%x"`, sha256.Sum256(f.body))
	response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Etag": {etag}}, Body: io.NopCloser(bytes.NewReader(f.body)), Request: r}
	if f.status != 0 {
		response.StatusCode, response.Header["Location"] = f.status, []string{"https://elsewhere.test/"}
	} else if r.Header.Get("If-None-Match") == etag {
		response.StatusCode = http.StatusNotModified
	}
	return response, nil
}

func TestTheLastGoodBundleIsKept(t *testing.T) {
	dir, far, changes := t.TempDir(), &farSide{body: archive(t, map[string]string{"a.rego": denies, ".manifest": `{"revision": "r 1"}`})}, 0
	d, err := db.Open(dir + "/hub.db")
	check(t, err)
	defer d.Close()
	check(t, os.WriteFile(dir+"/token", []byte("dummy\n"), 0o600))
	source := Source{URL: "https://opa.test/b.tar.gz", TokenFile: dir + "/token", Tenants: []string{"acme"}}
	open := func() *Set {
		s, err := Open(map[string]Source{"corp": source}, d, func(string, string) { changes++ })
		check(t, err)
		s.feeds["corp"].client.Transport = far
		return s
	}
	s := open()
	poll := func() { s.poll(t.Context(), s.feeds["corp"]) }
	poll()
	poll()
	good := s.Get("acme", "corp").Revision
	if last := far.requests[1].Header; !strings.HasPrefix(good, "r_1-") || changes != 1 || last.Get("If-None-Match") == "" || last.Get("Authorization") != "Bearer dummy" {
		t.Fatalf("got %q after %d changes and %v", good, changes, last)
	}
	if s.Get("other", "corp").Modules != nil || s.Status("other", false) != nil || s.Get("", "corp").Modules == nil {
		t.Error("only the organisation and the listed tenant may have it")
	}
	for want, bad := range map[string]farSide{
		"500": {status: 500}, "follows no redirect": {status: 302}, "no whole gzip": {body: far.body[:len(far.body)-9]},
		"larger than 8 MiB": {body: make([]byte, maxArchive+1)}, "unpacks to more": {body: archive(t, map[string]string{"x": strings.Repeat(" ", maxUnpacked)})},
		"no package zariba": {body: archive(t, map[string]string{"a.rego": "package other"})},
		"rego_parse_error":  {body: archive(t, map[string]string{"a.rego": "package zariba\ndeny {{"})},
		"a.rego:2:":         {body: archive(t, map[string]string{"a.rego": "package zariba\ndeny contains 1 if http.send({})"})},
		"128 KiB":           {body: archive(t, map[string]string{"a.rego": denies + strings.Repeat("#\n", maxUsed/2)})},
		"delta":             {body: archive(t, map[string]string{"patch.json": `{"data": [{"op": "remove", "path": "/a"}]}`})},
	} {
		*far = bad
		poll()
		if status := s.Status("", true)[0]; !strings.Contains(status.Error, want) || status.Revision != good || changes != 1 || len(far.requests) != 1 {
			t.Errorf("want %q, got %v", want, status)
		}
		if strings.Contains(s.Status("acme", false)[0].Error, want) {
			t.Errorf("a tenant is told %q", want)
		}
	}
	if open().Get("acme", "corp").Revision != good {
		t.Error("a restart has lost it")
	}
	if source.KeyFile, source.Algorithm = dir+"/token", "HS256"; open().Get("acme", "corp").Modules != nil {
		t.Error("a bundle that nobody has verified is good under a key")
	}
}

func TestOnlyWhatPackageZaribaUsesIsTaken(t *testing.T) {
	files := map[string]string{
		"/z/main.rego":      "package zariba\nimport data.lib.hosts as h\ndeny contains \"no\" if h.bad(input.http.host)",
		"/z/main_test.rego": "package zariba\ntest_it if true",
		"/lib/hosts.rego":   "package lib.hosts\nbad(host) if host in data.lists.closed",
		"/lib/else.rego":    "package lib.unused\nx := 1",
		"/k8s/admit.rego":   "package k8s\nallow if http.send({})",
		"/lists/data.json":  `{"closed": ["a.test"], "un-used": 1}`,
	}
	_, modules, err := new(server).unpack(archive(t, files))
	check(t, err)
	if got := slices.Sorted(maps.Keys(modules)); !slices.Equal(got, []string{"lib/hosts.rego", "lists/data.json", "z/main.rego"}) || !bytes.Contains(modules["lists/data.json"], []byte(`closed := ["a.test"]`)) {
		t.Errorf("got %s", modules)
	}
	for want, text := range map[string]string{
		"used as a whole": "package lib.hosts\nbad(host) if host in data.lists[_]", "no rule defines": "package lib.hosts\nbad(host) if host in data.lists.missing",
	} {
		files["/lib/hosts.rego"] = text
		if _, _, err := new(server).unpack(archive(t, files)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	_, _, err = new(server).unpack(archive(t, map[string]string{"v0.rego": "package zariba\ndeny[m] { m := \"no\" }"}))
	check(t, err)
}

func TestASignatureIsChecked(t *testing.T) {
	keyPair := func() (private, public string) {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		check(t, err)
		der, err := x509.MarshalPKCS8PrivateKey(key)
		check(t, err)
		publicDER, err := x509.MarshalPKIXPublicKey(key.Public())
		check(t, err)
		return string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})), string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: publicDER}))
	}
	ours, public := keyPair()
	theirs, _ := keyPair()
	signed := func(key string, tamper func(*bundle.Bundle)) []byte {
		b := bundle.Bundle{Data: map[string]any{}, Modules: []bundle.ModuleFile{{URL: "/a.rego", Path: "/a.rego", Raw: []byte(denies)}}}
		b.Manifest.Init()
		check(t, b.GenerateSignature(bundle.NewSigningConfig(key, "ES256", ""), "any-id", false))
		tamper(&b)
		var out bytes.Buffer
		check(t, bundle.NewWriter(&out).DisableFormat(true).Write(b))
		return out.Bytes()
	}
	s := &server{Source: Source{Algorithm: "ES256"}, key: public}
	_, _, err := s.unpack(signed(ours, func(*bundle.Bundle) {}))
	check(t, err)
	for want, data := range map[string][]byte{
		"signature":       signed(theirs, func(*bundle.Bundle) {}),
		"digest mismatch": signed(ours, func(b *bundle.Bundle) { b.Modules[0].Raw = []byte(strings.Replace(denies, "PUT", "XYZ", 1)) }),
		"not included": signed(ours, func(b *bundle.Bundle) {
			b.Modules = append(b.Modules, bundle.ModuleFile{URL: "/b.rego", Path: "/b.rego", Raw: []byte(denies)})
		}),
		".signatures.json": archive(t, map[string]string{"a.rego": denies}),
	} {
		if _, _, err := s.unpack(data); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestABadSourceIsRefused(t *testing.T) {
	for want, source := range map[string]Source{
		"url must": {URL: "file:///b.tar.gz"}, "without credentials": {URL: "https://a:b@opa.test/"}, "off loopback": {URL: "http://opa.test/"},
		"need key_file": {URL: "https://opa.test/", Scope: "x"}, "no algorithm": {URL: "https://opa.test/", KeyFile: "k", Algorithm: "none"},
		"token_file": {URL: "https://opa.test/", TokenFile: "/nonexistent"}, "every": {URL: "https://opa.test/", Every: 1},
	} {
		if _, err := newServer(source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add(denies, `{"a": {"b": 1}}`)
	f.Add("package zariba\nimport data.a\ndeny contains x if some x in a", `{"a": {"b": "\u2028"}}`)
	f.Fuzz(func(t *testing.T, rego, data string) {
		if _, _, err := new(server).unpack(archive(t, map[string]string{"a.rego": rego, "data.json": data})); err != nil && strings.HasPrefix(err.Error(), "the bundle cannot be read") {
			t.Fatal(err)
		}
	})
}
