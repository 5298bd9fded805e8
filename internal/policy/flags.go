package policy

import (
	"slices"
	"strings"
)

// The IDs of rules that come from the command line.
const (
	allowFlag  = "--allow"
	secretFlag = "--secret"
)

func (l *loader) readFlags(above *loader) {
	var central []*netRule
	if above != nil {
		central = above.policy.Network.allow
	}
	for _, s := range l.opts.Allow {
		r, _, err := flagRule(allowFlag, s)
		if err == nil {
			err = l.policy.Network.add(r)
		}
		if err != nil {
			l.report(at(position{file: allowFlag}, "", err))
		}
	}
	for _, s := range l.opts.Secrets {
		if err := l.readSecretFlag(s, central); err != nil {
			l.report(at(position{file: secretFlag}, "", err))
		}
	}
}

// flagRule returns the allow rule for HOST[:PORT], and HOST as it was written.
func flagRule(id, s string) (*netRule, string, error) {
	r := &netRule{id: id}
	host, port, err := splitHostPort(s)
	if err == nil {
		r.ports, err = onePort(port), r.setHost(host)
	}
	if err == nil && port == dnsPort {
		return nil, "", r.check()
	}
	if err != nil {
		return nil, "", hinted("give HOST or HOST:PORT, as in example.com, '*.example.com' or example.com:8443; "+
			"repeat the flag for more hosts, and use a policy file for ranges and paths", "%w", err)
	}
	return r, host, nil
}

func (l *loader) readSecretFlag(s string, central []*netRule) error {
	name, destination, ok := strings.Cut(s, "@")
	if !ok || !variableName.MatchString(name) { // s is not quoted: it might hold the value
		return hinted("export the value, then name its variable, as in --secret GITHUB_TOKEN@api.github.com", "expected VAR@HOST")
	}
	r, host, err := flagRule(secretFlag, destination)
	if err != nil {
		return err
	}
	if host, err = secretHost(host); err != nil {
		return err
	}
	if err := l.addSecret(Secret{Name: name, Env: name, Hosts: []string{host}}, secretFlag); err != nil {
		return err
	}
	// Adding a credential must not widen a rule that narrows the same host to some methods or paths.
	// Nor must it turn on inspection where the policy passes TLS untouched.
	n, port := l.policy.Network, usualPort(ProtocolHTTPS)
	if r.ports != nil {
		port = r.ports[0].first
	}
	if slices.ContainsFunc(slices.Concat(central, n.allow), func(other *netRule) bool {
		return other.coversHost(host, literalAddr(host)) && (other.coversScheme(port, true) || carriesHTTP(other.protocol) && other.coversPort(port))
	}) {
		return nil
	}
	r.protocol = ProtocolHTTPS
	return n.add(r)
}
