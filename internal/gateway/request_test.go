package gateway_test

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/ca"
	"github.com/zariba-sandbox/zariba/internal/gateway/tape"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// trustingWorld is a world that keeps its roots through a change of rules, and has one more.
type trustingWorld struct {
	*world
	trust     []*x509.Certificate
	authority *ca.Authority
}

func newTrustingWorld(t testing.TB, rules string, handler http.HandlerFunc) *trustingWorld {
	authority, err := ca.New(time.Now)
	check(t, err)
	block, _ := pem.Decode(authority.CertPEM())
	root, err := x509.ParseCertificate(block.Bytes)
	check(t, err)
	w := &trustingWorld{authority: authority}
	w.world = newWorld(t, rules, handler, func(c *gateway.Config) {
		c.Network.Trust = append(c.Network.Trust, root)
		w.trust = c.Network.Trust
	})
	return w
}

// mockTLS returns the means to serve other.test on a port of the test's own.
func mockTLS(t testing.TB, w *trustingWorld) *tls.Config {
	leaf, err := w.authority.Leaf("other.test")
	check(t, err)
	return &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return leaf, nil }}
}

// changeRules puts other rules in force, and returns how much that revoked.
func changeRules(t testing.TB, w *trustingWorld, rules string) int {
	dir := t.TempDir()
	text := "version: 1\nnetwork:\n  " + rules + "\n  hosts: {api.test: 127.0.0.1, other.test: 127.0.0.1}\n"
	parsed, err := policy.Parse([]byte(text), policy.Options{Workspace: dir, Home: dir})
	check(t, err)
	parsed.Network.Trust = w.trust
	w.gateway.SetNetwork(parsed.Network)
	return w.gateway.Sweep()
}

func TestAmbiguousFramingSendsNothing(t *testing.T) {
	w := newWorld(t, openRules, nil)
	const post, chunked = "POST / HTTP/1.1\r\nHost: other.test\r\n", "Transfer-Encoding: chunked\r\n\r\n"
	for why, text := range map[string]string{
		"both Content-Length and": post + "Content-Length: 5\r\n" + chunked + "0\r\n\r\n",
		"folded":                  post + "A: b\r\n c\r\n\r\n",
		"bare LF":                 post + "A: b\n\r\n",
		"no valid size":           post + chunked + "2\r\nab\r\n0x2\r\nab\r\n0\r\n\r\n",
	} {
		a := speak(t, w.dial("other.test:80"), text)
		equal(t, why, fmt.Sprint(a.StatusCode, a.Header.Get("Zariba-Rule"), a.Close, strings.Contains(a.text, why)), "400gateway:httptrue true")
		w.expect(event.NetConnect, event.Deny, why)
	}
	equal(t, "upstream connections", w.mockDialed.Load(), 0)
	w.allowed(speak(t, w.dial("other.test:80"), post+chunked+"2\r\nab\r\n0\r\n\r\n"))
}

func TestALateBadChunkLeavesTheRequestUnfinished(t *testing.T) {
	arrived, ended := make(chan struct{}), make(chan error, 1)
	w := newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) {
		close(arrived)
		_, err := io.ReadAll(r.Body)
		ended <- err
	})
	conn := w.dial("other.test:80")
	send(t, conn, "POST / HTTP/1.1\r\nHost: other.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
	<-arrived
	equal(t, "status", speak(t, conn, "-1\r\n\r\n").StatusCode, 400)
	equal(t, "the body's end upstream", <-ended, io.ErrUnexpectedEOF)
	w.expect(event.HTTPRequest, event.Deny, "gateway:http: the request is malformed or too large: a chunk has no valid size")
}

func TestHeaderConditionsSeeWhatTheServerWill(t *testing.T) {
	const rules = `allow: [{host: other.test, headers: {X-Team: blue}}]
deny: [{host: other.test, headers: {X-Admin: "yes"}}]`
	eachVersion(t, "https", func(t *testing.T, version int) {
		trailers := make(chan string, 1)
		w := newWorld(t, rules, func(_ http.ResponseWriter, r *http.Request) {
			if _, err := io.ReadAll(r.Body); r.Method == http.MethodPost && err == nil {
				trailers <- r.Trailer.Get("X-Admin")
			}
		})
		client := w.client(version)
		w.allowed(fetch(t, client, "GET", "https://other.test/", "X-Team", "blue"))
		w.refused(fetch(t, client, "GET", "https://other.test/", "X-Team", "red"), "only if the header")
		w.refused(fetch(t, client, "GET", "https://other.test/", "X-Team", "blue", "X-Admin", "yes"), "the policy denies")
		if version == 1 {
			w.refused(fetch(t, client, "GET", "https://other.test/", "X-Team", "blue", "Connection", "x-team"), "only if the header")
		}
		for _, c := range []struct {
			admin  string
			status int
		}{{"yes", 403}, {"no", 200}} {
			req := request(t, "POST", "https://other.test/", io.MultiReader(strings.NewReader("body")), "X-Team", "blue")
			req.Trailer = http.Header{"X-Admin": {c.admin}}
			resp, err := client.Do(req)
			equal(t, "status", readAnswer(t, resp, err).StatusCode, c.status)
		}
		equal(t, "the first trailer upstream", <-trailers, "no")
		w.expect(event.HTTPRequest, event.Deny, "the request has a trailer, and with it the policy denies")
	})
}

