package policy

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// childLabel begins the IDs of a Narrowing's rules.
const childLabel = "child"

// ChildWish is what a workload asks for a child with. All of it is hostile.
type ChildWish struct {
	Policy              []byte // may be empty
	Allow, Secrets, Env []string
	// Inherit asks for all the hosts, secrets and shares that the parent has.
	Inherit bool
}

// ReadNarrowing reads a wish, whose paths start from workspace and home. It looks at nothing of this machine,
// and knows no key that would. Its error joins one for each fault.
func ReadNarrowing(wish ChildWish, workspace, home string) (*Narrowing, error) {
	l := newLoader(Options{Home: home, Getenv: func(string) string { return "" }, Running: new(Policy), offline: true}, workspace)
	n := &Narrowing{inherit: wish.Inherit, text: wish.Policy, own: l.policy, secrets: map[string][]string{}}
	doc := &document{loader: l, name: "policy", label: childLabel, dir: workspace, bounds: map[string]bound{}}
	if len(wish.Policy) > 0 {
		if root, err := parseYAML(doc.name, wish.Policy); err != nil {
			l.report(err)
		} else if f := (field{value: root, doc: doc}); f.hasVersion(`a policy begins with "version: 1"`) {
			n.read(f)
		}
	}
	flags := func(name string, values []string, read func(string) error) {
		for _, value := range values {
			if err := read(value); err != nil {
				l.report(at(position{file: name}, "", err))
			}
		}
	}
	flags(allowFlag, wish.Allow, func(s string) error {
		r, _, err := flagRule(childLabel+":"+allowFlag, s)
		if err != nil {
			return err
		}
		return n.own.Network.add(r)
	})
	flags(secretFlag, wish.Secrets, n.readSecretFlag)
	flags("--env", wish.Env, func(s string) error {
		name, value, given := strings.Cut(s, "=")
		if !variableName.MatchString(name) || !given || strings.Contains(value, "\x00") || len(n.own.Env) >= maxEnv {
			return hinted("write NAME=value", "expected up to %d variables, each with a value", maxEnv)
		}
		n.own.Env = append(n.own.Env, EnvVar{Name: name, Value: value})
		return nil
	})
	return n, errors.Join(l.errs...)
}

// only reads a mapping of which a child may state the known keys. The others are its parent's to decide.
func only(known readers) func(field) {
	return func(f field) {
		f.pairs(func(key, val field) {
			if read := known[key.text]; read != nil {
				read(val)
			} else {
				key.failf("the rest is its parent's; here it may have "+strings.Join(slices.Sorted(maps.Keys(known)), ", "), "a child's policy cannot have %.80q", key.text)
			}
		})
	}
}

func (n *Narrowing) read(top field) {
	l := top.doc.loader
	paths := func(to *[]string) func(field) {
		return each(func(f field) {
			if p, ok := f.path(l.workspace); ok && len(n.Read)+len(n.Write) >= maxShares {
				f.failf("name a folder that holds several of them", "more than %d shared paths in all", maxShares)
			} else if ok {
				*to = appendNew(*to, p)
			}
		})
	}
	checked := func(field) {}
	only(readers{
		"version": checked,
		"limits": func(f field) {
			faults := len(l.errs)
			if only(readers{"disk": checked, "processes": checked, "time": checked, "egress": checked, "tokens": checked})(f); len(l.errs) == faults {
				l.readLimits(f)
			}
		},
		"env": each(l.readEnv),
		"files": only(readers{
			"workspace": func(f field) {
				mode, _ := f.choice([]string{string(WorkspaceNone), string(WorkspaceRead), string(WorkspaceWrite)})
				n.Workspace = WorkspaceMode(mode)
			},
			"read":  paths(&n.Read),
			"write": paths(&n.Write),
			"deny": each(func(f field) {
				if base, rest, ok := f.pattern(l.workspace); ok {
					l.addFileRule(access.FileRule{ID: f.ruleID(), Effect: access.Denied}, joinPattern(base, rest))
				}
			}),
		}),
		"processes": only(readers{"deny": each(func(f field) {
			if strings.Contains(f.text, "/") {
				f.failf("give its name or its digest", "a child's policy cannot deny a program by path, as no symlink is followed for it")
			} else {
				readProcessRule(f, &l.policy.Processes.Deny)
			}
		})}),
		"network":    only(readers{"allow": each(func(f field) { readChildRule(f, false) }), "deny": each(func(f field) { readChildRule(f, true) })}),
		"secrets":    func(f field) { f.pairs(n.readSecret) },
		"delegation": only(readers{"depth": l.count(&l.policy.Delegation.Depth, MaxDepth)}),
	})(top)
}

func readChildRule(f field, denies bool) {
	for _, key := range []string{"rate", "trusted", "peer"} {
		if val, ok := f.lookup(key); ok {
			val.failf("remove it: rates and trust are its parent's, and it has no peers", "a child's policy cannot have %q", key)
			return
		}
	}
	f.doc.loader.readRule(f, &netRule{id: f.ruleID(), denies: denies})
}

func (n *Narrowing) readSecret(key, f field) {
	const example = "write it like TOKEN: {hosts: [api.example.com]}"
	if key.kind != kindText || !variableName.MatchString(key.text) {
		key.failf("use only letters, digits and _", "a secret's name must be a variable's name")
	} else if f.is(kindMap, example) && !f.has("hosts") {
		f.failf(example, "a secret needs hosts")
	} else if f.kind == kindMap {
		only(readers{"hosts": eachOfSome(func(f field) {
			if s, ok := f.word(); ok {
				if host, err := secretHost(s); !f.fail(err) {
					n.secrets[key.text] = appendNew(n.secrets[key.text], host)
				}
			}
		})})(f)
	}
}

func (n *Narrowing) readSecretFlag(s string) error {
	name, destination, ok := strings.Cut(s, "@")
	if !ok || !variableName.MatchString(name) {
		return hinted("name a secret of the parent's, as in --secret GITHUB_TOKEN@api.github.com", "expected VAR@HOST")
	}
	r, host, err := flagRule(childLabel+":"+secretFlag, destination)
	if err == nil {
		host, err = secretHost(host)
	}
	if err != nil {
		return err
	}
	n.secrets[name], r.protocol = appendNew(n.secrets[name], host), ProtocolHTTPS
	// As in zariba run, a credential does not widen a rule that narrows its host.
	if slices.ContainsFunc(n.own.Network.allow, func(other *netRule) bool {
		return other.coversHost(host, literalAddr(host)) && other.coversScheme(r.probePorts()[0], true)
	}) {
		return nil
	}
	return n.own.Network.add(r)
}
