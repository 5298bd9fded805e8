package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/tree"
)

// clockSlack covers file systems whose timestamps lag the clock.
const clockSlack = 20 * time.Millisecond

const opaqueAttribute = "user.overlay.opaque"

var errTooMuch = fmt.Errorf("a snapshot copies up to %d files and %d GiB of each shared folder", tree.MaxEntries, tree.MaxBytes>>30)

// entry is a file of a mirror's source. Its path is "." for the source itself.
type entry struct {
	path string
	unix.Stat_t
	blank bool // only its size, mode and date are copied
}

func (e *entry) kind() uint32 { return e.Mode & unix.S_IFMT }

type inode struct{ device, number uint64 }

func inodeOf(st *unix.Stat_t) inode { return inode{st.Dev, st.Ino} }

// mirror copies a file or a folder that the workload can write. It follows no link there.
// A first pass runs beside the workload, so that the last, which needs a pause, has little to do.
type mirror struct {
	from, to string
	// upper means that the source is an overlay's upper layer, whose marks are copied too.
	upper bool
	// withhold, unless it is nil, says what must not be copied. A folder is then left empty.
	withhold func(*entry) bool

	root    int
	entries []*entry          // as of the latest pass, each folder before its contents
	have    map[string]*entry // what is in to
	bytes   int64
}

// pass brings the copy up to date. It copies anew each file for which stale is true.
// Unless it is the last, it leaves what it cannot copy to the next.
func (m *mirror) pass(ctx context.Context, last bool, stale func(*entry) bool) (err error) {
	const direct = unix.O_PATH | unix.O_CLOEXEC
	if m.root, err = unix.Openat2(unix.AT_FDCWD, m.from, &unix.OpenHow{Flags: direct, Resolve: unix.RESOLVE_NO_SYMLINKS}); err != nil {
		return &fs.PathError{Op: "open", Path: m.from, Err: err}
	}
	defer unix.Close(m.root)
	top := &entry{path: "."}
	m.entries, m.bytes = nil, 0
	if err = unix.Fstat(m.root, &top.Stat_t); err == nil {
		err = m.scan(top, last)
	}
	if err != nil {
		return err
	}
	kept, linked := map[string]*entry{}, map[inode]string{}
	for _, e := range m.entries {
		was := m.have[e.path]
		if was != nil && was.kind() == e.kind() && (e.kind() == unix.S_IFDIR || unchanged(was, e) && !stale(e)) {
			if kept[e.path] = e; e.Nlink > 1 {
				linked[inodeOf(&e.Stat_t)] = e.path
			}
		}
	}
	for p := range m.have {
		if kept[p] == nil {
			if err := os.RemoveAll(filepath.Join(m.to, p)); err != nil {
				return err
			}
		}
	}
	m.have = kept
	for _, e := range m.entries {
		if kept[e.path] != nil {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := m.copy(e, linked); err == nil {
			kept[e.path] = e
		} else if _ = os.Remove(filepath.Join(m.to, e.path)); last && !errors.Is(err, fs.ErrNotExist) { // the host may have just removed it
			return m.fault(e, err)
		}
	}
	return nil
}

func unchanged(a, b *entry) bool {
	return a.Ino == b.Ino && a.Dev == b.Dev && a.Size == b.Size && a.Ctim == b.Ctim && a.Mtim == b.Mtim && a.blank == b.blank
}

func (m *mirror) fault(e *entry, err error) error {
	return fmt.Errorf("copying %s: %w", filepath.Join(m.from, e.path), err)
}

// open does not wait if the file has become a pipe.
func (m *mirror) open(e *entry, flags uint64) (*os.File, error) {
	const common = unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOCTTY
	if e.path == "." {
		return os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", m.root), int(flags)|common, 0)
	}
	if flags&unix.O_PATH == 0 {
		flags |= common
	}
	fd, err := unix.Openat2(m.root, e.path, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_BENEATH})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), e.path), nil
}

// foreign reports whether err keeps the sandbox out of another user's file too.
func foreign(e *entry, err error) bool {
	return errors.Is(err, fs.ErrPermission) && int(e.Uid) != os.Geteuid()
}

func (m *mirror) scan(e *entry, last bool) error {
	if e.blank = m.withhold != nil && m.withhold(e); !e.blank {
		m.bytes += min(e.Blocks*512, e.Size)
	}
	if m.entries = append(m.entries, e); len(m.entries) > tree.MaxEntries || m.bytes > tree.MaxBytes {
		return m.fault(e, errTooMuch)
	}
	if e.kind() != unix.S_IFDIR || e.blank {
		return nil
	}
	children, err := m.list(e)
	if errors.Is(err, errTooMuch) || err != nil && last && !foreign(e, err) && !errors.Is(err, fs.ErrNotExist) {
		return m.fault(e, err)
	}
	for _, child := range children {
		if err := m.scan(child, last); err != nil {
			return err
		}
	}
	return nil
}

