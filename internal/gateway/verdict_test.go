package gateway_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
)

func TestDNSIsAnsweredLocally(t *testing.T) {
	var lookups atomic.Int32
	w := newWorld(t, `allow: [{host: "*.wild.test"}]`+"\ndeny: [{host: bad.wild.test}]", nil, func(c *gateway.Config) {
		c.Resolve = func(context.Context, string) ([]netip.Addr, error) {
			lookups.Add(1)
			return nil, errors.New("no resolver here")
		}
	})
	first, err := w.resolve("a.wild.test")
	check(t, err)
	second, err := w.resolve("b.wild.test")
	check(t, err)
	if first == second || !wire.Synthetic.Contains(first) {
		t.Fatalf("two names got %s and %s", first, second)
	}
	for _, network := range []string{"udp", "tcp"} {
		for _, server := range []netip.Addr{wire.GatewayAddr, wire.GatewayAddr6, second} {
			for _, c := range []struct {
				name           string
				kind           uint16
				rcode, answers int
			}{
				{"A.Wild.Test", dns.TypeA, dns.RcodeSuccess, 1},
				{"a.wild.test", dns.TypeHTTPS, dns.RcodeSuccess, 0},
				{"a.wild.test", dns.TypeTXT, dns.RcodeSuccess, 0},
				{"unlisted.test", dns.TypeA, dns.RcodeNameError, 0},
				{"bad.wild.test", dns.TypeA, dns.RcodeNameError, 0},
				{`a\.wild.test`, dns.TypeA, dns.RcodeNameError, 0},
			} {
				reply, err := w.query(network, server, c.name, c.kind)
				check(t, err)
				if reply.Rcode != c.rcode || len(reply.Answer) != c.answers || c.answers == 1 && reply.Answer[0].(*dns.A).A.String() != first.String() {
					t.Errorf("%s over %s: %v", c.name, network, reply)
				}
			}
		}
	}
	denied := w.logged(event.DNSQuery, event.Deny, "default: no rule allows unlisted.test")
	equal(t, "denials", len(denied), 6)
	equal(t, "details", *denied[0].DNS, event.DNS{Name: "unlisted.test", Type: "A"})
	equal(t, "process", denied[0].Process, curl)
	w.expect(event.DNSQuery, event.Deny, "the policy denies")
	equal(t, "answer", w.logged(event.DNSQuery, event.Allow, "")[0].DNS.Answer, first.String())
	equal(t, "upstream look-ups", lookups.Load(), 0)
}

func TestRequestsAreJudged(t *testing.T) {
	const rules = `allow: [{host: api.test, methods: [GET], paths: ["/repos/**"], binaries: [git]}]
deny: [{host: api.test, paths: ["/repos/private/**"]}]`
	eachWay(t, func(t *testing.T, version int, scheme string) {
		w := newWorld(t, rules, nil)
		base := scheme + "://api.test"
		w.refused(fetch(t, w.client(version), "GET", base+"/repos/a"), "only from git")
		w.lineage.Store(new([]*event.Process))
		w.refused(fetch(t, w.client(version), "GET", base+"/repos/a"), "process is unknown")

		w.lineage.Store(&[]*event.Process{curl, {ID: 6, Exe: "/usr/bin/git", Name: "git"}})
		client := w.client(version)
		e := w.refused(fetch(t, client, "DELETE", base+"/repos/a?q=1"), "only with the methods GET")
		equal(t, "denied request", e.HTTP.Method+" "+e.HTTP.Path, "DELETE /repos/a")
		w.refused(fetch(t, client, "GET", base+"/users"), "only for the paths")
		w.refused(fetch(t, client, "GET", base+"/repos/../users"), "only for the paths")
		w.refused(fetch(t, client, "GET", base+"/repos/private/a"), "the policy denies")
		w.refused(fetch(t, client, "GET", base+"/repos/a", "X-HTTP-Method-Override", "DELETE"), "names another method")
		equal(t, "upstream connections", w.mockDialed.Load(), 0)

		equal(t, "version upstream", w.allowed(fetch(t, client, "GET", base+"/repos/a")).ProtoMajor, version)
		e = w.expect(event.HTTPRequest, event.Allow, "network.allow[0]")
		equal(t, "reason of a request that was answered", e.Reason, "")
		connect := w.expect(event.NetConnect, event.Allow, "")
		port := map[string]uint16{"http": 80, "https": 443}[scheme]
		equal(t, "request", *e.HTTP, event.HTTP{
			ID: e.HTTP.ID, Conn: connect.Net.Conn, Scheme: scheme, Method: "GET", Host: "api.test", Port: port, Path: "/repos/a", Status: 200,
			Upstream: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port).String(),
		})
		equal(t, "process", e.Process, curl)
	})
}

