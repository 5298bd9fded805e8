package story

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Report tells a whole run. Its lists are bounded; LeftOut says where that cost anything.
type Report struct {
	Version      int            `json:"version"`
	Run          Run            `json:"run"`
	Integrity    Integrity      `json:"integrity"`
	Totals       Totals         `json:"totals"`
	Rules        []*RuleCount   `json:"finding_rules"` // the gravest first
	Findings     []*Finding     `json:"findings"`      // the gravest first
	Denials      []*Denial      `json:"denials"`
	Approvals    []*Approval    `json:"approvals"`
	Destinations []*Destination `json:"destinations"`
	Callers      []*Destination `json:"callers,omitempty"` // the peers that have dialled it, with their programs
	Models       []*ModelUse    `json:"models"`
	ModelCalls   []*ModelCall   `json:"model_calls"`
	ToolCalls    []*ToolCall    `json:"tool_calls"`
	Children     []*Child       `json:"children,omitempty"`
	Files        []*File        `json:"files"`
	Processes    []*Node        `json:"processes"`
	Timeline     []Step         `json:"timeline"`
	Activity     []Lane         `json:"activity"`
	Gaps         []Step         `json:"gaps"`
	LeftOut      []string       `json:"left_out"`
}

// Run describes the sandbox.
type Run struct {
	ID        string    `json:"id"`
	Name      string    `json:"name,omitempty"`
	Command   string    `json:"command"`
	Workspace string    `json:"workspace,omitempty"`
	Parent    string    `json:"parent,omitempty"`    // the snapshot that it starts from, in words
	ChildOf   string    `json:"child_of,omitempty"`  // the sandbox that has asked for it, and the event there
	Sensitive string    `json:"sensitive,omitempty"` // why it first got the mark
	Labels    []string  `json:"labels,omitempty"`
	Policy    string    `json:"policy,omitempty"`
	Zariba    string    `json:"zariba,omitempty"`
	Task      string    `json:"task,omitempty"`
	TraceID   string    `json:"trace_id,omitempty"`
	Started   time.Time `json:"started"`
	Last      time.Time `json:"last_event"`
	End       string    `json:"end,omitempty"` // absent if the log has no end
	Reason    string    `json:"reason,omitempty"`
	Status    *int      `json:"status,omitempty"`
}

// The states of a log.
const (
	Intact     = "intact"
	Running    = "running"    // intact so far
	Incomplete = "incomplete" // intact, but its warden did not finish it
	Damaged    = "damaged"
)

// Integrity says how far a log can be believed.
type Integrity struct {
	State  string `json:"state"`
	Detail string `json:"detail"`
	Events uint64 `json:"events"`
	Chain  string `json:"chain,omitempty"`
	Key    string `json:"key,omitempty"`
}

// Totals counts everything, also what the lists leave out.
type Totals struct {
	Findings     uint64            `json:"findings"`
	Severities   map[string]uint64 `json:"severities"`
	Denials      uint64            `json:"denials"`
	Approvals    uint64            `json:"approvals"`
	Programs     uint64            `json:"programs"`
	Requests     uint64            `json:"requests"`
	ModelCalls   uint64            `json:"model_calls"`
	ToolCalls    uint64            `json:"tool_calls"`
	InputTokens  uint64            `json:"input_tokens"`
	OutputTokens uint64            `json:"output_tokens"`
	Children     uint64            `json:"children,omitempty"`
	Gaps         uint64            `json:"gaps"`
}

// Finding is a finding with what was done about it, and why it came about.
type Finding struct {
	Seq       uint64    `json:"seq"`
	Time      time.Time `json:"time"`
	Rule      string    `json:"rule"`
	Severity  string    `json:"severity"`
	Message   string    `json:"message"`
	Attack    string    `json:"attack,omitempty"`
	Expected  bool      `json:"expected,omitempty"`
	Heuristic bool      `json:"heuristic,omitempty"`
	By        string    `json:"by,omitempty"`
	Process   string    `json:"process,omitempty"`
	Response  string    `json:"response,omitempty"` // the action, and its target
	Released  bool      `json:"released,omitempty"`
	Chain     *Chain    `json:"chain"`
}

// Approval is a question to a person.
type Approval struct {
	Seq    uint64    `json:"seq"`
	Time   time.Time `json:"time"`
	ID     string    `json:"id"`
	What   string    `json:"what"`
	State  string    `json:"state"`
	By     string    `json:"by,omitempty"`
	ForRun bool      `json:"for_run,omitempty"`
}

