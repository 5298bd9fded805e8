package capture

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestOnlyReadableFlowsKeepPayloads(t *testing.T) {
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		r.twoFlows()
		pending := tcpFlow(3)
		r.connect(pending)
		r.send(pending, true, "private-4")
		blocks, _ := r.export(Filter{})
		if got, want := story(blocks), "<key> hello ? again ? answer ? ?"; got != want || bytes.Contains(r.stored(), []byte("private")) {
			t.Errorf("got %q, want %q and no other payload on disk", got, want)
		}
		want := []string{
			"process=curl pid=7 id=3 exe=/usr/bin/curl conn=1 remote=api.example.test:443",
			`process='ps\x1b[2J\nql' pid=9 id=0 exe=/bin/psql conn=2 remote=db.other.test:443`,
		}
		if got := []string{blocks[1].comment, blocks[2].comment}; !slices.Equal(got, want) {
			t.Errorf("the SYNs have the comments %q", got)
		}
		if info, err := os.Stat(r.path); err != nil || info.Mode() != 0o600 {
			t.Errorf("the file: %v, %v", info, err)
		}
	})
	eachMode(t, Options{Payloads: true}, func(t *testing.T, r *rig) {
		r.twoFlows()
		if blocks, _ := r.export(Filter{}); story(blocks) != "<key> hello private-1 again private-2 answer private-3" {
			t.Errorf("got %q", story(blocks))
		}
	})
}

func TestFilters(t *testing.T) {
	const first, second = "<key> hello again answer", "? ? ?"
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		r.twoFlows()
		last := time.Unix(0, r.clock)
		for _, c := range []struct {
			filter Filter
			want   string
		}{
			{Filter{Hosts: []string{"*.example.test"}}, first},
			{Filter{Hosts: []string{"absent.test", "db.other.test"}}, second},
			{Filter{Hosts: []string{"198.19.0.1"}, Ports: []uint16{1}}, first},
			{Filter{Ports: []uint16{443}, Conns: []uint64{2}}, second},
			{Filter{Processes: []string{"psql"}, Protocols: []string{"tcp"}}, second},
			{Filter{Processes: []string{"7"}}, first},
			{Filter{Protocols: []string{"udp"}}, ""},
			{Filter{Since: last}, second},
			{Filter{Until: last.Add(-1), Conns: []uint64{2}}, "? ?"},
		} {
			if blocks, _ := r.export(c.filter); story(blocks) != c.want {
				t.Errorf("%+v: got %q, want %q", c.filter, story(blocks), c.want)
			}
		}
	})
}

func TestAReusedPortIsANewFlow(t *testing.T) {
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		f := tcpFlow(1)
		s := r.connect(f)
		s.Readable()
		r.Packet(true, headersOf(f, true, syn)) // a stray one does not end the flow
		r.send(f, true, "read")
		s.Close()
		r.connect(f)
		r.send(f, true, "private")
		if blocks, report := r.export(Filter{}); story(blocks) != "read ?" || report.Flows != 2 {
			t.Errorf("got %q in %d flows", story(blocks), report.Flows)
		}
	})
}

func TestDatagramsAndTheErrorsThatQuoteThem(t *testing.T) {
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		query := Flow{Protocol: "udp", Guest: netip.MustParseAddrPort("[fd00::2]:5"), Remote: netip.MustParseAddrPort("[fd00::1]:53"), Process: curl}
		r.send(query, true, "query-1")
		r.send(query, true, "query-2")
		for range 2 {
			s := r.Open(query)
			s.Readable()
			r.send(query, false, "reply")
			s.Close()
		}
		other := tcpFlow(6)
		other.Protocol = "udp"
		r.send(other, true, "private")
		r.Open(other).Close()
		unreachable := append(headersOf(other, false, 0)[:20], 3, 3, 0, 0, 0, 0, 0, 0)
		unreachable[9] = protocolICMP
		r.Packet(false, unreachable, headersOf(other, true, 0), []byte("private"))

		stored := r.stored()
		_, report := r.export(Filter{Processes: []string{"curl"}})
		if report.Flows != 2 || report.Packets != 6 || bytes.Contains(stored, []byte("private")) || bytes.Count(stored, []byte("query-")) != 2 {
			t.Errorf("got %+v from %q", report, stored)
		}
	})
}

