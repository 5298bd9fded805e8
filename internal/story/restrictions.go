package story

import (
	"path"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	maxRestrictions = 4096 // in force or lifted, the last ones
	maxGrounds      = 3    // that are told for one denial
)

type restriction struct {
	seq, finding   uint64
	action, target string
	lifted         bool
}

// restrictions follows what is laid over the policy.
type restrictions []restriction

func (rs *restrictions) see(e *event.Event) {
	p := e.Policy
	if e.Verdict == event.Deny {
		return
	}
	alike := 0
	for i := range *rs {
		r := &(*rs)[i]
		if r.action == p.Lift && r.finding == p.Finding && r.target == p.Target {
			r.lifted = true
		}
		if !r.lifted && r.action == p.Restrict && r.target == p.Target {
			alike++
		}
	}
	// A flood of one restriction must not push out the others.
	if p.Restrict == "" || alike >= 16 {
		return
	}
	if len(*rs) == maxRestrictions {
		i := max(0, slices.IndexFunc(*rs, func(r restriction) bool { return r.lifted }))
		*rs = slices.Delete(*rs, i, i+1)
	}
	*rs = append(*rs, restriction{seq: e.Seq, finding: p.Finding, action: name(p.Restrict), target: strings.Clone(p.Target)})
}

// behind returns the Seq of the policy changes under which e was denied. If all that fit have been
// lifted, the denial was decided just before that, and it returns the last.
func (rs restrictions) behind(e *event.Event) (seqs []uint64) {
	var lifted uint64
	for _, r := range rs {
		switch {
		case !r.denies(e):
		case r.lifted:
			lifted = r.seq
		case len(seqs) < maxGrounds:
			seqs = append(seqs, r.seq)
		}
	}
	if seqs == nil && lifted != 0 {
		return []uint64{lifted}
	}
	return seqs
}

func (r restriction) denies(e *event.Event) bool {
	switch action := policy.Action(r.action); e.Rule {
	case policy.SensitiveRule:
		return action == "sensitive"
	case policy.IsolateRule:
		return action == policy.Isolate || action == policy.Freeze || action == policy.Kill
	case policy.FleetBlockRule: // its reason names the target, also for a name that leads into a range
		return action == "fleet-block" && strings.Contains(" "+e.Reason, " "+r.target+" is blocked for the fleet")
	case policy.FleetListRule:
		return action == "blocklist" && strings.HasSuffix(e.Reason, " "+r.target)
	case policy.BlockRule:
		if action != policy.BlockIt || r.target == "" {
			return false
		}
		if host, _ := destination(e); policy.MatchHost(r.target, host) || e.Net != nil && e.Net.Addr == r.target {
			return true
		}
		is := func(exe string) bool { return exe == r.target || path.Base(exe) == r.target }
		p := e.Process
		return p != nil && (is(p.Exe) || p.Name == r.target || slices.ContainsFunc(p.Ancestors, is))
	}
	return false
}

// destination returns where e goes on the network. The host is "" if it goes nowhere.
func destination(e *event.Event) (host string, port uint16) {
	switch {
	case e.HTTP != nil:
		return e.HTTP.Host, e.HTTP.Port
	case e.DNS != nil:
		return e.DNS.Name, 0
	case e.Secret != nil:
		return e.Secret.Host, 0
	case e.Net == nil:
		return "", 0
	case e.Net.Host != "":
		return e.Net.Host, e.Net.Port
	}
	return e.Net.Addr, e.Net.Port
}
