package warden

import (
	"testing"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

func TestAnOrderThatCannotBeObeyedIsNotAcknowledged(t *testing.T) {
	lists := func(set []byte) *zaribav1.Order {
		entries := []*zaribav1.Blocklists_Entry{{Name: "feed", Digest: "new", Set: set}}
		return &zaribav1.Order{Order: &zaribav1.Order_Blocklists{Blocklists: &zaribav1.Blocklists{Entries: entries}}}
	}
	w := &warden{Run: new(Run), loop: new(respond.Loop)}
	for _, order := range []*zaribav1.Order{{}, lists([]byte("of a later format"))} {
		if response, err := w.obey(order); err == nil {
			t.Errorf("%v is answered with %v", order, response)
		}
	}
	if response, err := w.obey(lists(nil)); err != nil || response.GetRefused() == "" {
		t.Errorf("a list that the hub has left out is not asked for: %v, %v", response, err)
	}
}
