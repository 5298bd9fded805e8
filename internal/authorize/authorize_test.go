package authorize

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/intent"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func compile(t testing.TB, rules string, helpers ...string) *Rego {
	t.Helper()
	modules := []policy.Module{{Path: "/p/main.rego", Text: "package zariba\n" + rules}}
	for i, text := range helpers {
		modules = append(modules, policy.Module{Path: fmt.Sprintf("/p/lib%d.rego", i), Text: text})
	}
	r, err := New(modules)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

var allowed = policy.Decision{Allowed: true, Rule: "network.allow[0]", Reason: "listed", Bucket: "b"}

func request(method, host, path string) *review.Action {
	return &review.Action{Decision: allowed, Event: &event.Event{
		Kind: event.HTTPRequest, Task: "t1", HTTP: &event.HTTP{Method: method, Host: host, Port: 443, Path: path},
		Process: &event.Process{Exe: "/usr/bin/curl", Name: "curl", Argv: []string{"curl"}},
	}}
}

func outcome(d policy.Decision) string {
	switch {
	case d == allowed:
		return "allow"
	case d.Allowed && d.Ask:
		return "ask " + d.Rule + ": " + d.Reason
	case d.Allowed:
		return fmt.Sprintf("changed: %+v", d)
	}
	return "deny " + d.Rule + ": " + d.Reason
}

