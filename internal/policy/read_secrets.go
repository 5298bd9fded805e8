package policy

import (
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// Limits over all files.
const (
	maxEnv     = 1024
	maxSecrets = 256
)

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// Errors in this file never quote a value or a source: it might be a credential pasted by mistake.

func (l *loader) readEnv(f field) {
	if f.kind == kindMap {
		f.failf(`write "NAME=value", or NAME alone to pass the host's value`, "expected text, found a mapping")
		return
	}
	s, ok := f.anyText()
	if !ok {
		return
	}
	name, val, hasValue := strings.Cut(s, "=")
	v := EnvVar{Name: name, Value: val, FromHost: !hasValue}
	i := slices.IndexFunc(l.policy.Env, func(e EnvVar) bool { return e.Name == name })
	switch {
	case !variableName.MatchString(name):
		f.failf(`write NAME or "NAME=value", with only letters, digits and _ in the name`, "the entry does not begin with a variable's name")
	case strings.Contains(val, "\x00"):
		f.failf("remove it", "the value of %s holds a NUL byte", name)
	case i >= 0 && l.env[i].doc == f.doc:
		f.failf("keep one of the two", "%s is already set by %s", name, l.env[i].name)
	case i >= 0:
		l.policy.Env[i], l.env[i] = v, f
	case len(l.env) >= maxEnv:
		f.failf("list fewer", "more than %d variables in all", maxEnv)
	default:
		l.policy.Env, l.env = append(l.policy.Env, v), append(l.env, f)
	}
	l.policy.origins["env "+name] = f.ruleID()
}

func (l *loader) readSecret(key, f field) {
	const example = `write it like TOKEN: {from: "env:TOKEN", hosts: [api.example.com]}`
	if key.kind != kindText || !variableName.MatchString(key.text) {
		key.failf("use only letters, digits and _", "a secret's name must be a variable's name")
		return
	}
	if !f.is(kindMap, example) {
		return
	}
	secret, faults := Secret{Name: key.text}, len(l.errs)
	f.object(readers{
		"from": func(source field) { l.readSource(source, &secret, f.ruleID()) },
		"hosts": eachOfSome(func(f field) {
			if s, ok := f.word(); ok {
				host, err := secretHost(s)
				f.fail(err)
				secret.Hosts = appendNew(secret.Hosts, host)
			}
		}),
	})
	switch {
	case len(l.errs) > faults:
	case !f.has("from") || !f.has("hosts"):
		f.failf(example, "a secret needs both from and hosts")
	default:
		f.fail(l.addSecret(secret, f.ruleID()))
	}
}

func (l *loader) readSource(f field, secret *Secret, ruleID string) {
	s, ok := f.word()
	switch scheme, rest, _ := strings.Cut(s, ":"); {
	case !ok:
	case scheme == "env" && variableName.MatchString(rest):
		secret.Env = rest
	case scheme == "file" && rest != "":
		dir, rest, ok := f.anchor(rest, f.doc.dir)
		if !ok {
			return
		}
		p := path.Join(dir, rest)
		info, err := os.Stat(p)
		if err == nil && !info.Mode().IsRegular() {
			err = errNotRegular
		}
		if err != nil {
			f.fail(fileError(relativeToPolicy, p, err))
			return
		}
		r := resolve(p)
		secret.File = r.path
		l.addFileRule(access.FileRule{ID: ruleID, Effect: access.Denied}, access.Literal(r.path))
		l.protectLinks(ruleID, r)
	case scheme == "cmd":
		f.fail(notEnforced("the source cmd:"))
	default:
		f.failf(`write "env:VARIABLE" or "file:PATH"; a policy never holds the value itself`, "unknown source")
	}
}

func secretHost(s string) (string, error) {
	host, err := normalizeHostPattern(s)
	if strings.HasPrefix(host, "*") && strings.Count(host, ".") < 2 {
		return "", hinted("name the hosts that issued the secret", "%q would hand the secret to almost anyone", s)
	}
	return host, err
}

func (l *loader) addSecret(secret Secret, origin string) error {
	p, key := l.policy, "secret "+secret.Name
	i := slices.IndexFunc(p.Secrets, func(s Secret) bool { return s.Name == secret.Name })
	switch {
	case i < 0 && len(p.Secrets) >= maxSecrets:
		return hinted("list fewer", "more than %d secrets in all", maxSecrets)
	case i < 0:
		p.Secrets, p.origins[key] = append(p.Secrets, secret), origin
	case p.Secrets[i].Env != secret.Env || p.Secrets[i].File != secret.File:
		return hinted("give both the same source, or rename one", "%s already takes %s from another source", p.origins[key], secret.Name)
	default:
		p.Secrets[i].Hosts = appendNew(p.Secrets[i].Hosts, secret.Hosts...)
		if !strings.HasSuffix(p.origins[key], origin) {
			p.origins[key] += ", " + origin
		}
	}
	return nil
}

// checkSecretsStayOut refuses env entries that would hide a placeholder or carry a real value in.
func (l *loader) checkSecretsStayOut() {
	for i, v := range l.policy.Env {
		for _, s := range l.policy.Secrets {
			switch origin := l.policy.origins["secret "+s.Name]; {
			case v.Name == s.Name:
				l.env[i].failf("remove it from env: a secret's placeholder is set without that", "%s is also a secret (%s)", v.Name, origin)
			case v.FromHost && v.Name == s.Env:
				l.env[i].failf("remove it from env", "%s would carry the real value of the secret %s into the sandbox (%s)", v.Name, s.Name, origin)
			}
		}
	}
}
