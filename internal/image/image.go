// Package image turns a container image into one read-only file that gVisor mounts as
// the sandbox's root, and keeps those files in a cache. docs/images.md describes both.
package image

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"gvisor.dev/gvisor/pkg/erofs"
	"gvisor.dev/gvisor/pkg/safemem"
)

// maxRead bounds a file that Zariba itself reads from an image.
const maxRead = 16 << 20

// Config is how an image wants to be run.
type Config struct {
	User            string
	Env             []string
	Entrypoint, Cmd []string
	WorkingDir      string
	Labels          map[string]string `json:",omitempty"`
	Healthcheck     *Healthcheck      `json:",omitempty"`
}

// Healthcheck is Docker's HEALTHCHECK. What is zero has its default.
type Healthcheck struct {
	// Test is NONE, CMD and a command, or CMD-SHELL and a script.
	Test                                          []string      `json:",omitempty"`
	Interval, Timeout, StartPeriod, StartInterval time.Duration `json:",omitempty"`
	Retries                                       int           `json:",omitempty"`
}

// InWorkspaceLabel repeats an image's WORKDIR to say that it stands for the workspace, wherever that is.
const InWorkspaceLabel = "dev.zariba.workspace"

// Command returns what to run. As in Docker, args take the place of Cmd.
func (c *Config) Command(args []string) []string {
	if len(args) == 0 {
		args = c.Cmd
	}
	return slices.Concat(c.Entrypoint, args)
}

// Identity is what is known of an image apart from its files. Snapshots store it, so its fields keep their names.
type Identity struct {
	Reference string
	// Digest is that of the manifest or index; a Docker archive has only the configuration's.
	Digest string
	Config Config
}

// Image is an image in the cache, which keeps it until Close.
type Image struct {
	Identity
	// Path is the file system's file.
	Path string

	files *erofs.Image
}

// Close lets the cache remove the image.
func (i *Image) Close() { i.files.Close() }

// find looks a path up. If it fails, resolved is as far as it came.
func (i *Image) find(p string) (n erofs.Inode, resolved string, err error) {
	root, err := i.files.Inode(i.files.RootNid())
	parents, resolved, links := []erofs.Inode{root}, "/", 0
	for rest := strings.Split(p, "/"); len(rest) > 0 && err == nil; {
		name := rest[0]
		rest = rest[1:]
		switch name {
		case "", ".":
			continue
		case "..":
			parents, resolved = parents[:max(1, len(parents)-1)], path.Dir(resolved)
			continue
		}
		number, err := parents[len(parents)-1].Lookup(name)
		if err != nil {
			return n, resolved, fs.ErrNotExist
		}
		if n, err = i.files.Inode(number); err != nil {
			return n, resolved, err
		}
		if !n.IsSymlink() {
			parents, resolved = append(parents, n), path.Join(resolved, name)
			continue
		}
		target, err := n.Readlink()
		if links++; err != nil || links > maxLinks {
			return n, resolved, cmp.Or(err, errors.New("too many links"))
		}
		if rest = append(strings.Split(target, "/"), rest...); path.IsAbs(target) {
			parents, resolved = parents[:1], "/"
		}
	}
	return parents[len(parents)-1], resolved, err
}

// Resolve returns the path, free of links, of a file in the image.
func (i *Image) Resolve(p string) (string, error) {
	_, resolved, err := i.find(p)
	return resolved, err
}

// FirstLink returns the first symbolic link on the way to an absolute, clean path, or "".
func (i *Image) FirstLink(p string) string {
	n, err := i.files.Inode(i.files.RootNid())
	at := ""
	for name := range strings.SplitSeq(p[1:], "/") {
		var number uint64
		if err == nil {
			number, err = n.Lookup(name)
		}
		if err == nil {
			n, err = i.files.Inode(number)
		}
		if at += "/" + name; err == nil && n.IsSymlink() {
			return at
		}
	}
	return ""
}