// Whatever the ring drops, a TLS flow in it has its keys and an unbroken start.
func TestTheRingKeepsWhatCanBeDecrypted(t *testing.T) {
	const size = 256 << 10
	for seed := range uint64(10) {
		random := rand.New(rand.NewPCG(seed, 0))
		r := newRig(t, Options{Size: size})
		var sent []int
		for step := range 2000 {
			if step == 0 || step == 1999 || random.IntN(20) == 0 {
				_, _ = fmt.Fprint(r.connect(tcpFlow(uint16(len(sent)+1))), len(sent))
				sent = append(sent, 0)
			}
			i := max(0, len(sent)-1-random.IntN(8))
			r.send(tcpFlow(uint16(i+1)), true, fmt.Sprintf("%d %d %s", i, sent[i], make([]byte, random.IntN(9000))))
			sent[i]++
		}
		blocks, report := r.export(Filter{})
		next := make(map[string]int)
		for _, b := range blocks {
			if b.keys != "" {
				next[b.keys] = 0
			} else if len(b.data) > 40 {
				words := strings.Fields(b.data[40:])
				if n, ok := next[words[0]]; !ok || words[1] != fmt.Sprint(n) {
					t.Fatalf("seed %d: flow %s has packet %s where %d is due; has keys: %v", seed, words[0], words[1], n, ok)
				}
				next[words[0]]++
			}
		}
		if _, ok := next[fmt.Sprint(len(sent)-1)]; !ok || len(r.stored()) > size || len(r.stored()) < size/2 || len(report.Notices) == 0 {
			t.Errorf("seed %d: has the newest flow: %v; %d bytes; %+v", seed, ok, len(r.stored()), report)
		}
	}
}

func TestADownloadLeavesRoomForOtherFlows(t *testing.T) {
	r := newRig(t, Options{Size: 1 << 20})
	r.twoFlows()
	bulk := tcpFlow(3)
	r.connect(bulk).Readable()
	for range 100 {
		r.send(bulk, false, strings.Repeat("x", 60000))
	}
	blocks, report := r.export(Filter{})
	if got := story(blocks); !strings.HasPrefix(got, "<key> hello") || strings.Count(got, "x") != 4*60000 || !strings.Contains(report.Notices[0], "96 packets left out") {
		t.Errorf("got %.50q, %+v", got, report)
	}
}

func TestFlowsAreBounded(t *testing.T) {
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		lasting := tcpFlow(1)
		s := r.connect(lasting)
		s.Readable()
		for port := range uint16(2 * maxFlows) {
			r.Packet(true, headersOf(tcpFlow(port+2), true, syn))
		}
		r.send(lasting, true, "still-read")
		if blocks, _ := r.export(Filter{Conns: []uint64{1}}); len(r.flows) > maxFlows+1 || story(blocks) != "still-read" {
			t.Errorf("%d flows; the open one has %q", len(r.flows), story(blocks))
		}
	})
}

func TestAPacketAllocatesNothing(t *testing.T) {
	eachMode(t, Options{Size: 64 << 20}, func(t *testing.T, r *rig) {
		f := tcpFlow(1)
		r.connect(f).Readable()
		headers, payload := headersOf(f, true, ack), make([]byte, 100)
		if n := testing.AllocsPerRun(1000, func() { r.Packet(true, headers, payload) }); n != 0 {
			t.Errorf("%v allocations a packet", n)
		}
	})
}

