package snapshot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// partPrefix begins the names that hold the members of a group's snapshot.
const partPrefix = "group-part."

// PartName returns the name under which owner, an id, holds a group's member.
func PartName(owner string, member int) string { return fmt.Sprint(partPrefix, owner, ".", member) }

// IsPart reports whether a name is one of PartName's.
func IsPart(name string) bool { return strings.HasPrefix(name, partPrefix) }

// Link gives a snapshot a further name. Its data stays while it has any.
func (st *Store) Link(name, further string) error {
	return st.locked(unix.LOCK_SH, func() error {
		id, err := st.idOf(name)
		if err != nil {
			return err
		}
		return os.Symlink(filepath.Join("..", dataDir, id), st.named(further))
	})
}

// RemoveParts takes away the names that owner holds.
func (st *Store) RemoveParts(owner string) error {
	names, err := os.ReadDir(filepath.Join(st.dir, namesDir))
	found := false
	for _, name := range names {
		if strings.HasPrefix(name.Name(), partPrefix+owner+".") {
			found = true
			if failed := os.Remove(st.named(name.Name())); !errors.Is(failed, fs.ErrNotExist) {
				err = errors.Join(err, failed)
			}
		}
	}
	if found {
		err = errors.Join(err, st.Collect())
	}
	return err
}

// Has reports whether a snapshot has the name.
func (st *Store) Has(name string) bool {
	_, err := st.idOf(name)
	return err == nil
}
