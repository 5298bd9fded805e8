package image

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

const (
	whiteout = ".wh."
	opaque   = ".wh..wh..opq"
	tmpMode  = unix.S_ISVTX | 0o777
	// These are Linux's own limits.
	maxName  = 255
	maxPath  = 4095
	maxLinks = 40
)

// limits bound what all the layers of an image hold together, counting what later ones remove.
type limits struct {
	bytes   int64
	entries int
}

var standardLimits = limits{bytes: 64 << 30, entries: 2_000_000}

// node is a file, a folder or a symbolic link.
type node struct {
	mode     uint16 // with the type
	uid, gid uint32
	modified time.Time
	size     int64
	block    uint32 // where the content starts
	target   string
	parent   *node // of a folder
	children map[string]child
	purged   int // the last layer that emptied this folder

	number uint64 // these two are set when the tree is complete
	links  uint32
}

// child is a name in a folder, with the last layer that made it or wrote below it.
type child struct {
	*node
	layer int
}

func (n *node) is(fileType uint16) bool { return n.mode&unix.S_IFMT == fileType }

// tree applies layers, one over the other. Names exist only in memory, and contents go
// into one file, so nothing that a layer says can reach the host's file system.
type tree struct {
	*volume
	root           *node
	layer, entries int
	streamed       int64
}

func newTree(out io.WriterAt, l limits) *tree {
	t := &tree{volume: newVolume(out, l), root: newFolder(nil, 0o755)}
	t.root.parent = t.root
	t.root.children["tmp"] = child{node: newFolder(t.root, tmpMode)} // for a layer that only implies it
	return t
}

func newFolder(parent *node, mode uint16) *node {
	return &node{mode: unix.S_IFDIR | mode, modified: time.Unix(0, 0), parent: parent, children: map[string]child{}}
}

// apply reads one uncompressed layer to its very end.
func (t *tree) apply(layer io.Reader) error {
	t.layer++
	rest := &io.LimitedReader{R: layer, N: t.limits.bytes - t.streamed + 1}
	err := t.addAll(tar.NewReader(rest))
	if err == nil {
		_, err = io.Copy(io.Discard, rest)
	}
	if t.streamed = t.limits.bytes - rest.N + 1; rest.N == 0 {
		return t.tooLarge()
	}
	return err
}

func (t *tree) addAll(archive *tar.Reader) error {
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := t.add(h, archive); err != nil {
			return fmt.Errorf("entry %.200q: %w", h.Name, err)
		}
	}
}

func (t *tree) count() error {
	if t.entries++; t.entries > t.limits.entries {
		return fmt.Errorf("the image has more than %d entries", t.limits.entries)
	}
	return nil
}

// split returns the folder and the last name of a path in a layer. The root's name is ".".
func split(p string) (dir, name string, err error) {
	p = path.Clean(strings.TrimLeft(p, "/"))
	switch {
	case !filepath.IsLocal(p):
		return "", "", errors.New("it would land outside the image's root")
	case len(p) > maxPath || len(path.Base(p)) > maxName:
		return "", "", unix.ENAMETOOLONG
	}
	return path.Dir(p), path.Base(p), nil
}

// folder finds a folder, following links as if the tree were the root. With create, it
// makes what is missing; without, it returns nil for that.
func (t *tree) folder(p string, create bool) (*node, error) {
	dir, links := t.root, 0
	for rest := strings.Split(p, "/"); len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		next := dir.children[name].node
		switch {
		case name == "" || name == ".":
			continue
		case name == "..":
			dir = dir.parent
			continue
		case !create && (next == nil || next.is(unix.S_IFREG)):
			return nil, nil
		case len(name) > maxName || strings.Contains(name, "\x00"):
			return nil, fmt.Errorf("%.40q is no valid name", name)
		case next == nil:
			if err := t.count(); err != nil {
				return nil, err
			}
			next = newFolder(dir, 0o755)
		case next.is(unix.S_IFREG):
			return nil, fmt.Errorf("%q is not a folder", name)
		case next.is(unix.S_IFLNK):
			if links++; links > maxLinks {
				return nil, unix.ELOOP
			}
			if rest = append(strings.Split(next.target, "/"), rest...); path.IsAbs(next.target) {
				dir = t.root
			}
			continue
		}
		if create {
			dir.children[name] = child{next, t.layer}
		}
		dir = next
	}
	return dir, nil
}

