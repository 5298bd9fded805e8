package story

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// What a report lists.
const (
	maxRows    = 300 // of each table
	maxMoments = 100 // of each sort, in the timeline
	maxNames   = 8   // in one cell
	laneParts  = 96
)

// The lanes of a report's activity.
const (
	laneProcesses = iota
	laneFiles
	laneNetwork
	laneAgent
	laneDenials
	laneFindings
)

// gatherer fills in a Report during one reading.
type gatherer struct {
	*Report
	tree      tree
	findings  map[uint64]*Finding
	approvals map[string]*Approval
	hosts     map[string]*Destination
	refused   int // hosts whose first event is a denial
	models    map[[2]string]*ModelUse
	tools     map[string]*ToolCall
	files     map[string]*File
	moments   map[string]int

	lostHosts, lostFiles, lostMoments, lostModels uint64 // events that found no room
}

func newGatherer(r *Report) *gatherer {
	for _, lane := range []string{"Programs", "Files", "Network", "Model and tools", "Denials", "Findings"} {
		r.Activity = append(r.Activity, Lane{lane, make([]uint64, laneParts)})
	}
	return &gatherer{
		Report: r, findings: map[uint64]*Finding{}, approvals: map[string]*Approval{}, hosts: map[string]*Destination{},
		models: map[[2]string]*ModelUse{}, tools: map[string]*ToolCall{}, files: map[string]*File{}, moments: map[string]int{},
	}
}

// see takes an event with its process, which may be nil. told is nil unless the event gets a chain.
func (g *gatherer) see(e *event.Event, p *process, told *subject) {
	g.tree.see(e, p, told != nil)
	if e.Verdict == event.Deny {
		if g.count(laneDenials, e); told != nil {
			g.moment("denial", e)
		}
	}
	switch {
	case e.Finding != nil:
		if g.count(laneFindings, e); told != nil {
			g.seeFinding(e)
		}
	case e.File != nil:
		g.count(laneFiles, e)
		g.seeFile(e)
	case e.HTTP != nil || e.Net != nil || e.DNS != nil || e.Secret != nil:
		g.count(laneNetwork, e)
		g.seeNetwork(e)
	case e.Model != nil:
		g.count(laneAgent, e)
		g.seeModel(e)
	case e.Tool != nil:
		g.count(laneAgent, e)
		g.seeTool(e)
	case e.Child != nil:
		g.seeChild(e)
	case e.Approval != nil:
		g.seeApproval(e)
	case e.Response != nil:
		r := e.Response
		if f := g.findings[r.Finding]; f != nil && f.Response == "" {
			f.Response = join(name(r.Action), name(r.Target))
		}
		if r.Action != "alert" {
			g.moment("response", e)
		}
	case e.Policy != nil:
		if f := g.findings[e.Policy.Finding]; f != nil && e.Policy.Lift != "" && e.Policy.Restrict == "" {
			f.Released = true
		}
		if e.Policy.Restrict == "sensitive" && g.Run.Sensitive == "" {
			g.Run.Sensitive = text(e.Reason)
		}
		if e.Policy.Finding == 0 && e.Verdict != event.Deny {
			g.moment("policy", e)
		}
	case e.Gap != nil:
		if g.Totals.Gaps++; len(g.Gaps) < maxRows {
			g.Gaps = append(g.Gaps, stepOf(e))
		}
		g.moment("gap", e)
	case e.Kind == event.ProcessExec:
		if g.count(laneProcesses, e); e.Verdict != event.Deny {
			g.Totals.Programs++
		}
	case strings.HasPrefix(string(e.Kind), "sandbox."):
		g.seeRun(e)
	}
}

func (g *gatherer) count(lane int, e *event.Event) {
	part := float64(e.Time.Sub(g.Run.Started)) / (float64(g.Run.Last.Sub(g.Run.Started)) + 1) * laneParts
	g.Activity[lane].Counts[int(max(0, min(part, laneParts-1)))]++
}

// moment puts e in the timeline, unless that has enough of its sort.
func (g *gatherer) moment(sort string, e *event.Event) {
	if g.moments[sort]++; g.moments[sort] > maxMoments {
		g.lostMoments++
	} else if n := len(g.Timeline); n == 0 || g.Timeline[n-1].Seq != e.Seq {
		g.Timeline = append(g.Timeline, stepOf(e))
	}
}

func (g *gatherer) seeRun(e *event.Event) {
	run, r := &g.Run, cmp.Or(e.Run, new(event.Run))
	switch e.Kind {
	case event.SandboxStart:
		run.Name, run.Command, run.Workspace = name(r.Name), commandText(r.Command), text(r.Workspace)
		run.Policy, run.Zariba, run.Task, run.TraceID, run.Labels = name(r.Policy), name(r.Version), name(e.Task), name(e.TraceID), nil
		if by := r.Delegator; by != nil {
			run.ChildOf = fmt.Sprintf("sandbox %s, by its event %d", name(by.Sandbox), by.Seq)
		}
		if from := r.Parent; from != nil {
			run.Parent = fmt.Sprintf("snapshot %s of sandbox %s, after its event %d", name(from.Name), name(from.Sandbox), from.Seq)
		}
		for _, key := range slices.Sorted(maps.Keys(r.Labels))[:min(len(r.Labels), maxMoments)] {
			run.Labels = append(run.Labels, name(key+"="+r.Labels[key]))
		}
	case event.SandboxEnd:
		run.End, run.Reason, run.Status = name(string(r.End)), text(cmp.Or(e.Reason, r.Limit)), r.Status
		g.moment("end", e)
		return
	}
	g.moment("sandbox", e)
}

