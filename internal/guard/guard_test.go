package guard

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"

	"gvisor.dev/gvisor/pkg/sentry/kernel"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// A newer gVisor may implement a call, such as openat2, that reaches files around the guard.
func TestEveryImplementedCallIsExamined(t *testing.T) {
	list, err := os.ReadFile("testdata/unguarded.txt")
	if err != nil {
		t.Fatal(err)
	}
	_, names, _ := strings.Cut(string(list), "\n\n")
	unguarded := strings.Fields(names)
	g := &guard{plan: new(plan.Plan)}
	handlers := g.handlers()
	for _, table := range kernel.SyscallTables() {
		for _, sc := range table.Table {
			if sc.SupportLevel != kernel.SupportUnimplemented && handlers[sc.Name] == nil && !slices.Contains(unguarded, sc.Name) {
				t.Errorf("%s on %v is neither guarded nor listed as harmless", sc.Name, table.Arch)
			}
		}
	}
}

func TestShebang(t *testing.T) {
	for line, want := range map[string][]string{
		"#!/bin/sh\necho":            {"/bin/sh"},
		"#! /usr/bin/env  -S a b \n": {"/usr/bin/env", "-S a b"},
		"#!/bin/sh":                  {"/bin/sh"},
		"#! \t\n/bin/sh":             nil,
		"echo":                       nil,
	} {
		if h, err := readHeader(strings.NewReader(line)); !slices.Equal(h.script, want) || (err != nil) != (want == nil) {
			t.Errorf("%q: %q, %v", line, h.script, err)
		}
	}
}

func FuzzHeader(f *testing.F) {
	shell, err := os.ReadFile("/bin/sh")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(shell[:min(len(shell), 1024)])
	f.Add([]byte("#!/bin/sh -e\n"))
	f.Fuzz(func(t *testing.T, file []byte) {
		h, err := readHeader(bytes.NewReader(file))
		for _, name := range append(h.script, h.loader) {
			if err == nil && (!bytes.Contains(file, []byte(name)) || strings.Contains(name, "\x00")) {
				t.Fatalf("%q is not a name in the file", name)
			}
		}
	})
}
