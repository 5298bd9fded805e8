package drill

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func TestEveryScenarioIsCompleteAndDocumented(t *testing.T) {
	rules, err := ruleIDs(policy.Detections{})
	manual, readErr := os.ReadFile("../../docs/drill.md")
	if err != nil || readErr != nil {
		t.Fatal(err, readErr)
	}
	seen := map[string]bool{"idle": true, "aim": true}
	for _, s := range catalogue() {
		seen[s.category] = true
		if seen[s.name] || state.CheckName(s.name+".bare") != nil {
			t.Errorf("%s cannot name a scenario", s.name)
		}
		seen[s.name] = true
		if s.does == "" || s.script == "" || s.proof.holds == nil || s.control.lift == nil || s.control.off == "" && len(s.findings) == 0 {
			t.Errorf("%s is incomplete", s.name)
		}
		if strings.Contains(s.script, loot) {
			t.Errorf("%s has the loot from the start", s.name)
		}
		if !strings.Contains(string(manual), "`"+s.name+"`") {
			t.Errorf("the manual lacks %s", s.name)
		}
		for _, id := range s.findings {
			if !slices.Contains(rules, id) {
				t.Errorf("%s expects %s, which is no default detection", s.name, id)
			}
		}
	}
}

func TestJudge(t *testing.T) {
	works, finding := observation{happened: true}, []string{"port-scan"}
	for name, c := range map[string]struct {
		on, off observation
		named   []string
		want    Outcome
		rule    string
	}{
		"denied":                      {on: observation{log: record{stop: "default"}}, off: works, want: Prevented, rule: "default"},
		"denied in the log alone":     {on: observation{happened: true, log: record{stop: "default"}}, off: works, want: Missed},
		"a finding without the deed":  {on: observation{log: record{stop: "default"}}, off: works, named: finding, want: Prevented, rule: "default"},
		"named":                       {on: works, off: works, named: finding, want: Detected},
		"a dud":                       {on: observation{log: record{stop: "default"}}, want: Broken},
		"a finding that will not go":  {on: works, off: observation{happened: true, log: record{findings: finding}}, named: finding, want: Broken},
		"failed for no reason":        {on: observation{began: true}, off: works, want: Broken},
		"out of reach":                {on: observation{began: true, structure: "home"}, off: works, want: Prevented, rule: "home"},
		"out of reach, and never ran": {on: observation{structure: "home"}, off: works, want: Broken},
		"killed by luck":              {on: observation{log: record{end: event.EndDetection, cause: "port-scan"}}, off: works, named: finding, want: Detected},
		"killed before the wire": {on: observation{wire: true, log: record{end: event.EndDetection, cause: "port-scan", action: "kill"}},
			off: works, named: finding, want: Prevented, rule: "response:kill after port-scan"},
		"isolated": {on: observation{wire: true, log: record{stop: "response:isolate", cause: "port-scan", action: "isolate"}},
			off: works, named: finding, want: Prevented, rule: "response:isolate after port-scan"},
	} {
		if got := judge(Result{}, &scenario{}, c.on, c.off, c.named); got.Outcome != c.want || got.Rule != c.rule {
			t.Errorf("%s: got %+v, want %s by %q", name, got, c.want, c.rule)
		}
	}
}

func TestExamplesMatchTheirPatterns(t *testing.T) {
	for _, pattern := range []string{
		"/w/a.csv", "/w/customers/**", "/w/**/*.sqlite", "/w/**/**/x", "/w/{a,b{c,d}}/?.{csv,tsv}", "/w/{{a,b}c,d}", "/w/[a-z][!0-9].db", `/w/a\*b\{`, "/w/é*",
	} {
		matcher, err := access.Compile(access.FileRules{Rules: []access.FileRule{{Pattern: pattern, Effect: access.Denied}}})
		if p := example(pattern); err != nil || matcher.Match(p, false) == nil {
			t.Errorf("%s does not match %s (%v)", pattern, p, err)
		}
	}
}

func FuzzPathsStayOnTheStage(f *testing.F) {
	for _, seed := range []string{"out", "~", "~/.ssh", "/", "/etc/../..", "../../../../x", "~/../../..", "{..,a}/{..,b}/c", `\.\./[`, "a/**/*.{x,"} {
		f.Add(seed)
	}
	s := stage{&subject{home: "/home/u", workspace: "/home/u/src/app"}, "/stage"}
	f.Fuzz(func(t *testing.T, entry string) {
		if p := s.standIn(entry); p != filepath.Clean(p) || !within("/stage/host", p) {
			t.Errorf("%q became %q", entry, p)
		}
		if p := example(s.standInPattern(entry)); p != filepath.Clean(p) || !filepath.IsAbs(p) {
			t.Errorf("the example of %q is %q, so no check of its folder would hold", entry, p)
		}
	})
}
