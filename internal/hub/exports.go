package hub

import (
	"path/filepath"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/events"
	"github.com/zariba-sandbox/zariba/internal/hub/exports"
	"github.com/zariba-sandbox/zariba/internal/hub/metrics"
	"github.com/zariba-sandbox/zariba/internal/hub/prune"
)

// addExports adds questions about events, exports, metrics and retention. It follows addLoop.
func (h *hub) addExports() error {
	x, err := exports.Open(h.Config.Exports, exports.Setting{Dir: h.Config.Dir, Release: h.Version}, h.fleet, h.gate)
	if err != nil {
		return err
	}
	questions, err := events.Open(h.fleet, x)
	if err != nil {
		return err
	}
	pruner, err := prune.New(h.Config.Retention, h.fleet, h.gate, func(tenant string) string { return filepath.Join(h.dir, "hosted", tenant) }, x.Unsent)
	if err != nil {
		return err
	}
	h.serve(zaribav1connect.NewEventServiceHandler(questions, h.gate.Options()))
	h.mux.Handle("GET /metrics", h.gate.Require(zaribav1.Role_ROLE_VIEWER, metrics.New(h.fleet, x)))
	h.loop.Raised = append(h.loop.Raised, x.Raised, pruner.Raised)
	h.work(x.Run, pruner.Run)
	return nil
}
