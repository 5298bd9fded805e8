package responses

import (
	"strings"
	"testing"
	"time"
)

func TestWhatIsLeftOutKeepsItsDefault(t *testing.T) {
	s, err := Parse("\ufeffversion: 1\r\nper_hour: {sandbox: 0}\r\nnever_block: ['*.Corp.test', 10.0.0.0/8]\r\n")
	if err != nil {
		t.Fatal(err)
	}
	if len(s.Responses) != 2 || s.PerHour.Tenant != 30 || s.PerHour.Sandbox != 0 || s.WarmUp != 10*time.Minute {
		t.Errorf("%+v", s)
	}
	if r := s.Responses[0]; !r.Matches("x", "critical", "") || !r.Matches("x", "high", "") || r.Matches("x", "medium", "block") || !s.Responses[1].Matches("x", "low", "block") {
		t.Errorf("%+v", s.Responses)
	}
	for target, spared := range map[string]bool{"a.corp.test": true, "*.a.corp.test": true, "*.test": true, "10.1.1.1": true, "corp.test": false, "11.0.0.1": false} {
		if got := s.Spares(target); (got != "") != spared {
			t.Errorf("%s: %q", target, got)
		}
	}
	for text, want := range map[string]int{"[]": 0, "[{rule: 'external:*', do: Freeze, label: job}]": 1} {
		if s, err := Parse("version: 1\nresponses: " + text); err != nil || len(s.Responses) != want || want == 1 && !s.Responses[0].Matches("external:judge", "info", "") {
			t.Errorf("%s: %+v, %v", text, s, err)
		}
	}
}

func TestFaultsAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"neverblock: []":                                        "neverblock",
		"responses: [{do: block}]":                              "which findings",
		"responses: [{severity: hihg, do: block}]":              "hihg",
		"responses: [{severity: high, do: kill}]":               "kill",
		"responses: [{rule: 'fleet:scan', do: block}]":          "fleet:spread-scan",
		"responses: [{severity: high, do: block, label: job}]":  "no label",
		"responses: [{severity: high, do: freeze, label: a=b}]": "key alone",
		"responses: [{severity: high, do: freeze, for: 1h}]":    "only a block",
		"never_block: ['https://a.test']":                       "never_block",
	} {
		if _, err := Parse("version: 1\n" + text); err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "responses:") {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(Defaults)
	f.Fuzz(func(_ *testing.T, text string) { _, _ = Parse(text) })
}