func (m *mirror) list(folder *entry) (children []*entry, _ error) {
	dir, err := m.open(folder, unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(tree.MaxEntries)
	if len(names) == tree.MaxEntries {
		return nil, errTooMuch
	} else if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for _, name := range names {
		e := &entry{path: path.Join(folder.path, name)}
		if err := unix.Fstatat(int(dir.Fd()), name, &e.Stat_t, unix.AT_SYMLINK_NOFOLLOW); err == nil {
			children = append(children, e)
		} else if !errors.Is(err, unix.ENOENT) {
			return nil, err
		}
	}
	return children, nil
}

func (m *mirror) copy(e *entry, linked map[inode]string) (err error) {
	to := filepath.Join(m.to, e.path)
	if first, ok := linked[inodeOf(&e.Stat_t)]; ok && e.kind() != unix.S_IFDIR {
		return os.Link(filepath.Join(m.to, first), to)
	}
	switch kind := e.kind(); {
	case kind == unix.S_IFDIR:
		return os.Mkdir(to, 0o700) // finish gives it its mode
	case kind == unix.S_IFREG:
		err = m.copyFile(e, to)
	case kind == unix.S_IFLNK:
		err = m.copyLink(e, to)
	case kind == unix.S_IFIFO, kind == unix.S_IFSOCK, kind == unix.S_IFCHR && m.upper && e.Rdev == 0: // the last is a whiteout
		err = unix.Mknod(to, kind, 0)
	default:
		return nil // a device, which no sandbox can open
	}
	if err == nil {
		err = describe(e, to)
	}
	if err == nil && e.Nlink > 1 {
		linked[inodeOf(&e.Stat_t)] = e.path
	}
	return err
}

func (m *mirror) copyLink(e *entry, to string) error {
	link, err := m.open(e, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer link.Close()
	target, err := tree.ReadLink(int(link.Fd()), "")
	if err != nil {
		return err
	}
	return os.Symlink(target, to)
}

func (m *mirror) copyFile(e *entry, name string) (err error) {
	to, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, to.Close()) }()
	if e.blank || e.Size == 0 {
		return to.Truncate(e.Size)
	}
	from, err := m.open(e, unix.O_RDONLY)
	if foreign(e, err) {
		e.Mode &^= 0o7777 // the copy is the user's own, and must stay as closed
		return to.Truncate(e.Size)
	} else if err != nil {
		return err
	}
	defer from.Close()
	var opened unix.Stat_t
	if err := unix.Fstat(int(from.Fd()), &opened); err != nil {
		return err
	} else if opened.Mode&unix.S_IFMT != unix.S_IFREG || inodeOf(&opened) != inodeOf(&e.Stat_t) && opened.Nlink > 1 {
		return errors.New("another file has just taken its place")
	}
	if unix.IoctlFileClone(int(to.Fd()), int(from.Fd())) == nil {
		return nil
	}
	return copyData(to, from, e.Size)
}

// copyData leaves holes as they are.
func copyData(to, from *os.File, size int64) error {
	for end := int64(0); end < size; {
		start, err := from.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || start >= size {
			break
		} else if err != nil {
			return err
		}
		if end, err = from.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		_, err1 := from.Seek(start, io.SeekStart)
		_, err2 := to.Seek(start, io.SeekStart)
		_, err = io.Copy(to, io.LimitReader(from, min(end, size)-start))
		if err := errors.Join(err1, err2, err); err != nil {
			return err
		}
	}
	return to.Truncate(size)
}

// describe gives a copy the owner, the mode and the dates of its original.
func describe(e *entry, name string) error {
	if int(e.Uid) != os.Geteuid() || int(e.Gid) != os.Getegid() {
		_ = os.Lchown(name, int(e.Uid), int(e.Gid)) // an ordinary user stays the owner
	}
	if e.kind() != unix.S_IFLNK {
		if err := unix.Chmod(name, e.Mode&0o7777); err != nil {
			return err
		}
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, name, []unix.Timespec{e.Atim, e.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
}

// markOpaque notes which folders of an upper layer hide the ones below. It belongs to the last pass.
func (m *mirror) markOpaque() error {
	for _, e := range m.entries {
		if e.kind() != unix.S_IFDIR || m.have[e.path] == nil {
			continue
		}
		var value [1]byte
		_, err := unix.Lgetxattr(filepath.Join(m.from, e.path), opaqueAttribute, value[:])
		if err == nil {
			err = unix.Lsetxattr(filepath.Join(m.to, e.path), opaqueAttribute, value[:], 0)
		}
		if err != nil && !errors.Is(err, unix.ENODATA) {
			return m.fault(e, err)
		}
	}
	return nil
}

// finish closes the folders, after the last pass. It no longer needs the source.
func (m *mirror) finish() error {
	for _, e := range slices.Backward(m.entries) {
		if e.kind() == unix.S_IFDIR && m.have[e.path] != nil {
			if err := describe(e, filepath.Join(m.to, e.path)); err != nil {
				return err
			}
		}
	}
	return nil
}

// copyWhole copies what nobody is changing.
func copyWhole(from, to string, upper bool) error {
	m := &mirror{from: from, to: to, upper: upper}
	err := m.pass(context.Background(), true, nil)
	if err == nil && upper {
		err = m.markOpaque()
	}
	if err != nil {
		return err
	}
	return m.finish()
}
