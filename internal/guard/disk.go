package guard

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"weak"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
)

const (
	// block is the unit of the disk limit. Each name costs one, besides its file's size.
	block = 4096
	// maxDeleted bounds the deleted files that await a refund, and maxLinks the names
	// remembered for files that have more. Past either, space is charged but not refunded.
	maxDeleted = 1 << 17
	maxLinks   = 1 << 17
	// maxCharged bounds the files whose growth can be refunded.
	maxCharged = 1 << 20
)

// meter holds the disk limit: what the overlay uses, plus what the workload has
// added to the host's writable folders. A nil meter carries each act out unmetered.
type meter struct {
	guard *guard
	// files keeps a file's size still from the estimate to the settlement. It comes before mu.
	files [64]sync.Mutex

	mu    sync.Mutex
	grown int64
	// Only what was charged is refunded: a file that the host made may be sparse.
	charged map[fileID]int64
	names   [hostWritable + 1]int64
	// A deleted file takes up space for as long as a descriptor, a mapping or a message
	// refers to it. gVisor does not tell when that ends, but the garbage collector does.
	deleted map[handle]*deletedFile
	links   map[fileID][]handle // names removed from files that still have another
	nLinks  int
	// collectAt is the number of deleted files at which collection is next worth a try.
	collectAt int
}

type handle = weak.Pointer[vfs.Dentry]

type deletedFile struct {
	size  int64
	links []handle
}

func newMeter(g *guard) *meter {
	return &meter{guard: g, grown: g.plan.Guard.DiskUsed, charged: map[fileID]int64{}, deleted: map[handle]*deletedFile{}, links: map[fileID][]handle{}, collectAt: maxDeleted / 2}
}

// extent says, for a file's present size, how long an act leaves it at most, and how
// many bytes the act itself fills. Any other growth is a hole.
type extent func(size uint64) (end, filled uint64)

func toSize(size uint64) extent { return func(uint64) (uint64, uint64) { return size, 0 } }

func blocks(size uint64) int64 {
	return int64(min(size, math.MaxInt64/4)+block-1) / block * block
}

func (m *meter) covers(p place) bool {
	return m != nil && (p.kind == overlay || p.kind == hostWritable)
}

func (m *meter) lockFile(st *linux.Statx) *sync.Mutex {
	mu := &m.files[st.Ino%uint64(len(m.files))]
	mu.Lock()
	return mu
}

// reserve takes n bytes from the budget. The overlay counts its own use, so there it only checks.
func (m *meter) reserve(ctx context.Context, p place, n int64) error {
	if n <= 0 {
		return nil
	}
	tr := m.guard.tree
	fs, err := tr.StatFSAt(ctx, tr.creds, pinned(tr.root)) // its size is the limit plus the generated files
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	room := int64(fs.BlocksFree) * fs.BlockSize
	if m.grown+n > room {
		m.refundDeleted()
	}
	if m.grown+n > room {
		return linuxerr.ENOSPC
	}
	if p.kind == hostWritable {
		m.grown += n
	}
	return nil
}

// refundDeleted needs m.mu.
func (m *meter) refundDeleted() {
	if len(m.deleted) == 0 {
		return
	}
	runtime.GC()
	runtime.GC() // the first only ages what lies in a sync.Pool
	alive := func(h handle) bool { return h.Value() != nil }
	for h, f := range m.deleted {
		if !alive(h) && !slices.ContainsFunc(f.links, alive) {
			m.grown -= f.size
			delete(m.deleted, h)
		}
	}
	m.collectAt = len(m.deleted) + maxDeleted/2
}

// refused reports the limit if it is the reason for err. The host may be full by itself.
func (m *meter) refused(ctx context.Context, ours bool, err error) error {
	if ours && linuxerr.Equals(linuxerr.ENOSPC, err) {
		m.guard.reportLimit(ctx, &m.guard.processes.diskReported, "disk", fmt.Sprintf("a write would take the sandbox past %d bytes", m.guard.plan.Guard.Disk))
	}
	return err
}

// resize meters an act that may change a file's size.
func (m *meter) resize(ctx context.Context, o *object, reach extent, act func() error) error {
	if !m.covers(o.place) {
		return act()
	}
	defer m.lockFile(&o.stat).Unlock()
	before, err := m.guard.tree.stat(ctx, pinned(o.VirtualDentry))
	if err != nil {
		return err
	}
	end, filled := reach(before.Size)
	reserved := max(0, blocks(end)-blocks(before.Size))
	if err := m.reserve(ctx, o.place, reserved); err != nil {
		return m.refused(ctx, true, err)
	}
	err = act()
	if o.kind == overlay {
		if err == nil && end > before.Size+filled {
			err = m.fillHole(ctx, o, before.Size)
		}
		return m.refused(ctx, true, err)
	}
	after, statErr := m.guard.tree.stat(ctx, pinned(o.VirtualDentry))
	if statErr != nil {
		return err // the reservation stands
	}
	growth := blocks(after.Size) - blocks(before.Size)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.grown += m.charge(o, growth) - reserved
	return err
}

