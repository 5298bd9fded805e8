package snapshot

import (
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

// censor keeps out of a snapshot what the sandbox may not read. The guard also knows a file by its
// other names, and a copy is no hard link to those. So no name of a denied file gets its contents,
// and each name of a protected file gets a rule of its own.
type censor struct {
	view             *view.View
	files, sensitive *access.Matcher
	// These hold the rule for each protected file with several names. They are nil until a pass meets any file with several.
	denied, marking map[inode]*access.FileRule
}

func newCensor(v *view.View) (c *censor, err error) {
	c = &censor{view: v}
	if c.files, err = access.Compile(v.Files); err == nil {
		c.sensitive, err = access.Compile(v.Sensitive)
	}
	return c, err
}

// within returns the withhold of a share's mirror.
func (c *censor) within(share plan.Share) func(*entry) bool {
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
	return func(e *entry) bool {
		if e.kind() != unix.S_IFREG { // a denied folder may hold an exception
			return covered[e.path]
		}
		if e.Nlink > 1 && c.denied == nil {
			c.findLinked()
		}
		return covered[e.path] || c.denied[inodeOf(&e.Stat_t)] != nil || access.EffectOf(c.files.Match(path.Join(share.Path, e.path), false)) == access.Denied
	}
}

// places returns all that the sandbox sees of the host.
func (c *censor) places() []plan.Share {
	places := slices.Clone(c.view.Shares)
	for _, e := range c.view.Root {
		if e.Source != "" {
			places = append(places, plan.Share{Path: e.Path, Source: e.Source})
		}
	}
	return places
}

func (c *censor) findLinked() {
	c.denied, c.marking = map[inode]*access.FileRule{}, map[inode]*access.FileRule{}
	for _, p := range c.places() {
		eachLinked(p.Source, c.files.Folder(p.Path), func(rule *access.FileRule, id inode) {
			if rule.Effect == access.Denied {
				c.denied[id] = rule
			}
		})
		eachLinked(p.Source, c.sensitive.Folder(p.Path), func(rule *access.FileRule, id inode) { c.marking[id] = rule })
	}
	for _, hidden := range c.view.Hidden {
		var st unix.Stat_t
		if unix.Lstat(hidden, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Nlink > 1 {
			c.denied[inodeOf(&st)] = &access.FileRule{ID: view.HiddenRule, Effect: access.Denied}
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

// protectNames adds to v the rules that stand in for the hard links which the mirrors, with their paths, have parted.
func (c *censor) protectNames(v *view.View, mirrors map[*mirror]string) error {
	unseen := map[inode]uint64{} // of each file's names
	protect := func(name string, st *unix.Stat_t) {
		id := inodeOf(st)
		for rules, rule := range map[*access.FileRules]*access.FileRule{&v.Files: c.denied[id], &v.Sensitive: c.marking[id]} {
			if rule != nil {
				rules.Rules = append(slices.Clip(rules.Rules), access.FileRule{ID: rule.ID, Pattern: access.Literal(name), Effect: rule.Effect, FilesOnly: true})
			}
		}
	}
	for m, at := range mirrors {
		for _, e := range m.entries {
			if id := inodeOf(&e.Stat_t); m.withhold != nil && (c.denied[id] != nil || c.marking[id] != nil) {
				if _, met := unseen[id]; !met {
					unseen[id] = uint64(e.Nlink) //nolint:unconvert // it is narrower on arm64
				}
				if protect(path.Join(at, e.path), &e.Stat_t); unseen[id] > 0 {
					unseen[id]--
				}
			}
		}
	}
	var outside bool
	for _, names := range unseen {
		outside = outside || names > 0
	}
	for _, p := range c.places() {
		if outside && !p.Writable {
			_ = filepath.WalkDir(p.Source, func(name string, d fs.DirEntry, err error) error { // it passes over what the guard could not list either
				var st unix.Stat_t
				if err == nil && d.Type().IsRegular() && unix.Lstat(name, &st) == nil && unseen[inodeOf(&st)] > 0 {
					protect(p.Path+name[len(p.Source):], &st)
				}
				return nil
			})
		}
	}
	_, err := newCensor(v) // the rules must still be few enough
	return err
}
