package used

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/profile/trace"
)

const (
	maxLinks = 40       // on the way to a file, as in Linux
	maxRead  = 64 << 20 // by ReadFile
)

// ErrWithheld means that the sandbox could not read a file, or that the policy calls it sensitive.
var ErrWithheld = errors.New("it is denied, hidden or sensitive")

// Tree holds the files that a sandbox started with, and its shares as they are now. Paths are the sandbox's,
// clean and absolute. The host never follows a link for it, so no path leads out of what the sandbox saw.
type Tree struct {
	*trace.Trace
	image            *image.Image // or nil for the host's system
	entries          map[string]plan.Entry
	children         map[string][]string // of the folders that lead to entries and shares
	rules, sensitive *access.Matcher
}

// Info describes a file of a Tree.
type Info struct {
	image.Info
	// Changed and Links are set for a file of the host.
	Changed time.Time
	Links   uint64
	Share   *plan.Share // or nil

	source string // on the host
}

// Is tests the file's type.
func (i Info) Is(fileType uint32) bool { return i.Mode&unix.S_IFMT == fileType }

// NewTree takes the trace of a run, and its image if it had one.
func NewTree(tr *trace.Trace, img *image.Image) (*Tree, error) {
	t := &Tree{Trace: tr, image: img, entries: map[string]plan.Entry{}, children: map[string][]string{"/": nil}}
	lead := func(p string) {
		for ; path.IsAbs(p) && p != "/"; p = path.Dir(p) {
			t.children[path.Dir(p)] = append(t.children[path.Dir(p)], path.Base(p))
		}
	}
	for _, e := range tr.Root {
		t.entries[e.Path] = e
		lead(e.Path)
	}
	for _, s := range tr.Shares {
		lead(s.Path)
	}
	// What the policy excepts from the built-in denials still looks like a secret.
	rules := tr.Files
	rules.Except = nil
	var err1, err2 error
	t.rules, err1 = access.Compile(rules)
	t.sensitive, err2 = access.Compile(tr.Sensitive)
	return t, errors.Join(err1, err2)
}

// Within reports whether p is dir or lies below it.
func Within(p, dir string) bool { return dir == "/" || p == dir || strings.HasPrefix(p, dir+"/") }

// Lstat describes what is at p. A link on the way is an error.
func (t *Tree) Lstat(p string) (Info, error) {
	if !path.IsAbs(p) || p != path.Clean(p) || Within(p, plan.OwnDir) || Within(p, "/proc") || Within(p, "/sys") || Within(p, "/dev") {
		return Info{}, fs.ErrNotExist
	}
	var share *plan.Share
	for i, s := range t.Shares {
		if Within(p, s.Path) && (share == nil || len(s.Path) > len(share.Path)) {
			share = &t.Shares[i]
		}
	}
	if (share != nil || t.image == nil) && slices.ContainsFunc(t.Hidden, func(hidden string) bool { return Within(p, hidden) }) {
		return Info{}, ErrWithheld
	}
	info, err := t.find(p, share)
	if _, leads := t.children[p]; leads && err != nil {
		return Info{Info: image.Info{Mode: unix.S_IFDIR | 0o755}}, nil
	}
	if isDir := info.Is(unix.S_IFDIR); err == nil && (access.EffectOf(t.rules.Match(p, isDir)) == access.Denied || t.sensitive.Match(p, isDir) != nil) {
		return Info{}, ErrWithheld
	}
	info.Share = share
	return info, err
}

func (t *Tree) find(p string, share *plan.Share) (Info, error) {
	if share != nil {
		if share.Changes != "" {
			if info, err := lstatHost(share.Changes + p[len(share.Path):]); err == nil {
				return info, nil
			}
		}
		return lstatHost(cmp.Or(share.Copy, share.Source) + p[len(share.Path):])
	}
	if t.image != nil {
		info, err := t.image.Lstat(p)
		return Info{Info: info}, err
	}
	for top := p; top != "/"; top = path.Dir(top) {
		switch e, ok := t.entries[top]; {
		case !ok:
		case e.Source != "":
			return lstatHost(e.Source + p[len(top):])
		case top != p:
			return Info{}, fs.ErrNotExist
		case e.Link != "":
			return Info{Info: image.Info{Mode: unix.S_IFLNK | 0o777, Link: e.Link}}, nil
		case e.Mode&fs.ModeSticky != 0:
			return Info{Info: image.Info{Mode: unix.S_IFDIR | unix.S_ISVTX | uint32(e.Mode.Perm())}}, nil
		default:
			return Info{Info: image.Info{Mode: unix.S_IFDIR | uint32(e.Mode.Perm()), UID: t.UID, GID: t.GID}}, nil
		}
	}
	return Info{}, fs.ErrNotExist
}

// Walk follows a path as the sandbox would, through a final link too if follow is set, and returns where it ends.
// Visit, unless it is nil, is given each folder and link on the way. On an error, resolved is as far as it came.
func (t *Tree) Walk(p string, follow bool, visit func(string, Info)) (resolved string, info Info, err error) {
	resolved, links := "/", 0
	for rest := strings.Split(p, "/"); len(rest) > 0; {
		next := path.Join(resolved, rest[0])
		rest = rest[1:]
		if info, err = t.Lstat(next); err != nil {
			return next, info, err
		}
		isLink := info.Is(unix.S_IFLNK) && (follow || len(rest) > 0)
		if !isLink && len(rest) == 0 {
			return next, info, nil
		}
		if links > maxLinks || !isLink && !info.Is(unix.S_IFDIR) {
			return next, info, fs.ErrNotExist
		}
		if visit != nil {
			visit(next, info)
		}
		if !isLink {
			resolved = next
		} else if links, rest = links+1, append(strings.Split(info.Link, "/"), rest...); path.IsAbs(info.Link) {
			resolved = "/"
		}
	}
	return resolved, info, nil
}

// File is an open regular file.
type File struct {
	*io.SectionReader
	close func() error
}

// Close releases the file.
func (f *File) Close() {
	if f.close != nil {
		_ = f.close() // it was only read
	}
}

// Open opens a regular file. It follows no link.
func (t *Tree) Open(p string) (*File, error) {
	info, err := t.Lstat(p)
	switch {
	case err != nil:
		return nil, err
	case !info.Is(unix.S_IFREG):
		return nil, errNotRegular
	case info.source != "":
		return openHost(info.source)
	}
	content, err := t.image.Open(p)
	return &File{SectionReader: io.NewSectionReader(content, 0, info.Size)}, err
}

// ReadFile returns the content of a regular file. It follows no link.
func (t *Tree) ReadFile(p string) ([]byte, error) {
	f, err := t.Open(p)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if f.Size() > maxRead {
		return nil, fmt.Errorf("%s is larger than %s", p, image.Size(maxRead))
	}
	return io.ReadAll(f)
}

// List returns the sorted names in a folder, if there is such a folder.
func (t *Tree) List(dir string) []string {
	info, err := t.Lstat(dir)
	if err != nil || !info.Is(unix.S_IFDIR) {
		return nil
	}
	names := slices.Clone(t.children[dir])
	switch s := info.Share; {
	case s != nil && s.Changes != "":
		names = slices.Concat(names, listHost(s.Changes+dir[len(s.Path):]), listHost(cmp.Or(s.Copy, s.Source)+dir[len(s.Path):]))
	case info.source != "":
		names = append(names, listHost(info.source)...)
	case t.image != nil:
		names = append(names, t.image.List(dir)...)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// Sorted returns a map's keys in order.
func Sorted[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
