package policy

import (
	"net/url"
	"os"
	"path"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// Limits over all files.
const (
	maxEnv     = 1024
	maxSecrets = 256
)

const minRefresh = time.Second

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
		"from": func(source field) {
			s := l.readSource(source, f.ruleID())
			secret.Env, secret.File, secret.Command, secret.Dir = s.Env, s.File, s.Command, s.Dir
		},
		"refresh": func(f field) {
			var ok bool
			if secret.Refresh, ok = f.duration(); ok && secret.Refresh < minRefresh {
				f.failf("give 1s or more", "%s is too often", f.text)
			}
		},
		"oauth": func(oauth field) { secret.OAuth = l.readOAuth(oauth, f.ruleID()) },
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
	case secret.Refresh != 0 && secret.Env != "" && secret.OAuth == nil:
		f.failf("remove refresh, or use a file: or cmd: source", "a variable does not change while Zariba runs, so it cannot be refreshed")
	default:
		f.fail(l.addSecret(secret, f.ruleID()))
	}
}

func (l *loader) readOAuth(f field, ruleID string) *OAuth {
	const example = "write it like {token_url: https://auth.example.com/token, client_id: my-client}"
	if !f.is(kindMap, example) {
		return nil
	}
	o := &OAuth{}
	f.object(readers{
		"token_url":     func(f field) { o.TokenURL = f.tokenURL() },
		"client_id":     func(f field) { o.ClientID, _ = f.word() },
		"client_secret": func(f field) { o.ClientSecret = l.readSource(f, ruleID) },
		"scopes": eachOfSome(func(f field) {
			s, _ := f.word()
			if strings.ContainsAny(s, ` "\`) {
				f.failf("give each scope an entry of its own", "a scope holds no space, quote or backslash")
			}
			o.Scopes = appendNew(o.Scopes, s)
		}),
	})
	if !f.has("token_url") || !f.has("client_id") {
		f.failf(example, "oauth needs both token_url and client_id")
	}
	return o
}

func (f field) tokenURL() string {
	s, ok := f.word()
	if !ok {
		return ""
	}
	if u, err := url.Parse(s); err == nil && u.Scheme == ProtocolHTTPS && u.User == nil && u.Fragment == "" {
		if server, err := parseProxy("https://" + u.Host); err == nil {
			u.Host = strings.TrimSuffix(server.Host, ":443")
			return u.String()
		}
	}
	f.failf("write it like https://auth.example.com/token", "expected an https URL without credentials or a fragment")
	return ""
}

func (l *loader) readSource(f field, ruleID string) (source Source) {
	s, ok := f.word()
	switch scheme, rest, _ := strings.Cut(s, ":"); {
	case !ok:
	case scheme == "env" && variableName.MatchString(rest):
		source.Env = rest
	case scheme == "file" && rest != "":
		dir, rest, ok := f.anchor(rest, f.doc.dir)
		if !ok {
			break
		}
		p := path.Join(dir, rest)
		info, err := os.Stat(p)
		if err == nil && !info.Mode().IsRegular() {
			err = errNotRegular
		}
		if err != nil {
			f.fail(fileError(relativeToPolicy, p, err))
			break
		}
		r := resolve(p)
		source.File = r.path
		l.addFileRule(access.FileRule{ID: ruleID, Effect: access.Denied}, access.Literal(r.path))
		l.protectLinks(ruleID, r)
	case scheme == "cmd" && strings.TrimSpace(rest) != "":
		source.Command, source.Dir = strings.TrimSpace(rest), f.doc.dir
	default:
		f.failf(`write "env:VARIABLE", "file:PATH" or "cmd:COMMAND"; a policy never holds the value itself`, "unknown source")
	}
	return source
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
	case p.Secrets[i].Source() != secret.Source() || p.Secrets[i].Refresh != secret.Refresh || !reflect.DeepEqual(p.Secrets[i].OAuth, secret.OAuth):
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
			case v.FromHost && (v.Name == s.Env || s.OAuth != nil && v.Name == s.OAuth.ClientSecret.Env):
				l.env[i].failf("remove it from env", "%s would carry the real value of the secret %s into the sandbox (%s)", v.Name, s.Name, origin)
			}
		}
	}
}
