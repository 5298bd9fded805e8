package used

import (
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/tree"
)

// maxListed bounds the names that are taken from one folder.
const maxListed = 1 << 20

var errNotRegular = errors.New("it is not a regular file")

// openPlain opens a path of the host one name at a time, and refuses any link.
func openPlain(p string, flags int) (int, error) {
	const passing = unix.O_PATH | unix.O_DIRECTORY
	names := strings.Split(path.Clean(p), "/")
	names[0] = "/"
	fd := unix.AT_FDCWD
	for i, name := range names {
		how := passing
		if i == len(names)-1 {
			how = flags
		}
		next, err := unix.Openat(fd, name, how|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if fd != unix.AT_FDCWD {
			_ = unix.Close(fd) // only a handle
		}
		if fd = next; err != nil {
			return -1, err
		}
	}
	return fd, nil
}

func lstatHost(p string) (Info, error) {
	fd, err := openPlain(p, unix.O_PATH)
	if err != nil {
		return Info{}, err
	}
	defer func() { _ = unix.Close(fd) }() // only a handle
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		return Info{}, err
	}
	info := Info{
		Info:    image.Info{Mode: st.Mode, UID: st.Uid, GID: st.Gid, Size: st.Size, Modified: time.Unix(st.Mtim.Unix())},
		Changed: time.Unix(st.Ctim.Unix()), Links: uint64(st.Nlink), source: p, //nolint:unconvert // its type differs on arm64
	}
	if info.Is(unix.S_IFLNK) {
		info.Link, err = tree.ReadLink(fd, "")
	}
	return info, err
}

func openHost(p string) (*File, error) {
	fd, err := openPlain(p, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), p)
	info, err := f.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = errNotRegular
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &File{io.NewSectionReader(f, 0, info.Size()), f.Close}, nil
}

func listHost(p string) []string {
	fd, err := openPlain(p, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(fd), p)
	defer f.Close()
	names, _ := f.Readdirnames(maxListed) // an empty folder is an error too
	return names
}
