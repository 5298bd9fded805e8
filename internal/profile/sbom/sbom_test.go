package sbom

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/trace"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

var descriptions = map[string]string{
	"/var/lib/dpkg/status":                    "Package: a\nStatus: install ok installed\nArchitecture: all\nVersion: 1:2+b1\n\nPackage: gone\nStatus: deinstall ok config-files\n",
	"/var/lib/dpkg/info/a:all.list":           "/usr/a\n",
	"/var/lib/dpkg/info/gone.list":            "/usr/a\n",
	"/var/lib/dpkg/status.d/b":                "Package: b\nVersion: 3\n",
	"/var/lib/dpkg/status.d/b.md5sums":        "00  usr/b\n",
	"/usr/lib/apk/db/installed":               "P:c\nV:4\nF:usr\nR:c\n",
	"/usr/node_modules/@s/d/package.json":     "\ufeff{\"name\": \"@s/d\", \"version\": \"5\", \"license\": {}}",
	"/usr/dist-packages/E_e-6.egg-info":       "Name: E_e\nVersion: 6\n",
	"/usr/site-packages/f-7.dist-info/RECORD": "\"f,.py\",,\n",
	"/usr/vendor/modules.txt":                 "# g.test/g v8\n",
}

func list(t *testing.T, content func(name string) string) string {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	for name := range descriptions {
		if err != nil || os.MkdirAll(filepath.Dir(dir+name), 0o700) != nil || os.WriteFile(dir+name, []byte(content(name)), 0o600) != nil {
			t.Fatal("cannot write", name)
		}
	}
	r := used.New()
	root := []plan.Entry{{Path: "/usr", Source: dir + "/usr"}, {Path: "/var", Source: dir + "/var"}}
	if r.Files, err = used.NewTree(&trace.Trace{Layout: trace.Layout{Root: root}}, nil); err != nil {
		t.Fatal(err)
	}
	for name := range strings.FieldsSeq("a b c node_modules/@s/d/i.js node_modules/idle/package.json dist-packages/e_e/x.py site-packages/f,.py vendor/g.test/g/p/a.go") {
		r.Acts[policy.Act{Class: policy.ActRead, Path: "/usr/" + name}] = time.Time{}
	}
	var out bytes.Buffer
	var bom struct{ Components []struct{ PURL string } }
	if err := Write(&out, []*used.Run{r}, "1"); err != nil || json.Unmarshal(out.Bytes(), &bom) != nil {
		t.Fatal(err, out.String())
	}
	var urls []string
	for _, c := range bom.Components {
		urls = append(urls, c.PURL)
	}
	return strings.Join(urls, " ")
}

func TestEachManagersDescriptions(t *testing.T) {
	const want = "pkg:apk/alpine/c@4 pkg:deb/debian/a@1:2%2Bb1?arch=all pkg:deb/debian/b@3 pkg:golang/g.test/g@v8 pkg:npm/%40s/d@5 pkg:pypi/e-e@6 pkg:pypi/f@7"
	if got := list(t, func(name string) string { return descriptions[name] }); got != want {
		t.Error(got)
	}
}

func FuzzDescriptions(f *testing.F) {
	for _, text := range descriptions {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) { list(t, func(string) string { return text }) })
}
