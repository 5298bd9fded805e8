package budget

import (
	"os"
	"path/filepath"
	"strings"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// OfGroups describes the budgets of the groups that are up in the state folder home. Package group, which imports this one, lays them out.
func OfGroups(home string) (all []*zaribav1.Budget) {
	groups, _ := os.ReadDir(filepath.Join(home, "groups")) // there may be none
	for _, group := range groups {
		start := filepath.Join(home, "groups", group.Name(), "current")
		entries, _ := os.ReadDir(start) // it may be starting, or just have gone
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), sharePrefix) {
				b := Share{Name: "group:" + group.Name(), Dir: filepath.Join(start, entry.Name())}.Describe()
				b.Group, all = true, append(all, b)
			}
		}
	}
	return all
}
