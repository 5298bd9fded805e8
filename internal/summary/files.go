package summary

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

const (
	// maxTreeBytes bounds what is remembered about files. Past it, the summary says that its
	// list is incomplete. Folded folders get only the first half, so that they hide nothing.
	maxTreeBytes = 48 << 20
	nodeBytes    = 160 // a node and its map entry, roughly
	folderBytes  = 320 // a folder's own map
	maxPathBytes = 4096
	maxDepth     = 2048
	// maxUnlinked bounds the memory of removed files, which may still be open and written to.
	maxUnlinked = 256
)

// folded reports whether the changes below a folder of that name are shown as one.
func folded(name string) bool { return name == ".git" || name == "node_modules" }

// node is a file or folder that exists now, and that an event has touched or passed through.
type node struct {
	kids   map[string]*node
	origin string // its path before the run; empty if the run made it
	cost   int
	dir    bool // the run made it as a folder
	// modified on a folded folder also stands for changes below it that were not tracked.
	modified bool
}

// changes works out the net effect of file events. It is a tree, so that a renamed folder
// takes along all that is known below it.
type changes struct {
	workspace string
	root      node
	gone      map[string]bool // the origins of what was deleted or replaced; true for folders
	unlinked  map[string]bool
	bytes     int
	overflow  bool
}

func newChanges(workspace string) *changes {
	return &changes{
		workspace: workspace, root: node{origin: "/"},
		gone: map[string]bool{}, unlinked: map[string]bool{},
	}
}

// place is a name in a folder.
type place struct {
	dir  *node
	name string
}

func (p place) node() *node { return p.dir.kids[p.name] }

// origin returns where a file in this place was before the run, unless it moved by itself.
func (p place) origin() string {
	if p.dir.origin == "" {
		return ""
	}
	return strings.TrimSuffix(p.dir.origin, "/") + "/" + p.name
}

// find returns the place of file, or false if there is no room left to track it.
func (c *changes) find(file string) (place, bool) {
	if len(file) > maxPathBytes || !path.IsAbs(file) {
		c.overflow = true
		return place{}, false
	}
	at := place{dir: &c.root}
	var fold *node
	for name := range strings.SplitSeq(file[1:], "/") {
		if at.name != "" {
			dir := c.existing(at)
			if fold == nil && folded(at.name) {
				fold = dir
			}
			at.dir = dir
		}
		at.name = name
		switch {
		case at.node() != nil:
		case fold != nil && c.bytes > maxTreeBytes/2:
			fold.modified = true
			return at, false
		case c.bytes > maxTreeBytes:
			c.overflow = true
			return at, false
		}
	}
	return at, at.name != ""
}

// existing returns the node in a place that is known to hold something.
func (c *changes) existing(at place) *node {
	n := at.node()
	if n == nil {
		n = &node{origin: at.origin()}
		c.put(at, n)
	}
	return n
}

func (c *changes) put(at place, n *node) {
	if at.dir.kids == nil {
		at.dir.kids = make(map[string]*node)
		at.dir.cost += folderBytes
		c.bytes += folderBytes
	}
	c.bytes -= n.cost
	n.cost = nodeBytes + len(at.name) + len(n.origin)
	if n.kids != nil {
		n.cost += folderBytes
	}
	c.bytes += n.cost
	at.dir.kids[strings.Clone(at.name)] = n
}

func (c *changes) remove(at place, dir bool) {
	n := c.existing(at)
	delete(at.dir.kids, at.name)
	if n.origin != "" {
		c.gone[n.origin] = dir // and its cost stays
	} else {
		c.bytes -= n.cost
	}
}

func (c *changes) observe(kind event.Kind, f *event.File) {
	at, ok := c.find(f.Path)
	if kind == event.FileRename {
		c.rename(at, ok, f)
		return
	}
	if !ok {
		return
	}
	switch kind {
	case event.FileCreate:
		if at.node() == nil {
			c.put(at, &node{dir: f.Op == "dir"})
		}
	case event.FileWrite:
		if at.node() != nil || !c.unlinked[f.Path] {
			c.existing(at).modified = true
		}
	case event.FileDelete:
		c.remove(at, f.Op == "dir")
		if len(c.unlinked) >= maxUnlinked {
			clear(c.unlinked)
		}
		c.unlinked[strings.Clone(f.Path)] = true
	}
}

