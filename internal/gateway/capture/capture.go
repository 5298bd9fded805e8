// Package capture keeps the packets of a sandbox's wire, with the keys to its TLS,
// and exports them as pcapng.
//
// A TLS record can be decrypted only by one who has counted all the records before it.
// The ring therefore keeps and drops whole flows, and cuts a long flow at its end.
package capture

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"path/filepath"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Sizes, in bytes, and other limits.
const (
	DefaultRingSize = 8 << 20
	DefaultFullSize = 1 << 30
	minSize         = 64 << 10

	// maxUndecided is the payload that a flow may carry before the gateway says that it
	// reads it. It is more than the guest can send into the gateway's TCP window.
	maxUndecided = 640 << 10
	// waitingRoom is what a full capture holds of all such payloads together.
	waitingRoom = 16 << 20
	// maxFlows is how many flows are remembered, besides those that the gateway has open.
	maxFlows = 8192
	maxLabel = 256  // each string of a label
	maxKeys  = 4096 // the key log of one flow
)

// Options says what to keep.
type Options struct {
	Full     bool  // stream everything to disk, instead of keeping a ring in memory
	Size     int64 // bytes in the ring, or in the file if Full; 0 for the default
	Payloads bool  // keep the payload of flows that the gateway cannot read
	// OnLoss reports packets that a full capture lacks, or that Keep could not keep; packets is 0
	// if their number is not known. It is never called on the path of a packet or of Keep, nor after Close.
	OnLoss func(reason string, packets uint64)
}

// Flow describes a flow on the wire. For an ICMP echo, Guest's port is the identifier.
type Flow struct {
	Protocol      string // "tcp", "udp" or "icmp"
	Guest, Remote netip.AddrPort
	Conn          uint64 // as in events
	Host          string
	Process       *event.Process // may be nil
}

// Capture keeps the packets of one sandbox. The nil Capture keeps nothing.
type Capture struct {
	path     string
	payloads bool
	start    time.Time
	onLoss   func(string, uint64)
	keeper   keeper

	// flushing orders Flush and Close, and so the calls of onLoss. It is taken before mu.
	flushing sync.Mutex

	mu      sync.Mutex
	closed  bool
	clock   int64 // the time of the last record; no two have the same
	lastID  uint32
	flows   map[tuple]*flow // the newest flow of each tuple
	ring    ring
	journal *journal // nil unless the capture is full
}

// New returns a capture that is stored in dir, the sandbox's folder. It makes no file
// and takes no memory to speak of until there is a packet.
func New(dir string, options Options) *Capture {
	c := &Capture{path: filepath.Join(dir, fileName), payloads: options.Payloads, start: time.Now(), onLoss: options.OnLoss}
	size := max(cmp.Or(options.Size, DefaultRingSize), minSize)
	if options.Full {
		size = waitingRoom
		c.journal = &journal{path: c.path, room: max(cmp.Or(options.Size, DefaultFullSize), minSize)}
		c.journal.limit = c.journal.room
		c.journal.wake = func() { _ = c.Flush() } // failures go to OnLoss
	} else {
		c.keeper.size, c.keeper.after, c.ring.leaving = size, After, c.rescue
	}
	c.ring.init(size)
	return c
}

func (c *Capture) now() int64 {
	c.clock = max(c.clock+1, c.wall())
	return c.clock
}

// wall is the time in nanoseconds since 1970. It does not jump when the host's clock is set.
func (c *Capture) wall() int64 { return c.start.UnixNano() + int64(time.Since(c.start)) }

// Packet records the IP packet that parts make up. It does not keep parts.
func (c *Capture) Packet(fromGuest bool, parts ...[]byte) {
	if c == nil {
		return
	}
	var buffer [maxHeaders]byte
	n, size := 0, 0
	for _, part := range parts {
		n += copy(buffer[n:], part)
		size += len(part)
	}
	if size == 0 || size > maxData {
		return // no link carries it
	}
	p := parse(buffer[:n], fromGuest)

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return
	}
	f := c.flows[p.tuple]
	if f == nil || f.closed && p.opens {
		f = c.newFlow(p.tuple)
	}
	c.touch(f)
	h := head{kind: kindPacket, fromGuest: fromGuest, headers: uint8(p.headers), flow: f.id, size: uint32(size), length: uint32(size), time: c.now()}
	if f.state == undecided {
		if f.undecided += size - p.headers; f.undecided > maxUndecided {
			c.conceal(f)
		}
	}
	switch {
	case f.sealed:
		c.keep(f, h.stripped(), parts...)
	case c.journal == nil:
		if f.state == opaque {
			h = h.stripped()
		}
		c.keep(f, h, parts...)
	case f.state == readable:
		c.journal.write(h, parts...)
	default:
		c.journal.write(h.stripped(), parts...)
		if size > p.headers {
			h.kind = kindPayload
			if f.state == opaque || !c.ring.add(f, h, parts...) {
				f.missed++
			}
		}
	}
}

