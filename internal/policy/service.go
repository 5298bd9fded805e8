package policy

import (
	"cmp"
	"slices"
)

// The IDs of what a Service adds.
const (
	serviceRule  = "compose"
	internalRule = "compose:internal"
)

// Service is what a Compose file adds to the policy of a group's member, as flags do to that of a run.
// It stays when the policy is replaced. Groups and snapshots store it, so its fields keep their names.
type Service struct {
	Env []EnvVar `json:",omitempty"` // with their values
	// CPU, Memory and Processes hold where they are tighter than the policy's limits.
	CPU       float64 `json:",omitempty"`
	Memory    int64   `json:",omitempty"`
	Processes int     `json:",omitempty"`
	// Internal means that all of its networks are, so that nothing outside the group can be allowed.
	Internal bool `json:",omitempty"`
	// Hide lists the policies and the secrets' files of the whole group.
	Hide []string `json:",omitempty"`
}

const internalHint = "add the service to a network that is not internal, or allow it only peers"

// readService comes after the sandbox's own policy, and before the layers.
func (l *loader) readService() {
	s, p := l.opts.Service, l.policy
	if p.Origin.Service = s; s == nil {
		return
	}
	if p.origins["files.workspace"] == "" {
		p.Files.Workspace, p.origins["files.workspace"] = WorkspaceNone, serviceRule
	}
	tightenLimit(p, "limits.cpu", &p.Limits.CPU, s.CPU)
	tightenLimit(p, "limits.memory", &p.Limits.Memory, s.Memory)
	tightenLimit(p, "limits.processes", &p.Limits.Processes, s.Processes)
	place := position{file: cmp.Or(l.opts.File, "policy")}
	if l.opts.root != nil {
		place = l.opts.root.pos
	}
	for _, v := range s.Env {
		f := field{&value{pos: place}, "environment", &document{loader: l}}
		if i := slices.IndexFunc(p.Env, func(other EnvVar) bool { return other.Name == v.Name }); i >= 0 {
			p.Env[i], l.env[i] = v, f
		} else {
			p.Env, l.env = append(p.Env, v), append(l.env, f)
		}
		p.origins["env "+v.Name] = serviceRule
	}
	p.Sources = appendNew(p.Sources, s.Hide...)
	if !s.Internal {
		return
	}
	if i := slices.IndexFunc(p.Network.allow, func(r *netRule) bool { return r.peer == "" }); i >= 0 {
		r := p.Network.allow[i]
		l.report(at(place, r.id, hinted(internalHint, "the service is only on internal networks, so it cannot be allowed %s", r.destinationWords())))
	} else if p.Learning() {
		l.report(at(place, "mode", hinted(internalHint, "the service is only on internal networks, so it cannot learn hosts")))
	}
}

func tightenLimit[T int | int64 | float64](p *Policy, name string, limit *T, to T) {
	if to > 0 && (*limit == 0 || to < *limit) {
		*limit, p.origins[name] = to, serviceRule
	}
}

// keepInternal takes back what the layers have opened for a member that is only on internal networks.
func (l *loader) keepInternal() {
	if n := l.policy.Network; l.policy.internal() {
		n.allow, n.learning = slices.DeleteFunc(slices.Clone(n.allow), func(r *netRule) bool { return r.peer == "" }), false
	}
}

func (p *Policy) internal() bool { return p.Origin.Service != nil && p.Origin.Service.Internal }

func (d *description) service() {
	if d.section = "network"; d.internal() {
		d.say(internalRule, "allow nothing outside the group")
	}
}
