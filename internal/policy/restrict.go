package policy

import (
	"crypto/sha256"
	"fmt"
	"slices"
)

// The rules under which restrictions deny.
const (
	SensitiveRule = "files.sensitive"
	IsolateRule   = "response:isolate"
	BlockRule     = "response:block"
)

// Restrictions are laid over a policy while a sandbox runs. They only ever take away, and
// they outlast a change of policy. Each string that is not empty is the reason for its denials.
type Restrictions struct {
	Sensitive string // only trusted rules stay open
	Isolated  string // nothing stays open
	Blocks    []Block
	Fleet     *Fleet
}

// Block closes one host, or the network to one binary and what that starts.
type Block struct {
	Host, Binary string // exactly one is set; Host is normalised, and may be a wildcard
	Reason       string
}

// Restricted returns the rules with r laid over them. They must have none yet.
func (n *Network) Restricted(r Restrictions) *Network {
	var denials []*netRule
	next := *n
	next.fleet = r.Fleet
	if r.Isolated != "" {
		denials = append(denials, &netRule{id: IsolateRule, denies: true, why: r.Isolated})
		next.unpublished = denials[0].decision()
	}
	for _, block := range r.Blocks {
		rule := &netRule{id: BlockRule, denies: true, why: block.Reason}
		if block.Binary != "" {
			rule.binaries = []string{block.Binary}
		} else if addr := literalAddr(block.Host); addr.IsValid() {
			rule.cidr = addressRange(addr)
		} else {
			rule.host = block.Host
		}
		if denials = append(denials, rule); rule.host == "" {
			next.unanswered = rule.decision()
		}
	}
	next.deny = append(denials, n.deny...)
	if r.Sensitive != "" {
		unmarked := next
		next.unmarked, next.marked = &unmarked, Decision{Rule: SensitiveRule, Reason: r.Sensitive}
		next.learning = false // nothing that is learnt is trusted
		next.ceilings = n.trustedCeilings()
		next.allow = slices.DeleteFunc(slices.Clone(n.allow), func(rule *netRule) bool { return !rule.trusted })
		if r.Isolated == "" {
			next.unpublished = next.marked
		}
	}
	return &next
}

// blame names the sensitive mark in d if that is why no rule allows what decide asks.
func (n *Network) blame(d Decision, decide func(*Network) Decision) Decision {
	if n.unmarked != nil && !d.Allowed && d.Rule == DefaultRule && decide(n.unmarked).Allowed {
		return n.marked
	}
	return d
}

// DecidePublished says whether the sandbox may answer on its published ports. Nothing says
// who their peers are, so they are never trusted.
func (n *Network) DecidePublished() Decision {
	if n.unpublished.Rule != "" {
		return n.unpublished
	}
	return Decision{Allowed: true}
}

// DecideAnswer is DecidePublished, but also denies while a binary or an address is blocked.
// The gateway does not know which process answers, and a peer can come through a forwarder.
func (n *Network) DecideAnswer() Decision {
	if d := n.DecidePublished(); !d.Allowed || n.unanswered.Rule == "" {
		return d
	}
	return n.unanswered
}

// DigestWith identifies the policy with r laid over it.
func (p *Policy) DigestWith(r Restrictions) string {
	if r.Sensitive == "" && r.Isolated == "" && len(r.Blocks) == 0 && r.Fleet == nil {
		return p.Digest
	}
	text := fmt.Appendf(nil, "%s {%q %q %q}", p.Digest, r.Sensitive, r.Isolated, r.Blocks)
	if r.Fleet != nil {
		text = append(text, r.Fleet.digest...)
	}
	return fmt.Sprintf("sha256:%x", sha256.Sum256(text))
}
