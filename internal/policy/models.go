package policy

import (
	"slices"
	"strings"
)

// maxNamePatterns bounds each list of models or tools, over all files.
const maxNamePatterns = 4096

// DefaultContextTokens is the size from which a request to a model counts as oversized.
const DefaultContextTokens = 500_000

// Names is a list of names in which * stands for any text.
type Names struct {
	Set      bool // the policy has the list, if only an empty one
	patterns []namePattern
	within   *Names // the list of a layer above, which a name must be in too
}

type namePattern struct{ id, text string }

// Match returns the ID of the first entry that matches name.
func (n Names) Match(name string) (id string, ok bool) {
	i := slices.IndexFunc(n.patterns, func(p namePattern) bool { return matchStars(p.text, name) })
	if i < 0 {
		return "", false
	}
	if n.within != nil {
		if _, ok := n.within.Match(name); !ok {
			return "", false
		}
	}
	return n.patterns[i].id, true
}

// MatchFold is Match without regard to letter case, which is how a denial must match.
func (n Names) MatchFold(name string) (id string, ok bool) {
	name = strings.ToLower(name)
	i := slices.IndexFunc(n.patterns, func(p namePattern) bool { return matchStars(strings.ToLower(p.text), name) })
	if i < 0 {
		return "", false
	}
	return n.patterns[i].id, true
}

func matchStars(pattern, name string) bool {
	first, pattern, starred := strings.Cut(pattern, "*")
	name, ok := strings.CutPrefix(name, first)
	for ok && starred {
		var part string
		if part, pattern, starred = strings.Cut(pattern, "*"); !starred {
			return strings.HasSuffix(name, part)
		}
		_, name, ok = strings.Cut(name, part)
	}
	return ok && name == ""
}

// Models holds the rules for the agent's own traffic: the sections models and mcp, and limits.tokens.
type Models struct {
	Allow         Names // if Set, only these models
	ProviderTools Names // the tools that a provider may run
	StoreText     bool  // keep prompts, replies and tools' arguments in the log
	Context       int   // tokens from which a request counts as oversized
	Tokens        int64 // that all calls may use together; 0 for no limit
	MCPAllow      Names // if Set, only these MCP tools
	MCPDeny       Names
	Learn         bool // let through what Allow and MCPAllow leave out
}

// DecideRemote says whether a model's provider may reach host, and perhaps its subdomains, for the sandbox.
// That takes no allow rule. A deny rule holds whatever its conditions, since the provider's request is not seen.
func (n *Network) DecideRemote(host string, subdomains bool) Decision {
	addr := n.knownAddr(host)
	for _, r := range n.deny {
		if (r.host != "" || r.cidr.IsValid()) && (r.coversHost(host, addr) || subdomains && inDomain(r.host, host)) {
			return r.decision()
		}
	}
	if d, denied := n.fleet.denies(host, addr); denied {
		return d
	}
	if d, denied := n.fleet.deniesBelow(host); denied && subdomains {
		return d
	}
	return n.capRemote(host, subdomains)
}

// DecideAnyHost is DecideRemote for a tool that can reach every host outside the domains in except. A block
// stops any such tool; the policy's denials of names stop one that fetches whatever the model asks for.
func (n *Network) DecideAnyHost(fetches bool, except []string) Decision {
	for _, r := range n.deny {
		applies := r.id == BlockRule && r.binaries == nil || fetches && r.host != ""
		if applies && !slices.ContainsFunc(except, func(domain string) bool { return inDomain(r.host, domain) }) {
			return r.decision()
		}
	}
	if d, denied := n.fleet.deniesSomeName(except); denied && fetches {
		return d
	}
	if fetches {
		return n.capRemote("*", false)
	}
	return Decision{Allowed: true}
}

func inDomain(pattern, domain string) bool {
	return pattern != "" && strings.HasSuffix("."+pattern, "."+domain)
}

func (n *Names) read(f field) {
	n.Set, f.doc.loader.policy.origins[f.name] = true, f.ruleID()
	each(func(f field) {
		if s, ok := f.word(); ok && len(n.patterns) >= maxNamePatterns {
			f.failf("use * in names", "more than %d entries in all", maxNamePatterns)
		} else if ok {
			n.patterns = append(n.patterns, namePattern{f.ruleID(), s})
		}
	})(f)
}

func (l *loader) readModels(f field) {
	m := &l.policy.Models
	f.object(readers{
		"allow":          m.Allow.read,
		"provider_tools": m.ProviderTools.read,
		"store_text":     func(f field) { m.StoreText, l.policy.origins[f.name] = f.boolean(), f.ruleID() },
		"context": func(f field) {
			if n, ok := f.integer(1, maxTokens); ok {
				m.Context, l.policy.origins[f.name] = n, f.ruleID()
			}
		},
	})
}

func (l *loader) readMCP(f field) {
	f.object(readers{"allow": l.policy.Models.MCPAllow.read, "deny": l.policy.Models.MCPDeny.read})
}

func (d *description) models() {
	list := func(names Names, format string) {
		for _, p := range names.patterns {
			d.say(p.id, format, p.text)
		}
		for above := names.within; above != nil; above = above.within {
			if len(above.patterns) == 0 {
				d.say(ClosedRule, "no rule below the hub's may "+format, "*")
			}
			for _, p := range above.patterns {
				d.say(p.id, "rules below may "+format, p.text)
			}
		}
	}
	m := d.Models
	others := "deny every other %s"
	if m.Learn {
		others = "let every other %s through, and record it"
	}
	d.section = "models"
	if list(m.Allow, "allow the model %s"); m.Allow.Set {
		d.say(d.origins["models.allow"], others, "model")
	}
	list(m.ProviderTools, "let a provider run the tool %s")
	if m.StoreText {
		d.say(d.origins["models.store_text"], "keep prompts, replies and tools' arguments in the log")
	}
	if origin := d.origins["models.context"]; origin != "" {
		d.say(origin, "flag a request of more than %d tokens", m.Context)
	}
	d.section = "mcp"
	list(m.MCPDeny, "deny the tool %s")
	if list(m.MCPAllow, "allow the tool %s"); m.MCPAllow.Set {
		d.say(d.origins["mcp.allow"], others, "tool")
	}
}
