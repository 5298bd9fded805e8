package evidence

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// faultyDisk has room for so many bytes, and tears the write that passes them.
type faultyDisk struct {
	storage
	room       int64
	noAllocate bool // like a file system that cannot set room aside
	syncErr    error
	gate       chan struct{} // if set, writes of blocks wait until it is closed
}

func (d *faultyDisk) wrap(f *os.File) storage {
	d.storage = diskFile{f}
	return d
}

func (d *faultyDisk) Allocate(offset, length int64) error {
	if !d.noAllocate && offset+length > d.room {
		return syscall.ENOSPC
	}
	return nil
}

func (d *faultyDisk) WriteAt(b []byte, at int64) (int, error) {
	if d.gate != nil && at > 0 {
		<-d.gate
	}
	n, err := d.storage.WriteAt(b[:min(int64(len(b)), d.room-at)], at)
	if err == nil && n < len(b) {
		err = syscall.ENOSPC
	}
	return n, err
}

func (d *faultyDisk) Sync() error { return d.syncErr }

func TestFullDiskEndsInAGap(t *testing.T) {
	l := newLog(t)
	w, err := create(l, (&faultyDisk{room: 4 * allocateBytes}).wrap)
	must(t, err)
	events, tried := mix(5000), 0
	for ; err == nil; tried++ {
		err = w.Append(events[tried%len(events)])
	}
	<-w.Failed()
	for _, err := range []error{err, w.Err(), w.Flush(), w.Close(), w.Close()} {
		if !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("got %v", err)
		}
	}
	got := read(t, l)
	kept := len(got.events) - 2
	if got.err != nil || got.ending != WriteFailed || kept < 1 || l.HasHead() {
		t.Fatalf("%d events, ending %d, %v", len(got.events), got.ending, got.err)
	}
	if gap, end := got.events[kept], got.events[kept+1]; int(gap.Gap.Lost) != tried-kept ||
		end.Run.End != event.EndFailed || !strings.Contains(end.Reason, "no space") {
		t.Errorf("tried %d and kept %d, but %+v and %+v", tried, kept, gap.Gap, end)
	}
}

func TestWriteTornAnywhereKeepsWholeBlocks(t *testing.T) {
	l := newLog(t)
	for room := int64(headerBytes); room < 700; room += 7 {
		w, err := create(l, (&faultyDisk{room: room, noAllocate: true}).wrap)
		must(t, err)
		flushed := 0
		for w.Append(opened(flushed)) == nil && w.Flush() == nil {
			flushed++
		}
		if err := w.Close(); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("room %d: Close gives %v", room, err)
		}
		_, err = Seal(l) // once there is room again
		must(t, err)
		if got := read(t, l); got.err != nil || got.ending == Closed || len(got.events) != flushed+2 {
			t.Fatalf("room %d: flushed %d, got %+v", room, flushed, got)
		}
		must(t, os.Remove(l.Path()))
	}
}

func TestFailedSyncFailsTheLog(t *testing.T) {
	w, err := create(newLog(t), (&faultyDisk{room: 1 << 20, syncErr: syscall.EIO}).wrap)
	must(t, err)
	must(t, w.Append(opened(0)))
	<-w.Failed() // with no further call
	if err := w.Close(); !errors.Is(err, syscall.EIO) {
		t.Errorf("got %v", err)
	}
}

func TestFailedCreateLeavesNothing(t *testing.T) {
	l := newLog(t)
	if _, err := create(l, (&faultyDisk{}).wrap); !errors.Is(err, syscall.ENOSPC) || l.HasHead() {
		t.Fatalf("got %v, head %v", err, l.HasHead())
	}
	writeStages(t, l, 1)
	if _, err := Create(l); !errors.Is(err, fs.ErrExist) || l.HasHead() || read(t, l).err != nil {
		t.Fatalf("a second Create gives %v", err)
	}
}

func TestEventSizeLimit(t *testing.T) {
	l := newLog(t)
	w, err := Create(l)
	must(t, err)
	large := func(n int) *event.Event {
		return &event.Event{Process: &event.Process{Argv: []string{strings.Repeat("x", n)}}}
	}
	for range 3 {
		must(t, w.Append(large(maxEventBytes-100)))
	}
	if w.Append(large(maxEventBytes)) == nil || w.Append(opened(0)) == nil || w.Close() == nil {
		t.Fatal("the log carried on without an event")
	}
	if got := read(t, l); got.err != nil || len(got.events) != 5 || got.events[3].Gap.Lost != 2 {
		t.Fatalf("%d events, %v", len(got.events), got.err)
	}
}

func TestSlowDiskHoldsAppendBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, disk := newLog(t), &faultyDisk{room: 1 << 30, gate: make(chan struct{})}
		w, err := create(l, disk.wrap)
		must(t, err)
		const total, size = 5000, 1024
		var appended atomic.Int64
		var wg sync.WaitGroup
		wg.Go(func() {
			for e := (&event.Event{Reason: strings.Repeat("x", size)}); appended.Load() < total && w.Append(e) == nil; {
				appended.Add(1)
			}
		})
		synctest.Wait()
		if held := appended.Load() * size; held > (queuedBlocks+2)*targetBlockBytes {
			t.Errorf("%d bytes wait in memory", held)
		}
		close(disk.gate)
		wg.Wait()
		must(t, w.Close())
		if got := read(t, l); got.err != nil || len(got.events) != total {
			t.Errorf("%d events, %v", len(got.events), got.err)
		}
	})
}

func TestFollowerSeesEventsWithoutAFlush(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLog(t)
		w, err := Create(l)
		must(t, err)
		r, err := Open(l, hostKey(t, l))
		must(t, err)
		for i := range uint64(3) {
			if _, err := r.Next(); !errors.Is(err, ErrUnfinished) {
				t.Fatalf("got %v", err)
			}
			must(t, w.Append(opened(0)))
			time.Sleep(flushDelay)
			synctest.Wait()
			if e, err := r.Next(); err != nil || e.Seq != i+1 {
				t.Fatalf("got %+v, %v", e, err)
			}
		}
		time.Sleep(syncDelay)
		synctest.Wait()
		if head, err := l.readHead(hostKey(t, l)); err != nil || head.events != 3 {
			t.Errorf("the head is %+v, %v", head, err)
		}
		must(t, w.Close())
		if _, err := r.Next(); !errors.Is(err, io.EOF) || !errors.Is(w.Append(opened(0)), fs.ErrClosed) {
			t.Errorf("got %v", err)
		}
		must(t, r.Close())
	})
}

func TestConcurrentAppendsOfReusedEvents(t *testing.T) {
	l := newLog(t)
	w, err := Create(l)
	must(t, err)
	const writers, each = 4, 3 * maxBlockProcesses
	var wg sync.WaitGroup
	for id := range writers {
		wg.Go(func() {
			e := &event.Event{File: &event.File{}}
			for i := range each {
				e.Process, e.File.Path = &event.Process{ID: uint64(id)}, strconv.Itoa(i)
				if err := w.Append(e); err != nil || i == each/2 && w.Flush() != nil {
					t.Error(w.Err())
				}
			}
		})
	}
	wg.Wait()
	must(t, w.Close())
	got := read(t, l)
	var next [writers]int
	for _, e := range got.events {
		if e.File.Path != strconv.Itoa(next[e.Process.ID]) {
			t.Fatalf("event %d is out of order", e.Seq)
		}
		next[e.Process.ID]++
	}
	if got.err != nil || len(got.events) != writers*each {
		t.Fatalf("%d events, %v", len(got.events), got.err)
	}
}

func TestFirstUsersAgreeOnOneKey(t *testing.T) {
	keys := t.TempDir()
	var prints [8]string
	var wg sync.WaitGroup
	for i := range prints {
		wg.Go(func() {
			if key, err := signingKey(keys); err != nil {
				t.Error(err)
			} else {
				prints[i] = string(key[32:])
			}
		})
	}
	wg.Wait()
	public, err := ReadPublicKey(filepath.Join(keys, publicKeyFile))
	must(t, err)
	for _, got := range prints {
		if got != string(public) {
			t.Fatal("two keys are in use")
		}
	}
	private := filepath.Join(keys, privateKeyFile)
	if _, err := ReadPublicKey(private); err == nil {
		t.Error("a private key passes for a public one")
	}
	must(t, os.Chmod(private, 0o644))
	if _, err := signingKey(keys); err == nil || !strings.Contains(err.Error(), "open to other users") {
		t.Errorf("a readable key gives %v", err)
	}
}
