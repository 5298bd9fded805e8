package cli

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestThePushExamplePassesItsCases(t *testing.T) {
	const dir = "../../examples/push-branches/"
	if out, ok := runPolicyCommand("test " + dir + "policy.yaml " + dir + "cases.yaml"); !ok || !strings.HasSuffix(out, "13 passed, 0 failed\n") {
		t.Error(out)
	}
}

func TestPolicyTestAndRego(t *testing.T) {
	dir := policy.Resolve(t.TempDir())
	const rules = "package zariba\n\ndeny contains \"\\u001b[2Jno\" if {\n\tinput.http.path == \"/no\"\n}\n"
	utf16 := "\xff\xfe"
	for _, c := range strings.ReplaceAll(rules, "\n", "\r\n") {
		utf16 += string(c) + "\x00"
	}
	for name, content := range map[string]string{
		"p.yaml": `version: 1
files: {sensitive: [customers]}
network: {allow: [{host: a.test}, {host: model.test, trusted: true}], ask: [{host: b.test}]}
rego: [r.rego]`,
		"r.rego": rules, "wide.rego": utf16, "bom.rego": "\ufeff" + rules, "bad.rego": "package zariba\ndeny contains 1 if http.send({})",
		"wide.yaml":    "version: 1\nrego: [wide.rego, bom.rego]",
		"bad.yaml":     "version: 1\nrego: [bad.rego]\nrespond: {no-such-rule: kill}",
		"missing.yaml": "version: 1\nrego: [none.rego]",
		"good.yaml":    "version: 1\ncases: [{request: a.test/no, expect: deny, rule: rego}]",
		"failing.yaml": "version: 1\ncases:\n- {name: first, request: a.test, expect: allow}\n- {request: a.test/no, expect: allow}",
		"faulty.yaml":  "version: 1\ncases: [{request: a.test, expcet: allow}]",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	t.Chdir(dir)
	succeed := map[string]string{
		"test p.yaml good.yaml":                    "ok    GET https://a.test:443/no\n1 passed, 0 failed",
		"test --policy p.yaml good.yaml good.yaml": "2 passed",
		"test wide.yaml good.yaml --allow a.test":  "1 passed",
		"explain p.yaml":                           "tighten by " + dir + "/r.rego … trusted",
		"explain p.yaml a.test/no":                 "deny: … rule:   rego",
		"explain p.yaml b.test":                    "ask: … network.ask[0]",
		"explain p.yaml a.test":                    "allow: … once a sensitive file has been opened: deny (files.sensitive)",
		"explain p.yaml model.test":                "allow: … opened: allow (network.allow[1], which is trusted)",
		"explain p.yaml a.test --sensitive":        "deny: … rule:   files.sensitive",
		"explain p.yaml --file customers/list.csv": "allow: read … it is sensitive",
		"explain p.yaml --file r.rego":             "deny: read … its own policy",
	}
	fail := map[string]string{
		"test p.yaml failing.yaml":         "ok    first\nFAIL  GET https://a.test:443/no  (failing.yaml:4: … want: allow … got:  deny [rego] … 1 passed, 1 failed … exit status 1",
		"test p.yaml faulty.yaml":          `faulty.yaml:2: … did you mean "expect"?`,
		"test p.yaml none.yaml":            "no such file",
		"test p.yaml":                      "either files of cases or --replay",
		"test p.yaml good.yaml --replay=x": "either files of cases or --replay",
		"test":                             "name a policy",
		"check bad.yaml":                   "bad.rego:2:20: the built-in http.send is not available\n  hint: … no-such-rule",
		"check missing.yaml":               "missing.yaml:2: … none.rego: no such file",
		"explain bad.yaml":                 "http.send",
	}
	for wantOK, table := range map[bool]map[string]string{true: succeed, false: fail} {
		for args, want := range table {
			got, ok := runPolicyCommand(args)
			for part := range strings.SplitSeq(want, " … ") {
				if ok != wantOK || !strings.Contains(got, part) || strings.Contains(got, "\x1b") {
					t.Errorf("policy %s: success is %v, want %v and %q in\n%s", args, ok, wantOK, part, got)
				}
			}
		}
	}
	var result struct {
		Passed bool
		Got    struct{ Outcome, Rule string }
	}
	out, _ := runPolicyCommand("test p.yaml good.yaml --format json")
	if err := json.Unmarshal([]byte(out), &result); err != nil || !result.Passed || result.Got.Outcome != "deny" || result.Got.Rule != "rego" {
		t.Errorf("%s: %v", out, err)
	}
}
