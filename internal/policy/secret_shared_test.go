package policy

import (
	"os"
	"testing"
)

func TestACommandMayNotNameASharedFile(t *testing.T) {
	dir := resolve(t.TempDir()).path
	for name, mode := range map[string]os.FileMode{"key": 0o600, "tool": 0o700} {
		if err := os.WriteFile(dir+"/"+name, nil, mode); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		command, shared string
		refused         bool
	}{{"cat ~/key", dir, true}, {"cat ~/key", dir + "/other", false}, {"~/tool", dir, false}} {
		if err := (Secret{Command: c.command}).checkShared(dir, Folders{c.shared}); (err != nil) != c.refused {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
