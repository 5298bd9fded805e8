package sandbox

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

func TestAFlowKeepsItsOwnerAfterTheOwnerHasGone(t *testing.T) {
	tr := newTracker(func(*event.Event) error { return nil }, nil)
	for _, r := range []ring.Record{
		{Type: ring.Fork, Process: 1},
		{Type: ring.Exec, Process: 2, Parent: 1, Path: "/bin/git"},
		{Type: ring.Fork, Process: 3, Parent: 2},
		{Type: ring.Exec, Process: 4, Parent: 3, Path: "/bin/nc", Rule: "denied"},
		{Type: ring.Exec, Process: 5, Parent: 3, Path: "/bin/curl"},
		{Type: ring.Socket, Process: 5, Op: "tcp", Path: "198.19.0.1", Num: 443, Num2: 4000},
		{Type: ring.Socket, Process: 2, Op: "tcp", Path: "198.19.0.2", Num: 443, Num2: 4000},
		{Type: ring.Exit, Process: 5},
		{Type: ring.Exit, Process: 2},
	} {
		if err := tr.handle(&r); err != nil {
			t.Fatal(err)
		}
	}
	for dst, want := range map[string][]uint64{"198.19.0.1:443": {5, 2}, "198.19.0.2:443": {2}, "198.19.0.1:80": nil} {
		var got []uint64
		for _, p := range tr.owners.find(flowOf("tcp", 4000, netip.MustParseAddrPort(dst))) {
			got = append(got, p.ID)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s is owned by %v, want %v", dst, got, want)
		}
	}
	if len(tr.live) != 0 || tr.bytes != 0 {
		t.Errorf("%d processes and %d bytes are left", len(tr.live), tr.bytes)
	}
}

func TestALyingKernelCannotGrowTheTableForEver(t *testing.T) {
	tr := newTracker(func(*event.Event) error { return nil }, nil)
	args := []string{strings.Repeat("x", ring.MaxArgsBytes)}
	for id := range uint64(maxTableBytes / ring.MaxArgsBytes) {
		if err := tr.handle(&ring.Record{Type: ring.Exec, Process: 2*id + 1, Parent: 2 * id, Args: args}); errors.Is(err, errTableFull) {
			return
		}
	}
	t.Fatal("the table took everything")
}

func FuzzTracker(f *testing.F) {
	f.Add([]byte{1, 1, 0, 2, 2, 1, 4, 2, 0, 14, 2, 0, 3, 2, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		tr := newTracker(func(e *event.Event) error {
			if e.Kind == "" || e.Process == nil || len(e.Process.Ancestors) > maxAncestors {
				t.Fatalf("bad event %+v", e)
			}
			return nil
		}, func() {})
		for ; len(data) >= 3; data = data[3:] {
			r := ring.Record{Type: ring.Fork + ring.Type(data[0]-1)%ring.TerminalWanted, Process: uint64(data[1]), Parent: uint64(data[2]), Op: "tcp"}
			if err := tr.handle(&r); err != nil || tr.bytes < 0 {
				t.Fatal(err, tr.bytes)
			}
		}
	})
}
