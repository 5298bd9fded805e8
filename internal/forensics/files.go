package forensics

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// Limits on one list of changed files.
const (
	maxKeptFile  = 256 << 20
	maxKeptBytes = 4 << 30
	maxKeptFiles = 100_000
	// maxReadBytes bounds what is hashed. It counts holes, which cost the workload nothing.
	maxReadBytes = 16 << 30
	maxListBytes = 256 << 20
)

var errListFull = fmt.Errorf("the list is cut off at %d MiB", maxListBytes>>20)

// changedFile is a line of a list of changed files.
type changedFile struct {
	Path      string    `json:"path"`
	PathBytes []byte    `json:"path_base64,omitempty"` // if Path is not UTF-8
	Type      string    `json:"type"`                  // file, dir, symlink, link, other, deleted, emptied or unknown
	Mode      string    `json:"mode,omitempty"`
	Modified  time.Time `json:"modified,omitzero"`
	Size      int64     `json:"size,omitempty"`
	Target    string    `json:"target,omitempty"`
	SHA256    string    `json:"sha256,omitempty"`
	NotKept   string    `json:"not_kept,omitempty"` // why its contents are not under files/
}

// fileList writes one list, and the contents that go with it.
type fileList struct {
	*collector
	lines      bytes.Buffer
	failed     tally
	kept, read int64
	files      int
}

// contents hashes a file and, within the limits, keeps it.
func (l *fileList) contents(f *changedFile, r io.Reader) error {
	if f.Size > maxReadBytes-l.read {
		return fmt.Errorf("more than %d GiB would have to be read", maxReadBytes>>30)
	}
	l.read += f.Size
	sum := sha256.New()
	r = io.TeeReader(io.LimitReader(r, f.Size), sum)
	var notKept error
	switch {
	case f.Size > maxKeptFile:
		notKept = fmt.Errorf("it is larger than %d MiB", maxKeptFile>>20)
	case l.files == maxKeptFiles || f.Size > maxKeptBytes-l.kept:
		notKept = fmt.Errorf("at most %d files and %d GiB are kept", maxKeptFiles, maxKeptBytes>>30)
	default:
		l.files, l.kept = l.files+1, l.kept+f.Size
		if f.SHA256, notKept = l.AddByHash("files", l.copying(r)); notKept == nil {
			return nil
		}
	}
	if _, err := io.Copy(io.Discard, r); err != nil {
		f.SHA256 = ""
		return err
	}
	f.SHA256 = hex.EncodeToString(sum.Sum(nil))
	return notKept
}

func (l *fileList) list(f *changedFile, notKept error) error {
	if l.lines.Len() > maxListBytes {
		return errListFull
	}
	if notKept != nil {
		f.NotKept = notKept.Error()
		l.failed.add(fmt.Errorf("%s: %w", f.Path, notKept))
	}
	if !utf8.ValidString(f.Path) {
		f.PathBytes = []byte(f.Path)
	}
	if year := f.Modified.Year(); year < 1 || year > 9999 { // JSON has no way to write it
		f.Modified = time.Time{}
	}
	return json.NewEncoder(&l.lines).Encode(f)
}

// finish adds the list, also after the error that cut it short.
func (l *fileList) finish(name string, cut error) {
	l.note(name, cut)
	l.note(name, l.failed.err())
	l.note(name, l.Add(name, holding(l.lines.Bytes())))
}

// readLayer lists the answer to plan.Changes, but for the files that are as Zariba generated them.
func (l *fileList) readLayer(r io.Reader, files []plan.File) error {
	generated := map[string]plan.File{}
	for _, f := range files {
		generated[f.Path] = f
	}
	layer := tar.NewReader(r)
	for {
		h, err := layer.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) { // names are only listed
			return err
		}
		f := &changedFile{Path: path.Clean("/" + h.Name), Type: "other", Mode: fmt.Sprintf("%04o", h.Mode&0o7777), Modified: h.ModTime.UTC()}
		var notKept error
		was, ours := generated[f.Path]
		switch omitted := h.PAXRecords[plan.OmittedSize]; {
		case h.Typeflag == tar.TypeBlock:
			f, ours = &changedFile{Path: f.Path, Type: "emptied"}, false
		case h.Typeflag == tar.TypeChar:
			f = &changedFile{Path: f.Path, Type: "deleted"}
			ours = f.Path == plan.TmpKeeper
		case omitted != "":
			f.Size, _ = strconv.ParseInt(omitted, 10, 64) // or it has none
			f.Type, ours, notKept = "file", false, errors.New("there is no room to read a file of its size")
		case h.Typeflag == tar.TypeReg:
			f.Type, f.Size = "file", h.Size
			var start []byte
			if ours = ours && h.Size == int64(len(was.Data)); ours {
				start, err = io.ReadAll(layer)
				ours = err == nil && bytes.Equal(start, was.Data)
			}
			if !ours {
				notKept = l.contents(f, io.MultiReader(bytes.NewReader(start), layer))
			}
		case h.Typeflag == tar.TypeDir:
			f.Type, ours = "dir", false
		case h.Typeflag == tar.TypeSymlink:
			f.Type, f.Target, ours = "symlink", h.Linkname, ours && h.Linkname == was.Link
		case h.Typeflag == tar.TypeLink:
			f.Type, f.Target, ours = "link", "/"+h.Linkname, false
		default:
			ours = false
		}
		if !ours {
			if err := l.list(f, notKept); err != nil {
				return err
			}
		}
	}
}
