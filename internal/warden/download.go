package warden

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/download"
)

const (
	// maxFileDownloads is low because a bundle takes its size in disk while it is sent.
	maxFileDownloads   = 4
	maxOutputDownloads = 64
	// lastOutputTimeout is how long an ending sandbox waits for those who follow its output to get the rest.
	lastOutputTimeout = 2 * time.Second
)

// downloads counts the calls that read the sandbox's folder.
type downloads struct {
	files, outputs atomic.Int32
	outputClosed   atomic.Bool
}

func counted(count *atomic.Int32, limit int32, do func() error) error {
	defer count.Add(-1)
	if count.Add(1) > limit {
		return connect.NewError(connect.CodeResourceExhausted, fmt.Errorf("%d such downloads of this sandbox are under way already", limit))
	}
	return do()
}

// endOutput follows the last byte of output.
func (d *downloads) endOutput() {
	d.outputClosed.Store(true)
	for deadline := time.Now().Add(lastOutputTimeout); d.outputs.Load() > 0 && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
}

func (w *warden) folder() download.Folder { return download.Folder{Store: w.Store, ID: w.record.ID} }

func (a *api) ReadEvidence(ctx context.Context, r *zaribav1.ReadEvidenceRequest, stream *connect.ServerStream[zaribav1.ReadEvidenceResponse]) error {
	return counted(&a.downloads.files, maxFileDownloads, func() error {
		taken, err := a.TakeEvidence(ctx, &zaribav1.TakeEvidenceRequest{Resume: r.GetResume()})
		if errors.Is(err, errEnded) {
			return err
		}
		h := download.Handover{By: callerOf(ctx), To: "the API", Restrictions: taken.GetRestrictions(), Failure: err}
		return a.folder().SendEvidence(h, func(part *zaribav1.EvidencePart) error {
			return stream.Send(&zaribav1.ReadEvidenceResponse{Part: part})
		})
	})
}

func (a *api) ReadCapture(_ context.Context, r *zaribav1.ReadCaptureRequest, stream *connect.ServerStream[zaribav1.ReadCaptureResponse]) error {
	return counted(&a.downloads.files, maxFileDownloads, func() error {
		if err := a.whileRunning(a.capture.Flush); err != nil {
			return err
		}
		return a.folder().SendCapture(r.GetQuery(), func(part *zaribav1.CapturePart) error { return stream.Send(&zaribav1.ReadCaptureResponse{Part: part}) })
	})
}

func (a *api) ReadOutput(ctx context.Context, r *zaribav1.ReadOutputRequest, stream *connect.ServerStream[zaribav1.ReadOutputResponse]) error {
	more := func() (bool, error) { return !a.downloads.outputClosed.Load(), nil }
	return counted(&a.downloads.outputs, maxOutputDownloads, func() error {
		return download.Coded(a.folder().SendOutput(ctx, r.GetQuery(), more, func(part *zaribav1.OutputPart) error {
			return stream.Send(&zaribav1.ReadOutputResponse{Part: part})
		}))
	})
}
