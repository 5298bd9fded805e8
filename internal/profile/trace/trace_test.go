package trace

import (
	"os"
	"strings"
	"testing"
)

func TestAFloodInASharedFolderLeavesRoomForTheSystem(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir)
	w.Begin(&Layout{Dir: "/w"})
	for long := "/" + strings.Repeat("a", 4000); w.shared <= maxBytes; {
		w.Lookup(long, true, true)
	}
	w.Lookup("/usr/\xff", false, false)
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	got, err := Read(dir)
	if err != nil {
		t.Fatal(err)
	}
	if follow, ok := got.Lookups["/usr/\xff"]; !ok || follow || got.Dir != "/w" || !got.HasSystem || got.HasShared {
		t.Errorf("%v %v %+v", ok, follow, got.Layout)
	}
	info, _ := os.Stat(w.path)
	if err := os.Truncate(w.path, info.Size()-2); err != nil {
		t.Fatal(err)
	}
	if got, err := Read(dir); err != nil || got.HasSystem {
		t.Error("a trace that was cut short counts as whole", err)
	}
}

func FuzzTrace(f *testing.F) {
	w := NewWriter(f.TempDir())
	w.Begin(&Layout{})
	w.Lookup("/a", false, true)
	_ = w.Close()
	seed, _ := os.ReadFile(w.path)
	f.Add(seed)
	f.Fuzz(func(_ *testing.T, data []byte) { _, _ = parse(data) })
}
