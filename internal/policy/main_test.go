package policy

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// tree makes a folder from paths and contents. A content that begins with "-> " makes a symlink.
func tree(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := Resolve(t.TempDir())
	for name, content := range files {
		p := filepath.Join(dir, name)
		check(t, os.MkdirAll(filepath.Dir(p), 0o755))
		if target, ok := strings.CutPrefix(content, "-> "); ok {
			check(t, os.Symlink(target, p))
		} else {
			check(t, os.WriteFile(p, []byte(content), 0o644))
		}
	}
	return dir
}

type fataler interface {
	Helper()
	Fatal(...any)
}

func check(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// nowhere loads policies that need no files.
var nowhere = Options{Workspace: "/nonexistent/work", Home: "/nonexistent/home", Getenv: func(string) string { return "" }}

// parse loads a policy from the text that follows its version.
func parse(t fataler, text string, opts Options) *Policy {
	t.Helper()
	p, err := Parse([]byte("version: 1\n"+text), opts)
	check(t, err)
	return p
}

// faults returns an error's messages, each followed by its hint.
func faults(err error) string {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		var all string
		for _, err := range joined.Unwrap() {
			all += faults(err)
		}
		return all
	}
	if err == nil {
		return ""
	}
	return err.Error() + " | " + err.(interface{ Hint() string }).Hint() + "\n"
}

// wantFault checks for the parts of want, which " … " divides.
func wantFault(t *testing.T, err error, want string) {
	t.Helper()
	for part := range strings.SplitSeq(want, " … ") {
		if got := faults(err); !strings.Contains(got, part) {
			t.Errorf("got the faults %q, want %q", got, part)
		}
	}
}

// wantRules checks the file rule of each path below dir: "", "deny ID" or "pin ID" for read-only.
func wantRules(t *testing.T, p *Policy, dir string, want map[string]string) {
	t.Helper()
	m, err := access.Compile(p.Files.Rules)
	check(t, err)
	for name, want := range want {
		got := ""
		if rule := m.Match(filepath.Join(dir, name), false); rule != nil {
			got = map[access.Effect]string{access.Denied: "deny ", access.ReadOnly: "pin "}[rule.Effect] + rule.ID
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}
