package story

import (
	"hash/maphash"
	"path"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	maxLive  = 1 << 15 // processes; a sandbox has at most as many threads
	maxEnded = 1 << 14 // at least so many that have ended are remembered
	maxForks = 1 << 17 // that are parents before they have an event
	maxAlike = 16      // processes with one ancestry, among which a silent fork's parent is sought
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

	// silent marks a fork that has no event at all. Its parent is inferred, or else
	// unknown; rivals then holds the processes that it may have come from.
	silent bool
	rivals []*process

	pid      int32
	ancestry uint64 // a hash of its exe and those of its ancestors
	ended    bool
	until    uint64 // the first new id after its end

	calls []*call // the last tool calls that models gave it
	link  *link   // to the tool call that it came from; may be nil
	node  *Node   // in a report's tree; may be nil
}

// fork is what a later event tells of a process that was first met as a parent.
type fork struct {
	known  bool
	parent uint64
	pid    int32
}

// processTable rebuilds the process tree. A fork has no event of its own, so a subshell may first be
// met as the parent of what it starts. One reading of the log notes such forks for the next.
type processTable struct {
	forks   map[uint64]fork
	live    map[int32]*process // by pid
	byID    map[uint64]*process
	ended   recent[*process]
	alike   recent[[]*process] // by ancestry
	leaving []*process         // those that have ended since the last new id
	highest uint64
	seed    maphash.Seed

	// started is told of each program before anything else can see it. Without it, no text is made.
	started func(*process, *event.Event)
}

func newProcessTable(forks map[uint64]fork) *processTable {
	return &processTable{
		forks: forks, live: map[int32]*process{}, byID: map[uint64]*process{}, seed: maphash.MakeSeed(),
		ended: recent[*process]{limit: maxEnded}, alike: recent[[]*process]{limit: maxEnded},
	}
}

// see returns the process of e, or nil if it has none.
func (t *processTable) see(e *event.Event) *process {
	from := e.Process
	if from == nil {
		return nil
	}
	p := t.find(from.ID)
	first := p == nil || p.silent
	if p == nil {
		p = t.add(e)
	}
	if first {
		if f, noted := t.forks[p.id]; noted && !f.known && e.Kind != event.ProcessExec {
			t.forks[p.id] = fork{true, from.Parent, from.PID}
			t.parent(from.Parent, from.Ancestors) // which may be a fork too
		}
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
	if from.ID > t.highest {
		for _, p := range t.leaving {
			p.until = from.ID
		}
		t.highest, t.leaving = from.ID, t.leaving[:0]
	}
	p := &process{id: from.ID, pid: from.PID, ancestry: t.hash(from.Exe, from.Ancestors)}
	p.descend(t.parent(from.Parent, from.Ancestors))
	if t.started != nil {
		p.name, p.command = processName(from), commandText(from.Argv)
		if e.Kind == event.ProcessExec {
			t.started(p, e)
		}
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
	alike := t.alike.get(p.ancestry)
	if len(alike) == maxAlike {
		i := max(0, slices.IndexFunc(alike, func(o *process) bool { return o.ended }))
		alike = slices.Delete(alike, i, i+1)
	}
	t.alike.put(p.ancestry, append(alike, p))
}

func (t *processTable) end(p *process) {
	if t.live[p.pid] != p {
		return
	}
	delete(t.live, p.pid)
	delete(t.byID, p.id)
	p.ended, p.calls = true, nil
	t.ended.put(p.id, p)
	if len(t.leaving) < maxLive {
		t.leaving = append(t.leaving, p)
	}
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

// parent returns the process id, whose exe and ancestors' exes are ancestry. If there
// has been no event of it, it is taken for a fork.
func (t *processTable) parent(id uint64, ancestry []string) *process {
	if id == 0 {
		return nil
	}
	if p := t.find(id); p != nil || len(ancestry) == 0 {
		return p
	}
	p := &process{id: id, ancestry: t.hash(ancestry[0], ancestry[1:])}
	f, noted := t.forks[id]
	if f.known {
		p.pid = f.pid
		p.name = processName(&event.Process{Exe: ancestry[0], PID: f.pid})
		p.descend(t.parent(f.parent, ancestry[1:]))
		t.enter(p)
		return p
	}
	if !noted && len(t.forks) < maxForks {
		t.forks[id] = fork{}
	}
	p.name, p.silent = word(clip(path.Base(ancestry[0]), maxName)), true
	if sources := t.sources(id, ancestry); len(sources) == 1 {
		p.descend(sources[0])
	} else {
		p.rivals = sources
	}
	t.ended.put(id, p)
	return p
}

// sources returns the processes that the fork id can have come from: those that ran the same
// program under the same ancestors when its id was given out.
func (t *processTable) sources(id uint64, ancestry []string) (sources []*process) {
	for i := 1; i < len(ancestry) && ancestry[i] == ancestry[0] && sources == nil; i++ {
		for _, p := range t.alike.get(t.hash(ancestry[i], ancestry[i+1:])) {
			if p.id < id && (p.until == 0 || p.until > id) {
				sources = append(sources, p)
			}
		}
	}
	return sources
}

func (t *processTable) hash(exe string, ancestors []string) uint64 {
	sum := maphash.String(t.seed, exe)
	for _, exe := range ancestors {
		sum = sum*31 + maphash.String(t.seed, exe)
	}
	return sum
}
