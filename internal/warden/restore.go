package warden

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/guestinit"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/sandbox"
	"github.com/zariba-sandbox/zariba/internal/snapshot"
	"github.com/zariba-sandbox/zariba/internal/view"
)

// Parent is the snapshot that a sandbox starts from.
type Parent struct {
	*snapshot.Snapshot
	state  snapshot.State
	resume *resumption // nil if the sandbox takes only the files, for a command of its own
}

// Restore makes r a sandbox that starts from a snapshot. What r has already holds over what that says, but its
// Options may only ask for what zariba policy set and zariba allow could. The caller closes r.Image, even after an error.
func (r *Run) Restore(from *snapshot.Snapshot) (err error) {
	r.From = &Parent{Snapshot: from}
	was := &r.From.state
	if err := from.Decode(snapshot.StateFile, was); err != nil {
		return err
	}
	if len(r.Command) == 0 {
		if r.From.resume, err = r.resumable(); err != nil {
			return err
		}
		r.Command = was.Command
	}
	labels := map[string]string{}
	maps.Copy(labels, was.Labels)
	for _, key := range group.Labels { // a copy of a member is none, unless its own group says so
		delete(labels, key)
	}
	maps.Copy(labels, r.Labels)
	r.Labels, r.Workspace, r.Home, r.Task, r.TraceID = labels, was.Workspace, was.Home, cmp.Or(r.Task, was.Task), cmp.Or(r.TraceID, was.TraceID)
	if r.Replay = cmp.Or(r.Replay, was.Replay); r.Replay != "" && r.Record != "" {
		return fmt.Errorf("snapshot %s is of a replay, which has no network to record", from.Name)
	}
	if err := r.Enrol(); err != nil {
		return err
	}
	if err := r.restorePolicy(); err != nil {
		return err
	}
	if was.Image != nil {
		r.Image, err = from.OpenImage(was.Image)
	}
	return err
}

// FilesOnly is the next thing to try when the snapshot's memory cannot be resumed.
func (p *Parent) FilesOnly() string {
	return "its files still open: zariba run --from " + p.Name + " -- COMMAND"
}

type hinted struct {
	error
	hint string
}

func (h hinted) Hint() string { return h.hint }

func (r *Run) resumable() (*resumption, error) {
	from, resume := r.From, new(resumption)
	filesOnly := from.FilesOnly()
	programs, err := sandbox.FindPrograms()
	if err != nil {
		return nil, err
	}
	if build, err := programs.Build(); err != nil {
		return nil, err
	} else if k := from.Kernel; k.Build != build {
		return nil, hinted{fmt.Errorf("the memory of snapshot %s needs Zariba %s (build %s, gVisor %s, %s), and this is %s (build %s)",
			from.Name, k.Zariba, k.Build, k.GVisor, k.Arch, r.Version, build), filesOnly}
	}
	if err := from.Decode(snapshot.ResumeFile, resume); err != nil {
		return nil, err
	}
	if file := resume.HostFiles.changed(); file != "" {
		return nil, hinted{fmt.Errorf("%s has changed since snapshot %s, whose processes have it open or mapped", file, from.Name), filesOnly}
	}
	return resume, nil
}

func (r *Run) restorePolicy() (err error) {
	asked, origin := r.Options, &r.From.state.Policy
	r.Options = policy.Options{Workspace: r.Workspace, Home: r.Home, Secrets: origin.Secrets}
	if slices.ContainsFunc(asked.Secrets, func(s string) bool { return !slices.Contains(origin.Secrets, s) }) {
		return errors.New("--secret cannot be added to a snapshot, which has those of its sandbox")
	}
	if r.Hub != nil { // without a hub, the layers stay those of the snapshot
		*origin = origin.Over(asked.Central)
		if err := origin.CheckReach(); err != nil {
			return err
		}
	}
	if r.Policy, err = origin.Load(r.Options); err != nil {
		return err
	}
	if options := r.Options; asked.File != "" || asked.Package != nil && len(asked.Package.Text) > 0 {
		options.File, options.Package, options.Running = asked.File, asked.Package, r.Policy
		next, err := policy.Load(options)
		if err != nil {
			return err
		}
		if fixed := r.Policy.FixedChanges(next); len(fixed) > 0 {
			return fmt.Errorf("%s cannot differ from what snapshot %s has", strings.Join(fixed, ", "), r.From.Name)
		}
		r.Policy = next
	}
	for _, destination := range asked.Allow {
		if asked.Package != nil {
			if err := asked.Package.Reach.Allows(destination); err != nil {
				return err
			}
		}
		if r.Policy, err = r.Policy.WithAllow(destination); err != nil {
			return err
		}
	}
	return nil
}

