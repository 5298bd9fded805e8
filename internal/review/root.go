package review

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/tree"
)

// stamp is the state of a file. The zero stamp is that of a file that is not there.
type stamp struct {
	Mode, UID, GID    uint32
	Inode             uint64
	Size              int64
	Modified, Changed int64
	Linked            bool // it has other names
	Whiteout          bool // in an upper layer, it stands for a deleted file
}

func stampOf(st *unix.Stat_t) stamp {
	return stamp{
		Mode: st.Mode, UID: st.Uid, GID: st.Gid, Inode: st.Ino, Size: st.Size, Modified: st.Mtim.Nano(), Changed: st.Ctim.Nano(),
		Linked: st.Nlink > 1, Whiteout: st.Mode&unix.S_IFMT == unix.S_IFCHR && st.Rdev == 0,
	}
}

func (s stamp) kind() uint32 { return s.Mode & unix.S_IFMT }
func (s stamp) exists() bool { return s.Mode != 0 }
func (s stamp) isDir() bool  { return s.kind() == unix.S_IFDIR }

// perm leaves out setuid and setgid, which are never applied.
func (s stamp) perm() uint32 { return s.Mode & 0o1777 }

// same reports whether a file has stayed as it was. What is in a folder counts by itself.
func (s stamp) same(later stamp) bool {
	if s.isDir() {
		return s.Mode == later.Mode
	}
	return s == later
}

// root is a folder below which no link is followed.
type root struct{ fd int }

func openRoot(dir string) (root, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, dir, &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	return root{fd}, fault(dir, err)
}

func (r root) close() { _ = unix.Close(r.fd) } // it was only looked into

func fault(p string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: "open", Path: p, Err: err}
}

func (r root) open(p string, flags uint64) (*os.File, error) {
	fd, err := unix.Openat2(r.fd, p, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_BENEATH})
	if err != nil {
		return nil, fault(p, err)
	}
	return os.NewFile(uintptr(fd), p), nil
}

// at acts on p by its name in its folder.
func (r root) at(p string, act func(dir int, name string) error) error {
	dir, err := r.open(path.Dir(p), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close()
	return act(int(dir.Fd()), path.Base(p))
}

func (r root) stamp(p string) (s stamp, _ error) {
	err := r.at(p, func(dir int, name string) error {
		var st unix.Stat_t
		err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW)
		s = stampOf(&st)
		return fault(p, err)
	})
	if errors.Is(err, unix.ENOENT) {
		return stamp{}, nil
	}
	return s, err
}

type entry struct {
	name string
	stamp
}

// list returns what is in a folder, by name.
func (r root) list(p string) (entries []entry, _ error) {
	dir, err := r.open(p, unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(tree.MaxEntries)
	if len(names) == tree.MaxEntries {
		return nil, errTooMany
	} else if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	slices.Sort(names)
	for _, name := range names {
		var st unix.Stat_t
		if err := unix.Fstatat(int(dir.Fd()), name, &st, unix.AT_SYMLINK_NOFOLLOW); err == nil {
			entries = append(entries, entry{name, stampOf(&st)})
		} else if !errors.Is(err, unix.ENOENT) {
			return nil, fault(path.Join(p, name), err)
		}
	}
	return entries, nil
}

// isOpaque reports whether a folder of an upper layer has taken the place of the one below, with all that was in that.
func (r root) isOpaque(p string) (bool, error) {
	dir, err := r.open(p, unix.O_DIRECTORY)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	var value [1]byte
	if _, err := unix.Fgetxattr(int(dir.Fd()), "user.overlay.opaque", value[:]); err != nil && !errors.Is(err, unix.ENODATA) {
		return false, fault(p, err)
	}
	return value[0] == 'y', nil
}

// read does not wait if p has become a pipe.
func (r root) read(p string) (*os.File, error) { return r.open(p, unix.O_NONBLOCK|unix.O_NOCTTY) }

func (r root) readLink(p string) (target string, _ error) {
	err := r.at(p, func(dir int, name string) (err error) {
		target, err = tree.ReadLink(dir, name)
		return fault(p, err)
	})
	return target, err
}
