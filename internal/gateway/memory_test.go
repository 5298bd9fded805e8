package gateway_test

import (
	"io"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
)

// heldBytes counts live heap and stacks. That includes the guest's end, and the test's copy of the log.
func heldBytes() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}

func TestFlowsStayWithinTheMemoryLimit(t *testing.T) {
	const flows, limit = 10_000, 384 << 20
	w := newWorld(t, openRules, nil)
	addr, err := w.resolve("api.test")
	check(t, err)
	endpoint, before, descriptors := addr.String()+":80", heldBytes(), countDescriptors(t)
	conns := make([]net.Conn, wire.MaxFlows)
	for i := range conns {
		if conns[i] = w.dial(endpoint); i+1 == flows {
			held := heldBytes() - before
			t.Logf("%d open flows hold %d MiB", flows, held>>20)
			equal(t, "within the limit", held < limit, true)
		}
	}
	equal(t, "flows that have ended", len(w.logged(event.NetClose, "", "")), 0)
	equal(t, "no descriptor for a silent flow", countDescriptors(t) <= descriptors, true)
	if _, err := w.dialContext(t.Context(), "tcp", endpoint); err == nil || !strings.Contains(err.Error(), "refused") {
		t.Fatalf("one too many: %v", err)
	}
	equal(t, "process", w.expect(event.NetConnect, event.Deny, "gateway:limit: the sandbox has 12288 connections open").Process, curl)

	// Every flow must end, whichever side closes first.
	for i, conn := range conns {
		if i%128 == 0 {
			w.allowed(speak(t, conn, "GET / HTTP/1.0\r\n\r\n"))
		}
		drop(conn)
	}
	eventually(t, "all have ended", func() bool { return len(w.logged(event.NetClose, "", "")) == len(conns) }, w.dump)
	w.allowed(fetch(t, w.client(1), "GET", "http://api.test/"))
}

func TestFlowsBeyondTheLargeBuffersStillCarryBulk(t *testing.T) {
	w := newWorld(t, rawRule("tcp"), nil)
	w.rawMock(echoBytes)
	text := strings.Repeat("x", 16<<10)
	for range wire.MaxLargeFlows {
		conn := w.dial(rawEndpoint)
		_, err := io.WriteString(conn, text)
		check(t, err)
		expectBytes(t, conn, text)
	}
	text = strings.Repeat(text, 512)
	equal(t, "echo", sendAndEnd(w.dial(rawEndpoint), text) == text, true)
}

// Idle connections that have carried a request hold the proxy's buffers as well.
func TestIdleHTTPSConnectionsStayWithinTheirShare(t *testing.T) {
	const flows, share = 300, 128 << 10
	w := newWorld(t, openRules, nil)
	visit := func() {
		w.allowed(speak(t, w.dialTLS("api.test:443", "api.test"), "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"))
	}
	visit()
	before := heldBytes()
	for range flows {
		visit()
	}
	each := (heldBytes() - before) / flows
	t.Logf("each holds %d KiB", each>>10)
	equal(t, "within its share", each < share, true)
}

// Neither end closes these flows for good: the server holds on, and the guest's kernel forgets them.
func TestAbandonedHalfClosedFlowsAreReleased(t *testing.T) {
	const flows = 500
	w := newWorld(t, rawRule("tcp"), nil)
	forgetAfter := tcpip.TCPLingerTimeoutOption(100 * time.Millisecond)
	if err := w.stack.SetTransportProtocolOption(tcp.ProtocolNumber, &forgetAfter); err != nil {
		t.Fatal(err)
	}
	m := w.rawMock(func(net.Conn) { <-t.Context().Done() })
	baseline := countDescriptors(t) + flows // the server's
	// All are dialled first, so that none takes the port of one that is forgotten.
	conns := make([]net.Conn, flows)
	for i := range conns {
		conns[i] = w.dial(rawEndpoint)
	}
	for _, conn := range conns {
		drop(conn)
	}
	eventually(t, "all is released", func() bool {
		return len(w.logged(event.NetClose, "", "")) == flows && countDescriptors(t) <= baseline
	}, w.dump)
	equal(t, "connections upstream", m.dialled.Load(), flows)
}
