package cli

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// localSite is this machine's state folder.
type localSite struct{ store *state.Store }

func (s localSite) find(_ context.Context, name string) (target, error) {
	record, err := s.store.Find(name)
	if err != nil {
		return nil, err
	}
	return s.target(record)
}

func (s localSite) list(_ context.Context, labels map[string]string) (targets []target, _ error) {
	records, err := s.store.List()
	for _, r := range records {
		if r.Matches(labels) {
			t, err := s.target(r)
			if err != nil {
				return nil, err
			}
			targets = append(targets, t)
		}
	}
	return targets, err
}

func (s localSite) target(r *state.Record) (*localTarget, error) {
	t := &localTarget{Folder: download.Folder{Store: s.store, ID: r.ID}}
	if r.Err != nil {
		t.found = listing{Record: r, State: "unreadable", Error: r.Err.Error()}
		return t, nil
	}
	if r.Outcome == "" {
		if running, err := t.Running(); running || err != nil {
			t.found = runningListing(r)
			return t, err
		}
		if ended, err := s.store.Find(r.ID); err == nil { // since it was read
			r = ended
		}
	}
	t.found = listing{Record: r, State: cmp.Or(string(r.Outcome), "warden-lost")}
	return t, nil
}

func (s localSite) questions(ctx context.Context) ([]question, error) {
	targets, err := s.list(ctx, nil)
	if err != nil {
		return nil, err
	}
	found := make([][]question, len(targets))
	err = forEach(targets, maxCalling, func(i int, t target) (err error) {
		found[i], err = questionsOf(ctx, t)
		return err
	})
	return slices.Concat(found...), err
}

// localTarget is a sandbox in this machine's state folder.
type localTarget struct {
	download.Folder
	found listing
}

func (t *localTarget) row() listing                  { return t.found }
func (t *localTarget) folder() (*state.Store, error) { return t.Store, nil }

func (t *localTarget) call(ctx context.Context, call func(context.Context, wardenClient) error) error {
	dir := t.Store.Dir(t.ID)
	ctx, cancel := withPatience(ctx, dir, wardenTimeout)
	defer cancel()
	return callWarden(ctx, t.ID, client.Local(dir), 10*time.Millisecond, func(error) (bool, error) { return t.Running() }, call)
}

func (t *localTarget) awaitEnd(ctx context.Context, limit time.Duration) error {
	ctx, cancel := withPatience(ctx, t.Store.Dir(t.ID), limit)
	defer cancel()
	running, err := t.Running()
	for ; running && ctx.Err() == nil; running, err = t.Running() {
		time.Sleep(5 * time.Millisecond)
	}
	if running {
		return notEnded(t.ID)
	}
	return err
}

func (t *localTarget) mayRemove(allowed removal) error {
	if running, _ := t.Running(); running { // it may have ended, with a finding, by the time that Remove looks
		return state.StillRunning(t.ID)
	}
	return allowed.check(t.Store, t.found.Record)
}

func (t *localTarget) remove(_ context.Context, allowed removal) error {
	if err := t.mayRemove(allowed); err != nil {
		return err
	}
	return t.Store.Remove(t.ID)
}

func (t *localTarget) snapshot(ctx context.Context, request *zaribav1.SnapshotRequest) (*zaribav1.SnapshotResponse, string, error) {
	saved, err := snapshotByWarden(ctx, t, request)
	return saved, "", err
}

func (t *localTarget) log(_ context.Context, key ed25519.PublicKey) (_ logSource, _ ed25519.PublicKey, err error) {
	if key == nil {
		key, err = evidence.HostKey(t.Store.Log(t.ID).Keys)
	}
	return &localLog{t.Folder, key}, key, err
}

func (t *localTarget) evidence(ctx context.Context, to *bundleFile, resume bool) (*zaribav1.EvidenceSummary, error) {
	h := download.Handover{By: caller(), To: to.name}
	h.Failure = t.call(ctx, func(limited context.Context, warden wardenClient) error {
		// Memory can take longer than a call is given, but a suspended warden must not be waited for.
		if _, err := warden.FlushCapture(limited, new(zaribav1.FlushCaptureRequest)); limited.Err() != nil || connect.CodeOf(err) == connect.CodeUnavailable {
			return err
		}
		response, err := warden.TakeEvidence(ctx, &zaribav1.TakeEvidenceRequest{Resume: resume})
		h.Restrictions = response.GetRestrictions()
		return err
	})
	if errors.Is(h.Failure, errNotRunning) {
		h.Failure = nil
		sweep(t.Store) // its warden may have died just now
	}
	summary, err := t.Evidence(to.File, h, to.deliver)
	return summary, errors.Join(h.Failure, err)
}

func (t *localTarget) capture(ctx context.Context, w io.Writer, q *zaribav1.CaptureQuery) (*zaribav1.CaptureSummary, error) {
	err := t.call(ctx, func(ctx context.Context, warden wardenClient) error {
		_, err := warden.FlushCapture(ctx, new(zaribav1.FlushCaptureRequest))
		return err
	})
	if err != nil && !errors.Is(err, errNotRunning) { // one that has ended has stored it all
		return nil, err
	}
	return t.Capture(w, q)
}

func (t *localTarget) output(ctx context.Context, follow bool, show func(*zaribav1.OutputPart) error) error {
	return t.SendOutput(ctx, &zaribav1.OutputQuery{Follow: follow}, t.Running, show)
}

// localLog is a log in this machine's state folder.
type localLog struct {
	download.Folder
	key ed25519.PublicKey
}

func (l *localLog) open() (*evidence.Reader, error) { return evidence.Open(l.Store.Log(l.ID), l.key) }
func (*localLog) close()                            {}

func (l *localLog) atEnd(again bool) (logEnd, error) {
	if again {
		return logOver, errUnsealed
	}
	if running, err := l.Running(); running {
		return logGrowing, err
	} else if err != nil {
		return logOver, fmt.Errorf("sandbox %s: %w", l.ID, err)
	}
	// The warden has just finished the log, or has died and left that to us.
	sweep(l.Store)
	return logChanged, nil
}
