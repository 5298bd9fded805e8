package gateway_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func neverAnswer(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func (w *world) awaitOpen(n int) {
	w.t.Helper()
	eventually(w.t, fmt.Sprint("the mock has this many connections: ", n), func() bool { return int(w.mockOpen.Load()) == n },
		func() string { return fmt.Sprint(w.mockOpen.Load(), w.dump()) })
}

func TestRequestsInFlightAreLoggedByClose(t *testing.T) {
	eachVersion(t, "https", func(t *testing.T, version int) {
		arrived := make(chan struct{})
		w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
			close(arrived)
			neverAnswer(rw, r)
		})
		client := w.client(version)
		go func() {
			if resp, err := client.Get("https://api.test/slow"); err == nil {
				_ = resp.Body.Close()
			}
		}()
		<-arrived
		check(t, w.gateway.Close())
		requests := w.logged(event.HTTPRequest, event.Allow, "")
		if len(requests) != 1 || requests[0].HTTP.Path != "/slow" || requests[0].HTTP.Status != 0 || len(w.logged(event.NetClose, "", "")) != 1 {
			t.Error(w.dump())
		}
	})
}

func TestSlowRequestIsLoggedWhileItWaits(t *testing.T) {
	logged := make(chan struct{})
	w := newWorld(t, openRules, func(http.ResponseWriter, *http.Request) { <-logged })
	conn := w.dial("api.test:80")
	_, err := io.WriteString(conn, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
	check(t, err)
	equal(t, "status so far", w.expect(event.HTTPRequest, event.Allow, "network.allow[0]").HTTP.Status, 0)
	close(logged)
	w.allowed(speak(t, conn, ""))
	equal(t, "status", w.expect(event.HTTPRequest, "", "").HTTP.Status, 200)
	equal(t, "verdicts", len(w.logged(event.HTTPRequest, event.Allow, "")), 1)
}

func TestRequestLimitAndAbandonedConnections(t *testing.T) {
	w := newWorld(t, openRules, func(rw http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hang" {
			neverAnswer(rw, r)
		}
	})
	baseline := countDescriptors(t)
	conns := make([]net.Conn, proxy.MaxRequests)
	for i := range conns {
		conns[i] = w.dial("api.test:80")
		_, err := io.WriteString(conns[i], "GET /hang HTTP/1.1\r\nHost: api.test\r\n\r\n")
		check(t, err)
	}
	w.awaitOpen(len(conns))
	a := fetch(t, w.client(1), "GET", "http://api.test/")
	equal(t, "one too many", fmt.Sprint(a.StatusCode, " ", a.Header.Get("Zariba-Rule")), "503 gateway:limit")
	w.expect(event.HTTPRequest, event.Deny, "requests in flight")

	for _, conn := range conns {
		check(t, conn.(interface{ CloseWrite() error }).CloseWrite())
	}
	eventually(t, "all is released", func() bool {
		return len(w.logged(event.NetClose, "", "")) == len(conns) && countDescriptors(t) <= baseline
	}, w.dump)
	w.taken()
	w.allowed(fetch(t, w.client(1), "GET", "http://api.test/"))
}

func TestBadPacketsAreCounted(t *testing.T) {
	w := newWorld(t, openRules, nil)
	for range 10 {
		_, err := w.file.Write([]byte("not a packet"))
		check(t, err)
	}
	w.allowed(fetch(t, w.client(1), "GET", "https://api.test/"))
	check(t, w.gateway.Close())
	var counts []string
	for _, e := range w.logged(event.NetConnect, event.Deny, "gateway:packet") {
		counts = append(counts, strings.Fields(e.Reason)[2])
	}
	equal(t, "counts", strings.Join(counts, ""), "1;1;2;4;2;")
}

func TestMisuseIsAnError(t *testing.T) {
	if _, err := gateway.New(gateway.Config{}); err == nil {
		t.Error("an empty Config made a gateway")
	}
	w := newWorld(t, openRules, nil)
	near, far, err := wire.Pair()
	check(t, err)
	defer drop(far)
	if w.gateway.Serve(near) == nil {
		t.Error("a gateway took a second wire")
	}
}

func BenchmarkStartAndClose(b *testing.B) {
	config := gateway.Config{
		Network: new(policy.Network),
		Emit:    func(*event.Event) error { return nil },
		Barrier: func() error { return nil },
		Owner:   func(gateway.Flow) []*event.Process { return nil },
	}
	for b.Loop() {
		g, err := gateway.New(config)
		check(b, err)
		near, far, err := wire.Pair()
		check(b, err)
		check(b, g.Serve(near))
		check(b, g.Close())
		drop(far)
	}
}