// resuming returns nil unless the sandbox runs on from a snapshot's memory.
func (r *Run) resuming() *resumption {
	if r.From == nil {
		return nil
	}
	return r.From.resume
}

// inherit puts the snapshot's restrictions in force, before the kernel has its plan.
func (w *warden) inherit() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	err := w.loop.Inherit(w.From.state.Loop, w.From.Sandbox, "snapshot "+w.From.Name)
	if words := w.loop.State().Words; len(words) > 0 {
		w.Warn("the sandbox is " + strings.Join(words, " and ") + ", as its snapshot was; zariba release lifts that")
	}
	return err
}

// restoredView is the snapshot's view, with shares of its own.
func (w *warden) restoredView() (*view.View, error) {
	v := &w.From.state.View
	if err := v.KeepOut(w.Hosted, w.Store.Home()); err != nil {
		return nil, err
	}
	v.Warnings, v.Hidden = nil, slices.Concat(v.Hidden, w.Policy.Sources)
	slices.Sort(v.Hidden)
	if v.Hidden = slices.Compact(v.Hidden); w.Image != nil {
		v.Image = w.Image.Path
	}
	// The same build may have been installed elsewhere.
	if i := slices.IndexFunc(v.Root, func(e plan.Entry) bool { return e.Path == plan.InitPath }); i >= 0 {
		v.Root[i].Source = w.programs.Init
	} else if i := slices.IndexFunc(v.Shares, func(s plan.Share) bool { return s.Path == plan.InitPath }); i >= 0 {
		v.Shares[i].Source = w.programs.Init
	}
	return v, w.From.Redirect(&w.From.state, w.record.Dir)
}

func (w *warden) resumeKernel(p *plan.Plan, resume *resumption) error {
	for id, c := range resume.Causes {
		w.causes.Store(id, cause{c[0], c[1]})
	}
	w.lastExec.Store(resume.LastExec)
	p.Resume, p.View.Generated = w.From.Path(snapshot.MemoryFile), nil
	if err := w.From.Check(snapshot.MemoryFile); err != nil {
		return err
	}
	adopted, err := w.kernel.Adopt(resume.Kernel, resume.LastExec)
	if err == nil {
		err = w.kernel.Restore(p, resume.Kernel, "carried over from snapshot "+w.From.Name)
	}
	if err != nil {
		return err
	}
	for id, running := range adopted {
		w.api.executing.Go(func() { w.await(id, running, resume.Timeouts[id]) })
	}
	return nil
}

// await logs the end of a command that was started before the snapshot, and holds it to its timeout.
func (w *warden) await(id uint32, running *sandbox.Exec, timeout time.Duration) {
	last := &event.Event{Kind: event.ExecEnd, Reason: "the sandbox ended before the command did", Exec: &event.Exec{ID: uint64(id)}}
	stop := func() bool { return true }
	if timeout > 0 {
		w.deadlines.Store(id, time.Now().Add(timeout))
		defer w.deadlines.Delete(id)
		stop = time.AfterFunc(timeout, func() { running.Kill() }).Stop
	}
	done := make(chan struct{})
	defer close(done)
	go func() {
		select {
		case <-w.over:
			running.GiveUp()
		case <-done:
		}
	}()
	switch f, err := running.Next(); {
	case !stop():
		last.Reason, last.Exec.Status = killedForTime, new(StatusOutOfTime)
	case err != nil:
	case f.Kind == guestinit.Ended:
		last.Reason, last.Exec.Status = "", new(int(uint8(f.Value)))
	default:
		last.Reason = "it was starting or ending as the snapshot was taken"
	}
	_ = cmp.Or(w.kernel.Barrier(), w.emit(last)) // a log that fails ends the sandbox by itself
}
