package evidence

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

var epoch = time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newLog(t testing.TB) Log {
	dir := t.TempDir()
	return Log{ID: "0123456789ab", Dir: filepath.Join(dir, "log"), Keys: filepath.Join(dir, "keys")}
}

func hostKey(t testing.TB, l Log) ed25519.PublicKey {
	key, err := HostKey(l.Keys)
	must(t, err)
	return key
}

func contents(t testing.TB, path string) []byte {
	t.Helper()
	b, err := os.ReadFile(path)
	must(t, err)
	return b
}

// put overwrites in place, which spares the disk a flush for each of thousands of edits.
func put(t testing.TB, path string, b []byte) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	must(t, err)
	_, err = f.Write(b)
	must(t, errors.Join(err, f.Truncate(int64(len(b))), f.Close()))
}

func opened(i int) *event.Event {
	return &event.Event{Time: epoch, Kind: event.FileOpen, Verdict: event.Allow, File: &event.File{Path: fmt.Sprint("/f", i)}}
}

// stage is a log's files at one moment.
type stage struct{ log, head []byte }

// writeStages writes a finished log with blocks of two events, and returns its files
// as they were at the start, after each block, and at the end.
func writeStages(t testing.TB, l Log, blocks int) []stage {
	w, err := Create(l)
	must(t, err)
	w.flushTimer = idleTimer(func() {}) // blocks end only where the test says
	var stages []stage
	for i := 0; ; i++ {
		stages = append(stages, stage{contents(t, l.Path()), contents(t, l.headPath())})
		if i == blocks {
			break
		}
		must(t, errors.Join(w.Append(opened(2*i)), w.Append(opened(2*i+1)), w.Flush()))
	}
	must(t, w.Append(&event.Event{Kind: event.SandboxEnd, Run: &event.Run{End: event.EndExited, Status: new(3)}}))
	must(t, w.Close())
	return append(stages, stage{log: contents(t, l.Path())})
}

// result is what a reader makes of a log; err is nil at a signed end.
type result struct {
	events []*event.Event
	ending Ending
	err    error
}

func readWith(l Log, key ed25519.PublicKey) (got result) {
	r, err := Open(l, key)
	if err != nil {
		return result{err: err}
	}
	defer func() { _ = r.Close() }()
	for {
		e, err := r.Next()
		if errors.Is(err, io.EOF) {
			got.ending = r.Ending()
			return got
		}
		if got.err = err; err != nil {
			return got
		}
		got.events = append(got.events, e)
	}
}

func read(t testing.TB, l Log) result { return readWith(l, hostKey(t, l)) }

func isDamage(err error) bool {
	var damage *Damage
	return errors.As(err, &damage)
}
