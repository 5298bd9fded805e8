package acks

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

type segment struct {
	ack    uint32
	window uint16
	flags  header.TCPFlags
	data   string
}

// pass sends an open flow's segments, and returns the acknowledgement numbers that reach
// the wire at once, and those that come later.
func pass(t *testing.T, segments ...segment) (now, later []uint32) {
	synctest.Test(t, func(*testing.T) {
		wire := channel.New(64, 1500, "")
		l := Delay(wire)
		defer l.Close()
		take := func() (acks []uint32) {
			for pkt := wire.Read(); pkt != nil; pkt = wire.Read() {
				acks = append(acks, header.TCP(pkt.TransportHeader().Slice()).AckNumber())
				pkt.DecRef()
			}
			return acks
		}
		for _, s := range append([]segment{{flags: header.TCPFlagSyn}, {ack: 1, window: 40000}}, segments...) {
			pkt := stack.NewPacketBuffer(stack.PacketBufferOptions{ReserveHeaderBytes: 40, Payload: buffer.MakeWithData([]byte(s.data))})
			pkt.NetworkProtocolNumber, pkt.TransportProtocolNumber = header.IPv4ProtocolNumber, header.TCPProtocolNumber
			if s.flags == 0 {
				s.flags = header.TCPFlagAck
			}
			header.TCP(pkt.TransportHeader().Push(20)).Encode(&header.TCPFields{SrcPort: 1, DstPort: 2, AckNum: s.ack, DataOffset: 20, Flags: s.flags, WindowSize: s.window})
			header.IPv4(pkt.NetworkHeader().Push(20)).Encode(&header.IPv4Fields{})
			var list stack.PacketBufferList
			list.PushBack(pkt)
			_, _ = l.WritePackets(list)
			list.Reset()
		}
		now = take()[2:] // the handshake never waits
		time.Sleep(2 * delay)
		later = take()
	})
	return now, later
}

func TestWhatWaits(t *testing.T) {
	const open = 40000
	for name, c := range map[string]struct {
		segments   []segment
		now, later []uint32
	}{
		"a small one":        {[]segment{{ack: 10, window: open}, {ack: 20, window: open}}, nil, []uint32{20}},
		"overtaken by data":  {[]segment{{ack: 10, window: open}, {ack: 10, window: open, data: "x"}}, []uint32{10}, nil},
		"a close":            {[]segment{{ack: 10, window: open, flags: header.TCPFlagAck | header.TCPFlagFin}}, []uint32{10}, nil},
		"a duplicate":        {[]segment{{ack: 10, window: open}, {ack: 10, window: open}}, []uint32{10}, nil},
		"many segments":      {[]segment{{ack: 2, window: open}, {ack: 3, window: open}, {ack: 4, window: open}, {ack: 5, window: open}}, []uint32{5}, nil},
		"a window reopening": {[]segment{{ack: open, window: 0}, {ack: open, window: 1000}, {ack: open, window: open}}, []uint32{open, open}, nil},
	} {
		if now, later := pass(t, c.segments...); !slices.Equal(now, c.now) || !slices.Equal(later, c.later) {
			t.Errorf("%s: %v at once and %v later, want %v and %v", name, now, later, c.now, c.later)
		}
	}
}
