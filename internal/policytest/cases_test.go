package policytest

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func load(t testing.TB, file, workspace string) *policy.Policy {
	t.Helper()
	p, err := policy.Load(policy.Options{File: file, Workspace: workspace, Home: workspace + "/../home", Getenv: func(string) string { return "" }})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func write(t testing.TB, name, text string) string {
	t.Helper()
	if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return name
}

func TestCases(t *testing.T) {
	workspace := policy.Resolve(t.TempDir())
	p := load(t, "testdata/policy.yaml", workspace)
	cases, err := ReadCases("testdata/cases.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range cases {
		if r, err := c.Run(t.Context(), p, workspace); err != nil || !r.Passed {
			t.Errorf("%+v, %v", r, err)
		}
	}
	for _, spoil := range []func(*Case){
		func(c *Case) { c.Expect = "ask" }, func(c *Case) { c.Rule = "rego" }, func(c *Case) { c.Reason = "other" }, func(c *Case) { c.Expect = "alert" },
	} {
		c := cases[0]
		spoil(&c)
		if r, err := c.Run(t.Context(), p, workspace); err != nil || r.Passed {
			t.Errorf("%+v, %v", r, err)
		}
	}
}

var faultyCases = map[string]string{
	`{request: a.test}`:                                                 "expects nothing",
	`{request: a.test, expect: allowed}`:                                `expects "allowed"`,
	`{request: a.test, read: a, expect: deny}`:                          "2 actions",
	`{expect: none}`:                                                    "no action",
	`{read: a, body: x, expect: deny}`:                                  "need a request",
	`{request: GET a b, expect: deny}`:                                  "not a request",
	`{request: "ftp://a.test", expect: deny}`:                           "unknown scheme",
	`{request: a.test, body: {n: 010}, expect: deny}`:                   "not a number",
	`{request: a.test, process: {nam: x}, expect: deny}`:                `cases[0].process: unknown key "nam"`,
	`{request: a.test, sensitive: maybe, expect: deny}`:                 "true or false",
	`{tool: {}, expect: deny}`:                                          "no name",
	`{findings: [{rule: a, severity: grave}], expect: alert}`:           "needs a rule and a severity",
	`{events: [{kind: file.open}], expect: none}`:                       "lacks its details",
	`{events: [{kind: finding}], expect: none}`:                         "never see",
	`{events: [{kind: process.exit, repeat: 999999}], expect: none}`:    "more than",
	`{events: [{kind: net.connect, net: {port: 70000}}], expect: none}`: "out of range",
	``: "no cases",
}

func TestFaultyCases(t *testing.T) {
	dir := policy.Resolve(t.TempDir())
	p := load(t, "", dir)
	for text, want := range faultyCases {
		cases, err := ReadCases(write(t, dir+"/c.yaml", "version: 1\ncases: ["+text+"]"))
		if err == nil {
			_, err = cases[0].Run(t.Context(), p, dir)
		}
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "c.yaml:") {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
	for text, want := range map[string]string{"cases: []": "version is missing", "version: 2": "unknown version", "- a": "version is missing"} {
		if _, err := ReadCases(write(t, dir+"/c.yaml", text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func FuzzCases(f *testing.F) {
	for text := range faultyCases {
		f.Add(text)
	}
	f.Add(`{request: api.test/pay, body: {amount: 1}, events: [{kind: http.request, http: {host: a}}], expect: allow}`)
	dir := policy.Resolve(f.TempDir())
	p := load(f, "testdata/policy.yaml", dir)
	f.Fuzz(func(t *testing.T, text string) {
		cases, err := ReadCases(write(t, filepath.Join(t.TempDir(), "c.yaml"), "version: 1\ncases: ["+text+"]"))
		if err != nil {
			return
		}
		if r, err := cases[0].Run(t.Context(), p, dir); err == nil && r.Passed && r.Got.Outcome != r.Want.Outcome {
			t.Fatalf("%+v", r)
		}
	})
}

func TestTheDocsExamplesHold(t *testing.T) {
	blocks := func(page, language string) (texts []string) {
		doc, err := os.ReadFile("../../docs/" + page)
		if err != nil {
			t.Fatal(err)
		}
		for _, block := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(doc), -1) {
			texts = append(texts, block[1])
		}
		return texts
	}
	dir := policy.Resolve(t.TempDir())
	write(t, dir+"/payments.rego", "package zariba\n"+strings.ReplaceAll(strings.Join(blocks("rego.md", "rego"), ""), "package zariba", ""))
	p := load(t, write(t, dir+"/p.yaml", blocks("rego.md", "yaml")[0]+"files: {sensitive: [customers]}"), dir)
	cases, err := ReadCases(write(t, dir+"/c.yaml", blocks("policy-test.md", "yaml")[0]))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range cases {
		if r, err := c.Run(t.Context(), p, dir); err != nil || !r.Passed {
			t.Errorf("%+v, %v", r, err)
		}
	}
}
