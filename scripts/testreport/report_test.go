package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// events runs go test -json on a package whose one test has the given body.
func events(t *testing.T, body string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range map[string]string{
		"go.mod":    "module p\n",
		"p_test.go": "package p\nimport \"testing\"\nfunc TestIt(t *testing.T) {\n" + body + "\n}\n",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.Command("go", "test", "-json", "-vet=off")
	cmd.Dir = dir
	out, err := cmd.Output()
	if len(out) == 0 {
		t.Fatal(err)
	}
	return string(out)
}

func TestReport(t *testing.T) {
	for name, c := range map[string]struct {
		body, want string
		skips      bool
	}{
		"pass":   {`t.Log("noise")`, `^tested p\n\nok  \tp\t.*\n$`, false},
		"skip":   {`t.Log("noise"); t.Skip("needs: root")`, `machine:\n  p TestIt: needs: root\n\nok  \tp\t.*\n$`, true},
		"fail":   {`t.Error("wrong")`, `(?s)wrong\n--- FAIL: TestIt.*\nFAIL\tp\t[^\n]*\n$`, false},
		"crash":  {`go panic("boom"); select {}`, `(?s)panic: boom.*\nFAIL\tp\t[^\n]*\n$`, false},
		"broken": {`nothing()`, `(?s)undefined: nothing.*\nFAIL\tp \[build failed\]\n$`, false},
	} {
		t.Run(name, func(t *testing.T) {
			in := events(t, c.body)
			for _, strict := range []bool{false, true} {
				var out strings.Builder
				err := report(&out, strings.NewReader(in), strict)
				if (err != nil) != (strict && c.skips) || !regexp.MustCompile(c.want).MatchString(out.String()) {
					t.Errorf("strict %v: got %v and\n%s", strict, err, &out)
				}
			}
		})
	}
}
