package event

import "slices"

// Severity says how grave a finding is.
type Severity string

// The severities.
const (
	Info     Severity = "info"
	Low      Severity = "low"
	Medium   Severity = "medium"
	High     Severity = "high"
	Critical Severity = "critical"
)

// Severities lists them, the mildest first.
var Severities = []Severity{Info, Low, Medium, High, Critical}

// Rank orders severities. It is negative for an unknown one.
func (s Severity) Rank() int { return slices.Index(Severities, s) }

// Finding details finding, which is known by its event's Seq. That event has the
// process of its cause, and repeats Rule and Message as its rule and reason.
type Finding struct {
	Rule     string   `json:"rule"`
	Severity Severity `json:"severity"`
	Message  string   `json:"message"`
	Attack   string   `json:"attack,omitempty"` // a MITRE ATT&CK technique, as in T1046
	// Heuristic means that the rule guesses, and is wrong at times either way.
	Heuristic bool     `json:"heuristic,omitempty"`
	Cause     uint64   `json:"cause,omitempty"`   // the Seq of the event that set it off
	Related   []uint64 `json:"related,omitempty"` // some of the earlier events that count towards it
	Count     uint64   `json:"count,omitempty"`   // what a threshold had reached
	// Host or Binary is what the finding is about, and so what a block closes.
	Host   string `json:"host,omitempty"`
	Binary string `json:"binary,omitempty"`
	By     string `json:"by,omitempty"` // who submitted it, if no rule raised it

	// Expected means that the act is within a scope. The severity is then Info, and there is no response.
	Expected bool `json:"expected,omitempty"`
	// Peer means that Host is a member of the sandbox's group, and so no host that another sandbox could mean.
	Peer bool `json:"peer,omitempty"`
}

// Response details response.
type Response struct {
	Action  string `json:"action"`            // alert, block, isolate, freeze, kill or release
	Finding uint64 `json:"finding,omitempty"` // the Seq of the finding; absent if a person asked
	Target  string `json:"target,omitempty"`  // the host or binary that is blocked
	By      string `json:"by,omitempty"`      // the setting that chose it, or who asked
}

// ApprovalState is a step in the life of a question.
type ApprovalState string

// The steps. A question is asked, and then takes exactly one of the others.
const (
	Asked     ApprovalState = "asked"
	Approved  ApprovalState = "approved"
	Rejected  ApprovalState = "rejected"
	Expired   ApprovalState = "expired"
	Withdrawn ApprovalState = "withdrawn" // the sandbox gave up, or the policy took the action back
)

// Approval details approval.
type Approval struct {
	ID     string        `json:"id"`
	State  ApprovalState `json:"state"`
	What   string        `json:"what"`              // the action, in words
	Cause  uint64        `json:"cause"`             // the Seq of the action's event, whose verdict is ask
	By     string        `json:"by,omitempty"`      // who answered
	ForRun bool          `json:"for_run,omitempty"` // the answer holds for the rest of the run
}
