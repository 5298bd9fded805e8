package guard

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/mm"
	"gvisor.dev/gvisor/pkg/sentry/socket"
	syscalls "gvisor.dev/gvisor/pkg/sentry/syscalls/linux"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// maxInterpreters is how many scripts may name one another, as in Linux.
const maxInterpreters = 5

var (
	changedDenial = &denial{"guard:exec", "the program changed while it was being started"}
	blockedDenial = &denial{"response:block", "a response to a finding has blocked this program"}
)

// execution is an exec that has been allowed, and that gVisor is carrying out.
type execution struct {
	call
	record *ring.Record
	before *mm.MemoryManager
	judged []fileID       // the files that the new image may map
	loads  []*ring.Record // of its interpreters and its loader, for once it has started
	loader bool           // the program is itself a dynamic loader
}

// exec opens and judges the program, each script interpreter on the way and the dynamic
// loader, and hands gVisor the open file. The arguments at vectors and after it point
// to argv and to the environment.
func (c call) exec(arg pathArg, vectors int, flags uint32) outcome {
	if flags&^(linux.AT_EMPTY_PATH|linux.AT_SYMLINK_NOFOLLOW) != 0 {
		return failure(linuxerr.EINVAL)
	}
	name, err := c.t.CopyInString(arg.addr, linux.PATH_MAX)
	if err != nil {
		return failure(err)
	}
	file, err := c.openProgram(arg.dir, name, flags)
	if err != nil {
		return failure(err)
	}
	defer func() { file.DecRef(c.t) }()
	if !waitWhile(c.t, c.events.Unsettled()) {
		return failure(linuxerr.ERESTARTNOINTR)
	}
	argv, err1 := c.vector(vectors)
	env, err2 := c.vector(vectors + 1)
	if err := cmp.Or(err1, err2); err != nil {
		return failure(err)
	}
	unreachable := false // by an interpreter, which opens the script by name after the exec
	if arg.dir != linux.AT_FDCWD && !strings.HasPrefix(name, "/") {
		name = strings.TrimSuffix(fmt.Sprintf("/dev/fd/%d/%s", arg.dir, name), "/")
		if f, fdFlags := c.t.FDTable().Get(arg.dir); f != nil {
			f.DecRef(c.t)
			unreachable = fdFlags.CloseOnExec
		}
	}

	e := &execution{call: c, record: c.execRecord(file, argv), before: c.t.MemoryManager()}
	if c.proc.own.Swap(false) && file.path == plan.InitPath { // which the workload cannot change
		return e.start(file, "", name, argv, env)
	}
	for script, depth := name, 0; ; depth++ {
		if depth == 0 {
			e.record.SHA256 = c.fingerprint(file)
		} else {
			e.loads = append(e.loads, c.loadRecord("interpreter", file))
		}
		if d := cmp.Or(c.judgeFile(file.place, &file.stat, reading), c.programs.judge(c.t, file)); d != nil && !learnt(d, e.record) {
			return e.refuseExec(d)
		}
		if c.events.Blocked(file.path) {
			return e.refuseExec(blockedDenial)
		}
		c.markRunning(file)
		if err := c.keepCopy(file); err != nil {
			return failure(err)
		}
		h, err := readHeader(fileReader{c.t, file.FileDescription})
		switch {
		case err != nil:
			return failure(err)
		case h.script == nil:
			return e.start(file, h.loader, name, argv, env)
		case unreachable:
			return failure(linuxerr.ENOENT)
		case depth == maxInterpreters:
			return failure(linuxerr.ELOOP)
		}
		interpreter, err := c.openProgram(linux.AT_FDCWD, h.script[0], 0)
		if err != nil {
			return failure(err)
		}
		file.DecRef(c.t)
		argv = slices.Concat(h.script, []string{script}, argv[min(1, len(argv)):])
		file, script = interpreter, h.script[0]
	}
}

func (c call) vector(arg int) ([]string, error) {
	if c.args[arg].Pointer() == 0 {
		return nil, nil
	}
	return c.t.CopyInVector(c.args[arg].Pointer(), syscalls.ExecMaxElemSize, syscalls.ExecMaxTotalSize)
}

func (c call) openProgram(dir int32, name string, flags uint32) (*program, error) {
	l, err := c.lookUpText(dir, name, flags)
	if err != nil {
		return nil, err
	}
	defer c.release(&l)
	f, err := c.tree.OpenAt(c.t, c.t.Credentials(), &l.PathOperation, &vfs.OpenOptions{FileExec: true})
	if linuxerr.Equals(linuxerr.EISDIR, err) {
		err = linuxerr.EACCES
	}
	if err != nil {
		return nil, err
	}
	p := &program{FileDescription: f}
	if p.place, p.stat, err = c.describe(f); err != nil {
		f.DecRef(c.t)
		return nil, err
	}
	p.name = path.Base(cmp.Or(name, p.path))
	if name != p.path {
		c.noteLookup(&l)
	}
	return p, nil
}