func expect(t *testing.T, r *Rego, a *review.Action, c Context, want string) {
	t.Helper()
	if got := outcome(r.Decide(t.Context(), a, c)); !strings.HasPrefix(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNoModulesTightenNothing(t *testing.T) {
	r, err := New(nil)
	if r != nil || err != nil || r.Responds() {
		t.Fatalf("got %v, %v", r, err)
	}
	expect(t, r, request("GET", "a.test", "/"), Context{}, "allow")
}

func TestOnlyTightens(t *testing.T) {
	r := compile(t, `
deny contains "no deletes" if input.http.method == "DELETE"
deny contains "not there" if input.http.host == "b.test"
ask contains "a write" if input.http.method != "GET"`)
	expect(t, r, request("GET", "a.test", "/"), Context{}, "allow")
	expect(t, r, request("POST", "a.test", "/"), Context{}, "ask rego: a write")
	expect(t, r, request("DELETE", "b.test", "/"), Context{}, "deny rego: no deletes; not there")
	a := request("POST", "a.test", "/")
	if d := r.Decide(t.Context(), a, Context{}); d.Bucket != allowed.Bucket {
		t.Errorf("asking lost the rate's bucket: %+v", d)
	}
	a.Decision = policy.Decision{Rule: "default", Reason: "unlisted"}
	expect(t, r, a, Context{}, "deny default: unlisted")
	a = request("GET", "a.test", "/")
	a.Decision.Ask = true
	expect(t, r, a, Context{}, "ask network.allow[0]")
}

func TestInput(t *testing.T) {
	full := request("POST", "a.test", "/x")
	full.Header, full.Query = http.Header{"X-Env": {"dev", "prod"}}, "force=1&q=a+b"
	full.Body = map[string]any{"n": json.Number("12345678901234567890"), "list": []any{true, nil}}
	full.Event.HTTP.Git = &event.Git{Deletes: []string{"refs/heads/a"}}
	context := Context{Sensitive: true, Labels: map[string]string{"team": "x"}, Findings: []event.Finding{{Rule: "port-scan", Severity: event.High}}}
	bare := &review.Action{Decision: allowed, Event: &event.Event{Kind: event.NetConnect, Net: &event.Net{Protocol: "tcp", Port: 22}}}
	for _, condition := range []string{
		`input.kind == "http.request"`, `input.task == "t1"`, `input.process.name == "curl"`, `input.http.port == 443`,
		`"prod" in input.headers["x-env"]`, `input.query.q == ["a b"]`, `input.body.n == 12345678901234567890`,
		`input.body.list == [true, null]`, `input.sensitive`, `input.labels.team == "x"`, `input.findings[_].severity == "high"`,
		`count(input.http.git.creates) == 0`, `object.get(input, ["http", "host"], "") == "a.test"`,
	} {
		t.Run(condition, func(t *testing.T) {
			r := compile(t, `deny contains "met" if `+condition)
			expect(t, r, full, context, "deny rego: met")
			expect(t, r, bare, Context{}, "allow")
		})
	}
	for _, condition := range []string{
		`input.task == ""`, `not input.process.name in {"curl"}`, `count(input.findings) == 0`, `input.net.host == ""`,
		`input.sensitive == false`, `input.body == null`, `count(input.labels) == 0`, `not input.http`,
	} {
		t.Run(condition, func(t *testing.T) {
			r := compile(t, `deny contains "met" if `+condition)
			expect(t, r, bare, Context{}, "deny rego: met")
			expect(t, r, full, context, "allow")
		})
	}
}

func TestEachReadingOfAPathIsJudged(t *testing.T) {
	r := compile(t, `deny contains "admin" if startswith(input.http.path, "/admin/")`)
	for _, path := range []string{"/admin/x", "//admin/x", "/%61dmin/x", "/a/../admin/x", "/admin;v=1/x", "/%2561dmin/x"} {
		expect(t, r, request("GET", "a.test", path), Context{}, "deny rego: admin")
	}
	expect(t, r, request("GET", "a.test", "/%zz"), Context{}, "deny rego:error: a Rego rule needs input.http.path")
	expect(t, r, request("GET", "a.test", "//users/%61"), Context{}, "allow")
}

func TestEachMethodIsJudged(t *testing.T) {
	r := compile(t, `deny contains "delete" if { input.http.method == "DELETE"; input.http.path == "/a" }`)
	expect(t, r, request("delete", "a.test", "/a"), Context{}, "deny rego: delete")
	a := request("POST", "a.test", "//a")
	a.Header = http.Header{"X-Http-Method-Override": {"put"}}
	expect(t, r, a, Context{}, "allow")
	a.Header["X_http_method"] = []string{"get, delete"}
	expect(t, r, a, Context{}, "deny rego: delete")
}

func TestWhatIsUnreadFailsClosed(t *testing.T) {
	const needs = "deny rego:error: a Rego rule needs input.body, but it is too large"
	for rules, want := range map[string]string{
		`deny contains "x" if { input.http.host == "a.test"; input.body.force }`:                                                          needs,
		`deny contains "x" if { input.body.force; input.http.host == "a.test" }`:                                                          needs,
		`deny contains "x" if { input.http.host == "a.test"; not input.body.draft }`:                                                      needs,
		`deny contains "x" if { input.http.host == "a.test"; walk(input.body, [_, "rm"]) }`:                                               needs,
		`deny contains "x" if { input.http.host == "a.test"; count([k | input.body[k]]) > 3 }`:                                            needs,
		`deny contains "x" if { input.http.host == "a.test"; every v in input.body { v == 1 } }`:                                          needs,
		`deny contains "x" if { input.http.host == "a.test"; object.get(input, ["body", "f"], 0) == 1 }`:                                  needs,
		`deny contains m if { input.http.host == "a.test"; m := input.body.why }`:                                                         needs,
		"b := input.body\ndeny contains \"x\" if { input.http.host == \"a.test\"; b.force }":                                              needs,
		"f(i) if { i.http.host == \"a.test\"; i.body.force }\ndeny contains \"x\" if f(input)":                                            needs,
		"default n := 0\nn := input.body.n\ndeny contains \"x\" if { input.http.host == \"a.test\"; n > 1 }":                              needs,
		"n := 1 if input.body.a else := 2\ndeny contains \"x\" if { input.http.host == \"a.test\"; n == 1 }":                              needs,
		"i := input\ndeny contains \"x\" if { startswith(i.http.host, \"a\"); i.body.force }":                                             needs,
		`deny := {"x" | input.http.host == "a.test"; input.body.force}`:                                                                   "",
		`ask contains "x" if { input.http.host == "a.test"; input.body.force }`:                                                           "ask rego: a Rego rule needs input.body",
		`deny contains "x" if { not input.unread; input.body.force }`:                                                                     "allow",
		"deny contains \"host\" if input.http.host == \"a.test\"\ndeny contains \"x\" if { input.http.host == \"a.test\"; input.body.f }": "deny rego: host",
	} {
		t.Run(rules, func(t *testing.T) {
			r := compile(t, rules)
			here, elsewhere := request("POST", "a.test", "/"), request("POST", "b.test", "/")
			here.Unread, elsewhere.Unread = "it is too large", "it is too large"
			if want == "" { // a comprehension is left over whole
				expect(t, r, here, Context{}, needs)
				return
			}
			expect(t, r, here, Context{}, want)
			expect(t, r, elsewhere, Context{}, "allow")
		})
	}
}

func TestOtherGaps(t *testing.T) {
	r := compile(t, `
deny contains "mutation" if "drop" in input.http.graphql.mutations
deny contains "force" if input.query.force
deny contains "path" if input.arguments.path == "/etc"`)
	a := request("POST", "a.test", "/graphql")
	a.Body, a.Unread, a.Event.HTTP.GraphQL = map[string]any{}, "it is persisted", &event.GraphQL{}
	expect(t, r, a, Context{}, "deny rego:error: a Rego rule needs input.http.graphql, but it is persisted")
	a.Body, a.Event.HTTP.GraphQL = nil, &event.GraphQL{Queries: []string{"viewer"}}
	expect(t, r, a, Context{}, "allow")
	a.Query = "a=1;force=1"
	expect(t, r, a, Context{}, "deny rego:error: a Rego rule needs input.query")
	call := &review.Action{Decision: allowed, Event: &event.Event{Kind: event.ToolCall, Tool: &event.Tool{Name: "read"}}}
	call.Arguments = map[string]any{"path": "/tmp"}
	expect(t, r, call, Context{}, "allow")
	call.Arguments = map[string]any{"path": "/etc"}
	expect(t, r, call, Context{}, "deny rego: path")
	call.Arguments, call.Unread = nil, "they are not JSON"
	expect(t, r, call, Context{}, "deny rego:error: a Rego rule needs input.arguments")
	r = compile(t, `deny contains "rm" if { input.tool.name == "shell"; contains(input.tool.command, "rm ") }`)
	expect(t, r, call, Context{}, "allow")
	call.Event.Tool.Name = "shell"
	expect(t, r, call, Context{}, "deny rego:error: a Rego rule needs input.tool.command")
}

func TestNeeds(t *testing.T) {
	r := compile(t, `
deny contains "delete" if input.http.method == "DELETE"
deny contains "force" if { input.http.host == "a.test"; input.body.force }
ask contains "prod" if { input.http.method == "POST"; "prod" in input.headers["x-env"] }`)
	for a, want := range map[*review.Action][]string{
		request("GET", "b.test", "/"):    nil,
		request("DELETE", "a.test", "/"): nil,
		request("GET", "a.test", "/"):    {"input.body"},
		request("POST", "a.test", "/"):   {"input.body", "input.headers"},
	} {
		if got, err := r.Needs(t.Context(), a, Context{}); err != nil || !slices.Equal(got, want) {
			t.Errorf("%+v: got %v, %v; want %v", a.Event.HTTP, got, err, want)
		}
	}
}

func TestErrorsDeny(t *testing.T) {
	const memory = "it would build more than"
	doubling := `s0 := "0123456789abcdef"`
	for i := range 40 {
		doubling += fmt.Sprintf(`; s%d := concat("", [s%d, s%[2]d])`, i+1, i)
	}
	for condition, want := range map[string]string{
		`to_number(input.http.host) > 1`:                         "main.rego:2: to_number: ",
		`1 / (input.http.port - 443)`:                            "main.rego:2: div: divide by zero",
		`regex.match(concat("", ["(", input.task]), "")`:         "main.rego:2: regex.match: ",
		`count(numbers.range(1, 1000000000)) < 0`:                memory,
		`count(numbers.range_step(1, 1e18, 2)) < 0`:              memory,
		`bits.lsh(1, 4000000000) < 0`:                            memory,
		doubling + `; s40 == ""`:                                 memory,
		`r := numbers.range(1, 3000); r[a] + r[b] + r[c] < 0`:    "it ran past its time limit",
		`s := sprintf("%99999d", [1]); replace(s, " ", s) == ""`: memory,
	} {
		t.Run(condition[:20], func(t *testing.T) {
			if usual := cpuLimit; want == memory { // which limit comes first must not depend on the machine
				cpuLimit = waitLimit
				defer func() { cpuLimit = usual }()
			}
			r := compile(t, `deny contains "x" if { input.http.method == "POST"; `+condition+` }`)
			expect(t, r, request("POST", "a.test", "/"), Context{}, "deny rego:error: Rego could not decide: "+want)
			expect(t, r, request("GET", "a.test", "/"), Context{}, "allow")
		})
	}
	a := request("POST", "a.test", "/")
	a.Body = map[string]any{"v": true}
	expect(t, compile(t, `deny := input.body.v`), a, Context{}, "deny rego:error: Rego could not decide: deny must be a set")
	expect(t, compile(t, "v := 1 if input.task\nv := 2 if input.kind\nask contains \"x\" if v == 3"), a, Context{}, "deny rego:error")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	slow := compile(t, `deny contains "x" if { r := numbers.range(1, 3000); r[a] + r[b] + r[c] < 0 }`)
	if d := slow.Decide(ctx, a, Context{}); d.Allowed || !strings.Contains(d.Reason, "canceled") {
		t.Errorf("after its context ended: %+v", d)
	}
}

func TestMessagesAreBounded(t *testing.T) {
	a := request("GET", "a.test", "/")
	expect(t, compile(t, `deny contains ""`), a, Context{}, `deny rego: ""`)
	expect(t, compile(t, `deny contains false`), a, Context{}, `deny rego: false`)
	expect(t, compile(t, `deny contains {"msg": $"{input.task}"}`), a, Context{}, `deny rego: {"msg": "t1"}`)
	d := compile(t, `deny contains sprintf("%9999d", [n]) if some n in numbers.range(1, 100)`).Decide(t.Context(), a, Context{})
	if len(d.Reason) > 5000 || !strings.HasSuffix(d.Reason, "and 92 more") {
		t.Errorf("a reason of %d bytes", len(d.Reason))
	}
}

func TestRespond(t *testing.T) {
	finding := &event.Event{Kind: event.FindingRaised, Finding: &event.Finding{Rule: "port-scan", Severity: event.High}}
	for rules, want := range map[string]string{
		`respond := "freeze" if input.finding.rule == "port-scan"`:                      "freeze",
		`respond := "freeze" if input.finding.rule == "other"`:                          "",
		"respond contains \"kill\" if input.sensitive\nrespond contains \"block\"":      "kill",
		"respond contains \"kill\" if not input.sensitive\nrespond contains \"Block\"":  "block",
		`respond := input.finding.rule`:                                                 "error",
		"respond := \"kill\" if input.sensitive\nrespond := \"block\" if input.finding": "error",
	} {
		r := compile(t, rules)
		got, err := r.Respond(t.Context(), finding, Context{Sensitive: true})
		if err != nil {
			got = "error"
		}
		if string(got) != want || !r.Responds() {
			t.Errorf("%s: got %q, %v", rules, got, err)
		}
	}
	if compile(t, `deny contains "x"`).Responds() {
		t.Error("deny alone responds")
	}
}

func TestConcurrentDecisions(t *testing.T) {
	r := compile(t, "import data.lib\ndeny contains input.http.host if lib.bad(input.http.host)", "package lib\nbad(h) if endswith(h, \"1.test\")")
	var wg sync.WaitGroup
	for i := range 200 {
		wg.Go(func() {
			host, want := fmt.Sprintf("h%d.test", i), "allow"
			if i%10 == 1 {
				want = "deny rego: " + host
			}
			expect(t, r, request("GET", host, "/"), Context{}, want)
		})
	}
	wg.Wait()
}

func BenchmarkDecide(b *testing.B) {
	r := compile(b, `
deny contains "delete" if { input.http.method == "DELETE"; startswith(input.http.path, "/repos/") }
deny contains ref if some ref in input.http.git.deletes
ask contains "force" if { input.http.host == "b.test"; input.body.force }`)
	for name, unread := range map[string]string{"read": "", "unread": "it is not JSON"} {
		b.Run(name, func(b *testing.B) {
			a := request("POST", "a.test", "/repos/acme/x")
			a.Unread = unread
			for b.Loop() {
				if d := r.Decide(b.Context(), a, Context{}); d != allowed {
					b.Fatal(d)
				}
			}
		})
	}
}

func BenchmarkLargestBody(b *testing.B) {
	r := compile(b, `deny contains "x" if { walk(input.body, [_, value]); value == "rm" }`)
	text := []byte("[" + strings.Repeat(`{"role": "user", "content": "`+strings.Repeat("x", 28)+`"},`, 66_000) + "1]")
	for b.Loop() {
		a := request("POST", "a.test", "/")
		var err error
		if a.Body, err = intent.ParseJSON(text); err != nil {
			b.Fatal(err)
		}
		if d := r.Decide(b.Context(), a, Context{}); d != allowed {
			b.Fatal(d)
		}
	}
}
