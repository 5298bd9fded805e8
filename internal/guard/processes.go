package guard

import (
	"fmt"
	"sync"
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/seccheck"
	pb "gvisor.dev/gvisor/pkg/sentry/seccheck/points/points_go_proto"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// Ceilings that hold when the policy sets no limit. Each process is also a process of
// the host, so they keep a fork bomb from using up the host's pids.
const (
	defaultProcesses = access.DefaultProcesses
	// maxTasks counts threads, and processes that have ended but are not yet reaped.
	maxTasks = 32768
)

// process is a thread group of the workload.
type process struct {
	id      atomic.Uint64 // changes with each exec
	threads atomic.Int32
	// viaLoader is set while a dynamic loader, run as a program, has yet to map one.
	viaLoader atomic.Bool
	exec      uint32      // the further command that it descends from
	own       atomic.Bool // pid 1 has forked it to do a copy, and it has yet to start that
}

type processTable struct {
	byGroup sync.Map // *kernel.ThreadGroup to *process; pid 1 is not in it
	lastID  atomic.Uint64
	count   atomic.Int64 // includes forks under way

	processesReported, diskReported atomic.Bool
}

func (pt *processTable) of(t *kernel.Task) *process {
	if p, ok := pt.byGroup.Load(t.ThreadGroup()); ok {
		return p.(*process)
	}
	return nil
}

// reportLimit reports the first time that a limit is hit.
func (g *guard) reportLimit(ctx context.Context, reported *atomic.Bool, limit, reason string) {
	if reported.Swap(true) {
		return
	}
	r := &ring.Record{Type: ring.Limit, Op: limit, Reason: reason}
	if t := kernel.TaskFromContext(ctx); t != nil {
		if p := g.processes.of(t); p != nil {
			r.Process = p.id.Load()
		}
	}
	g.events.Write(r)
}

// spawn has act make a thread or a process, if the limits leave room for it.
func (c call) spawn(flags uint64, act func() outcome) outcome {
	table := &c.processes
	refuse := func(reason string, limit int) outcome {
		c.reportLimit(c.t, &table.processesReported, "processes", fmt.Sprintf(reason, limit))
		return failure(linuxerr.EAGAIN)
	}
	if c.t.Kernel().RootPIDNamespace().NumTasks() >= maxTasks {
		return refuse("the sandbox has %d threads, which is the most that it can have", maxTasks)
	}
	if flags&linux.CLONE_THREAD == 0 {
		limit := c.plan.Guard.Processes
		if limit == 0 {
			limit = defaultProcesses
		}
		// The new process takes a place of its own in lifecycle.Clone; this one only
		// keeps concurrent forks from all taking the last.
		defer table.count.Add(-1)
		if table.count.Add(1) > int64(limit) {
			return refuse("the sandbox has %d processes, which is its limit", limit)
		}
	}
	o := act()
	c.reportNamespaces(flags, o)
	return o
}

// clone3 has its flags in memory, so it must not read them twice.
func (c call) clone3() outcome {
	size := int(c.args[1].SizeT())
	if size < linux.CLONE_ARGS_SIZE_VER0 || size > linux.CLONE_ARGS_SIZE_VER2 {
		return failure(linuxerr.EINVAL)
	}
	var args linux.CloneArgs
	if _, err := args.CopyInN(c.t, c.args[0].Pointer(), size); err != nil {
		return failure(err)
	}
	return c.spawn(args.Flags, func() outcome {
		tid, control, err := c.t.Clone(&args)
		return outcome{uintptr(tid), control, err}
	})
}

// lifecycle hears from gVisor of each new task before it runs, and of each task's end.
type lifecycle struct {
	seccheck.SinkDefaults
	*guard
}

func (*lifecycle) Name() string { return "zariba" }

func (l *lifecycle) Clone(ctx context.Context, _ seccheck.FieldSet, info *pb.CloneInfo) error {
	t := kernel.TaskFromContext(ctx)
	parent := l.processes.of(t)
	if info.GetFlags()&linux.CLONE_THREAD != 0 {
		if parent != nil {
			parent.threads.Add(1)
		}
		return nil
	}
	pid := info.GetCreatedThreadGroupId()
	group := t.Kernel().RootPIDNamespace().ThreadGroupWithID(kernel.ThreadID(pid))
	if group == nil || !l.ready.Load() {
		return linuxerr.EAGAIN
	}
	child := new(process)
	child.id.Store(l.processes.lastID.Add(1))
	child.threads.Store(1)
	if parent != nil {
		child.exec = parent.exec
	} else {
		child.exec = l.execs.next.Load()
		child.own.Store(l.execs.nextOwn.Swap(false))
	}
	l.processes.byGroup.Store(group, child)
	if l.execs.isDoomed(child.exec) { // the kill may have passed before the child was in the table
		_ = group.SendSignal(kernel.SignalInfoPriv(linux.SIGKILL)) // it has not run, so it has not ended
	}
	l.processes.count.Add(1)
	r := &ring.Record{Type: ring.Fork, Process: child.id.Load(), Num: uint64(pid), Num2: uidOf(t), Flags: uint64(child.exec)}
	if parent != nil {
		r.Parent = parent.id.Load()
	}
	l.events.Write(r)
	return nil
}

func (l *lifecycle) TaskExit(ctx context.Context, _ seccheck.FieldSet, _ *pb.TaskExit) error {
	t := kernel.TaskFromContext(ctx)
	p := l.processes.of(t)
	if p == nil || p.threads.Add(-1) > 0 {
		return nil
	}
	l.processes.byGroup.Delete(t.ThreadGroup())
	l.processes.count.Add(-1)
	r := &ring.Record{Type: ring.Exit, Process: p.id.Load()}
	if status := t.ThreadGroup().ExitStatus(); status.Signaled() {
		r.Num = 128 + uint64(status.TerminationSignal())
	} else {
		r.Num = uint64(status.ExitStatus())
	}
	l.events.Write(r)
	return nil
}

func uidOf(t *kernel.Task) uint64 { return uint64(t.Credentials().EffectiveKUID) }
