package cli

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"io"
	"os"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

var errCutOff = errors.New("the download was cut off")

// instead returns the sandbox's folder on this machine, if err says that the hub can reach neither that nor the warden.
func (t *hubTarget) instead(err error) *localTarget {
	if !hubSays(err, connect.CodeUnavailable) {
		return nil
	}
	here := t.here()
	if here != nil {
		fmt.Fprintf(os.Stderr, "zariba: the hub cannot reach the files of sandbox %s, so they come from this machine's state folder\n", t.id)
	}
	return here
}

func (t *hubTarget) downloadError(err error) error {
	if hubSays(err, connect.CodeFailedPrecondition) {
		return download.NotKept("%w", explainHub(t.Hub, err))
	}
	return explainHub(t.Hub, err)
}

func (t *hubTarget) evidence(ctx context.Context, to *bundleFile, resume bool) (summary *zaribav1.EvidenceSummary, _ error) {
	began := false
	request := &zaribav1.DownloadEvidenceRequest{Sandbox: t.id, Resume: resume, Whole: t.here() != nil}
	err := download.Receive(ctx, t.Cases.DownloadEvidence, request, func(r *zaribav1.DownloadEvidenceResponse) error {
		summary, began = r.GetPart().GetSummary(), true
		_, err := to.Write(r.GetPart().GetData())
		return err
	})
	if !began {
		if here := t.instead(err); here != nil {
			return here.evidence(ctx, to, resume)
		}
	}
	if err != nil || summary == nil {
		return nil, cmp.Or(explainHub(t.Hub, err), errCutOff)
	}
	if err := to.Sync(); err != nil {
		return nil, err
	}
	// One that fails its check is still kept, since it may be all there is of a machine that was broken into.
	if err = t.checkBundle(to.File, summary); err != nil {
		err = fmt.Errorf("the bundle of sandbox %s is not intact: %w", t.id, err)
	}
	if err := to.deliver(); err != nil {
		return nil, fmt.Errorf("writing the bundle: %w", err)
	}
	if failure := summary.GetFailure(); failure != "" {
		err = errors.Join(errors.New(plain.Text(failure)), err)
	}
	return summary, err
}

// checkBundle makes sure that what has arrived is signed, by the sandbox's own key or by the hub's.
func (t *hubTarget) checkBundle(file *os.File, summary *zaribav1.EvidenceSummary) (err error) {
	signer := ed25519.PublicKey(t.info.GetLogKey())
	if summary.GetFromHub() {
		if signer, err = t.key(); err != nil {
			return err
		}
	}
	b, opened, err := bundle.Open(fmt.Sprint("/proc/self/fd/", file.Fd())) // it has no name yet, and is open only for writing
	if err != nil {
		return err
	}
	defer opened.Close()
	switch {
	case !b.Key.Equal(signer):
		return fmt.Errorf("it is signed by key %s, not by %s", evidence.Fingerprint(b.Key), evidence.Fingerprint(signer))
	case b.Sandbox != t.id || b.Digest != summary.GetDigest():
		return errors.New("it is not the bundle that was announced")
	}
	return b.Check()
}

func (t *hubTarget) capture(ctx context.Context, w io.Writer, q *zaribav1.CaptureQuery) (summary *zaribav1.CaptureSummary, _ error) {
	began := false
	err := download.Receive(ctx, t.Cases.DownloadCapture, &zaribav1.DownloadCaptureRequest{Sandbox: t.id, Query: q}, func(r *zaribav1.DownloadCaptureResponse) error {
		summary, began = r.GetPart().GetSummary(), true
		_, err := w.Write(r.GetPart().GetData())
		return err
	})
	if !began {
		if here := t.instead(err); here != nil {
			return here.capture(ctx, w, q)
		}
	}
	if err != nil || summary == nil {
		return nil, cmp.Or(t.downloadError(err), errCutOff)
	}
	return summary, nil
}

func (t *hubTarget) output(ctx context.Context, follow bool, show func(*zaribav1.OutputPart) error) error {
	q := &zaribav1.OutputQuery{Follow: follow}
	rest := &zaribav1.OutputQuery{Follow: follow}
	err := download.Receive(ctx, t.Cases.DownloadOutput, &zaribav1.DownloadOutputRequest{Sandbox: t.id, Query: q}, func(r *zaribav1.DownloadOutputResponse) error {
		download.Advance(rest, r.GetPart())
		return show(r.GetPart())
	})
	if here := t.instead(err); here != nil {
		return here.SendOutput(ctx, rest, here.Running, show)
	}
	return t.downloadError(err)
}
