package authorize

import (
	"errors"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestRulesThatCanNeverFire(t *testing.T) {
	// Each row has a rule, a part of it, what makes an accepted twin in its place, and the refusal.
	const d, r = `deny contains "x" if `, `respond contains "kill" if `
	for _, c := range [][4]string{
		{d + `input.kind == "process.exec"`, "process.exec", "tool.call", `p.rego:2:22: the rule can never fire: it never sees the kind "process.exec" | deny and ask see`},
		{d + `"dns.query" = input.kind`, `"dns`, `not "dns`, "or a detection"},
		{d + `input.kind in {"http", "dns.query"}`, `"http"`, `"http.request"`, "never sees the kind"},
		{d + `{ k := input.kind; k in ["http"] }`, "input.kind", `input.kind with input.kind as "http"`, "never sees the kind"},
		{d + `input.kind == "finding"`, d, r, "never sees the kind"},
		{d + `input.finding.rule == "a"`, d, r, "never sees input.finding"},
		{r + `input.http.host == "a"`, "http", "finding", "never sees input.http"},
		{d + `input.http.method == "post"`, "==", "!=", `upper case: "POST"`},
		{d + "input.http.method in writes\nwrites := {\"put\"}", `"put"`, `"put", "PUT"`, "upper case"},
		{"import input.http\n" + d + `http.method == "put"`, "http.method", "lower(http.method)", "upper case"},
		{r + `input.finding.severity == "severe"`, "severe", "high", "the choices are info, low"},
		{d + `{ some f in input.findings; f.severity == "High" }`, "High", "high", `did you mean "high"?`},
		{d + `"main" in input.http.git.updates`, "main", "refs/heads/main", `"refs/heads/main"`},
		{d + `{ some ref in input.http.git.deletes; ref in {"main"} }`, "; ref", "; not ref", "full name"},
		{d + `input.http.host == "API.test"`, "API", "api", "lower case"},
		{d + `input.net.host == "https://a.test"`, "https://", "", "no scheme"},
		{d + `input.process.exe == "curl"`, "exe", "name", "process.name"},
		{d + `{ input.net.port == 443; input.http.path == "/" }`, "input.net", "not input.net", "input.http never comes with"},
		{d + `{ input.kind == "tool.call"; input.http.host == "a" }`, "http.host", "tool.host", "never comes with"},
		{d + `{ input.http.host == "a"; input.kind == "tool.call" }`, `input.http.host == "a"`, `count([1 | input.http]) == 0`, "rule out the kind"},
		{d + `{ input.kind == "http" }`, "{ input", "{ false == input.sensitive; not input", "never sees"},
		{d + "bad\nbad if input.kind == \"http\"", "\nbad", "\nbad if input.tool\nbad", "p.rego:3:8"},
		{d + "bad\ndefault bad := false\nbad if input.kind == \"http\"", "false", "true", "never sees"},
		{d + "bad\ndefault bad := false\nbad if input.kind == \"http\"", "if bad", "if bad == false", "never sees"},
		{d + "bad\nbad if input.kind == \"http\"", "if bad", "if not bad", "never sees"},
		{d + "bad\nbad if input.kind == \"http\"", "if bad", `if bad with input.kind as "http"`, "never sees"},
		{d + "bad(1)\nbad(_) if { input.kind == \"http\" }", " }", " } else := true", "never sees"},
		{d + "bad[_]\nbad contains 1 if input.kind == \"http\"", "bad[_]", "count(bad) == 0", "never sees"},
		{d + "{ input.net; web }\nweb if input.http", "\nweb", "\nweb if input.net\nweb", "never comes with"},
		{d + "input.kind == \"http\"\ndeny contains \"y\" if input.net", `"y"`, `"x"`, "never sees"},
		{d + "input.kind == \"http\"\nask contains \"y\" if input.net", "input.net", `deny[_] with input.kind as "http"`, "never sees"},
		{d + "input.finding\n" + r + "input.sensitive", "input.sensitive", "count(deny) > 0", "never sees"},
		{`deny[m] { input.kind == "http"; m := "x" }`, " }", ` } { input.net; m := "y" }`, "never sees"},
		{r + `input.finding.severity >= "high"`, `severity >= "high"`, "rank >= 3", "by the alphabet"},
		{d + `count([f | some f in input.findings; not "low" < f.severity]) > 0`, `"low" < f.severity`, "1 < f.rank", "rank"},
		{d + `every f in input.findings { f.severity > "low" }`, "input.findings", "input.body.list", "by the alphabet"},
	} {
		_, err := New([]policy.Module{{Path: "p.rego", Text: "package zariba\n" + c[0]}})
		if f, ok := errors.AsType[*fault](err); !ok || !strings.Contains(f.text+" | "+f.hint, c[3]) {
			t.Errorf("%s: got %#v, want %q", c[0], f, c[3])
		}
		twin := strings.Replace(c[0], c[1], c[2], 1)
		if _, err := New([]policy.Module{{Path: "p.rego", Text: "package zariba\n" + twin}}); err != nil {
			t.Errorf("%s: %v", twin, err)
		}
	}
}

func TestRankOrdersFindings(t *testing.T) {
	r := compile(t, `deny contains "grave" if input.findings[_].rank >= 3`)
	for severity, want := range map[event.Severity]string{event.Medium: "allow", event.High: "deny rego: grave", event.Critical: "deny rego: grave"} {
		expect(t, r, request("GET", "a.test", "/"), Context{Findings: []event.Finding{{Severity: severity}}}, want)
	}
}

func TestOldSyntaxBesideNew(t *testing.T) {
	r := compile(t, `import future.keywords.in
deny[msg] { input.http.method in data.lib.writes; msg := "old" }
deny[msg] { input.body.force; msg = "forced" }`, "package lib\nwrites contains \"PUT\" if true")
	a := request("GET", "a.test", "/")
	expect(t, r, a, Context{}, "allow")
	expect(t, r, request("PUT", "a.test", "/"), Context{}, "deny rego: old")
	a.Unread = "it is a form"
	expect(t, r, a, Context{}, "deny rego:error: a Rego rule needs input.body")
}
