package capture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

var (
	update = flag.Bool("update", false, "write the fixtures of the current version, if they are missing")
	guest  = netip.MustParseAddr("198.18.0.2")
	remote = netip.MustParseAddrPort("198.19.0.1:443")
	curl   = &event.Process{ID: 3, PID: 7, Name: "curl", Exe: "/usr/bin/curl"}
)

const syn, ack = 0x02, 0x10

func tcpFlow(port uint16) Flow {
	return Flow{Protocol: "tcp", Guest: netip.AddrPortFrom(guest, port), Remote: remote, Conn: uint64(port), Host: "api.example.test", Process: curl}
}

// headersOf makes the headers of a packet of f, with only the fields that the capture reads.
func headersOf(f Flow, fromGuest bool, flags byte) []byte {
	src, dst := f.Guest, f.Remote
	if !fromGuest {
		src, dst = dst, src
	}
	protocol := map[string]byte{"tcp": protocolTCP, "udp": protocolUDP}[f.Protocol]
	b := []byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0}
	if src.Addr().Is6() {
		b = []byte{0x60, 0, 0, 0, 0, 0, protocol, 64}
	}
	b = slices.Concat(b, src.Addr().AsSlice(), dst.Addr().AsSlice())
	b = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(b, src.Port()), dst.Port())
	if f.Protocol == "udp" {
		return append(b, 0, 0, 0, 0)
	}
	return append(b, 0, 0, 0, 0, 0, 0, 0, 0, 5<<4, flags, 0, 0, 0, 0, 0, 0)
}

type rig struct {
	*Capture
	t   testing.TB
	dir string

	lossMu sync.Mutex
	losses []loss
}

func newRig(t testing.TB, options Options) *rig {
	r := &rig{t: t, dir: t.TempDir()}
	options.OnLoss = func(reason string, packets uint64) {
		r.lossMu.Lock()
		defer r.lossMu.Unlock()
		r.losses = append(r.losses, loss{reason, packets})
	}
	r.Capture = New(r.dir, options)
	t.Cleanup(func() { r.Close() })
	return r
}

func eachMode(t *testing.T, options Options, body func(t *testing.T, r *rig)) {
	for name, full := range map[string]bool{"ring": false, "full": true} {
		options.Full = full
		t.Run(name, func(t *testing.T) { body(t, newRig(t, options)) })
	}
}

func (r *rig) connect(f Flow) *Stream {
	r.Packet(true, headersOf(f, true, syn))
	return r.Open(f)
}

func (r *rig) send(f Flow, fromGuest bool, payload string) {
	r.Packet(fromGuest, headersOf(f, fromGuest, ack), []byte(payload))
}

func (r *rig) stored() []byte {
	r.t.Helper()
	err := r.Flush()
	content, readErr := os.ReadFile(r.path)
	if err = errors.Join(err, readErr); err != nil {
		r.t.Fatal(err)
	}
	return content
}

// block is a packet or a key log of an export.
type block struct {
	keys, data, comment string
	size                int
}

func (r *rig) export(filter Filter) ([]block, Report) {
	r.t.Helper()
	var out bytes.Buffer
	report, err := export(&out, bytes.NewReader(r.stored()), filter)
	if err != nil {
		r.t.Fatal(err)
	}
	return blocksOf(r.t, out.Bytes()), report
}

func blocksOf(t testing.TB, b []byte) (blocks []block) {
	word := func(at int) int { return int(binary.LittleEndian.Uint32(b[at:])) }
	for ; len(b) > 0; b = b[word(4):] {
		if word(4)%4 != 0 || word(word(4)-4) != word(4) {
			t.Fatalf("a block has the lengths %d and %d", word(4), word(word(4)-4))
		}
		switch word(0) {
		case blockSecrets:
			blocks = append(blocks, block{keys: string(b[16:][:word(12)])})
		case blockPacket:
			option := 28 + (word(20)+3)&^3
			blocks = append(blocks, block{data: string(b[28:][:word(20)]), size: word(24), comment: string(b[option+4:][:word(option)>>16])})
		}
	}
	return blocks
}

// story lists the keys and the payloads of IPv4 TCP packets, with a ? for one that is left out.
func story(blocks []block) string {
	var words []string
	for _, b := range blocks {
		if b.keys != "" {
			words = append(words, "<"+b.keys+">")
		} else if b.size > len(b.data) {
			words = append(words, "?")
		} else if len(b.data) > 40 {
			words = append(words, b.data[40:])
		}
	}
	return strings.Join(words, " ")
}

func (r *rig) twoFlows() {
	read, unread := tcpFlow(1), tcpFlow(2)
	unread.Host, unread.Process = "db.other.test", &event.Process{PID: 9, Name: "ps\x1b[2J\nql", Exe: "/bin/psql"}
	a, b := r.connect(read), r.connect(unread)
	r.send(read, true, "hello")
	r.send(unread, true, "private-1")
	r.send(read, true, "again")
	_, _ = io.WriteString(a, "key")
	r.send(unread, false, "private-2")
	r.send(read, false, "answer")
	a.Close()
	b.Close()
	r.send(unread, true, "private-3")
}
