package retention

import (
	"errors"
	"fmt"
	"io"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/forensics"
	"github.com/zariba-sandbox/zariba/internal/gateway/capture"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// Evidence says why a sandbox is evidence, or returns "". Only an intact log, read to its end, shows that it is not.
func Evidence(store *state.Store, id string) string {
	found, err := hasFinding(store.Log(id))
	// A warden that died may have kept these for a finding that never reached its log.
	kept, keptErr := capture.KeptFindings(store.Dir(id))
	bundles, storedErr := forensics.Stored(store.Dir(id))
	switch err = errors.Join(err, keptErr, storedErr); {
	case found || len(kept) > 0:
		return "has a finding"
	case len(bundles) > 0 || forensics.Unfinished(store.Dir(id)) != "":
		return "holds an evidence bundle"
	case err != nil:
		return fmt.Sprintf("may have a finding, since its log cannot be read (%v)", err)
	}
	return ""
}

func hasFinding(l evidence.Log) (bool, error) {
	key, err := evidence.HostKey(l.Keys)
	if err != nil {
		return false, err
	}
	r, err := evidence.Open(l, key)
	if err != nil {
		return false, err
	}
	defer r.Close()
	for {
		switch e, err := r.Next(); {
		case errors.Is(err, io.EOF):
			return false, nil
		case err != nil:
			return false, err
		case e.Kind == event.FindingRaised:
			return true, nil
		}
	}
}
