package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// Narrowing is what a child takes away from its parent's policy. Narrowed can only take away, whatever
// it holds. Check is there to tell the one who asks, and the log, that it wants more than the parent has.
type Narrowing struct {
	// These are what is asked for, until the caller puts in what the child's view has. Workspace may be empty until then.
	Workspace   WorkspaceMode
	Read, Write []string

	inherit bool
	text    []byte
	own     *Policy             // as a loader has read it
	secrets map[string][]string // the hosts, by name
}

// Hosts lists the destinations that are asked for.
func (n *Narrowing) Hosts() (hosts []string) {
	for _, r := range n.own.Network.allow {
		hosts = append(hosts, r.destinationWords())
	}
	return asSet(hosts)
}

// Secrets lists the names of the secrets that are asked for.
func (n *Narrowing) Secrets() []string { return slices.Sorted(maps.Keys(n.secrets)) }

// Env lists the variables that it sets, as NAME=value.
func (n *Narrowing) Env() (env []string) {
	for _, v := range n.own.Env {
		if !v.FromHost {
			env = append(env, v.Name+"="+v.Value)
		}
	}
	return env
}

// Added returns the rules that it adds for the guard: a policy with only Files.Rules and Processes.Deny.
func (n *Narrowing) Added() *Policy {
	return &Policy{Files: Files{Rules: n.own.Files.Rules}, Processes: n.own.Processes}
}

// LimitTime ends the child after d, unless that is zero or its policy says less.
func (n *Narrowing) LimitTime(d time.Duration) {
	if limits := &n.own.Limits; d > 0 && (limits.Time == 0 || d < limits.Time) {
		limits.Time, n.own.origins["limits.time"] = d, childLabel+":--timeout"
	}
}

// Check names the first thing that is asked for and that parent lacks, but for files. Now is parent's network under its restrictions.
func (n *Narrowing) Check(parent *Policy, now *Network) error {
	for _, name := range n.Secrets() {
		i := slices.IndexFunc(parent.Secrets, func(s Secret) bool { return s.Name == name })
		if i < 0 {
			return fmt.Errorf("the parent has no secret %s", name)
		}
		for _, host := range n.secrets[name] {
			if !slices.ContainsFunc(parent.Secrets[i].Hosts, func(pattern string) bool { return matchName(pattern, host) }) {
				return fmt.Errorf("the parent's secret %s is not for %s", name, host)
			}
		}
	}
	for _, r := range n.own.Network.allow {
		if why := now.lacks(r); why != "" {
			return fmt.Errorf("the parent lacks %s: %s", r, why)
		}
	}
	for _, v := range n.own.Env {
		if v.FromHost && !slices.Contains(parent.Env, v) {
			return fmt.Errorf("the parent does not get the host's variable %s", v.Name)
		}
	}
	own, above := n.own.Limits, parent.Limits
	for i, pair := range [][2]int64{{own.Disk, above.Disk}, {int64(own.Processes), int64(above.Processes)}, {own.Egress, above.Egress}, {n.own.Models.Tokens, parent.Models.Tokens}} {
		if pair[1] != 0 && pair[0] > pair[1] {
			return fmt.Errorf("limits.%s is above the parent's", []string{"disk", "processes", "egress", "tokens"}[i])
		}
	}
	return nil
}

// lacks says why n does not open what an allow rule does, as far as its ends show. Paths, headers and programs are left to each request.
func (n *Network) lacks(r *netRule) (why string) {
	hosts := []string{strings.Replace(r.host, "*", "any-name", 1)}
	if r.cidr.IsValid() {
		hosts = []string{r.cidr.Addr().String(), lastOf(r.cidr).String()}
	}
	for _, host := range hosts {
		for _, port := range r.probePorts() {
			why = n.lacksTarget(r, Target{Host: host, Port: port, Transport: r.probeTransport()})
			if either := r.ports == nil && r.protocol == ""; either == (why == "") { // one of HTTP and HTTPS will do
				break
			}
		}
		if why != "" {
			break
		}
	}
	return why
}

