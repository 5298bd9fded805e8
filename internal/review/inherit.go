package review

import (
	"encoding/gob"
	"io"
	"iter"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A sandbox that is restored from a snapshot is under review, against the workspace as its first ancestor had it.

// WriteBaseline writes what Begin would note of these files, whose paths start from the workspace.
func WriteBaseline(w io.Writer, files iter.Seq2[string, *unix.Stat_t]) error {
	before := baseline{version, map[string]stamp{}}
	for p, st := range files {
		before.Files[p] = stampOf(st)
	}
	return gob.NewEncoder(w).Encode(before)
}

// CopyBaseline writes that of the sandbox whose folder is dir.
func CopyBaseline(w io.Writer, dir string) error {
	file, err := os.Open(filepath.Join(dir, baselineFile))
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}

// Inherit takes the place of Begin, once the Folders have been made.
func Inherit(dir, baseline string) error { return os.Link(baseline, filepath.Join(dir, baselineFile)) }
