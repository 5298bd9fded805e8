package forensics

import (
	"maps"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Limits on changedPaths.
const (
	maxChanged = 1_000_000
	maxDepth   = 2048 // which a path that Linux takes cannot pass
)

// changedPaths follows the log to learn what has changed in shared folders. A file is followed
// when its folder moves. What else is in that folder has not changed, and may be a file that the workload is denied.
type changedPaths struct {
	root       pathNode
	count      int
	overflowed bool
}

type pathNode struct {
	changed  bool
	children map[string]*pathNode
}

func (c *changedPaths) observe(e *event.Event) {
	if e.File == nil || !e.File.Shared || e.Verdict == event.Deny {
		return
	}
	switch e.Kind {
	case event.FileCreate, event.FileWrite, event.FileDelete:
		c.mark(e.File.Path)
	case event.FileRename:
		// A folder that is replaced is empty, so all that was noted in it is gone, as it is from the old name.
		if from, to := c.mark(e.File.Path), c.mark(e.File.To); from != nil && to != nil && !strings.HasPrefix(e.File.To+"/", e.File.Path+"/") {
			to.children, from.children = from.children, nil
		}
	default:
	}
}

func (c *changedPaths) mark(path string) *pathNode {
	n := &c.root
	for name := range strings.SplitSeq(strings.TrimPrefix(path, "/"), "/") {
		if n.children[name] == nil {
			if c.count == maxChanged {
				c.overflowed = true
				return nil
			}
			if c.count++; n.children == nil {
				n.children = map[string]*pathNode{}
			}
			n.children[strings.Clone(name)] = new(pathNode) // or it would keep its block of the log in memory
		}
		n = n.children[name]
	}
	n.changed = true
	return n
}

// each visits the changed paths in order.
func (c *changedPaths) each(visit func(path string)) {
	var walk func(n *pathNode, path string, depth int)
	walk = func(n *pathNode, path string, depth int) {
		if n.changed {
			visit(path)
		}
		if depth == maxDepth {
			c.overflowed = c.overflowed || len(n.children) > 0
			return
		}
		for _, name := range slices.Sorted(maps.Keys(n.children)) {
			walk(n.children[name], path+"/"+name, depth+1)
		}
	}
	walk(&c.root, "", 0)
}
