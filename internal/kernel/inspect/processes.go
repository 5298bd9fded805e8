// Package inspect describes the processes of a paused kernel, and writes their memory as ELF cores.
package inspect

import (
	"cmp"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"time"

	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/mm"
	"gvisor.dev/gvisor/pkg/sentry/socket"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
	"gvisor.dev/gvisor/pkg/usermem"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// Limits on what is listed of a process. Its core has the rest.
const (
	maxVector = 64 << 10
	maxPath   = 4096
)

// process is a thread group. No task runs, so their own state may be read.
type process struct {
	ctx    context.Context
	ids    *kernel.PIDNamespace
	leader *kernel.Task
	// threads are those that have not ended, which the leader may have.
	threads []*kernel.Task
}

func processesOf(k *kernel.Kernel) (all []*process) {
	ids := k.RootPIDNamespace()
	for _, group := range ids.ThreadGroups() {
		p := &process{ctx: k.SupervisorContext(), ids: ids, leader: group.Leader()}
		members := group.MemberIDs(ids)
		slices.Sort(members)
		for _, id := range members {
			if t := ids.TaskWithID(id); t != nil && t.ExitState() == kernel.TaskExitNone && t.MemoryManager() != nil {
				p.threads = append(p.threads, t)
			}
		}
		if p.leader != nil {
			all = append(all, p)
		}
	}
	slices.SortFunc(all, func(a, b *process) int { return cmp.Compare(a.pid(), b.pid()) })
	return all
}

func (p *process) pid() int32 { return int32(p.ids.IDOfThreadGroup(p.leader.ThreadGroup())) }

func (p *process) parent() int32 {
	if parent := p.leader.Parent(); parent != nil {
		return int32(p.ids.IDOfThreadGroup(parent.ThreadGroup()))
	}
	return 0
}

func (p *process) memory() *mm.MemoryManager { return p.threads[0].MemoryManager() }

// WriteProcesses answers plan.Processes.
func WriteProcesses(k *kernel.Kernel, w io.Writer) error {
	encoder := json.NewEncoder(w)
	for _, p := range processesOf(k) {
		if err := encoder.Encode(p.describe()); err != nil {
			return err
		}
	}
	return nil
}

func (p *process) describe() *plan.Process {
	creds := p.leader.Credentials()
	d := &plan.Process{
		PID: p.pid(), Parent: p.parent(), UID: uint32(creds.EffectiveKUID), GID: uint32(creds.EffectiveKGID),
		Name: p.leader.Name(), Started: time.Unix(p.leader.StartTime().Unix()).UTC(),
	}
	if len(p.threads) == 0 {
		return d
	}
	for _, t := range p.threads {
		d.Threads = append(d.Threads, int32(p.ids.IDOfTask(t)))
	}
	t, m := p.threads[0], p.memory()
	d.Argv, d.Env = p.vector(m.ArgvStart(), m.ArgvEnd()), p.vector(m.EnvvStart(), m.EnvvEnd())
	if exe := m.Executable(); exe != nil {
		d.Exe = p.nameOf(exe.VirtualDentry())
		exe.DecRef(p.ctx)
	}
	if cwd := t.FSContext().WorkingDirectory(); cwd.Ok() {
		d.Cwd = p.nameOf(cwd)
		cwd.DecRef(p.ctx)
	}
	t.FDTable().ForEach(p.ctx, func(fd int32, f *vfs.FileDescription, _ kernel.FDFlags) bool {
		if len(d.Files) == plan.MaxOpenFiles {
			d.MoreFiles++
		} else {
			d.Files = append(d.Files, p.describeFile(fd, f))
		}
		return true
	})
	return d
}

func (p *process) describeFile(fd int32, f *vfs.FileDescription) plan.OpenFile {
	open := plan.OpenFile{FD: fd, Path: p.nameOf(f.VirtualDentry())}
	if f.IsReadable() {
		open.Mode = "r"
	}
	if f.IsWritable() {
		open.Mode += "w"
	}
	if s, ok := f.Impl().(socket.Socket); ok {
		open.Socket = describeSocket(p.threads[0], s)
	}
	return open
}

func (p *process) nameOf(vd vfs.VirtualDentry) string {
	root := vfs.RootFromContext(p.ctx)
	if root.Ok() {
		defer root.DecRef(p.ctx)
	}
	name, _ := p.leader.Kernel().VFS().PathnameWithDeleted(p.ctx, root, vd) // then it has no name
	return name[:min(len(name), maxPath)]
}

// vector reads strings as /proc/PID/cmdline does, so the process may have changed them.
func (p *process) vector(start, end hostarch.Addr) []string {
	if end <= start {
		return nil
	}
	b := make([]byte, min(end-start, maxVector))
	n, _ := p.memory().CopyIn(p.ctx, start, b, usermem.IOOpts{IgnorePermissions: true}) // what is mapped will do
	return strings.Split(strings.TrimRight(string(b[:n]), "\x00"), "\x00")
}
