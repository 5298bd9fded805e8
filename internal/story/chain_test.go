package story

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const request = "http.request < net.connect < "

func TestWhichToolCall(t *testing.T) {
	for name, c := range map[string]struct {
		play func(*script) uint64
		want string
	}{
		"by command, among two": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "make", "make all")
			sh := s.exec(s.agent, "sh", "-lc", "make")
			s.exec(s.agent, "sh", "-lc", "make all")
			return s.denied(s.exec(sh, "curl"))
		}, "curl < sh < agent < command(make) < r1 < task"},
		"the outstanding one of two alike": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "curl#1")
			s.result("curl#1")
			s.answer(s.agent, "r2", "curl#2")
			return s.denied(s.exec(s.agent, "/usr/bin/curl"))
		}, "curl < agent < command(curl#2) < r2 < task"},
		"two alike at once": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "curl#1", "curl#2", "ls")
			return s.denied(s.exec(s.agent, "curl"))
		}, "curl < agent < ambiguous(?curl#1?curl#2) < r1 < task"},
		"what a command starts is its own": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "make", "curl")
			return s.denied(s.exec(s.exec(s.agent, "make"), "curl"))
		}, "curl < make < agent < command(make) < r1 < task"},
		"a background job, during a later call": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "serve")
			serve := s.exec(s.agent, "serve")
			s.result("serve")
			s.answer(s.agent, "r2", "ls")
			return s.denied(s.exec(serve, "curl"))
		}, "curl < serve < agent < command(serve) < r1 < task"},
		"typed into a shell that stays": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "bash")
			bash := s.exec(s.agent, "bash")
			s.result("bash")
			s.answer(s.agent, "r2", "curl 'a b'")
			return s.denied(s.exec(bash, "curl", "a b"))
		}, "curl < bash < agent < command(curl 'a b') < r2 < task"},
		"the only call outstanding": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "#fetch")
			return s.denied(s.agent)
		}, "agent < order(#fetch) < r1 < task"},
		"two outstanding, and no match": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "#a")
			s.answer(s.agent, "r2", "#b")
			return s.denied(s.exec(s.agent, "curl"))
		}, "curl < agent < ambiguous(?#a?#b) < task"},
		"a helper that outlives its call": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "#a")
			helper := s.exec(s.agent, "helper")
			s.result("#a")
			s.answer(s.agent, "r2", "#b")
			return s.denied(helper)
		}, "helper < agent < ambiguous(?#a?#b) < task"},
		"none outstanding": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "ls")
			s.result("ls")
			return s.denied(s.exec(s.agent, "curl"))
		}, "curl < agent < task"},
		"a match after the result is weak": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "curl")
			s.result("curl")
			return s.denied(s.exec(s.agent, "curl"))
		}, "curl < agent < order(curl) < r1 < task"},
		"a process that started before the call is no match": {func(s *script) uint64 {
			curl := s.exec(s.agent, "curl")
			s.answer(s.agent, "r1", "curl", "ls")
			return s.denied(curl)
		}, "curl < agent < ambiguous(?curl?ls) < r1 < task"},
		"another process's call": {func(s *script) uint64 {
			s.answer(s.exec(s.agent, "other"), "r1", "curl")
			return s.denied(s.exec(s.agent, "curl"))
		}, "curl < agent < task"},
		"a denied call": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "curl")
			s.events[len(s.events)-2].Verdict = event.Deny
			return s.denied(s.exec(s.agent, "curl"))
		}, "curl < agent < task"},
		"answers on one WebSocket": {func(s *script) uint64 {
			socket := s.request(s.agent, "model.test", event.Allow, "model")
			s.answerOn(socket, "r1", "ls")
			s.answerOn(socket, "r2", "curl")
			seq := s.denied(s.exec(s.agent, "curl"))
			s.answerOn(socket, "r3")
			return seq
		}, "curl < agent < command(curl) < r2 < task"},
		"an agent within an agent": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "inner")
			inner := s.exec(s.agent, "inner")
			s.answer(inner, "r2", "curl")
			return s.denied(s.exec(inner, "curl"))
		}, "curl < inner < agent < command(curl) < r2 < command(inner) < r1 < task"},
		"a request to the model is no tool": {func(s *script) uint64 {
			s.answer(s.agent, "r1", "ls")
			next := s.request(s.agent, "model.test", event.Allow, "model")
			s.answerOn(next, "r2")
			return next.Seq
		}, "agent < task"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t)
			for _, step := range s.explains(c.play(s), request+c.want).Steps {
				if step.Role == "tool call" && step.Inferred.Grounds == "" {
					t.Error("the link has no grounds")
				}
			}
		})
	}
}

