package policy

import (
	"fmt"
	"slices"
)

// What a layer can lock. Each is a way round rules that it has, so most follow from those; see deriveLocks.
const (
	lockLearn       = "learn"
	lockExcept      = "files.except"
	lockWaivers     = "waivers"
	lockCritical    = "respond.critical"
	lockCapture     = "capture"
	lockGrace       = "hub.grace"
	lockHosts       = "network.hosts"
	lockResolvers   = "network.resolvers"
	lockTrust       = "network.trust"
	lockProxy       = "network.proxy"
	lockUninspected = "uninspected"
	lockTrusted     = "trusted"
	lockPublish     = "publish"
	lockSearchPath  = "env.PATH"
	lockHostEnv     = "env"
	lockSecrets     = "secrets"
	lockDelegation  = "delegation"
	lockDev         = "dev"
	lockScope       = "scope"
)

var lockNames = []string{
	lockLearn, lockExcept, lockWaivers, lockCritical, lockCapture, lockGrace, lockHosts, lockResolvers, lockTrust, lockProxy,
	lockUninspected, lockTrusted, lockPublish, lockSearchPath, lockHostEnv, lockSecrets, lockDev, lockScope, lockDelegation,
}

func unlockHint(name string) string {
	return fmt.Sprintf("remove it, or ask for ceiling: {unlocked: [%s]} in that policy", name)
}

// deriveLocks works out what a layer closes to those below it. It comes before the layers above are merged in.
func (l *loader) deriveLocks(baseline bool) {
	p, n := l.policy, l.policy.Network
	lock := func(because bool, names ...string) {
		for _, name := range names {
			if because && l.unlocked[name] == "" {
				p.locks[name] = l.layer
			}
		}
	}
	anyRule := func(test func(*netRule) bool) bool { return slices.ContainsFunc(n.allow, test) }
	capped, sensitive := len(n.ceilings) > 0, len(p.Files.Sensitive.Rules) > 0
	capsTrust := slices.ContainsFunc(n.ceilings, ceiling.trusts)
	m := p.Models
	readsRequests := m.Allow.Set || m.ProviderTools.Set || m.MCPAllow.Set || m.MCPDeny.Set || m.Tokens != 0 || m.StoreText || p.origins["models.context"] != "" ||
		len(p.Rego) > 0 || len(p.Detections.Rules) > 0 || len(p.Decoys) > 0 || anyRule(func(r *netRule) bool { return r.rate != Rate{} })

	lock(baseline, lockExcept, lockWaivers, lockCritical, lockCapture, lockGrace, lockScope)
	lock(baseline && !n.learning, lockLearn)
	// With these, a name that is listed could lead anywhere.
	lock(capped || sensitive && anyRule(func(r *netRule) bool { return r.trusted }), lockHosts, lockResolvers, lockTrust, lockProxy)
	lock(capped, lockPublish)
	lock(len(n.deny)+len(n.ask) > 0, lockProxy)
	lock(len(p.Secrets) > 0, lockTrust)
	lock(readsRequests && !capped, lockUninspected) // a ceiling names the protocols itself
	lock(sensitive && !capsTrust, lockTrusted)
	lock(p.Processes.Restricted, lockSearchPath)
	lock(slices.ContainsFunc(p.shareCeilings, func(c shareCeiling) bool { return !c.writable }), lockDev)
	for name := range l.locked {
		p.locks[name] = l.layer
	}
	l.firmPrograms = p.Processes.Restricted && !n.learning
	l.firmModels = (m.Allow.Set || m.MCPAllow.Set) && !n.learning
}

// forbid refuses a part of a field that cannot change. A sandbox that has it already falls short instead.
func (l *loader) forbid(f field, why string) {
	l.forbidAt(f.pos, f.name, hinted("remove it, or ask for a change to that policy", "%s", why))
}

func (l *loader) forbidAt(pos position, name string, err error) {
	if l.opts.lenient {
		l.unmet = append(l.unmet, topName(name))
	} else {
		l.report(at(pos, name, err))
	}
}

// overrule notes a part of a policy that is left out.
func (l *loader) overrule(origin, format string, args ...any) {
	if len(l.policy.Overruled) < maxErrors {
		l.policy.Overruled = appendNew(l.policy.Overruled, origin+" is overruled: "+fmt.Sprintf(format, args...))
	}
}