// charge notes a file's growth, and returns how much of it counts. It needs m.mu.
func (m *meter) charge(o *object, growth int64) int64 {
	if o.Dentry().IsDead() {
		f := m.deleted[weak.Make(o.Dentry())]
		if f == nil {
			return max(growth, 0) // it is refunded under another name, or never
		}
		growth = max(growth, -f.size)
		f.size += growth
		return growth
	}
	id := idOf(&o.stat)
	before, known := m.charged[id]
	if growth = max(growth, -before); known || growth > 0 && len(m.charged) < maxCharged {
		m.charged[id] = before + growth
	}
	return growth
}

// countName charges for a new name, or refunds one that was charged for.
func (m *meter) countName(kind volumeKind, change int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.names[kind]+change >= 0 {
		m.names[kind] += change
		m.grown += change * block
	}
}

// copyUp makes sure that there is room for what an act on o may copy into the overlay.
func (m *meter) copyUp(ctx context.Context, o *object) error {
	if m == nil || o.kind != overlay {
		return nil
	}
	tr, size, budget := m.guard.tree, int64(0), maxWalk
	add := func(st *linux.Statx) {
		if isType(st, linux.S_IFREG) && st.DevMinor != tr.overlayDevice {
			size += blocks(st.Size)
		}
	}
	if add(&o.stat); isType(&o.stat, linux.S_IFDIR) {
		err := walk(ctx, tr, o.VirtualDentry, 0, &budget, func(_ int, pop *vfs.PathOperation, _ string, _ bool) (int, bool, error) {
			st, err := tr.stat(ctx, pop)
			add(&st)
			return 0, true, err
		})
		if err != nil {
			return linuxerr.EXDEV // whoever moves a folder then copies it, file by file
		}
	}
	return m.refused(ctx, true, m.reserve(ctx, o.place, size))
}

// fillHole makes the overlay count a file's new hole now. What later fills it may be a
// store to a mapping, which the meter would not see.
func (m *meter) fillHole(ctx context.Context, o *object, from uint64) error {
	tr := m.guard.tree
	f, err := tr.OpenAt(ctx, tr.creds, pinned(o.VirtualDentry), &vfs.OpenOptions{Flags: linux.O_WRONLY | linux.O_LARGEFILE})
	if err != nil {
		return err
	}
	defer f.DecRef(ctx)
	st, err := f.Stat(ctx, vfs.StatOptions{Mask: linux.STATX_SIZE})
	if err != nil || st.Size <= from {
		return err
	}
	return f.Allocate(ctx, 0, from, st.Size-from)
}

// addEntry meters an act that makes a name.
func (m *meter) addEntry(ctx context.Context, p place, act func() error) error {
	if !m.covers(p) {
		return act()
	}
	if err := m.reserve(ctx, p, block); err != nil {
		return m.refused(ctx, true, err)
	}
	err := act()
	if err == nil {
		m.countName(p.kind, 1)
	}
	if p.kind == hostWritable {
		m.mu.Lock()
		m.grown -= block // the reservation
		m.mu.Unlock()
	}
	return err
}

// removeEntry meters an act that removes the name e, if there is such a name.
func (m *meter) removeEntry(c call, e *entry, act func() error) error {
	return m.replaceEntry(c, e, fileID{}, act)
}

// replaceEntry is removeEntry for a rename, which does nothing if e names the file moved.
func (m *meter) replaceEntry(c call, e *entry, moved fileID, act func() error) error {
	if !m.covers(e.place) {
		return act()
	}
	o, err := c.existing(e)
	if err != nil {
		return act()
	}
	defer o.DecRef(c.t)
	defer m.lockFile(&o.stat).Unlock()
	st, statErr := c.tree.stat(c.t, pinned(o.VirtualDentry))
	// Another thread may have removed this file and made a new one of the same name.
	gone := o.Dentry().IsDead()
	if err := act(); err != nil || statErr != nil || gone || idOf(&st) == moved {
		return err
	}
	if m.countName(e.kind, -1); e.kind == overlay || !isType(&st, linux.S_IFREG) {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	id, h := idOf(&st), weak.Make(o.Dentry())
	if st.Nlink > 1 {
		if m.nLinks < maxLinks {
			m.links[id] = append(m.links[id], h)
		}
		m.nLinks++
		return nil
	}
	if len(m.deleted) >= m.collectAt {
		m.refundDeleted()
	}
	if len(m.deleted) < maxDeleted && m.nLinks <= maxLinks {
		m.deleted[h] = &deletedFile{size: m.charged[id], links: m.links[id]}
		m.nLinks -= len(m.links[id])
		delete(m.links, id)
	}
	delete(m.charged, id)
	return nil
}
