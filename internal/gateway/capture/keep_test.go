package capture

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// flood sends times the size of the smallest ring, in flows from port on.
func (r *rig) flood(port uint16, times int) {
	for i := range uint16(8 * times) {
		f := tcpFlow(port + i)
		r.connect(f).Readable()
		r.send(f, false, strings.Repeat("~", minSize/8))
	}
}

func (r *rig) say(port uint16, text string) {
	_, _ = io.WriteString(r.connect(tcpFlow(port)), "key")
	r.send(tcpFlow(port), true, text)
}

func (r *rig) around(finding uint64, at time.Time) (string, Report, error) {
	var out bytes.Buffer
	report, err := ExportFinding(&out, r.dir, finding, at, Filter{})
	return strings.Join(strings.Fields(strings.ReplaceAll(story(blocksOf(r.t, out.Bytes())), "~", "")), " "), report, err
}

// settle waits until every window has closed by itself.
func (r *rig) settle() {
	for range 10000 {
		r.flushing.Lock()
		r.keeper.mu.Lock()
		open := len(r.keeper.open)
		r.keeper.mu.Unlock()
		r.flushing.Unlock()
		if open == 0 {
			return
		}
		time.Sleep(time.Millisecond)
	}
	r.t.Fatal("a window stays open")
}

func (r *rig) keptFiles() []string {
	names, _ := filepath.Glob(filepath.Join(r.dir, keptFolder, "*"))
	return names
}

func TestAFloodCannotRollAwayAFindingsPackets(t *testing.T) {
	for _, times := range []int{1, 20} {
		r := newRig(t, Options{Size: minSize})
		r.keeper.after = time.Hour
		r.twoFlows()
		r.Keep(7, true)
		r.say(3, "after")
		r.Keep(9, true)
		r.flood(100, times)
		if err := r.Close(); err != nil {
			t.Fatal(err)
		}
		if blocks, _ := r.export(Filter{}); strings.Contains(story(blocks), "hello") {
			t.Fatal("the ring has not rolled over")
		}
		for _, finding := range []uint64{7, 9} {
			if got, report, err := r.around(finding, time.Now()); got != "<key> hello ? again ? answer ? <key> after" || !report.Closed || err != nil {
				t.Errorf("finding %d has %q, %+v, %v", finding, got, report, err)
			}
		}
		files := r.keptFiles()
		if content, _ := os.ReadFile(files[0]); len(files) != 1 || len(content) > 3*minSize || bytes.Contains(content, []byte("private")) {
			t.Errorf("the files are %q, the first of %d bytes", files, len(content))
		}
		if lost := len(r.losses) == 1 && r.losses[0].packets > 0; lost != (times == 20) {
			t.Errorf("a flood of %d rings reports %v", times, r.losses)
		}
		if _, _, err := r.around(10, time.Now()); !errors.Is(err, ErrNotKept) {
			t.Errorf("another finding gives %v", err)
		}
	}
}

func TestAWindowClosesByItself(t *testing.T) {
	r := newRig(t, Options{})
	r.keeper.after = time.Millisecond
	r.Keep(1, false) // with no packet yet
	r.settle()
	r.say(1, "before")
	r.Keep(2, false)
	r.settle()
	r.say(2, "late")
	_ = r.Close()
	r.Keep(3, false)
	if got, _, err := r.around(2, time.Now()); got != "<key> before" || err != nil || len(r.keptFiles()) != 1 || r.losses != nil {
		t.Errorf("got %q, %v in %q, and the losses %v", got, err, r.keptFiles(), r.losses)
	}
}

func TestMildFindingsLeaveRoomForGraveOnes(t *testing.T) {
	r := newRig(t, Options{Size: minSize})
	r.keeper.after = 0
	r.flood(100, 2)
	const mild = 3 * keptRings
	for finding := range uint64(mild) {
		r.Keep(finding+1, false)
		r.settle()
	}
	r.say(1, "grave")
	r.Keep(100, true)
	_ = r.Close()
	if got, _, err := r.around(100, time.Now()); got != "<key> grave" || err != nil {
		t.Errorf("got %q, %v", got, err)
	}
	kept := len(r.keptFiles()) - 1
	if want := fmt.Sprintf("want of room: %d", mild-kept); kept > 2*keptRings || len(r.losses) == 0 || !strings.HasSuffix(r.losses[len(r.losses)-1].reason, want) {
		t.Errorf("%d files, and the losses %v", kept, r.losses)
	}
}

func TestKeepWaitsForNothing(t *testing.T) {
	(*Capture)(nil).Keep(1, true)
	r := newRig(t, Options{})
	r.say(1, "hello")
	if err := os.WriteFile(filepath.Join(r.dir, keptFolder), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	r.flushing.Lock()
	r.mu.Lock()
	r.Keep(1, true)
	r.mu.Unlock()
	r.flushing.Unlock()
	if err := r.Close(); err != nil || len(r.losses) != 1 || !strings.Contains(r.losses[0].reason, "finding 1 were not kept") {
		t.Errorf("a folder that cannot be made gives %v and the losses %v", err, r.losses)
	}
}

func TestAFullCaptureIsCutToAFindingsTime(t *testing.T) {
	r := newRig(t, Options{Full: true})
	r.say(1, "old")
	r.clock += int64(time.Hour)
	r.say(2, "before")
	at := time.Unix(0, r.clock)
	r.Keep(1, true)
	r.say(3, "after")
	r.clock += int64(2 * After)
	r.say(4, "late")
	_ = r.Close()
	if got, _, err := r.around(1, at); got != "<key> before <key> after" || err != nil || r.keptFiles() != nil {
		t.Errorf("got %q, %v, and the files %q", got, err, r.keptFiles())
	}
}
