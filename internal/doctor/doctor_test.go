package doctor

import (
	"context"
	"strings"
	"testing"
)

func fake(name string, state State) Check {
	return Check{Name: name, Probe: func(context.Context) Result {
		return Result{State: state, Detail: name + " detail", Fix: "mend " + name}
	}}
}

func optional(c Check) Check {
	c.OnlyFor = "limits.cpu"
	return c
}

func TestVerdictAndHint(t *testing.T) {
	for name, c := range map[string]struct {
		checks     []Check
		ok         bool
		hint, last string
	}{
		"all present":     {[]Check{fake("a", Present), optional(fake("b", Present))}, true, "", "can run here.\n"},
		"optional absent": {[]Check{fake("a", Present), optional(fake("b", Absent))}, true, "", "but not with limits.cpu.\n"},
		"undetermined":    {[]Check{fake("a", Undetermined)}, false, "a: undetermined (a detail); mend a", "Not present: a.\n"},
		"first required": {
			[]Check{optional(fake("a", Absent)), fake("b", Absent), fake("c", Absent)},
			false, "b: absent (b detail); mend b", "Not present: b, c.\n",
		},
	} {
		var out strings.Builder
		if ok := Run(t.Context(), &out, c.checks); ok != c.ok || !strings.HasSuffix(out.String(), c.last) {
			t.Errorf("%s: got %v and\n%s", name, ok, &out)
		}
		if hint := Hint(t.Context(), c.checks); hint != c.hint {
			t.Errorf("%s: got the hint %q, want %q", name, hint, c.hint)
		}
	}
}

func TestReport(t *testing.T) {
	checks := []Check{fake("a\x1b", Present), fake("bb", Absent), optional(fake("c", Absent))}
	checks[0].Name = "a"
	tried, untried := fake("d", Present), fake("e", Present)
	tried.After, untried.After = []string{"a"}, Required(checks)
	const want = `present       a   a\x1b detail
absent        bb  bb detail
              fix: mend bb
absent        c   c detail
              optional: only limits.cpu needs it
              fix: mend c
present       d   d detail
undetermined  e   not tried without bb
              fix: fix that first

A sandbox cannot run here. Not present: bb, e.
`
	var out strings.Builder
	if Run(t.Context(), &out, append(checks, tried, untried)) || out.String() != want {
		t.Errorf("got\n%s\nwant\n%s", &out, want)
	}
}

func TestHintTriesNothingOptional(t *testing.T) {
	Hint(t.Context(), []Check{optional(Check{Probe: func(context.Context) Result {
		t.Error("tried")
		return Result{}
	}})})
}