func (t *tree) add(h *tar.Header, content io.Reader) error {
	if err := t.count(); err != nil || h.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	parent, name, err := split(h.Name)
	if err != nil {
		return err
	}
	hidden, isWhiteout := strings.CutPrefix(name, whiteout)
	dir, err := t.folder(parent, !isWhiteout || name == opaque)
	switch {
	case err != nil || dir == nil:
		return err
	case name == opaque:
		t.empty(dir)
		return nil
	case isWhiteout:
		t.remove(dir, hidden)
		return nil
	case name == "." && h.Typeflag == tar.TypeDir:
		return t.root.describe(h)
	case name == ".":
		return errors.New("the root must be a folder")
	}
	n, err := t.nodeFor(h, dir, dir.children[name].node, content)
	if n == nil {
		delete(dir.children, name)
	} else {
		dir.children[name] = child{n, t.layer}
	}
	return err
}

// nodeFor returns what takes the place of old, or nil for a kind of file that is left out.
func (t *tree) nodeFor(h *tar.Header, dir, old *node, content io.Reader) (n *node, err error) {
	switch h.Typeflag {
	case tar.TypeDir:
		if n = old; n == nil || !n.is(unix.S_IFDIR) {
			n = newFolder(dir, 0)
		}
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		n = &node{mode: unix.S_IFREG}
		err = t.store(n, content, h.Size)
	case tar.TypeSymlink:
		if h.Linkname == "" || len(h.Linkname) > maxPath {
			return nil, errors.New("the link's target is empty or too long")
		}
		n = &node{mode: unix.S_IFLNK, target: h.Linkname}
		err = t.store(n, strings.NewReader(n.target), int64(len(n.target)))
	case tar.TypeLink:
		return t.linked(h.Linkname)
	case tar.TypeChar, tar.TypeBlock, tar.TypeFifo:
		return nil, nil
	default:
		return nil, fmt.Errorf("its type %q is unknown", h.Typeflag)
	}
	if err != nil {
		return nil, err
	}
	return n, n.describe(h)
}

func (t *tree) linked(target string) (*node, error) {
	parent, name, err := split(target)
	var dir *node
	if err == nil {
		dir, err = t.folder(parent, false)
	}
	if err == nil && (dir == nil || dir.children[name].node == nil || dir.children[name].is(unix.S_IFDIR)) {
		err = errors.New("the image has no such file")
	}
	if err != nil {
		return nil, fmt.Errorf("a hard link to %.200q: %w", target, err)
	}
	return dir.children[name].node, nil
}

func (n *node) describe(h *tar.Header) error {
	if min(h.Uid, h.Gid) < 0 || max(h.Uid, h.Gid) >= math.MaxUint32 {
		return fmt.Errorf("its owner %d:%d is out of range", h.Uid, h.Gid)
	}
	n.mode = n.mode&unix.S_IFMT | uint16(h.Mode&0o7777)
	if n.is(unix.S_IFLNK) {
		n.mode |= 0o777
	}
	n.uid, n.gid, n.modified = uint32(h.Uid), uint32(h.Gid), h.ModTime
	return nil
}

// remove takes away what earlier layers put at a name. A whiteout never hides
// what its own layer holds, wherever in the layer it stands.
func (t *tree) remove(dir *node, name string) {
	if c := dir.children[name]; c.layer < t.layer {
		delete(dir.children, name)
	} else {
		t.empty(c.node)
	}
}

func (t *tree) empty(dir *node) {
	if dir.purged < t.layer {
		dir.purged = t.layer
		for name := range dir.children {
			t.remove(dir, name)
		}
	}
}

// finish makes room for what every sandbox has, and writes the file system's tables.
func (t *tree) finish(workingDir string) error {
	top := t.root.children
	for _, name := range []string{"proc", "sys", "dev"} {
		top[name] = child{node: newFolder(t.root, 0o755)}
	}
	if tmp := top["tmp"].node; tmp == nil || !tmp.is(unix.S_IFDIR) {
		top["tmp"] = child{node: newFolder(t.root, tmpMode)}
	}
	top["tmp"].children[path.Base(plan.TmpKeeper)] = child{node: newFolder(top["tmp"].node, 0o755)}
	if _, err := t.folder(workingDir, true); err != nil {
		return fmt.Errorf("the working folder %.200q: %w", workingDir, err)
	}
	delete(top, path.Base(plan.OwnDir))
	return t.seal(t.root)
}
