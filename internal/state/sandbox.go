package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
)

// Sandbox is a warden's hold on its sandbox, which counts as running until Finish or the
// end of the process. Its methods are not safe for concurrent use; those of Log are.
type Sandbox struct {
	Record
	Dir string           // the sandbox's own folder, mode 0700
	Log *evidence.Writer // closed by Finish

	store  *Store
	marker *os.File // nil after Finish
}

// Create starts a sandbox, with an empty log, from the Name, Labels, Command and
// Workspace of r, and its ID if a hub has given one. It refuses a name that a running sandbox has.
func (s *Store) Create(r Record) (*Sandbox, error) {
	if r.Name != "" {
		if err := CheckName(r.Name); err != nil {
			return nil, err
		}
	}
	if err := CheckLabels(r.Labels); err != nil {
		return nil, err
	}
	id, marker, err := s.claim(r.ID, r.Name)
	if err != nil {
		return nil, fmt.Errorf("create the sandbox: %w", err)
	}
	box := &Sandbox{Dir: s.Dir(id), store: s, marker: marker, Record: Record{
		ID: id, Name: r.Name, Labels: r.Labels, Command: r.Command, Workspace: r.Workspace, ChildOf: r.ChildOf, Start: time.Now().UTC(),
	}}
	// The record comes last, so that whoever finds it finds a log too.
	if box.Log, err = evidence.Create(s.Log(id)); err == nil {
		if err = s.writeRecord(&box.Record); err != nil {
			_ = box.Log.Close() // about to be removed
		}
	}
	if err != nil {
		defer release(marker)
		return nil, errors.Join(err, os.RemoveAll(box.Dir), s.Log(id).RemoveHead(), s.removeMarker(id))
	}
	return box, nil
}

// SetCgroups records the cgroups that Sweep must remove if the warden dies. Call it
// before making them.
func (b *Sandbox) SetCgroups(paths []string) error {
	if b.marker == nil {
		return fmt.Errorf("sandbox %s has ended", b.ID)
	}
	b.Cgroups = slices.Clone(paths)
	return b.store.writeRecord(&b.Record)
}

// SetRestrictions records what restricts the sandbox now.
func (b *Sandbox) SetRestrictions(restrictions []string) error {
	if b.marker == nil || slices.Equal(restrictions, b.Restrictions) {
		return nil
	}
	b.Restrictions = restrictions
	return b.store.writeRecord(&b.Record)
}

// Finish closes the log, whose last event should be a sandbox.end, records the outcome and
// Zariba's exit status, and frees the name. It leaves to the next Sweep any cgroup that
// still exists and whatever it could not write. Further calls do nothing.
func (b *Sandbox) Finish(outcome event.End, status int) error {
	if b.marker == nil {
		return nil
	}
	defer release(b.marker)
	b.marker = nil

	logErr := b.Log.Close()
	b.Restrictions = nil
	b.End, b.Outcome, b.Status = time.Now().UTC(), outcome, &status
	if logErr != nil && outcome != event.EndFailed {
		b.Outcome, b.Status = event.EndFailed, nil // the caller did not know yet
	}
	b.Cgroups = slices.DeleteFunc(b.Cgroups, func(path string) bool {
		_, err := os.Lstat(path)
		return errors.Is(err, fs.ErrNotExist)
	})
	err := b.store.writeRecord(&b.Record)
	if err == nil && len(b.Cgroups) == 0 && !b.store.Log(b.ID).HasHead() {
		err = b.store.removeMarker(b.ID)
	}
	return errors.Join(logErr, err)
}
