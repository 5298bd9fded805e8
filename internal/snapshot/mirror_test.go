package snapshot

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/view"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func must(t interface{ Fatal(...any) }, errs ...error) {
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}

func realTemp(t *testing.T) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	return dir
}

// picture describes each file of a tree, and names the first of its hard links.
func picture(t interface{ Fatal(...any) }, root string) map[string]string {
	files, first := map[string]string{}, map[uint64]string{}
	must(t, filepath.WalkDir(root, func(p string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		must(t, err, unix.Lstat(p, &st))
		name := strings.TrimPrefix(p, root)
		if first[st.Ino] == "" {
			first[st.Ino] = name
		}
		content, _ := os.Readlink(p)
		if st.Mode&unix.S_IFMT == unix.S_IFREG {
			data, err := os.ReadFile(p)
			must(t, err)
			content = string(data)
		}
		files[name] = fmt.Sprintf("%o %v %s %q", st.Mode, st.Mtim, first[st.Ino], content)
		return nil
	}))
	return files
}

func TestTheLastPassMatchesWhateverHappenedSinceTheFirst(t *testing.T) {
	base := realTemp(t)
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		from, to, outside := dir+"/from", dir+"/to", dir+"/outside"
		must(t, err, os.Mkdir(from, 0o755), os.Mkdir(outside, 0o755), os.WriteFile(outside+"/a", []byte("not shared"), 0o644))
		before := picture(t, outside)
		root, err := os.OpenRoot(from)
		must(t, err)
		defer root.Close()
		name := rapid.SampledFrom([]string{"a", "b", "c", "a/a", "a/b", "b/a", "a/a/a"})
		change := func() {
			for range rapid.IntRange(0, 12).Draw(t, "steps") {
				switch p, other := name.Draw(t, "name"), name.Draw(t, "other"); rapid.IntRange(0, 6).Draw(t, "act") { // many of these fail
				case 0:
					_ = root.WriteFile(p, []byte(other), 0o644)
				case 1:
					_ = root.MkdirAll(p, 0o750)
				case 2:
					_ = root.RemoveAll(p)
				case 3:
					_ = root.Rename(p, other)
				case 4:
					_ = root.Link(p, other)
				case 5:
					_ = root.Symlink(outside, p)
				case 6:
					_ = root.Chmod(p, 0o711)
				}
			}
		}
		draft := &Snapshot{Index: Index{Parts: map[string]Part{}}, Dir: to}
		must(t, os.Mkdir(to, 0o700))
		change()
		c, err := draft.NewCopier(Origin{View: &view.View{View: plan.View{Shares: []plan.Share{{Path: from, Source: from, Writable: true}}}}}, nil)
		must(t, err, c.Early(context.Background(), nil))
		change()
		must(t, c.Last(context.Background()), c.Finish(new(State)))
		if want, got := picture(t, from), picture(t, to+"/copies/0"); !maps.Equal(got, want) {
			t.Fatalf("got %v\nwant %v", got, want)
		}
		if !maps.Equal(picture(t, outside), before) {
			t.Fatal("a link was followed")
		}
	})
}

func TestACopyHasNothingThatTheSandboxMayNotRead(t *testing.T) {
	dir := realTemp(t)
	work, other := dir+"/work", dir+"/other"
	must(t, os.MkdirAll(work+"/state", 0o755), os.Mkdir(other, 0o755), os.Mkdir(dir+"/to", 0o700))
	for _, name := range []string{"work/plain", "work/denied", "work/policy", "work/state/key", "other/denied", "other/plain", "other/sensitive"} {
		must(t, os.WriteFile(dir+"/"+name, []byte(name), 0o644))
	}
	for from, to := range map[string]string{"work/denied": "alias", "work/policy": "policy-alias", "other/denied": "far-alias", "other/plain": "harmless"} {
		must(t, os.Link(dir+"/"+from, work+"/"+to))
	}
	rules := func(pattern string) access.FileRules {
		return access.FileRules{Rules: []access.FileRule{{ID: "test", Pattern: pattern, Effect: access.Denied}}}
	}
	v := &view.View{Files: rules(dir + "/*/denied"), Sensitive: rules(other + "/sensitive"), View: plan.View{
		Shares: []plan.Share{{Path: other, Source: other}, {Path: work, Source: work, Writable: true}}, Hidden: []string{work + "/policy", work + "/state"},
	}}
	c, err := (&Snapshot{Dir: dir + "/to"}).NewCopier(Origin{View: v}, nil)
	must(t, err, c.Early(context.Background(), nil), c.Last(context.Background()))
	got := map[string]string{}
	entries, err := os.ReadDir(dir + "/to/copies/0")
	must(t, err)
	for _, e := range entries {
		data, _ := os.ReadFile(dir + "/to/copies/0/" + e.Name())
		got[e.Name()] = strings.Trim(string(data), "\x00")
	}
	want := map[string]string{"plain": "work/plain", "harmless": "other/plain", "denied": "", "alias": "", "far-alias": "", "policy": "", "policy-alias": "", "state": ""}
	if _, err := os.Lstat(dir + "/to/copies/0/state/key"); !maps.Equal(got, want) || err == nil {
		t.Errorf("got %q, and of the hidden folder's file: %v", got, err)
	}
	must(t, os.Link(other+"/sensitive", work+"/unmarked"), os.Link(work+"/denied", other+"/outer-alias"), c.Last(context.Background()))
	var state State
	must(t, c.Finish(&state))
	restored, err := newCensor(&state.View)
	must(t, err)
	for name, want := range map[string]bool{"work/alias": true, "work/far-alias": true, "other/outer-alias": true, "work/harmless": false, "other/plain": false} {
		if denied := restored.files.Match(dir+"/"+name, false) != nil; denied != want {
			t.Errorf("%s: denied is %v", name, denied)
		}
	}
	if restored.sensitive.Match(work+"/unmarked", false) == nil || restored.sensitive.Match(work+"/plain", false) != nil || len(v.Files.Rules) != 1 {
		t.Errorf("%+v", state.View.Sensitive)
	}
}

func TestHolesStayHoles(t *testing.T) {
	dir := realTemp(t)
	f, err := os.Create(dir + "/sparse")
	must(t, err, f.Truncate(1<<40))
	_, err = f.WriteAt([]byte("middle"), 1<<39)
	must(t, err, f.Close(), copyWhole(dir+"/sparse", dir+"/copy", false))
	f, err = os.Open(dir + "/copy")
	must(t, err)
	defer f.Close()
	var st unix.Stat_t
	got := make([]byte, 6)
	_, err = f.ReadAt(got, 1<<39)
	if must(t, err, unix.Stat(dir+"/copy", &st)); string(got) != "middle" || st.Size != 1<<40 || st.Blocks > 1<<10 {
		t.Errorf("%q, %d bytes in %d blocks", got, st.Size, st.Blocks)
	}
}