func TestRequestsBeyondARateGet429(t *testing.T) {
	start, skew := time.Now(), new(atomic.Int64)
	w := newWorld(t, `allow: [{host: other.test, rate: 2/m}]`, nil, func(c *gateway.Config) {
		c.Now = func() time.Time { return start.Add(time.Duration(skew.Load())) }
	})
	for version := 1; version <= 2; version++ {
		w.allowed(fetch(t, w.client(version), "GET", "https://other.test/"))
	}
	a := fetch(t, w.client(1), "GET", "https://other.test/")
	equal(t, "refusal", fmt.Sprint(a.StatusCode, " ", a.Header.Get("Retry-After"), " ", len(w.taken())), "429 30 0")
	equal(t, "status", w.expect(event.HTTPRequest, event.Deny, "is used up").HTTP.Status, 429)
	skew.Store(int64(30 * time.Second))
	w.allowed(fetch(t, w.client(1), "GET", "https://other.test/"))
}

func TestRequestsBeyondTheEgressBudgetAreRefused(t *testing.T) {
	w := newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadAll(r.Body) }, func(c *gateway.Config) { c.Egress = 1000 })
	w.allowed(fetch(t, w.client(1), "GET", "http://other.test/"))
	resp, err := w.client(1).Do(request(t, "PUT", "http://other.test/", strings.NewReader(strings.Repeat("x", 2000))))
	equal(t, "rule", readAnswer(t, resp, err).Header.Get("Zariba-Rule"), "limits.egress")
	equal(t, "method", w.expect(event.HTTPRequest, event.Deny, "limits.egress").HTTP.Method, "PUT")
}

func TestAChangeEndsOnlyTheRequestsThatItDenies(t *testing.T) {
	eachVersion(t, "https", func(t *testing.T, version int) {
		more, arrived, left := make(chan struct{}), make(chan struct{}), make(chan string, 3)
		w := newTrustingWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/upload" {
				close(arrived)
				body, _ := io.ReadAll(r.Body)
				left <- string(body)
				return
			}
			say(rw, "one\n")
			select {
			case <-more:
				say(rw, "two\n")
			case <-r.Context().Done():
				left <- ""
			}
		})
		client := w.client(version)
		stream := func(path string) io.ReadCloser {
			resp, err := client.Get("https://other.test" + path)
			check(t, err)
			receives(t, resp.Body, "one\n")
			return resp.Body
		}
		kept, taken := stream("/kept"), stream("/taken")
		defer drop(kept)
		defer drop(taken)
		upload, feed := io.Pipe()
		defer drop(feed)
		status := make(chan int, 1)
		go func() {
			defer close(status)
			if resp, err := client.Post("https://other.test/upload", "", upload); err == nil {
				_ = resp.Body.Close()
				status <- resp.StatusCode
			}
		}()
		<-arrived

		equal(t, "revoked", changeRules(t, w, `allow: [{host: other.test, paths: [/kept]}]`), 2)
		equal(t, "denials", len(w.logged(event.HTTPRequest, event.Deny, "the policy has changed, and no rule allows")), 2)
		equal(t, "the upload's status", <-status, 403)
		go func() { _, _ = io.WriteString(feed, "late") }()
		equal(t, "bytes upstream", <-left+<-left, "")
		if _, err := io.ReadAll(taken); err == nil {
			t.Error("a revoked response looks whole")
		}
		close(more)
		receives(t, kept, "two\n")
	})
}

func TestAChangeEndsTunnelsAndIdleFlows(t *testing.T) {
	got := make(chan string, 1)
	w := newTrustingWorld(t, tunnelRules, takingOver(socketAccept, "", got))
	conn := w.dial("other.test:80")
	src := opens(t, conn, offerTo("other.test", socketOffer), "101")
	idle := w.dialTLS("api.test:443", "api.test")
	check(t, idle.Handshake())
	equal(t, "revoked", changeRules(t, w, `allow: [{host: other.test}]`), 2)
	_, lateErr := io.WriteString(conn, clientFrame(0x81, "late")) // a socket reports a reset once, perhaps here
	equal(t, "bytes upstream", <-got, "")
	for ended, earlier := range map[io.Reader]error{src: lateErr, idle: nil} {
		if _, err := io.ReadAll(ended); err == nil && earlier == nil || os.IsTimeout(err) {
			t.Errorf("got %v, want a reset", err)
		}
	}
	equal(t, "upgrade", w.expect(event.HTTPRequest, event.Deny, "the policy has changed").HTTP.Upgrade, "websocket")
	equal(t, "host", w.expect(event.NetConnect, event.Deny, "the policy has changed").Net.Host, "api.test")
}

