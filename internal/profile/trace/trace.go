// Package trace keeps what a run used that its log does not tell: how its files were laid out,
// and the paths that it looked up. Like a sandbox's record, it is not signed and is no evidence.
package trace

import (
	"bufio"
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// The file holds the header, a Layout as a gob, and then entries: a tag, a path and a NUL.
const (
	fileName = "trace"
	header   = "zariba trace 1\n"

	tagFollow   = 'f'
	tagNoFollow = 'n'
	tagEnd      = '.' // no path outside the shares is missing
	tagEndAll   = '!' // nor any within them

	// maxBytes bounds the paths within the shares, and again those outside, so that a walk
	// through a large workspace cannot crowd out the system's.
	maxBytes = 32 << 20
)

// Layout says where a sandbox's files came from. It holds no secret, and nothing of the sandbox's CA.
type Layout struct {
	Root   []plan.Entry
	Shares []plan.Share
	Hidden []string
	// Generated lists the files that Zariba put in. Only those with no tie to the run have their Data.
	Generated        []plan.File
	Files, Sensitive access.FileRules
	Home, Dir        string
	Env              []string // the part that says where programs are
	UID, GID         uint32
	// Image is the file of the image, if there was one, and Config how that is run.
	Image  string
	Config image.Config
}

// Writer writes a trace. Close comes after the last Lookup.
type Writer struct {
	path  string
	begun chan struct{} // closed once the fields below are Lookup's
	used  atomic.Bool

	file           *os.File
	out            *bufio.Writer
	err            error
	shared, system int // bytes
}

// NewWriter prepares a trace in a sandbox's folder.
func NewWriter(dir string) *Writer {
	return &Writer{path: filepath.Join(dir, fileName), begun: make(chan struct{})}
}

// Begin writes the layout, without holding up the start.
func (w *Writer) Begin(l *Layout) {
	w.used.Store(true)
	go func() {
		defer close(w.begun)
		if w.file, w.err = os.OpenFile(w.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); w.err == nil {
			w.out = bufio.NewWriterSize(w.file, 32<<10)
			_, _ = w.out.WriteString(header) // Flush repeats an error
			w.err = errors.Join(gob.NewEncoder(w.out).Encode(l), w.out.Flush())
		}
	}()
}

// Lookup adds a path, which follow says was followed through a final link. One call at a time.
func (w *Writer) Lookup(path string, shared, follow bool) {
	if !w.used.Load() {
		return
	}
	<-w.begun
	size, tag := &w.system, byte(tagNoFollow)
	if shared {
		size = &w.shared
	}
	if follow {
		tag = tagFollow
	}
	if *size += len(path) + 2; *size <= maxBytes && w.err == nil {
		_, _ = w.out.Write(append(append(append(w.out.AvailableBuffer(), tag), path...), 0)) // Flush repeats an error
	}
}

// Close ends the trace.
func (w *Writer) Close() error {
	if !w.used.Load() {
		return nil
	}
	if <-w.begun; w.file == nil {
		return w.err
	}
	if end := []byte{tagEndAll, 0}; w.system <= maxBytes {
		if w.shared > maxBytes {
			end[0] = tagEnd
		}
		_, _ = w.out.Write(end) // Flush repeats an error
	}
	return errors.Join(w.err, w.out.Flush(), w.file.Close())
}

// Trace is what was written.
type Trace struct {
	Layout
	// Lookups maps each path, as it was spelt, to whether a final link was followed.
	Lookups map[string]bool
	// HasSystem says that Lookups has all paths outside the shares, and HasShared all within them too.
	HasSystem, HasShared bool
}

// Read reads the trace in a sandbox's folder.
func Read(dir string) (*Trace, error) {
	f, err := os.Open(filepath.Join(dir, fileName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("it has no trace of its files: it never started, or an earlier release of Zariba ran it")
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, 4*maxBytes))
	if err != nil {
		return nil, err
	}
	t, err := parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Name(), err)
	}
	return t, nil
}

func parse(data []byte) (*Trace, error) {
	data, ok := bytes.CutPrefix(data, []byte(header))
	if !ok {
		return nil, errors.New("it is no trace of a version that this Zariba reads")
	}
	t, in := &Trace{Lookups: map[string]bool{}}, bytes.NewBuffer(data)
	if err := gob.NewDecoder(in).Decode(&t.Layout); err != nil {
		return nil, fmt.Errorf("it is damaged: %w", err)
	}
	for entry, rest, ok := bytes.Cut(in.Bytes(), []byte{0}); ok; entry, rest, ok = bytes.Cut(rest, []byte{0}) {
		if len(entry) == 1 && len(rest) == 0 {
			t.HasSystem, t.HasShared = entry[0] == tagEnd || entry[0] == tagEndAll, entry[0] == tagEndAll
		} else if len(entry) > 1 && entry[1] == '/' {
			p := string(entry[1:])
			t.Lookups[p] = t.Lookups[p] || entry[0] == tagFollow
		}
	}
	return t, nil
}
