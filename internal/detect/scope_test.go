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