func (g *gatherer) seeFinding(e *event.Event) {
	from := e.Finding
	f := &Finding{
		Seq: e.Seq, Time: e.Time, Rule: name(from.Rule), Severity: name(string(from.Severity)), Message: text(from.Message),
		Attack: name(from.Attack), Expected: from.Expected, Heuristic: from.Heuristic, By: name(from.By), Process: processName(e.Process),
	}
	g.findings[e.Seq], g.Findings = f, append(g.Findings, f)
	g.moment("finding "+f.Severity, e)
}

func (g *gatherer) seeModel(e *event.Event) {
	m := e.Model
	g.Totals.ModelCalls++
	g.Totals.InputTokens += m.InputTokens
	g.Totals.OutputTokens += m.OutputTokens
	if len(g.ModelCalls) < maxRows {
		g.ModelCalls = append(g.ModelCalls, &ModelCall{
			Seq: e.Seq, Time: e.Time, Name: name(m.Name), Verdict: verdictOf(e), Stop: name(m.Stop), Hints: name(strings.Join(m.Hints, ", ")),
			Tokens: Tokens{m.InputTokens, m.CachedTokens, m.OutputTokens, m.Estimated},
		})
	}
	key := [2]string{name(m.Name), name(m.Host)}
	use := g.models[key]
	if use == nil {
		if len(g.models) == maxRows {
			g.lostModels++
			return
		}
		use = &ModelUse{Name: key[0], Host: key[1]}
		g.models[key], g.Models = use, append(g.Models, use)
	}
	use.Calls++
	use.Tokens = Tokens{use.Input + m.InputTokens, use.Cached + m.CachedTokens, use.Output + m.OutputTokens, use.Estimated || m.Estimated}
}

func (g *gatherer) seeTool(e *event.Event) {
	t := e.Tool
	key := name(t.Source + " " + t.ID)
	switch c := g.tools[key]; {
	case e.Kind == event.ToolResult:
		if c != nil && c.Result == 0 {
			c.Result, c.Hints = e.Seq, name(strings.Join(t.Hints, ", "))
		}
	case e.Verdict != event.Ask:
		if g.Totals.ToolCalls++; len(g.ToolCalls) < maxRows {
			c = &ToolCall{Seq: e.Seq, Time: e.Time, Name: name(t.Name), Source: name(t.Source), Verdict: verdictOf(e), Command: text(t.Command)}
			g.tools[key], g.ToolCalls = c, append(g.ToolCalls, c)
		}
		g.moment("tool", e)
	}
}

func (g *gatherer) seeApproval(e *event.Event) {
	from := e.Approval
	a := g.approvals[from.ID]
	if from.State == event.Asked {
		if g.Totals.Approvals++; len(g.Approvals) < maxRows {
			a = &Approval{Seq: e.Seq, Time: e.Time, ID: name(from.ID), What: text(from.What)}
			g.approvals[a.ID], g.Approvals = a, append(g.Approvals, a)
		}
	}
	if a != nil {
		a.State, a.By, a.ForRun = name(string(from.State)), name(from.By), from.ForRun
	}
	g.moment("approval", e)
}

func (g *gatherer) finish() {
	g.Processes = g.tree.finish()
	g.Files = slices.SortedFunc(maps.Values(g.files), func(a, b *File) int { return cmp.Compare(a.Seq, b.Seq) })
	slices.SortStableFunc(g.Destinations, func(a, b *Destination) int {
		return cmp.Or(cmp.Compare(min(b.Denied, 1), min(a.Denied, 1)), cmp.Compare(b.Sent, a.Sent))
	})
	t := &g.Totals
	g.leftOut(t.Children-uint64(len(g.Children)), "children")
	g.leftOut(t.Approvals-uint64(len(g.Approvals)), "approvals")
	g.leftOut(g.lostHosts, "events of further destinations")
	g.leftOut(t.ModelCalls-uint64(len(g.ModelCalls)), "model calls")
	g.leftOut(g.lostModels, "calls from the sums by model")
	g.leftOut(t.ToolCalls-uint64(len(g.ToolCalls)), "tool calls")
	g.leftOut(g.lostFiles, "changes to further files")
	g.leftOut(g.tree.seen-g.tree.shown, "programs from the process tree")
	g.leftOut(g.lostMoments, "entries of the timeline")
	g.leftOut(t.Gaps-uint64(len(g.Gaps)), "gaps")
	// In JSON, an empty list is [], which a script can walk.
	g.Rules, g.Findings, g.Denials, g.Approvals = filled(g.Rules), filled(g.Findings), filled(g.Denials), filled(g.Approvals)
	g.Destinations, g.Models, g.ModelCalls, g.ToolCalls = filled(g.Destinations), filled(g.Models), filled(g.ModelCalls), filled(g.ToolCalls)
	g.Files, g.Processes, g.Timeline, g.Gaps, g.LeftOut = filled(g.Files), filled(g.Processes), filled(g.Timeline), filled(g.Gaps), filled(g.LeftOut)
}

func filled[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
