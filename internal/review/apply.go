package review

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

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
		err = unix.Chmod(descriptorPath(dir), perm|st.Mode&unix.S_ISGID)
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
	now, err := r.host.stamp(c.Path)
	if err != nil {
		return err
	} else if c.from.Linked { // replacing another of its names has set Changed
		now.Changed, now.Linked = c.from.Changed, true
	}
	if !c.from.same(now) {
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

// keepOwner gives an entry the owner of the one that it replaces, or else that of its folder. The sandbox has no say.
func keepOwner(c *Change, dir int, name string) {
	uid, gid := int(c.from.UID), int(c.from.GID)
	if !c.from.exists() {
		var folder unix.Stat_t
		if os.Geteuid() != 0 || unix.Fstat(dir, &folder) != nil {
			return
		}
		uid, gid = int(folder.Uid), int(folder.Gid)
	}
	if unix.Fchownat(dir, name, uid, gid, unix.AT_SYMLINK_NOFOLLOW) != nil {
		_ = unix.Fchownat(dir, name, -1, gid, unix.AT_SYMLINK_NOFOLLOW) // an ordinary user stays the owner
	}
}

const accessACL = "system.posix_acl_access"

// keepAttributes gives fd the ACL and the user's attributes of the file that it replaces.
// Without the ACL, its mask would become the rights of the file's group.
func (r *Review) keepAttributes(c *Change, fd int) error {
	if c.from.kind() != unix.S_IFREG {
		return nil
	}
	old, err := r.host.open(c.Path, unix.O_PATH)
	if err != nil {
		return err
	}
	defer old.Close()
	const maxBytes = 64 << 10 // as in Linux
	from, buffer := descriptorPath(old), make([]byte, maxBytes)
	n, err := unix.Listxattr(from, buffer)
	if errors.Is(err, unix.ENOTSUP) {
		return nil
	} else if err != nil {
		return err
	}
	_ = unix.Fremovexattr(fd, accessACL) // it has one only if its folder has handed it down
	for name := range strings.SplitSeq(string(buffer[:n]), "\x00") {
		if name == accessACL || strings.HasPrefix(name, "user.") {
			if n, err = unix.Getxattr(from, name, buffer); err == nil {
				err = unix.Fsetxattr(fd, name, buffer[:n], 0)
			}
			if err != nil {
				return fmt.Errorf("keeping its attribute %s: %w", name, err)
			}
		}
	}
	return nil
}

func descriptorPath(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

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
	return errors.Join(err, r.keepAttributes(c, fd), unix.Fchmod(fd, c.to.perm()), file.Close())
}
