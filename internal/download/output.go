package download

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/output"
)

// followInterval is how often a follower looks for more.
const followInterval = 25 * time.Millisecond

// Running reports whether the sandbox's warden is alive.
func (f Folder) Running() (bool, error) { return f.Store.Running(f.ID) }

// SendOutput sends what a detached sandbox has printed. If the query follows it, that goes on for as long as more may come.
func (f Folder) SendOutput(ctx context.Context, q *zaribav1.OutputQuery, more func() (bool, error), send func(*zaribav1.OutputPart) error) error {
	readers, err := output.Open(f.dir())
	if errors.Is(err, fs.ErrNotExist) {
		return NotKept("sandbox %s was not run with --detach, so its output was not kept", f.ID)
	} else if err != nil {
		return err
	}
	for i, offset := range []uint64{q.GetStdoutOffset(), q.GetStderrOffset()} {
		defer readers[i].Close()
		readers[i].StartAt(int64(min(offset, math.MaxInt64)))
	}
	for {
		running, err := more()
		for i, reader := range readers {
			err = errors.Join(err, sendNew(reader, i == 1, send))
		}
		if err != nil || !running || !q.GetFollow() {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(followInterval):
		}
	}
}

func sendNew(reader *output.Reader, stderr bool, send func(*zaribav1.OutputPart) error) error {
	var sent int64
	skipped, err := reader.CopyNew(partWriter(func(data []byte) error {
		sent += int64(len(data))
		return send(&zaribav1.OutputPart{Stderr: stderr, Data: data, End: uint64(reader.Offset() + sent)})
	}))
	if err == nil && skipped > 0 {
		err = send(&zaribav1.OutputPart{Stderr: stderr, End: uint64(reader.Offset()), Skipped: uint64(skipped)})
	}
	return err
}

// Advance moves a query past a part, so that it asks for the rest.
func Advance(q *zaribav1.OutputQuery, part *zaribav1.OutputPart) {
	if part.GetStderr() {
		q.StderrOffset = part.GetEnd()
	} else {
		q.StdoutOffset = part.GetEnd()
	}
}
