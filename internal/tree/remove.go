package tree

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Remove is os.RemoveAll for a tree whose folders may be closed to their owner. Nobody else may be writing to it.
func Remove(dir string) error {
	if err := os.RemoveAll(dir); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	_ = filepath.WalkDir(dir, func(p string, entry fs.DirEntry, _ error) error { // what fails here fails below
		if entry != nil && entry.IsDir() {
			_ = os.Chmod(p, 0o700)
		}
		return nil
	})
	return os.RemoveAll(dir)
}
