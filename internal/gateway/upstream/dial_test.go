package upstream

import (
	"bytes"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

const rawRule = "allow: [{host: a.corp.test, protocol: tcp, port: 7}]"

func TestTCPFlowHalfClosesAndStopsAtTheGate(t *testing.T) {
	var shut atomic.Bool
	w := newWorld(t).start(rawRule, func(c *Config) {
		c.Gate = func() error {
			if shut.Load() {
				return &Error{Rule: "gate", Denied: true}
			}
			return nil
		}
	})
	w.set(w.names, "a.corp.test", "11.0.0.1")
	w.serve("11.0.0.1:7", false, func(conn net.Conn) {
		all, _ := io.ReadAll(conn)
		_, _ = conn.Write(append(all, '.'))
	})
	conn := w.flow("", "A.corp.test.", 7)
	w.want(conn.RemoteAddr().String(), "11.0.0.1:7")
	_, err := io.WriteString(conn, "one")
	w.check(err)
	shut.Store(true)
	_, err = io.WriteString(conn, "two")
	w.want(ruleOf(err), "gate")
	w.want(w.refusal("", "a.corp.test", 7), "gate")
	shut.Store(false)
	w.check(conn.(interface{ CloseWrite() error }).CloseWrite())
	answer, err := io.ReadAll(conn)
	w.check(err)
	w.want(string(answer), "one.")
	w.want(w.refusal("udp", "a.corp.test", 7), "default: no rule allows UDP")
	w.want(w.refusal("", "b.corp.test", 7), "default: no rule allows b.corp.test")
	w.wantDialled("11.0.0.1:7")
}

func TestANameThatResolvesAnewIsVettedAnew(t *testing.T) {
	w := newWorld(t).start(rawRule + ", deny: [{cidr: 12.0.0.0/8}]")
	w.serve("11.0.0.1:7", false, echo)
	w.set(w.names, "a.corp.test", "10.0.0.1 11.0.0.1")
	w.echoes(w.flow("", "a.corp.test", 7))
	for addrs, want := range map[string]string{
		"127.0.0.1": "loopback", "::ffff:10.0.0.1": "private", "64:ff9b::a9fe:a9fe": "cloud metadata", "fe80::1": "link-local", "64:ff9b::c00:1": "network.deny[0]",
	} {
		w.set(w.names, "a.corp.test", addrs)
		w.want(w.refusal("", "a.corp.test", 7), want)
	}
	w.wantDialled("11.0.0.1:7")
}

func TestABrokenFamilyDoesNotStopTheOther(t *testing.T) {
	w := newWorld(t).start(rawRule)
	w.set(w.names, "a.corp.test", "2a00::1 2a00::2 11.0.0.1")
	w.want(w.refusal("", "a.corp.test", 7), "connection refused")
	w.set(w.servers, "11.0.0.1:7", "silent")
	w.serve("[2a00::2]:7", false, echo)
	w.want(w.flow("", "a.corp.test", 7).RemoteAddr().String(), "[2a00::2]:7")
	w.set(w.servers, "[2a00::1]:7", "silent")
	w.serve("11.0.0.1:7", false, echo)
	w.echoes(w.flow("", "a.corp.test", 7))
}

func TestUDPKeepsDatagramsWhole(t *testing.T) {
	for _, host := range []string{"127.0.0.1", "::1"} {
		w := newWorld(t).start("allow: [{host: '"+host+"', protocol: udp, port: 7}]", func(c *Config) { c.Egress = 10 })
		server, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(host), 7)))
		w.check(err)
		t.Cleanup(func() { server.Close() })
		go func() {
			data := make([]byte, 100)
			for n, from, err := server.ReadFrom(data); err == nil; n, from, err = server.ReadFrom(data) {
				_, _ = server.WriteTo(data[:n], from)
			}
		}()
		conn := w.flow("udp", host, 7)
		w.echoes(conn)
		w.echoes(conn)
		if n, err := conn.Write([]byte("ping")); n != 0 || ruleOf(err) != RuleEgress || w.Sent() != 8 {
			t.Errorf("a datagram beyond the budget: %d, %v, with %d sent", n, err, w.Sent())
		}
	}
}

func TestEcho(t *testing.T) {
	// The setting belongs to the test's own network namespace.
	const groups = "/proc/sys/net/ipv4/ping_group_range"
	testneed.Unless(t, os.Geteuid() == 0, "needs root")
	for allowed, raw := range map[string]bool{"0 65535": false, "1 0": true} {
		w := newWorld(t).start("allow: [{cidr: 127.0.0.0/8, protocol: icmp}, {host: '::1', protocol: icmp}]")
		w.check(os.WriteFile(groups, []byte(allowed), 0))
		for _, host := range []string{"127.0.0.2", "::1"} {
			flow := w.flow("icmp", host, 0)
			if flow.(*conn).Conn.(*echoConn).raw != raw {
				t.Errorf("with the groups %s, raw is not %v", allowed, raw)
			}
			// A raw socket also sees the replies to another flow.
			_, err := w.flow("icmp", host, 0).Write([]byte{8, 0, 0, 0, 0, 1, 0, 1, 'x'})
			w.check(err)
			if _, err := flow.Write([]byte{13, 0, 0, 0, 0, 0, 0, 0}); err == nil {
				t.Error("a timestamp request was sent")
			}
			body := &icmp.Echo{ID: 77, Seq: 5, Data: []byte("hello")}
			request, _ := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: body}).Marshal(nil)
			want, _ := (&icmp.Message{Type: ipv4.ICMPTypeEchoReply, Body: body}).Marshal(nil)
			_, err = flow.Write(request)
			w.check(err)
			reply := make([]byte, 1500)
			if n, err := flow.Read(reply); err != nil || !bytes.Equal(reply[:n], want) {
				t.Errorf("%s, raw %v: got %x, %v; want %x", host, raw, reply[:n], err, want)
			}
		}
	}
}

func TestEchoRepliesComeOnlyFromThePeer(t *testing.T) {
	c, reply := &echoConn{peer: netip.MustParseAddr("11.0.0.1")}, make([]byte, echoHeader)
	from := func(addr string) net.Addr { return &net.UDPAddr{IP: net.ParseIP(addr)} }
	if !c.isReply(reply, from("11.0.0.1")) || c.isReply(reply, from("11.0.0.2")) || c.isReply(reply[:7], from("11.0.0.1")) {
		t.Error("a reply was misjudged")
	}
}

func TestTunnelsHaveWritableBodies(t *testing.T) {
	w := newWorld(t).start("allow: [{host: a.corp.test}], trust: [ca.pem]")
	w.set(w.names, "a.corp.test", "11.0.0.1")
	w.serveHTTP("11.0.0.1:443", true, func(rw http.ResponseWriter, r *http.Request) {
		conn, _, _ := http.NewResponseController(rw).Hijack()
		defer conn.Close()
		answer := "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
		if r.RequestURI == "far.test:22" {
			answer = "HTTP/1.1 200 OK\r\n\r\n"
		}
		_, _ = io.WriteString(conn, answer)
		echo(conn)
	})
	for _, method := range []string{http.MethodGet, http.MethodConnect} {
		req, err := http.NewRequestWithContext(t.Context(), method, "https://a.corp.test:443", strings.NewReader(""))
		w.check(err)
		if req.ProtoMajor = 2; method == http.MethodConnect {
			req.Host = "far.test:22"
		} else {
			req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
		}
		resp, failure := w.Send(req)
		if failure != nil {
			t.Fatal(failure)
		}
		w.echoes(resp.Body.(io.ReadWriter))
		resp.Body.Close()
	}
}
