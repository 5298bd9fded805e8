package warden

import (
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestOnlyAKnownProcessOfTheUserOrOfRootGetsAChild(t *testing.T) {
	for p, allowed := range map[*event.Process]bool{nil: false, {UID: 33}: false, {UID: 1000}: true, {UID: 0}: true} {
		if refused := mayActAs(p, 1000); (refused == nil) != allowed || refused != nil && refused.rule != ruleRights {
			t.Errorf("%+v: got %+v", p, refused)
		}
	}
}
