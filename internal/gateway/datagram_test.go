package gateway_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
)

func listenUDP(t testing.TB, addr string) net.PacketConn {
	socket, err := net.ListenPacket("udp", addr)
	check(t, err)
	t.Cleanup(func() { drop(socket) })
	return socket
}

func (w *world) dialUDP(endpoint string) net.Conn {
	conn, err := w.dialContext(w.t.Context(), "udp", endpoint)
	check(w.t, err)
	w.t.Cleanup(func() { drop(conn) })
	return conn
}

// deliver sends one datagram, which must be the next to reach server, and returns its sender there.
func deliver(t testing.TB, client net.Conn, server net.PacketConn, text string) net.Addr {
	t.Helper()
	_, err := client.Write([]byte(text))
	check(t, errors.Join(err, server.SetReadDeadline(time.Now().Add(patience))))
	buf := make([]byte, 1<<16)
	n, from, err := server.ReadFrom(buf)
	check(t, err)
	equal(t, "datagram", string(buf[:n]), text)
	return from
}

func sendTo(t testing.TB, socket net.PacketConn, to net.Addr, text string) {
	t.Helper()
	_, err := socket.WriteTo([]byte(text), to)
	check(t, err)
}

func TestUDPIsCarriedForItsPeerAlone(t *testing.T) {
	w := newWorld(t, `allow: [{host: api.test, port: 7000, protocol: udp, binaries: [curl]}]`, nil)
	server, stranger := listenUDP(t, "127.0.0.1:7000"), listenUDP(t, "127.0.0.1:0")
	for endpoint, largest := range map[string]int{rawEndpoint: 65507, "[2001:2::c613:1]:7000": wire.MTU - 48} {
		_, err := w.resolve("api.test")
		check(t, err)
		conn, text := w.dialUDP(endpoint), strings.Repeat("x", largest)
		from := deliver(t, conn, server, text)
		sendTo(t, stranger, from, "from a stranger")
		sendTo(t, server, from, text)
		expectBytes(t, conn, text)
		equal(t, "the same flow", deliver(t, conn, server, "again").String(), from.String())
	}
	equal(t, "flows", len(w.logged(event.NetConnect, event.Allow, "")), 2)

	conn := w.dialUDP(rawEndpoint)
	deliver(t, conn, server, "from curl")
	w.lineage.Store(&[]*event.Process{{ID: 8, Exe: "/usr/bin/nc", Name: "nc"}})
	_, err := conn.Write([]byte("from nc"))
	check(t, err)
	equal(t, "the socket's next user", w.expect(event.NetConnect, event.Deny, "only from curl").Process.Name, "nc")
	w.lineage.Store(&[]*event.Process{curl})
	deliver(t, w.dialUDP(rawEndpoint), server, "nothing came between")

	equal(t, "revoked", w.changeRulesTo("allow: []"), 4)
	w.expect(event.NetClose, "", "no rule allows api.test")
}

func TestQUICIsNamedAndNeedsAUDPRule(t *testing.T) {
	w := newWorld(t, openRules, nil)
	server, initial := listenUDP(t, "127.0.0.1:443"), "\xc0\x00\x00\x00\x01"+strings.Repeat("q", 1200)
	_, err := w.dialUDP("api.test:443").Write([]byte(initial + "denied"))
	check(t, err)
	equal(t, "application", w.expect(event.NetConnect, event.Deny, "").Net.Application, "quic")
	w.changeRulesTo(`allow: [{host: api.test, port: 443, protocol: udp}]`)
	deliver(t, w.dialUDP("api.test:443"), server, initial)
}

func TestUDPFlowsAreBounded(t *testing.T) {
	w := newWorld(t, rawRule("udp"), nil)
	server := listenUDP(t, "127.0.0.1:7000")
	for range gateway.MaxDatagramFlows {
		deliver(t, w.dialUDP(rawEndpoint), server, "x")
	}
	_, err := w.dialUDP(rawEndpoint).Write([]byte("x"))
	check(t, err)
	w.expect(event.NetConnect, event.Deny, "gateway:limit: the sandbox has 512 UDP and ICMP flows")
}

func TestPublishedTCP(t *testing.T) {
	var shut atomic.Bool
	w := newWorld(t, "allow: []", nil, func(c *gateway.Config) {
		c.Barrier = func() error { return map[bool]error{true: errors.New("shut")}[shut.Load()] }
	})
	host, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, errors.Join(err, w.gateway.Publish(host, 3000)))
	visit := func(text string) (reply, peer string) {
		conn, err := net.Dial("tcp", host.Addr().String())
		if err != nil {
			return "", "" // the reset came first
		}
		defer drop(conn)
		return sendAndEnd(conn, text), conn.LocalAddr().String()
	}
	visit("nobody listens")
	w.expect(event.NetClose, "", "connection was refused")

	server, err := gonet.ListenTCP(w.stack, tcpip.FullAddress{Port: 3000}, ipv4.ProtocolNumber)
	check(t, err)
	defer drop(server)
	go func() {
		for conn, err := server.Accept(); err == nil; conn, err = server.Accept() {
			echoBytes(conn)
			drop(conn)
		}
	}()
	text := strings.Repeat("x", 1<<20)
	reply, peer := visit(text)
	equal(t, "echo", reply == text, true)
	accepted := w.expect(event.NetAccept, event.Allow, "gateway:publish").Net
	equal(t, "net.accept", fmt.Sprint(accepted.Peer, " ", accepted.Port), peer+" 3000")
	eventually(t, "the flow has ended", func() bool { return len(w.logged(event.NetClose, "", "")) == 2 }, w.dump)
	equal(t, "bytes", w.expect(event.NetClose, "", "").Net.Sent, uint64(len(text)))

	shut.Store(true)
	reply, _ = visit("barrier")
	equal(t, "past the barrier", reply, "")
	w.expect(event.NetClose, "", "earlier events could not be judged")
	shut.Store(false)
	w.gateway.SetEgress(int64(len(text)))
	reply, _ = visit("budget")
	equal(t, "past the budget", reply, "")
	w.expect(event.NetClose, "", "egress budget")
}

func TestPublishedUDP(t *testing.T) {
	w := newWorld(t, "allow: []", nil)
	host := listenUDP(t, "127.0.0.1:0")
	check(t, w.gateway.Publish(host, 3000))
	server, err := gonet.DialUDP(w.stack, &tcpip.FullAddress{Port: 3000}, nil, ipv4.ProtocolNumber)
	check(t, err)
	defer drop(server)
	peer, err := net.Dial("udp", host.LocalAddr().String())
	check(t, errors.Join(err, peer.SetDeadline(time.Now().Add(patience))))
	defer drop(peer)

	from := deliver(t, peer, server, "question")
	equal(t, "peer", w.expect(event.NetAccept, event.Allow, "gateway:publish").Net.Peer, peer.LocalAddr().String())
	other, err := w.open("udp", netip.MustParseAddrPort(from.String()))
	check(t, err)
	defer drop(other)
	_, err = other.Write([]byte("from another port"))
	check(t, err)
	w.expect(event.NetConnect, event.Deny, "gateway:address")
	sendTo(t, server, from, "answer")
	expectBytes(t, peer, "answer")
	w.gateway.SetEgress(7)
	sendTo(t, server, from, "too much")
	equal(t, "bytes", w.expect(event.NetClose, "", "egress budget").Net.Sent, 6)
}
