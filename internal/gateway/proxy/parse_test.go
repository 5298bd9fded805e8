package proxy

import (
	"bytes"
	"compress/gzip"
	"io"
	"strings"
	"testing"
)

func TestAmbiguousTargetsAreRefused(t *testing.T) {
	for _, raw := range []string{"", "a", "/a b", "/a#b", "/a\t", "http://user@api.test/", "http:/a", "http:///a", "api.test:443"} {
		if got, err := parseTarget(raw); err == nil {
			t.Errorf("%q: got %+v", raw, got)
		}
	}
}

// What is sent upstream must be what was judged.
func FuzzTarget(f *testing.F) {
	for _, raw := range []string{"/", "*", "/a?", "//a/%zz?b", "//a/b", "http://api.test", "HTTP://api.test:80//a?b://c"} {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		judged, err := parseTarget(raw)
		if err != nil {
			return
		}
		uri := judged.url("http", "api.test:80", "api.test").RequestURI()
		sent, err := parseTarget(uri)
		judged.scheme, sent.scheme = "", ""
		if err != nil || sent != judged || !strings.HasPrefix(uri, "/") && uri != "*" && !strings.HasPrefix(uri, "http://api.test//") {
			t.Fatalf("%q is judged as %+v and sent as %q: %v", raw, judged, uri, err)
		}
	})
}

func gzipped(text string) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return out.Bytes()
}

func TestGzipMembersComeOneByOne(t *testing.T) {
	src, feed := io.Pipe()
	go func() { _, _ = feed.Write(gzipped("first")) }()
	body, err := decode(src, "gzip")
	if err != nil {
		t.Fatal(err)
	}
	first := make([]byte, 5)
	if _, err := io.ReadFull(body, first); err != nil {
		t.Fatal(err)
	}
	go func() {
		_, _ = feed.Write(gzipped("second"))
		_ = feed.Close()
	}()
	if rest, err := io.ReadAll(body); err != nil || string(first)+string(rest) != "firstsecond" {
		t.Errorf("got %q, %q, %v", first, rest, err)
	}
}

func FuzzGzipMembers(f *testing.F) {
	f.Add(append(gzipped("a"), gzipped("")...))
	f.Add(gzipped("cut")[:20])
	f.Fuzz(func(t *testing.T, data []byte) {
		reference, err := gzip.NewReader(bytes.NewReader(data))
		if err != nil {
			return
		}
		body, err := decode(bytes.NewReader(data), "gzip")
		if err != nil {
			t.Fatal(err)
		}
		want, wantErr := io.ReadAll(io.LimitReader(reference, 1<<20))
		if got, err := io.ReadAll(io.LimitReader(body, 1<<20)); !bytes.Equal(got, want) || (err == nil) != (wantErr == nil) {
			t.Fatalf("got %q, %v; want %q, %v", got, err, want, wantErr)
		}
	})
}
