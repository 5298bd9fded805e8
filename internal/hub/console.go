package hub

import "github.com/zariba-sandbox/zariba/internal/hub/console"

func (h *hub) addConsole() error {
	h.handler = console.Handler(h.gate, h.handler)
	return nil
}
