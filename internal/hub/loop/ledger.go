package loop

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// maxBlocks of a tenant can be in force. Responses may make half of them, so that a person always has room.
	maxBlocks    = 1024
	maxProposals = 512
	// maxProposalsEach can come from one sandbox.
	maxProposalsEach = 8
	// maxRestraints are remembered for one sandbox.
	maxRestraints = 8
	maxPardons    = 4096
	maxReason     = 500 // bytes
	// day is how long a proposal waits, an unblocked destination is spared, and a person's block lasts by default.
	day = 24 * time.Hour
)

// ledger is what has been decided for a tenant, or for all. It is stored as JSON, so its fields keep their names.
type ledger struct {
	Blocks    map[string]*block    // by target
	Proposals map[string]*block    // likewise
	Pardons   map[string]time.Time // when a person unblocked each target
	Acts      []act                // the automatic responses of the last hour

	Halt *halt
	// Halted says why each sandbox must end that a halt was lifted before it could reach.
	Halted     map[string]string
	Restraints map[string][]restraint // by sandbox

	Responses, ResponsesBy string
	ResponsesChanged       time.Time

	DroppedFindings, DroppedDestinations uint64
}

type block struct {
	Target, Reason, By string
	Created            time.Time
	Expires            time.Time `json:",omitzero"`
	Automatic          bool      `json:",omitempty"`
	Finding, Sandbox   string    `json:",omitempty"`
	Held               string    `json:",omitempty"` // why it is only proposed
	// Unopposed means that it holds only while nobody turns out to have relied on Target.
	Unopposed bool `json:",omitempty"`
}

type act struct {
	Time     time.Time
	Sandbox  string // or "" for a finding about many
	Restrain bool   // and not a block
}

type halt struct {
	Reason, By string
	Since      time.Time
}

type restraint struct{ ID, Action, Reason string }

func newLedger() ledger {
	return ledger{
		Blocks: map[string]*block{}, Proposals: map[string]*block{}, Pardons: map[string]time.Time{},
		Halted: map[string]string{}, Restraints: map[string][]restraint{},
	}
}

func (b *block) over(now time.Time) bool { return !b.Expires.IsZero() && !now.Before(b.Expires) }

// expire reports whether anything is gone. Wardens need no word of that: they have the expiries too.
func (l *ledger) expire(now time.Time) bool {
	size := func() int { return len(l.Blocks) + len(l.Proposals) + len(l.Pardons) + len(l.Acts) }
	before := size()
	for _, blocks := range []map[string]*block{l.Blocks, l.Proposals} {
		maps.DeleteFunc(blocks, func(_ string, b *block) bool { return b.over(now) })
	}
	maps.DeleteFunc(l.Pardons, func(_ string, at time.Time) bool { return now.Sub(at) > day })
	l.Acts = slices.DeleteFunc(l.Acts, func(a act) bool { return now.Sub(a.Time) > time.Hour })
	return size() != before
}

// covering returns a block in force that closes all of target, or nil.
func (l *ledger) covering(target string, now time.Time) *block {
	if b := l.Blocks[target]; b != nil && !b.over(now) {
		return b
	}
	if r := policy.RangeOf(target); r.IsValid() {
		for bits := r.Bits() - 1; bits >= 0 && len(l.Blocks) > 0; bits-- {
			outer, _ := r.Addr().Prefix(bits) // it has that many bits
			if b := l.Blocks[outer.String()]; b != nil && !b.over(now) {
				return b
			}
		}
		return nil
	}
	for i, c := range target {
		if c != '.' {
			continue
		}
		if b := l.Blocks["*"+target[i:]]; b != nil && !b.over(now) {
			return b
		}
	}
	return nil
}

// overCap says which cap one more such act would pass, or returns "".
func (l *ledger) overCap(next act, tenantCap, sandboxCap int) string {
	var all, own int
	for _, a := range l.Acts {
		if a.Restrain == next.Restrain {
			if all++; a.Sandbox == next.Sandbox {
				own++
			}
		}
	}
	switch {
	case next.Sandbox != "" && own >= sandboxCap:
		return fmt.Sprintf("sandbox %s has reached its cap of %d an hour", next.Sandbox, sandboxCap)
	case all >= tenantCap:
		return fmt.Sprintf("the tenant has reached its cap of %d an hour", tenantCap)
	}
	return ""
}

func (l *ledger) pardon(target string, now time.Time) {
	if l.Pardons[target] = now; len(l.Pardons) > maxPardons {
		delete(l.Pardons, slices.MinFunc(slices.Collect(maps.Keys(l.Pardons)), func(a, b string) int { return l.Pardons[a].Compare(l.Pardons[b]) }))
	}
}

// stamp returns nil for the zero time.
func stamp(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

// operator stands for whoever has acted on all tenants. A tenant is not told the names of another's tokens.
const operator = "the hub's operator"

func (b *block) describe(allTenants bool) *zaribav1.Block {
	return &zaribav1.Block{
		Target: b.Target, Reason: b.Reason, By: b.By, Created: stamp(b.Created), Expires: stamp(b.Expires),
		Automatic: b.Automatic, Finding: b.Finding, Sandbox: b.Sandbox, AllTenants: allTenants, Held: b.Held,
	}
}

func (h *halt) describe(allTenants bool) *zaribav1.Halt {
	if h == nil {
		return nil
	}
	return &zaribav1.Halt{Reason: h.Reason, By: h.By, Since: stamp(h.Since), AllTenants: allTenants}
}

func (h *halt) String() string { return "the swarm was halted by " + h.By + ": " + h.Reason }
