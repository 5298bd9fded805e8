package policy

import "time"

// Limits on how long a question waits.
const (
	DefaultApprovalTimeout = 2 * time.Minute
	maxApprovalTimeout     = 24 * time.Hour
)

// Approvals says how a person is asked.
type Approvals struct {
	Timeout time.Duration // after which the answer is no
	Notify  bool          // ring the bell and tell the desktop
}

func (l *loader) readApprovals(f field) {
	f.object(readers{
		"timeout": func(f field) {
			if d, ok := f.duration(); ok && d > maxApprovalTimeout {
				f.failf("give at most 24h", "%s is out of range", f.text)
			} else if ok {
				l.policy.Approvals.Timeout, l.policy.origins[f.name] = d, f.ruleID()
			}
		},
		"notify": func(f field) { l.policy.Approvals.Notify, l.policy.origins[f.name] = f.boolean(), f.ruleID() },
	})
}

// readAskRule reads an entry twice. It opens what it would as an allow rule, and asks about all that
// it would close as a deny rule, so that no spelling of a request slips past it to an allow rule.
func (l *loader) readAskRule(f field) {
	opens := &netRule{id: f.ruleID(), asks: true}
	if l.readRule(f, opens) {
		asks := &netRule{id: opens.id, denies: true}
		f.object(asks.readers())
		l.policy.Network.ask = append(l.policy.Network.ask, asks)
	}
}

// withAsk makes an allowance wait for a person, if an ask rule covers it.
func (n *Network) withAsk(d Decision, covers func(*netRule) bool) Decision {
	for _, r := range n.ask {
		if d.Allowed && !d.Ask && covers(r) {
			d.Ask, d.Rule, d.Reason = true, r.id, askWords+r.String()
		}
	}
	return d
}

const askWords = "the policy asks a person about "