func (n *Network) lacksTarget(r *netRule, t Target) string {
	if d := n.DecideConnect(t); !d.Allowed {
		return d.Reason
	} else if n.Learns(t) {
		return ""
	}
	fitting := slices.DeleteFunc(slices.Clone(n.allow), func(q *netRule) bool {
		fits := q.protocol == r.protocol || q.protocol == ProtocolTCP || q.protocol == ProtocolTLS && r.inspects() && r.protocol != ProtocolHTTP ||
			q.inspects() && r.inspects() && (q.protocol == "" || r.protocol == "")
		return !fits || !q.coversHost(t.Host, literalAddr(t.Host)) || !q.reaches(t)
	})
	if len(fitting) == 0 {
		return "no rule allows it over that protocol"
	}
	for _, method := range r.methods {
		if !slices.ContainsFunc(fitting, func(q *netRule) bool { return q.coversMethod(method) }) {
			return "no rule allows the method " + method
		}
	}
	return ""
}

func (r *netRule) probeTransport() string {
	if isTransport(r.protocol) {
		return r.protocol
	}
	return ProtocolTCP
}

func (r *netRule) probePorts() (ports []uint16) {
	for _, span := range r.ports {
		ports = appendNew(ports, span.first, span.last)
	}
	if ports = slices.DeleteFunc(ports, func(port uint16) bool { return port == dnsPort }); len(ports) > 0 {
		return ports
	} else if r.protocol == "" {
		return []uint16{80, 443}
	}
	return []uint16{usualPort(r.protocol)}
}

// Narrowed returns the policy of a child. It is p itself, with denials added, limits lowered and its hosts under one more ceiling.
func (p *Policy) Narrowed(n *Narrowing) *Policy {
	child, network, own := *p, *p.Network, n.own
	child.Network, child.origins, child.Overruled = &network, maps.Clone(p.origins), nil
	network.deny = slices.Concat(network.deny, own.Network.deny)
	if !n.inherit {
		network.ceilings = append(slices.Clip(network.ceilings), ceiling{id: childLabel + ":network.allow", rules: &Network{allow: own.Network.allow}})
		child.Secrets = n.keptSecrets(p.Secrets)
	}
	child.Files.Workspace, child.Files.Read, child.Files.Write, child.Files.Links = cmp.Or(n.Workspace, WorkspaceNone), n.Read, n.Write, nil
	child.Files.Rules.Rules = slices.Concat(p.Files.Rules.Rules, own.Files.Rules.Rules)
	child.Processes.Deny = slices.Concat(p.Processes.Deny, own.Processes.Deny)
	child.Env = slices.Concat(p.Env, slices.DeleteFunc(slices.Clone(own.Env), func(v EnvVar) bool { return v.FromHost }))

	lower(&child, own, "limits.disk", &child.Limits.Disk, own.Limits.Disk)
	lower(&child, own, "limits.processes", &child.Limits.Processes, min(own.Limits.Processes, cmp.Or(p.Limits.Processes, access.DefaultProcesses)))
	lower(&child, own, "limits.time", &child.Limits.Time, own.Limits.Time)
	lower(&child, own, "limits.egress", &child.Limits.Egress, own.Limits.Egress)
	lower(&child, own, "limits.tokens", &child.Models.Tokens, own.Models.Tokens)
	child.Delegation.Depth = max(0, p.Delegation.Depth-1)
	if origin := own.origins["delegation.depth"]; origin != "" && own.Delegation.Depth < child.Delegation.Depth {
		child.Delegation.Depth, child.origins["delegation.depth"] = own.Delegation.Depth, origin
	}
	child.narrowings = append(slices.Clip(p.narrowings), n.text)
	child.Digest = child.digest()
	return &child
}

// lower sets a limit, where zero means none, if own's is tighter.
func lower[T ~int | ~int64](p, own *Policy, name string, to *T, limit T) {
	if limit != 0 && (*to == 0 || limit < *to) {
		*to, p.origins[name] = limit, own.origins[name]
	}
}

func (n *Narrowing) keptSecrets(all []Secret) (kept []Secret) {
	for _, s := range all {
		if asked, ok := n.secrets[cmp.Or(s.ClientOf, s.Name)]; ok {
			s.Hosts = slices.DeleteFunc(slices.Clone(asked), func(host string) bool {
				return !slices.ContainsFunc(s.Hosts, func(pattern string) bool { return matchName(pattern, host) })
			})
			kept = append(kept, s)
		}
	}
	return kept
}
