package guard

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"strings"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/context"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/fspath"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/kernel/auth"
	"gvisor.dev/gvisor/pkg/sentry/vfs"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// tree names the objects of the sandbox's file systems.
//
// A name is where the file system was mounted at the start, followed by the object's path
// within it. It does not depend on the mount tree of the moment, so chroot, a private
// mount namespace or a moved mount point cannot give a file another name. This holds
// because the workload cannot mount.
type tree struct {
	*vfs.VirtualFilesystem
	creds   *auth.Credentials // root's, for the guard's own look-ups
	user    uint32            // the sandbox's own
	root    vfs.VirtualDentry
	volumes map[*vfs.Filesystem]*volume
	// overlayDevice is that of the overlay's own files; those that are still the host's have another.
	overlayDevice uint32
}

// volume is one mounted file system.
type volume struct {
	path string
	root vfs.VirtualDentry
	kind volumeKind
	// shared means that changes here are part of the user's work on the host.
	shared bool
	copies bool // it is copy-on-write
}

type volumeKind uint8

const (
	virtual volumeKind = iota // memory, devices and the kernel's own files
	overlay
	hostReadOnly
	hostWritable
)

var nowhere = new(volume)

// place is a named object, or a name that is yet to be made.
type place struct {
	path string
	*volume
}

func newTree(init *kernel.Task, shares []plan.Share) (*tree, error) {
	tr := &tree{
		VirtualFilesystem: init.Kernel().VFS(),
		creds:             auth.NewRootCredentials(init.UserNamespace()),
		user:              uint32(uidOf(init)),
		root:              init.FSContext().RootDirectory(),
		volumes:           map[*vfs.Filesystem]*volume{},
	}
	for _, v := range volumesOf(shares) {
		var err error
		v.root, err = tr.GetDentryAt(init, tr.creds, tr.below(tr.root, v.path), &vfs.GetDentryOptions{})
		if err == nil && v.root.Dentry() != v.root.Mount().Root() {
			err = errors.New("not a mount point")
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", v.path, err)
		}
		tr.volumes[v.root.Mount().Filesystem()] = v
	}
	generated, err := tr.stat(init, tr.below(tr.root, plan.CAPath))
	tr.overlayDevice = generated.DevMinor
	return tr, err
}

func volumesOf(shares []plan.Share) []*volume {
	volumes := []*volume{{path: "/", kind: overlay, copies: true}, {path: "/proc"}, {path: "/sys"}, {path: "/dev"}, {path: "/dev/pts"}, {path: "/dev/shm"}}
	for _, s := range shares {
		v := &volume{path: s.Path, kind: hostReadOnly, shared: s.Writable && !s.Private, copies: s.Changes != ""}
		if s.Writable {
			v.kind = hostWritable
		}
		volumes = append(volumes, v)
	}
	return volumes
}

// below addresses a path from start, without following a final link.
func (tr *tree) below(start vfs.VirtualDentry, p string) *vfs.PathOperation {
	return &vfs.PathOperation{Root: tr.root, Start: start, Path: fspath.Parse(p)}
}

// pinned addresses the object itself.
func pinned(vd vfs.VirtualDentry) *vfs.PathOperation {
	return &vfs.PathOperation{Root: vd, Start: vd}
}

// locate names an object. A deleted file keeps the name that it had.
func (tr *tree) locate(ctx context.Context, vd vfs.VirtualDentry) (place, error) {
	fs := vd.Mount().Filesystem()
	v := tr.volumes[fs]
	if v == nil || v.kind == virtual && vd.Mount().Root() != v.root.Dentry() {
		name, err := tr.PathnameWithDeleted(ctx, tr.root, vd)
		return place{strings.TrimSuffix(name, " (deleted)"), nowhere}, err
	}
	var b fspath.Builder
	if err := fs.Impl().PrependPath(ctx, vfs.VirtualDentry{}, vd, &b); err != nil {
		return place{}, linuxerr.EACCES
	}
	if v.path == "/" {
		b.PrependByte('/')
	} else {
		b.PrependComponent(v.path)
	}
	return place{b.String(), v}, nil
}

func (p place) child(name string) place { return place{path.Join(p.path, name), p.volume} }

// statMask asks for all that the guard ever needs to know of a file.
const statMask = linux.STATX_TYPE | linux.STATX_MODE | linux.STATX_NLINK | linux.STATX_INO | linux.STATX_SIZE | linux.STATX_MTIME | linux.STATX_CTIME

