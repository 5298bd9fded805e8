package gateway_test

import (
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func basic(password string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte("user:"+password))
}

func TestSecretsGoOnlyToTheirHostsOverTLS(t *testing.T) {
	eachWay(t, func(t *testing.T, version int, scheme string) {
		w := newWorld(t, openRules, nil)
		for _, host := range []string{"other.test", "api.test"} {
			got := w.allowed(fetch(t, w.client(version), "GET", scheme+"://"+host+"/"+w.key+"?a=%7e&p="+w.password,
				"X-Api-Key", w.key, "Authorization", basic(w.password)))
			key, password, wantUses := w.key, w.password, "[]"
			if scheme == "https" && host == "api.test" {
				key, password, wantUses = realKey, realPassword, "[KEY X-Api-Key PASSWORD basic PASSWORD query]"
			}
			equal(t, "header", got.Header.Get("X-Api-Key"), key)
			equal(t, "Basic", got.Header.Get("Authorization"), basic(password))
			equal(t, "query", got.URL.Query().Get("p"), password)
			equal(t, "path and the rest of the query", strings.HasPrefix(got.RequestURI, "/"+w.key+"?a=%7e&p="), true)
			var uses []string
			for _, e := range w.logged(event.SecretUse, event.Allow, "") {
				uses = append(uses, e.Secret.Name+" "+e.Secret.Where)
				equal(t, "process", e.Process, curl)
			}
			slices.Sort(uses)
			equal(t, "uses", fmt.Sprint(uses), wantUses)
		}
	})
}

func TestEchoesAreMasked(t *testing.T) {
	eachVersion(t, "https", func(t *testing.T, version int) {
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			echo := strings.Join([]string{r.Header.Get("X-Key"), r.Header.Get("Authorization"), r.URL.RawQuery, r.URL.Query().Encode(), r.URL.Query().Get("p")}, " ")
			rw.Header().Set("Echo", echo)
			rw.Header().Set(r.Header.Get("X-Key"), "as a name")
			rw.WriteHeader(http.StatusEarlyHints)
			for _, c := range echo {
				say(rw, string(c))
			}
			rw.Header().Set(http.TrailerPrefix+"Echo-Again", echo)
		})
		var hints textproto.MIMEHeader
		req := request(t, "GET", "https://api.test/?p="+w.password, nil, "X-Key", w.key, "Authorization", basic(w.key))
		resp, err := w.client(version).Do(req.WithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			Got1xxResponse: func(_ int, header textproto.MIMEHeader) error { hints = header; return nil },
		})))
		a := readAnswer(t, resp, err)
		equal(t, "key upstream", w.allowed(a).Header.Get("X-Key"), realKey)
		want := strings.Join([]string{w.key, basic(w.key), "p=" + w.password, "p=" + w.password, w.password}, " ")
		equal(t, "body", a.text, want)
		equal(t, "header", a.Header.Get("Echo"), want)
		equal(t, "1xx", hints.Get("Echo"), want)
		equal(t, "trailer", a.Trailer.Get("Echo-Again"), want)
		equal(t, "as a header's name", a.Header.Get(realKey)+hints.Get(realKey), "")
	})
}

func TestEveryHostIsMasked(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(rw, realKey+" "+url.QueryEscape(realPassword))
	})
	equal(t, "body", fetch(t, w.client(1), "GET", "http://other.test/").text, w.key+" "+w.password)
}

type compressor interface {
	io.WriteCloser
	Flush() error
}

var compressors = map[string]func(io.Writer) compressor{
	"gzip":    func(w io.Writer) compressor { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) compressor { return zlib.NewWriter(w) },
	"Deflate": func(w io.Writer) compressor { c, _ := flate.NewWriter(w, 5); return c },
	"br":      func(w io.Writer) compressor { return brotli.NewWriter(w) },
	"zstd":    func(w io.Writer) compressor { c, _ := zstd.NewWriter(w, zstd.WithEncoderConcurrency(1)); return c },
}

func TestCompressedStreamsAreMaskedAsTheyCome(t *testing.T) {
	proceed := make(chan struct{})
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
		coding := r.Header.Get("Accept-Encoding")
		rw.Header().Set("Content-Encoding", coding)
		c := compressors[coding](rw)
		defer drop(c)
		for _, part := range []string{"data: " + realKey[:20], realKey[20:] + "\n\n"} {
			_, _ = io.WriteString(c, part)
			_ = c.Flush()
			say(rw, "")
		}
		select {
		case <-proceed:
			_, _ = io.WriteString(c, "end")
		case <-r.Context().Done():
		}
	})
	for coding := range compressors {
		for _, host := range []string{"api.test", "other.test"} {
			resp, err := w.client(1).Do(request(t, "GET", "https://"+host+"/", nil, "Accept-Encoding", coding))
			check(t, err)
			want := "data: " + w.key + "\n\n"
			first := make([]byte, len(want))
			if _, err := io.ReadFull(resp.Body, first); err != nil {
				t.Fatal(coding, err)
			}
			proceed <- struct{}{}
			a := readAnswer(t, resp, nil)
			equal(t, coding, a.Header.Get("Content-Encoding")+string(first)+a.text, want+"end")
		}
	}
}

