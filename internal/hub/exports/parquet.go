package exports

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/export/parquet"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
)

// maxRows bounds a file. A backlog makes several.
const maxRows = 4 << 20

// folder gets each event exactly once. A file is written under a hidden name, which is then stored
// with the cursors that it has moved. Only after that does it get the name that readers look for.
type folder struct{ dir, name, release string }

func (f *folder) hidden(file string) string { return "." + f.name + "+" + file + ".pending" }

// prepare shows the file that was stored last, if it is still hidden, and removes any that was not stored.
func (f *folder) prepare(stored string) error {
	if err := os.MkdirAll(f.dir, 0o700); err != nil {
		return err
	}
	dir, err := os.Open(f.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	for _, name := range names {
		if name == f.hidden(stored) {
			err = cmp.Or(err, os.Rename(filepath.Join(f.dir, name), filepath.Join(f.dir, stored)), dir.Sync())
		} else if strings.HasPrefix(name, "."+f.name+"+") && strings.HasSuffix(name, ".pending") {
			err = cmp.Or(err, os.Remove(filepath.Join(f.dir, name)))
		}
	}
	return err
}

func (f *folder) begin() batch { return &file{folder: f} }

// file is made at its first row.
type file struct {
	*folder
	name   string
	file   *ownfile.File
	writer *parquet.Writer
	rows   int
}

func (f *file) add(it item, _ *cursor) (int, error) {
	if f.file == nil {
		dir, err := filepath.EvalSymlinks(f.dir) // the operator's own
		if err != nil {
			return 0, err
		}
		f.name = fmt.Sprintf("%s-%s-%s.parquet", f.folder.name, time.Now().UTC().Format("20060102T150405Z"), strings.ToLower(rand.Text()[:8]))
		if f.file, err = ownfile.Create(filepath.Join(dir, f.hidden(f.name))); err != nil {
			return 0, err
		}
		f.writer = parquet.NewWriter(f.file, f.release)
	}
	f.rows++
	return 1, f.writer.Write(it.origin, it.event)
}

func (f *file) full() bool { return f.rows >= maxRows }

func (f *file) close() {
	if f.file != nil {
		_ = f.file.Close() // it has been synced, or is dropped
	}
}

func (f *file) send(_ context.Context, store func(note string) error) (uint64, error) {
	dir, err := os.Open(f.dir)
	if err != nil {
		return 0, err
	}
	defer dir.Close()
	for _, step := range []func() error{f.writer.Close, f.file.Sync, f.file.Publish, dir.Sync, func() error { return store(f.name) }} {
		if err := step(); err != nil {
			return 0, err
		}
	}
	return 0, f.prepare(f.name)
}
