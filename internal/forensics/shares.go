package forensics

import (
	"bufio"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/tree"
)

const (
	sharesFile    = "shared-folders"
	sharesVersion = 1
)

// Shares is what a sandbox could change on the host. The log's paths come from the kernel, so nothing else is read.
type Shares struct {
	Version int
	Shares  []plan.Share // parents first
	Hidden  []string
	Rules   access.FileRules
}

// Keep stores s in the sandbox's folder dir.
func (s Shares) Keep(dir string) error {
	f, err := os.OpenFile(filepath.Join(dir, sharesFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	s.Version = sharesVersion
	w := bufio.NewWriter(f)
	return errors.Join(gob.NewEncoder(w).Encode(s), w.Flush(), f.Close())
}

type hostFiles struct {
	Shares
	rules *access.Matcher
	ended time.Time // zero while the sandbox runs
}

func openHostFiles(dir string, ended time.Time) (*hostFiles, error) {
	f, err := os.Open(filepath.Join(dir, sharesFile))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	h := &hostFiles{ended: ended}
	if err := gob.NewDecoder(f).Decode(&h.Shares); err != nil || h.Version != sharesVersion {
		return nil, fmt.Errorf("%s is damaged, or of another release", f.Name())
	}
	h.rules, err = access.Compile(h.Rules)
	return h, err
}

func within(p, dir string) bool {
	return p == dir || strings.HasPrefix(p, strings.TrimSuffix(dir, "/")+"/")
}

var errOutOfReach = errors.New("the sandbox could not change it, so it was not read")

// locate returns the host's path for one of the sandbox's.
func (h *hostFiles) locate(p string) (string, error) {
	var share plan.Share
	for _, s := range h.Shares.Shares {
		if within(p, s.Path) && len(s.Path) >= len(share.Path) {
			share = s
		}
	}
	if !share.Writable || path.Clean(p) != p || slices.ContainsFunc(h.Hidden, func(hidden string) bool { return within(p, hidden) && within(hidden, share.Path) }) {
		return "", errOutOfReach
	}
	if share.Changes != "" {
		if _, err := os.Lstat(share.Changes); err != nil {
			return "", errors.New("its change was held for review, and has been applied")
		}
		share.Source = share.Changes
	}
	return path.Join(share.Source, p[len(share.Path):]), nil
}

// open follows no link, in any part of the path.
func open(p string, flags uint64) (*os.File, *unix.Stat_t, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, p, &unix.OpenHow{Flags: flags | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, nil, err
	}
	st := new(unix.Stat_t)
	if err := unix.Fstat(fd, st); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), p), st, nil
}

// describe fills in f, and says why its contents are not kept.
func (h *hostFiles) describe(l *fileList, f *changedFile) error {
	host, err := h.locate(f.Path)
	if err != nil {
		return err
	}
	handle, st, err := open(host, unix.O_PATH)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) { // a link has taken its folder's place
		f.Type = "deleted"
		return nil
	} else if err != nil {
		return err
	}
	defer handle.Close()
	if st.Mode&unix.S_IFMT == unix.S_IFCHR && st.Rdev == 0 { // under review
		f.Type = "deleted"
		return nil
	}
	f.Type, f.Mode, f.Modified = "other", fmt.Sprintf("%04o", st.Mode&0o7777), time.Unix(st.Mtim.Unix()).UTC()
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		f.Type = "dir"
	case unix.S_IFLNK:
		f.Type = "symlink"
		f.Target, err = tree.ReadLink(int(handle.Fd()), "")
	case unix.S_IFREG:
		f.Type, f.Size = "file", st.Size
		err = h.read(l, f, host, st)
	}
	return err
}

func (h *hostFiles) read(l *fileList, f *changedFile, host string, st *unix.Stat_t) error {
	if access.EffectOf(h.rules.Match(f.Path, false)) == access.Denied {
		return errOutOfReach
	}
	// It would not be the sandbox's work, and could be anything of the user's.
	if !h.ended.IsZero() && time.Unix(st.Ctim.Unix()).After(h.ended) {
		return errors.New("it has changed since the sandbox ended")
	}
	file, now, err := open(host, unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return err
	}
	defer file.Close()
	if now.Dev != st.Dev || now.Ino != st.Ino {
		return errors.New("it was replaced while it was read")
	}
	return l.contents(f, file)
}

// addShared lists what the log says has changed in shared folders, as it is now.
func (c *collector) addShared(name string) {
	l := &fileList{collector: c}
	h, err := openHostFiles(c.dir, c.Record.End)
	if err != nil {
		c.note(name, err)
		return
	}
	c.log.changed.each(func(p string) {
		if f := (&changedFile{Path: p, Type: "unknown"}); err == nil {
			err = l.list(f, h.describe(l, f))
		}
	})
	if c.log.changed.overflowed {
		err = fmt.Errorf("more than %d paths have changed, or some lie too deep; the log has them all", maxChanged)
	}
	l.finish(name, err)
}
