package gateway_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestUpstreamSeesWhatTheClientSent(t *testing.T) {
	t.Setenv("HTTPS_PROXY", "http://127.0.0.1:9")
	t.Setenv("HTTP_PROXY", "http://127.0.0.1:9")
	eachWay(t, func(t *testing.T, version int, scheme string) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, _ *http.Request) {
			rw.Header()["Content-Type"], rw.Header()["Date"] = nil, nil
			rw.Header()["Set-Cookie"] = []string{"a=1", "b=2"}
			_, _ = io.WriteString(rw, "<html>")
		})
		client := w.client(version)
		for _, target := range []string{"/", "/a%2Fb/%7e/../c;d?x=1;y=%zz&&a=+", "/@scope%2fname?", "//a//b", "/{a}|é"} {
			req := request(t, "GET", scheme+"://other.test", nil, "X-Twice", "1", "X-Twice", "2", "Range", "bytes=0-")
			if req.URL.Opaque = target; strings.HasPrefix(target, "//") {
				req.URL.Opaque, req.URL.Path = "", target
			}
			resp, err := client.Do(req)
			a := readAnswer(t, resp, err)
			got := w.allowed(a)
			equal(t, "target", got.RequestURI, target)
			equal(t, "request header", fmt.Sprint(got.Host, got.Header), "other.testmap[Range:[bytes=0-] X-Twice:[1 2]]")
			a.Header.Del("Content-Length")
			equal(t, "response", fmt.Sprint(a.Header, a.text), "map[Set-Cookie:[a=1 b=2]]<html>")
		}
		w.allowed(fetch(t, w.client(version), "GET", scheme+"://other.test/"))
		equal(t, "upstream connections", w.mockDialed.Load(), 1)
	})
}

func TestRedirectsAreNotFollowed(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
		http.Redirect(rw, r, "https://other.test/?"+r.URL.RawQuery, http.StatusFound)
	})
	a := fetch(t, w.client(1), "GET", "https://api.test/?key="+w.key)
	equal(t, "location", a.Header.Get("Location"), "https://other.test/?key="+w.key)
	equal(t, "requests upstream", len(w.taken()), 1)
	fetch(t, w.client(1), "GET", a.Header.Get("Location"), "Authorization", w.key)
	got := w.taken()[0]
	equal(t, "what the second host gets", got.URL.RawQuery+" "+got.Header.Get("Authorization"), "key="+w.key+" "+w.key)
}

// Each side waits for the other's last message, so any buffering would hang it.
func TestStreamsGoBothWaysAtOnce(t *testing.T) {
	eachWay(t, func(t *testing.T, version int, scheme string) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			_ = http.NewResponseController(rw).EnableFullDuplex()
			rw.Header().Set("Content-Type", "application/grpc")
			rw.Header().Set("Trailer", "Announced")
			say(rw, "")
			buf := make([]byte, 100)
			for n, err := r.Body.Read(buf); err == nil; n, err = r.Body.Read(buf) {
				say(rw, string(buf[:n]))
			}
			rw.Header().Set("Announced", r.Trailer.Get("Checksum"))
			rw.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
		})
		upload, feed := io.Pipe()
		req := request(t, "POST", scheme+"://api.test/", upload, "Te", "trailers")
		req.Trailer = http.Header{"Checksum": {"abc"}}
		resp, err := w.client(version).Do(req)
		check(t, err)
		for _, message := range []string{"data: one\n\n", "\x00\x00\x00\x00\x06status", "dum", "desktop"} {
			_, err := io.WriteString(feed, message)
			check(t, err)
			echo := make([]byte, len(message))
			_, err = io.ReadFull(resp.Body, echo)
			check(t, err)
			equal(t, "echo", string(echo), message)
		}
		drop(feed)
		equal(t, "trailers", fmt.Sprint(readAnswer(t, resp, nil).Trailer), "map[Announced:[abc] Grpc-Status:[0]]")
		equal(t, "TE", w.taken()[0].Header.Get("Te"), "trailers")
	})
}

