package query

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// samples are known by their letters: file, http, exit and start.
var samples = map[rune]*event.Event{
	'f': {Seq: 1, Kind: event.FileOpen, Verdict: event.Deny, File: &event.File{Path: "/w/.env", Shared: true},
		Process: &event.Process{PID: 7, Exe: "/bin/cat", Argv: []string{"cat", ".env"}}},
	'h': {Seq: 2, Kind: event.HTTPRequest, Verdict: event.Allow, HTTP: &event.HTTP{Host: "a.example", Port: 443, Status: 200}},
	'e': {Seq: 3, Kind: event.ProcessExit, Process: &event.Process{Status: new(0)}},
	's': {Seq: 4, Time: time.Unix(2e9, 0), Kind: event.SandboxStart, Run: &event.Run{Labels: map[string]string{"team": "x"}}},
}

func TestMatch(t *testing.T) {
	for expression, want := range map[string]string{
		`true`:                                          "fhes",
		`kind == "file.open"`:                           "f",
		`verdict != "deny"`:                             "hes",
		`seq > 2`:                                       "es",
		`http.host == "a.example"`:                      "h",
		`http.host != "b.example"`:                      "h",
		`!(http.host == "b.example")`:                   "h",
		`http.port == 443 && http.status < 300`:         "h",
		`http.host.endsWith(".example") || file.shared`: "fh",
		`file.path.matches("\\.env$")`:                  "f",
		`has(http.host)`:                                "h",
		`!has(http.host)`:                               "fes",
		`http != null`:                                  "h",
		`process == null`:                               "hs",
		`process.status == 0`:                           "e",
		`process.status != 1`:                           "e",
		`has(process.status)`:                           "e",
		`".env" in process.argv`:                        "f",
		`process.argv.exists(a, a == "cat")`:            "f",
		`run.labels.team == "x"`:                        "s",
		`time > timestamp("2030-01-01T00:00:00Z")`:      "s",
	} {
		filter, err := Compile(expression)
		if err != nil {
			t.Errorf("%s: %v", expression, err)
			continue
		}
		for letter, e := range samples {
			if got, err := filter.Match(e); err != nil || got != strings.ContainsRune(want, letter) {
				t.Errorf("%s on %s: %v, %v", expression, e.Kind, got, err)
			}
		}
	}
}

func TestMistakesAreExplained(t *testing.T) {
	for expression, want := range map[string]string{
		`http.hots == "x"`:       "did you mean http.host?",
		`verdcit == "deny"`:      "did you mean verdict?",
		`Kind == "gap"`:          "did you mean kind?",
		`exe == "x"`:             "did you mean process.exe?",
		`file.host == "x"`:       "http.host or model.host or net.host",
		`file.size > 1`:          "the fields are file.decoy, file.op, file.path",
		`verdict == deny`:        "text needs quotes",
		`sandbox.name == "x"`:    "sandbox is a string",
		`http.host`:              "type string, not true or false",
		`dyn(kind)`:              "not true or false",
		`http.status == "200"`:   "no matching overload",
		`kind = "gap"`:           "at column 6",
		`kind.matches("(")`:      "invalid matches argument",
		``:                       "Syntax error",
		strings.Repeat("!", 2e4): "size exceeds limit",
	} {
		_, err := Compile(expression)
		var explained *Error
		if !errors.As(err, &explained) {
			t.Errorf("%.40s: got %v", expression, err)
		} else if got := err.Error() + "; " + explained.Hint(); !strings.Contains(got, want) {
			t.Errorf("%.40s: got %s, want %s", expression, got, want)
		}
	}
}

func TestFailuresAreNotMistakenForNoMatch(t *testing.T) {
	const ten = "[0,1,2,3,4,5,6,7,8,9]"
	for expression, costly := range map[string]bool{
		`process.argv[5] == "x"`: false,
		strings.Repeat(ten+".all(x, ", 8) + "x >= 0" + strings.Repeat(")", 8): true,
	} {
		filter, err := Compile(expression)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := filter.Match(samples['f']); got || err == nil || errors.Is(err, ErrTooCostly) != costly {
			t.Errorf("%s: %v, %v", expression, got, err)
		}
	}
}

func FuzzCompile(f *testing.F) {
	f.Add(`[http, file].exists(o, o == null) || dyn(http).host == "x"`)
	f.Add(`event.HTTP{host: "x"}.host == string(type(process))`)
	f.Fuzz(func(t *testing.T, expression string) {
		filter, err := Compile(expression)
		if err != nil {
			return
		}
		for _, e := range samples {
			if match, err := filter.Match(e); match && err != nil {
				t.Errorf("a match with the error %v", err)
			}
		}
	})
}
