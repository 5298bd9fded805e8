package respond

import (
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// What a policy.change restricts or lifts for a hub.
const (
	FleetBlock = "fleet-block"
	FleetList  = "blocklist"
)

// fleet is what a hub lays over the policy. Release does not lift it, and Save leaves it out:
// a restored sandbox gets what holds then, from its own hub.
type fleet struct {
	blocks []policy.FleetBlock
	lists  []policy.FleetList
	rules  *policy.Fleet
	alone  string // why the sandbox is isolated until its hub is back
}

// SetFleetBlocks replaces the hub's blocks, and keeps the slice. Lifted says why one is gone.
func (l *Loop) SetFleetBlocks(blocks []policy.FleetBlock, lifted func(policy.FleetBlock) string) error {
	var changes []*event.Event
	had, targets := map[policy.FleetBlock]bool{}, map[string]bool{}
	for _, b := range l.fleet.blocks {
		had[b] = true
	}
	for _, b := range blocks {
		if targets[b.Target] = true; !had[b] {
			changes = append(changes, &event.Event{Rule: policy.FleetBlockRule, Reason: b.Reason, Policy: &event.Policy{Restrict: FleetBlock, Target: b.Target, By: b.By}})
		}
	}
	for _, b := range l.fleet.blocks {
		if !targets[b.Target] {
			targets[b.Target] = true
			changes = append(changes, &event.Event{Rule: policy.FleetBlockRule, Reason: lifted(b), Policy: &event.Policy{Lift: FleetBlock, Target: b.Target, By: "hub"}})
		}
	}
	if len(changes) == 0 && !slices.Equal(blocks, l.fleet.blocks) { // of two with one target, one is gone
		changes = append(changes, &event.Event{Rule: policy.FleetBlockRule, Reason: "a block that another repeats is gone", Policy: &event.Policy{Lift: FleetBlock, By: "hub"}})
	}
	l.fleet.blocks = blocks
	return l.changeFleet(changes)
}

// FleetLists returns the hub's blocklists that are in force.
func (l *Loop) FleetLists() []policy.FleetList { return l.fleet.lists }

// SetFleetLists replaces the hub's blocklists, and keeps the slice.
func (l *Loop) SetFleetLists(lists []policy.FleetList) error {
	var changes []*event.Event
	for _, list := range lists {
		if !slices.ContainsFunc(l.fleet.lists, func(old policy.FleetList) bool { return old.Name == list.Name && old.Digest == list.Digest }) {
			changes = append(changes, &event.Event{Rule: policy.FleetListRule, Reason: list.Digest, Policy: &event.Policy{Restrict: FleetList, Target: list.Name, By: "hub"}})
		}
	}
	for _, old := range l.fleet.lists {
		if !slices.ContainsFunc(lists, func(list policy.FleetList) bool { return list.Name == old.Name }) {
			changes = append(changes, &event.Event{Rule: policy.FleetListRule, Policy: &event.Policy{Lift: FleetList, Target: old.Name, By: "hub"}})
		}
	}
	l.fleet.lists = lists
	return l.changeFleet(changes)
}

func (l *Loop) changeFleet(changes []*event.Event) error {
	if len(changes) > 0 {
		l.joinFleet()
	}
	return l.changeAll(changes)
}

// Restrain isolates or freezes the sandbox because its hub says so. Release lifts that, like any response.
func (l *Loop) Restrain(action policy.Action, reason, by string) error {
	return l.restrict(restriction{action: action, reason: "by its hub: " + reason}, &event.Event{Reason: reason}, by)
}

// GraceRule is what isolates a sandbox that has lost its hub.
const GraceRule = "hub.grace"

// SetAlone isolates the sandbox for the reason why, which no release lifts. With "" it lifts that, and nothing else.
func (l *Loop) SetAlone(why string) error {
	e := &event.Event{Rule: GraceRule, Reason: why, Policy: &event.Policy{Restrict: string(policy.Isolate), By: GraceRule}}
	if why == "" {
		e.Reason, e.Policy.Restrict, e.Policy.Lift = "the hub is back", "", string(policy.Isolate)
	}
	l.fleet.alone = why
	return l.change(e)
}
