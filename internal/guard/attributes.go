package guard

import (
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/marshal/primitive"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

// change is a request to set a file's size, mode, owner or times. Extended attributes
// are not among them, because gVisor never writes those to the host.
type change struct {
	vfs.SetStatOptions
	op  string // as in event.File
	err error  // the arguments were bad
}

func modeChange(mode uint32) change {
	ch := change{op: "chmod"}
	ch.Stat = linux.Statx{Mask: linux.STATX_MODE, Mode: uint16(mode & 0o7777)}
	return ch
}

// ownerChange reads a user and a group from the arguments that start at first.
func (c call) ownerChange(first int) change {
	ch := change{op: "chown"}
	ch.ClearPrivs = true
	if user := c.args[first].Int(); user != -1 {
		uid := c.t.UserNamespace().MapToKUID(auth.UID(user))
		if ch.Stat.Mask, ch.Stat.UID = linux.STATX_UID, uint32(uid); !uid.Ok() {
			ch.err = linuxerr.EINVAL
		}
	}
	if group := c.args[first+1].Int(); group != -1 {
		gid := c.t.UserNamespace().MapToKGID(auth.GID(group))
		if ch.Stat.Mask, ch.Stat.GID = ch.Stat.Mask|linux.STATX_GID, uint32(gid); !gid.Ok() {
			ch.err = linuxerr.EINVAL
		}
	}
	return ch
}

// The units, in nanoseconds, of the times that the utime calls take.
const (
	nanoseconds  = 1
	microseconds = 1e3
	seconds      = 1e9
)

// timesChange reads the access and the modification time that an argument points to.
func (c call) timesChange(arg int, unit int64) change {
	ch := change{op: "times"}
	times := []int64{0, linux.UTIME_NOW, 0, linux.UTIME_NOW} // seconds and fraction, twice
	switch addr := c.args[arg].Pointer(); {
	case addr == 0:
		unit = nanoseconds
	case unit == seconds:
		_, ch.err = primitive.CopyInt64SliceIn(c.t, addr, times[:2])
		times = []int64{times[0], 0, times[1], 0}
	default:
		_, ch.err = primitive.CopyInt64SliceIn(c.t, addr, times)
	}
	for i, field := range []*linux.StatxTimestamp{&ch.Stat.Atime, &ch.Stat.Mtime} {
		fraction := times[2*i+1]
		if unit == nanoseconds && fraction == linux.UTIME_OMIT {
			continue
		}
		if now := unit == nanoseconds && fraction == linux.UTIME_NOW; !now && (fraction < 0 || fraction >= seconds/unit) {
			ch.err = linuxerr.EINVAL
		}
		*field = linux.StatxTimestamp{Sec: times[2*i], Nsec: uint32(fraction * unit)}
		ch.Stat.Mask |= [...]uint32{linux.STATX_ATIME, linux.STATX_MTIME}[i]
	}
	return ch
}

func (c call) setTimes(arg pathArg, flags uint32, ch change) outcome {
	switch {
	case ch.err == nil && ch.Stat.Mask == 0:
		return outcome{}
	case arg.addr == 0 && arg.dir != linux.AT_FDCWD:
		return c.setByDescriptor(ch)
	}
	return c.setByPath(arg, flags, ch)
}

func (c call) truncate() outcome {
	ch := change{op: "truncate"}
	ch.SetStatOptions = vfs.SetStatOptions{Stat: linux.Statx{Mask: linux.STATX_SIZE, Size: c.args[1].Uint64()}, NeedWritePerm: true, ClearPrivs: true}
	if c.args[1].Int64() < 0 {
		ch.err = linuxerr.EINVAL
	}
	o := c.setByPath(c.path(cwd, 0), 0, ch)
	if o.err == linuxerr.ErrExceedsFileSizeLimit { //nolint:errorlint // gVisor never wraps it
		_ = c.t.SendSignal(kernel.SignalInfoNoInfo(linux.SIGXFSZ, c.t, c.t))
		o.err = linuxerr.EFBIG
	}
	return o
}

func (c call) setByPath(arg pathArg, flags uint32, ch change) outcome {
	if ch.err != nil {
		return failure(ch.err)
	}
	if flags&^(linux.AT_EMPTY_PATH|linux.AT_SYMLINK_NOFOLLOW) != 0 {
		return failure(linuxerr.EINVAL)
	}
	l, err := c.lookUp(arg, flags)
	if err != nil {
		return failure(err)
	}
	defer c.release(&l)
	o, err := c.pin(&l.PathOperation)
	if err != nil {
		return failure(err)
	}
	defer o.DecRef(c.t)
	act := func() error {
		return c.tree.SetStatAt(c.t, c.t.Credentials(), pinned(o.VirtualDentry), &ch.SetStatOptions)
	}
	if ch.Stat.Mask&linux.STATX_SIZE != 0 {
		return c.set(o.place, &o.stat, &ch, func() error { return c.disk.resize(c.t, o, toSize(ch.Stat.Size), act) })
	}
	return c.set(o.place, &o.stat, &ch, act)
}

// setByDescriptor judges again, since a descriptor that is open only to read will do here.
func (c call) setByDescriptor(ch change) outcome {
	f := c.t.GetFile(c.args[0].Int())
	if f == nil {
		return failure(linuxerr.EBADF)
	}
	defer f.DecRef(c.t)
	if ch.err != nil {
		return failure(ch.err)
	}
	p, st, err := c.describe(f)
	if err != nil {
		return failure(err)
	}
	return c.set(p, &st, &ch, func() error { return f.SetStat(c.t, ch.SetStatOptions) })
}

func (c call) set(p place, st *linux.Statx, ch *change, act func() error) outcome {
	d := c.judgeFile(p, st, changing)
	if d == nil && ch.Stat.Mask&linux.STATX_MODE != 0 && !isType(st, linux.S_IFDIR) {
		d = judgeMode(p, uint32(ch.Stat.Mode))
	}
	var err error
	switch {
	case d != nil:
	case isType(st, linux.S_IFDIR):
		c.names.Lock()
		err = act()
		c.names.Unlock()
	default:
		c.markSplitting(p, st)
		if err = c.disk.copyUp(c.t, &object{place: p, stat: *st}); err == nil {
			err = act()
		}
	}
	return failure(c.conclude(fileRecord(ring.FileWrite, ch.op, p), d, err))
}
