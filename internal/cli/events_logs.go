package cli

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/search"
	"github.com/zariba-sandbox/zariba/internal/state"
)

const (
	// followInterval is how often --follow looks for more in one log, and manyInterval in many.
	followInterval = 25 * time.Millisecond
	manyInterval   = 100 * time.Millisecond
	// recordSlack is how far outside the start and end in its record a sandbox's events are looked for.
	recordSlack = time.Minute
)

func originOf(r *state.Record) *event.Origin {
	return &event.Origin{ID: r.ID, Name: r.Name, Labels: r.Labels}
}

// askOne puts the question to a log that stays open.
func (q *eventsRun) askOne(ctx context.Context, l *sandboxLog) error {
	logs := []*search.Log{{Origin: originOf(l.record), Read: func(from evidence.Position, visit func(search.Block) error) (bool, error) {
		if from.Events != l.Position().Events { // a very large block is read twice
			again, err := l.source.open()
			if err != nil {
				return false, err
			}
			if err := errors.Join(again.MoveTo(from), l.Close()); err != nil {
				return false, errors.Join(err, again.Close())
			}
			l.Reader = again
		}
		return l.each(search.Blocks(l.Reader, visit))
	}}}
	err := q.ask(ctx, func() ([]*search.Log, error) { return logs, nil }, true, followInterval)
	if unreadable := q.query.Trouble.Unreadable; err == nil && len(unreadable) > 0 {
		return cmp.Or(q.flush(), unreadable[0].Err)
	}
	return err
}

// askMany puts the question to the hub, or to the logs in the state folder.
func (q *eventsRun) askMany(cmd *cobra.Command) error {
	hub, err := hubClient()
	switch {
	case err != nil:
		return err
	case hub != nil && cmd.Flags().Changed("key"):
		return usageError(cmd, "--key needs a NAME here, since the hub checks the logs of many sandboxes itself")
	case hub != nil:
		return q.askHub(cmd, hub)
	}
	folder := &logFolder{selector: q.labels}
	if folder.store, err = openStore(); err == nil && cmd.Flags().Changed("key") {
		folder.key, err = evidence.ReadPublicKey(*q.key)
	}
	if err != nil {
		return err
	}
	return q.ask(cmd.Context(), folder.list, false, manyInterval)
}

// logFolder reads the logs of a state folder, and keeps none of them open.
type logFolder struct {
	store    *state.Store
	selector map[string]string
	key      ed25519.PublicKey // nil until there is a log to check

	logs  []*search.Log
	stale time.Time
}

func (f *logFolder) list() ([]*search.Log, error) {
	began := time.Now()
	if began.Before(f.stale) {
		return f.logs, nil
	}
	records, err := f.store.List()
	if err == nil && f.key == nil && len(records) > 0 {
		f.key, err = evidence.HostKey(f.store.Log(records[0].ID).Keys)
	}
	if err != nil {
		return nil, err
	}
	f.logs = nil
	for _, r := range records {
		l := &search.Log{Origin: originOf(r), Read: f.source(r.ID)}
		switch {
		case r.Err != nil && len(f.selector) > 0: // it may be one of those that are meant
			l.Read = func(evidence.Position, func(search.Block) error) (bool, error) {
				return false, f.unlessRemoved(r.ID, errors.New("its labels are not known: "+r.Err.Error()))
			}
		case !r.Matches(f.selector):
			continue
		case r.Err == nil:
			if l.First = r.Start.Add(-recordSlack); !r.End.IsZero() {
				l.Last = r.End.Add(recordSlack)
			}
		}
		f.logs = append(f.logs, l)
	}
	f.stale = time.Now().Add(10 * time.Since(began)) // thousands of records take a while
	return f.logs, nil
}

func (f *logFolder) source(id string) search.Source {
	return func(from evidence.Position, visit func(search.Block) error) (bool, error) {
		for swept := false; ; swept = true {
			err := f.read(id, &from, visit)
			switch {
			case errors.Is(err, io.EOF):
				return false, nil
			case !errors.Is(err, evidence.ErrUnfinished):
				return false, f.unlessRemoved(id, err)
			case swept:
				return false, errUnsealed
			}
			if running, err := f.store.Running(id); running || err != nil {
				return running, err
			}
			sweep(f.store) // the warden has just finished the log, or has died and left that to us
		}
	}
}

// read moves from along. Its error is visit's, or that of the Reader.
func (f *logFolder) read(id string, from *evidence.Position, visit func(search.Block) error) error {
	r, err := evidence.Open(f.store.Log(id), f.key)
	if err != nil {
		return err
	}
	defer r.Close()
	each := search.Blocks(r, func(b search.Block) error {
		*from = b.End
		return visit(b)
	})
	for err = r.MoveTo(*from); err == nil; {
		var e *event.Event
		if e, err = r.Next(); err == nil {
			err = each(e)
		}
	}
	return err
}

func (f *logFolder) unlessRemoved(id string, err error) error {
	if _, statErr := os.Stat(f.store.Dir(id)); errors.Is(statErr, fs.ErrNotExist) {
		return statErr
	}
	return err
}
