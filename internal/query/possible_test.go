package query

import (
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestConditionsThatNothingMeets(t *testing.T) {
	for _, c := range []struct {
		dead, twin, want string
		filterMay        bool
	}{
		{`kind == "http"`, `kind != "http.request"`, `no event has the kind "http"`, false},
		{`kind in ["exec", "dns"]`, `kind in ["process.exec", "dns.query"]`, `the kind "exec"`, false},
		{`kind in ["exec", "dns.query"]`, `kind in ["gap", "dns.query"]`, `the kind "exec"`, true},
		{`!(verdict != "denied")`, `verdict == "denied" || seq > 1`, "the choices are allow, deny, ask", false},
		{`kind.startsWith("files.")`, `kind.startsWith("file.")`, "no kind of event", false},
		{`finding.severity == "hgih"`, `!(finding.severity == "hgih") || seq > 0`, `did you mean "high"?`, false},
		{`finding.severity >= "medium" || seq > 0`, `finding.severity in ["medium"] || seq > 0`, "by the alphabet", false},
		{`process.exe == "curl"`, `process.exe.base() == "curl"`, "process.name", false},
		{`"sh" in process.ancestors`, `"sh" in process.argv`, "whole paths", false},
		{`file.path == ".env"`, `file.to == ".env"`, "base()", false},
		{`file.target().startsWith("~/.ssh")`, `file.path.startsWith("pipe")`, "no ~", false},
		{`"https://a.test" == http.host`, `"a.test" == http.host`, "no scheme", false},
		{`"main" in http.git.deletes`, `!("main" in http.git.deletes)`, "refs/heads/main", false},
		{`kind == "net.connect" && http.host != "a"`, `kind == "net.connect" && !has(http.host)`, "http comes only with http.request", false},
		{`kind == "tool.call" && http != null`, `kind == "tool.call" && http == null`, "has http", false},
		{`file.shared && !net.host.endsWith("a")`, `!(file.shared && net.host.endsWith("a"))`, "has file and net", false},
		{`kind == "gap" && file.shared`, `kind == "gap" && (seq > 1 ? true : file.shared)`, "has file", false},
		{`http.method == "post"`, `http.method.lower() == "post"`, "upper case", true},
		{`verdict == "ask"`, `verdict in ["ask", "deny"]`, "do not see", true},
		{`finding.rule == "a" || kind == "response"`, `kind in ["finding", "gap"]`, "see neither", true},
	} {
		_, asRule := Check(c.dead, Bool)
		if e, ok := errors.AsType[*Error](asRule); !ok || !strings.Contains(e.problem+" | "+e.hint, c.want) {
			t.Errorf("%s: got %#v, want %q", c.dead, asRule, c.want)
		}
		if _, err := Compile(c.dead); (err == nil) != c.filterMay {
			t.Errorf("%s as a filter: %v", c.dead, err)
		}
		_, asRule = Check(c.twin, Bool)
		if _, asFilter := Compile(c.twin); asRule != nil || asFilter != nil {
			t.Errorf("%s: %v, %v", c.twin, asRule, asFilter)
		}
	}
}

func TestNoEventMeetsWhatIsRefused(t *testing.T) {
	rng, refused := rand.New(rand.NewPCG(3, 4)), 0
	for i := range 1500 {
		c, err := check(ruleEnv, `kind == "net.connect" && (`+generate(rng, 'B', 1+i%3, false)+")", Bool)
		if err != nil || c.Root.checkPossible(true) == nil {
			continue
		}
		refused++
		program := c.Program()
		for range 30 {
			e := randomEvent(rng)
			e = &event.Event{Kind: event.NetConnect, Seq: e.Seq, Verdict: event.Allow, Net: e.Net, Process: e.Process}
			if e.Process != nil {
				e.Process.Exe = "/" + e.Process.Exe
			}
			if met, _ := program.Match(&Frame{Event: e, Workspace: "/a"}); met {
				t.Fatalf("%s is refused, and met by %+v", c.Source, e)
			}
		}
	}
	if refused < 100 {
		t.Errorf("only %d were refused", refused)
	}
}
