package review

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/tree"
)

// ErrConflict means that a change would overwrite one that was made on the host.
var ErrConflict = errors.New("it has changed on the host since the sandbox started")

// Apply makes the changes in the workspace, or none if one is a conflict. It stops at the first that fails and
// returns how many it has made; the rest can be applied later. The sandbox must have ended.
func (r *Review) Apply(changes []Change) (made int, err error) {
	if i := slices.IndexFunc(changes, func(c Change) bool { return c.Conflict }); i >= 0 {
		return 0, fmt.Errorf("%s: %w", changes[i].Path, ErrConflict)
	}
	for ; made < len(changes); made++ {
		c := &changes[made]
		if err = r.host.at(c.Path, func(dir int, name string) error { return r.apply(c, dir, name) }); err != nil {
			err = fmt.Errorf("%s: %w", c.Path, err)
			break
		}
	}
	// A folder gets its mode last, as that may keep its owner out.
	for _, c := range slices.Backward(changes[:made]) {
		if c.to.isDir() {
			err = errors.Join(err, r.setFolderMode(c.Path, c.to.perm()))
		}
	}
	// The changes are forgotten next, so they must be on the disk.
	top, syncErr := r.host.open(".", unix.O_DIRECTORY)
	if syncErr == nil {
		syncErr = errors.Join(unix.Syncfs(int(top.Fd())), top.Close())
	}
	return made, errors.Join(err, syncErr)
}

// setFolderMode keeps the setgid that a folder has, or has inherited.
func (r *Review) setFolderMode(p string, perm uint32) error {
	dir, err := r.host.open(p, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close()
	var st unix.Stat_t
	if err = unix.Fstat(int(dir.Fd()), &st); err == nil {
		err = unix.Chmod(fmt.Sprintf("/proc/self/fd/%d", dir.Fd()), perm|st.Mode&unix.S_ISGID)
	}
	return fault(p, err)
}

// apply puts a new file beside the old one first, so that the name always has one of the two, whole.
func (r *Review) apply(c *Change, dir int, name string) (err error) {
	temporary := ""
	if c.to.exists() && !c.to.isDir() {
		temporary = ".zariba-" + rand.Text()
		defer func() { _ = unix.Unlinkat(dir, temporary, 0) }() // it is gone unless something failed
		if err := r.copyTo(c, dir, temporary); err != nil {
			return err
		}
	}
	if now, err := r.host.stamp(c.Path); err != nil {
		return err
	} else if !c.from.same(now) {
		return ErrConflict
	}
	switch {
	case c.from.isDir() && c.to.isDir():
		return r.setFolderMode(c.Path, c.to.perm()|0o700)
	case c.from.isDir():
		err = unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
	case c.from.exists() && temporary == "":
		err = unix.Unlinkat(dir, name, 0)
	}
	switch {
	case err != nil || !c.to.exists():
		return err
	case c.to.isDir():
		if err = unix.Mkdirat(dir, name, 0o700); err == nil {
			keepOwner(c, dir, name)
		}
		return err
	}
	return unix.Renameat(dir, temporary, dir, name)
}

func keepOwner(c *Change, dir int, name string) {
	_ = unix.Fchownat(dir, name, int(c.to.UID), int(c.to.GID), unix.AT_SYMLINK_NOFOLLOW) // an ordinary user stays the owner
}

func (r *Review) copyTo(c *Change, dir int, name string) error {
	if c.to.kind() == unix.S_IFLNK {
		target, err := r.changes.readLink(c.Path)
		if err == nil {
			err = tree.MakeForeignLink(target, dir, name)
		}
		keepOwner(c, dir, name)
		return err
	}
	source, err := r.changes.read(c.Path)
	if err != nil {
		return err
	}
	defer source.Close()
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), c.Path)
	_, err = io.Copy(file, source)
	keepOwner(c, dir, name)
	// Its date is now, so that a build on the host sees that it is new.
	return errors.Join(err, unix.Fchmod(fd, c.to.perm()), file.Close())
}