// Destination is a host that the sandbox reached or tried to.
type Destination struct {
	Host        string   `json:"host"`
	Seq         uint64   `json:"seq"` // of its first event
	Ports       []uint16 `json:"ports,omitempty"`
	Connections uint64   `json:"connections"` // allowed ones, as are Requests
	Requests    uint64   `json:"requests"`
	Denied      uint64   `json:"denied"`
	Sent        uint64   `json:"sent"` // on connections that have closed, as is Received
	Received    uint64   `json:"received"`
	Programs    []string `json:"programs,omitempty"`
	Secrets     []string `json:"secrets,omitempty"`
}

// Tokens counts those of one model call, or of several.
type Tokens struct {
	Input     uint64 `json:"input_tokens"`
	Cached    uint64 `json:"cached_tokens"`
	Output    uint64 `json:"output_tokens"`
	Estimated bool   `json:"estimated,omitempty"`
}

// ModelUse sums the calls to one model.
type ModelUse struct {
	Name  string `json:"name"`
	Host  string `json:"host"`
	Calls uint64 `json:"calls"`
	Tokens
}

// ModelCall is one call to a model.
type ModelCall struct {
	Seq     uint64    `json:"seq"`
	Time    time.Time `json:"time"`
	Name    string    `json:"name"`
	Verdict string    `json:"verdict,omitempty"`
	Stop    string    `json:"stop,omitempty"`
	Hints   string    `json:"hints,omitempty"`
	Tokens
}

// ToolCall is one call of a tool.
type ToolCall struct {
	Seq     uint64    `json:"seq"`
	Time    time.Time `json:"time"`
	Name    string    `json:"name"`
	Source  string    `json:"source"`
	Verdict string    `json:"verdict,omitempty"`
	Command string    `json:"command,omitempty"`
	Result  uint64    `json:"result,omitempty"` // the Seq of its tool.result
	Hints   string    `json:"hints,omitempty"`  // of its result
}

// File is a path in a shared folder that the sandbox changed.
type File struct {
	Path   string `json:"path"`
	Change string `json:"change"` // created, written or deleted; a rename is two of these
	Seq    uint64 `json:"seq"`
	By     string `json:"by,omitempty"`
}

// Node is a program in the process tree. Forks are left out.
type Node struct {
	Seq      uint64  `json:"seq"`
	Process  string  `json:"process"`
	Command  string  `json:"command"`
	Denied   bool    `json:"denied,omitempty"`
	Status   *int    `json:"status,omitempty"`
	Denials  uint64  `json:"denials,omitempty"`
	Findings uint64  `json:"findings,omitempty"`
	ToolCall uint64  `json:"tool_call,omitempty"` // the Seq of the call that it is inferred to begin
	Basis    Basis   `json:"basis,omitempty"`     // of that inference
	Children []*Node `json:"children,omitempty"`
	depth    int
}

// Lane counts events of one sort in equal parts of the run's time.
type Lane struct {
	Name   string   `json:"name"`
	Counts []uint64 `json:"counts"`
}

// Report reads log, which must be what was surveyed, again and tells the run.
func (s *Survey) Report(log Log, id string, integrity Integrity) (*Report, error) {
	integrity.Events, integrity.Detail = s.events, text(integrity.Detail)
	r := &Report{Version: Version, Integrity: integrity, Run: Run{ID: name(id), Started: s.first, Last: s.last}, Denials: s.denials.sorted()}
	var wanted []uint64
	r.Rules, wanted = s.findings.choose()
	var denialsTold uint64
	for _, d := range r.Denials {
		wanted, denialsTold = append(wanted, d.Seq), denialsTold+d.Count
	}
	g := newGatherer(r)
	subjects, err := s.explain(log, wanted, g.see)
	if err != nil {
		return nil, err
	}
	for _, f := range r.Findings {
		f.Chain = subjects.chain(f.Seq)
	}
	slices.SortStableFunc(r.Findings, func(a, b *Finding) int {
		return cmp.Compare(event.Severity(b.Severity).Rank(), event.Severity(a.Severity).Rank())
	})
	for _, d := range r.Denials {
		d.Chain = subjects.chain(d.Seq)
	}
	r.Totals.Denials, r.Totals.Severities = s.denials.total, map[string]uint64{}
	for i, n := range s.findings.total {
		if r.Totals.Findings += n; i > 0 {
			r.Totals.Severities[string(event.Severities[i-1])] = n
		}
	}
	r.leftOut(r.Totals.Findings-uint64(len(r.Findings)), "findings, the mildest and most repeated")
	r.leftOut(r.Totals.Denials-denialsTold, "denials")
	g.finish()
	return r, nil
}

func (r *Report) leftOut(n uint64, what string) {
	if n > 0 {
		r.LeftOut = append(r.LeftOut, fmt.Sprintf("%s %s", number(n), what))
	}
}
