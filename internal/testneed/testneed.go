// Package testneed lets a test say what it needs from the machine. A test whose
// need is not met is skipped with the reason; when CI=true it fails instead.
package testneed

import (
	"os"
	"os/exec"
	"testing"
)

// Program returns the path of the named program, which the test needs on PATH.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Unless(t, err == nil, "needs "+name+" on PATH")
	return path
}

// Root says that the test needs to run as root.
func Root(t testing.TB) {
	t.Helper()
	Unless(t, os.Geteuid() == 0, "needs root")
}

// Unless ends the test unless ok holds. The reason reads like "needs a terminal".
func Unless(t testing.TB, ok bool, reason string) {
	t.Helper()
	switch {
	case ok:
	case os.Getenv("CI") == "true":
		t.Fatalf("%s, and CI=true allows no skip", reason)
	default:
		t.Skip(reason)
	}
}
