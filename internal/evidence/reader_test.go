package evidence

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// wholeEvents returns how many events lie in the whole blocks of the first size bytes.
func wholeEvents(stages []stage, size int) (n int) {
	for i, s := range stages[:len(stages)-1] {
		if len(s.log) <= size {
			n = 2 * i
		}
	}
	return n
}

func TestEveryEditAndCutIsFound(t *testing.T) {
	l := newLog(t)
	stages := writeStages(t, l, 3)
	good, key := stages[4].log, hostKey(t, l)
	if got := readWith(l, key); got.err != nil || len(got.events) != 7 || got.ending != Closed {
		t.Fatalf("the untouched log gives %+v", got)
	}
	for at := range good {
		flipped := slices.Clone(good)
		flipped[at] ^= 1 << (at % 8)
		for name, bad := range map[string][]byte{
			"flip": flipped, "cut": good[:at], "drop": slices.Delete(slices.Clone(good), at, at+1),
		} {
			put(t, l.Path(), bad)
			got := readWith(l, key)
			// Dropping a byte from a run of equal ones changes the log only where the run ends.
			if !isDamage(got.err) || name != "drop" && len(got.events) != wholeEvents(stages, at) {
				t.Fatalf("%s at byte %d: %d events, %v", name, at, len(got.events), got.err)
			}
		}
	}
}

func TestRearrangedLogsAreFound(t *testing.T) {
	l := newLog(t)
	stages := writeStages(t, l, 3)
	good := stages[4].log
	header := stages[0].log
	block := func(i int) []byte { return good[len(stages[i-1].log):len(stages[i].log)] }

	sibling := Log{ID: "ba9876543210", Dir: t.TempDir(), Keys: l.Keys}
	twin := writeStages(t, Log{ID: l.ID, Dir: t.TempDir(), Keys: l.Keys}, 3)
	forged := writeStages(t, newLog(t), 3)[4].log
	for name, test := range map[string]struct {
		log  []byte
		want string
	}{
		"removed":          {slices.Concat(header, block(1), block(3), block(4)), "after event 2: the next block starts with event 5"},
		"reordered":        {slices.Concat(header, block(2), block(1), block(3), block(4)), "reordered"},
		"repeated":         {slices.Concat(header, block(1), block(1), block(2), block(3), block(4)), "repeated"},
		"byte added":       {slices.Concat(good, []byte{0}), "added after the end"},
		"block added":      {slices.Concat(good, block(4)), "added after the end"},
		"emptied":          {nil, "cut short"},
		"other sandbox":    {writeStages(t, sibling, 3)[4].log, `belongs to sandbox "ba9876543210"`},
		"spliced":          {slices.Concat(stages[1].log, twin[4].log[len(twin[1].log):]), "signature"},
		"other key":        {forged, "not by the trusted key"},
		"other key hidden": {slices.Concat(header, forged[headerBytes:]), "signature"},
	} {
		put(t, l.Path(), test.log)
		if err := read(t, l).err; !isDamage(err) || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
	must(t, os.Remove(l.Path()))
	if err := read(t, l).err; !isDamage(err) {
		t.Errorf("a missing log gives %v", err)
	}
	must(t, syscall.Mkfifo(l.Path(), 0o600))
	if err := read(t, l).err; err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("a pipe gives %v", err)
	}
}

func TestCrashAtEveryByteIsSealed(t *testing.T) {
	l := newLog(t)
	stages := writeStages(t, l, 2)
	good := stages[3].log
	for size := len(stages[1].log); size < len(good); size++ {
		put(t, l.Path(), good[:size])
		put(t, l.headPath(), stages[1].head)
		whole := wholeEvents(stages, size)
		if got := read(t, l); !errors.Is(got.err, ErrUnfinished) || len(got.events) != whole {
			t.Fatalf("torn at %d: %d events, want %d; %v", size, len(got.events), whole, got.err)
		}
		last, err := Seal(l)
		must(t, err)
		got := read(t, l)
		if got.err != nil || got.ending != Sealed || len(got.events) != whole+2 || l.HasHead() ||
			got.events[whole].Gap.Source != "warden" || got.events[whole+1].Run.End != "warden-lost" || last.Run.End != "warden-lost" {
			t.Fatalf("sealed at %d: %+v", size, got)
		}
	}
}

func TestSealDropsWhatAPowerCutLeft(t *testing.T) {
	l := newLog(t)
	stages := writeStages(t, l, 2)
	put(t, l.Path(), slices.Concat(stages[2].log, make([]byte, 5000)))
	put(t, l.headPath(), stages[1].head)
	_, err := Seal(l)
	must(t, err)
	if got := read(t, l); got.err != nil || len(got.events) != 6 || !strings.Contains(got.events[4].Reason, "5000 bytes") {
		t.Fatalf("got %+v", got)
	}
}

