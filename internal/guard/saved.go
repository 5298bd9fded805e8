package guard

import (
	stdcontext "context"
	"errors"
	"maps"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
	"gvisor.dev/gvisor/pkg/state"

	"github.com/zariba-sandbox/zariba/internal/kernel/savable"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// A snapshot holds what the guard cannot find out again. Its caches start empty, as a restored
// kernel numbers anew the files that nobody has open.

func init() {
	state.Register(new(saved))
	state.Register(new(writable))
	state.Register(new(execution))
}

// What a restore has loaded, and Resume is yet to take up. Loading takes one goroutine.
var (
	loaded     *saved
	afterwards []func(*guard)
)

const savedKey = "zariba/guard"

type saved struct {
	facts
	kernel *kernel.Kernel
	groups []*kernel.ThreadGroup // as facts.Processes
	roots  []vfs.VirtualDentry   // as facts.Volumes
}

type facts struct {
	Processes           []savedProcess
	LastID              uint64
	NextExec            uint32
	NextOwn             bool
	Doomed              []uint32
	Volumes             []string
	User, OverlayDevice uint32

	Allowed      []string // the files that a name in processes.allow stands for, as far as they are unchanged
	DeniedHashes map[string]string
	DeniedSizes  map[uint64]bool

	Names [hostWritable + 1]int64
}

type savedProcess struct {
	ID             uint64
	Threads        int32
	Exec           uint32
	ViaLoader, Own bool
}

func (*saved) StateTypeName() string { return "zariba/guard.saved" }
func (*saved) StateFields() []string { return savable.Fields(3) }
func (s *saved) StateSave(sink state.Sink) {
	savable.Save(sink, &s.facts, &s.kernel, &s.groups, &s.roots)
}

func (s *saved) StateLoad(_ stdcontext.Context, source state.Source) {
	loaded = s
	savable.Load(source, &s.facts, &s.kernel, &s.groups, &s.roots)
}

// Attach adds the guard's state to that of the paused kernel, until detach is called.
func (g *Guard) Attach(k *kernel.Kernel) (detach func()) {
	s := &saved{kernel: k, facts: facts{
		LastID: g.processes.lastID.Load(), NextExec: g.execs.next.Load(), NextOwn: g.execs.nextOwn.Load(),
		User: g.tree.user, OverlayDevice: g.tree.overlayDevice,
		DeniedHashes: g.programs.deny.hashes, DeniedSizes: g.programs.deny.sizes,
	}}
	for group, value := range g.processes.byGroup.Range {
		p := value.(*process)
		s.groups = append(s.groups, group.(*kernel.ThreadGroup))
		s.Processes = append(s.Processes, savedProcess{p.id.Load(), p.threads.Load(), p.exec, p.viaLoader.Load(), p.own.Load()})
	}
	for i := range g.execs.doomed {
		s.Doomed = append(s.Doomed, g.execs.doomed[i].Load())
	}
	for _, v := range g.tree.volumes {
		s.Volumes, s.roots = append(s.Volumes, v.path), append(s.roots, v.root)
	}
	for name, was := range g.programs.allow.files {
		if now, err := g.tree.versionAt(k.SupervisorContext(), name); err == nil && now == was {
			s.Allowed = append(s.Allowed, name)
		}
	}
	if g.disk != nil {
		s.Names = g.disk.names
	}
	k.AddStateToCheckpoint(savedKey, s)
	return func() { k.PopCheckpointState(savedKey) }
}

// DiskUsed returns the plan's DiskUsed for a sandbox that is restored from this one.
func (g *Guard) DiskUsed() int64 {
	if g.disk == nil {
		return 0
	}
	g.disk.mu.Lock()
	defer g.disk.mu.Unlock()
	g.disk.refundDeleted()
	return g.disk.grown
}

func (tr *tree) versionAt(ctx context.Context, name string) (version, error) {
	pop := tr.below(tr.root, name)
	pop.FollowFinalSymlink = true
	st, err := tr.stat(ctx, pop)
	return versionOf(&st), err
}

// Resume has the guard take up its post in a kernel that has been loaded and does not run yet.
func (g *Guard) Resume() (*kernel.Kernel, error) {
	s := loaded
	if s == nil || len(s.groups) != len(s.Processes) || len(s.roots) != len(s.Volumes) || len(s.Doomed) != len(g.execs.doomed) {
		return nil, errors.New("the snapshot lacks the guard's state")
	}
	s.kernel.PopCheckpointState(savedKey)
	if err := g.resumeTree(s); err != nil {
		return nil, err
	}
	if err := g.resumePrograms(s); err != nil {
		return nil, err
	}
	for i, was := range s.Processes {
		p := &process{exec: was.Exec}
		p.id.Store(was.ID)
		p.threads.Store(was.Threads)
		p.viaLoader.Store(was.ViaLoader)
		p.own.Store(was.Own)
		g.processes.byGroup.Store(s.groups[i], p)
	}
	g.processes.count.Store(int64(len(s.Processes)))
	g.processes.lastID.Store(s.LastID)
	g.execs.next.Store(s.NextExec)
	g.execs.nextOwn.Store(s.NextOwn)
	for i, id := range s.Doomed {
		g.execs.doomed[i].Store(id)
	}
	if g.plan.Guard.Disk > 0 {
		g.disk = newMeter(g)
		g.disk.names = s.Names
	}
	for _, finish := range afterwards {
		finish(g)
	}
	loaded, afterwards = nil, nil
	g.ready.Store(true)
	return s.kernel, nil
}

// resumeTree does not look the volumes up, as the workload may have moved a mount point.
func (g *guard) resumeTree(s *saved) error {
	g.tree = &tree{
		VirtualFilesystem: s.kernel.VFS(), creds: auth.NewRootCredentials(s.kernel.RootUserNamespace()),
		user: s.User, overlayDevice: s.OverlayDevice, volumes: map[*vfs.Filesystem]*volume{},
	}
	roots := map[string]vfs.VirtualDentry{}
	for i, name := range s.Volumes {
		roots[name] = s.roots[i]
	}
	for _, v := range volumesOf(g.plan.View.Shares) {
		if v.root = roots[v.path]; !v.root.Ok() {
			return errors.New("the snapshot has nothing mounted at " + v.path)
		}
		g.tree.volumes[v.root.Mount().Filesystem()] = v
	}
	g.tree.root = roots["/"]
	return nil
}

// resumePrograms lets no name stand for a file that the workload has put in its place, and forgets no denied file that it has removed.
func (g *guard) resumePrograms(s *saved) (err error) {
	ctx, rules := s.kernel.SupervisorContext(), g.plan.Guard
	if g.programs, err = newPrograms(ctx, g.tree, &rules); err != nil {
		return err
	}
	allow := &g.programs.allow
	found := allow.files
	allow.files, allow.versions = map[string]version{}, map[version]bool{}
	for _, name := range s.Allowed {
		if now, ok := found[name]; ok {
			allow.files[name], allow.versions[now] = now, true
		}
	}
	maps.Copy(g.programs.deny.hashes, s.DeniedHashes)
	maps.Copy(g.programs.deny.sizes, s.DeniedSizes)
	return nil
}

type savedWritable struct {
	Path   string
	Stat   linux.Statx
	Opener uint64
	Links  uint32
}

func (*writable) StateTypeName() string { return "zariba/guard.writable" }
func (*writable) StateFields() []string { return savable.Fields(3) }
func (w *writable) StateSave(sink state.Sink) {
	savable.Save(sink, savedWritable{w.object.path, w.object.stat, w.opener, w.links}, &w.FileDescriptionImpl, &w.fd, &w.inner)
}

// StateLoad leaves written unset, so that the new log has the file's first write too.
func (w *writable) StateLoad(_ stdcontext.Context, source state.Source) {
	was := new(savedWritable)
	savable.Load(source, was, &w.FileDescriptionImpl, &w.fd, &w.inner)
	afterwards = append(afterwards, func(g *guard) {
		vd := w.inner.VirtualDentry()
		w.guard, w.opener, w.links = g, was.Opener, was.Links
		w.object = object{VirtualDentry: vd, place: place{was.Path, g.tree.volumes[vd.Mount().Filesystem()]}, stat: was.Stat}
	})
}

type savedExecution struct {
	Record  ring.Record
	Devices []uint32
	Inodes  []uint64
	Loader  bool
	Loads   []*ring.Record
}

func (*execution) StateTypeName() string { return "zariba/guard.execution" }
func (*execution) StateFields() []string { return savable.Fields(2) }
func (e *execution) StateSave(sink state.Sink) {
	now := savedExecution{Record: *e.record, Loader: e.loader, Loads: e.loads}
	for _, id := range e.judged {
		now.Devices, now.Inodes = append(now.Devices, id.device), append(now.Inodes, id.inode)
	}
	if e.t.MemoryManager() != e.before {
		e.before = nil // it has been torn down, and TaskWork needs to know only that the task has another
	}
	savable.Save(sink, now, &e.t, &e.before)
}

func (e *execution) StateLoad(_ stdcontext.Context, source state.Source) {
	was := new(savedExecution)
	savable.Load(source, was, &e.t, &e.before)
	afterwards = append(afterwards, func(g *guard) {
		e.guard, e.proc, e.record, e.loader = g, g.processes.of(e.t), &was.Record, was.Loader
		e.loads = was.Loads
		for i := range min(len(was.Devices), len(was.Inodes)) {
			e.judged = append(e.judged, fileID{was.Devices[i], was.Inodes[i]})
		}
	})
}
