package capture

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// KeptFindings returns the first finding of each file that the capture in dir has kept around findings.
func KeptFindings(dir string) (findings []uint64, _ error) {
	entries, err := os.ReadDir(filepath.Join(dir, keptFolder))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		var first uint64
		_, span, _ := strings.Cut(entry.Name(), "-")
		if _, err := fmt.Sscanf(span, "%d-", &first); err == nil && covers(entry.Name(), first) {
			findings = append(findings, first)
		}
	}
	slices.Sort(findings)
	return findings, err
}
