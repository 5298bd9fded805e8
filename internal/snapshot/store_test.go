package snapshot

import (
	"os"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/state"
)

func TestDataStaysForAsLongAsAnythingNeedsIt(t *testing.T) {
	home, err := state.Open(t.TempDir())
	must(t, err)
	store, err := OpenStore(home)
	must(t, err)
	exists := func(p string) bool {
		_, err := os.Lstat(p)
		return err == nil
	}
	take := func(name string, from *Snapshot) *Snapshot {
		draft, err := store.Draft(name, false)
		must(t, err, draft.Encode(MemoryFile, name), os.Mkdir(draft.Path(copiesDir), 0o500))
		if from != nil {
			draft.Copies = from.Copies
		}
		must(t, draft.Publish(false))
		draft.Close()
		return draft
	}
	first := take("first", nil)
	fork, err := store.Open("first")
	must(t, err, store.Remove("first"))
	var name string
	if must(t, fork.Decode(MemoryFile, &name)); name != "first" {
		t.Fatal(name)
	}
	second := take("second", fork)
	if fork.Close(); exists(first.Path(MemoryFile)) || !exists(first.Path(copiesDir)) {
		t.Error("of a removed snapshot, the copies and nothing else must stay for a later one")
	}

	one, err1 := store.Draft("race", false)
	two, err2 := store.Draft("race", false)
	must(t, err1, err2, one.Publish(false))
	if err := two.Publish(false); err == nil || !strings.Contains(err.Error(), "already") {
		t.Errorf("got %v", err)
	}
	one.Close()
	if two.Close(); exists(two.Dir) || !exists(one.Dir) {
		t.Error("only the draft that lost must go")
	}
	must(t, store.Remove("second"))
	if exists(first.Dir) || exists(second.Dir) {
		t.Error("nothing needs these any more")
	}
	for _, name := range []string{"second", "../data/" + one.ID, ""} {
		if _, err := store.Open(name); err == nil || !strings.Contains(err.Error(), "no snapshot is called") {
			t.Errorf("%q: %v", name, err)
		}
	}
}
