package story

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// What the terminal shows of a Report. The page and JSON have the rest.
const (
	textChains = 3 // findings that are told with their chain
	textRows   = 25
	textNodes  = 60
	textWidth  = 140 // bytes of a cell
)

// WriteText writes c for a terminal.
func (c *Chain) WriteText(w io.Writer) error {
	b := bufio.NewWriter(w) // keeps its first error for Flush
	c.write(b, "")
	return b.Flush()
}

func clock(t time.Time) string { return t.Local().Format("15:04:05.000") }

func (c *Chain) write(w io.Writer, indent string) {
	for i, s := range c.Steps {
		if i == 0 {
			s.write(w, indent, "")
		} else {
			s.write(w, indent, "← ")
		}
	}
	if len(c.Related) > 0 {
		fmt.Fprintf(w, "%s  also counted: events %s\n", indent, strings.Trim(fmt.Sprint(c.Related), "[]"))
	}
	for _, note := range c.Notes {
		fmt.Fprintf(w, "%s  %s\n", indent, note)
	}
	for _, s := range c.Effects {
		s.write(w, indent, "→ ")
	}
	for _, cause := range c.Causes {
		next := indent
		if len(c.Causes) > 1 {
			next += "    "
		}
		fmt.Fprintf(w, "\n%sEvent %d is %s:\n", indent, c.Steps[0].Seq, cause.Relation)
		cause.write(w, next)
	}
	if p := c.Parent; p != nil {
		fmt.Fprintf(w, "\n%sSandbox %s is a child of %s, which asked for it:\n", indent, p.Child, p.Sandbox)
		p.write(w, indent)
	}
}

func (s Step) line() string { return join(s.Verdict, s.Actor(), s.Short()) }

func (s Step) write(w io.Writer, indent, arrow string) {
	seq := ""
	if s.Seq != 0 {
		seq = fmt.Sprint("#", s.Seq)
	}
	fmt.Fprintf(w, "%s%-17s %7s  %s\n", indent, arrow+s.Title(), seq, s.line())
	more := indent + strings.Repeat(" ", 27)
	if why := s.Why(); why != "" {
		fmt.Fprintln(w, more+why)
	}
	if i := s.Inferred; i != nil {
		fmt.Fprintf(w, "%s%s: %s\n", more, i.Label(), i.Grounds)
		for _, c := range i.Candidates {
			fmt.Fprintf(w, "%s? #%d %s\n", more, c.Seq, c.line())
		}
	}
}

// WriteText writes the heart of r for a terminal.
func (r *Report) WriteText(out io.Writer) error {
	w := bufio.NewWriter(out) // keeps its first error for Flush
	run := r.Run
	fmt.Fprintf(w, "Sandbox %s\n%s.\n\n", join(run.ID, run.Name), r.Headline())
	for _, row := range [][2]string{
		{"command", run.Command}, {"workspace", run.Workspace}, {"from", run.Parent}, {"child of", run.ChildOf}, {"sensitive", run.Sensitive},
		{"task", run.Task}, {"trace", run.TraceID}, {"labels", join(run.Labels...)},
		{"started", fmt.Sprintf("%s, for %s", run.Started.Local().Format("2006-01-02 15:04:05 MST"), run.Duration())}, {"outcome", r.Outcome()},
		{"log", fmt.Sprintf("%s: %s; %s", r.Integrity.State, r.Integrity.Detail, plural(r.Integrity.Events, "event"))},
	} {
		if row[1] != "" {
			fmt.Fprintf(w, "  %-10s %s\n", row[0], row[1])
		}
	}
	r.writeFindings(w)
	table(w, "Denials", "EVENT\tTIMES\tKIND\tPROCESS\tWHAT\tRULE", r.Denials, func(d *Denial) []any {
		return []any{d.Seq, number(d.Count), d.Kind, d.Process, d.Text, d.Rule}
	})
	table(w, "Approvals", "EVENT\tID\tSTATE\tBY\tWHAT", r.Approvals, func(a *Approval) []any {
		return []any{a.Seq, a.ID, join(a.State, marked("for the run", a.ForRun)), a.By, a.What}
	})
	table(w, "Destinations", "HOST\tPORTS\tCONNECTIONS\tREQUESTS\tDENIED\tSENT\tRECEIVED\tPROGRAMS\tSECRETS", r.Destinations, func(d *Destination) []any {
		return []any{d.Host, ports(d.Ports), number(d.Connections), number(d.Requests), number(d.Denied), size(d.Sent), size(d.Received), join(d.Programs...), join(d.Secrets...)}
	})
	table(w, "Dialled by", "PEER\tOPEN PORTS\tCONNECTIONS\tDENIED\tSENT\tRECEIVED\tITS PROGRAMS", r.Callers, func(d *Destination) []any {
		return []any{d.Host, ports(d.Ports), number(d.Connections), number(d.Denied), size(d.Sent), size(d.Received), join(d.Programs...)}
	})
	table(w, "Models", "MODEL\tHOST\tCALLS\tINPUT\tCACHED\tOUTPUT", r.Models, func(m *ModelUse) []any {
		return []any{m.Name, m.Host, number(m.Calls), number(m.Input), number(m.Cached), join(number(m.Output), marked("(estimated)", m.Estimated))}
	})
	table(w, "Tool calls", "EVENT\tTOOL\tSOURCE\tCOMMAND", r.ToolCalls, func(c *ToolCall) []any {
		return []any{c.Seq, join(c.Name, marked("(denied)", c.Verdict == "deny"), marked("("+c.Hints+")", c.Hints != "")), c.Source, c.Command}
	})
	table(w, "Children", "EVENT\tSANDBOX\tNAME\tASKED BY\tOUTCOME\tCOMMAND", r.Children, func(c *Child) []any {
		return []any{c.Seq, c.Sandbox, c.Name, c.Process, c.Outcome(), c.Command}
	})
	table(w, "Changes to shared folders", "EVENT\tBY\tPATH\tCHANGE", r.Files, func(f *File) []any { return []any{f.Seq, f.By, f.Path, f.Change} })
	if len(r.Processes) > 0 {
		fmt.Fprint(w, "\nProcesses\n")
		t := treeWriter{w: w, fold: countNodes(r.Processes) > textNodes, room: 2 * textNodes}
		t.write(r.Processes, "  ", true)
	}
	timeline := r.Timeline
	if len(timeline) > textRows { // these have tables of their own
		timeline = slices.DeleteFunc(slices.Clone(timeline), func(s Step) bool { return s.Verdict != "" })
	}
	table(w, "Timeline", "EVENT\tTIME\tKIND\tWHAT", timeline, func(s Step) []any { return []any{s.Seq, clock(s.Time), s.Kind, s.line()} })
	table(w, "Gaps in the log", "EVENT\tWHAT\tWHY", r.Gaps, func(s Step) []any { return []any{s.Seq, s.Text, s.Reason} })
	if len(r.LeftOut) > 0 {
		fmt.Fprintf(w, "\nLeft out of this report: %s.\n", strings.Join(r.LeftOut, "; "))
	}
	fmt.Fprintf(w, "\nExplain an event:  zariba why %s EVENT\nThe longer report: zariba report %[1]s -o report.html\n", run.ID)
	return w.Flush()
}

