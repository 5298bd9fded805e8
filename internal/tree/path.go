// Package tree copies a file or a folder as a tar stream, with its modes, dates and links. The other end may be
// hostile, and so may whoever can write to the folders meanwhile: every step works on a descriptor, and follows no link.
package tree

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/plain"
)

// Limits on one copy.
const (
	MaxEntries = 2_000_000
	MaxBytes   = 64 << 30
	maxDepth   = 256
	maxLinks   = 40 // on the way to the top, as in Linux
	maxFaults  = 20 // that are reported
)

const folderFlags = unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC

func fault(name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: "copy", Path: plain.Text(name), Err: err} // a line break in it must not start a message
}

// openFolder opens dir, making what is missing of it if asked, and returns its real path too.
func (h *Host) openFolder(dir string, create bool) (fd int, at string, err error) {
	if !path.IsAbs(dir) {
		cwd, err := unix.Getwd()
		if err != nil {
			return -1, "", err
		}
		dir = cwd + "/" + dir
	}
	at = "/"
	links := 0
	if fd, err = unix.Open(at, unix.O_PATH|folderFlags, 0); err != nil {
		return -1, "", err
	}
	for rest := strings.Split(dir, "/"); len(rest) > 0 && err == nil; {
		name := rest[0]
		if rest = rest[1:]; name == "" || name == "." {
			continue
		}
		next := path.Join(at, name)
		if target, linkErr := ReadLink(fd, name); linkErr == nil {
			if links++; links > maxLinks {
				err = fault(next, unix.ELOOP)
			} else if !h.trusts(next, fd, name) {
				err = fault(next, ErrUntrustedLink)
			}
			if rest = append(strings.Split(target, "/"), rest...); err != nil || !path.IsAbs(target) {
				continue
			}
			name, next = "/", "/"
		} else if create && errors.Is(linkErr, unix.ENOENT) {
			if err = h.judge(next, true, true); err == nil {
				err = unix.Mkdirat(fd, name, 0o777)
			}
			if err = fault(next, err); err != nil {
				break
			}
		}
		child, openErr := unix.Openat(fd, name, unix.O_PATH|folderFlags, 0)
		_ = unix.Close(fd) // it was only looked into
		fd, at, err = child, next, fault(next, openErr)
	}
	if err != nil {
		_ = unix.Close(fd) // likewise
		return -1, "", err
	}
	return fd, at, nil
}

// ReadLink returns the target of the link name in dir.
func ReadLink(dir int, name string) (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(dir, name, target)
	return string(target[:max(n, 0)]), err
}

// split returns the folder that holds p and the name in it. That is "." if p can only be a folder, which is then followed.
func split(p string) (dir, name string) {
	dir, name = path.Split(p)
	if name == "" || name == "." || name == ".." {
		return p, "."
	}
	return dir, name
}

// Name returns what a copy of source is called within a folder. It is "." for dir/., whose contents are copied.
func Name(source string) string {
	if name := path.Base(source); name != ".." && name != "/" {
		return name
	}
	return "."
}

// openFile opens a regular file, and does not wait if it is something else by now.
func openFile(dir int, name string, flags int, mode uint32) (*os.File, *unix.Stat_t, error) {
	fd, err := unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, mode)
	if err != nil {
		return nil, nil, err
	}
	var st unix.Stat_t
	if err = unix.Fstat(fd, &st); err == nil && st.Mode&unix.S_IFMT != unix.S_IFREG {
		err = errors.New("it is not a regular file")
	}
	if err != nil {
		return nil, nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), &st, nil
}

// faults collects what a copy has had to leave out. It goes on with the rest, as cp does.
type faults []error

func (f *faults) add(name string, err error) {
	switch {
	case err == nil || len(*f) > maxFaults:
	case len(*f) == maxFaults:
		*f = append(*f, errors.New("there are more faults"))
	default:
		*f = append(*f, fault(name, err))
	}
}
