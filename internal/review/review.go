// Package review keeps a sandbox's changes to its workspace apart, shows them and applies them.
// The changes are the upper layer of an overlay, and hostile. No link is followed, there or in the workspace.
package review

import (
	"bufio"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/tree"
)

// The names in a sandbox's folder.
const (
	changesDir   = "review/changes"
	scratchDir   = "review/scratch"
	baselineFile = "review/baseline"
)

const version = 1

// ErrNone means that a sandbox holds no changes for review.
var ErrNone = errors.New("its files.workspace was not review, or its changes have been applied")

// baseline is the workspace as it was before the sandbox started.
type baseline struct {
	Version int
	Files   map[string]stamp
}

// Folders returns the overlay's two folders, for the sandbox whose folder is dir.
func Folders(dir string) (changes, scratch string) {
	return filepath.Join(dir, changesDir), filepath.Join(dir, scratchDir)
}

// Begin makes the Folders, and notes the state of each file in the workspace.
func Begin(dir, workspace string) error {
	if strings.HasPrefix(dir, strings.TrimSuffix(workspace, "/")+"/") {
		return errors.New("files.workspace cannot be review, as the workspace holds Zariba's state; run in a project's folder, or set ZARIBA_HOME to a folder outside it")
	}
	host, err := openRoot(workspace)
	if err != nil {
		return err
	}
	defer host.close()
	top, err := host.stamp(".")
	if err != nil {
		return err
	}
	changes, scratch := Folders(dir)
	// The overlay's top has the mode and the owner of its upper layer's.
	if err := errors.Join(os.MkdirAll(changes, 0o700), os.Mkdir(scratch, 0o700), unix.Chmod(changes, top.Mode&0o3777)); err != nil {
		return err
	}
	_ = os.Chown(changes, int(top.UID), int(top.GID)) // an ordinary user stays the owner
	before := baseline{version, map[string]stamp{".": top}}
	if err := before.note(host, "."); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(dir, baselineFile))
	if err != nil {
		return err
	}
	return errors.Join(gob.NewEncoder(file).Encode(before), file.Close())
}

// note passes over what cannot be examined. A change to that is a conflict later.
func (b *baseline) note(host root, dir string) error {
	entries, _ := host.list(dir)
	for _, e := range entries {
		if len(b.Files) >= tree.MaxEntries {
			return fmt.Errorf("files.workspace cannot be review, as the workspace has more than %d files", tree.MaxEntries)
		}
		p := path.Join(dir, e.name)
		if b.Files[p] = e.stamp; e.isDir() {
			if err := b.note(host, p); err != nil {
				return err
			}
		}
	}
	return nil
}

// Touched reports whether the sandbox whose folder is dir has written to a workspace under review.
func Touched(dir string) bool {
	changes, err := os.Open(filepath.Join(dir, changesDir))
	if err != nil {
		return false
	}
	defer changes.Close()
	names, _ := changes.Readdirnames(1) // it fails if there are none
	return len(names) > 0
}

// Review is what one sandbox has done to its workspace.
type Review struct {
	dir, workspace string
	before         baseline
	host, changes  root
}

// Open opens the changes of the sandbox whose folder is dir.
func Open(dir, workspace string) (*Review, error) {
	file, err := os.Open(filepath.Join(dir, baselineFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNone
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	r := &Review{dir: dir, workspace: workspace}
	if err := gob.NewDecoder(bufio.NewReader(file)).Decode(&r.before); err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", file.Name(), err)
	} else if r.before.Version != version {
		return nil, fmt.Errorf("%s has version %d, and this Zariba reads version %d", file.Name(), r.before.Version, version)
	}
	if r.host, err = openRoot(workspace); err != nil {
		return nil, err
	}
	if r.changes, err = openRoot(filepath.Join(dir, changesDir)); err != nil {
		r.host.close()
		return nil, err
	}
	return r, nil
}

// Close releases the review's folders.
func (r *Review) Close() {
	r.host.close()
	r.changes.close()
}

// Finish forgets the changes, once all have been applied.
func (r *Review) Finish() error {
	file := filepath.Join(r.dir, baselineFile)
	if err := os.Remove(file); err != nil {
		return err
	}
	return tree.Remove(filepath.Dir(file))
}