func TestEarlyAnswerEndsAnOpenUpload(t *testing.T) {
	eachWay(t, func(t *testing.T, version int, scheme string) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, _ *http.Request) {
			_ = http.NewResponseController(rw).EnableFullDuplex()
			rw.Header().Set("Connection", "close")
			rw.Header().Set("Content-Length", "6")
			say(rw, "enough")
		})
		upload, feed := io.Pipe()
		defer drop(feed)
		resp, err := w.client(version).Do(request(t, "POST", scheme+"://api.test/", upload))
		equal(t, "body", readAnswer(t, resp, err).text, "enough")
	})
}

func TestLargeBodiesArriveIntact(t *testing.T) {
	const size = 24 << 20
	source := func() io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{1}), size) }
	digest := func(r io.Reader) string {
		sum := sha256.New()
		n, err := io.Copy(sum, r)
		return fmt.Sprintf("%d %v %x", n, err, sum.Sum(nil))
	}
	want := digest(source())
	eachVersion(t, "https", func(t *testing.T, version int) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			rw.Header().Set("Upload", digest(r.Body))
			_, _ = io.Copy(rw, source())
		})
		req := request(t, "PUT", "https://api.test/", source(), "Expect", "100-continue")
		req.ContentLength = size
		resp, err := w.client(version).Do(req)
		check(t, err)
		defer drop(resp.Body)
		equal(t, "upload", resp.Header.Get("Upload"), want)
		equal(t, "download", digest(resp.Body), want)
	})
}

func TestBrokenResponseStaysBroken(t *testing.T) {
	eachVersion(t, "https", func(t *testing.T, version int) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, _ *http.Request) {
			say(rw, "start "+realKey[:30])
			panic(http.ErrAbortHandler)
		})
		resp, err := w.client(version).Get("https://api.test/")
		if err != nil {
			return // the reset overtook the header
		}
		defer drop(resp.Body)
		if body, err := io.ReadAll(resp.Body); err == nil || bytes.Contains(body, []byte("Dummy")) {
			t.Errorf("got %q, %v", body, err)
		}
	})
}

func TestManyRequestsAtOnce(t *testing.T) {
	eachVersion(t, "https", func(t *testing.T, version int) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			_, _ = rw.Write(body)
		})
		client := w.client(version)
		var workers sync.WaitGroup
		for worker := range 16 {
			workers.Go(func() {
				for i := range 50 {
					want := fmt.Sprint(worker, i)
					resp, err := client.Post("https://api.test/", "text/plain", strings.NewReader(want))
					if err != nil {
						t.Error(err)
						return
					}
					got, _ := io.ReadAll(resp.Body)
					_ = resp.Body.Close()
					equal(t, "echo", string(got), want)
				}
			})
		}
		workers.Wait()
		equal(t, "events", len(w.logged(event.HTTPRequest, event.Allow, "")), 16*50)
	})
}

func BenchmarkRequests(b *testing.B) {
	b.ReportAllocs()
	w := newWorld(b, openRules, func(rw http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(rw, "ok") })
	client := w.client(1)
	b.SetParallelism(8)
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			fetch(b, client, "GET", "https://other.test/")
			w.taken()
		}
	})
}

func BenchmarkBulk(b *testing.B) {
	block := bytes.Repeat([]byte("0123456789abcde\n"), 1<<20)
	w := newWorld(b, openRules, func(rw http.ResponseWriter, r *http.Request) {
		if n, _ := io.Copy(io.Discard, r.Body); n == 0 {
			_, _ = rw.Write(block)
		}
	})
	for version := 1; version <= 2; version++ {
		client := w.client(version)
		for name, upload := range map[string][]byte{"down": nil, "up": block} {
			b.Run(fmt.Sprint(name, "-", version), func(b *testing.B) {
				b.SetBytes(int64(len(block)))
				for b.Loop() {
					resp, err := client.Post("https://other.test/", "", bytes.NewReader(upload))
					check(b, err)
					_, err = io.Copy(io.Discard, resp.Body)
					check(b, err)
					_ = resp.Body.Close()
				}
			})
		}
	}
}
