package kernel

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"reflect"
	"slices"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/fspath"
	"gvisor.dev/gvisor/pkg/sentry/fsimpl/overlay"
	gvisor "gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
	"gvisor.dev/gvisor/pkg/usermem"
)

// How an OCI layer marks a name that is removed, and a folder that hides what lay in it.
const (
	whiteoutPrefix = ".wh."
	opaqueMark     = ".wh..wh..opq"
)

// layer writes the overlay's upper half as a tar. gVisor's own export holds each file
// in memory whole, and forgets which folders hide the ones below.
type layer struct {
	*vfs.VirtualFilesystem
	ctx    context.Context
	creds  *auth.Credentials
	tar    *tar.Writer
	linked map[uint64]string // by inode, the first name of each file that has several
	buffer []byte
	survey *survey // nil for a true layer
}

func writeLayer(k *gvisor.Kernel, w io.Writer) error { return writeUpper(k, w, nil) }

func writeUpper(k *gvisor.Kernel, w io.Writer, s *survey) error {
	ctx := k.SupervisorContext()
	mounts := k.GlobalInit().Leader().GetMountNamespace()
	if mounts == nil {
		return errEnding
	}
	defer mounts.DecRef(ctx)
	root := mounts.Root(ctx)
	defer root.DecRef(ctx)
	// The overlay offers no other way to its halves.
	field := reflect.ValueOf(root.Mount().Filesystem().Impl()).Elem().FieldByName("opts")
	if !field.IsValid() || field.Type() != reflect.TypeFor[overlay.FilesystemOptions]() {
		return errors.New("the sandbox's root is not an overlay")
	}
	l := &layer{k.VFS(), ctx, auth.NewRootCredentials(k.RootUserNamespace()), tar.NewWriter(w), map[uint64]string{}, make([]byte, 256<<10), s}
	if err := l.folder((*overlay.FilesystemOptions)(field.Addr().UnsafePointer()).UpperRoot, ""); err != nil {
		return err
	}
	return l.tar.Close()
}

func (l *layer) folder(dir vfs.VirtualDentry, name string) error {
	self := &vfs.PathOperation{Root: dir, Start: dir}
	if opaque, _ := l.GetXattrAt(l.ctx, l.creds, self, &vfs.GetXattrOptions{Name: "trusted.overlay.opaque", Size: 1}); opaque == "y" {
		h := &tar.Header{Name: path.Join(name, opaqueMark)}
		if l.survey != nil {
			h = &tar.Header{Name: name, Typeflag: tar.TypeBlock}
		}
		if err := l.tar.WriteHeader(h); err != nil {
			return err
		}
	}
	children, err := namesIn(l.ctx, l.VirtualFilesystem, l.creds, dir)
	for _, child := range children {
		// A layer has no way to hold a file whose name looks like a whiteout.
		if err == nil && (l.survey != nil || !strings.HasPrefix(child, whiteoutPrefix)) {
			err = l.survey.passOver(l.entry(&vfs.PathOperation{Root: dir, Start: dir, Path: fspath.Parse(child)}, path.Join(name, child)))
		}
	}
	return err
}

// namesIn lists a folder, in order.
func namesIn(ctx context.Context, files *vfs.VirtualFilesystem, creds *auth.Credentials, dir vfs.VirtualDentry) (names []string, _ error) {
	f, err := files.OpenAt(ctx, creds, &vfs.PathOperation{Root: dir, Start: dir}, &vfs.OpenOptions{Flags: linux.O_DIRECTORY | linux.O_NOATIME})
	if err != nil {
		return nil, err
	}
	defer f.DecRef(ctx)
	err = f.IterDirents(ctx, vfs.IterDirentsCallbackFunc(func(e vfs.Dirent) error {
		if e.Name != "." && e.Name != ".." {
			names = append(names, e.Name)
		}
		return nil
	}))
	slices.Sort(names)
	return names, err
}

func (l *layer) entry(pop *vfs.PathOperation, name string) error {
	if len(name) >= linux.PATH_MAX {
		return fmt.Errorf("/%.200s…: the path is too long", name)
	}
	st, err := l.StatAt(l.ctx, l.creds, pop, &vfs.StatOptions{Mask: linux.STATX_BASIC_STATS})
	if err != nil {
		return fmt.Errorf("/%s: %w", name, err)
	}
	h := &tar.Header{Name: name, Mode: int64(st.Mode &^ linux.S_IFMT), Uid: int(st.UID), Gid: int(st.GID), ModTime: st.Mtime.ToTime(), Format: tar.FormatPAX}
	switch st.Mode & linux.S_IFMT {
	case linux.S_IFDIR:
		h.Typeflag, h.Name = tar.TypeDir, name+"/"
		dir, err := l.GetDentryAt(l.ctx, l.creds, pop, &vfs.GetDentryOptions{})
		if err != nil {
			return err
		}
		defer dir.DecRef(l.ctx)
		if err := l.tar.WriteHeader(h); err != nil {
			return err
		}
		return l.folder(dir, name)
	case linux.S_IFREG:
		if first := l.linked[st.Ino]; first != "" {
			h.Typeflag, h.Linkname = tar.TypeLink, first
			break
		}
		if st.Nlink > 1 {
			l.linked[st.Ino] = name
		}
		h.Typeflag, h.Size = tar.TypeReg, int64(st.Size)
		if l.survey.omits(h) {
			break
		}
		return l.file(pop, h)
	case linux.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = l.ReadlinkAt(l.ctx, l.creds, pop); err != nil {
			return err
		}
	case linux.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	case linux.S_IFCHR: // the workload can make no device, so this is the overlay's whiteout
		if h.Typeflag = tar.TypeChar; l.survey == nil {
			h = &tar.Header{Name: path.Join(path.Dir(name), whiteoutPrefix+path.Base(name))}
		}
	default: // a socket
		return nil
	}
	return l.tar.WriteHeader(h)
}

// maxLayerFile bounds one file of a layer, which stores holes as zeros.
const maxLayerFile = 64 << 30

func (l *layer) file(pop *vfs.PathOperation, h *tar.Header) error {
	if h.Size > maxLayerFile {
		return fmt.Errorf("/%s is larger than 64 GiB", h.Name)
	}
	f, err := l.OpenAt(l.ctx, l.creds, pop, &vfs.OpenOptions{Flags: linux.O_LARGEFILE | linux.O_NOATIME})
	if err != nil {
		return fmt.Errorf("/%s: %w", h.Name, err)
	}
	defer f.DecRef(l.ctx)
	err = l.tar.WriteHeader(h)
	for left := h.Size; left > 0 && err == nil; {
		n, readErr := f.Read(l.ctx, usermem.BytesIOSequence(l.buffer[:min(left, int64(len(l.buffer)))]), vfs.ReadOptions{})
		if n == 0 {
			return fmt.Errorf("/%s: %w", h.Name, errors.Join(io.ErrUnexpectedEOF, readErr))
		}
		_, err = l.tar.Write(l.buffer[:n])
		left -= n
	}
	return err
}
