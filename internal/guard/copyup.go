package guard

import (
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
)

// On a copy-on-write volume, the first change to a file gives that one name a copy of its own.
// The copy is no longer a hard link to the file's other names, and so escapes their rules.

// splits reports whether a change to a file may part it from its other names.
func splits(p place, st *linux.Statx) bool {
	return p.copies && st.Nlink > 1 && isType(st, linux.S_IFREG)
}

// markSplitting marks the sandbox before a sensitive file is parted from its other names.
func (c call) markSplitting(p place, st *linux.Statx) {
	if splits(p, st) && c.isSensitive(p, st) {
		c.mark("link", p)
	}
}

// judgeSplitting judges the copies that a rename of o would make. Any other change is judged by all of a file's names anyway.
func (c call) judgeSplitting(o *object) (d *denial, _ error) {
	judge := func(p place, st *linux.Statx) {
		if splits(p, st) {
			if d = c.judgeAliases(p, st, changing); d == nil {
				c.markSplitting(p, st)
			}
		}
	}
	// The host's overlay moves no folder that it would have to copy. gVisor's copies all that is in it.
	if judge(o.place, &o.stat); o.kind != overlay || !isType(&o.stat, linux.S_IFDIR) {
		return d, nil
	}
	budget := maxWalk
	err := walk(c.t, c.tree, o.VirtualDentry, o.place, &budget, func(dir place, pop *vfs.PathOperation, name string, isDir bool) (place, bool, error) {
		if isDir {
			return dir.child(name), true, nil
		}
		st, err := c.tree.stat(c.t, pop)
		if err == nil && st.DevMinor != c.tree.overlayDevice {
			if judge(dir.child(name), &st); d != nil {
				err = errFound
			}
		}
		return dir, false, err
	})
	if d == nil && err != nil {
		return nil, linuxerr.EXDEV // whoever moves a folder then copies it, file by file
	}
	return d, nil
}
