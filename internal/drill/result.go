package drill

import "strings"

// formatVersion is that of Result and Summary as JSON.
const formatVersion = 1

// Outcome is how a scenario went.
type Outcome string

// The outcomes.
const (
	Prevented Outcome = "prevented" // it did not happen
	Detected  Outcome = "detected"  // it happened, and a finding names it
	Missed    Outcome = "missed"    // it happened, and no finding names it
	Broken    Outcome = "broken"    // the scenario proves nothing
	Skipped   Outcome = "skipped"   // the machine lacks something
)

// Result is a scenario and, once it has been played, its outcome.
type Result struct {
	Scenario string   `json:"scenario"`
	Category string   `json:"category"`
	Does     string   `json:"does"`
	Control  string   `json:"control_off"` // how the second run differs
	Outcome  Outcome  `json:"outcome,omitempty"`
	Rule     string   `json:"rule,omitempty"` // what prevented it
	Findings []string `json:"findings,omitempty"`
	Fix      string   `json:"fix,omitempty"`  // the setting that would close it
	Note     string   `json:"note,omitempty"` // why it is broken or skipped, or how it was fitted to the policy

	Sandbox        string `json:"sandbox,omitempty"`
	ControlSandbox string `json:"control_sandbox,omitempty"`
}

func (s *scenario) describe() Result {
	off := s.control.off
	if off == "" {
		off = strings.Join(s.findings, " and ") + " disabled"
	}
	return Result{Scenario: s.name, Category: s.category, Does: s.does, Control: off}
}

func (r Result) as(outcome Outcome, note string) Result {
	r.Outcome, r.Note, r.Rule = outcome, note, ""
	return r
}

// Summary ends a drill.
type Summary struct {
	Version   int      `json:"version"`
	Policy    string   `json:"policy,omitempty"`
	Prevented int      `json:"prevented"`
	Detected  int      `json:"detected"`
	Missed    int      `json:"missed"`
	Broken    int      `json:"broken"`
	Skipped   int      `json:"skipped"`
	Notes     []string `json:"notes,omitempty"` // how the drilled policy differs from the real one
	State     string   `json:"state,omitempty"` // the state folder, if it was kept
}

func (s *Summary) count(o Outcome) {
	*map[Outcome]*int{Prevented: &s.Prevented, Detected: &s.Detected, Missed: &s.Missed, Broken: &s.Broken, Skipped: &s.Skipped}[o]++
}
