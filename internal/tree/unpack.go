package tree

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNothing means that the stream ended before its first entry, as when the source is missing.
var ErrNothing = errors.New("nothing was copied")

// level is a folder that is being filled. It gets its mode and date when it is left.
type level struct {
	fd     int // -1 if it could not be made, and all below it is passed over
	name   string
	header *tar.Header // nil for a folder that is not part of the copy
}

type unpacker struct {
	in       *tar.Reader
	host     *Host
	real     string // the top, with no link on the way
	shown    string // the top, for faults
	top      string // its name in the first level
	levels   []level
	entries  int
	received int64
	faults   faults
}

// Unpack reads what Pack wrote. If destination is a folder the copy goes into it as name, and otherwise it becomes
// destination, whose missing parents are made. Nothing is written anywhere else, nor made setuid or setgid.
func Unpack(r io.Reader, destination, name string, host *Host) error {
	u := &unpacker{host: host, in: tar.NewReader(r), shown: path.Join(destination, name), top: name}
	header, err := u.in.Next()
	if errors.Is(err, io.EOF) {
		return ErrNothing
	} else if err != nil || header.Name != "." {
		return errors.Join(errMalformed, err)
	}
	parent, last := split(destination)
	dir, at, err := host.openFolder(destination, last == ".")
	if last != "." && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)) {
		u.shown, u.top = destination, last
		dir, at, err = host.openFolder(parent, true)
	}
	if err != nil {
		return err
	}
	u.real, u.levels = path.Join(at, u.top), []level{{fd: dir}}
	for err == nil {
		if err = u.entry(header); err == nil {
			header, err = u.in.Next()
		}
	}
	for len(u.levels) > 0 {
		u.leave()
	}
	if err == io.EOF { //nolint:errorlint // only the reader's own is the stream's end
		err = nil
	}
	return errors.Join(append(u.faults, err)...)
}

var errMalformed = errors.New("the stream of files is malformed")

func (u *unpacker) leave() {
	l := u.levels[len(u.levels)-1]
	if u.levels = u.levels[:len(u.levels)-1]; l.fd < 0 {
		return
	}
	if l.header != nil {
		u.faults.add(path.Join(u.shown, l.name), settle(l.fd, u.levels[len(u.levels)-1].fd, u.nameOf(l.name), l.header))
	}
	_ = unix.Close(l.fd) // nothing is written through it
}

func (u *unpacker) nameOf(entry string) string {
	if entry == "." {
		return u.top
	}
	return path.Base(entry)
}

// settle gives fd, which is name in dir, its mode and date.
func settle(fd, dir int, name string, header *tar.Header) error {
	date := unix.NsecToTimespec(header.ModTime.UnixNano())
	return errors.Join(unix.Fchmod(fd, uint32(header.Mode)&0o1777), unix.UtimesNanoAt(dir, name, []unix.Timespec{date, date}, unix.AT_SYMLINK_NOFOLLOW))
}

// entry returns only an error that ends the copy. Entries must come as Pack writes them, each folder before its contents.
func (u *unpacker) entry(header *tar.Header) error {
	u.entries++
	if u.received += header.Size; u.entries > MaxEntries || header.Size > MaxBytes || u.received > MaxBytes {
		return fmt.Errorf("a copy may have %d entries and %d GiB", MaxEntries, MaxBytes>>30)
	}
	if u.entries > 1 {
		for len(u.levels) > 1 && u.levels[len(u.levels)-1].name != path.Dir(header.Name) {
			u.leave()
		}
		if len(u.levels) == 1 || len(u.levels) > maxDepth+1 || header.Name == "." || !isLocal(header.Name) {
			return errMalformed
		}
	}
	dir, name, err := u.levels[len(u.levels)-1].fd, u.nameOf(header.Name), error(nil)
	if dir >= 0 {
		if err = u.host.judge(path.Join(u.real, header.Name), header.Typeflag == tar.TypeDir, true); err != nil {
			dir = -1
		}
	}
	switch {
	case header.Typeflag == tar.TypeDir:
		err = errors.Join(err, u.enter(dir, name, header))
	case dir < 0:
	case header.Typeflag == tar.TypeReg:
		err = u.file(dir, name, header)
	case header.Typeflag == tar.TypeSymlink && u.host != nil:
		err = replacing(dir, name, func() error { return MakeForeignLink(header.Linkname, dir, name) })
	case header.Typeflag == tar.TypeSymlink:
		err = replacing(dir, name, func() error { return unix.Symlinkat(header.Linkname, dir, name) })
	case header.Typeflag == tar.TypeLink && u.entries > 1 && isLocal(header.Linkname):
		if err = u.host.judge(path.Join(u.real, header.Linkname), false, true); err == nil {
			err = u.link(dir, name, header.Linkname)
		}
	default:
		return errMalformed
	}
	u.faults.add(path.Join(u.shown, header.Name), err)
	return nil
}

// isLocal is fs.ValidPath for a name that need not be UTF-8.
func isLocal(name string) bool { return fs.ValidPath(strings.ToValidUTF8(name, "x")) }

// replacing makes an entry in the place of anything but a folder.
func replacing(dir int, name string, create func() error) error {
	err := create()
	if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ELOOP) {
		if err = unix.Unlinkat(dir, name, 0); err == nil {
			err = create()
		}
	}
	return err
}

func (u *unpacker) enter(dir int, name string, header *tar.Header) (err error) {
	l := level{-1, header.Name, header}
	if name == "." { // its contents go into a folder that keeps its own mode
		l.header = nil
	}
	if dir >= 0 {
		if err = unix.Mkdirat(dir, name, 0o700); err == nil || errors.Is(err, unix.EEXIST) || name == "." {
			l.fd, err = unix.Openat(dir, name, folderFlags, 0)
		}
	}
	u.levels = append(u.levels, l)
	return err
}

// file writes in place, so that a file that may not be written is not replaced either. It cuts the
// file short only afterwards: in a shared folder, it may be the very one that is being read.
func (u *unpacker) file(dir int, name string, header *tar.Header) error {
	return replacing(dir, name, func() error {
		file, st, err := openFile(dir, name, unix.O_WRONLY|unix.O_CREAT, 0o600)
		if err != nil {
			return err
		}
		if st.Nlink > 1 { // its other names are to keep what they have
			return cmp.Or(file.Close(), error(unix.EEXIST))
		}
		if _, err = io.Copy(struct{ io.Writer }{file}, u.in); err == nil && st.Size > header.Size {
			err = file.Truncate(header.Size)
		}
		if err == nil {
			err = settle(int(file.Fd()), dir, name, header)
		}
		return errors.Join(err, file.Close())
	})
}

// link gives another name to an entry below the top.
func (u *unpacker) link(dir int, name, target string) error {
	parts := strings.Split(target, "/")
	from, err := unix.Openat(u.levels[1].fd, ".", unix.O_PATH|folderFlags, 0)
	for ; len(parts) > 1 && err == nil; parts = parts[1:] {
		parent := from
		from, err = unix.Openat(parent, parts[0], unix.O_PATH|folderFlags, 0)
		_ = unix.Close(parent) // it was only looked into
	}
	if err != nil {
		return err
	}
	defer unix.Close(from)
	return replacing(dir, name, func() error { return unix.Linkat(from, parts[0], dir, name, 0) })
}