func (c call) execRecord(file *program, argv []string) *ring.Record {
	dir := c.t.FSContext().WorkingDirectory()
	defer dir.DecRef(c.t)
	cwd, _ := c.tree.locate(c.t, dir) // without a name, the event has no folder
	r := &ring.Record{
		Type: ring.Exec, Process: c.processes.lastID.Add(1), Parent: c.proc.id.Load(),
		Num: uint64(c.t.TGIDInRoot()), Num2: uidOf(c.t),
		Op: file.name, Path: file.path, To: cwd.path, Args: argv,
	}
	if file.kind == virtual || file.stat.Nlink == 0 {
		r.Flags |= ring.InMemory
	}
	var remotes []string
	for fd := range int32(2) {
		c.withSocket(fd, func(s socket.Socket, _ bool) outcome {
			if protocol := protocolOf(s); protocol != "" && protocol != "unix" {
				r.Flags, remotes = r.Flags|ring.StdioSocket, append(remotes, c.remoteOf(s))
			}
			return outcome{}
		})
	}
	r.Remotes = strings.Join(slices.Compact(remotes), " ")
	return r
}

func (e *execution) refuseExec(d *denial) outcome {
	e.record.Rule, e.record.Reason = d.rule, d.reason
	e.events.Write(e.record)
	return failure(linuxerr.EACCES)
}

func (e *execution) start(file *program, loaderPath, name string, argv, env []string) outcome {
	e.judged = append(e.judged, idOf(&file.stat))
	if loaderPath != "" {
		loader, err := e.openProgram(linux.AT_FDCWD, loaderPath, 0)
		if err != nil {
			return failure(err)
		}
		defer loader.DecRef(e.t)
		if d := cmp.Or(e.judgeFile(loader.place, &loader.stat, reading), e.programs.judgeDenials(e.t, loader)); d != nil {
			return e.refuseExec(d)
		}
		e.markRunning(loader)
		if e.isNews(loader) {
			e.loads = append(e.loads, e.loadRecord("library", loader))
		}
		e.judged = append(e.judged, idOf(&loader.stat))
	} else {
		base := path.Base(file.path)
		e.loader = strings.HasPrefix(base, "ld") && strings.Contains(base, ".so")
	}
	e.t.RegisterWork(e)
	file.IncRef() // for gVisor to drop
	return outcome{control: e.t.Execve(argv, env, 0, name, file.FileDescription, false)}
}

// TaskWork runs after the exec and before the task's next instruction. gVisor read the
// program's header again and opened the loader by name, so this checks that it mapped
// only what was judged.
func (e *execution) TaskWork(t *kernel.Task) {
	if t.MemoryManager() == e.before {
		return // the exec failed
	}
	intact := true
	t.MemoryManager().ReadMapsDataInto(t, func(_, _ hostarch.Addr, _ hostarch.AccessType, _ string, _ uint64, _, device uint32, inode uint64, _ string) {
		intact = intact && (inode == 0 || slices.Contains(e.judged, fileID{device, inode}))
	})
	if !intact {
		e.refuseExec(changedDenial)
		_ = t.SendSignal(kernel.SignalInfoPriv(linux.SIGKILL)) // fails only for a task that has ended
		return
	}
	e.proc.id.Store(e.record.Process)
	e.proc.viaLoader.Store(e.loader)
	e.events.Write(e.record)
	for _, r := range e.loads {
		e.report(r, nil)
	}
}

// mmap reports libraries, and keeps a program from being run by way of the dynamic loader: "ld.so /usr/bin/nc".
func (c call) mmap() outcome {
	if c.args[2].Int()&linux.PROT_EXEC == 0 || c.args[3].Int()&linux.MAP_ANONYMOUS != 0 {
		return c.proceed()
	}
	f := c.t.GetFile(c.args[4].Int())
	if f == nil {
		return failure(linuxerr.EBADF)
	}
	defer f.DecRef(c.t)
	file := &program{FileDescription: f}
	var err error
	if file.place, file.stat, err = c.describe(f); err != nil {
		return failure(err)
	}
	if !isType(&file.stat, linux.S_IFREG) || !f.IsReadable() {
		return c.proceed()
	}
	file.name = path.Base(file.path)
	judge := c.programs.judgeDenials // libraries need no allowance
	if c.proc.viaLoader.Load() {
		judge = c.programs.judge
	}
	if d := judge(c.t, file); d != nil {
		record := c.execRecord(file, nil)
		record.SHA256 = c.fingerprint(file)
		if !learnt(d, record) {
			return (&execution{call: c, record: record}).refuseExec(d)
		}
		c.proc.id.Store(record.Process) // the loader has become that program
		c.events.Write(record)
	}
	if err := c.keepCopy(file); err != nil {
		return failure(err)
	}
	c.proc.viaLoader.Store(false)
	if c.isNews(file) {
		c.report(c.loadRecord("library", file), nil)
	}
	return c.proceed()
}
