package image

import (
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"

	"gvisor.dev/gvisor/pkg/safemem"
)

// Info describes a file of an image.
type Info struct {
	Mode     uint32 // as in stat
	UID, GID uint32
	Size     int64
	Modified time.Time
	Link     string
}

// Lstat describes what is at a clean, absolute path. It follows no link, on the way or at the end.
func (i *Image) Lstat(p string) (e Info, _ error) {
	n, err := i.files.Inode(i.files.RootNid())
	for name := range strings.FieldsFuncSeq(p, func(r rune) bool { return r == '/' }) {
		if err != nil {
			break
		}
		number, missing := n.Lookup(name)
		if missing != nil || number == 0 {
			return e, fs.ErrNotExist
		}
		n, err = i.files.Inode(number)
	}
	if err != nil {
		return e, err
	}
	e = Info{Mode: uint32(n.Mode()), UID: n.UID(), GID: n.GID(), Size: int64(n.Size()), Modified: time.Unix(int64(n.Mtime()), int64(n.MtimeNsec()))}
	if n.IsSymlink() {
		e.Link, err = n.Readlink()
	}
	return e, err
}

// Open returns the content of a regular file. It is valid until the image is closed.
func (i *Image) Open(p string) (io.ReaderAt, error) {
	n, _, err := i.find(p)
	if err != nil {
		return nil, err
	}
	if !n.IsRegular() {
		return nil, fmt.Errorf("the image's %s is not a regular file", p)
	}
	data, err := n.Data()
	return content{data}, err
}

type content struct{ safemem.BlockSeq }

func (c content) ReadAt(b []byte, offset int64) (int, error) {
	n, err := safemem.CopySeq(safemem.BlockSeqOf(safemem.BlockFromSafeSlice(b)), c.DropFirst64(uint64(offset)))
	if err == nil && int(n) < len(b) {
		err = io.EOF
	}
	return int(n), err
}
