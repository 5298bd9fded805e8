package respond

import (
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestOnlyTheHubLiftsItsBlocks(t *testing.T) {
	b := newBench(t, "respond: {high: block}", "")
	bare := b.State().Digest
	set := func(blocks ...policy.FleetBlock) {
		if err := b.SetFleetBlocks(blocks, func(policy.FleetBlock) string { return "it has expired" }); err != nil {
			t.Fatal(err)
		}
	}
	one, two := policy.FleetBlock{Target: "a.example.test", Reason: "r", By: "ann"}, policy.FleetBlock{Target: "b.example.test"}
	set(one, two)
	set(one, two)
	if len(b.log) != 2 || b.log[0].Policy.Previous != bare || b.log[0].Policy.By != "ann" || b.log[1].Policy.Previous != b.log[0].Policy.Digest || b.State().Digest == bare {
		t.Fatalf("the log: %+v", b.log)
	}
	if saved := b.Save(); len(saved.Restrictions)+len(b.State().Words) > 0 {
		t.Errorf("a snapshot would keep %+v", saved)
	}
	b.submit("external:x", one.Target)
	if _, err := b.Release(Release{}); err != nil {
		t.Fatal(err)
	}
	b.SetRules(compile(t, "", ""))
	b.reaches(one.Target, false)
	b.reaches("c.example.test", true)
	set(two)
	b.reaches(one.Target, true)
	b.reaches(two.Target, false)
	if last := b.log[len(b.log)-1]; last.Policy.Lift != FleetBlock || last.Policy.Target != one.Target || last.Reason != "it has expired" {
		t.Errorf("%+v", last)
	}
	if set(); b.State().Digest != b.Rules.Policy.Digest {
		t.Error("the digest is not the policy's again")
	}
}
