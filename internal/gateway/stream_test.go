package gateway_test

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/ca"
	"github.com/zariba-sandbox/zariba/internal/gateway/tape"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	rawEndpoint = "api.test:7000"
	sshBanner   = "SSH-2.0-mock\r\n"
	pgStartup   = "\x00\x00\x00\x10\x00\x03\x00\x00user\x00a\x00\x00"
	pgAskTLS    = "\x00\x00\x00\x08\x04\xd2\x16\x2f"
	pgWelcome   = "R\x00\x00\x00\x08\x00\x00\x00\x00"
)

var sshKexInit = "\x00\x00\x00\x4c\x09\x14" + strings.Repeat("c", 16) + strings.Repeat("\x00\x00\x00\x01a", 4) + strings.Repeat("\x00", 38)

func rawRule(protocol string) string {
	return fmt.Sprintf("allow: [{host: api.test, port: 7000, protocol: %s}]", protocol)
}

// rawMock is a TCP server behind rawEndpoint.
type rawMock struct {
	dialled  atomic.Int32
	received chan string // all that each connection delivered
}

func (w *world) rawMock(serve func(net.Conn)) *rawMock {
	listener, err := net.Listen("tcp", "127.0.0.1:7000")
	check(w.t, err)
	m := &rawMock{received: make(chan string, 1024)}
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			m.dialled.Add(1)
			serving.Go(func() {
				tapped := &tappedConn{Conn: conn}
				serve(tapped)
				drop(conn)
				m.received <- tapped.seen.String()
			})
		}
	})
	w.t.Cleanup(func() {
		drop(listener)
		_ = w.gateway.Close() // so that the connections end
		serving.Wait()
	})
	return m
}

type tappedConn struct {
	net.Conn
	seen bytes.Buffer
}

func (c *tappedConn) Read(p []byte) (int, error) { return io.TeeReader(c.Conn, &c.seen).Read(p) }

func greetAndListen(greeting string) func(net.Conn) {
	return func(conn net.Conn) {
		_, _ = io.WriteString(conn, greeting)
		_, _ = io.Copy(io.Discard, conn)
	}
}

func echoBytes(conn net.Conn) { _, _ = io.Copy(conn, conn) }

// sendAndEnd half-closes conn after text, and returns all that comes back.
func sendAndEnd(conn net.Conn, text string) string {
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		_, _ = io.WriteString(conn, text) // a refusal shows in the reply and the log
		_ = conn.(interface{ CloseWrite() error }).CloseWrite()
	})
	reply, _ := io.ReadAll(conn)
	return string(reply)
}

func expectBytes(t testing.TB, conn net.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(conn, got)
	check(t, err)
	equal(t, "bytes", string(got), want)
}

func (w *world) changeRulesTo(rules string) int {
	dir := w.t.TempDir()
	parsed, err := policy.Parse([]byte("version: 1\nnetwork:\n  hosts: {api.test: 127.0.0.1}\n  "+rules), policy.Options{Workspace: dir, Home: dir})
	check(w.t, err)
	w.gateway.SetNetwork(parsed.Network)
	return w.gateway.Sweep()
}

func TestTCPRuleCarriesAnythingInBothFamilies(t *testing.T) {
	w := newWorld(t, rawRule("tcp"), nil)
	if _, err := w.dialContext(t.Context(), "tcp", rawEndpoint); err == nil || !strings.Contains(err.Error(), "refused") {
		t.Errorf("a closed port: %v", err)
	}
	const greeting = "220 mock ESMTP\r\n"
	w.rawMock(func(conn net.Conn) { _, _ = io.WriteString(conn, greeting); echoBytes(conn) })
	reply, err := w.query("udp", netip.MustParseAddr("2001:db8::53"), "api.test", dns.TypeAAAA)
	check(t, err)
	text := strings.Repeat("\x01\x02\x03", 1<<20)
	for _, endpoint := range []string{rawEndpoint, "[" + dns.Field(reply.Answer[0], 1) + "]:7000", "[64:ff9b::198.19.0.1]:7000"} {
		conn := w.dial(endpoint)
		expectBytes(t, conn, greeting)
		equal(t, endpoint, sendAndEnd(conn, text) == text, true)
	}
	check(t, w.gateway.Close())
	for _, e := range w.logged(event.NetClose, "", "")[1:] {
		equal(t, "net.close", fmt.Sprintln(e.Net.Host, e.Net.Application, e.Net.Upstream, e.Net.Sent, e.Net.Received, e.Reason),
			fmt.Sprintln("api.test smtp 127.0.0.1:7000", len(text), len(text)+len(greeting), ""))
	}
}

