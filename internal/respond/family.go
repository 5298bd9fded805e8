package respond

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/detect"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// above is what holds for a child because it holds for its parent. Release does not lift it.
type above struct {
	isolated, frozen string
	blocks           []policy.Block
	fleet            fleet // with those of the parent's ancestors
}

// eldest returns the Loop of the family's first sandbox, whose findings and labels Rego sees in all of them.
func (l *Loop) eldest() *Loop {
	for l.Parent != nil {
		l = l.Parent
	}
	return l
}

// Narrowed returns the rules of a child whose policy p has the same Rego and detections.
func (r *Rules) Narrowed(p *policy.Policy) (*Rules, error) {
	engine, err := detect.New(p.Detections)
	return &Rules{p, r.Rego, engine}, err
}

// Marked returns why the sandbox has the sensitive mark, or "".
func (l *Loop) Marked() string { return l.state.Restrictions.Sensitive }

// Follow puts in force what restricts the parent now, but for the mark, and logs each change as the doing of by.
func (l *Loop) Follow(by string) error {
	was, parent := l.above, l.Parent.state
	l.above = above{parent.Restrictions.Isolated, parent.Frozen, parent.Restrictions.Blocks, l.Parent.wholeFleet()}
	var changes []*event.Event
	note := func(action policy.Action, target, before, after string) {
		if before == "" && after != "" {
			changes = append(changes, &event.Event{Reason: inParent(after), Policy: &event.Policy{Restrict: string(action), Target: target, By: by}})
		} else if before != "" && after == "" {
			changes = append(changes, &event.Event{Policy: &event.Policy{Lift: string(action), Target: target, By: by}})
		}
	}
	note(policy.Isolate, "", was.isolated, l.above.isolated)
	note(policy.Freeze, "", was.frozen, l.above.frozen)
	for _, b := range slices.Concat(was.blocks, l.above.blocks) {
		note(policy.BlockIt, cmp.Or(b.Host, b.Binary), reasonOf(was.blocks, b), reasonOf(l.above.blocks, b))
	}
	if was.fleet.rules != l.above.fleet.rules {
		l.joinFleet()
		changes = append(changes, &event.Event{Reason: "the hub's blocks for the parent hold here too", Policy: &event.Policy{Restrict: FleetBlock, By: by}})
	}
	return l.changeAll(changes)
}

func reasonOf(blocks []policy.Block, like policy.Block) string {
	if i := slices.IndexFunc(blocks, func(b policy.Block) bool { return b.Host == like.Host && b.Binary == like.Binary }); i >= 0 {
		return blocks[i].Reason
	}
	return ""
}

// inParent says whose log the events that a reason names are in.
func inParent(reason string) string {
	const words = "; that is in a sandbox that this one descends from"
	if reason == "" || strings.HasSuffix(reason, words) {
		return reason
	}
	return reason + words
}

// layOver adds to what derive has found of the sandbox's own.
func (a above) layOver(r *policy.Restrictions, s *State) {
	r.Isolated, s.Frozen = cmp.Or(r.Isolated, inParent(a.isolated)), cmp.Or(s.Frozen, inParent(a.frozen))
	for _, b := range a.blocks {
		if b.Reason = inParent(b.Reason); reasonOf(r.Blocks, b) != "" {
			continue
		}
		if r.Blocks = append(r.Blocks, b); b.Binary != "" {
			s.Binaries = append(s.Binaries, b.Binary)
		}
	}
}

// wholeFleet returns the hub's blocks for the sandbox and for its ancestors, who may hear of one first.
func (l *Loop) wholeFleet() fleet {
	own, up := l.fleet, l.above.fleet
	if up.rules == nil {
		return own
	}
	known := map[policy.FleetBlock]bool{}
	for _, b := range up.blocks {
		known[b] = true
	}
	own.blocks = slices.Concat(up.blocks, slices.DeleteFunc(slices.Clone(own.blocks), func(b policy.FleetBlock) bool { return known[b] }))
	own.lists = slices.Concat(up.lists, slices.DeleteFunc(slices.Clone(own.lists), func(list policy.FleetList) bool {
		return slices.ContainsFunc(up.lists, func(other policy.FleetList) bool { return other.Digest == list.Digest })
	}))
	return own
}

func (l *Loop) joinFleet() {
	whole := l.wholeFleet()
	l.fleet.rules = policy.NewFleet(whole.blocks, whole.lists)
}

// Escalate answers a response in a descendant: a block with the same block, and any graver one with isolation.
// Reason completes "the sandbox is isolated …".
func (l *Loop) Escalate(response event.Response, reason, by string) error {
	r := restriction{action: policy.BlockIt, host: response.Target, reason: reason}
	if strings.HasPrefix(response.Target, "/") {
		r.host, r.binary = "", response.Target
	}
	if response.Action != string(policy.BlockIt) || l.cannotBlock(r) != "" {
		r = restriction{action: policy.Isolate, reason: reason}
	}
	return l.restrict(r, &event.Event{Reason: reason}, by)
}

// changeAll puts all changes in force at once, so the first event has the whole step from one digest to the next.
func (l *Loop) changeAll(changes []*event.Event) error {
	if len(changes) == 0 {
		return nil
	}
	err := l.change(changes[0])
	for _, e := range changes[1:] {
		e.Kind, e.Verdict, e.Policy.Previous, e.Policy.Digest = event.PolicyChange, event.Allow, l.state.Digest, l.state.Digest
		err = errors.Join(err, l.Log(e))
	}
	return err
}