func TestNoPacketsMakeNoFile(t *testing.T) {
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		if err := r.Close(); err != nil {
			t.Fatal(err)
		}
		r.twoFlows()
		if _, err := Export(io.Discard, r.dir, Filter{}); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("got %v", err)
		}
	})
	off := &rig{}
	off.twoFlows()
	if err := errors.Join(off.Flush(), off.Close()); err != nil {
		t.Error(err)
	}
}

func TestAFullCaptureReportsEachLoss(t *testing.T) {
	const packets = 21
	for _, c := range []struct {
		name, want string
		size       int64
		prepare    func(*rig)
	}{
		{"limit", "reached its limit of 200000 bytes", 200000, func(*rig) {}},
		{"failure", "cannot be written", 0, func(r *rig) { _ = os.Remove(r.dir) }},
		{"late", "only the headers", 0, func(*rig) {}},
		{"none", "", 0, func(*rig) {}},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newRig(t, Options{Full: true, Size: c.size})
			c.prepare(r)
			s := r.connect(tcpFlow(1))
			if c.name != "late" {
				s.Readable()
			}
			for range packets - 1 {
				r.send(tcpFlow(1), true, strings.Repeat("x", 60000))
			}
			s.Readable()
			if err := r.Close(); err != nil {
				t.Fatal(err)
			}
			var lost uint64
			for _, l := range r.losses {
				if lost += l.packets; c.want == "" || !strings.Contains(l.reason, c.want) {
					t.Errorf("reported %q", l.reason)
				}
			}
			if c.name != "failure" {
				blocks, report := r.export(Filter{})
				lost += uint64(len(blocks) - strings.Count(story(blocks), "?"))
				if !report.Closed || len(report.Notices) != min(1, len(c.want)) || c.size > 0 && len(r.stored()) > int(c.size) {
					t.Errorf("%+v in %d bytes", report, len(r.stored()))
				}
			}
			if lost != packets {
				t.Errorf("%d of %d packets are whole or reported: %v", lost, packets, r.losses)
			}
		})
	}
}

func TestFixtures(t *testing.T) {
	eachMode(t, Options{}, func(t *testing.T, r *rig) {
		path := fmt.Sprintf("testdata/v%d-%s", version, t.Name()[len("TestFixtures/"):])
		content, err := os.ReadFile(path)
		if *update && err != nil {
			r.twoFlows()
			r.Close()
			content = r.stored()
			err = os.WriteFile(path, content, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
		var out bytes.Buffer
		for size := len(magic) + 2; size <= len(content); size++ { // a crash may cut it anywhere
			out.Reset()
			if report, err := export(&out, bytes.NewReader(content[:size]), Filter{}); err != nil || report.Closed != (size == len(content)) || report.Notices != nil {
				t.Fatalf("at %d bytes: %+v, %v", size, report, err)
			}
		}
		if got := story(blocksOf(t, out.Bytes())); got != "<key> hello ? again ? answer ?" {
			t.Errorf("got %q", got)
		}
		if report, err := export(&out, bytes.NewReader(append(content, make([]byte, 100)...)), Filter{}); err != nil || !strings.Contains(report.Notices[0], "damaged") {
			t.Errorf("with a damaged end: %+v, %v", report, err)
		}
		content[len(magic)]++
		if _, err := export(&out, bytes.NewReader(content), Filter{}); err == nil || !strings.Contains(err.Error(), "later release") {
			t.Errorf("a later version gives %v", err)
		}
	})
}

func TestATunnelKeepsOnlyItsHeaders(t *testing.T) {
	for _, payloads := range []bool{false, true} {
		eachMode(t, Options{Payloads: payloads}, func(t *testing.T, r *rig) {
			f := tcpFlow(1)
			s := r.connect(f)
			s.Readable()
			r.send(f, true, "handshake")
			s.Seal()
			r.send(f, true, "private")
			if blocks, _ := r.export(Filter{}); !bytes.Contains(r.stored(), []byte("handshake")) || bytes.Contains(r.stored(), []byte("private")) != payloads {
				t.Errorf("got %q", story(blocks))
			}
		})
	}
}
