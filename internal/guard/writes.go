package guard

import (
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/memmap"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
	"gvisor.dev/gvisor/pkg/usermem"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

// writable stands in front of a regular file that is open for writing. Every way to
// write through a descriptor ends in one of its methods, whichever call began it, so it
// can report the first write and meter growth at no cost to pipes and sockets.
type writable struct {
	vfs.FileDescriptionImpl
	fd      vfs.FileDescription
	inner   *vfs.FileDescription
	guard   *guard
	object  object // inner's, without a reference of its own
	opener  uint64
	links   uint32 // how many names the file had when it was judged
	written atomic.Bool
}

// watchWrites takes over the reference to f.
func (c call) watchWrites(f *vfs.FileDescription, o *object) (*vfs.FileDescription, error) {
	if !f.IsWritable() || o.volume == nowhere {
		return f, nil
	}
	w := &writable{FileDescriptionImpl: f.Impl(), inner: f, guard: c.guard, opener: c.proc.id.Load(), links: o.stat.Nlink}
	w.object = object{VirtualDentry: f.VirtualDentry(), place: o.place, stat: o.stat}
	var err error
	if c.disk != nil {
		w.object.stat, err = statOpen(c.t, f)
	}
	if options := f.Options(); err == nil {
		err = w.fd.Init(w, f.StatusFlags(), f.Credentials(), f.Mount(), f.Dentry(), &options)
	}
	if err != nil {
		f.DecRef(c.t)
		return nil, err
	}
	return &w.fd, nil
}

func (w *writable) Release(ctx context.Context) {
	if w.links > 1 { // its new date must not cost another search for its names
		if st, err := w.inner.Stat(ctx, vfs.StatOptions{Mask: statMask}); err == nil {
			w.guard.aliases.vouch(&st, w.links)
		}
	}
	w.inner.DecRef(ctx)
}

// reportOnce reports the first write, before it happens.
func (w *writable) reportOnce(ctx context.Context, op string) {
	if w.written.Load() || w.written.Swap(true) {
		return
	}
	p, err := w.guard.tree.locate(ctx, w.object.VirtualDentry)
	if err != nil {
		p = w.object.place
	}
	r := fileRecord(ring.FileWrite, op, p)
	r.Process = w.opener // asynchronous I/O has no task
	if t := kernel.TaskFromContext(ctx); t != nil {
		if proc := w.guard.processes.of(t); proc != nil {
			r.Process = proc.id.Load()
		}
	}
	w.guard.events.Write(r)
}

// write carries out a write of length bytes at offset, or at the file's own offset if that is -1.
func (w *writable) write(ctx context.Context, offset, length int64, act func() error) error {
	if length > 0 {
		w.reportOnce(ctx, "write")
	}
	// fcntl changes the flags of the descriptor in front, but the one behind acts on them.
	flags := w.fd.StatusFlags()
	end := func(size uint64) (uint64, uint64) {
		at := offset
		if flags&linux.O_APPEND != 0 {
			at = int64(size)
		} else if at < 0 {
			at, _ = w.inner.Seek(ctx, 0, linux.SEEK_CUR) // cannot fail on a regular file
		}
		return max(size, uint64(at)+uint64(length)), uint64(length)
	}
	return w.guard.disk.resize(ctx, &w.object, end, func() error {
		if flags != w.inner.StatusFlags() {
			if err := w.inner.SetStatusFlags(ctx, w.guard.tree.creds, flags); err != nil {
				return err
			}
		}
		return act()
	})
}

func (w *writable) Write(ctx context.Context, src usermem.IOSequence, opts vfs.WriteOptions) (n int64, err error) {
	err = w.write(ctx, -1, src.NumBytes(), func() (err error) {
		n, err = w.FileDescriptionImpl.Write(ctx, src, opts)
		return err
	})
	return n, err
}

func (w *writable) PWrite(ctx context.Context, src usermem.IOSequence, offset int64, opts vfs.WriteOptions) (n int64, err error) {
	err = w.write(ctx, offset, src.NumBytes(), func() (err error) {
		n, err = w.FileDescriptionImpl.PWrite(ctx, src, offset, opts)
		return err
	})
	return n, err
}

// Seek waits for a metered write, which has been sized for the offset that it found.
func (w *writable) Seek(ctx context.Context, offset int64, whence int32) (int64, error) {
	if m := w.guard.disk; m != nil {
		defer m.lockFile(&w.object.stat).Unlock()
	}
	return w.FileDescriptionImpl.Seek(ctx, offset, whence)
}

func (w *writable) Allocate(ctx context.Context, mode, offset, length uint64) error {
	w.reportOnce(ctx, "write")
	end := func(size uint64) (uint64, uint64) { return max(size, offset+length), length }
	return w.guard.disk.resize(ctx, &w.object, end, func() error { return w.FileDescriptionImpl.Allocate(ctx, mode, offset, length) })
}

func (w *writable) SetStat(ctx context.Context, opts vfs.SetStatOptions) error {
	act := func() error { return w.FileDescriptionImpl.SetStat(ctx, opts) }
	if opts.Stat.Mask&linux.STATX_SIZE == 0 {
		return act()
	}
	w.reportOnce(ctx, "truncate")
	return w.guard.disk.resize(ctx, &w.object, toSize(opts.Stat.Size), act)
}

// ConfigureMMap counts a shared mapping as a write, since stores to it pass no system call.
func (w *writable) ConfigureMMap(ctx context.Context, opts *memmap.MMapOpts) error {
	if !opts.Private && opts.MaxPerms.Write {
		w.reportOnce(ctx, "write")
	}
	return w.FileDescriptionImpl.ConfigureMMap(ctx, opts)
}
