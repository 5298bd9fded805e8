package guard

import (
	"cmp"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

// newEntry describes a name that is about to be made.
type newEntry struct {
	op     string // as in event.File
	to     string
	mode   uint32
	isLink bool    // it will be a symbolic link
	source *denial // a refusal that concerns what it would link to
}

// addEntry judges a new name, has act make it, and reports it.
func (c call) addEntry(l *lookup, n *newEntry, act func(*entry) error) error {
	c.names.RLock()
	e, err := c.pinFolder(l)
	if err != nil {
		c.names.RUnlock()
		return err
	}
	defer e.Start.DecRef(c.t)
	d := cmp.Or(n.source, c.judgeNewName(e, n.op == "dir", n.isLink), judgeMode(e.place, n.mode))
	if d == nil {
		err = c.disk.addEntry(c.t, e.place, func() error { return act(e) })
	} else if o, lookErr := c.existing(e); lookErr == nil {
		// Nothing would have been made: "mkdir -p" on a protected folder is no offence.
		o.DecRef(c.t)
		d, err = nil, linuxerr.EEXIST
	}
	c.names.RUnlock()
	record := fileRecord(ring.FileCreate, n.op, e.place)
	record.To = n.to
	return c.conclude(record, d, err)
}

func (c call) judgeNewName(e *entry, isDir, isLink bool) *denial {
	d := c.judgeName(e.place, isDir, changing)
	if d == nil && isLink {
		if rule := c.files.Folder(e.folder.path).Expects(e.name); rule != nil {
			return &denial{rule.ID, "a link cannot stand in for a folder whose contents are protected"}
		}
	}
	return d
}

func (c call) addEntryAt(arg pathArg, n *newEntry, act func(*entry) error) outcome {
	l, err := c.lookUp(arg, 0)
	if err != nil {
		return failure(err)
	}
	defer c.release(&l)
	return failure(c.addEntry(&l, n, act))
}

func (c call) mkdir(arg pathArg, mode uint32) outcome {
	return c.addEntryAt(arg, &newEntry{op: "dir"}, func(e *entry) error {
		return c.tree.MkdirAt(c.t, c.t.Credentials(), &e.PathOperation, &vfs.MkdirOptions{Mode: c.newMode(mode & (0o777 | linux.S_ISVTX))})
	})
}

func (c call) mknod(arg pathArg, mode, device uint32) outcome {
	if mode &= 0xffff; mode&linux.S_IFMT == 0 {
		mode |= linux.S_IFREG
	}
	major, minor := linux.DecodeDeviceID(device)
	return c.addEntryAt(arg, &newEntry{op: "node", mode: mode}, func(e *entry) error {
		return c.tree.MknodAt(c.t, c.t.Credentials(), &e.PathOperation, &vfs.MknodOptions{Mode: c.newMode(mode), DevMajor: uint32(major), DevMinor: minor})
	})
}

func (c call) symlink(arg pathArg) outcome {
	target, err := c.t.CopyInString(c.args[0].Pointer(), linux.PATH_MAX)
	if err != nil {
		return failure(err)
	}
	if target == "" {
		return failure(linuxerr.ENOENT)
	}
	return c.addEntryAt(arg, &newEntry{op: "symlink", to: target, isLink: true}, func(e *entry) error {
		return c.tree.SymlinkAt(c.t, c.t.Credentials(), &e.PathOperation, target)
	})
}

func (c call) link(from, to pathArg, flags uint32) outcome {
	if flags&^(linux.AT_EMPTY_PATH|linux.AT_SYMLINK_FOLLOW) != 0 {
		return failure(linuxerr.EINVAL)
	}
	if flags&linux.AT_SYMLINK_FOLLOW == 0 {
		flags |= linux.AT_SYMLINK_NOFOLLOW
	}
	l, err := c.lookUp(from, flags)
	if err != nil {
		return failure(err)
	}
	defer c.release(&l)
	o, err := c.pin(&l.PathOperation)
	if err != nil {
		return failure(err)
	}
	defer o.DecRef(c.t)
	// A second name for a read-only file would be a way to write to it.
	n := &newEntry{op: "link", to: o.path, isLink: isType(&o.stat, linux.S_IFLNK), source: c.judgeFile(o.place, &o.stat, changing)}
	sensitive := n.source == nil && c.isSensitive(o.place, &o.stat)
	return c.addEntryAt(to, n, func(e *entry) error {
		if err := c.disk.copyUp(c.t, o); err != nil {
			return err
		}
		if sensitive {
			c.mark("link", o.place)
		}
		err := c.aliases.addHarmless(&o.stat, func() error {
			return c.tree.LinkAt(c.t, c.t.Credentials(), pinned(o.VirtualDentry), &e.PathOperation)
		})
		if err == nil && c.sensitive != nil && !sensitive && !c.hasSensitiveName(e.place) {
			c.sensitiveAliases.vouch(&o.stat, o.stat.Nlink+1)
		}
		return err
	})
}

func (c call) remove(arg pathArg, flags uint32) outcome {
	if flags&^linux.AT_REMOVEDIR != 0 {
		return failure(linuxerr.EINVAL)
	}
	l, err := c.lookUp(arg, 0)
	if err != nil {
		return failure(err)
	}
	defer c.release(&l)
	op, act := "file", c.tree.UnlinkAt
	if flags != 0 {
		op, act = "dir", c.tree.RmdirAt
	}
	c.names.RLock()
	e, err := c.pinFolder(&l)
	if err != nil {
		c.names.RUnlock()
		return failure(err)
	}
	defer e.Start.DecRef(c.t)
	d := c.judgeName(e.place, flags != 0, changing)
	if d == nil {
		c.markUnlinking(e)
		err = c.disk.removeEntry(c, e, func() error { return act(c.t, c.t.Credentials(), &e.PathOperation) })
	} else if o, lookErr := c.existing(e); lookErr != nil {
		d, err = nil, lookErr
	} else {
		if flags == 0 && isType(&o.stat, linux.S_IFDIR) {
			d, err = nil, linuxerr.EISDIR
		}
		o.DecRef(c.t)
	}
	c.names.RUnlock()
	return failure(c.conclude(fileRecord(ring.FileDelete, op, e.place), d, err))
}
