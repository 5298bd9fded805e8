package sandbox

import (
	"errors"
	"net/netip"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

const (
	// maxAncestors bounds how far up an event's ancestry goes. The parent ids go on from there.
	maxAncestors = 32
	// maxTableBytes bounds the details of live processes, counting each one's ancestors anew.
	maxTableBytes = 1 << 30
)

// maxRemotes has room for two addresses with their ports.
const maxRemotes = 128

var errTableFull = errors.New("the sandbox's processes have more details than the warden can hold")

// lineage is a live process and its nearest ancestors.
type lineage struct {
	chain []*event.Process // the process first
	bytes int
	// forked means that it has not called exec. If it does, the new program takes its
	// place in the ancestry: a shell's child is the command, not a second shell.
	forked    bool
	announced bool // it has had its process.fork
}

func newLineage(p *event.Process, ancestors []*event.Process, forked bool) *lineage {
	ancestors = ancestors[:min(len(ancestors), maxAncestors)]
	l := &lineage{chain: append([]*event.Process{p}, ancestors...), forked: forked}
	p.Parent, p.Ancestors = 0, nil
	for i, a := range ancestors {
		if p.Ancestors = append(p.Ancestors, a.Exe); i == 0 {
			p.Parent = a.ID
		}
	}
	for _, member := range l.chain {
		l.bytes += 1024 + len(member.Exe) + len(member.Name) + len(member.Cwd) + len(member.SHA256)
		for _, arg := range member.Argv {
			l.bytes += 16 + len(arg)
		}
	}
	return l
}

// tracker turns records into events. The ring calls handle from one goroutine at a time.
type tracker struct {
	emit           func(*event.Event) error
	terminalWanted func()
	copied         func(*event.Process, *ring.Record) error // nil if no copies are wanted
	lookup         func(path string, shared, follow bool)
	paused         chan struct{}
	live           map[uint64]*lineage
	bytes          int
	owners         owners
	servers        owners // apart from owners, so that no number of connections makes it forget one

	// These are reused, so that the commonest events allocate nothing.
	event event.Event
	file  event.File
}

func newTracker(emit func(*event.Event) error, terminalWanted func()) *tracker {
	return &tracker{emit: emit, terminalWanted: terminalWanted, paused: make(chan struct{}, 1), live: map[uint64]*lineage{}}
}

func (t *tracker) withLookups(lookup func(path string, shared, follow bool)) *tracker {
	t.lookup = lookup
	return t
}

var kinds = [...]event.Kind{
	ring.Exec: event.ProcessExec, ring.Exit: event.ProcessExit, ring.Privilege: event.ProcessPrivilege, ring.Syscall: event.ProcessSyscall,
	ring.FileOpen: event.FileOpen, ring.FileMissing: event.FileMissing, ring.FileCreate: event.FileCreate, ring.FileWrite: event.FileWrite,
	ring.FileRename: event.FileRename, ring.FileDelete: event.FileDelete, ring.FileLoad: event.FileLoad,
	ring.Connect: event.NetConnect, ring.Listen: event.NetListen, ring.Accept: event.NetAccept,
	ring.Limit: event.SandboxLimit, ring.TerminalWanted: "",
}

func (t *tracker) handle(r *ring.Record) error {
	e := &t.event
	*e = event.Event{Time: time.Unix(0, r.Time), Kind: kinds[r.Type], Verdict: event.Allow, Rule: r.Rule, Reason: r.Reason}
	if r.Rule != "" && r.Rule != access.LearnRule {
		e.Verdict = event.Deny
	}
	switch r.Type {
	case ring.Fork:
		return t.fork(r)
	case ring.Exec:
		return t.exec(r)
	case ring.Paused:
		select {
		case t.paused <- struct{}{}:
		default:
		}
		return nil
	case ring.Lookup:
		if t.lookup != nil {
			t.lookup(r.Path, r.Flags&ring.Shared != 0, r.Flags&ring.NoFollow == 0)
		}
		return nil
	case ring.TerminalWanted:
		t.terminalWanted()
		return nil
	}
	l := t.lookUp(r.Process)
	e.Process = l.chain[0]
	switch r.Type {
	case ring.Exit:
		if t.remove(r.Process); l.forked && len(l.chain) == 1 {
			return nil // pid 1's attempt to start a command that would not start
		}
		p, status := *e.Process, int(uint8(r.Num))
		e.Process, e.Verdict, p.Status = &p, "", &status
	case ring.Privilege, ring.Syscall:
		p := *e.Process
		if r.Type == ring.Privilege {
			p.UID = uint32(r.Num2)
			changed := p
			if err := t.put(newLineage(&changed, l.chain[1:], l.forked)); err != nil {
				return err
			}
		}
		e.Process, p.Syscall, p.Detail = &p, r.Op, r.To
	case ring.Socket:
		addr, _ := netip.ParseAddr(r.Path) // datagram records have none
		if r.Op == "tcp" || r.Op == "udp" || r.Op == "icmp" {
			t.owners.add(flowOf(r.Op, uint16(r.Num2), netip.AddrPortFrom(addr, uint16(r.Num))), l)
		}
		return nil
	case ring.Bound:
		t.servers.add(serverOf("udp", uint16(r.Num)), l)
		return nil
	case ring.Connect, ring.Listen, ring.Accept:
		if r.Type == ring.Listen && r.Op == "tcp" {
			t.servers.add(serverOf("tcp", uint16(r.Num)), l)
		}
		e.Net = &event.Net{Protocol: r.Op, Addr: r.Path, Port: uint16(r.Num)}
	case ring.Copy:
		if t.copied == nil {
			return nil
		}
		return t.copied(e.Process, r)
	case ring.Limit:
		e.Verdict, e.Run = "", &event.Run{Limit: r.Op}
	default:
		t.file = event.File{Path: r.Path, To: r.To, Op: r.Op, Shared: r.Flags&ring.Shared != 0, Sensitive: r.Flags&ring.Sensitive != 0, SHA256: r.SHA256}
		if e.File = &t.file; r.Type == ring.FileMissing || r.Type == ring.FileLoad {
			e.Verdict = ""
		}
	}
	return t.emit(e)
}

// lookUp returns a bare id for a process that has ended, whose asynchronous write may come late.
func (t *tracker) lookUp(id uint64) *lineage {
	if l := t.live[id]; l != nil {
		return l
	}
	return newLineage(&event.Process{ID: id}, nil, false)
}

func (t *tracker) put(l *lineage) error {
	t.remove(l.chain[0].ID)
	t.live[l.chain[0].ID] = l
	if t.bytes += l.bytes; t.bytes > maxTableBytes {
		return errTableFull
	}
	return nil
}

func (t *tracker) remove(id uint64) {
	if l := t.live[id]; l != nil {
		t.bytes -= l.bytes
		delete(t.live, id)
	}
}

func (t *tracker) fork(r *ring.Record) error {
	p, ancestors := event.Process{Exe: plan.InitPath}, []*event.Process(nil)
	if r.Parent != 0 {
		parent := t.lookUp(r.Parent)
		// Most forks exec at once and need no event. One that becomes a parent does, or no id would lead past it.
		if parent.forked && !parent.announced {
			parent.announced = true
			if err := t.emit(&event.Event{Time: t.event.Time, Kind: event.ProcessFork, Process: parent.chain[0]}); err != nil {
				return err
			}
		}
		p, ancestors = *parent.chain[0], parent.chain
	}
	p.ID, p.PID, p.UID, p.Exec = r.Process, int32(r.Num), uint32(r.Num2), r.Flags
	return t.put(newLineage(&p, ancestors, true))
}

func (t *tracker) exec(r *ring.Record) error {
	before := t.lookUp(r.Parent)
	ancestors := before.chain
	if before.forked {
		ancestors = ancestors[1:]
	}
	p := &event.Process{ID: r.Process, PID: int32(r.Num), UID: uint32(r.Num2), Exe: r.Path, Name: r.Op, Argv: r.Args, Cwd: r.To, Exec: before.chain[0].Exec}
	p.StdioSocket, p.InMemory, p.SHA256 = r.Flags&ring.StdioSocket != 0, r.Flags&ring.InMemory != 0, r.SHA256
	if p.StdioSocket {
		p.StdioRemotes = strings.SplitN(r.Remotes[:min(len(r.Remotes), maxRemotes)], " ", 2)
	}
	l := newLineage(p, ancestors, false)
	if t.event.Verdict == event.Allow {
		t.remove(r.Parent)
		if err := t.put(l); err != nil {
			return err
		}
	}
	t.event.Process = p
	return t.emit(&t.event)
}
