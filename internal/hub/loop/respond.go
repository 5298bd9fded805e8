package loop

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/publicsuffix"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/responses"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/swarm"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// presetHosts are registries, forges and models that a swarm relies on before any sandbox has shown that.
var presetHosts = sync.OnceValue(policy.PresetHosts)

// raise stores a new finding, and carries out the responses to it.
func (t *tenant) raise(f *zaribav1.Finding, now time.Time) *zaribav1.Finding {
	t.respond(f, now, func(r *responses.Response) bool { return r.Response == "" })
	return f
}

// answered notes the response of a finding's own sandbox, and carries out those that depend on it.
func (t *tenant) answered(f *zaribav1.Finding, response string, now time.Time) {
	f = proto.CloneOf(f)
	f.Response = response
	t.respond(f, now, func(r *responses.Response) bool { return r.Response != "" })
}

func (t *tenant) respond(f *zaribav1.Finding, now time.Time, isDue func(*responses.Response) bool) {
	if f.Expected {
		t.findings.Put(f)
		return
	}
	var blocking *responses.Response // the strongest
	var done []string
	for i := range t.settings.Responses {
		switch r := &t.settings.Responses[i]; {
		case !isDue(r) || !r.Matches(f.Rule, f.Severity, f.Response):
		case r.Do == responses.Isolate || r.Do == responses.Freeze:
			done = append(done, t.restrain(f, r, now))
		case blocking == nil || r.Do == responses.Block && (blocking.Do != responses.Block || r.For > blocking.For):
			blocking = r
		}
	}
	if blocking != nil && f.Host != "" && !f.Peer {
		done = append(done, t.block(f, blocking, now))
	}
	for _, words := range done {
		if words != "" && !slices.Contains(f.FleetResponses, words) {
			f.FleetResponses = append(f.FleetResponses, words)
		}
	}
	t.findings.Put(f)
}

// culprit is the sandbox that a finding counts against, or "" if it is about many.
func culprit(f *zaribav1.Finding) string {
	if len(f.Sandboxes) > 1 {
		return ""
	}
	return f.Sandboxes[0]
}

// reasonOf holds nothing of the workload's choosing, as other sandboxes read it in their denials.
func reasonOf(f *zaribav1.Finding) string {
	rule := f.Rule
	if !policy.RuleName.MatchString(rule) {
		rule = "unnamed"
	}
	if sandbox := culprit(f); sandbox != "" {
		return fmt.Sprintf("%s finding %s (%s) in sandbox %s", f.Severity, f.Id, rule, sandbox)
	}
	return fmt.Sprintf("%s finding %s (%s) across %d sandboxes", f.Severity, f.Id, rule, len(f.Sandboxes))
}

// block closes a finding's host, or leaves that to a person. It says which.
func (t *tenant) block(f *zaribav1.Finding, r *responses.Response, now time.Time) string {
	target, err := policy.ParseDestination(f.Host)
	if err != nil {
		return ""
	}
	b := &block{
		Target: target, Reason: reasonOf(f), By: access.Self, Created: now, Expires: now.Add(r.For), Automatic: true, Finding: f.Id, Sandbox: culprit(f),
		// That many have turned to it is what this finding is about.
		Unopposed: f.Source != fromFleet || f.Rule != swarm.NewDestination,
	}
	if other := t.covering(target, now); other != nil && other.Finding == f.Id {
		if other.Automatic && b.Expires.After(other.Expires.Add(time.Minute)) {
			other.Expires = b.Expires
			t.blocksChanged()
		}
		return ""
	} else if other != nil {
		return other.Target + " was blocked already"
	}
	if _, pardoned := t.Pardons[target]; pardoned {
		return "left " + target + " open, since a person has unblocked it within a day"
	}
	// This also bounds how often a sandbox can have the inventory searched.
	waiting := t.Proposals[target]
	if waiting != nil && (waiting.Sandbox == b.Sandbox && waiting.Finding != f.Id || waiting.Held != askedFor && waiting.Finding == f.Id) {
		return "proposed to block " + target + ": " + waiting.Held
	}
	if !t.mayPropose(b.Sandbox) {
		return "left " + target + " open, since too many proposals wait for a person"
	}
	if b.Held = askedFor; r.Do == responses.Block {
		b.Held = t.objection(b, now)
	}
	if b.Held != "" {
		return t.propose(b, now)
	}
	delete(t.Proposals, target)
	t.Blocks[target], t.Acts, t.newest = b, append(t.Acts, act{Time: now, Sandbox: b.Sandbox}), now
	t.inventory.Discount(target, b.Sandbox, b.Expires)
	t.blocksChanged()
	t.audit("block", b.Sandbox, target+": "+b.Reason)
	return "blocked " + target
}

const askedFor = "the responses ask for a proposal"

