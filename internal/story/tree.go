package story

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// A report's tree has the first programs, and besides those the lines that lead to its findings and denials.
const (
	maxNodes    = 600
	maxPinned   = 2400
	maxChildren = 60 // unless they begin a tool call
	maxNesting  = 32 // deeper programs are shown at this depth
)

type tree struct {
	roots       []*Node
	seen, shown uint64
	pinned      int
}

// program returns p or, for a fork, the program that it runs. It may return nil.
func (p *process) program() *process {
	for p != nil && p.started == nil {
		p = p.parent
	}
	return p
}

func (t *tree) see(e *event.Event, from *process, pin bool) {
	p := from.program()
	if p == nil {
		return
	}
	if e.Kind == event.ProcessExec {
		t.seen++
		parent := p.parent.program()
		if t.shown-uint64(t.pinned) < maxNodes && (parent == nil || parent.node != nil && (len(parent.node.Children) < maxChildren || p.link != parent.link)) {
			t.show(p)
		}
	}
	if pin && p.node == nil && t.pinned < maxPinned {
		before := t.shown
		t.show(p)
		t.pinned += int(t.shown - before)
	}
	switch n := p.node; {
	case n == nil:
	case e.Finding != nil:
		n.Findings++
	case e.Verdict == event.Deny && e.Kind != event.ProcessExec:
		n.Denials++
	case e.Kind == event.ProcessExit && p == from:
		n.Status = e.Process.Status
	}
}

// show adds p, and those of its ancestors that are missing.
func (t *tree) show(p *process) {
	n := &Node{Seq: p.started.Seq, Process: p.name, Command: p.command, Denied: p.started.Verdict == string(event.Deny)}
	parent := p.parent.program()
	if l := p.link; l != nil && (parent == nil || parent.link != l) {
		if n.Basis = l.basis; l.basis != Ambiguous {
			n.ToolCall = l.calls[0].step.Seq
		}
	}
	p.node = n
	if t.shown++; parent == nil {
		t.roots = append(t.roots, n)
		return
	}
	if parent.node == nil {
		t.show(parent)
	}
	for parent.node.depth >= maxNesting {
		parent = parent.parent.program()
	}
	n.depth, parent.node.Children = parent.node.depth+1, append(parent.node.Children, n)
}

func (t *tree) finish() []*Node {
	sortNodes(t.roots)
	return t.roots
}

func sortNodes(nodes []*Node) {
	slices.SortFunc(nodes, func(a, b *Node) int { return cmp.Compare(a.Seq, b.Seq) })
	for _, n := range nodes {
		sortNodes(n.Children)
	}
}

// notable reports whether n, or anything that it started, has a finding or a denial.
func (n *Node) notable() bool {
	return n.Denied || n.Denials > 0 || n.Findings > 0 || slices.ContainsFunc(n.Children, (*Node).notable)
}

// called reports whether n, or anything that it started, begins a tool call.
func (n *Node) called() bool { return n.Basis != "" || slices.ContainsFunc(n.Children, (*Node).called) }

// Origin says which tool call n is inferred to begin, or is "".
func (n *Node) Origin() string {
	switch n.Basis {
	case "":
		return ""
	case Ambiguous:
		return "tool call ambiguous"
	}
	return fmt.Sprintf("tool call #%d, %s", n.ToolCall, (&Inference{Basis: n.Basis}).Label())
}

// Unfolded reports whether a page shows what n started without being asked.
func (n *Node) Unfolded() bool {
	return n.depth < 2 || n.notable() || slices.ContainsFunc(n.Children, (*Node).called)
}

// Failure is n's exit status, or 0 if it has none.
func (n *Node) Failure() int { return *cmp.Or(n.Status, new(int)) }