func TestAFlowDeniedAtItsSYNIsJudgedAfresh(t *testing.T) {
	w := newTrustingWorld(t, `allow: [{host: "*.test", port: 1234}]`, nil)
	honest, lying := w.dialTLS("other.test:443", "other.test"), w.dialTLS("other.test:443", "api.test")
	for _, conn := range []*tls.Conn{honest, lying} {
		send(t, conn, "GET / HTTP/1.1\r\n")
	}
	changeRules(t, w, openRules)
	w.refused(speak(t, lying, "Host: other.test\r\n\r\n"), "TLS asks for")
	w.allowed(speak(t, honest, "Host: other.test\r\n\r\n"))
}

func TestAHalfClosingClientGetsItsAnswers(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) { say(rw, r.URL.Path) })
	for _, scheme := range []string{"http", "https"} {
		conn := w.dialScheme(scheme, "other.test")
		send(t, conn, "GET /one HTTP/1.1\r\nHost: other.test\r\nPragma: no-cache\r\n\r\nGET /two HTTP/1.1\r\nHost: other.test\r\n\r\n")
		halfClose(t, conn)
		src := bufio.NewReader(conn)
		for _, want := range []string{"/one", "/two"} {
			resp, err := http.ReadResponse(src, nil)
			equal(t, "answer", readAnswer(t, resp, err).text, want)
		}
	}
}

func TestHTTP2ClientReachesAnHTTP1OnlyServer(t *testing.T) {
	w := newTrustingWorld(t, `allow: [{host: other.test, port: 444, protocol: https}]`, nil)
	listener, err := tls.Listen("tcp", "127.0.0.1:444", mockTLS(t, w))
	check(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		say(rw, r.Proto+" "+string(body))
	})}
	go func() { _ = server.Serve(listener) }()
	defer drop(server)
	resp, err := w.client(2).Do(request(t, "POST", "https://other.test:444/", strings.NewReader("body")))
	a := readAnswer(t, resp, err)
	equal(t, "answer", a.Proto+" "+a.text, "HTTP/2.0 HTTP/1.1 body")
}

func TestLeavesAreRenewedInALongRun(t *testing.T) {
	var skew atomic.Int64
	now := func() time.Time { return time.Now().Add(time.Duration(skew.Load())) }
	w := newWorld(t, openRules, nil, func(c *gateway.Config) { c.Now = now })
	sessions := tls.NewLRUClientSessionCache(1)
	for range 3 {
		conn := tls.Client(w.dial("other.test:443"), &tls.Config{RootCAs: w.roots, ServerName: "other.test", Time: now, ClientSessionCache: sessions})
		check(t, conn.Handshake())
		skew.Store(int64(time.Until(conn.ConnectionState().PeerCertificates[0].NotAfter) + time.Hour))
	}
}

func TestAReplayIsJudgedAndDialsNothing(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tape")
	options := tape.Options{Placeholders: func() map[string]string { return nil }, OnLoss: func(reason string) { t.Error(reason) }}
	post := func(w *world, version int, path string) answer {
		resp, err := w.client(version).Do(request(w.t, "POST", "https://other.test"+path, strings.NewReader("body")))
		return readAnswer(w.t, resp, err)
	}
	t.Run("record", func(t *testing.T) {
		recorder, err := tape.Create(path, options)
		check(t, err)
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			say(rw, r.URL.Path+" "+string(body))
		}, func(c *gateway.Config) { c.Record = recorder })
		w.allowed(post(w, 1, "/kept"))
		w.allowed(post(w, 2, "/denied"))
		check(t, w.gateway.Close())
		check(t, recorder.Close())
	})
	eachVersion(t, "replay", func(t *testing.T, version int) {
		player, err := tape.Open(path, options)
		check(t, err)
		defer drop(player)
		w := newWorld(t, tunnelRules+"\ndeny: [{host: other.test, paths: [/denied]}]", nil, func(c *gateway.Config) { c.Replay = player })
		equal(t, "answer", post(w, version, "/kept").text, "/kept body")
		equal(t, "replayed", w.expect(event.HTTPRequest, event.Allow, "").HTTP.Replayed, true)
		w.refused(post(w, version, "/denied"), "the policy denies")
		equal(t, "a miss", post(w, version, "/new").Header.Get("Zariba-Rule"), "gateway:replay")
		equal(t, "path", w.expect(event.HTTPRequest, event.Deny, "gateway:replay").HTTP.Path, "/new")
		equal(t, "a tunnel", speak(t, w.dial("other.test:80"), offerTo("other.test", socketOffer)).Header.Get("Zariba-Rule"), "gateway:replay")
		equal(t, "upstream connections", w.mockDialed.Load(), 0)
	})
}