func (tr *tree) stat(ctx context.Context, pop *vfs.PathOperation) (linux.Statx, error) {
	return tr.StatAt(ctx, tr.creds, pop, &vfs.StatOptions{Mask: statMask})
}

// statOpen examines an open file without asking the host again.
func statOpen(ctx context.Context, f *vfs.FileDescription) (linux.Statx, error) {
	return f.Stat(ctx, vfs.StatOptions{Mask: statMask, Sync: linux.AT_STATX_DONT_SYNC})
}

func isType(st *linux.Statx, fileType uint16) bool { return st.Mode&linux.S_IFMT == fileType }

// fileID identifies a file within the sandbox.
type fileID struct {
	device uint32
	inode  uint64
}

func idOf(st *linux.Statx) fileID { return fileID{st.DevMinor, st.Ino} }

// list returns the entries of a folder, apart from . and .., or errTooMany past limit.
func (tr *tree) list(ctx context.Context, dir vfs.VirtualDentry, limit int) ([]vfs.Dirent, error) {
	f, err := tr.OpenAt(ctx, tr.creds, pinned(dir), &vfs.OpenOptions{Flags: linux.O_DIRECTORY})
	if err != nil {
		return nil, err
	}
	defer f.DecRef(ctx)
	// A folder that can be read but not searched would list as empty. The guard's
	// capabilities get it in, unless the folder's group is not mapped.
	st, err := f.Stat(ctx, vfs.StatOptions{Mask: linux.STATX_MODE | linux.STATX_GID})
	if err != nil || st.Mode&0o100 == 0 && st.GID == uint32(auth.OverflowGID) {
		return nil, cmp.Or[error](err, linuxerr.EACCES)
	}
	var entries []vfs.Dirent
	err = f.IterDirents(ctx, vfs.IterDirentsCallbackFunc(func(e vfs.Dirent) error {
		if e.Name != "." && e.Name != ".." {
			entries = append(entries, e)
		}
		if len(entries) > limit {
			return errTooMany
		}
		return nil
	}))
	return entries, err
}

// maxWalk bounds the entries that the guard looks through for one decision.
const maxWalk = 2_000_000

var errTooMany = fmt.Errorf("there are more than %d entries to check", maxWalk)

// walk calls visit for each entry of dir, with the state of dir. Where visit says so it
// enters the entry, a folder, with the state that visit returned. It stays on dir's mount.
// The caller holds guard.names, so that nothing is moved or shut out of its way.
func walk[S any](ctx context.Context, tr *tree, dir vfs.VirtualDentry, state S, budget *int,
	visit func(state S, entry *vfs.PathOperation, name string, isDir bool) (next S, enter bool, err error),
) error {
	entries, err := tr.list(ctx, dir, *budget)
	if err != nil {
		return tr.passOver(ctx, dir, err)
	}
	*budget -= len(entries)
	for _, e := range entries {
		pop, isDir := tr.below(dir, e.Name), e.Type == linux.DT_DIR
		if e.Type == linux.DT_UNKNOWN {
			st, err := tr.stat(ctx, pop)
			isDir = err != nil || isType(&st, linux.S_IFDIR)
		}
		next, enter, err := visit(state, pop, e.Name, isDir)
		if err == nil && enter && isDir {
			var child vfs.VirtualDentry
			if child, err = tr.GetDentryAt(ctx, tr.creds, pop, &vfs.GetDentryOptions{}); err == nil {
				if child.Mount() == dir.Mount() {
					err = walk(ctx, tr, child, next, budget, visit)
				}
				child.DecRef(ctx)
			}
		}
		if err := tr.passOver(ctx, dir, err); err != nil {
			return err
		}
	}
	return nil
}

var errLocked = errors.New("a folder's permissions keep the guard out")

// passOver returns nil if what err kept a walk from seeing in dir needs no protection:
// it has vanished, or the host keeps it shut for good. The guard has no more rights on
// the host than the user, so a folder that the workload has shut, and can open again, is an error.
func (tr *tree) passOver(ctx context.Context, dir vfs.VirtualDentry, err error) error {
	if linuxerr.Equals(linuxerr.ENOENT, err) {
		return nil
	}
	if !linuxerr.Equals(linuxerr.EACCES, err) {
		return err
	}
	st, err := tr.StatAt(ctx, tr.creds, pinned(dir), &vfs.StatOptions{Mask: linux.STATX_UID})
	if err != nil || st.UID == tr.user || tr.user == 0 {
		return errLocked
	}
	return nil
}
