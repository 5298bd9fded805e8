package cli

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestEventsOfManySandboxes(t *testing.T) {
	f := newLogFixture(t)
	f.expect(0, "", "events")
	a, b := f.start("a"), f.start("b")
	f.end(b)
	f.end(a)
	var order []string
	for line := range strings.Lines(f.expect(0, "", "events")) {
		order = append(order, strings.Join(strings.Fields(line)[2:4], ""))
	}
	if got := strings.Join(order, " "); got != "a1 a2 a3 b1 b2 b3 b4 a4" {
		t.Errorf("the order is %s", got)
	}
	for want, args := range map[string][]string{
		"COUNT  labels.for  verdict\n1      a           allow\n": {"--group-by=labels.for", "--group-by=verdict", "--top=1", "--where", `verdict != ""`},
		"COUNT  SUM  http.host\n2      400  a.example\n":         {"--group-by=http.host", "--sum=http.status", "--since=1h"},
		`{"keys":{"kind":"file.open"},"count":1}` + "\n":         {"b", "--group-by=kind", "--top=1", "--format=json"},
		`{"count":0,"sum":0}` + "\n":                             {"--sum=seq", "--until=1d", "--format=json"},
		`{"count":4,"sum":10}` + "\n":                            {"--sum=seq", "--selector=for=a", "--format=json"},
	} {
		if got := f.expect(0, "", append([]string{"events"}, args...)...); got != want {
			t.Errorf("%q gives\n%s", args, got)
		}
	}
	f.expect(0, `\x1b[2J`, "events", "--group-by=file.path")
	f.expect(0, `"resourceSpans"`, "events", "--format=otlp")
	if out := f.expect(0, b.ID, "events", "--limit=2", "--selector=for=b"); strings.Count(out, "\n") != 2 {
		t.Errorf("got\n%s", out)
	}
	for want, args := range map[string]string{
		"either a sandbox": "a --selector=for=a", "needs --group-by": "--top=1", "above zero": "--limit=0", "use --top": "--sum=seq --limit=1",
		"text or json": "--sum=seq --format=ocsf", "only whole": "-f --format=parquet", "how long ago": "--since=soon", "is empty": "--since=1h --until=2h",
		"did you mean http.host?": "--group-by=http.hots", "not int": "--sum=kind", "KEY=VALUE": "--selector=",
	} {
		f.expect(125, want, strings.Fields("events "+args)...)
	}

	// A damaged log hides no other, and the file is still whole.
	info, err := os.Stat(f.store.Log(a.ID).Path())
	f.must(err, os.Truncate(f.store.Log(a.ID).Path(), info.Size()-1))
	if out := f.expect(1, "sandbox "+a.ID+" is not intact", "events"); strings.Count(out, "\n") != 7 {
		t.Errorf("got\n%s", out)
	}
	file := filepath.Join(t.TempDir(), "all.parquet")
	f.expect(1, "not intact", "events", "--format=parquet", "-o", file)
	f.expect(125, "no sandbox is called", "events", "none", "-o", file)
	if data, err := os.ReadFile(file); err != nil || !strings.HasSuffix(string(data), "PAR1") {
		t.Errorf("the file has %d bytes: %v", len(data), err)
	}
}

func TestEventsFollowsSandboxesThatStartLater(t *testing.T) {
	f := newLogFixture(t)
	first := f.start("first")
	r, w := io.Pipe()
	go func() {
		f.execute(w, w, "events", "--follow", "--limit=7")
		_ = w.Close()
	}()
	lines := 0
	for scanner := bufio.NewScanner(r); scanner.Scan(); {
		if lines++; lines == 3 {
			f.start("second")
			f.must(first.Log.Append(&event.Event{Kind: event.SandboxPause}), first.Log.Flush())
		}
	}
	if lines != 7 {
		t.Errorf("got %d lines", lines)
	}
}

func TestParseTime(t *testing.T) {
	now := time.Date(2026, 3, 4, 12, 0, 0, 0, time.FixedZone("", 3600))
	for text, want := range map[string]string{
		"now": "03-04 11:00", "90m": "03-04 09:30", " 2d ": "03-02 11:00", "2026-01-02": "01-01 23:00", "2026-01-02 15:04": "01-02 14:04",
		"2026-01-02t15:04:05.5z": "01-02 15:04", "2026-01-02 15:04:05-02:00": "01-02 17:04", "-1h": "", "": "", "d": "", "15": "", "2026-13-01": "",
	} {
		if got, err := parseTime(text, now); (err != nil) != (want == "") || err == nil && got.UTC().Format("01-02 15:04") != want {
			t.Errorf("%q gives %v, %v", text, got, err)
		}
	}
}
