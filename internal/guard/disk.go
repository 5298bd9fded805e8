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
)

// meter holds the disk limit: what the overlay uses, plus how much the host's writable
// folders have grown. A nil meter carries each act out unmetered.
type meter struct {
	guard *guard
	// files keeps a file's size still from the estimate to the settlement. It comes before mu.
	files [64]sync.Mutex

	mu    sync.Mutex
	grown int64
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
	return &meter{guard: g, deleted: map[handle]*deletedFile{}, links: map[fileID][]handle{}, collectAt: maxDeleted / 2}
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
	fs, err := tr.StatFSAt(ctx, tr.creds, pinned(tr.root))
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	room := m.guard.plan.Guard.Disk - int64(fs.Blocks-fs.BlocksFree)*fs.BlockSize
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
	if o.Dentry().IsDead() {
		if f := m.deleted[weak.Make(o.Dentry())]; f != nil {
			f.size += growth
		} else {
			growth = max(growth, 0) // its size will be refunded under another name, or never
		}
	}
	m.grown += growth - reserved
	return err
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
	if err != nil && p.kind == hostWritable {
		m.mu.Lock()
		m.grown -= block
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
	if m == nil || e.kind != hostWritable {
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
	m.mu.Lock()
	defer m.mu.Unlock()
	m.grown -= block
	if !isType(&st, linux.S_IFREG) {
		return nil
	}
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
		m.deleted[h] = &deletedFile{size: blocks(st.Size), links: m.links[id]}
		m.nLinks -= len(m.links[id])
		delete(m.links, id)
	}
	return nil
}
