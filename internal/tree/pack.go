package tree

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const maxUnsized = 16 << 20

type fileID struct{ device, inode uint64 }

type packer struct {
	out    *tar.Writer
	host   *Host
	source string
	real   string            // source, with no link on the way
	linked map[fileID]string // the first name of each file that has several
	faults faults
}

// Pack writes source to w under the name ".". A link is copied as a link.
func Pack(w io.Writer, source string, host *Host) error {
	parent, name := split(source)
	dir, at, err := host.openFolder(parent, false)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	p := &packer{out: tar.NewWriter(w), host: host, source: source, real: path.Join(at, name), linked: map[fileID]string{}}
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
	if err := p.host.judge(path.Join(p.real, as), st.Mode&unix.S_IFMT == unix.S_IFDIR, false); err != nil {
		return skip(err)
	}
	header := &tar.Header{Name: as, Mode: int64(st.Mode & 0o7777), ModTime: time.Unix(st.Mtim.Unix()), Format: tar.FormatGNU}
	switch id := (fileID{st.Dev, st.Ino}); {
	case st.Mode&unix.S_IFMT == unix.S_IFLNK:
		target, err := ReadLink(dir, name)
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
		var content io.Reader = file
		if opened.Size == 0 { // as the files in /proc say
			data, err := io.ReadAll(io.LimitReader(file, maxUnsized))
			if err != nil || len(data) == maxUnsized {
				return skip(cmp.Or(err, errors.New("it has no size, and no end")))
			}
			content, opened.Size = bytes.NewReader(data), int64(len(data))
		}
		if header.Typeflag, header.Size = tar.TypeReg, opened.Size; st.Nlink > 1 && len(p.linked) < MaxEntries {
			p.linked[id] = as
		}
		if err = p.out.WriteHeader(header); err == nil {
			if _, err = io.CopyN(p.out, content, header.Size); errors.Is(err, io.EOF) {
				err = fault(path.Join(p.source, as), errors.New("it is shorter than it was said to be"))
			}
		}
		return err
	}
	return p.out.WriteHeader(header)
}