func TestWhatCannotBeScannedIsWithheld(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
		if name, value, ok := strings.Cut(r.URL.RawQuery, "="); ok {
			rw.Header().Set(name, value)
		} else {
			rw.WriteHeader(http.StatusPartialContent)
		}
		say(rw, "opaque")
	})
	client := w.client(1)
	for _, query := range []string{"Content-Encoding=lzma", "Content-Encoding=gzip,gzip,gzip", "Grpc-Encoding=gzip", "partial"} {
		a := fetch(t, client, "GET", "https://api.test/?"+query)
		if a.StatusCode != http.StatusBadGateway || a.Header.Get("Zariba-Rule") != "gateway:secret" || strings.Contains(a.text, "opaque") {
			t.Errorf("%s: got %s %q", query, a.Status, a.text)
		}
		equal(t, "from a host without secrets", fetch(t, client, "GET", "https://other.test/?"+query).text, "opaque")
	}
	equal(t, "events", len(w.logged(event.HTTPRequest, event.Allow, "withheld (gateway:secret)")), 4)

	resp, err := client.Get("https://api.test/?Content-Encoding=gzip")
	check(t, err)
	defer drop(resp.Body)
	if body, err := io.ReadAll(resp.Body); err == nil || len(body) > 0 {
		t.Errorf("a body that is not gzip came through as %q, %v", body, err)
	}
}

func TestSecretHostsAreAskedForWholeScannableBodies(t *testing.T) {
	w := newWorld(t, openRules, nil)
	client := w.client(1)
	got := w.allowed(fetch(t, client, "GET", "https://api.test/", "Range", "bytes=0-3", "Accept-Encoding", "dcb, gzip;q=0.5, *"))
	equal(t, "headers", fmt.Sprint(got.Header), "map[Accept-Encoding:[gzip;q=0.5]]")
	w.refused(fetch(t, client, "TRACE", "https://api.test/"), "gateway:secret: TRACE")
	w.allowed(fetch(t, client, "TRACE", "https://other.test/"))
	w.refused(fetch(t, client, "GET", "https://api.test/?"+strings.Repeat(w.key, 33)), "too many placeholders")
}

func TestBadAnswersQuoteNoSecret(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
		conn, _, err := http.NewResponseController(rw).Hijack()
		if err != nil {
			return
		}
		defer drop(conn)
		_, _ = io.WriteString(conn, map[string]string{
			"/status":  "HTTP/1.1 200 " + realKey + "\r\nConnection: close\r\n\r\n",
			"/garbage": realKey[:30] + "\r\n\r\n",
			"/switch":  "HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n" + realKey,
		}[r.URL.Path])
	})
	for path, status := range map[string]int{"/status": 200, "/garbage": 502, "/switch": 502, "/nothing": 502} {
		a := fetch(t, w.client(1), "GET", "https://api.test"+path+"?key="+w.key)
		equal(t, path, a.StatusCode, status)
		if all := fmt.Sprint(a.Status, a.Header, a.text, w.dump()); strings.Contains(all, "Dummy") {
			t.Errorf("%s: %s", path, all)
		}
	}
	// The workload may have the value from elsewhere; the log still must not.
	fetch(t, w.client(1), "GET", "https://api.test/"+realKey)
	equal(t, "path", w.expect(event.HTTPRequest, event.Allow, "").HTTP.Path, "/"+w.key)
}

func TestStrayBytesAreNotPrinted(t *testing.T) {
	if os.Getenv("STRAY_CHILD") == "" {
		// They would go to the standard error of the whole process.
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "STRAY_CHILD=1")
		if out, err := child.CombinedOutput(); err != nil || strings.Contains(string(out), "Dummy") {
			t.Errorf("%v: %s", err, out)
		}
		return
	}
	hungUp := make(chan struct{})
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
		defer close(hungUp)
		if conn, _, err := http.NewResponseController(rw).Hijack(); err == nil {
			defer drop(conn)
			_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 41\r\n\r\n"+r.Header.Get("X-Key"))
			_, _ = io.Copy(io.Discard, conn)
		}
	})
	w.allowed(fetch(t, w.client(1), "HEAD", "https://api.test/", "X-Key", w.key))
	<-hungUp
}