func TestMismatchDialsNothing(t *testing.T) {
	openings := map[string]string{
		"ssh": sshBanner, "postgres": pgStartup, "rdp": "\x03\x00\x00\x13\x0e\xe0", "socks5": "\x05\x01\x00",
		"http": "GET / HTTP/1.0\r\n\r\n", "": "\x01\x02\x03",
	}
	for _, rule := range []string{"http", "tls", "ssh", "postgres"} {
		t.Run(rule, func(t *testing.T) {
			w := newWorld(t, rawRule(rule), nil)
			m := w.rawMock(echoBytes)
			for name, text := range openings {
				if name != rule {
					sendAndEnd(w.dial(rawEndpoint), text)
					equal(t, "application", w.expect(event.NetConnect, event.Deny, "gateway:protocol: the policy allows only "+rule).Net.Application, name)
				}
			}
			equal(t, "connections upstream", m.dialled.Load(), 0)
			equal(t, "the tcp twin", w.changeRulesTo(rawRule("tcp")), 0)
			equal(t, "echo", sendAndEnd(w.dial(rawEndpoint), "\x01\x02\x03"), "\x01\x02\x03")
		})
	}
}

func TestAnOpeningAloneBuysNoTunnel(t *testing.T) {
	const cargo = "some other bytes entirely"
	const query = "Q\x00\x00\x00\x06x\x00"
	for name, c := range map[string]struct{ rule, greeting, sent, delivered, why string }{
		"ssh":                 {"ssh", "hi\r\n" + sshBanner, sshBanner + sshKexInit + cargo, sshBanner + sshKexInit + cargo, ""},
		"ssh with no KEXINIT": {"ssh", sshBanner, sshBanner + cargo, sshBanner, "not an SSH key exchange"},
		"ssh to version 1":    {"ssh", "SSH-1.5-old\n", sshBanner + sshKexInit, sshBanner, "from the server"},
		"ssh to HTTP":         {"ssh", "HTTP/1.1 400\r\n" + strings.Repeat("x\n", 16<<10), sshBanner + sshKexInit, sshBanner, "the server has sent"},
		"ssh cut short":       {"ssh", sshBanner, sshBanner + "abc", sshBanner, "the client has sent 3 bytes"},
		"postgres":            {"postgres", pgWelcome, pgStartup + query, pgStartup + query, ""},
		"postgres unframed":   {"postgres", pgWelcome, pgStartup + cargo, pgStartup, "from the client"},
		"postgres to HTTP":    {"postgres", "HTTP/1.1 400\r\n", pgStartup + query, pgStartup, "from the server"},
		"postgres to SSH":     {"postgres", sshBanner, pgAskTLS + cargo, pgAskTLS, "not a PostgreSQL reply"},
		"postgres no TLS":     {"postgres", "S", pgAskTLS + cargo, pgAskTLS, "not a TLS record"},
		"postgres cancel":     {"postgres", "", "\x00\x00\x00\x10\x04\xd2\x16\x2e12345678" + cargo, "\x00\x00\x00\x10\x04\xd2\x16\x2e12345678", ""},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, rawRule(c.rule), nil)
			m := w.rawMock(greetAndListen(c.greeting))
			reply := sendAndEnd(w.dial(rawEndpoint), c.sent)
			if got := <-m.received; c.why == "" {
				equal(t, "both ways", got+reply, c.delivered+c.greeting)
				equal(t, "application", w.expect(event.NetConnect, "", "carried without inspection").Net.Application, c.rule)
			} else {
				equal(t, "no more than the opening", strings.HasPrefix(c.delivered, got), true)
				equal(t, "rule", w.expect(event.NetConnect, event.Deny, c.why).Rule, "gateway:protocol")
			}
		})
	}
}

func TestSSHClientMayWaitForTheServer(t *testing.T) {
	w := newWorld(t, rawRule("ssh"), nil)
	m := w.rawMock(greetAndListen(sshBanner))
	for sent, delivered := range map[string]string{sshBanner + sshKexInit: sshBanner + sshKexInit, "cargo\n": ""} {
		conn := w.dial(rawEndpoint)
		expectBytes(t, conn, sshBanner)
		sendAndEnd(conn, sent)
		equal(t, "delivered", <-m.received, delivered)
	}
	w.expect(event.NetConnect, event.Deny, "not an SSH 2 identification")
}

func TestPausesDoNotHideADeniedProtocol(t *testing.T) {
	w := newWorld(t, rawRule("tcp")+"\ndeny: [{host: api.test, port: 7000, protocol: ssh}]", nil)
	m := w.rawMock(echoBytes)
	equal(t, "echo", sendAndEnd(w.dial(rawEndpoint), "plain\n"), "plain\n")
	<-m.received
	conn := w.dial(rawEndpoint)
	_, err := io.WriteString(conn, "SS")
	check(t, err)
	expectBytes(t, conn, "SS")
	sendAndEnd(conn, "H-2.0-mock\r\n")
	equal(t, "delivered", <-m.received, "SS")
	equal(t, "application", w.expect(event.NetConnect, event.Deny, "network.deny[0]").Net.Application, "ssh")
}

