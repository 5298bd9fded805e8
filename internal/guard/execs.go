package guard

import (
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
)

// execTable knows which further command each process descends from. Only pid 1 can name one,
// and a process keeps its parent's whatever it does with its session, its parent or its environment.
type execTable struct {
	next    atomic.Uint32 // that of pid 1's next child
	nextOwn atomic.Bool
	// doomed holds the latest commands that were killed, by id, so that a fork under way does not outlive that.
	doomed [4096]atomic.Uint32
}

func (e *execTable) isDoomed(id uint32) bool {
	return id != 0 && e.doomed[int(id)%len(e.doomed)].Load() == id
}

// forInit returns a system call that the workload does not have.
func forInit(name string, do func(arch.SyscallArguments)) kernel.Syscall {
	return kernel.Syscall{Name: name, Fn: func(t *kernel.Task, _ uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		if t.ThreadGroup() != t.Kernel().GlobalInit() {
			return 0, nil, linuxerr.ENOSYS
		}
		do(args)
		return 0, nil, nil
	}}
}

func (g *guard) nextExec(args arch.SyscallArguments) {
	g.execs.next.Store(args[0].Uint())
	g.execs.nextOwn.Store(args[1].Uint() != 0)
}

func (g *guard) signalExec(args arch.SyscallArguments) {
	id, signal := args[0].Uint(), linux.Signal(args[1].Int())
	if signal == linux.SIGKILL {
		g.execs.doomed[int(id)%len(g.execs.doomed)].Store(id)
	}
	for group, p := range g.processes.byGroup.Range {
		if p.(*process).exec == id {
			_ = group.(*kernel.ThreadGroup).SendSignal(kernel.SignalInfoPriv(signal)) // it may have ended
		}
	}
}
