package forensics

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func newSandbox(t *testing.T) (Request, *state.Sandbox) {
	store, err := state.Open(t.TempDir())
	must(t, err)
	box, err := store.Create(state.Record{})
	must(t, err)
	t.Cleanup(func() { must(t, box.Finish(event.EndExited, 0)) })
	return Request{store, &box.Record, "a test"}, box
}

// stored stores a moment, checks the bundle, and returns its bytes and what it lacks.
func stored(t *testing.T, r Request, box *state.Sandbox, k *Kernel) (data, missing string) {
	must(t, box.Log.Flush())
	_, err := r.StoreMoment(1, k)
	must(t, err)
	raw, err := os.ReadFile(StoredPath(box.Dir, 1))
	must(t, err)
	b, err := bundle.Read(bytes.NewReader(raw), int64(len(raw)))
	must(t, err)
	must(t, b.Check())
	return string(raw), fmt.Sprint(b.Missing)
}

func tarOf(namesAndTexts ...string) string {
	var b strings.Builder
	w := tar.NewWriter(&b)
	for i := 0; i < len(namesAndTexts); i += 2 {
		_ = w.WriteHeader(&tar.Header{Name: namesAndTexts[i], Size: int64(len(namesAndTexts[i+1]))})
		_, _ = io.WriteString(w, namesAndTexts[i+1])
	}
	_ = w.Close()
	return b.String()
}

func TestABadAnswerLosesNothingElse(t *testing.T) {
	r, box := newSandbox(t)
	answers := map[byte]string{
		plan.Processes: `{"pid":2,"ppid":3,"argv":["\u001b[2J"],"threads":[2]}` + "\n{\n" + `{"pid":3,"ppid":2,"threads":[3]}` + "\n",
		plan.Cores:     tarOf("2", "first-core", "../../3", "second-core"),
		plan.Changes:   tarOf("../../etc/x", "layer-file", "cut", "short")[:1538],
	}
	data, missing := stored(t, r, box, &Kernel{
		Ask: func(order byte, to io.Writer) error {
			_, err := io.WriteString(to, answers[order])
			if order == plan.Memory {
				return errors.New("no-memory")
			}
			return err
		},
	})
	for _, want := range []string{"cores/core.2", "first-core", "layer-file", `"path":"/etc/x"`, bundle.LogName} {
		if !strings.Contains(data, want) {
			t.Errorf("the bundle lacks %q", want)
		}
	}
	for _, want := range []string{"malformed", "no core", "no-memory", "/cut: unexpected EOF"} {
		if !strings.Contains(missing, want) {
			t.Errorf("want %q in %s", want, missing)
		}
	}
	if strings.Contains(data, "../") || strings.Contains(data, "\x1b[2J") {
		t.Error("the kernel has chosen a name, or reached a terminal")
	}
}

func TestEventsCannotNameWhatTheSandboxCouldNotChange(t *testing.T) {
	r, box := newSandbox(t)
	host, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	work := host + "/work"
	for _, name := range []string{"outside", "work/state/key", "work/.env", "work/ro/file", "work/changed"} {
		p := filepath.Join(host, name)
		must(t, os.MkdirAll(filepath.Dir(p), 0o700), os.WriteFile(p, []byte("text of "+name), 0o600))
	}
	must(t, os.Symlink(host, work+"/link"), Shares{
		Shares: []plan.Share{{Path: work, Source: work, Writable: true}, {Path: work + "/ro", Source: work + "/ro"}},
		Hidden: []string{work + "/state"},
		Rules:  access.FileRules{Rules: []access.FileRule{{ID: "deny", Pattern: access.Literal(work + "/.env"), Effect: access.Denied}}},
	}.Keep(box.Dir))
	for _, name := range []string{"outside", "work/../outside", "work/link/outside", "work/state/key", "work/.env", "work/ro/file", "work/changed"} {
		must(t, box.Log.Append(&event.Event{Kind: event.FileWrite, File: &event.File{Path: host + "/" + name, Shared: true}}))
	}
	if data, missing := stored(t, r, box, nil); strings.Count(data, "text of ") != 1 || !strings.Contains(data, "text of work/changed") {
		t.Errorf("%d files were read; missing: %s", strings.Count(data, "text of "), missing)
	}
}

func TestCopiesOutOfOrderAreAGap(t *testing.T) {
	dir := t.TempDir()
	var kinds []event.Kind
	c := NewCopies(dir, func(e *event.Event) error {
		kinds = append(kinds, e.Kind)
		return nil
	})
	for _, r := range []ring.Record{
		{Num2: 4, Args: []string{"ab"}}, {Num: 3, Num2: 4, Args: []string{"d"}}, // a hole
		{Num2: 1, Args: []string{"ab"}}, {Num2: plan.MaxCopy + 1, Args: []string{"a"}}, // too much
		{Num2: 4, Args: []string{"xy"}}, // cut off by a pause
		{Num2: 4, Args: []string{"ab"}}, {Num: 2, Num2: 4, Args: []string{"cd"}},
	} {
		must(t, c.Receive(nil, &r))
	}
	files, _ := filepath.Glob(dir + "/executed/*")
	if fmt.Sprint(kinds) != "[gap gap gap process.copy]" || len(files) != 1 || !strings.HasSuffix(files[0], "6f031589") {
		t.Errorf("got %v and %v", kinds, files)
	}
}

func FuzzProcesses(f *testing.F) {
	f.Add(`{"pid":2,"ppid":2,"threads":[2],"files":[{"fd":3,"socket":{"protocol":"tcp"}}]}` + "\n")
	f.Fuzz(func(t *testing.T, answer string) {
		all, _ := readProcesses(strings.NewReader(answer))
		var tree strings.Builder
		if must(t, writeTree(&tree, all)); strings.ContainsAny(tree.String(), "\x1b\r\a") {
			t.Errorf("%q", tree.String())
		}
	})
}

func TestASnapshotThatEndsTheKernelLosesNothingElse(t *testing.T) {
	r, box := newSandbox(t)
	var ended error
	data, missing := stored(t, r, box, &Kernel{Ask: func(order byte, to io.Writer) error {
		if order == plan.Memory {
			ended = errors.New("it has ended")
		}
		if order == plan.Changes && ended == nil {
			_, _ = io.WriteString(to, tarOf("tmp/x", "layer-file"))
		}
		return ended
	}})
	if !strings.Contains(data, "layer-file") || strings.Count(missing, "it has ended") != 1 {
		t.Errorf("missing: %s", missing)
	}
}
