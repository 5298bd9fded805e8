package group

import (
	"context"
	"errors"
	"os"
	"slices"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/state"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestOnlyAStartThatNeverCameUpIsDiscarded(t *testing.T) {
	store := OpenStore(must(state.Open(t.TempDir())))
	var discarded []string
	store.Discard = func(id string) error {
		discarded = append(discarded, id)
		return nil
	}
	// killed takes the steps of a command, and leaves without tidying.
	killed := func(commit bool) *Start {
		entry := must(store.Lock(t.Context(), "g"))
		defer release(entry.lock)
		start := must(entry.Begin(Record{Plan: &Plan{Services: []*Service{{Name: "a"}}}}, nil))
		spec := must(start.Launch()).Spec(start.Plan.Services[0])
		must(spec.Hold(t.Context()))()
		if err := store.Sweep(); err != nil || !slices.Contains(store.StartIDs("g"), start.ID) {
			t.Fatalf("a start under way was swept: %v", err)
		}
		if commit {
			must(0, entry.Commit(start))
		}
		if spec.Committed() != commit {
			t.Fatalf("committed: %v", !commit)
		}
		return start
	}
	first := killed(false)
	if must(0, store.Sweep()); store.Has("g") {
		t.Fatal("the name is not free")
	}
	late := &Launch{Plan: first.Plan, ID: first.ID, Commit: store.dir + "/g/" + currentLink}
	if _, err := late.Spec(first.Plan.Services[0]).Hold(t.Context()); err == nil {
		t.Error("a warden may join a start that is gone")
	}
	killed(true)
	current, failedReset := killed(true), killed(false)
	must(0, store.Sweep())
	if !slices.Equal(discarded, []string{first.ID, failedReset.ID}) || !slices.Equal(store.StartIDs("g"), []string{current.ID}) || must(store.Current("g")).ID != current.ID {
		t.Fatalf("discarded %v, and left %v", discarded, store.StartIDs("g"))
	}

	must(0, os.WriteFile(current.dir+"/"+recordFile, []byte(`{"Version": 2}`), 0o600))
	if _, err := store.Current("g"); err == nil || errors.Is(err, ErrUnknown) {
		t.Errorf("a later release's record: %v", err)
	}
	entry := must(store.Lock(t.Context(), "g"))
	now, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := store.Lock(now, "g"); err == nil {
		t.Error("two have the lock")
	}
	if must(0, errors.Join(entry.Remove(), entry.Close())); store.Has("g") || len(discarded) != 2 {
		t.Errorf("after its removal: %v", discarded)
	}
	for _, name := range []string{"", "..", "a/b", "last"} {
		if _, err := store.Lock(t.Context(), name); err == nil || store.Has(name) {
			t.Errorf("%q is a name", name)
		}
	}
}
