package guard

import (
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

const (
	// clockSlack covers file systems whose timestamps lag the clock.
	clockSlack = 20 * time.Millisecond
	// maxVetted bounds aliasScan.vetted; past it the table starts afresh.
	maxVetted = 1 << 20
)

// aliasIndex knows which files with several hard links have a protected name among them.
// The workload can make no such link, but the host can, before or during the run. The
// index is built when the first file with several links is opened, and again when one
// has changed since in a way that the guard has not seen.
type aliasIndex struct {
	rules *access.Matcher

	mu            sync.Mutex
	system, hosts aliasScan
}

type aliasScan struct {
	started time.Time
	// A protected file is found by its id, or from another mount by its key.
	byID  map[fileID]*access.FileRule
	byKey map[aliasKey][]alias
	// vetted holds the files that have changed since the scan and are known to be harmless.
	vetted map[fileID]vetting
}

// vetting has the file's date because the host gives a deleted file's number to a new one.
type vetting struct {
	links    uint32
	modified linux.StatxTimestamp
}

// aliasKey is what all names of a file have in common. The inode number is not, as
// each mount numbers its files afresh.
type aliasKey struct {
	size             uint64
	modified, change linux.StatxTimestamp
}

type alias struct {
	id   fileID
	rule *access.FileRule
}

func keyOf(st *linux.Statx) aliasKey { return aliasKey{st.Size, st.Mtime, st.Ctime} }

// judgeAliases judges a file by its other names.
func (c call) judgeAliases(p place, st *linux.Statx, want intent) *denial {
	rule, err := c.aliases.find(c, p, st)
	if err != nil {
		return &denial{"guard:links", "cannot check the file's other names: " + err.Error()}
	}
	d := forbids(rule, want)
	if d != nil {
		d.reason = "the file is a hard link to a protected one"
	}
	return d
}

// find returns the strictest rule for any name of a file, or nil.
func (index *aliasIndex) find(c call, p place, st *linux.Statx) (*access.FileRule, error) {
	if !c.holdsNames {
		c.names.RLock()
		defer c.names.RUnlock()
	}
	index.mu.Lock()
	defer index.mu.Unlock()
	scan := &index.hosts
	if p.kind == overlay {
		scan = &index.system
	}
	id := idOf(st)
	changed := st.Ctime.ToTime().After(scan.started.Add(-clockSlack))
	if known := scan.vetted[id]; changed && (known.links < st.Nlink || known.modified != st.Mtime) {
		if err := scan.build(c, index.rules, p.kind == overlay); err != nil {
			return nil, err
		}
	}
	rule := scan.byID[id]
	for _, a := range scan.byKey[keyOf(st)] {
		if a.id.device != id.device && a.rule.Effect > access.EffectOf(rule) {
			rule = a.rule
		}
	}
	if rule == nil && changed {
		scan.vet(st, st.Nlink)
	}
	return rule, nil
}

func (s *aliasScan) vet(st *linux.Statx, links uint32) {
	if s.vetted == nil || len(s.vetted) >= maxVetted {
		s.vetted = map[fileID]vetting{}
	}
	s.vetted[idOf(st)] = vetting{links, st.Mtime}
}

// addHarmless has link add a name to a file that has been judged to have no protected
// one, so that opening it needs no new scan.
func (index *aliasIndex) addHarmless(st *linux.Statx, link func() error) error {
	index.mu.Lock()
	defer index.mu.Unlock()
	err := link()
	if err == nil {
		index.system.vet(st, st.Nlink+1)
		index.hosts.vet(st, st.Nlink+1)
	}
	return err
}

// vouch notes that a file with so many names, none of them protected, has been written.
func (index *aliasIndex) vouch(st *linux.Statx, links uint32) {
	index.mu.Lock()
	defer index.mu.Unlock()
	index.system.vet(st, links)
	index.hosts.vet(st, links)
}

func (s *aliasScan) build(c call, rules *access.Matcher, system bool) error {
	started, budget := time.Now(), maxWalk
	byID, byKey := map[fileID]*access.FileRule{}, map[aliasKey][]alias{}
	note := func(at access.Cursor, pop *vfs.PathOperation) error {
		rule := at.Rule()
		if rule == nil {
			return nil
		}
		st, err := c.tree.stat(c.t, pop)
		if err == nil && st.Nlink > 1 && isType(&st, linux.S_IFREG) {
			id := idOf(&st)
			if rule.Effect > access.EffectOf(byID[id]) {
				byID[id] = rule
				byKey[keyOf(&st)] = append(byKey[keyOf(&st)], alias{id, rule})
			}
		}
		return err
	}
	for _, v := range c.tree.volumes {
		top := rules.Folder(v.path)
		if v.kind == virtual || (v.kind == overlay) != system || !top.MayProtect() {
			continue
		}
		st, err := c.tree.stat(c.t, pinned(v.root))
		if err == nil && !isType(&st, linux.S_IFDIR) {
			err = note(top, pinned(v.root))
		} else if err == nil {
			err = walk(c.t, c.tree, v.root, top, &budget, func(dir access.Cursor, pop *vfs.PathOperation, name string, isDir bool) (access.Cursor, bool, error) {
				at := dir.Child(name, isDir)
				if isDir {
					return at, at.MayProtect(), nil
				}
				return at, false, note(at, pop)
			})
		}
		if err != nil {
			return err
		}
	}
	s.started, s.byID, s.byKey = started, byID, byKey
	return nil
}
