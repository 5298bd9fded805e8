package policy

import "cmp"

// Bounds and defaults of the section delegation.
const (
	MaxDepth = 8

	maxChildren, maxTotal = 64, 100_000

	defaultDepth, defaultChildren, defaultTotal = 1, 4, 100
)

// delegationOn is what FixedChanges calls it when a policy would let a running sandbox begin to delegate.
const delegationOn = "delegation (from off to on)"

// Delegation says whether a sandbox may ask for children. The counts are over all that descend from the first sandbox.
type Delegation struct {
	On       bool // never by a central layer, which only bounds it
	Depth    int  // generations below this sandbox
	Children int  // at once
	Total    int  // in all
}

func (l *loader) readDelegation(f field) {
	d := &l.policy.Delegation
	f.object(readers{"depth": l.count(&d.Depth, MaxDepth), "children": l.count(&d.Children, maxChildren), "total": l.count(&d.Total, maxTotal)})
	if len(f.keys) > 0 && l.layer == "" {
		d.On, l.policy.origins["delegation"] = true, f.ruleID()
	}
}

func (l *loader) count(to *int, most int) func(field) {
	return func(f field) {
		if n, ok := f.integer(0, most); ok && l.setBound(f, float64(n)) {
			*to = n
		}
	}
}

// finishDelegation comes before the layers are merged in, so that a generous bound does not raise a default.
func (l *loader) finishDelegation() {
	d, origins := &l.policy.Delegation, l.policy.origins
	fill := func(name string, to *int, value int) {
		if d.On && origins[name] == "" {
			*to, origins[name] = value, origins["delegation"]
		}
	}
	fill("delegation.depth", &d.Depth, defaultDepth)
	fill("delegation.children", &d.Children, defaultChildren)
	fill("delegation.total", &d.Total, defaultTotal)
}

func (m merger) delegation() {
	d, above := &m.p.Delegation, m.up.Delegation
	if d.On && m.locked(lockDelegation, m.p.origins["delegation"]) {
		d.On = false
	}
	holdLeast(m, "delegation.depth", &d.Depth, above.Depth)
	holdLeast(m, "delegation.children", &d.Children, above.Children)
	holdLeast(m, "delegation.total", &d.Total, above.Total)
}

// DelegationRule returns the ID of the rule that sets a key of the section delegation.
func (p *Policy) DelegationRule(key string) string {
	if !p.Delegation.On {
		return cmp.Or(p.locks[lockDelegation], DefaultRule)
	}
	return cmp.Or(p.origins["delegation."+key], p.origins["delegation"])
}

func (d *description) delegation() {
	d.section = "delegation"
	if d.Delegation.On {
		d.say(d.origins["delegation"], "the sandbox may ask for children")
	}
	say := func(key, format string, n int) {
		if origin := d.origins["delegation."+key]; origin != "" {
			d.say(origin, format, n)
		}
	}
	say("depth", "generations of children: at most %d", d.Delegation.Depth)
	say("children", "children at once: at most %d", d.Delegation.Children)
	say("total", "children in all: at most %d", d.Delegation.Total)
}