func TestTLSPassesByName(t *testing.T) {
	w := newWorld(t, rawRule("tls"), nil)
	authority, err := ca.New(time.Now)
	check(t, err)
	leaf, err := authority.Leaf("api.test")
	check(t, err)
	m := w.rawMock(func(conn net.Conn) {
		// Go's client sends no key for this curve at first, so it is asked for a second hello.
		echoBytes(tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{*leaf}, CurvePreferences: []tls.CurveID{tls.CurveP384}}))
	})
	client := func(name string) *tls.Conn {
		return tls.Client(w.dial(rawEndpoint), &tls.Config{ServerName: name, InsecureSkipVerify: true})
	}
	for name, why := range map[string]string{"other.test": `TLS asks for "other.test"`, "": "TLS names no server"} {
		equal(t, "refused", client(name).Handshake() != nil, true)
		equal(t, "rule", w.expect(event.NetConnect, event.Deny, why).Rule, "gateway:host")
	}
	equal(t, "connections upstream", m.dialled.Load(), 0)

	conn, text := client("API.test"), strings.Repeat("x", 100_000)
	check(t, conn.Handshake())
	equal(t, "the server's own certificate", bytes.Equal(conn.ConnectionState().PeerCertificates[0].Raw, leaf.Certificate[0]), true)
	equal(t, "echo", sendAndEnd(conn, text) == text, true)
	<-m.received

	conn = client("api.test")
	check(t, conn.Handshake())
	sendAndEnd(conn.NetConn(), "cargo in the clear")
	equal(t, "delivered", strings.Contains(<-m.received, "cargo"), false)
	w.expect(event.NetConnect, event.Deny, "not a TLS record")
}

func TestDeniedSSHAndRDPAreNamed(t *testing.T) {
	w := newWorld(t, openRules, nil)
	sendAndEnd(w.dial("api.test:8443"), sshBanner)
	equal(t, "by its bytes", w.expect(event.NetConnect, event.Deny, "; this is SSH").Net.Application, "ssh")
	_, _ = w.dialContext(t.Context(), "tcp", "api.test:3389")
	equal(t, "by its port", w.expect(event.NetConnect, event.Deny, "going by the port").Net.Application, "rdp")
	w.lineage.Store(&[]*event.Process{{Name: "ssh"}})
	_, _ = w.dialContext(t.Context(), "tcp", "api.test:12345")
	equal(t, "by its program", w.expect(event.NetConnect, event.Deny, "going by the program").Net.Application, "ssh")
}

func TestChangeClosesRawFlows(t *testing.T) {
	w := newWorld(t, rawRule("tcp"), nil)
	m := w.rawMock(greetAndListen("hi"))
	conn := w.dial(rawEndpoint)
	expectBytes(t, conn, "hi")
	equal(t, "revoked by the same rules", w.changeRulesTo(rawRule("tcp")), 0)
	equal(t, "revoked", w.changeRulesTo(rawRule("ssh")), 1)
	sendAndEnd(conn, "late")
	equal(t, "delivered", <-m.received, "")
	equal(t, "denials", len(w.logged(event.NetConnect, event.Deny, "")), 1)
}

func TestRawFlowsKeepToRateAndBudget(t *testing.T) {
	w := newWorld(t, `allow: [{host: api.test, port: 7000, protocol: tcp, rate: 2/h}]`, nil, func(c *gateway.Config) { c.Egress = 10 })
	m := w.rawMock(greetAndListen(""))
	sendAndEnd(w.dial(rawEndpoint), "12345678")
	equal(t, "delivered", <-m.received, "12345678")
	sendAndEnd(w.dial(rawEndpoint), "abcdefgh")
	equal(t, "within the budget", len(<-m.received) <= 2, true)
	equal(t, "limit", w.expect(event.SandboxLimit, "", "egress budget").Run.Limit, "egress")
	w.expect(event.NetConnect, event.Deny, "limits.egress")
	w.gateway.SetEgress(0)
	_, err := w.dialContext(t.Context(), "tcp", rawEndpoint)
	equal(t, "refused", err != nil, true)
	w.expect(event.NetConnect, event.Deny, "is used up")
	equal(t, "connections upstream", m.dialled.Load(), 2)
}

func TestReplayDialsNoRawFlow(t *testing.T) {
	w := newWorld(t, rawRule("tcp"), nil, func(c *gateway.Config) { c.Replay = new(tape.Player) })
	m := w.rawMock(echoBytes)
	_, err := w.dialContext(t.Context(), "tcp", rawEndpoint)
	equal(t, "refused", err != nil, true)
	w.expect(event.NetConnect, event.Deny, "gateway:replay")
	equal(t, "connections upstream", m.dialled.Load(), 0)
}