func (r *Report) writeFindings(w io.Writer) {
	if len(r.Findings) == 0 {
		return
	}
	// Every rule that fired gets a row, however many there are.
	first := map[[2]string]*Finding{}
	var told []*Finding
	for _, f := range r.Findings {
		if key := [2]string{f.Rule, f.Severity}; first[key] == nil {
			first[key], told = f, append(told, f)
		}
	}
	fmt.Fprint(w, "\nFindings\n")
	rows(w, "EVENT\tSEVERITY\tRULE\tTIMES\tRESPONSE\tMESSAGE", r.Rules, func(rule *RuleCount) []any {
		f := cmp.Or(first[[2]string{rule.Rule, rule.Severity}], new(Finding))
		return []any{rule.first[0], rule.Severity, rule.Rule, number(rule.Count), join(f.Response, marked("(expected)", f.Expected), marked("(released)", f.Released)), f.Message}
	})
	// One action often sets off several rules.
	told = slices.CompactFunc(told, func(a, b *Finding) bool {
		return len(a.Chain.Causes) > 0 && len(b.Chain.Causes) > 0 && a.Chain.Causes[0].Steps[0].Seq == b.Chain.Causes[0].Steps[0].Seq
	})
	for _, f := range told[:min(len(told), textChains)] {
		fmt.Fprintf(w, "\nWhy finding %d (%s)\n", f.Seq, f.Rule)
		f.Chain.write(w, "  ")
	}
}

func table[T any](w io.Writer, title, header string, list []T, cells func(T) []any) {
	if len(list) == 0 {
		return
	}
	fmt.Fprintf(w, "\n%s\n", title)
	rows(w, header, list[:min(len(list), textRows)], cells)
	if len(list) > textRows {
		fmt.Fprintf(w, "  … and %d more\n", len(list)-textRows)
	}
}

func rows[T any](w io.Writer, header string, list []T, cells func(T) []any) {
	var b strings.Builder
	t := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(t, header)
	for _, item := range list {
		var words []string
		for _, cell := range cells(item) {
			words = append(words, clip(fmt.Sprint(cell), textWidth))
		}
		fmt.Fprintln(t, strings.Join(words, "\t"))
	}
	_ = t.Flush() // a Builder does not fail
	for line := range strings.Lines(b.String()) {
		fmt.Fprintln(w, "  "+strings.TrimRight(line, " \n"))
	}
}

func countNodes(nodes []*Node) (n uint64) {
	for _, node := range nodes {
		n += 1 + countNodes(node.Children)
	}
	return n
}

// treeWriter draws a process tree. If it is to fold, it keeps to what leads to a finding,
// a denial or a tool call, and to a few other programs at each level.
type treeWriter struct {
	w    io.Writer
	fold bool
	room int // lines
}

func (t *treeWriter) write(nodes []*Node, indent string, top bool) {
	var shown []*Node
	var hidden uint64
	others := 3
	for _, n := range nodes {
		switch {
		case !t.fold, n.notable() && t.room > -textNodes, n.called() && t.room > 0:
		case others > 0 && t.room > textNodes:
			others--
		default:
			hidden += countNodes([]*Node{n})
			continue
		}
		shown = append(shown, n)
		t.room--
	}
	for i, n := range shown {
		branch, below := "├─ ", "│  "
		if top {
			branch, below = "", ""
		} else if i == len(shown)-1 && hidden == 0 {
			branch, below = "└─ ", "   "
		}
		var marks []string
		for _, mark := range []string{n.Origin(), marked("denied", n.Denied), marked(plural(n.Denials, "denial"), n.Denials > 0), marked(plural(n.Findings, "finding"), n.Findings > 0)} {
			if mark != "" {
				marks = append(marks, "["+mark+"]")
			}
		}
		// The marks come before the command, which cannot imitate them there.
		fmt.Fprintln(t.w, indent+branch+join(n.Process, join(marks...), brief(n.Command)))
		t.write(n.Children, indent+below, false)
	}
	if hidden > 0 {
		fmt.Fprintf(t.w, "%s└─ … and %s more\n", indent, number(hidden))
	}
}
