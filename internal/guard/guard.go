// Package guard runs inside gVisor. It decides on file access and on exec before they
// happen, holds the process and disk limits, and reports to the warden through the ring.
//
// It replaces the system calls that take a path. Each copies the path once, resolves it
// to a pinned object, judges that object and then acts on that same object.
package guard

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/mm"
	"gvisor.dev/gvisor/pkg/sentry/seccheck"
	_ "gvisor.dev/gvisor/pkg/sentry/syscalls/linux" // registers the tables that Install rewrites

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// Guard is the guard of one kernel.
type Guard = guard

type guard struct {
	plan      *plan.Plan
	events    *ring.Writer
	files     *access.Matcher
	sensitive *access.Matcher // nil if nothing is
	// ready is false until pid 1 has called plan.SysReady. Until then pid 1 is alone,
	// and afterwards tree, programs and disk are set.
	ready                     atomic.Bool
	tree                      *tree
	programs                  *programs
	disk                      *meter // nil without a disk limit
	processes                 processTable
	execs                     execTable
	copies                    copier
	lookups                   seen[lookupKey]
	loads                     seen[loadKey]
	aliases, sensitiveAliases aliasIndex
	senders                   [1 << 16]atomic.Uint64 // by local port, the process last named for datagrams

	// names keeps paths still from a judgement to its action. Renames and changes
	// to a folder's permissions write-lock it; whatever adds or removes a name, or
	// searches the tree, read-locks it. It comes before every other lock,
	// and nothing waits for the workload while holding it.
	names sync.RWMutex
}

// call is one system call of the workload, on its way through the guard.
type call struct {
	*guard
	t    *kernel.Task
	proc *process
	args arch.SyscallArguments
	// The call as gVisor implements it.
	name   string
	number uintptr
	stock  kernel.SyscallFn
	// holdsNames means that the call has locked guard.names.
	holdsNames bool
}

// outcome is what a system call returns.
type outcome struct {
	value   uintptr
	control *kernel.SyscallControl
	err     error
}

func failure(err error) outcome { return outcome{err: err} }

// proceed lets gVisor carry the call out.
func (c call) proceed() outcome {
	value, control, err := c.stock(c.t, c.number, c.args)
	return outcome{value, control, err}
}

// Install puts the guard into gVisor, which must not have booted yet. The function
// furnish runs in pid 1's task, and has the guard take up its post.
func Install(p *plan.Plan, events *ring.Writer, furnish func(t *kernel.Task, takePost func() error) error) (*Guard, error) {
	files, err := access.Compile(p.Guard.Files)
	if err != nil {
		return nil, err
	}
	g := &guard{plan: p, events: events, files: files}
	if len(p.Guard.Sensitive.Rules) > 0 {
		if g.sensitive, err = access.Compile(p.Guard.Sensitive); err != nil {
			return nil, err
		}
	}
	g.aliases.rules, g.sensitiveAliases.rules = g.files, g.sensitive
	handlers := g.handlers()
	for _, table := range kernel.SyscallTables() {
		for number, sc := range table.Table {
			if handler := handlers[sc.Name]; handler != nil {
				sc.Fn = g.wrap(sc, handler)
				table.Table[number] = sc
			}
		}
		table.Table[plan.SysReady] = kernel.Syscall{Name: "zariba_ready", Fn: func(t *kernel.Task, _ uintptr, _ arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
			if g.ready.Load() {
				return 0, nil, linuxerr.ENOSYS
			}
			if err := furnish(t, func() error { return g.takePost(t) }); err != nil {
				fmt.Fprintln(os.Stderr, err) // pid 1 learns only that it failed
				return 0, nil, linuxerr.EIO
			}
			return 0, nil, nil
		}}
		table.Table[plan.SysNextExec] = forInit("zariba_next_exec", g.nextExec)
		table.Table[plan.SysSignalExec] = forInit("zariba_signal_exec", g.signalExec)
		table.Init()
	}
	seccheck.Global.AppendSink(&lifecycle{guard: g}, []seccheck.PointReq{{Pt: seccheck.PointClone}, {Pt: seccheck.PointTaskExit}})
	return g, nil
}

func (g *guard) takePost(init *kernel.Task) (err error) {
	// Nothing in the sandbox has the capability to trace a process that is not dumpable.
	init.MemoryManager().SetDumpability(mm.NotDumpable)
	if g.tree, err = newTree(init, g.plan.View.Shares); err == nil {
		g.programs, err = newPrograms(init, g.tree, &g.plan.Guard)
	}
	if err != nil {
		return fmt.Errorf("starting the guard: %w", err)
	}
	if g.plan.Guard.Disk > 0 {
		g.disk = newMeter(g)
	}
	g.ready.Store(true)
	return nil
}

func (g *guard) wrap(sc kernel.Syscall, handler func(call) outcome) kernel.SyscallFn {
	name, stock := sc.Name, sc.Fn
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		proc := g.processes.of(t)
		if proc == nil {
			if t.ThreadGroup() == t.Kernel().GlobalInit() {
				return stock(t, number, args)
			}
			return 0, nil, linuxerr.EPERM
		}
		// Wait for the warden now, before acting and with no lock held.
		if !waitWhile(t, g.events.Crowded) {
			return 0, nil, linuxerr.ERESTARTNOINTR
		}
		o := handler(call{guard: g, t: t, proc: proc, args: args, name: name, number: number, stock: stock})
		return o.value, o.control, o.err
	}
}

// waitWhile reports false if a signal came first. The call must then be restarted.
func waitWhile(t *kernel.Task, condition func() bool) bool {
	for condition() {
		if _, err := t.BlockWithTimeout(nil, true, ring.RetryDelay); !linuxerr.Equals(linuxerr.ETIMEDOUT, err) {
			return false
		}
	}
	return true
}

// denial is a refusal and its cause.
type denial struct{ rule, reason string }

// report publishes r as an act of the calling process, refused if d is not nil.
func (c call) report(r *ring.Record, d *denial) {
	r.Process = c.proc.id.Load()
	if d != nil {
		r.Rule, r.Reason = d.rule, d.reason
	}
	c.events.Write(r)
}
