package guard

import (
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/fspath"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
)

// lookup is a path that has been copied out of the workload's memory, with the
// folders that it starts from. The caller releases it.
type lookup struct {
	vfs.PathOperation
	text string
}

// lookUp copies a path argument. Of flags it reads AT_EMPTY_PATH and AT_SYMLINK_NOFOLLOW.
func (c call) lookUp(arg pathArg, flags uint32) (lookup, error) {
	text, err := c.t.CopyInString(arg.addr, linux.PATH_MAX)
	if err != nil {
		return lookup{}, err
	}
	return c.lookUpText(arg.dir, text, flags)
}

func (c call) lookUpText(dir int32, text string, flags uint32) (lookup, error) {
	if text == "" && flags&linux.AT_EMPTY_PATH == 0 {
		return lookup{}, linuxerr.ENOENT
	}
	l := lookup{text: text}
	l.Path, l.FollowFinalSymlink = fspath.Parse(text), flags&linux.AT_SYMLINK_NOFOLLOW == 0
	switch {
	case l.Path.Absolute:
		l.Start = c.t.FSContext().RootDirectory()
	case dir == linux.AT_FDCWD:
		l.Start = c.t.FSContext().WorkingDirectory()
	default:
		f := c.t.GetFile(dir)
		if f == nil {
			return lookup{}, linuxerr.EBADF
		}
		l.Start = f.VirtualDentry()
		l.Start.IncRef()
		f.DecRef(c.t)
	}
	l.Root = c.t.FSContext().RootDirectory()
	return l, nil
}

func (c call) release(l *lookup) {
	l.Start.DecRef(c.t)
	l.Root.DecRef(c.t)
}

// object is a pinned file or folder. The caller drops the reference.
type object struct {
	vfs.VirtualDentry
	place
	stat linux.Statx
}

// pin resolves a path to the object that it names now.
func (c call) pin(pop *vfs.PathOperation) (*object, error) {
	vd, err := c.tree.GetDentryAt(c.t, c.t.Credentials(), pop, &vfs.GetDentryOptions{})
	if err != nil {
		return nil, err
	}
	o := &object{VirtualDentry: vd}
	if o.place, err = c.tree.locate(c.t, vd); err == nil {
		o.stat, err = c.tree.StatAt(c.t, c.tree.creds, pinned(vd), &vfs.StatOptions{Mask: statMask, Sync: linux.AT_STATX_DONT_SYNC})
	}
	if err != nil {
		vd.DecRef(c.t)
		return nil, err
	}
	return o, nil
}

// entry is a name in a pinned folder. It is valid while guard.names is held.
// The caller drops the reference to Start, the folder.
type entry struct {
	vfs.PathOperation
	place
	folder place
	name   string
}

// pinFolder resolves all of a path but its last name.
func (c call) pinFolder(l *lookup) (*entry, error) {
	trimmed := strings.TrimRight(l.text, "/")
	cut := strings.LastIndexByte(trimmed, '/') + 1
	folder, last := l.text[:cut], l.text[cut:] // last keeps its trailing slashes, which mean a folder
	if trimmed == "" {
		folder, last = l.text, ""
	}
	pop := vfs.PathOperation{Root: l.Root, Start: l.Start, Path: fspath.Parse(folder), FollowFinalSymlink: true}
	dir, err := c.tree.GetDentryAt(c.t, c.t.Credentials(), &pop, &vfs.GetDentryOptions{CheckSearchable: true})
	if err != nil {
		return nil, err
	}
	e := &entry{PathOperation: vfs.PathOperation{Root: l.Root, Start: dir, Path: fspath.Parse(last)}, name: trimmed[cut:]}
	if last == "" { // the root, which gVisor's own checks recognise by the leading slash
		e.Path = l.Path
	}
	if e.folder, err = c.tree.locate(c.t, dir); err != nil {
		dir.DecRef(c.t)
		return nil, err
	}
	if e.place = e.folder.child(e.name); folder != "" && l.text != e.path {
		c.noteLookup(&lookup{pop, folder})
	}
	return e, nil
}

// existing pins what the entry names now, without following it.
func (c call) existing(e *entry) (*object, error) {
	return c.pin(&vfs.PathOperation{Root: e.Root, Start: e.Start, Path: fspath.Parse(e.name)})
}
