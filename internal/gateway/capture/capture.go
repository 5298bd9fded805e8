// Package capture keeps the packets of a sandbox's wire, with the keys to its TLS,
// and exports them as pcapng.
package capture

import (
	"net/netip"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Options says what to keep.
type Options struct {
	Full     bool  // stream everything to disk, instead of keeping a ring in memory
	Size     int64 // bytes in the ring, or in the file if Full; 0 for the default
	Payloads bool  // keep the payload of flows that the gateway cannot read
	// OnLoss reports packets that a full capture lacks; packets is 0 if their number
	// is not known. It is never called on the path of a packet, nor after Close.
	OnLoss func(reason string, packets uint64)
}

// Flow describes a flow on the wire.
type Flow struct {
	Protocol      string // "tcp", "udp" or "icmp"
	Guest, Remote netip.AddrPort
	Conn          uint64 // as in events
	Host          string
	Process       *event.Process // may be nil
}

// Capture keeps the packets of one sandbox. The nil Capture keeps nothing.
type Capture struct{}

// Stream is one flow of a Capture. The nil Stream does nothing.
type Stream struct{}

// New returns a capture that is stored in dir, the sandbox's folder.
func New(dir string, options Options) *Capture { return nil }

// Packet records the IP packet that parts make up. It does not keep parts.
func (c *Capture) Packet(fromGuest bool, parts ...[]byte) {}

// Open labels a flow.
func (c *Capture) Open(flow Flow) *Stream { return nil }

// Flush stores what has been captured so far.
func (c *Capture) Flush() error { return nil }

// Close stores what has been captured and ends the capture.
func (c *Capture) Close() error { return nil }

// Readable says that the gateway reads this flow.
func (s *Stream) Readable() {}

// Write takes lines of a TLS key log.
func (s *Stream) Write(p []byte) (int, error) { return len(p), nil }

// Close says that the gateway is done with the flow.
func (s *Stream) Close() {}