func TestMatch(t *testing.T) {
	for _, c := range []struct {
		command string
		argv    []string
		want    int
	}{
		{"ls -l | wc", []string{"bash", "-lc", "ls -l | wc"}, fullMatch},
		{"ls", []string{"bash", "-c", "-l", "source x && eval 'ls' </dev/null"}, fullMatch},
		{"echo 'a'", []string{"sh", "-c", `exec sh -c 'echo '"'"'a'"'"''`}, fullMatch},
		{`echo "$a"`, []string{"sh", "-c", `eval "echo \"\$a\""`}, fullMatch},
		{"echo lo…", []string{"sh", "-c", "echo long"}, fullMatch},
		{"git status\nnpm test", []string{"sh", "-c", "npm test"}, someMatch},
		{"ls", []string{"sh", "-c", "ls -l"}, noMatch},
		{"ls", []string{"git", "x", "ls"}, noMatch},
		{"…", []string{"sh", "-c", "ls"}, noMatch},
		{"", []string{"sh", "-c", ""}, noMatch},
	} {
		if got := match(c.command, c.argv); got != c.want {
			t.Errorf("%q against %q gives %d, want %d", c.command, c.argv, got, c.want)
		}
	}
}

func TestChainsLeadThroughForks(t *testing.T) {
	const rest = " < agent < command(job) < r1 < task"
	start := func() (*script, *event.Process) {
		s := newScript(t)
		s.answer(s.agent, "r1", "job", "other")
		return s, s.exec(s.agent, "sh", "-c", "job")
	}
	s, sh := start()
	s.explains(s.denied(s.fork(sh)), request+"sh < sh"+rest)

	// Another shell has the same program and ancestors, so only ids tell them apart.
	s, sh = start()
	s.exec(s.agent, "sh", "-c", "other")
	outer := s.fork(sh)
	s.add(event.Event{Kind: event.ProcessFork, Process: outer})
	inner := s.fork(outer)
	s.add(event.Event{Kind: event.ProcessFork, Process: inner})
	s.exit(sh)
	s.explains(s.denied(s.exec(inner, "curl")), request+"curl < sh < sh < sh"+rest)

	s, sh = start()
	if c := s.explains(s.denied(s.exec(s.fork(sh), "curl")), request+"curl < sh < task"); !strings.Contains(strings.Join(c.Notes, ""), "were not found") {
		t.Errorf("a parent that is not in the log gives the notes %q", c.Notes)
	}
}

