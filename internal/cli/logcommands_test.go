package cli

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// logFixture is a state folder of its own, in which tests play the warden.
type logFixture struct {
	*testing.T
	store *state.Store
}

func newLogFixture(t *testing.T) logFixture {
	t.Setenv("ZARIBA_HOME", t.TempDir())
	store, err := openStore()
	f := logFixture{t, store}
	f.must(err)
	return f
}

func (f logFixture) must(errs ...error) {
	f.Helper()
	if err := errors.Join(errs...); err != nil {
		f.Fatal(err)
	}
}

const hostileText = "/w/a\x1b[2J\n\t\x7f\u009b\u202e\U000e0041 b"

// start returns a running sandbox with three events on disk.
func (f logFixture) start(name string) *state.Sandbox {
	box, err := f.store.Create(state.Record{Name: name, Labels: map[string]string{"for": name}, Command: []string{"cat", hostileText}})
	f.must(err)
	f.Cleanup(func() { _ = box.Finish(event.EndExited, 0) })
	cat := &event.Process{PID: 2, Exe: "/bin/cat"}
	f.must(
		box.Log.Append(&event.Event{Kind: event.SandboxStart, Run: &event.Run{Name: name, Command: box.Command}}),
		box.Log.Append(&event.Event{Kind: event.FileOpen, Verdict: event.Deny, Rule: "r", Reason: hostileText, Process: cat, File: &event.File{Path: hostileText}}),
		box.Log.Append(&event.Event{Kind: event.HTTPRequest, Verdict: event.Allow, Process: cat,
			HTTP: &event.HTTP{Method: "GET", Scheme: "https", Host: "a.example", Port: 443, Path: "/x", Status: 200}}),
		box.Log.Flush())
	return box
}

func (f logFixture) end(box *state.Sandbox) *state.Sandbox {
	f.must(box.Log.Append(&event.Event{Kind: event.SandboxEnd, Run: &event.Run{End: event.EndExited, Status: new(3)}}),
		box.Finish(event.EndExited, 3))
	return box
}

func (logFixture) execute(stdout, stderr io.Writer, args ...string) int {
	root := &cobra.Command{Use: "zariba", SilenceUsage: true, SilenceErrors: true}
	root.AddCommand(eventsCommand(), verifyCommand(), lsCommand(), rmCommand())
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.SetArgs(args)
	var status exitStatus
	if err := root.Execute(); err != nil && !errors.As(err, &status) {
		printError(stderr, err)
		return statusFailed
	}
	return int(status)
}

// expect checks a command's status, that it says text, and that all it says is inert. It returns stdout.
func (f logFixture) expect(status int, text string, args ...string) string {
	f.Helper()
	var stdout, stderr strings.Builder
	got := f.execute(&stdout, &stderr, args...)
	all := stdout.String() + stderr.String()
	unsafe := func(r rune) bool { return r != '\n' && r != '\t' && !unicode.IsPrint(r) }
	if got != status || !strings.Contains(all, text) || strings.ContainsFunc(all, unsafe) {
		f.Errorf("%q: status %d and %q, want %d and %q", args, got, all, status, text)
	}
	return stdout.String()
}

func TestEventsCommand(t *testing.T) {
	f := newLogFixture(t)
	f.end(f.start("job"))
	if out := f.expect(0, "allow cat[2] GET https://a.example:443/x status=200", "events", "job"); strings.Count(out, "\n") != 4 {
		t.Errorf("got\n%s", out)
	}
	var e event.Event
	f.must(json.Unmarshal([]byte(f.expect(0, `"seq":2`, "events", "last", "--format", "json", "--where", `verdict == "deny"`)), &e))
	if e.File.Path != hostileText {
		t.Errorf("JSON gives the path %q", e.File.Path)
	}
	f.expect(0, "failed on 2 of the events", "events", "job", "--where", `process.argv[1] == "x"`)
	f.expect(125, "did you mean http.host?", "events", "job", "--where", `http.hots == "x"`)
	f.expect(125, "use text or json or ocsf", "events", "job", "--format", "xml")
	f.expect(125, "no sandbox is called", "events", "other")
	f.expect(125, "takes one sandbox", "events", "job", "last")

	r, w, err := os.Pipe()
	f.must(err, r.Close())
	var stderr strings.Builder
	if status := f.execute(w, &stderr, "events", "job"); status != 0 || stderr.Len() > 0 {
		t.Errorf("a closed pipe gives %d, %q", status, &stderr)
	}
	f.must(w.Close())
}