// objection says why a block must wait for a person, or returns "".
func (t *tenant) objection(b *block, now time.Time) string {
	domain, wild := strings.CutPrefix(b.Target, "*.")
	if suffix, _ := publicsuffix.PublicSuffix(domain); wild && suffix == domain || strings.Contains(b.Target, "/") {
		return "it is wider than one domain or address"
	}
	if spared := t.settings.Spares(b.Target); spared != "" {
		return "never_block has " + spared
	}
	if i := slices.IndexFunc(presetHosts(), func(host string) bool { return touches(b.Target, host) }); i >= 0 {
		return "a preset allows " + presetHosts()[i]
	}
	if reliance := t.reliance(b, now); reliance != "" {
		return reliance
	}
	if len(t.Blocks) >= maxBlocks/2 {
		return fmt.Sprintf("%d blocks are in force", len(t.Blocks))
	}
	return t.overCap(act{Sandbox: b.Sandbox}, t.settings.PerHour.Tenant, t.settings.PerHour.Sandbox)
}

// touches reports whether target covers host, or is the wildcard of that domain.
func touches(target, host string) bool { return policy.Covers(target, host) || target == "*."+host }

// reliance says who else uses a block's target, or returns "".
func (t *tenant) reliance(b *block, now time.Time) string {
	if !b.Unopposed {
		return ""
	}
	users := t.inventory.Users(b.Target, now.Add(-t.settings.RelyAfter), now)
	maps.DeleteFunc(users, func(sandbox string, relies bool) bool { return !relies || sandbox == b.Sandbox })
	switch len(users) {
	case 0:
		return ""
	case 1:
		return "sandbox " + slices.Collect(maps.Keys(users))[0] + " uses it"
	}
	return fmt.Sprintf("%d other sandboxes use it", len(users))
}

// reconsider takes back the blocks that would not have been made if news of c had come in time.
func (t *tenant) reconsider(c *inventory.Contact, now time.Time) {
	for target, b := range t.Blocks {
		if !b.Unopposed || b.Sandbox == c.Sandbox || !c.Time.Before(b.Created) || !touches(target, c.Host) && target != c.Upstream {
			continue
		}
		if b.Held = t.reliance(b, now); b.Held == "" {
			continue
		}
		delete(t.Blocks, target)
		t.inventory.Discount(target, b.Sandbox, time.Time{})
		t.blocksChanged()
		t.audit("unblock", b.Sandbox, target+": "+b.Held)
		words := "took the block back, and " + t.propose(b, now)
		if f := proto.CloneOf(t.findings.Get(b.Finding)); f != nil {
			f.FleetResponses = append(f.FleetResponses, words)
			t.findings.Put(f)
		}
	}
}

func (t *tenant) mayPropose(sandbox string) bool {
	own := 0
	for _, p := range t.Proposals {
		if p.Sandbox == sandbox {
			own++
		}
	}
	return own < maxProposalsEach || sandbox == "" && own < maxProposals/8
}

// propose leaves a proposal that waits as it is. When there is no room, the oldest goes.
func (t *tenant) propose(b *block, now time.Time) string {
	if t.Proposals[b.Target] == nil {
		if len(t.Proposals) >= maxProposals {
			delete(t.Proposals, slices.MinFunc(slices.Collect(maps.Values(t.Proposals)), func(a, b *block) int { return a.Created.Compare(b.Created) }).Target)
		}
		b.Expires = now.Add(day)
		t.Proposals[b.Target], t.unsaved = b, true
		t.audit("propose", b.Sandbox, b.Target+": "+b.Reason+"; "+b.Held)
	}
	return "proposed to block " + b.Target + ": " + b.Held
}

// restrain isolates or freezes a finding's sandboxes, and all that share the value of a label with one of them.
func (t *tenant) restrain(f *zaribav1.Finding, r *responses.Response, now time.Time) string {
	next := act{Time: now, Sandbox: culprit(f), Restrain: true}
	if over := t.overCap(next, t.settings.PerHour.Tenant, t.settings.PerHour.Sandbox); over != "" {
		return "did not " + r.Do + ": " + over
	}
	var shared []string
	for _, id := range f.Sandboxes {
		if s := t.live[id]; s != nil {
			if value, ok := s.RuleLabels()[r.Label]; ok && !slices.Contains(shared, value) {
				shared = append(shared, value)
			}
		}
	}
	order, count := restraint{f.Id + " " + r.Do, r.Do, reasonOf(f)}, 0
	for id, s := range t.live {
		value, labelled := s.RuleLabels()[r.Label]
		had := t.Restraints[id]
		if (slices.Contains(f.Sandboxes, id) || labelled && slices.Contains(shared, value)) && s.Live() && !slices.Contains(had, order) {
			if len(had) >= maxRestraints { // a freeze that is still on its way must not give way to isolations
				oldest := max(0, slices.IndexFunc(had, func(old restraint) bool { return old.Action == r.Do }))
				had = slices.Delete(had, oldest, oldest+1)
			}
			t.Restraints[id], t.due.restrained = append(had, order), append(t.due.restrained, s)
			count++
		}
	}
	if count == 0 {
		return ""
	}
	words := fmt.Sprintf("ordered %d sandboxes to %s", count, r.Do)
	if count == 1 {
		words = "ordered 1 sandbox to " + r.Do
	}
	if len(shared) > 0 {
		words += plain.Cut(fmt.Sprintf(" (%s=%s)", r.Label, strings.Join(shared, ", ")), maxReason)
	}
	t.Acts, t.unsaved = append(t.Acts, next), true
	t.audit(r.Do, next.Sandbox, words+": "+order.Reason)
	return words
}
