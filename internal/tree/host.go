package tree

import (
	"errors"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrUntrustedLink means that a path leads through a link that a sandbox may have chosen the target of.
var ErrUntrustedLink = errors.New("a link that the sandbox could have made")

// foreignDate, 2000-01-01 00:00:02 UTC, marks a link that came out of a sandbox, so that no later copy follows it.
const foreignDate = 946684802

// Host holds what the host's side of a copy must heed. It is nil on the sandbox's side, where the guard decides.
type Host struct {
	// Writable holds the folders that the sandbox can write to.
	Writable []string
	// Judge may refuse a path, which has no link in it.
	Judge func(p string, isDir, writing bool) error
}

func (h *Host) judge(p string, isDir, writing bool) error {
	if h == nil {
		return nil
	}
	return h.Judge(p, isDir, writing)
}

// trusts reports whether the link at p, which is name in dir, may be followed.
func (h *Host) trusts(p string, dir int, name string) bool {
	var st unix.Stat_t
	return h == nil || unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW) == nil && st.Mtim.Sec != foreignDate &&
		!slices.ContainsFunc(h.Writable, func(folder string) bool { return strings.HasPrefix(p, folder+"/") })
}

// MakeForeignLink makes a link for a sandbox on the host. No copy will follow it.
func MakeForeignLink(target string, dir int, name string) error {
	if err := unix.Symlinkat(target, dir, name); err != nil {
		return err
	}
	date := unix.Timespec{Sec: foreignDate}
	if err := unix.UtimesNanoAt(dir, name, []unix.Timespec{date, date}, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return errors.Join(err, unix.Unlinkat(dir, name, 0))
	}
	return nil
}
