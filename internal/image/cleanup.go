package image

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// shortID is how many digits of an id are shown, and are enough to name it.
const shortID = 12

// Entry describes an image in the cache.
type Entry struct {
	ID         string    `json:"id"`
	References []string  `json:"references"`
	Size       int64     `json:"size"`
	LastUsed   time.Time `json:"last_used"`
	InUse      bool      `json:"in_use"`
}

// Short returns the start of the id.
func (e Entry) Short() string { return strings.TrimPrefix(e.ID, "sha256:")[:shortID] }

// List returns the images, the last used first.
func (c *Cache) List() ([]Entry, error) {
	files, err := os.ReadDir(c.dir)
	references := map[string][]string{}
	for _, file := range files {
		if strings.HasSuffix(file.Name(), recordSuffix) {
			if r, ok := readRecord(filepath.Join(c.dir, file.Name())); ok {
				references[r.ID] = append(references[r.ID], r.Reference)
			}
		}
	}
	entries := []Entry{}
	for _, file := range files {
		id, isRoot := strings.CutSuffix("sha256:"+file.Name(), rootSuffix)
		info, err := file.Info()
		if !isRoot || !isDigest(id) || err != nil { // it has just gone
			continue
		}
		f, err := lock(c.rootPath(id), os.O_RDONLY, unix.LOCK_EX|unix.LOCK_NB)
		f.Close()
		slices.Sort(references[id])
		entries = append(entries, Entry{id, append([]string{}, references[id]...), info.Size(), info.ModTime().UTC(), errors.Is(err, unix.EWOULDBLOCK)})
	}
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Or(b.LastUsed.Compare(a.LastUsed), cmp.Compare(a.ID, b.ID)) })
	return entries, err
}

// Remove removes the image that a reference or an id names, under all its references.
func (c *Cache) Remove(text string) (Entry, error) {
	entries, err := c.List()
	if err != nil {
		return Entry{}, err
	}
	reference, _ := fullName(text) // it may be an id
	digits := strings.TrimPrefix(text, "sha256:")
	for _, e := range entries {
		if slices.Contains(e.References, reference) || len(digits) >= shortID && strings.HasPrefix(e.ID, "sha256:"+digits) {
			if err = c.remove(e); errors.Is(err, unix.EWOULDBLOCK) {
				err = fmt.Errorf("image %s is in use by a sandbox", text)
			}
			return e, err
		}
	}
	return Entry{}, fmt.Errorf("no image in the cache is called %q; 'zariba image ls' lists them", text)
}

func (c *Cache) remove(e Entry) error {
	return removeUnlocked(c.rootPath(e.ID), func() {
		for _, reference := range e.References {
			if r, _ := readRecord(c.recordPath(reference)); r.ID == e.ID {
				_ = os.Remove(c.recordPath(reference)) // without its image, a record counts for nothing
			}
		}
	})
}

func removeUnlocked(file string, first func()) error {
	f, err := lock(file, os.O_RDONLY, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer f.Close()
	first()
	return os.Remove(file)
}

// Prune removes the images that are not in use and were last started longer ago than
// age, and what killed runs left half made.
func (c *Cache) Prune(age time.Duration) (removed []Entry, err error) {
	entries, err1 := c.List()
	files, err2 := os.ReadDir(c.dir)
	errs := []error{err1, err2}
	for _, e := range entries {
		if age > 0 && time.Since(e.LastUsed) < age {
			continue
		}
		err := c.remove(e)
		if errs = append(errs, err); err == nil {
			removed = append(removed, e)
		}
	}
	for _, file := range files {
		if strings.HasSuffix(file.Name(), partSuffix) {
			errs = append(errs, removeUnlocked(filepath.Join(c.dir, file.Name()), func() {}))
		}
	}
	return removed, errors.Join(slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, unix.EWOULDBLOCK) })...)
}
