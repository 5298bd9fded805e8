package summary

import (
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func render(t testing.TB, events ...*event.Event) string {
	t.Helper()
	s := New("/w")
	for _, e := range events {
		e.Sandbox = "0123456789ab"
		s.Observe(e)
	}
	return text(t, s)
}

func text(t testing.TB, s *Summary) string {
	var b strings.Builder
	if err := s.Write(&b); err != nil {
		t.Fatal(err)
	}
	return b.String()
}

// body returns the lines between the title and the last, without their padding.
func body(summary string) string {
	lines := strings.Split(summary, "\n")
	for i, line := range lines {
		lines[i] = strings.Join(strings.Fields(line), " ")
	}
	return strings.Join(lines[1:len(lines)-2], " | ")
}

// fileEvents reads steps such as "create a; rename a b".
func fileEvents(script string) (events []*event.Event) {
	for step := range strings.SplitSeq(script, ";") {
		words := strings.Fields(step)
		kind, op := words[0], words[0]
		switch kind {
		case "mkdir":
			kind, op = "create", "dir"
		case "rmdir":
			kind, op = "delete", "dir"
		case "replace":
			kind = "rename"
		}
		f := &event.File{Path: "/w/" + words[1], Op: op, Shared: true}
		if len(words) > 2 {
			f.To = "/w/" + words[2]
		}
		events = append(events, &event.Event{Kind: event.Kind("file." + kind), Verdict: event.Allow, File: f})
	}
	return events
}

func TestWholeRun(t *testing.T) {
	start := time.Unix(1e9, 0)
	node := &event.Process{Exe: "/usr/bin/node"}
	exec := func(p *event.Process) *event.Event {
		return &event.Event{Kind: event.ProcessExec, Verdict: event.Allow, Process: p}
	}
	request := func(reason string) *event.Event {
		return &event.Event{Kind: event.HTTPRequest, Verdict: event.Allow, Reason: reason, HTTP: &event.HTTP{Host: "api.example", Port: 443}}
	}
	lookup := func(kind string) *event.Event {
		return &event.Event{Kind: event.DNSQuery, Verdict: event.Deny, Rule: "default", Process: node, DNS: &event.DNS{Name: "other.example", Type: kind}}
	}
	got := render(t, append(fileEvents("write src/a.js; create b.txt"),
		&event.Event{Time: start, Kind: event.SandboxStart, Run: &event.Run{Name: "fix", Command: []string{"agent", "fix it"}}},
		exec(node), exec(node), exec(&event.Process{Exe: "/usr/bin/dash", Name: "sh"}),
		&event.Event{Kind: event.FileCreate, Verdict: event.Allow, File: &event.File{Path: "/tmp/private"}},
		request(""), request("connection refused"), lookup("A"), lookup("AAAA"),
		&event.Event{Kind: event.HTTPRequest, HTTP: &event.HTTP{Host: "api.example", Port: 443, Status: 200}}, // a slow answer
		&event.Event{Kind: event.SecretUse, Verdict: event.Allow, Secret: &event.Secret{Name: "KEY", Host: "api.example"}},
		&event.Event{Kind: event.FileOpen, Verdict: event.Deny, Rule: "builtin:secrets", Process: node, File: &event.File{Path: "/w/.env", Op: "read"}},
		&event.Event{Kind: event.Gap, Reason: "a record was malformed", Gap: &event.GapInfo{Source: "ring", Lost: 2}},
		&event.Event{Kind: event.SandboxLimit, Run: &event.Run{Limit: "time"}},
		&event.Event{Time: start.Add(61 * time.Second), Kind: event.SandboxEnd, Run: &event.Run{End: event.EndLimit, Limit: "time", Status: new(124)}},
	)...)
	const want = `zariba: sandbox 0123456789ab (fix) was stopped by a limit with status 124 after 1m1s
  ran       agent 'fix it' (3 programs: node ×2, sh)
  created   b.txt
  modified  src/a.js
  reached   api.example (2 requests, 1 failed: connection refused)
  secrets   KEY at api.example
  limit hit time (limits.time in the policy)
  log gap   a record was malformed (2 events lost)
  denied    reach other.example by node; to allow: --allow other.example
  denied    read .env by node; to allow: files: {except: [.env]}
  more      zariba events 0123456789ab
`
	if got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestNetEffectOnFiles(t *testing.T) {
	for script, want := range map[string]string{
		"open a":                                         "",
		"create t; write t; delete t":                    "",
		"create t; delete t; write t":                    "",
		"rename a b; rename b a":                         "",
		"mkdir d; create d/t; delete d/t; rmdir d":       "",
		"create .git/index.lock; delete .git/index.lock": "",
		"write a; delete a":                              "deleted a",
		"delete a; create a":                             "modified a",
		"rename a a~; create a; write a; delete a~":      "modified a",
		"create t; write t; replace t a":                 "modified a",
		"create t; write t; rename t a":                  "created a",
		"create a; create t; replace t a":                "created a",
		"replace a b":                                    "modified b | renamed a → b",
		"rename a b; rename b c":                         "renamed a → c",
		"rename a b; delete b":                           "deleted a",
		"write d/a; rename d e; delete e/b":              "modified e/a | renamed d/ → e/ | deleted d/b",
		"mkdir t; create t/a; rename t d":                "created d/a",

		"delete d/a; delete d/b; rmdir d":                      "deleted d/",
		"delete d/a; delete d/b; rmdir d; mkdir d; create d/a": "modified d/a | deleted d/b",
		"mkdir d": "created d/",
		"create .git/x.lock; rename .git/x.lock .git/x":                   "modified .git/",
		"rename .git/a .git/b; delete .git/c":                             "modified .git/",
		"mkdir node_modules; create node_modules/a":                       "created node_modules/",
		"write p/node_modules/a/node_modules/b":                           "modified p/node_modules/",
		"rename a .git/a":                                                 "renamed a → .git/a",
		"write x/a; write b; write c; write d; write e; write f; write g": "modified b, c, d, e, f, g and 1 more",
	} {
		if got := body(render(t, fileEvents(script)...)); got != want {
			t.Errorf("%s: got %q, want %q", script, got, want)
		}
	}
}

func TestMemoryIsBounded(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	s, before, long := New("/w"), heap(), strings.Repeat("x", 200)
	flood := func(format string) {
		for i := range 100_000 {
			name := fmt.Sprintf(format, i, long)
			s.Observe(&event.Event{Kind: event.FileWrite, File: &event.File{Path: name, Shared: true}})
			if i < 5000 {
				s.Observe(&event.Event{Kind: event.ProcessExec, Process: &event.Process{Name: name}})
				s.Observe(&event.Event{Kind: event.FileOpen, Verdict: event.Deny, File: &event.File{Path: name}})
			}
		}
	}
	flood("/w/node_modules/%d/%s")
	s.Observe(fileEvents("write main.go")[0])
	if got := text(t, s); !strings.Contains(got, "main.go, node_modules/\n") || strings.Contains(got, "more changed") {
		t.Errorf("a large folded folder hides other changes:\n%s", got)
	}
	flood("/w/%d/%s")
	if grown := heap() - before; grown > 3*maxTreeBytes/2 {
		t.Errorf("it holds %d bytes", grown)
	}
	if got := text(t, s); !strings.Contains(got, "more changed") || !strings.Contains(got, "10000 programs") || strings.Count(got, "\n") > 12 {
		t.Errorf("got\n%s", got)
	}
}

func FuzzHostileEvents(f *testing.F) {
	f.Add("/w/a\x1b[2J\n", "/w/\u202e\u009b\xff")
	f.Add("/w/a/b", "/w/a")
	f.Add("/", "//")
	f.Fuzz(func(t *testing.T, a, b string) {
		var events []*event.Event
		for _, verdict := range []event.Verdict{event.Allow, event.Deny} {
			for _, e := range []event.Event{
				{Kind: event.SandboxStart, Run: &event.Run{Name: a, Command: []string{b}, Limit: a}},
				{Kind: event.SandboxEnd, Time: time.Unix(1, 0), Run: &event.Run{}},
				{Kind: event.FileWrite, File: &event.File{Path: a, Shared: true}},
				{Kind: event.FileRename, File: &event.File{Path: a, To: b, Op: "replace", Shared: true}},
				{Kind: event.FileRename, File: &event.File{Path: b, To: a, Shared: true}},
				{Kind: event.FileDelete, File: &event.File{Path: b, Shared: true}},
				{Kind: event.HTTPRequest, HTTP: &event.HTTP{Host: a, Path: b}},
				{Kind: event.DNSQuery, DNS: &event.DNS{Name: a, Type: "A"}},
				{Kind: event.ProcessExec},
			} {
				for _, rule := range []string{"default", "builtin:git", b} {
					e := e
					e.Verdict, e.Rule, e.Reason, e.Process = verdict, rule, a, &event.Process{Exe: b}
					events = append(events, &e)
				}
			}
		}
		got := render(t, events...)
		if strings.Count(got, "\n") > 20 || strings.ContainsFunc(got, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("got %q", got)
		}
	})
}

func BenchmarkObserveOpen(b *testing.B) {
	s, e := New("/w"), fileEvents("open a")[0]
	for b.Loop() {
		s.Observe(e)
	}
	if err := s.Write(io.Discard); err != nil {
		b.Fatal(err)
	}
}

func TestRefreshesReplaysAndLateDenials(t *testing.T) {
	request := &event.HTTP{Host: "a.test", Upstream: "192.0.2.1:443"}
	for want, events := range map[string][]*event.Event{
		"refresh TOK: it failed":      {{Kind: event.SecretRefresh, Rule: "gateway:secret", Reason: "it failed", Secret: &event.Secret{Name: "TOK"}}},
		"replayed a.test (1 request)": {{Kind: event.HTTPRequest, Verdict: event.Allow, HTTP: &event.HTTP{Host: "a.test", Replayed: true}}},
		"reached a.test (1 request, 1 then denied)": {
			{Kind: event.HTTPRequest, Verdict: event.Allow, HTTP: request}, {Kind: event.HTTPRequest, Verdict: event.Deny, HTTP: request},
		},
	} {
		if got := body(render(t, events...)); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
