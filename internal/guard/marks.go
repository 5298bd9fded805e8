package guard

import (
	"errors"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/ring"
)

// The warden must hear of a sensitive file before the workload can have a byte of it. An open is
// published before its descriptor exists. Whatever else would let the contents be had under
// a name that is not sensitive is published here, before it is carried out.

// isSensitive reports whether a file is under files.sensitive by any of its names, or may be.
func (c call) isSensitive(p place, st *linux.Statx) bool {
	switch {
	case c.sensitive == nil || !isType(st, linux.S_IFREG):
		return false
	case c.hasSensitiveName(p):
		return true
	case st.Nlink > 1 && p.kind != virtual:
		rule, err := c.sensitiveAliases.find(c, p, st)
		return rule != nil || err != nil
	}
	return false
}

func (g *guard) hasSensitiveName(p place) bool {
	return g.sensitive != nil && g.sensitive.Match(p.path, false) != nil
}

// openRecord describes an open, and says whether it gives access to sensitive contents.
func openRecord(op string, p place, sensitive bool) *ring.Record {
	r := fileRecord(ring.FileOpen, op, p)
	if sensitive && op != "write" {
		r.Flags |= ring.Sensitive
	}
	return r
}

func (c call) mark(op string, p place) { c.report(openRecord(op, p, true), nil) }

// markRunning marks the sandbox if a program is sensitive, as its image is then in a process's memory.
func (c call) markRunning(file *program) {
	if c.isSensitive(file.place, &file.stat) {
		c.mark("exec", file.place)
	}
}

// markUnlinking marks the sandbox if e is a sensitive name of a file that has others, which would be left plain.
func (c call) markUnlinking(e *entry) {
	if !c.hasSensitiveName(e.place) {
		return
	}
	if o, err := c.existing(e); err == nil {
		defer o.DecRef(c.t)
		if o.stat.Nlink > 1 && isType(&o.stat, linux.S_IFREG) {
			c.mark("link", e.place)
		}
	}
}

// markMoving marks the sandbox if moving o would take a file from under files.sensitive.
// The caller holds guard.names.
func (c call) markMoving(o *object, from place, to *entry) {
	if c.sensitive == nil {
		return
	}
	c.markUnlinking(to)
	if !isType(&o.stat, linux.S_IFDIR) {
		if isType(&o.stat, linux.S_IFREG) && c.hasSensitiveName(from) && !c.hasSensitiveName(to.place) {
			c.mark("rename", from)
		}
		return
	}
	stays := func(m move) bool { return !m.from.MayProtect() || m.to.Rule() != nil || m.from.SameBelow(m.to) }
	top, budget := move{c.sensitive.Folder(from.path), c.sensitive.Folder(to.path)}, maxWalk
	if !stays(top) && walk(c.t, c.tree, o.VirtualDentry, top, &budget, func(parent move, _ *vfs.PathOperation, name string, isDir bool) (move, bool, error) {
		m := move{parent.from.Child(name, isDir), parent.to.Child(name, isDir)}
		if !isDir && m.from.Rule() != nil && m.to.Rule() == nil {
			return m, false, errLeaves
		}
		return m, !stays(m), nil
	}) != nil {
		c.mark("rename", from)
	}
}

var errLeaves = errors.New("a file would no longer be sensitive")
