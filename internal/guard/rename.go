package guard

import (
	"cmp"
	"errors"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// rename never changes how a file is protected. Because of that, a judgement on a
// pinned object stays true however the workload moves things afterwards.
func (c call) rename(fromArg, toArg pathArg, flags uint32) outcome {
	if flags&^linux.RENAME_NOREPLACE != 0 {
		return failure(linuxerr.EINVAL) // as each of gVisor's file systems says
	}
	from, err := c.lookUp(fromArg, 0)
	if err != nil {
		return failure(err)
	}
	defer c.release(&from)
	to, err := c.lookUp(toArg, 0)
	if err != nil {
		return failure(err)
	}
	defer c.release(&to)
	return failure(c.conclude(c.move(&from, &to, flags)))
}

func (c call) move(fromPath, toPath *lookup, flags uint32) (*ring.Record, *denial, error) {
	c.names.Lock()
	defer c.names.Unlock()
	c.holdsNames = true
	from, err := c.pinFolder(fromPath)
	if err != nil {
		return nil, nil, err
	}
	defer from.Start.DecRef(c.t)
	to, err := c.pinFolder(toPath)
	if err != nil {
		return nil, nil, err
	}
	defer to.Start.DecRef(c.t)
	if from.Start.Mount() != to.Start.Mount() {
		return nil, nil, linuxerr.EXDEV
	}
	o, err := c.existing(from)
	if err != nil {
		return nil, nil, err
	}
	defer o.DecRef(c.t)

	record := fileRecord(ring.FileRename, "rename", from.place)
	record.To = to.path
	isDir := isType(&o.stat, linux.S_IFDIR)
	d := cmp.Or(c.judgeName(from.place, isDir, changing), c.judgeNewName(to, isDir, isType(&o.stat, linux.S_IFLNK)))
	if d == nil && isDir {
		d = cmp.Or(c.judgeMountsBelow(from.place), c.judgeContents(o.VirtualDentry, move{c.files.Folder(from.path), c.files.Folder(to.path)}))
	}
	if d == nil {
		d, err = c.judgeSplitting(o)
	}
	if d != nil || err != nil {
		return record, d, err
	}
	if isDir && c.misleadsFamily(from.place, to.path) {
		return nil, nil, linuxerr.EXDEV
	}
	if err := c.disk.copyUp(c.t, o); err != nil {
		return nil, nil, err
	}
	if old, err := c.existing(to); err == nil {
		old.DecRef(c.t)
		record.Op = "replace"
	}
	c.markMoving(o, from.place, to)
	act := func() error {
		return c.tree.RenameAt(c.t, c.t.Credentials(), &from.PathOperation, &to.PathOperation, &vfs.RenameOptions{Flags: flags})
	}
	return record, nil, c.disk.replaceEntry(c, to, idOf(&o.stat), act)
}

// misleadsFamily reports whether other rules hold below a folder's new name than below its old one. A parent or a
// child that has the folder open goes on judging by the old one. Programs such as mv copy when they are told EXDEV.
func (c call) misleadsFamily(from place, to string) bool {
	if !c.plan.Guard.Family || from.kind != hostWritable {
		return false
	}
	return !c.files.Folder(from.path).SameBelow(c.files.Folder(to)) ||
		c.sensitive != nil && !c.sensitive.Folder(from.path).SameBelow(c.sensitive.Folder(to))
}

// judgeMountsBelow keeps a read-only share from being moved aside on the host, and replaced.
func (c call) judgeMountsBelow(dir place) *denial {
	for _, v := range c.tree.volumes {
		if dir.kind == hostWritable && strings.HasPrefix(v.path, dir.path+"/") {
			return &denial{mountDenial.rule, "the folder holds " + v.path + ", which the policy shares by itself"}
		}
	}
	return nil
}

// move is a path before and after a rename.
type move struct{ from, to access.Cursor }

var errFound = errors.New("found")

// judgeContents refuses to move a folder if that would protect or unprotect anything in it.
func (c call) judgeContents(dir vfs.VirtualDentry, m move) (d *denial) {
	if m.from.SameBelow(m.to) {
		return nil
	}
	budget := maxWalk
	err := walk(c.t, c.tree, dir, m, &budget, func(parent move, pop *vfs.PathOperation, name string, isDir bool) (move, bool, error) {
		m := move{parent.from.Child(name, isDir), parent.to.Child(name, isDir)}
		switch before, after := m.from.Rule(), m.to.Rule(); {
		case access.EffectOf(before) > access.EffectOf(after):
			d = &denial{before.ID, "the folder holds a protected path, which would lose its protection"}
		case access.EffectOf(before) < access.EffectOf(after):
			d = &denial{after.ID, "the folder's contents would land on a protected path"}
		case !isDir && parent.from.Expects(name) == nil:
			if rule := parent.to.Expects(name); rule != nil {
				if st, err := c.tree.stat(c.t, pop); err != nil || isType(&st, linux.S_IFLNK) {
					d = &denial{rule.ID, "a link cannot stand in for a folder whose contents are protected"}
				}
			}
		}
		if d != nil {
			return m, false, errFound
		}
		return m, !m.from.SameBelow(m.to), nil
	})
	if d == nil && err != nil {
		return &denial{"guard:rename", "cannot check the folder's contents: " + err.Error()}
	}
	return d
}