func TestEventsFollow(t *testing.T) {
	for last, stop := range map[string]func(logFixture, *state.Sandbox){
		"exited status=3": func(f logFixture, box *state.Sandbox) { f.end(box) },
		// A marker that nobody has locked is what a dead warden leaves.
		"warden-lost": func(f logFixture, box *state.Sandbox) {
			other := filepath.Join(f.store.Home(), "other")
			f.must(os.WriteFile(other, nil, 0o600), os.Rename(other, filepath.Join(f.store.Home(), "running", box.ID)))
		},
	} {
		f := newLogFixture(t)
		box := f.start("job")
		r, w := io.Pipe()
		status := make(chan int, 1)
		go func() {
			status <- f.execute(w, w, "events", "job", "--follow")
			_ = w.Close()
		}()
		var line string
		for lines := bufio.NewScanner(r); lines.Scan(); {
			if line = lines.Text(); strings.Contains(line, "http.request") {
				stop(f, box)
			}
		}
		if got := <-status; got != 0 || !strings.Contains(line, last) {
			t.Errorf("status %d after %q, want %q", got, line, last)
		}
		if last == "warden-lost" {
			f.expect(0, "intact but incomplete: it was sealed", "verify", "job")
		}
	}
}

func TestVerifyCommand(t *testing.T) {
	stranger := newLogFixture(t)
	stranger.end(stranger.start("job"))
	f := newLogFixture(t)
	box := f.start("job")
	f.expect(0, "intact so far", "verify", "job")
	path := f.store.Log(box.ID).Path()
	early, err := os.Stat(path)
	f.must(err)
	f.end(box)
	f.expect(0, "is intact\n  events  4\n", "verify", "job")
	f.expect(0, "is intact\n", "verify", "job", "--key", filepath.Join(f.store.Home(), "keys/log.pub"))
	f.expect(1, "not by the trusted key", "verify", "job", "--key", filepath.Join(stranger.store.Home(), "keys/log.pub"))
	f.expect(125, "read the public key", "verify", "job", "--key", "")

	record := filepath.Join(box.Dir, "record.json")
	text, err := os.ReadFile(record)
	f.must(err, os.WriteFile(record, []byte(strings.ReplaceAll(string(text), `"job"`, `"other"`)), 0o600))
	f.expect(1, `started under the name "job"`, "verify", "other")

	f.must(os.Remove(record), os.Truncate(path, early.Size()))
	f.expect(1, "after event 3: the log is cut short", "verify", "last")
	if out := f.expect(1, "not intact", "events", box.ID); strings.Count(out, "\n") != 3 {
		t.Errorf("of a damaged log, events prints\n%s", out)
	}
	f.expect(0, "unreadable", "ls")
}

func TestListCompleteAndRemove(t *testing.T) {
	f := newLogFixture(t)
	older, newer, other, live := f.end(f.start("job")), f.end(f.start("job")), f.end(f.start("other")), f.start("live")
	if out := f.expect(0, live.ID+"  live   running", "ls"); strings.Count(out, "\n") != 5 {
		t.Errorf("got\n%s", out)
	}
	var row struct{ ID, State string }
	f.must(json.Unmarshal([]byte(f.expect(0, `"status":3`, "ls", "--format", "json", "--selector", "for=other")), &row))
	if row.ID != other.ID || row.State != "exited" {
		t.Errorf("got %+v", row)
	}
	f.expect(0, "last\nlive\n:4", "__complete", "events", "l")

	f.expect(125, "either names", "rm")
	f.expect(125, "either names", "rm", "--all", "job")
	f.expect(125, "KEY=VALUE", "rm", "--selector", "")
	f.expect(125, "still running", "rm", "live")
	for _, step := range []struct {
		removed string
		args    []string
	}{
		{newer.ID, []string{"rm", "job", "job"}},
		{other.ID, []string{"rm", "--selector", "for=other"}},
		{older.ID, []string{"rm", "--all"}},
	} {
		if out := f.expect(0, "", step.args...); out != step.removed+"\n" {
			t.Errorf("%q removed %q", step.args, out)
		}
	}
	if records, err := f.store.List(); err != nil || len(records) != 1 || records[0].ID != live.ID {
		t.Errorf("left: %v, %v", records, err)
	}
}
