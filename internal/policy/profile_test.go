package policy

import (
	"os"
	"strings"
	"testing"
)

const sampleProfile = `version: 1
programs: {./a: any}
files: {read: ["~/x/**"]}
destinations: ["TCP://*.Example.com:443", "icmp://[2001:DB8::1]"]
requests: {"get https://API.example.com/": [/a/*]}
`

func TestAProfileIsReadStrictly(t *testing.T) {
	opts := Options{Workspace: "/w", Home: "/no-such-home"}
	p, err := ParseProfile("p.yaml", []byte("\ufeff"+strings.ReplaceAll(sampleProfile, "\n", "\r\n")), opts)
	if err != nil {
		t.Fatal(err)
	}
	for _, a := range []Act{
		{Class: ActProgram, Path: "/w/a", SHA256: "b"}, {Class: ActRead, Path: "/no-such-home/x/y"},
		{Class: ActDestination, Host: "a.example.com", Protocol: "tcp", Port: 443}, {Class: ActDestination, Host: "2001:db8::1", Protocol: "icmp"},
		{Class: ActRequest, Method: "GET", Protocol: "https", Host: "api.example.com", Port: 443, Path: "/a/b"},
	} {
		if ok, _ := p.Has(a); !ok {
			t.Errorf("it lacks %+v", a)
		}
	}
	for text, want := range map[string]string{
		"program: {}":                               `p.yaml:2:1: unknown key "program"`,
		"programs: {/a: sha256:ab}":                 "is not a hash",
		"programs: {/a: }":                          "expected text",
		"programs: {/a: []}":                        "the list is empty",
		"files: {read: ['/a/[']}":                   "bad [ ] range",
		"destinations: [a.test:443]":                "wrong or missing protocol",
		"destinations: ['tcp://a.test']":            "wrong or missing protocol",
		"requests: {'https://a.test': [/]}":         "not a method and an origin",
		"requests: {'GET https://a.test/path': []}": "requests",
		"requests: {'GET https://a.test': [a]}":     "not the path of a request",
		"requests: {'* https://a.test': [/]}":       "not one method",
		"requests: {'GET,PUT https://a.test': [/]}": "not one method",
		"denied: {denied: {}}":                      "unknown key",
	} {
		if _, err := ParseProfile("p.yaml", []byte("version: 1\n"+text), opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestAProfileIsPartOfItsPolicy(t *testing.T) {
	dir := resolve(t.TempDir()).path
	load := func(profile string) *Policy {
		if err := os.WriteFile(dir+"/p.yaml", []byte(profile), 0o600); err != nil {
			t.Fatal(err)
		}
		p, err := Parse([]byte("version: 1\nprofile: p.yaml"), Options{Workspace: dir, Home: dir})
		if err != nil || len(p.Sources) != 1 || !p.Detections.Profiled() {
			t.Fatal(p, err)
		}
		return p
	}
	digest := load(sampleProfile).Digest
	if load("# a comment\n"+sampleProfile).Digest != digest || load(strings.Replace(sampleProfile, "read", "write", 1)).Digest == digest {
		t.Error("the digest does not follow what the profile says")
	}
}

func FuzzProfile(f *testing.F) {
	f.Add([]byte(sampleProfile))
	f.Fuzz(func(_ *testing.T, text []byte) {
		if p, err := ParseProfile("p", text, Options{Workspace: "/w", Home: "/no-such-home"}); err == nil {
			for class := range ActClasses {
				p.Has(Act{Class: class, Path: "/w/a", Host: "a.test", Denied: true})
			}
		}
	})
}
