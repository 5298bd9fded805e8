package snapshot

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/view"
)

// censor keeps out of a snapshot what the sandbox may not read. The guard also knows a file by its other
// names, which a copy does not have, so it must not get the contents under any of them.
type censor struct {
	view             *view.View
	files, sensitive *access.Matcher
	// Both are nil until a pass meets a file with several names.
	denied      map[inode]bool
	sensitiveIn map[inode]string // the share that has its sensitive name
}

func newCensor(v *view.View) (c *censor, err error) {
	c = &censor{view: v}
	if c.files, err = access.Compile(v.Files); err == nil {
		c.sensitive, err = access.Compile(v.Sensitive)
	}
	return c, err
}

var errSensitiveLink = errors.New("it is a hard link to a sensitive file outside this folder, and a copy would not be sensitive")

// within returns the withhold of a share's mirror.
func (c *censor) within(share plan.Share) func(*entry) (bool, error) {
	covered := map[string]bool{}
	for _, hidden := range c.view.Hidden {
		if rest, err := filepath.Rel(share.Source, hidden); err == nil {
			covered[rest] = true
		}
	}
	for _, other := range c.view.Shares {
		if rest, err := filepath.Rel(share.Path, other.Path); err == nil && rest != "." {
			covered[rest] = true
		}
	}
	return func(e *entry) (bool, error) {
		switch {
		case covered[e.path]:
			return true, nil
		case e.kind() != unix.S_IFREG: // a denied folder may hold an exception
			return false, nil
		case access.EffectOf(c.files.Match(path.Join(share.Path, e.path), false)) == access.Denied:
			return true, nil
		case e.Nlink == 1:
			return false, nil
		case c.denied == nil:
			c.findLinked()
		}
		id := inodeOf(&e.Stat_t)
		if at, ok := c.sensitiveIn[id]; ok && at != share.Path && !c.denied[id] && c.sensitive.Match(path.Join(share.Path, e.path), false) == nil {
			return false, errSensitiveLink
		}
		return c.denied[id], nil
	}
}

// findLinked finds the protected files that have several names, in all that the sandbox sees of the host.
func (c *censor) findLinked() {
	c.denied, c.sensitiveIn = map[inode]bool{}, map[inode]string{}
	places := slices.Clone(c.view.Shares)
	for _, e := range c.view.Root {
		if e.Source != "" {
			places = append(places, plan.Share{Path: e.Path, Source: e.Source})
		}
	}
	for _, p := range places {
		eachLinked(p.Source, c.files.Folder(p.Path), func(rule *access.FileRule, id inode) {
			c.denied[id] = c.denied[id] || rule.Effect == access.Denied
		})
		eachLinked(p.Source, c.sensitive.Folder(p.Path), func(_ *access.FileRule, id inode) { c.sensitiveIn[id] = p.Path })
	}
	for _, hidden := range c.view.Hidden {
		var st unix.Stat_t
		if unix.Lstat(hidden, &st) == nil {
			c.denied[inodeOf(&st)] = true
		}
	}
}

// eachLinked passes over what it may not list, where the guard finds nothing either.
func eachLinked(name string, at access.Cursor, found func(*access.FileRule, inode)) {
	var st unix.Stat_t
	if !at.MayProtect() && at.Rule() == nil || unix.Lstat(name, &st) != nil {
		return
	}
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		if rule := at.Rule(); rule != nil && st.Nlink > 1 {
			found(rule, inodeOf(&st))
		}
		return
	}
	children, _ := os.ReadDir(name)
	for _, child := range children {
		if next := at.Child(child.Name(), child.IsDir()); child.IsDir() || child.Type()&fs.ModeType == 0 && next.Rule() != nil {
			eachLinked(filepath.Join(name, child.Name()), next, found)
		}
	}
}