func (c *changes) rename(from place, fromOK bool, f *event.File) {
	if f.To == f.Path || strings.HasPrefix(f.To, f.Path+"/") {
		return
	}
	to, toOK := c.find(f.To)
	if !fromOK || !toOK {
		// One end is not tracked; what is known about the other stays true.
		if toOK {
			c.existing(to).modified = true
		} else if fromOK {
			c.remove(from, false)
		}
		return
	}
	n := c.existing(from)
	if n.origin != "" {
		clear(c.unlinked) // a folder may have brought files to those paths
	}
	delete(from.dir.kids, from.name)
	if f.Op == "replace" || to.node() != nil {
		c.remove(to, false)
	}
	c.put(to, n)
}

// The kinds of change, in the order in which they are shown.
var changeKinds = []string{"created", "modified", "renamed", "deleted"}

// report holds the changes by kind, as they are shown.
type report struct {
	*changes
	lists    map[string][]string
	folds    map[string]bool // folded folders that changed; true once they are in a list
	replaced map[string]bool // paths in gone that hold something again
}

// fold returns the folded folder that is p or holds it, or "".
func (r *report) fold(p string) string {
	rel := relative(r.workspace, p)
	end := len(p) - len(rel)
	for name := range strings.SplitSeq(rel, "/") {
		if end += len(name) + 1; folded(name) {
			return p[:end-1]
		}
	}
	return ""
}

func (r *report) show(p string, dir bool) string {
	if p = clip(relative(r.workspace, p), shownRunes); dir {
		p += "/"
	}
	return plain.Word(p)
}

func (r *report) add(kind, p string, dir bool) {
	switch fold := r.fold(p); {
	case fold == "", fold == p:
		r.lists[kind] = append(r.lists[kind], r.show(p, dir))
		if fold == p {
			r.folds[fold] = true
		}
	case !r.folds[fold]:
		r.folds[fold] = false
	}
}

func (r *report) walk(dir *node, dirPath string, depth int) {
	for name, n := range dir.kids {
		p, origin := dirPath+"/"+name, place{dir, name}.origin()
		if len(p) > 2*maxPathBytes || depth > maxDepth { // renames can nest without end
			r.overflow = true
			continue
		}
		isDir := n.dir || n.kids != nil
		before := cmp.Or(origin, p)
		_, replaces := r.gone[before]
		if replaces {
			r.replaced[before] = true
		}
		switch {
		case n.origin == "" && replaces:
		case n.origin == "" && isDir:
			if len(n.kids) == 0 || folded(name) { // otherwise its files speak for it
				r.add("created", p, true)
			}
		case n.origin == "":
			r.add("created", p, false)
		case n.origin == origin:
		case r.fold(n.origin) != "" && r.fold(n.origin) == r.fold(p):
			r.add("modified", p, isDir)
		default:
			r.lists["renamed"] = append(r.lists["renamed"], r.show(n.origin, isDir)+" → "+r.show(p, isDir))
		}
		if n.origin != "" && n.modified || replaces && !isDir {
			r.add("modified", p, isDir)
		}
		r.walk(n, p, depth+1)
	}
}

func (c *changes) write(line func(label, text string)) {
	r := report{changes: c, lists: map[string][]string{}, folds: map[string]bool{}, replaced: map[string]bool{}}
	r.walk(&c.root, "", 0)
	for p, dir := range c.gone {
		_, withParent := c.gone[path.Dir(p)]
		if !r.replaced[p] && (!withParent || r.replaced[path.Dir(p)]) {
			r.add("deleted", p, dir)
		}
	}
	for fold, listed := range r.folds {
		if !listed {
			r.add("modified", fold, true)
		}
	}
	for _, kind := range changeKinds {
		list := r.lists[kind]
		// Files near the top are the likeliest to matter.
		slices.SortFunc(list, func(a, b string) int {
			return cmp.Or(cmp.Compare(strings.Count(a, "/"), strings.Count(b, "/")), cmp.Compare(a, b))
		})
		text := strings.Join(list[:min(len(list), shownNames)], ", ")
		if len(list) > shownNames {
			text += fmt.Sprintf(" and %d more", len(list)-shownNames)
		}
		line(kind, text)
	}
	if c.overflow {
		line("files", "more changed than a summary can track; the log has them all")
	}
}
