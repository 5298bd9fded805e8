// Package slim writes an OCI image of only the files that a run used.
package slim

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

// Limits, which are those of an image that Zariba can run, and one on the links and renames of the run itself.
const (
	maxEntries    = 2_000_000
	maxBytes      = 64 << 30
	maxAliasDepth = 4
)

// logins are left out wherever they are, even if the policy let the sandbox read them.
const logins = "/**/{.ssh,.gnupg,.aws,.azure,.kube,.docker,.npmrc,.netrc,.pypirc,.git-credentials,.vault-token,.password-store,.cargo/credentials*,.config/{gh,gcloud,hub}}"

// need says how much of a file the run had. A later one includes the earlier.
type need int

const (
	listed need = iota + 1 // its name
	examined
	opened
)

type entry struct {
	used.Info
	need need
	data []byte // in place of the file's, if not nil
}

// hollow reports whether an empty file stands in for this one. The guard judges only what is opened, so
// a file that was merely examined goes in only if it is public and has no other name, which might be denied.
func (e *entry) hollow() bool {
	private := !e.Changed.IsZero() && e.Mode&0o004 == 0 && e.Share == nil
	return e.data == nil && e.Is(unix.S_IFREG) && (e.need == listed || e.need == examined && (private || e.Links > 1))
}

// Image is the choice of files for one run.
type Image struct {
	run       *used.Run
	shares    bool
	entries   map[string]*entry
	logins    *access.Matcher
	generated map[string]plan.File
	withheld  map[string]bool
	followed  map[string]bool // paths that an alias has led to
}

// Pick chooses the files. With shares, it takes those of the workspace and of the policy's folders too.
func Pick(r *used.Run, shares bool) (*Image, error) {
	t := r.Files
	if r.Start.Parent != nil {
		return nil, errors.New("it started from a snapshot, and its log lacks what was used before that")
	}
	if !t.HasSystem || shares && !t.HasShared {
		return nil, errors.New("its trace lacks some of the paths that it looked up: its warden died, or they came to over 32 MiB")
	}
	m := &Image{run: r, shares: shares, entries: map[string]*entry{}, generated: map[string]plan.File{}, withheld: map[string]bool{}, followed: map[string]bool{}}
	var err error
	if m.logins, err = access.Compile(access.FileRules{Rules: []access.FileRule{{Pattern: logins, Effect: access.Denied}}}); err != nil {
		return nil, err
	}
	always := []string{"/tmp", "/var/tmp", t.Dir}
	for _, file := range t.Generated {
		// The bundles of roots go in as they were before the sandbox's CA was added. The log does not say which was read.
		if !used.Within(file.Link, plan.OwnDir) {
			m.generated[file.Path] = file
		} else if strings.HasSuffix(file.Link, ".pem") {
			always = append(always, file.Path)
		}
	}
	for _, variable := range t.Env {
		if home, ok := strings.CutPrefix(variable, "HOME="); ok {
			always = append(always, home)
		}
	}
	if t.Image != "" { // which has its user by name
		always = append(always, "/etc/passwd", "/etc/group")
	}
	for _, p := range always {
		m.lookUp(p, true, 0)
	}
	for p, follow := range t.Lookups {
		m.lookUp(p, follow, 0)
	}
	for a := range r.Acts {
		if !a.Denied && a.Class <= policy.ActWrite {
			m.use(a.Path, a.Class != policy.ActWrite)
			m.followAliases(a.Path, true, 0)
		}
	}
	var size int64
	for _, e := range m.entries {
		if !e.hollow() {
			size += min(e.Size, maxBytes+1)
		}
	}
	if len(m.entries) > maxEntries || size > maxBytes {
		return nil, fmt.Errorf("it used more than %d files or %s", maxEntries, image.Size(maxBytes))
	}
	return m, nil
}

// lookUp takes what a path leads through and to.
func (m *Image) lookUp(p string, follow bool, depth int) {
	end, info, err := m.run.Files.Walk(p, follow, func(on string, info used.Info) { m.take(on, info, examined) })
	if err == nil {
		m.take(end, info, examined)
	}
	m.followAliases(p, follow, depth)
}

