package kernel

import (
	"io"
	"sync"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// maxBridging bounds the handshakes in progress. The gateway bounds the connections.
const maxBridging = 1024

// bridgeLoopback lets a published port reach a server that listens on loopback only, as
// development servers do. It takes the connections that come over the wire and find no
// listener, so it occupies no port. The gateway opens those for published ports alone.
func bridgeLoopback(s *stack.Stack, p *plan.Plan) {
	own := tcpip.AddrFromSlice(p.Address.AsSlice())
	forwarder := tcp.NewForwarder(s, 0, maxBridging, func(r *tcp.ForwarderRequest) { bridge(s, r) })
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, func(id stack.TransportEndpointID, pkt *stack.PacketBuffer) bool {
		fromWire := id.LocalAddress == own && id.RemoteAddress != own && !header.IsV4LoopbackAddress(id.RemoteAddress)
		return fromWire && forwarder.HandlePacket(id, pkt)
	})
}

func bridge(s *stack.Stack, r *tcp.ForwarderRequest) {
	port := r.ID().LocalPort
	server, err := gonet.DialTCP(s, tcpip.FullAddress{Addr: tcpip.AddrFrom4([4]byte{127, 0, 0, 1}), Port: port}, header.IPv4ProtocolNumber)
	if err != nil {
		server, err = gonet.DialTCP(s, tcpip.FullAddress{Addr: header.IPv6Loopback, Port: port}, header.IPv6ProtocolNumber)
	}
	if err != nil {
		r.Complete(true)
		return
	}
	defer server.Close()
	queue := new(waiter.Queue)
	endpoint, failure := r.CreateEndpoint(queue)
	if r.Complete(failure != nil); failure != nil {
		return
	}
	client := gonet.NewTCPConn(queue, endpoint)
	defer client.Close()
	carry := func(to, from *gonet.TCPConn) {
		if _, err := io.Copy(to, from); err != nil {
			endpoint.Abort()
			server.Close()
		}
		_ = to.CloseWrite() // it fails if the connection has ended already
	}
	var replying sync.WaitGroup
	replying.Go(func() { carry(client, server) })
	carry(server, client)
	replying.Wait()
}
