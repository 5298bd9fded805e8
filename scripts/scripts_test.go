// Package scripts holds the tests of the Makefile and the scripts behind it.
package scripts

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

func TestMakeRunLeavesTheCommandToTheSandbox(t *testing.T) {
	makeProgram := testneed.Program(t, "make")
	repo, err := filepath.Abs("..")
	dir := t.TempDir()
	if err := errors.Join(err,
		os.Symlink(repo+"/Makefile", dir+"/Makefile"),
		os.Symlink(repo+"/scripts", dir+"/scripts"),
		os.Mkdir(dir+"/bin", 0o755),
		os.WriteFile(dir+"/bin/zariba", []byte("#!/bin/sh\nprintf '<%s>' \"$@\"\n"), 0o755),
	); err != nil {
		t.Fatal(err)
	}
	for line, want := range map[string]string{
		`ls "a b" 'c "d"'`:           `<ls><a b><c "d">`,
		`exit 3`:                     `<sh><-c><exit 3>`,
		`A=b ls`:                     `<sh><-c><A=b ls>`,
		`ls; touch escaped`:          `<sh><-c><ls; touch escaped>`,
		"ls `touch escaped`":         "<sh><-c><ls `touch escaped`>",
		`ls "$(touch escaped)" $A #`: `<sh><-c><ls "$(touch escaped)" $A #>`,
		`ls $(shell touch escaped)`:  `<sh><-c><ls $(shell touch escaped)>`,
	} {
		cmd := exec.Command(makeProgram, "--silent", "--assume-old=build", "run", "CMD="+line)
		cmd.Dir = dir
		cmd.Env = append(os.Environ(), "MAKEFLAGS=", "MAKELEVEL=")
		out, err := cmd.CombinedOutput()
		if got := strings.TrimPrefix(string(out), "<run><--policy><examples/dev.yaml><-->"); err != nil || got != want {
			t.Errorf("CMD=%s: got %s (%v), want %s", line, out, err, want)
		}
		if os.Remove(dir+"/escaped") == nil {
			t.Errorf("CMD=%s ran on the host", line)
		}
	}
}
