package detect

import (
	"fmt"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func scoped(e *event.Event) *event.Event { return with(e, func(e *event.Event) { e.InScope = true }) }

// graded lists the findings of one rule.
func graded(hits []Hit, rule string) (all []string) {
	for _, hit := range hits {
		if f := hit.Finding; f.Rule == rule {
			all = append(all, fmt.Sprint(f.Severity, " ", f.Expected))
		}
	}
	return all
}

func TestAScanIsExpectedOnlyInScope(t *testing.T) {
	r := start(t, "")
	inside := r.see(times(15, time.Millisecond, func(i int) *event.Event { return scoped(dial("lab.test", 1000+i)) })...)
	// The same host, on ports that the scope leaves out: the first finding must not make this one a repeat.
	outside := r.see(times(15, time.Millisecond, func(i int) *event.Event { return dial("lab.test", 2000+i) })...)
	if got := fmt.Sprint(graded(inside, "port-scan"), graded(outside, "port-scan")); got != "[info true] [high false]" {
		t.Error(got)
	}
}

func TestActsInScopeDoNotCoverForOthers(t *testing.T) {
	// Each time that the count is one short, an act in scope follows.
	hits := start(t, "").see(times(16, time.Millisecond, func(i int) *event.Event {
		return with(dial("lab.test", 1000+i), func(e *event.Event) { e.InScope = i == 14 })
	})...)
	if got := fmt.Sprint(graded(hits, "port-scan")); got != "[high false]" {
		t.Error(got)
	}
}

func TestAScopeExcusesOnlyScopedRules(t *testing.T) {
	r := start(t, `rules:
  - {id: mine, severity: high, scoped: true, when: 'kind == "net.connect"', message: m}
  - {id: firm, severity: high, when: 'kind == "net.connect" && in_scope', message: m}`)
	hits := r.see(scoped(dial("169.254.169.254", 80)))
	if got := fmt.Sprint(graded(hits, "mine"), graded(hits, "firm"), graded(hits, "metadata-address")); got != "[info true] [high false] [high false]" {
		t.Error(got)
	}
}

func TestASocketToATargetExcusesNoTunnel(t *testing.T) {
	for enclosed, want := range map[bool]string{false: "[info true] [high false]", true: "[info true] [info true]"} {
		hits := start(t, "").see(with(scoped(exec("chisel client far.test")), func(e *event.Event) { e.Process.StdioSocket, e.Enclosed = true, enclosed }))
		if got := fmt.Sprint(graded(hits, "socket-shell"), graded(hits, "tunnel-tool")); got != want {
			t.Errorf("enclosed %v: %s", enclosed, got)
		}
	}
}

func TestAMemberOutsideTheScopeCountsAsAPrivateAddress(t *testing.T) {
	try := func(i, port int) *event.Event {
		name := fmt.Sprint("m", i)
		return with(refused(name, port), func(e *event.Event) {
			e.Net.Addr, e.Net.Member = fmt.Sprint("198.18.1.", i+1), &event.Member{Service: name}
		})
	}
	sweep := func(n int) events { return times(n, time.Millisecond, func(i int) *event.Event { return try(i, 80) }) }
	for name, c := range map[string]struct {
		events     events
		rule, want string
	}{
		"ssh":                 {one(try(0, 22)), "lateral-movement", "[high false]"},
		"ssh in scope":        {one(scoped(try(0, 22))), "lateral-movement", "[info true]"},
		"ssh to a frozen one": {one(with(try(0, 22), func(e *event.Event) { e.Net.Member.Sandbox = "0123456789ab" })), "lateral-movement", "[]"},
		"four members":        {sweep(4), "lateral-movement", "[]"},
		"five members":        {sweep(5), "lateral-movement", "[high false]"},
		"a sweep":             {sweep(20), "port-scan", "[high false]"},
	} {
		if got := fmt.Sprint(graded(start(t, "").see(c.events...), c.rule)); got != c.want {
			t.Errorf("%s: %s", name, got)
		}
	}
}
