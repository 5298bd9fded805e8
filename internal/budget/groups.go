package budget

import (
	"io/fs"
	"path/filepath"
	"strings"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// OfGroups describes the budgets of the groups in the state folder home.
func OfGroups(home string) (all []*zaribav1.Budget) {
	const depth = 3 // groups/GROUP/START/budget-ID
	root := filepath.Join(home, "groups")
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error { // a group may go meanwhile
		if err != nil || !entry.IsDir() {
			return nil
		}
		parts := strings.Split(strings.TrimPrefix(path, root), "/")[1:]
		if len(parts) > 1 && strings.HasPrefix(entry.Name(), sharePrefix) {
			b := Share{Name: parts[0], Dir: path}.Describe()
			b.Group, all = true, append(all, b)
		} else if len(parts) < depth {
			return nil
		}
		return fs.SkipDir
	})
	return all
}
