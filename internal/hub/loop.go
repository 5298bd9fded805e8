package hub

import (
	"context"
	"path/filepath"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/loop"
)

func (h *hub) addLoop() (err error) {
	for i, source := range h.Config.Blocklists {
		if source.File != "" && !filepath.IsAbs(source.File) {
			h.Config.Blocklists[i].File = filepath.Join(h.Config.Dir, source.File)
		}
	}
	if h.loop, err = loop.New(context.Background(), h.fleet, h.gate, h.Config.Blocklists); err != nil {
		return err
	}
	h.serve(zaribav1connect.NewLoopServiceHandler(h.loop, h.gate.Options()))
	h.work(h.loop.Run)
	return nil
}
