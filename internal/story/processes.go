package story

import (
	"path"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	maxLive  = 1 << 15 // processes; a sandbox has at most as many threads
	maxEnded = 1 << 14 // at least so many that have ended are remembered
	// A line of descent that reaches twice keptDepth goes on from keptDepth, and forgets what lay between.
	keptDepth = 64
)

// process is a program under one pid, as event.Process is.
type process struct {
	id      uint64
	name    string // with the pid
	command string
	started *Step // its process.exec; nil for a fork
	parent  *process
	depth   int
	skipped int // ancestors between it and parent

	unknown bool // it was met only as a parent, so its ancestors are too
	pid     int32
	ended   bool

	calls []*call // the last tool calls that models gave it
	link  *link   // to the tool call that it came from; may be nil
	node  *Node   // in a report's tree; may be nil
}

// processTable rebuilds the process tree. Each process has an event before any child of it does.
type processTable struct {
	live  map[int32]*process // by pid
	byID  map[uint64]*process
	ended recent[*process]

	// started is told of each program before anything else can see it.
	started func(*process, *event.Event)
}

func newProcessTable() *processTable {
	return &processTable{live: map[int32]*process{}, byID: map[uint64]*process{}, ended: recent[*process]{limit: maxEnded}}
}

// see returns the process of e, or nil if it has none.
func (t *processTable) see(e *event.Event) *process {
	from := e.Process
	if from == nil {
		return nil
	}
	p := t.find(from.ID)
	if p == nil {
		p = t.add(e)
	}
	if e.Kind == event.ProcessExit {
		t.end(p)
	}
	return p
}

func (t *processTable) find(id uint64) *process {
	if p := t.byID[id]; p != nil {
		return p
	}
	return t.ended.get(id)
}

func (t *processTable) add(e *event.Event) *process {
	from := e.Process
	p := &process{id: from.ID, pid: from.PID}
	p.descend(t.parent(from.Parent, from.Ancestors))
	p.name, p.command = processName(from), commandText(from.Argv)
	if e.Kind == event.ProcessExec {
		t.started(p, e)
	}
	if e.Kind == event.ProcessExec && e.Verdict == event.Deny {
		t.ended.put(p.id, p) // it never ran, and the pid stays with what tried to start it
	} else {
		t.enter(p)
	}
	return p
}

func (t *processTable) enter(p *process) {
	// An exec ends what had the pid before, with no event. A late event of that must not end its successor.
	switch before := t.live[p.pid]; {
	case p.pid == 0 || before != nil && before.id > p.id || before == nil && len(t.live) >= maxLive:
		t.ended.put(p.id, p)
		return
	case before != nil:
		t.end(before)
	}
	t.live[p.pid], t.byID[p.id] = p, p
}

func (t *processTable) end(p *process) {
	if t.live[p.pid] != p {
		return
	}
	delete(t.live, p.pid)
	delete(t.byID, p.id)
	p.ended, p.calls = true, nil
	t.ended.put(p.id, p)
}

func (p *process) descend(parent *process) {
	if parent == nil {
		return
	}
	p.link = parent.link
	for deep := parent.depth >= 2*keptDepth; deep && parent.depth > keptDepth; parent = parent.parent {
		p.skipped += 1 + parent.skipped
	}
	p.parent, p.depth = parent, parent.depth+1
}

// parent returns the process id, whose exe and ancestors' exes are ancestry. It may have been forgotten.
func (t *processTable) parent(id uint64, ancestry []string) *process {
	if id == 0 {
		return nil
	}
	if p := t.find(id); p != nil || len(ancestry) == 0 {
		return p
	}
	p := &process{id: id, name: word(clip(path.Base(ancestry[0]), maxName)), unknown: true}
	t.ended.put(id, p)
	return p
}
