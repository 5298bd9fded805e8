package hub

import (
	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/cases"
)

func (h *hub) addCases() error {
	service, err := cases.New(h.fleet, h.store)
	if err == nil {
		h.serve(zaribav1connect.NewCaseServiceHandler(service, h.gate.Options()))
	}
	return err
}
