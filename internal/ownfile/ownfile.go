// Package ownfile creates files that only their owner can read, at paths where a
// sandbox may have left links.
package ownfile

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// File is a new file of mode 0600, which has no name until Publish, so that a killed
// program leaves nothing behind. Where the file system cannot do that, it has a temporary one.
type File struct {
	*os.File
	dir        *os.File
	temp, name string
	unnamed    bool
}

// Create starts a file that is to take the place of path. It refuses a path that names
// anything but a regular file or that leads through a symbolic link. Links in the root
// folder and in the name of the current folder are the user's own, and are followed.
func Create(path string) (*File, error) {
	folder, name := filepath.Split(path)
	if name == "" || name == "." || name == ".." {
		return nil, fmt.Errorf("%q is not the name of a file", path)
	}
	dir, err := openFolder(folder)
	if err != nil {
		return nil, fmt.Errorf("cannot create %s: %w", path, err)
	}
	f := &File{dir: dir, temp: ".zariba-" + rand.Text(), name: name}
	var fd int
	switch kind(dir, name) {
	case 0, unix.S_IFREG:
		fd, err = unix.Openat(int(dir.Fd()), ".", unix.O_WRONLY|unix.O_TMPFILE|unix.O_CLOEXEC, 0o600)
		if f.unnamed = err == nil; !f.unnamed {
			fd, err = unix.Openat(int(dir.Fd()), f.temp, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		}
	case unix.S_IFLNK:
		err = linkError(name)
	default:
		err = errors.New("it exists and is not a regular file")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("cannot create %s: %w", path, err), dir.Close())
	}
	f.File = os.NewFile(uintptr(fd), path)
	return f, nil
}

// MakeFolder makes a folder of mode 0700, unless it is there. Its path is checked as in Create.
func MakeFolder(path string) error {
	parent, name := filepath.Split(strings.TrimRight(path, "/"))
	dir, err := openFolder(parent)
	if err == nil {
		if err = unix.Mkdirat(int(dir.Fd()), cmp.Or(name, "."), 0o700); errors.Is(err, unix.EEXIST) {
			err = nil
		}
		_ = dir.Close() // only a handle
	}
	if err == nil {
		dir, err = openFolder(path)
	}
	if err != nil {
		return fmt.Errorf("cannot create the folder %s: %w", path, err)
	}
	return dir.Close()
}

func linkError(name string) error {
	return fmt.Errorf("%s is a symbolic link, which a sandbox may have made; give the real path", name)
}

// kind returns the type bits of an entry, or 0 if there is none.
func kind(dir *os.File, name string) uint32 {
	var stat unix.Stat_t
	if unix.Fstatat(int(dir.Fd()), name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil {
		return 0
	}
	return stat.Mode & unix.S_IFMT
}

func openFolder(path string) (*os.File, error) {
	if cwd, err := os.Getwd(); err == nil {
		path = strings.TrimPrefix(path, cwd+"/")
	}
	start := "."
	if filepath.IsAbs(path) {
		start, path, _ = strings.Cut(strings.TrimLeft(path, "/"), "/")
		start = "/" + start
	}
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC
	dir, err := os.OpenFile(start, flags, 0)
	if err != nil {
		return nil, err
	}
	for name := range strings.SplitSeq(path, "/") {
		if name == "" {
			continue
		}
		fd, err := unix.Openat(int(dir.Fd()), name, flags|unix.O_NOFOLLOW, 0)
		if err != nil {
			if err = fmt.Errorf("%s: %w", name, err); kind(dir, name) == unix.S_IFLNK {
				err = linkError(name)
			}
			return nil, errors.Join(err, dir.Close())
		}
		_ = dir.Close() // only a handle
		dir = os.NewFile(uintptr(fd), name)
	}
	return dir, nil
}

// Publish gives the file its name, replacing whatever had it. The file stays open.
func (f *File) Publish() error {
	if f.unnamed {
		if err := unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", f.Fd()), int(f.dir.Fd()), f.temp, unix.AT_SYMLINK_FOLLOW); err != nil {
			return fmt.Errorf("cannot create %s: %w", f.Name(), err)
		}
		f.unnamed = false
	}
	if err := unix.Renameat(int(f.dir.Fd()), f.temp, int(f.dir.Fd()), f.name); err != nil {
		return fmt.Errorf("cannot create %s: %w", f.Name(), err)
	}
	f.temp = ""
	return nil
}

// Close closes the file, and removes it unless it was published.
func (f *File) Close() error {
	var err error
	if f.temp != "" && !f.unnamed {
		err = unix.Unlinkat(int(f.dir.Fd()), f.temp, 0)
		f.temp = ""
	}
	return errors.Join(err, f.File.Close(), f.dir.Close())
}