// followAliases takes what a path stood for by a link or a rename of the run's own, which the tree may not have.
func (m *Image) followAliases(p string, follow bool, depth int) {
	for top := path.Clean(p); len(top) > 1 && depth < maxAliasDepth && len(m.followed) < maxEntries; top = path.Dir(top) {
		if was, ok := m.run.Aliases[top]; ok {
			if was += path.Clean(p)[len(top):]; !m.followed[was] {
				m.followed[was] = true
				m.lookUp(was, follow, depth+1)
			}
		}
	}
}

// use takes a path of the log. It was resolved then, so a link on it now is not what the run used.
func (m *Image) use(p string, read bool) {
	t := m.run.Files
	for dir := path.Dir(p); len(dir) > 1 && m.entries[dir] == nil; dir = path.Dir(dir) {
		if info, err := t.Lstat(dir); err == nil && info.Is(unix.S_IFDIR) {
			m.take(dir, info, examined)
		}
	}
	info, err := t.Lstat(p)
	switch {
	case errors.Is(err, used.ErrWithheld):
		m.withheld[p] = true
	case err != nil:
	case !read:
		m.take(p, info, examined)
	case info.Is(unix.S_IFDIR) && m.takes(info):
		m.take(p, info, opened)
		for _, name := range t.List(p) {
			if info, err := t.Lstat(path.Join(p, name)); err == nil {
				m.take(path.Join(p, name), info, listed)
			}
		}
	case info.Is(unix.S_IFREG):
		m.take(p, info, opened)
	}
}

func (m *Image) takes(info used.Info) bool {
	return info.Share == nil || m.shares && !info.Share.Private
}

func (m *Image) take(p string, info used.Info, n need) {
	isDir := info.Is(unix.S_IFDIR)
	file, generated := m.generated[p]
	switch {
	case m.entries[p] != nil:
		m.entries[p].need = max(m.entries[p].need, n)
	case p == "/", !isDir && !info.Is(unix.S_IFREG) && !info.Is(unix.S_IFLNK), strings.Contains(p, "/.wh."): // which would be a whiteout
	case !m.takes(info) && (p != info.Share.Path || !isDir), generated && file.Data == nil:
	case m.mayBeSensitive(p, info) || m.logins.Match(p, isDir) != nil || m.holdsLogin(p, info):
		if n == opened {
			m.withheld[p] = true
		}
	case generated:
		m.entries[p] = &entry{Info: used.Info{Info: image.Info{Mode: unix.S_IFREG | 0o644, Size: int64(len(file.Data))}}, need: opened, data: file.Data}
	default:
		m.entries[p] = &entry{Info: info, need: n}
	}
}

// mayBeSensitive is true of what marked the sandbox, and then also of each shared file that the run wrote or moved.
func (m *Image) mayBeSensitive(p string, info used.Info) bool {
	if len(m.run.Sensitive) == 0 || info.Share == nil || !info.Is(unix.S_IFREG) {
		return m.run.Sensitive[p]
	}
	_, changed := m.run.Acts[policy.Act{Class: policy.ActWrite, Path: p}]
	for dir := p; dir != "/" && !changed; dir = path.Dir(dir) {
		changed = m.run.Made[dir]
	}
	return changed || m.run.Sensitive[p]
}

// Notes says what the image lacks, and what it may have in another form than the run did.
func (m *Image) Notes() (notes []string) {
	var changed []string
	for p, e := range m.entries {
		if e.Share == nil && e.Is(unix.S_IFREG) && !e.hollow() && e.Changed.After(m.run.Began) {
			changed = append(changed, p)
		}
	}
	slices.Sort(changed)
	withheld := slices.DeleteFunc(used.Sorted(m.withheld), func(p string) bool {
		return !m.shares && slices.ContainsFunc(m.run.Files.Shares, func(s plan.Share) bool { return used.Within(p, s.Path) })
	})
	for i, paths := range [][]string{withheld, changed} {
		const shown = 5
		if len(paths) > shown {
			paths = append(paths[:shown:shown], fmt.Sprint("and ", len(paths)-shown, " more"))
		}
		if len(paths) > 0 {
			notes = append(notes, []string{"Left out, as secret or sensitive: ", "Changed on the host since the run, and taken as they are now: "}[i]+strings.Join(paths, ", "))
		}
	}
	return notes
}
