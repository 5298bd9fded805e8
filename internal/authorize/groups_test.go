package authorize

import (
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestALayersRegoIsOutOfAnothersReach(t *testing.T) {
	const baseline = `package zariba
listed if input.http.host == "a.test"
deny contains "not listed" if not listed
respond contains "kill"`
	const own = `package zariba
listed if input.kind == "http.request"
ask contains "ours" if listed
respond contains concat("", ["non", "sense"])`
	layers := func(group string) *Rego {
		r, err := New([]policy.Module{{Path: "baseline.rego", Text: baseline, Group: group}, {Path: "own.rego", Text: own}})
		if err != nil {
			t.Fatal(err)
		}
		return r
	}
	expect(t, layers(""), request("GET", "b.test", "/"), Context{}, "ask rego: ours")
	apart := layers("baseline@1")
	expect(t, apart, request("GET", "b.test", "/"), Context{}, "deny rego: not listed")
	expect(t, apart, request("GET", "a.test", "/"), Context{}, "ask rego: ours")
	if action, err := apart.Respond(t.Context(), &event.Event{Kind: "finding", Finding: new(event.Finding)}, Context{}); action != policy.Kill || err == nil {
		t.Errorf("got %q, %v", action, err)
	}
}
