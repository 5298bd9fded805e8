// Package used says what a past run used, and reads those files as the sandbox saw them.
package used

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/act"
)

// maxActs bounds the different acts of a run, and with them every table here.
const maxActs = 2_000_000

// Run gathers the events of one run.
type Run struct {
	ID    string
	Start event.Run
	Began time.Time
	// Files must be set before Hash is called.
	Files *Tree
	// Acts holds when each act was first done.
	Acts map[policy.Act]time.Time
	// Made holds the names that the run made, and whether each was still there at its end.
	Made map[string]bool
	// Aliases maps each link that the run made to its target, and each new name of a file to the old.
	Aliases map[string]string
	// Sensitive holds the files that marked the sandbox, which may be hard links to those that the policy names.
	Sensitive map[string]bool
	// Findings holds the gravest of each rule.
	Findings map[string]event.Finding
	Gaps     bool

	hashes map[string]string
}

// New returns an empty Run.
func New() *Run {
	return &Run{
		Acts: map[policy.Act]time.Time{}, Made: map[string]bool{}, Aliases: map[string]string{}, Sensitive: map[string]bool{},
		Findings: map[string]event.Finding{}, hashes: map[string]string{},
	}
}

// Observe takes the next event. It keeps no reference to e.
func (r *Run) Observe(e *event.Event) error {
	if max(len(r.Acts), len(r.Made), len(r.Findings)) > maxActs {
		return fmt.Errorf("the run did over %d different things", maxActs)
	}
	for a := range act.Of(e) {
		if _, known := r.Acts[a]; !known {
			r.Acts[a] = e.Time
		}
	}
	switch f := e.File; {
	case e.Kind == event.SandboxStart && e.Run != nil:
		r.ID, r.Start, r.Began = e.Sandbox, *e.Run, e.Time
	case e.Gap != nil:
		r.Gaps = true
	case e.Finding != nil:
		if e.Finding.Severity.Rank() > r.Findings[e.Finding.Rule].Severity.Rank() {
			r.Findings[e.Finding.Rule] = *e.Finding
		}
	case f == nil || e.Verdict == event.Deny:
	case f.Sensitive:
		r.Sensitive[f.Path] = true
	case e.Kind == event.FileCreate:
		if r.Made[f.Path] = true; path.IsAbs(f.To) {
			r.Aliases[f.Path] = f.To
		} else if f.To != "" {
			r.Aliases[f.Path] = path.Dir(f.Path) + "/" + f.To
		}
	case e.Kind == event.FileRename:
		r.Made[f.To], r.Aliases[f.To] = true, f.Path
		fallthrough
	case e.Kind == event.FileDelete:
		if r.Made[f.Path] {
			r.Made[f.Path] = false
		}
	}
	return nil
}

// Program names the run in files that get committed or published. Its arguments may hold a password.
func (r *Run) Program() string {
	return plain.Command(r.Start.Command[:min(1, len(r.Start.Command))])
}

// ErrChanged means that a file is not known to be what the run used.
var ErrChanged = errors.New("it has changed since it was used")

// Hash returns the SHA-256 of a program or library as it ran. If the guard did not take it,
// it is that of the file now, provided that nothing shows a change.
func (r *Run) Hash(a policy.Act) (string, error) {
	switch a.SHA256 {
	case event.Unhashable:
		return "", errors.New("it was too large to hash, or could not be read")
	case "":
	default:
		return a.SHA256, nil
	}
	if info, err := r.Files.Lstat(a.Path); err != nil {
		return "", err
	} else if written, ok := r.Acts[policy.Act{Class: policy.ActWrite, Path: a.Path}]; info.Changed.After(r.Acts[a]) || ok && info.Share == nil && written.Before(r.Acts[a]) {
		return "", ErrChanged
	}
	return r.HashNow(a.Path)
}

// HashNow returns the SHA-256 of a file as it is.
func (r *Run) HashNow(p string) (string, error) {
	if hash := r.hashes[p]; hash != "" {
		return hash, nil
	}
	f, err := r.Files.Open(p)
	if err != nil {
		return "", err
	}
	defer f.Close()
	h := sha256.New()
	if _, err := io.Copy(h, f); err != nil {
		return "", err
	}
	r.hashes[p] = hex.EncodeToString(h.Sum(nil))
	return r.hashes[p], nil
}
