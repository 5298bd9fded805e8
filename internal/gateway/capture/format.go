package capture

import (
	"encoding/binary"
	"iter"
)

// The stored form is a preamble and then records, each a head and its data.
// docs/capture.md describes it.
const (
	fileName = "capture"
	magic    = "zariba capture\n" // then one byte each for the version and the mode
	version  = 1
	modeRing = 'r' // records are grouped by flow
	modeFull = 'f' // records are in the order of time

	headSize = 24
	maxData  = 1 << 17
)

// The kinds of record.
const (
	kindLabel   = 1 // a label as JSON; it replaces the flow's earlier one
	kindPacket  = 2
	kindPayload = 3 // the whole of the earlier packet that has the same time
	kindKeys    = 4 // lines of a TLS key log
	kindNotice  = 5 // a sentence on what the capture lacks
	kindEnd     = 6 // the capture was closed
)

func preamble(mode byte) []byte { return append([]byte(magic), version, mode) }

type head struct {
	kind      byte
	fromGuest bool
	headers   uint8 // of a packet, the bytes before its payload
	flow      uint32
	size      uint32 // of a packet on the wire
	length    uint32 // of the data that follows
	time      int64  // nanoseconds since 1970
}

func (h head) encode() (b [headSize]byte) {
	b[0], b[2] = h.kind, h.headers
	if h.fromGuest {
		b[1] = 1
	}
	binary.LittleEndian.PutUint32(b[4:], h.flow)
	binary.LittleEndian.PutUint32(b[8:], h.size)
	binary.LittleEndian.PutUint32(b[12:], h.length)
	binary.LittleEndian.PutUint64(b[16:], uint64(h.time))
	return b
}

func decodeHead(b []byte) head {
	return head{
		kind: b[0], fromGuest: b[1] == 1, headers: b[2],
		flow: binary.LittleEndian.Uint32(b[4:]), size: binary.LittleEndian.Uint32(b[8:]),
		length: binary.LittleEndian.Uint32(b[12:]), time: int64(binary.LittleEndian.Uint64(b[16:])),
	}
}

// stripped returns the head of the same record without a packet's payload.
func (h head) stripped() head {
	if h.kind == kindPacket {
		h.length = uint32(h.headers)
	}
	return h
}

// appendRecord appends h and as much of parts as it says.
func appendRecord(b []byte, h head, parts ...[]byte) []byte {
	encoded := h.encode()
	b = append(b, encoded[:]...)
	left := int(h.length)
	for _, part := range parts {
		n := min(left, len(part))
		b, left = append(b, part[:n]...), left-n
	}
	return b
}

func appendNotice(b []byte, text string) []byte {
	return appendRecord(b, head{kind: kindNotice, length: uint32(len(text))}, []byte(text))
}

// records walks whole records that this process has made.
func records(b []byte) iter.Seq2[head, []byte] {
	return func(yield func(head, []byte) bool) {
		for len(b) > 0 {
			h := decodeHead(b)
			end := headSize + int(h.length)
			if !yield(h, b[headSize:end]) {
				return
			}
			b = b[end:]
		}
	}
}

// label says whose a flow is. Host, Name and Exe come from the sandbox.
type label struct {
	Protocol  string `json:"protocol"`
	Addr      string `json:"addr"`
	Port      uint16 `json:"port,omitempty"`
	GuestPort uint16 `json:"guest_port,omitempty"`
	Conn      uint64 `json:"conn,omitempty"`
	Host      string `json:"host,omitempty"`
	Process   uint64 `json:"process,omitempty"`
	PID       int32  `json:"pid,omitempty"`
	Name      string `json:"name,omitempty"`
	Exe       string `json:"exe,omitempty"`
}