func TestSideCauses(t *testing.T) {
	s := newScript(t)
	cat, curl := s.exec(s.agent, "cat"), s.exec(s.agent, "curl")
	const byCat, byCurl = "cat < agent < task", request + "curl < agent < task"
	open := s.add(event.Event{Kind: event.FileOpen, Verdict: event.Allow, Process: cat, File: &event.File{Path: "/w/customers", Sensitive: true}})
	s.add(event.Event{Kind: event.PolicyChange, Process: cat, Policy: &event.Policy{Restrict: "sensitive", Cause: open}})
	s.exit(cat)
	s.explains(s.request(curl, "a.test", event.Deny, "files.sensitive").Seq, byCurl+"; denied under policy.change; set by file.open < "+byCat)

	finding := s.finding(open, "first", event.High, "block", "a.test")
	s.finding(2, "second", event.High, "block", "*.b.test")
	const toFinding = "; denied under policy.change; in answer to finding; set off by "
	s.explains(s.request(curl, "a.test", event.Deny, "response:block").Seq, byCurl+toFinding+"file.open < "+byCat)
	s.explains(s.request(curl, "x.b.test", event.Deny, "response:block").Seq, byCurl+toFinding+"process.exec < task")
	s.explains(finding+1, "response; in answer to finding; set off by file.open < "+byCat)

	lifted := s.finding(2, "third", event.High, "isolate", "")
	s.add(event.Event{Kind: event.PolicyChange, Policy: &event.Policy{Lift: "isolate", Finding: lifted}})
	s.add(event.Event{Kind: event.PolicyChange, Policy: &event.Policy{Restrict: "isolate", By: "ann"}})
	if c := s.explains(s.request(curl, "c.test", event.Deny, "response:isolate").Seq, byCurl+"; denied under policy.change < task"); !strings.Contains(c.Causes[0].Steps[0].Text, "by=ann") {
		t.Errorf("got %+v", c.Causes[0])
	}

	stopped := s.request(curl, "d.test", event.Deny, "detection:own").Seq
	s.finding(stopped, "own", event.Critical, "kill", "")
	if c := s.explains(stopped, byCurl); len(c.Effects) != 2 || c.Effects[0].Severity != "critical" || !strings.HasPrefix(c.Effects[1].Text, "kill") {
		t.Errorf("its effects are %+v", c.Effects)
	}
	s.explains(s.add(event.Event{Kind: event.SandboxEnd, Run: &event.Run{End: event.EndDetection}}), "sandbox.end; ended by response; in answer to finding; set off by "+byCurl)
	s.explains(0, "finding; set off by "+byCurl)
}

func TestApprovalsSayWhoAnswered(t *testing.T) {
	s := newScript(t)
	held := s.request(s.agent, "a.test", event.Ask, "ask")
	asked := s.add(event.Event{Kind: event.ApprovalStep, Approval: &event.Approval{ID: "q", State: event.Asked, Cause: held.Seq}})
	s.add(event.Event{Kind: event.ApprovalStep, Approval: &event.Approval{ID: "q", State: event.Rejected, Cause: held.Seq, By: "ann"}})
	outcome := *held
	outcome.Verdict = event.Deny
	s.explains(s.add(outcome), request+"agent < task; decided by approval; about "+request+"agent")
	for _, seq := range []uint64{held.Seq, asked, 0} {
		var out strings.Builder
		if err := s.why(seq).WriteText(&out); err != nil || !strings.Contains(out.String(), "rejected by=ann") {
			t.Errorf("event %d: %v\n%s", seq, err, &out)
		}
	}
}

func TestALongLineOfAncestorsIsCutInTheMiddle(t *testing.T) {
	s := newScript(t)
	s.answer(s.agent, "r1", "loop")
	p := s.exec(s.agent, "loop")
	for range 1000 {
		p = s.exec(p, "again")
	}
	c := s.why(s.denied(p))
	if got := s.outline(c); !strings.HasSuffix(got, "again < loop < agent < command(loop) < r1 < task") || !slices.Contains(c.Notes, "986 ancestors are left out.") {
		t.Errorf("got %s, %q", got, c.Notes)
	}
}

func TestWhyRefusesWhatIsNotThere(t *testing.T) {
	s := newScript(t)
	survey := surveyOf(s.log)
	s.denied(s.agent) // as a running sandbox would
	if _, err := survey.Why(s.log, 3); err == nil || !strings.Contains(err.Error(), "the last is 2") {
		t.Errorf("got %v", err)
	}
	if s.events = s.events[:1]; func() bool { _, err := survey.Why(s.log, 2); return err == nil }() {
		t.Error("a log that shrank gives no error")
	}
	if _, err := NewSurvey().Why(s.log, 0); !errors.Is(err, ErrEmpty) {
		t.Errorf("got %v", err)
	}
}
