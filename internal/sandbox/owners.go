package sandbox

import (
	"net/netip"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// An owner is forgotten after between one and two times this many other sockets, or this
// many bytes of process details. The gateway asks for it at the flow's first packet.
const (
	ownerGeneration      = 1 << 16
	ownerGenerationBytes = 64 << 20
)

type flow struct {
	protocol string
	port     uint16
	dst      netip.AddrPort // for tcp only: one datagram socket talks to many
}

func flowOf(protocol string, port uint16, dst netip.AddrPort) flow {
	if protocol != "tcp" {
		dst = netip.AddrPort{}
	}
	return flow{protocol, port, dst}
}

// serverOf stands for the socket that serves a port.
func serverOf(protocol string, port uint16) flow {
	return flow{protocol: protocol + " server", port: port}
}

// owners remembers who uses each socket that can reach the wire.
type owners struct {
	mu         sync.Mutex
	young, old map[flow][]*event.Process
	bytes      int // an upper bound on what young keeps alive
	last       *lineage
}

func (o *owners) add(f flow, l *lineage) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.young == nil || len(o.young) >= ownerGeneration || o.bytes > ownerGenerationBytes {
		o.old, o.young, o.bytes, o.last = o.young, map[flow][]*event.Process{}, 0, nil
	}
	if l != o.last {
		o.bytes += l.bytes
	}
	o.young[f], o.last = l.chain, l
}

func (o *owners) find(f flow) []*event.Process {
	o.mu.Lock()
	defer o.mu.Unlock()
	if chain, ok := o.young[f]; ok {
		return chain
	}
	return o.old[f]
}
