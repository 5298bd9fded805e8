package tree

import (
	"archive/tar"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

type fileID struct{ device, inode uint64 }

type packer struct {
	out    *tar.Writer
	source string
	linked map[fileID]string // the first name of each file that has several
	faults faults
}

// Pack writes source to w under the name ".". A link is copied as a link. On the way
// to source, no link is followed that lies below any of untrusted.
func Pack(w io.Writer, source string, untrusted []string) error {
	parent, name := split(source)
	dir, err := openFolder(parent, false, untrusted)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	p := &packer{out: tar.NewWriter(w), source: source, linked: map[fileID]string{}}
	if err = p.entry(dir, name, ".", 0); err == nil {
		err = p.out.Close()
	}
	return errors.Join(append(p.faults, err)...)
}

// entry returns only an error that spoils the stream.
func (p *packer) entry(dir int, name, as string, depth int) error {
	skip := func(err error) error {
		p.faults.add(path.Join(p.source, as), err)
		return nil
	}
	var st unix.Stat_t
	if err := unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return skip(err)
	}
	header := &tar.Header{Name: as, Mode: int64(st.Mode & 0o7777), ModTime: time.Unix(st.Mtim.Unix()), Format: tar.FormatGNU}
	switch id := (fileID{st.Dev, st.Ino}); {
	case st.Mode&unix.S_IFMT == unix.S_IFLNK:
		target, err := readLink(dir, name)
		if err != nil {
			return skip(err)
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
	case st.Mode&unix.S_IFMT == unix.S_IFDIR:
		fd, err := unix.Openat(dir, name, folderFlags, 0)
		if err != nil {
			return skip(err)
		}
		folder := os.NewFile(uintptr(fd), name)
		defer folder.Close()
		names, err := folder.Readdirnames(MaxEntries)
		if err != nil && !errors.Is(err, io.EOF) {
			return skip(err)
		} else if depth >= maxDepth || len(names) >= MaxEntries {
			return skip(errors.New("the folder is too deep or too large"))
		}
		header.Typeflag = tar.TypeDir
		err = p.out.WriteHeader(header)
		for slices.Sort(names); len(names) > 0 && err == nil; names = names[1:] {
			err = p.entry(fd, names[0], path.Join(as, names[0]), depth+1)
		}
		return err
	case st.Mode&unix.S_IFMT != unix.S_IFREG:
		return skip(errors.New("a socket, a pipe or a device is not copied"))
	case p.linked[id] != "":
		header.Typeflag, header.Linkname = tar.TypeLink, p.linked[id]
	default:
		file, opened, err := openFile(dir, name, unix.O_RDONLY, 0)
		if err != nil {
			return skip(err)
		}
		defer file.Close()
		if header.Typeflag, header.Size = tar.TypeReg, opened.Size; st.Nlink > 1 && len(p.linked) < MaxEntries {
			p.linked[id] = as
		}
		if err = p.out.WriteHeader(header); err == nil {
			if _, err = io.CopyN(p.out, file, header.Size); errors.Is(err, io.EOF) {
				err = fault(path.Join(p.source, as), errors.New("it is shorter than it was said to be"))
			}
		}
		return err
	}
	return p.out.WriteHeader(header)
}
