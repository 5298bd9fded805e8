package view

import (
	"os"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestAHubsPathBringsNoInstallationOfItsChoice(t *testing.T) {
	prefix, system, workspace := policy.Resolve(t.TempDir()), policy.Resolve(t.TempDir()), policy.Resolve(t.TempDir())
	for _, err := range []error{
		os.Mkdir(prefix+"/bin", 0o700), os.Mkdir(prefix+"/share", 0o700), os.WriteFile(prefix+"/bin/tool", nil, 0o700), os.Symlink(prefix, system+"/link"),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	setting := func(dir string) []byte { return []byte("version: 1\nenv: ['PATH=" + dir + "']") }
	bin, empty := prefix+"/bin", []byte("version: 1")
	for name, c := range map[string]struct {
		own     []byte
		layer   policy.Package
		ownPath []string
		shown   bool
	}{
		"the user's policy":      {setting(bin), policy.Package{}, nil, true},
		"on the user's PATH too": {empty, policy.Package{Text: setting(bin)}, []string{bin + "/"}, true},
		"a layer":                {empty, policy.Package{Text: setting(bin)}, nil, false},
		"a layer's parent":       {empty, policy.Package{Text: []byte("version: 1\nextends: [p.yaml]"), Files: map[string][]byte{"p.yaml": setting(bin)}}, nil, false},
		"by dots":                {empty, policy.Package{Text: setting(system + "/../../../../../.." + bin)}, nil, false},
		"by a link":              {empty, policy.Package{Text: setting(system + "/link/bin")}, nil, false},
	} {
		p, err := policy.Parse(c.own, policy.Options{Workspace: workspace, Central: policy.Central{Layers: []policy.Layer{{ID: "baseline@1", Package: c.layer}}}})
		if err != nil {
			t.Fatal(name, err)
		}
		b := &builder{
			Request: &Request{Policy: p, Command: "tool", Workspace: workspace, State: "/nowhere"}, home: "/nobody",
			entries: map[string]plan.Entry{system: {Path: system, Source: system}}, env: map[string]string{},
		}
		b.policyEnv()
		b.SearchPath = b.searchPath()
		if b.addCommand(c.ownPath); b.fromHost(prefix+"/share/notes") != c.shown {
			t.Errorf("%s: the view has %v", name, b.entries)
		}
	}
}
