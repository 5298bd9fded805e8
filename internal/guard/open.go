package guard

import (
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/fspath"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

var openOps = [...]string{linux.O_RDONLY: "read", linux.O_WRONLY: "write", linux.O_RDWR: "read-write", linux.O_ACCMODE: "read-write"}

// open installs a descriptor only after the file has been judged and the event published.
func (c call) open(arg pathArg, flags, mode uint32) outcome {
	if flags&linux.O_PATH != 0 {
		// Such a descriptor gives no access; whatever is done through it is judged then.
		if flags&linux.O_NOFOLLOW != 0 {
			return c.look(arg, linux.AT_SYMLINK_NOFOLLOW)
		}
		return c.look(arg, 0)
	}
	if flags&linux.O_TMPFILE != 0 {
		return failure(linuxerr.EOPNOTSUPP) // as each of gVisor's file systems says
	}
	var follow uint32
	if exclusive := uint32(linux.O_CREAT | linux.O_EXCL); flags&linux.O_NOFOLLOW != 0 || flags&exclusive == exclusive {
		follow = linux.AT_SYMLINK_NOFOLLOW
	}
	l, err := c.lookUp(arg, follow)
	if err != nil {
		return failure(err)
	}
	defer c.release(&l)
	opts := vfs.OpenOptions{Flags: flags | linux.O_LARGEFILE, Mode: c.newMode(mode & 0o7777)}
	var f *vfs.FileDescription
	if flags&(linux.O_ACCMODE|linux.O_CREAT|linux.O_TRUNC) == 0 {
		if f, err = c.openToRead(&l, &opts); err != nil && linuxerr.Equals(linuxerr.ENOENT, err) {
			c.reportMissing(&l)
		}
	} else {
		c.noteLookup(&l) // first, as the open moves l along a dangling link
		f, err = c.openToChange(&l, opts)
	}
	if err != nil {
		if linuxerr.Equals(linuxerr.EINTR, err) {
			err = linuxerr.ERESTARTSYS // as in Linux, or a pause would fail the wait for a FIFO's other end
		}
		return failure(err)
	}
	defer f.DecRef(c.t)
	fd, err := c.t.NewFDFrom(0, f, kernel.FDFlags{CloseOnExec: flags&linux.O_CLOEXEC != 0})
	return outcome{value: uintptr(fd), err: err}
}

func (c call) newMode(mode uint32) linux.FileMode {
	return linux.FileMode(uint(mode) &^ c.t.FSContext().Umask())
}

// openToRead is the common case. Opening to read changes nothing, so the open
// itself pins the file, and the path is walked only once.
func (c call) openToRead(l *lookup, opts *vfs.OpenOptions) (*vfs.FileDescription, error) {
	f, err := c.tree.OpenAt(c.t, c.t.Credentials(), &l.PathOperation, opts)
	if err != nil {
		return nil, err
	}
	p, st, err := c.describe(f)
	if err == nil {
		err = c.conclude(openRecord("read", p, c.isSensitive(p, &st)), c.judgeFile(p, &st, reading), nil)
	}
	if err != nil {
		f.DecRef(c.t)
		return nil, err
	}
	if l.text != p.path {
		c.noteLookup(l)
	}
	return f, nil
}

func (c call) describe(f *vfs.FileDescription) (p place, st linux.Statx, err error) {
	if p, err = c.tree.locate(c.t, f.VirtualDentry()); err == nil {
		st, err = statOpen(c.t, f)
	}
	return p, st, err
}

// openToChange opens what exists, or else creates it. It goes round again after
// following a dangling link, or losing a race to create the file.
func (c call) openToChange(l *lookup, opts vfs.OpenOptions) (*vfs.FileDescription, error) {
	creating := opts.Flags&linux.O_CREAT != 0
	if creating && strings.HasSuffix(l.text, "/") {
		return nil, linuxerr.EISDIR
	}
	for range linux.MaxSymlinkTraversals {
		o, err := c.pin(&l.PathOperation)
		if err == nil {
			f, err := c.openExisting(o, opts)
			o.DecRef(c.t)
			return f, err
		}
		if !creating || !linuxerr.Equals(linuxerr.ENOENT, err) {
			return nil, err
		}
		f, err := c.create(l, opts)
		if opts.Flags&linux.O_EXCL != 0 || !linuxerr.Equals(linuxerr.EEXIST, err) {
			return f, err
		}
	}
	return nil, linuxerr.ELOOP
}

func (c call) openExisting(o *object, opts vfs.OpenOptions) (*vfs.FileDescription, error) {
	if opts.Flags&linux.O_CREAT != 0 {
		if opts.Flags&linux.O_EXCL != 0 {
			return nil, linuxerr.EEXIST
		}
		if isType(&o.stat, linux.S_IFDIR) {
			return nil, linuxerr.EISDIR
		}
	}
	if opts.Flags&linux.O_DIRECTORY != 0 && !isType(&o.stat, linux.S_IFDIR) {
		return nil, linuxerr.ENOTDIR
	}
	if isType(&o.stat, linux.S_IFLNK) {
		return nil, linuxerr.ELOOP
	}
	opts.Flags &^= linux.O_CREAT
	record := openRecord(openOps[opts.Flags&linux.O_ACCMODE], o.place, c.isSensitive(o.place, &o.stat))
	if d := c.judgeFile(o.place, &o.stat, opts.Flags&(linux.O_ACCMODE|linux.O_TRUNC) != 0); d != nil {
		return nil, c.conclude(record, d, nil)
	}
	if opts.Flags&(linux.O_ACCMODE|linux.O_TRUNC) != 0 {
		c.markSplitting(o.place, &o.stat)
	}
	var f *vfs.FileDescription
	open := func() (err error) {
		f, err = c.tree.OpenAt(c.t, c.t.Credentials(), pinned(o.VirtualDentry), &opts)
		return err
	}
	regular := isType(&o.stat, linux.S_IFREG)
	truncating := regular && opts.Flags&linux.O_TRUNC != 0
	var err error
	if truncating {
		err = c.disk.resize(c.t, o, toSize(0), open)
	} else if opts.Flags&linux.O_ACCMODE == 0 || !regular {
		err = open()
	} else if err = c.disk.copyUp(c.t, o); err == nil {
		err = open()
	}
	if err := c.conclude(record, nil, err); err != nil || !regular {
		return f, err
	}
	if truncating && o.stat.Size > 0 {
		c.report(fileRecord(ring.FileWrite, "truncate", o.place), nil)
	}
	return c.watchWrites(f, o)
}

// create makes a new file. If the name is taken it returns EEXIST, having first pointed
// l at the link's target if it is a link that the open may follow.
func (c call) create(l *lookup, opts vfs.OpenOptions) (f *vfs.FileDescription, err error) {
	opts.Flags |= linux.O_EXCL
	var where place
	err = c.addEntry(l, &newEntry{op: "file", mode: uint32(opts.Mode)}, func(e *entry) (err error) {
		where = e.place
		f, err = c.tree.OpenAt(c.t, c.t.Credentials(), &e.PathOperation, &opts)
		return err
	})
	if linuxerr.Equals(linuxerr.EEXIST, err) && l.FollowFinalSymlink {
		c.followLink(l)
	}
	if err != nil {
		return nil, err
	}
	c.report(openRecord(openOps[opts.Flags&linux.O_ACCMODE], where, c.hasSensitiveName(where)), nil)
	return c.watchWrites(f, &object{place: where})
}

// followLink takes one step along the link that l names, if it is one.
func (c call) followLink(l *lookup) {
	e, err := c.pinFolder(l)
	if err != nil {
		return
	}
	defer e.Start.DecRef(c.t)
	target, err := c.tree.ReadlinkAt(c.t, c.t.Credentials(), &e.PathOperation)
	if err != nil {
		return
	}
	start := e.Start
	if l.text, l.Path = target, fspath.Parse(target); l.Path.Absolute {
		start = l.Root
	}
	start.IncRef()
	l.Start.DecRef(c.t)
	l.Start = start
}
