package ring

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
)

func pair(t testing.TB) (*Reader, *Writer, func()) {
	r, memory, doorbell, err := NewReader()
	if err != nil {
		t.Fatal(err)
	}
	w, err := NewWriter(int(memory.Fd()), int(doorbell.Fd()))
	if err != nil {
		t.Fatal(err)
	}
	if memory.Truncate(0) == nil {
		t.Fatal("the writer can shrink the ring")
	}
	hangUp := func() { memory.Close(); doorbell.Close() }
	t.Cleanup(func() { hangUp(); r.Close() })
	return r, w, hangUp
}

func TestAFullRingLosesNothing(t *testing.T) {
	r, w, hangUp := pair(t)
	const writers, each = 4, 20000
	var wg sync.WaitGroup
	for p := range uint64(writers) {
		wg.Go(func() {
			for i := range uint64(each) {
				w.Write(&Record{Type: FileOpen, Process: p, Num: i, Path: strings.Repeat("x", int(i%301))})
			}
		})
	}
	go func() { wg.Wait(); hangUp() }()
	for !w.Crowded() {
		r.Wait()
	}
	var next [writers]uint64
	check := func(rec *Record) error {
		if rec.Num != next[rec.Process] || len(rec.Path) != int(rec.Num%301) {
			t.Fatalf("got %+v, want number %d", rec, next[rec.Process])
		}
		next[rec.Process]++
		return nil
	}
	for more := true; more; {
		more = r.Wait()
		if err := r.Drain(check); err != nil {
			t.Fatal(err)
		}
	}
	if next != [writers]uint64{each, each, each, each} {
		t.Fatalf("received %v", next)
	}
}

func TestTheLargestRecordFitsAndIsMarkedAsCut(t *testing.T) {
	r, w, _ := pair(t)
	long := strings.Repeat("x", 1<<17)
	for _, args := range [][]string{{long, long}, slices.Repeat([]string{long[:16]}, 9000)} {
		w.Write(&Record{Type: Exec, Op: long, Path: long, To: long, Rule: long, Reason: long, Args: args})
		var got Record
		if err := r.Drain(func(rec *Record) error { got = *rec; return nil }); err != nil {
			t.Fatal(err)
		}
		if !strings.HasSuffix(got.Path, Ellipsis) || got.Args[len(got.Args)-1] != Ellipsis {
			t.Error("the cut is not marked")
		}
	}
}

func TestAFailedReaderStaysFailed(t *testing.T) {
	r, w, _ := pair(t)
	w.mem.head.Store(Size + 1)
	for _, head := range []uint64{Size + 1, 0, failed} {
		w.mem.head.Store(head)
		if err := r.Drain(func(*Record) error { return nil }); !errors.Is(err, ErrCorrupt) {
			t.Fatalf("head %d: Drain = %v", head, err)
		}
	}
}

func FuzzGarbage(f *testing.F) {
	good := (&Record{Type: Exec, Path: "/bin/sh", Args: []string{"sh", ""}}).appendTo(nil)
	f.Add(append([]byte{byte(len(good)), 0, 0, 0}, good...))
	f.Add([]byte{255, 255, 255, 255, 1})
	r, w, _ := pair(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		r.err = nil
		r.handled.Store(0)
		w.mem.head.Store(uint64(copy(w.mem.data, data)))
		err := r.Drain(func(rec *Record) error {
			var again Record
			if !again.decode(rec.appendTo(nil)) || len(data) < MaxText && !reflect.DeepEqual(&again, rec) {
				t.Fatalf("%+v does not survive encoding", rec)
			}
			return nil
		})
		if err != nil && !errors.Is(err, ErrCorrupt) {
			t.Fatal(err)
		}
	})
}
