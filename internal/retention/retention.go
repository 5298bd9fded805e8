// Package retention decides which ended sandboxes may be removed, and which have to go to keep within limits.
package retention

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/state"
)

const (
	limitsFile = "retention.json"
	stampFile  = "retention.last"
	version    = 1
	// Interval is how often the stored limits are applied unasked.
	Interval = time.Hour
)

// Limits bound the sandboxes of a state folder. Zero is no limit.
type Limits struct {
	Age   time.Duration `json:"age_ns,omitempty"` // since a sandbox ended
	Bytes int64         `json:"bytes,omitempty"`  // of all of them together
}

// ParseAge reads a length of time such as 12h or 30d. It returns 0 for anything else.
func ParseAge(text string) time.Duration {
	if days, ok := strings.CutSuffix(text, "d"); ok {
		n, err := strconv.ParseUint(days, 10, 16)
		if err != nil {
			return 0
		}
		return time.Duration(n) * 24 * time.Hour
	}
	age, _ := time.ParseDuration(text) // which gives 0 on an error
	return age
}

type stored struct {
	Version int `json:"version"`
	Limits
}

// Load returns the stored limits, which are zero if there are none.
func Load(store *state.Store) (Limits, error) {
	path := filepath.Join(store.Home(), limitsFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Limits{}, nil
	} else if err != nil {
		return Limits{}, err
	}
	var s stored
	if err := json.Unmarshal(text, &s); err != nil || s.Version != version || s.Age < 0 || s.Bytes < 0 {
		return Limits{}, fmt.Errorf("%s is damaged, or of a later release; set it anew with 'zariba retention'", path)
	}
	return s.Limits, nil
}

// Save stores the limits, which are then due.
func (l Limits) Save(store *state.Store) error {
	file, err := ownfile.Create(filepath.Join(store.Home(), limitsFile))
	if err != nil {
		return err
	}
	if err = json.NewEncoder(file).Encode(stored{version, l}); err == nil {
		err = file.Publish()
	}
	return errors.Join(err, file.Close(), os.RemoveAll(filepath.Join(store.Home(), stampFile)))
}

// TakeTurn reports whether Interval has passed since it last did so.
func TakeTurn(store *state.Store) bool {
	path := filepath.Join(store.Home(), stampFile)
	if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()).Abs() < Interval {
		return false
	}
	return os.WriteFile(path, nil, 0o600) == nil
}

// Candidate is a sandbox that is past the limits.
type Candidate struct {
	*state.Record
	Bytes int64
}

// Apply offers remove each ended sandbox that is past the limits, the one that ended first first.
// One that remove leaves still counts towards the size. It returns the size of all that stay.
func (l Limits) Apply(store *state.Store, now time.Time, remove func(Candidate) (removed bool)) (total int64, _ error) {
	records, err := store.List()
	var ended []Candidate
	for _, r := range records {
		c := Candidate{r, SizeOf(store.Dir(r.ID))}
		total += c.Bytes
		if running, err := store.Running(r.ID); !running && err == nil {
			ended = append(ended, c)
		}
	}
	slices.SortStableFunc(ended, func(a, b Candidate) int { return a.ended().Compare(b.ended()) })
	for _, c := range ended {
		if (l.Age > 0 && now.Sub(c.ended()) > l.Age || l.Bytes > 0 && total > l.Bytes) && remove(c) {
			total -= c.Bytes
		}
	}
	return total, err
}

func (c Candidate) ended() time.Time {
	if c.End.IsZero() {
		return c.Start
	}
	return c.End
}

// SizeOf counts the room on the disk of all that it can see.
func SizeOf(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, _ error) error {
		if entry != nil {
			if info, err := entry.Info(); err == nil {
				bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
			}
		}
		return nil
	})
	return bytes
}