func TestFlowsAreCounted(t *testing.T) {
	w := newWorld(t, openRules, nil)
	const text = "GET / HTTP/1.0\r\n\r\n"
	conn := w.dial("api.test:80")
	_, err := io.WriteString(conn, text)
	check(t, err)
	reply, err := io.ReadAll(conn)
	check(t, err)
	drop(conn)
	want := *w.expect(event.NetConnect, event.Allow, "").Net
	want.Application, want.Sent, want.Received = "http", uint64(len(text)), uint64(len(reply))
	equal(t, "net.close", *w.expect(event.NetClose, "", "").Net, want)
	equal(t, "Host upstream", w.taken()[0].Host, "api.test:80")
}

func TestNamesMustAgree(t *testing.T) {
	w := newWorld(t, openRules, nil)
	get := func(target, host string) string { return "GET " + target + " HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }
	w.allowed(speak(t, w.dialTLS("api.test:443", "API.test"), get("/", "Api.Test.:443")))
	w.allowed(speak(t, w.dial("api.test:80"), get("http://api.test/", "api.test")))

	w.refused(speak(t, w.dialTLS("api.test:443", "other.test"), get("/", "api.test")), `gateway:host: the connection is to api.test, but TLS asks for "other.test"`)
	w.expect(event.NetConnect, event.Deny, "TLS asks for")
	w.refused(speak(t, w.dialTLS("api.test:443", "api.test"), get("/", "other.test")), `the request asks for "other.test"`)
	w.refused(speak(t, w.dial("api.test:80"), get("/", "api.test:81")), `the request asks for "api.test:81"`)
	w.refused(speak(t, w.dial("api.test:80"), get("http://other.test/", "api.test")), `the request asks for "other.test"`)
	w.refused(speak(t, w.dial("api.test:80"), get("https://api.test/", "api.test")), `the request asks for "https"`)
	w.refused(speak(t, w.dial("api.test:80"), get("/a#b", "api.test")), "gateway:http")

	req := request(t, "GET", "https://api.test/", nil)
	req.Host = "other.test"
	resp, err := w.client(2).Do(req)
	w.refused(readAnswer(t, resp, err), `the request asks for "other.test"`)
}

func TestResumedSessionsAreCheckedToo(t *testing.T) {
	w := newWorld(t, openRules, nil)
	config := &tls.Config{RootCAs: w.roots, ServerName: "api.test", ClientSessionCache: tls.NewLRUClientSessionCache(1)}
	w.allowed(speak(t, tls.Client(w.dial("api.test:443"), config), "GET / HTTP/1.0\r\n\r\n"))
	conn := tls.Client(w.dial("other.test:443"), config)
	w.refused(speak(t, conn, "GET / HTTP/1.0\r\n\r\n"), "TLS asks for")
	equal(t, "resumed", conn.ConnectionState().DidResume, true)
}

func TestDeniedFlows(t *testing.T) {
	var dialled []netip.AddrPort
	w := newWorld(t, `allow: [{host: api.test}, {cidr: 10.1.0.0/16}]`, nil, func(c *gateway.Config) {
		c.Dial = func(_ context.Context, addr netip.AddrPort) (net.Conn, error) {
			dialled = append(dialled, addr)
			return nil, errors.New("this dialler opens nothing")
		}
	})
	for endpoint, why := range map[string]string{
		"api.test:22":     "no rule allows port 22 of api.test",
		"10.2.0.1:5432":   "no rule allows the private address 10.2.0.1",
		"198.19.200.1:22": "gateway:address: 198.19.200.1 stands for no name",
		"198.18.0.1:22":   "gateway:address: the gateway's own address",
	} {
		if _, err := w.dialContext(t.Context(), "tcp", endpoint); err == nil || !strings.Contains(err.Error(), "refused") {
			t.Errorf("%s: got %v, want a reset", endpoint, err)
		}
		equal(t, "process", w.expect(event.NetConnect, event.Deny, why).Process, curl)
	}
	eachPort := map[string]string{"http://10.2.0.1/": "10.2.0.1", "https://10.2.0.1/": "10.2.0.1", "https://api.test:8443/": "port 8443"}
	for url, why := range eachPort {
		w.refused(fetch(t, w.client(1), "GET", url), why)
		w.refused(fetch(t, w.client(2), "GET", url), why)
	}
	w.refused(fetch(t, w.client(1), "GET", "http://api.test:443/"), "no rule allows this request")
	equal(t, "dials", len(dialled), 0)

	equal(t, "status", fetch(t, w.client(1), "GET", "https://10.1.0.1/").StatusCode, 502)
	equal(t, "dialled", dialled[0].String(), "10.1.0.1:443")
}

func TestTunnelsAreRefused(t *testing.T) {
	w := newWorld(t, openRules, nil)
	w.refused(speak(t, w.dial("api.test:80"), "CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\n\r\n"), "only without CONNECT")
	w.refused(fetch(t, w.client(1), "GET", "https://api.test/", "Connection", "Upgrade", "Upgrade", "websocket"), "websocket")
	got := w.allowed(fetch(t, w.client(1), "GET", "http://api.test/",
		"Connection", "Upgrade, HTTP2-Settings", "Upgrade", "h2c", "HTTP2-Settings", "AAMAAABk"))
	equal(t, "headers upstream", len(got.Header), 0)
	w.allowed(fetch(t, w.client(1), "GET", "http://api.test/", "Connection", "Upgrade", "Upgrade", "TLS/1.2"))
}

func TestOtherProtocolsAreRefused(t *testing.T) {
	w := newWorld(t, openRules, nil)
	for why, c := range map[string]struct {
		conn net.Conn
		text string
	}{
		"this is SSH":                 {w.dial("api.test:443"), "SSH-2.0-mock\r\n"},
		"this is an unknown protocol": {w.dial("api.test:80"), "\x01\x00\x00\x08"},
		"this is SSH inside TLS":      {w.dialTLS("api.test:443", "api.test"), "SSH-2.0-mock\r\n"},
		"not a query":                 {w.dial("api.test:53"), "SSH-2.0-mock\r\n"},
	} {
		_, err := io.WriteString(c.conn, c.text)
		check(t, err)
		if reply, _ := io.ReadAll(c.conn); len(reply) > 0 {
			t.Errorf("%s: got %q", why, reply)
		}
		kind := event.NetConnect
		if why == "not a query" {
			kind = event.DNSQuery
		}
		equal(t, "process", w.expect(kind, event.Deny, why).Process, curl)
	}

	conn, err := w.dialContext(t.Context(), "udp", "api.test:443")
	check(t, err)
	defer drop(conn)
	eventually(t, "the UDP socket reports the refusal", func() bool {
		_, err := conn.Write([]byte("hello"))
		time.Sleep(time.Millisecond)
		return err != nil && strings.Contains(err.Error(), "refused")
	}, w.dump)
	e := w.expect(event.NetConnect, event.Deny, "default: no rule allows UDP to port 443")
	equal(t, "flow", e.Net.Protocol+" "+e.Net.Host, "udp api.test")
	equal(t, "process", e.Process, curl)
	equal(t, "upstream connections", w.mockDialed.Load(), 0)
	w.allowed(fetch(t, w.client(1), "GET", "https://api.test/"))
}

func TestMalformedRequestsAreLogged(t *testing.T) {
	w := newWorld(t, openRules, nil)
	for status, text := range map[string]string{
		"400": "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
		"431": "GET / HTTP/1.1\r\nHost: api.test\r\nBig: " + strings.Repeat("x", 100<<10) + "\r\n\r\n",
		"501": "POST / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: gzip\r\n\r\n",
	} {
		conn := w.dial("api.test:80")
		w.allowed(speak(t, conn, "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"))
		equal(t, "status", speak(t, conn, text).Status[:3], status)
		w.expect(event.NetConnect, event.Deny, "gateway:http: the request is malformed or too large: HTTP/1.1 "+status)
	}
	equal(t, "requests upstream", len(w.taken()), 0)
	equal(t, "denials", len(w.logged(event.NetConnect, event.Deny, "")), 3)
}

func TestDistrustfulClientIsLogged(t *testing.T) {
	w := newWorld(t, openRules, nil)
	if tls.Client(w.dial("api.test:443"), &tls.Config{ServerName: "api.test"}).Handshake() == nil {
		t.Fatal("a client without the CA accepted the certificate")
	}
	w.expect(event.NetConnect, event.Deny, "gateway:tls: the TLS handshake with the sandbox failed: remote error")
}
