package policy

import (
	"os"
	"testing"
)

func TestAnOriginGivesTheSamePolicyOnceItsFilesAreGone(t *testing.T) {
	dir, host := t.TempDir(), Options{Workspace: t.TempDir(), Home: t.TempDir()}
	for name, text := range map[string]string{
		"top.yaml":    "version: 1\nextends: [parent.yaml, builtin:npm]\nrego: [rules.rego]\n",
		"parent.yaml": "version: 1\nnetwork: {deny: [{host: bad.example.test}]}\n",
		"rules.rego":  "package zariba\n",
	} {
		if err := os.WriteFile(dir+"/"+name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	options := host
	options.File, options.Allow = dir+"/top.yaml", []string{"flag.example.test"}
	first, err := Load(options)
	if err != nil {
		t.Fatal(err)
	}
	granted, err := first.WithAllow("later.example.test")
	if err != nil || os.RemoveAll(dir) != nil {
		t.Fatal(err)
	}
	for _, want := range []*Policy{first, granted} {
		if got, err := want.Origin.Load(host); err != nil || got.Digest != want.Digest {
			t.Errorf("%v\n%v\n%v", err, got.Describe(), want.Describe())
		}
	}
}