// keep stores a record that needs no decision on its payload.
func (c *Capture) keep(f *flow, h head, parts ...[]byte) {
	if c.journal != nil {
		c.journal.write(h, parts...)
	} else if !c.ring.add(f, h, parts...) && h.kind == kindPacket {
		f.missed++
	}
}

func (c *Capture) newFlow(t tuple) *flow {
	if c.flows == nil {
		c.flows = make(map[tuple]*flow)
	}
	c.lastID++
	f := &flow{id: c.lastID, tuple: t}
	if c.payloads {
		f.state = readable
	}
	c.flows[t] = f
	c.touch(f)
	f.label, _ = json.Marshal(t.label()) // it has only strings and numbers
	if c.journal != nil {
		c.journal.write(c.note(kindLabel, f, f.label), f.label)
	}
	return f
}

// touch makes f the most recent flow, and forgets the least recent if there are too many.
func (c *Capture) touch(f *flow) {
	if old := c.ring.touch(f); old != nil && !old.open {
		c.forget(old)
	}
}

func (c *Capture) forget(f *flow) {
	if c.flows[f.tuple] == f {
		delete(c.flows, f.tuple)
	}
}

func (c *Capture) note(kind byte, f *flow, data []byte) head {
	return head{kind: kind, flow: f.id, length: uint32(len(data)), time: c.now()}
}

// conceal gives up the payloads of a flow that the gateway does not read.
func (c *Capture) conceal(f *flow) {
	f.state = opaque
	if c.journal != nil {
		c.ring.drop(f)
	} else if f.undecided > 0 {
		c.ring.strip(f)
	}
}

// Stream is one flow of a Capture. The nil Stream does nothing.
type Stream struct {
	c *Capture
	f *flow
}

// Open labels a flow, whose first packets may have come already.
func (c *Capture) Open(details Flow) *Stream {
	if c == nil {
		return nil
	}
	t := tupleOf(details)
	l := t.label()
	l.Conn, l.Host = details.Conn, clip(details.Host)
	if p := details.Process; p != nil {
		l.Process, l.PID, l.Name, l.Exe = p.ID, p.PID, clip(p.Name), clip(p.Exe)
	}
	text, _ := json.Marshal(l) // it has only strings and numbers

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	// Several datagrams of one socket may have come before the first is opened, so they share a flow.
	f := c.flows[t]
	if f == nil || t.protocol == protocolTCP && (f.open || f.closed) {
		f = c.newFlow(t)
	}
	f.label, f.open, f.closed = text, true, false
	if c.journal != nil {
		c.journal.write(c.note(kindLabel, f, text), text)
	}
	return &Stream{c, f}
}

func clip(s string) string { return s[:min(len(s), maxLabel)] }

// Readable says that the gateway reads this flow, so that its payload is kept, from its start.
func (s *Stream) Readable() {
	if s == nil {
		return
	}
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	s.reveal()
}

// Seal says that the rest of a readable flow passes unread, so that only its headers are kept.
func (s *Stream) Seal() {
	if s == nil {
		return
	}
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	s.f.sealed = !s.c.payloads
}

func (s *Stream) reveal() {
	c, f := s.c, s.f
	if c.closed || f.state == readable {
		return
	}
	f.state = readable
	if c.journal != nil {
		for h, data := range records(c.ring.bytes(nil, f)) {
			c.journal.write(h, data)
		}
		c.journal.lack(f.missed + f.dropped)
		c.ring.drop(f)
	}
}

// Write takes lines of a TLS key log, which make the flow readable. It never fails,
// since that would fail the handshake.
func (s *Stream) Write(p []byte) (int, error) {
	if s == nil {
		return len(p), nil
	}
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	s.reveal()
	if s.f.keys += len(p); !s.c.closed && s.f.keys <= maxKeys {
		s.c.keep(s.f, s.c.note(kindKeys, s.f, p), p)
	}
	return len(p), nil
}

// Close says that the gateway is done with the flow. Its last packets may still follow.
func (s *Stream) Close() {
	if s == nil {
		return
	}
	c, f := s.c, s.f
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return
	}
	f.open, f.closed = false, true
	if f.state == undecided {
		c.conceal(f)
	}
	if f.next == nil {
		c.forget(f)
	}
}

// Flush stores what has been captured so far, without waiting for the disk.
func (c *Capture) Flush() error { return c.flush(false) }

// Close stores what has been captured and ends the capture. It may be called again.
// What a full capture could not store goes to OnLoss, and is no error here or in Flush.
func (c *Capture) Close() error { return c.flush(true) }

func (c *Capture) flush(last bool) error {
	if c == nil {
		return nil
	}
	c.flushing.Lock()
	defer c.flushing.Unlock()
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return nil
	}
	c.closed = last
	if c.journal == nil {
		c.mu.Unlock()
		c.saveWindows(last)
		_, err := c.saveRing(c.path, nil, last)
		return err
	}
	losses := c.journal.flush(last)
	c.mu.Unlock()
	for _, l := range losses {
		c.report(l.reason, l.packets)
	}
	return nil
}

// report needs flushing held, and mu not.
func (c *Capture) report(reason string, packets uint64) {
	if c.onLoss != nil {
		c.onLoss(reason, packets)
	}
}