// ReadFile returns the content of a file in the image.
func (i *Image) ReadFile(p string) ([]byte, error) {
	n, _, err := i.find(p)
	if err != nil {
		return nil, err
	}
	if !n.IsRegular() || n.Size() > maxRead {
		return nil, fmt.Errorf("the image's %s is not a regular file of at most %s", p, Size(maxRead))
	}
	data, err := n.Data()
	if err != nil {
		return nil, err
	}
	content := make([]byte, n.Size())
	_, err = safemem.CopySeq(safemem.BlockSeqOf(safemem.BlockFromSafeSlice(content)), data)
	return content, err
}

// List returns the names in a folder of the image, if there is such a folder.
func (i *Image) List(p string) (names []string) {
	if n, _, err := i.find(p); err == nil {
		_ = n.IterDirents(func(name string, _ uint8, number uint64) error { // it fails on a file
			if name != "." && name != ".." && number != 0 {
				names = append(names, name)
			}
			return nil
		})
	}
	return names
}

// Account is a user of an image.
type Account struct {
	UID, GID uint32
	Groups   []uint32
	Home     string
}

// maxGroups is Linux's limit.
const maxGroups = 65536

// Account looks up USER[:GROUP], by name or number, as Docker does. The empty user is root.
func (i *Image) Account(spec string) (Account, error) { return findAccount(spec, "image", i.ReadFile) }

// HostAccount is Account for the host's files.
func HostAccount(spec string) (Account, error) { return findAccount(spec, "host", os.ReadFile) }

func findAccount(spec, whose string, read func(string) ([]byte, error)) (Account, error) {
	user, group, _ := strings.Cut(spec, ":")
	user = cmp.Or(user, "0")
	users, err1 := table(read, "/etc/passwd", 6)
	groups, err2 := table(read, "/etc/group", 4)
	if err := errors.Join(err1, err2); err != nil {
		return Account{}, err
	}
	a, name := Account{Home: "/"}, ""
	uid, known := parseID(user)
	if row := findRow(users, user); row != nil {
		var ok bool
		uid, _ = parseID(row[2])
		a.GID, ok = parseID(row[3])
		name, a.Home, known = row[0], cmp.Or(row[5], "/"), ok
	}
	if a.UID = uid; !known {
		return a, fmt.Errorf("the %s's user %q is not in its /etc/passwd", whose, user)
	}
	if group != "" {
		if row := findRow(groups, group); row != nil {
			group = row[2]
		}
		if a.GID, known = parseID(group); !known {
			return a, fmt.Errorf("the %s's group %q is not in its /etc/group", whose, group)
		}
		return a, nil
	}
	for _, row := range groups {
		if gid, _ := parseID(row[2]); name != "" && len(a.Groups) < maxGroups && slices.Contains(strings.Split(row[3], ","), name) {
			a.Groups = append(a.Groups, gid)
		}
	}
	return a, nil
}

// table returns the sound rows of an account file.
func table(read func(string) ([]byte, error), p string, columns int) (rows [][]string, err error) {
	text, err := read(p)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	for line := range strings.Lines(string(text)) {
		if row := strings.Split(strings.TrimSpace(line), ":"); len(row) >= columns {
			if _, ok := parseID(row[2]); ok {
				rows = append(rows, row)
			}
		}
	}
	return rows, err
}

func findRow(rows [][]string, nameOrID string) []string {
	column := 0
	if _, numeric := parseID(nameOrID); numeric {
		column = 2
	}
	if at := slices.IndexFunc(rows, func(row []string) bool { return row[column] == nameOrID }); at >= 0 {
		return rows[at]
	}
	return nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id <= math.MaxInt32
}

// Size writes a number of bytes for people.
func Size(bytes int64) string {
	if bytes >= 1<<30 {
		return fmt.Sprintf("%.1f GiB", float64(bytes)/(1<<30))
	}
	return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
}
