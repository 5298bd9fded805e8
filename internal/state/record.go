package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

const (
	recordFile     = "record.json"
	recordVersion  = 1
	maxRecordBytes = 16 << 20 // the longest command line, escaped
)

var errNewerRecord = errors.New("a later release of Zariba wrote it")

// Record describes a sandbox. It is an index for finding one, and is not signed:
// the log is the evidence.
type Record struct {
	Version   int               `json:"version"`
	ID        string            `json:"id"`
	Name      string            `json:"name,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	Command   []string          `json:"command,omitempty"`
	Workspace string            `json:"workspace,omitempty"`
	ChildOf   string            `json:"child_of,omitempty"` // the id of the sandbox that has asked for it
	Start     time.Time         `json:"start"`
	// End, Outcome and Status are zero until the sandbox ends. A lost warden leaves no Status.
	End     time.Time `json:"end,omitzero"`
	Outcome event.End `json:"outcome,omitempty"`
	Status  *int      `json:"status,omitempty"`
	// Restrictions names what holds while it runs: sensitive, blocked, isolated, frozen or paused.
	Restrictions []string `json:"restrictions,omitempty"`

	// Cgroups lists what is left on the host if the warden dies.
	Cgroups []string `json:"cgroups,omitempty"`

	// Err says why the record could not be read. Only ID and a guess at Start are then set.
	Err error `json:"-"`
}

// Matches reports whether the sandbox has every label in selector.
func (r *Record) Matches(selector map[string]string) bool {
	for key, want := range selector {
		if value, ok := r.Labels[key]; !ok || value != want {
			return false
		}
	}
	return true
}

func (s *Store) readRecord(id string) (*Record, error) {
	f, err := os.OpenFile(filepath.Join(s.Dir(id), recordFile), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	var r Record
	text, err := io.ReadAll(io.LimitReader(f, maxRecordBytes))
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	switch {
	case r.Version > recordVersion:
		err = errNewerRecord
	case err == nil && (r.Version < 1 || r.ID != id):
		err = errors.New("it is not this sandbox's record")
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", f.Name(), err)
	}
	return &r, nil
}

// writeRecord replaces the record in one step. It does not wait for the disk: after a
// power cut, Sweep makes a lost record anew.
func (s *Store) writeRecord(r *Record) error {
	r.Version = recordVersion
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	path := filepath.Join(s.Dir(r.ID), recordFile)
	if err = os.WriteFile(path+".new", append(text, '\n'), 0o600); err == nil {
		err = os.Rename(path+".new", path)
	}
	if err != nil {
		_ = os.Remove(path + ".new")
		return fmt.Errorf("write the sandbox's record: %w", err)
	}
	return nil
}
