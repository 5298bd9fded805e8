package forensics

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

const (
	executedDir = "executed"
	// Limits on the copies of one sandbox.
	maxCopies      = 20_000
	maxCopiesBytes = 4 << 30
)

// Copies keeps the new programs that the guard sends, which sends one at a time. It takes one call at a time.
type Copies struct {
	dir  string
	emit func(*event.Event) error

	kept  map[string]bool // by hash
	bytes uint64

	// The copy under way. Without a file, it is only hashed, and lost says why.
	sum        hash.Hash // nil between copies
	file       *os.File
	lost       error
	next, size uint64
}

// NewCopies keeps copies in the sandbox's folder dir, and tells emit of each, and of each that is lost.
func NewCopies(dir string, emit func(*event.Event) error) *Copies {
	return &Copies{dir: filepath.Join(dir, executedDir), emit: emit, kept: map[string]bool{}}
}

// Receive takes a ring.Copy. It fails only if emit does.
func (c *Copies) Receive(by *event.Process, r *ring.Record) error {
	if r.Num == 0 {
		c.begin(r.Num2)
	}
	chunk := []byte(strings.Join(r.Args, ""))
	switch {
	case r.Reason != "":
		return c.lose(r.Path, errors.New(r.Reason))
	case c.sum == nil:
		return nil
	case c.size > plan.MaxCopy || r.Num != c.next || uint64(len(chunk)) > c.size-c.next:
		return c.lose(r.Path, errors.New("the kernel sent it out of order"))
	}
	if c.sum.Write(chunk); c.lost == nil {
		_, c.lost = c.file.Write(chunk)
	}
	if c.next += uint64(len(chunk)); c.next < c.size {
		return nil
	}
	sum := hex.EncodeToString(c.sum.Sum(nil))
	if !c.kept[sum] {
		if c.lost == nil {
			c.lost = os.Rename(c.file.Name(), filepath.Join(c.dir, sum))
		}
		if c.lost != nil {
			return c.lose(r.Path, fmt.Errorf("%w; it is sha256:%s", c.lost, sum))
		}
		c.kept[sum], c.bytes = true, c.bytes+c.size
	}
	c.Close()
	return c.emit(&event.Event{Time: time.Unix(0, r.Time), Kind: event.ProcessCopy, Process: by, Reason: "sha256:" + sum + " " + r.Path})
}

func (c *Copies) begin(size uint64) {
	c.Close()
	c.sum, c.next, c.size = sha256.New(), 0, size
	if len(c.kept) == maxCopies || size > maxCopiesBytes-c.bytes {
		c.lost = fmt.Errorf("a sandbox keeps at most %d copies and %d GiB", maxCopies, maxCopiesBytes>>30)
	} else if c.lost = os.MkdirAll(c.dir, 0o700); c.lost == nil {
		if c.file, c.lost = os.CreateTemp(c.dir, ".new-*"); c.lost == nil && !hasRoom(c.file, size) {
			c.lost = errNoRoom
		}
	}
}

func (c *Copies) lose(path string, why error) error {
	c.Close()
	return c.emit(&event.Event{Time: time.Now(), Kind: event.Gap, Gap: &event.GapInfo{Source: executedDir}, Reason: fmt.Sprintf("no copy of %s was kept: %v", path, why)})
}

// Close drops the copy under way, if there is one.
func (c *Copies) Close() {
	if c.file != nil {
		_, _ = c.file.Close(), os.Remove(c.file.Name()) // it has been renamed, or is of no use
	}
	c.sum, c.file = nil, nil
}

func (c *collector) addExecuted() error {
	failed := c.log.lostCopies
	for _, sum := range slices.Sorted(maps.Keys(c.log.copies)) {
		if _, err := hex.DecodeString(sum); err == nil {
			failed.add(c.addFile(executedDir+"/"+sum, filepath.Join(c.dir, executedDir, sum)))
		}
	}
	return failed.err()
}
