package guard

import (
	"hash/maphash"
	"strings"
	"sync"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

// What the workload uses without opening it: the code that it loads, and the paths that it looks up.
// Nothing here decides anything.

const (
	// maxSeen bounds each table of what has been reported; past it the table starts afresh.
	maxSeen = 1 << 16
	// maxHashedUnasked bounds the wait for a hash that no rule or profile needs.
	maxHashedUnasked = 32 << 20
)

// seen only saves repeats, so it may forget.
type seen[K comparable] struct {
	mu   sync.Mutex
	keys map[K]struct{}
}

// add reports whether key is new.
func (s *seen[K]) add(key K) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.keys[key]; known {
		return false
	}
	if s.keys == nil || len(s.keys) >= maxSeen {
		s.keys = map[K]struct{}{}
	}
	s.keys[key] = struct{}{}
	return true
}

// fingerprint returns the hash that goes into a record. Unless the warden asks for all, it leaves
// out the files that the system or the image still has, which can be hashed after the run.
func (c call) fingerprint(file *program) string {
	installed := file.kind == overlay && file.stat.DevMinor != c.tree.overlayDevice
	if file.path == plan.InitPath || !c.events.HashAll() && (installed || file.stat.Size > maxHashedUnasked) {
		return ""
	}
	hash, err := c.programs.hash(c.t, file)
	if err != nil {
		return ring.Unhashable
	}
	return hash
}

// loadKey has the path because a profile lists a library under each of its names.
type loadKey struct {
	version
	path uint64
}

// isNews reports whether the load of a library is to be reported: the first, or under a profile each.
func (c call) isNews(file *program) bool {
	return c.loads.add(loadKey{versionOf(&file.stat), maphash.String(lookupSeed, file.path)}) || c.events.HashAll()
}

func (c call) loadRecord(op string, file *program) *ring.Record {
	r := fileRecord(ring.FileLoad, op, file.place)
	r.SHA256 = c.fingerprint(file)
	return r
}

type lookupKey struct {
	start  *vfs.Dentry // only compared
	text   uint64
	follow bool
}

var lookupSeed = maphash.MakeSeed()

// look carries out a call that examines a path, and notes the path if it is there.
func (c call) look(arg pathArg, flags uint32) outcome {
	o := c.proceed()
	if o.err == nil || linuxerr.Equals(linuxerr.EINVAL, o.err) { // which is how readlink says "no link"
		c.notePath(arg, flags)
	}
	return o
}

func (c call) chdir() outcome {
	c.notePath(c.path(cwd, 0), 0) // while it still starts from the old folder
	return c.proceed()
}

func (c call) notePath(arg pathArg, flags uint32) {
	if l, err := c.lookUp(arg, flags&linux.AT_SYMLINK_NOFOLLOW); err == nil {
		c.noteLookup(&l)
		c.release(&l)
	}
}

// noteLookup reports a path as it was spelt, which tells the links on its way.
func (c call) noteLookup(l *lookup) {
	if strings.HasPrefix(l.text, "/proc/") || !c.lookups.add(lookupKey{l.Start.Dentry(), maphash.String(lookupSeed, l.text), l.FollowFinalSymlink}) {
		return
	}
	start, err := c.tree.locate(c.t, l.Start)
	if err != nil || start.kind == virtual {
		return
	}
	r := &ring.Record{Type: ring.Lookup, Path: strings.TrimSuffix(start.path, "/") + "/" + strings.TrimLeft(l.text, "/")}
	for _, s := range c.plan.View.Shares {
		if strings.HasPrefix(r.Path, s.Path) {
			r.Flags = ring.Shared
		}
	}
	if !l.FollowFinalSymlink {
		r.Flags |= ring.NoFollow
	}
	c.events.Write(r)
}