func TestSealKeepsAFinishedLog(t *testing.T) {
	l := newLog(t)
	stages := writeStages(t, l, 1)
	put(t, l.headPath(), stages[1].head) // the warden died just before removing it
	last, err := Seal(l)
	if err != nil || *last.Run.Status != 3 || l.HasHead() || !bytes.Equal(contents(t, l.Path()), stages[2].log) {
		t.Fatalf("got %+v, %v", last, err)
	}
}

func TestSealLaundersNothing(t *testing.T) {
	l := newLog(t)
	stages := writeStages(t, l, 3)
	sibling := writeStages(t, Log{ID: "ba9876543210", Dir: t.TempDir(), Keys: l.Keys}, 1)
	twin := writeStages(t, Log{ID: l.ID, Dir: t.TempDir(), Keys: l.Keys}, 1)
	edited := slices.Clone(stages[3].log)
	edited[headerBytes+frameBytes+3]++
	lowered := slices.Clone(stages[3].head)
	copy(lowered, stages[1].head[:headBodyBytes])
	for name, s := range map[string]stage{
		"finished, cut at a block": {stages[2].log, nil},
		"finished, cut in a block": {stages[4].log[:len(stages[4].log)-1], nil},
		"finished, added to":       {slices.Concat(stages[4].log, []byte("x")), stages[3].head},
		"crashed, cut":             {stages[2].log, stages[3].head},
		"crashed, edited":          {edited, stages[3].head},
		"head edited":              {stages[1].log, lowered},
		"head empty":               {stages[1].log, []byte{}},
		"head of another sandbox":  {stages[1].log, sibling[0].head},
		"head of another log":      {stages[1].log, twin[0].head},
	} {
		put(t, l.Path(), s.log)
		must(t, l.RemoveHead())
		if s.head != nil {
			put(t, l.headPath(), s.head)
		}
		if _, err := Seal(l); !isDamage(err) {
			t.Errorf("%s: Seal gives %v", name, err)
		}
		if err := read(t, l).err; !isDamage(err) || !bytes.Equal(contents(t, l.Path()), s.log) {
			t.Errorf("%s: the log was changed, or reads with %v", name, err)
		}
	}
}

func TestSignedNonsenseIsRefused(t *testing.T) {
	var one encoder
	one.add(opened(0))
	for name, b := range map[string]block{
		"too few events":  {raw: one.buf, count: 2},
		"too many events": {raw: one.buf},
		"no events":       {raw: []byte{0xff, 0xff}, count: 1},
		"too large":       {raw: make([]byte, maxBlockBytes+1)},
	} {
		l := newLog(t)
		w, err := Create(l)
		must(t, err)
		must(t, w.chain.write(b.raw, b.count, Unfinished))
		if err := read(t, l).err; !isDamage(err) {
			t.Errorf("%s: got %v", name, err)
		}
		_ = w.Close() // it has been written behind its back
	}
}

func openV1(t testing.TB) (Log, ed25519.PublicKey) {
	key, err := ReadPublicKey("testdata/v1/log.pub")
	must(t, err)
	return Log{ID: "0123456789ab", Dir: "testdata/v1", Keys: t.TempDir()}, key
}

// The files in testdata/v1 never change: every release must read them.
func TestVersion1StillOpens(t *testing.T) {
	got := readWith(openV1(t))
	must(t, got.err)
	lines := slices.Collect(bytes.Lines(contents(t, "testdata/v1/events.jsonl")))
	if len(got.events) != len(lines) || got.ending != Closed {
		t.Fatalf("got %d events, want %d", len(got.events), len(lines))
	}
	for i, line := range lines {
		var have, want any
		text, err := json.Marshal(got.events[i])
		must(t, errors.Join(err, json.Unmarshal(text, &have), json.Unmarshal(line, &want)))
		if !reflect.DeepEqual(have, want) {
			t.Errorf("got  %s\nwant %s", text, line)
		}
	}
}

func FuzzRead(f *testing.F) {
	l, key := openV1(f)
	good := contents(f, l.Path())
	f.Add(good)
	f.Add(good[:len(good)/2])
	l.Dir = f.TempDir()
	f.Fuzz(func(t *testing.T, log []byte) {
		put(t, filepath.Join(l.Dir, "events.zlog"), log)
		if err := readWith(l, key).err; isDamage(err) == bytes.Equal(log, good) {
			t.Fatalf("got %v", err)
		}
	})
}
