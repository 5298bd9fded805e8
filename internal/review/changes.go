package review

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/tree"
)

var errTooMany = fmt.Errorf("a review may have %d files and %d GiB", tree.MaxEntries, tree.MaxBytes>>30)

// Change is one path where the sandbox's workspace differs from the host's.
type Change struct {
	Path string // relative to the workspace
	// Conflict means that the path has changed on the host too, since the sandbox started.
	Conflict bool

	from, to stamp
}

// Op is "added", "deleted" or "modified".
func (c *Change) Op() string {
	switch {
	case !c.from.exists():
		return "added"
	case !c.to.exists():
		return "deleted"
	}
	return "modified"
}

// Name is the path, with a slash after that of a folder.
func (c *Change) Name() string {
	if c.to.isDir() || !c.to.exists() && c.from.isDir() {
		return c.Path + "/"
	}
	return c.Path
}

// Selection picks files and folders by their clean paths from the workspace. With no Only, it picks all but Except.
type Selection struct{ Only, Except []string }

func within(p, dir string) bool { return dir == "." || p == dir || strings.HasPrefix(p, dir+"/") }

// covers reports whether p is picked with all that is in it.
func (s Selection) covers(p string) bool {
	return (len(s.Only) == 0 || slices.ContainsFunc(s.Only, func(dir string) bool { return within(p, dir) })) &&
		!slices.ContainsFunc(s.Except, func(other string) bool { return within(p, other) || within(other, p) })
}

// reaches reports whether p, or anything in it, is picked.
func (s Selection) reaches(p string) bool {
	return (len(s.Only) == 0 || slices.ContainsFunc(s.Only, func(other string) bool { return within(p, other) || within(other, p) })) &&
		!slices.ContainsFunc(s.Except, func(dir string) bool { return within(p, dir) })
}

type comparison struct {
	*Review
	Selection
	found []Change
	bytes int64
}

// Changes returns the picked changes in the order in which they can be applied.
func (r *Review) Changes(s Selection) ([]Change, error) {
	c := &comparison{Review: r, Selection: s}
	err := c.folder(".", true, true, false)
	return c.found, err
}

// folder compares what is in dir, which either side may lack. If it was replaced, what only the host has is deleted.
func (c *comparison) folder(dir string, onHost, inChanges, replaced bool) (err error) {
	var hosts, ours []entry
	if inChanges {
		opaque, err := c.changes.isOpaque(dir)
		if replaced = replaced || opaque; err != nil {
			return err
		}
		if ours, err = c.changes.list(dir); err != nil {
			return err
		}
	}
	if onHost {
		if hosts, err = c.host.list(dir); err != nil {
			return err
		}
	}
	pairs := map[string]Change{}
	for _, e := range ours {
		if kind := e.kind(); e.Whiteout {
			pairs[e.name] = Change{}
		} else if kind == unix.S_IFREG || kind == unix.S_IFDIR || kind == unix.S_IFLNK {
			pairs[e.name] = Change{to: e.stamp}
		}
	}
	for _, e := range hosts {
		if pair, changed := pairs[e.name]; changed || replaced {
			pairs[e.name] = Change{from: e.stamp, to: pair.to}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(pairs)) {
		pair := pairs[name]
		if pair.Path = path.Join(dir, name); c.reaches(pair.Path) {
			if err := c.compare(pair, replaced); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *comparison) compare(pair Change, replaced bool) error {
	before, from, to := c.before.Files[pair.Path], pair.from, pair.to
	pair.Conflict = !before.same(from)
	if from.isDir() && !to.isDir() {
		if err := c.folder(pair.Path, true, false, true); err != nil || !c.covers(pair.Path) {
			return err // a folder stays if something in it does
		}
	}
	differs := from.kind() != to.kind() || from.perm() != to.perm()
	switch {
	case from.isDir() && to.isDir():
		// The overlay copies each folder on the way to a change.
		differs = differs && before.isDir() && before.perm() != to.perm() && c.covers(pair.Path)
	case !differs && from.exists():
		same, err := c.sameContents(&pair)
		if differs = !same; err != nil {
			return err
		}
	}
	if differs {
		if c.bytes += min(to.Size, tree.MaxBytes+1); len(c.found) == tree.MaxEntries || c.bytes > tree.MaxBytes {
			return fmt.Errorf("%s: %w", pair.Path, errTooMany)
		}
		c.found = append(c.found, pair)
	}
	if to.isDir() {
		return c.folder(pair.Path, from.isDir(), true, replaced)
	}
	return nil
}

// sameContents compares two links or two regular files.
func (r *Review) sameContents(c *Change) (bool, error) {
	if c.from.Size != c.to.Size {
		return false, nil
	}
	if c.to.kind() == unix.S_IFLNK {
		from, err := r.host.readLink(c.Path)
		to, otherErr := r.changes.readLink(c.Path)
		return from == to, errors.Join(err, otherErr)
	}
	from, err := r.host.read(c.Path)
	if err != nil {
		return false, err
	}
	defer from.Close()
	to, err := r.changes.read(c.Path)
	if err != nil {
		return false, err
	}
	defer to.Close()
	const piece = 1 << 20
	for left := c.to.Size; left > 0; left -= piece {
		a, err := io.ReadAll(io.LimitReader(from, piece))
		b, otherErr := io.ReadAll(io.LimitReader(to, piece))
		if err = errors.Join(err, otherErr); err != nil || !bytes.Equal(a, b) {
			return false, err
		}
	}
	return true, nil
}

// Paths cleans paths for a Selection. One that neither side has is a slip, which could let a change through.
func (r *Review) Paths(written []string) (clean []string, _ error) {
	for _, p := range written {
		if rest, ok := strings.CutPrefix(path.Clean(p)+"/", r.workspace+"/"); ok {
			p = "./" + rest
		}
		if p = path.Clean(p); !filepath.IsLocal(p) {
			return nil, fmt.Errorf("%s is not within the workspace, %s", p, r.workspace)
		}
		host, _ := r.host.stamp(p) // what cannot be examined is not there
		ours, _ := r.changes.stamp(p)
		if !host.exists() && !ours.exists() {
			return nil, fmt.Errorf("there is no %s in the workspace, %s", p, r.workspace)
		}
		clean = append(clean, p)
	}
	return clean, nil
}
