// Package acks delays and merges TCP acknowledgements, at both ends of the wire.
//
// gVisor's stack acknowledges every segment at once, and announces every segment's worth of
// new window. On the wire each such packet wakes another process, which costs more than
// handling the data does. Most of them are overtaken by a reply, or can wait for the next.
package acks

import (
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/nested"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

const (
	// delay is far below the 200 ms after which a sender retransmits.
	delay = 5 * time.Millisecond
	// An acknowledgement goes at once when it frees this much of the sender's buffer,
	// opens this much window, or stands for this many segments, of the ten
	// that a new flow may have in flight.
	maxAcked    = 128 << 10
	maxOpened   = 1 << 20
	maxSegments = 4
	// slots is how many flows are remembered. Any other has its packets sent as they come.
	slots = 512
)

type flowKey struct {
	from, to         tcpip.Address
	fromPort, toPort uint16
}

// mark is what a segment tells the other end.
type mark struct{ ack, window uint32 }

type flow struct {
	key        flowKey
	scale      int
	widest     uint32 // window
	sent, seen mark
	opening    bool // the handshake's last packet is yet to go
	held       *stack.PacketBuffer
	segments   int // acknowledged by held
}

// Link is a link whose bare acknowledgements may wait.
type Link struct {
	nested.Endpoint

	// mu is held while writing, so that a late acknowledgement never follows a newer one.
	mu     sync.Mutex
	flows  [slots]*flow
	timer  *time.Timer
	armed  bool
	closed bool
}

// Delay wraps link.
func Delay(link stack.LinkEndpoint) *Link {
	l := new(Link)
	l.Init(link, l)
	return l
}

// WritePackets implements stack.LinkEndpoint.
func (l *Link) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if all := packets.AsSlice(); len(all) == 1 && l.hold(all[0]) {
		return 1, nil
	} else if len(all) > 1 {
		l.flush()
	}
	return l.Endpoint.WritePackets(packets)
}

// hold keeps pkt if it can wait. Otherwise it notes that pkt is about to be sent.
func (l *Link) hold(pkt *stack.PacketBuffer) bool {
	tcp := header.TCP(pkt.TransportHeader().Slice())
	if pkt.TransportProtocolNumber != header.TCPProtocolNumber || len(tcp) < header.TCPMinimumSize || l.closed {
		return false
	}
	ip := pkt.Network()
	key := flowKey{ip.SourceAddress(), ip.DestinationAddress(), tcp.SourcePort(), tcp.DestinationPort()}
	slot := &l.flows[(key.fromPort^key.toPort)%slots]
	if tcp.Flags().Contains(header.TCPFlagSyn) {
		l.release(*slot)
		*slot = &flow{key: key, scale: max(0, header.ParseSynOptions(tcp.Options(), false).WS), opening: true}
		return false
	}
	f := *slot
	if f == nil || f.key != key {
		return false
	}
	now := mark{tcp.AckNumber(), uint32(tcp.WindowSize()) << f.scale}
	bare := tcp.Flags() == header.TCPFlagAck && pkt.Data().Size() == 0 && len(tcp.ParsedOptions().SACKBlocks) == 0
	wait := f.canWait(now) && bare
	f.drop() // pkt says all that it did
	if !wait {
		f.sent, f.segments, f.opening = now, 0, false
		return false
	}
	f.held = pkt.IncRef()
	if l.timer == nil {
		l.timer = time.AfterFunc(delay, l.expire)
	} else if !l.armed {
		l.timer.Reset(delay)
	}
	l.armed = true
	return true
}

// canWait takes note of a segment, and reports whether the other end can do without it for now.
func (f *flow) canWait(now mark) bool {
	repeated := now == f.seen // which signals a loss, or answers a probe
	if now.ack != f.seen.ack {
		f.segments++
	}
	f.seen, f.widest = now, max(f.widest, now.window)
	// These wrap around with the sequence numbers.
	acked, opened := int32(now.ack-f.sent.ack), int32(now.ack+now.window-f.sent.ack-f.sent.window)
	half := int32(f.widest / 2)
	return !f.opening && !repeated && f.segments < maxSegments && acked >= 0 && acked < min(maxAcked, half) && opened < min(maxOpened, half)
}

func (f *flow) drop() {
	if f.held != nil {
		f.held.DecRef()
		f.held = nil
	}
}

// release sends what f holds. It needs l.mu.
func (l *Link) release(f *flow) {
	if f == nil || f.held == nil {
		return
	}
	var one stack.PacketBufferList
	one.PushBack(f.held)
	_, _ = l.Endpoint.WritePackets(one) // TCP makes up for a lost acknowledgement
	f.sent, f.segments = f.seen, 0
	f.drop()
}

func (l *Link) flush() {
	for _, f := range &l.flows {
		l.release(f)
	}
}

func (l *Link) expire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.armed = false
	l.flush()
}

// Close implements stack.LinkEndpoint.
func (l *Link) Close() {
	l.Endpoint.Close() // first, as that ends a write that waits with mu held
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed = true; l.timer != nil {
		l.timer.Stop()
	}
	l.flush()
}
