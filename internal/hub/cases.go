package hub

import (
	"path/filepath"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/cases"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func (h *hub) addCases() error {
	service, err := cases.New(h.fleet, func(b *fleet.Box) (*state.Store, error) {
		if b.Info().GetHosted() {
			return state.Open(filepath.Join(h.hostedDir(), b.Tenant))
		}
		return h.store, nil
	})
	if h.cases = service; err == nil {
		h.serve(zaribav1connect.NewCaseServiceHandler(service, h.gate.Options()))
	}
	return err
}
