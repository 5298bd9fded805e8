package policy

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// driftEvents selects the events that can hold an act.
const driftEvents = `kind in ["process.exec", "file.load", "file.open", "file.missing", "file.create", "file.write", "file.rename", "file.delete",
	"dns.query", "net.connect", "http.request"]`

// readProfile adds a case to the drift rule. A run must keep to the profile of each file that names one.
func (l *loader) readProfile(f field) {
	c := DetectionCase{When: Phrase{Text: driftEvents}, Severity: "medium", Quiet: defaultQuiet}
	file := func(f field) {
		if p, data, ok := f.file(maxFileBytes); ok {
			p = l.addSource(p)
			c.Profile = l.parseProfile(p, data)
			c.Profile.Name = l.short(p)
		}
	}
	if f.kind != kindMap {
		file(f)
	} else if f.object(readers{"file": file, "severity": func(f field) { c.Severity = f.anyCase(Severities) }}); !f.has("file") {
		f.failf("write profile: FILE, or profile: {file: FILE, severity: high}", "file is missing")
	}
	if c.Profile == nil {
		return
	}
	rules := &l.policy.Detections.Rules
	i := slices.IndexFunc(*rules, func(r DetectionRule) bool { return r.ID.Text == DriftRule })
	if i < 0 {
		*rules = append(*rules, DetectionRule{
			ID: Phrase{DriftRule, &f}, About: "The sandbox does, or tries, what its profile does not have.", Origin: f.ruleID(), Cases: []DetectionCase{c}, owner: f.doc,
		})
		return
	}
	rule := &(*rules)[i]
	if len(rule.Cases) == 0 || rule.Cases[0].Profile == nil {
		f.failf("give that rule another id", "there is already a rule %q, at %s", DriftRule, rule.ID.at.pos)
		return
	}
	rule.Cases = append(rule.Cases, c)
	gravestFirst(rule.Cases)
}

// gravestFirst sorts cases, since an event has one finding, from the first case that gives one.
func gravestFirst(cases []DetectionCase) {
	slices.SortStableFunc(cases, func(a, b DetectionCase) int {
		return slices.Index(Severities, b.Severity) - slices.Index(Severities, a.Severity)
	})
}

// ParseProfile reads a profile that belongs to no policy. Of opts it uses Workspace and Home.
func ParseProfile(name string, data []byte, opts Options) (*Profile, error) {
	l := &loader{opts: opts, workspace: opts.Workspace}
	p := l.parseProfile(name, data)
	return p, errors.Join(l.errs...)
}

func (l *loader) parseProfile(name string, data []byte) *Profile {
	p := &Profile{Name: name, roots: []string{l.workspace}}
	if path.IsAbs(l.opts.Home) {
		p.roots = append(p.roots, l.resolve(l.opts.Home).path)
	}
	root, err := parseYAML(name, data)
	if err != nil {
		l.report(err)
		return p
	}
	f := field{value: root, doc: &document{loader: l, name: name}}
	if !f.hasVersion(`a profile begins with "version: 1"; zariba profile writes one`) {
		return p
	}
	r := &profileReader{loader: l}
	keys := r.readers(&p.done)
	keys["version"] = func(field) {}
	keys["denied"] = func(f field) { f.object(r.readers(&p.refusals)) }
	f.object(keys)
	p.digest = fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%q", asSet(r.said))))
	return p
}

type profileReader struct {
	*loader
	said []string // each entry, so that order, layout and comments do not count in the digest
}

func (r *profileReader) note(f field, entry ...any) {
	section, _, _ := strings.Cut(f.name, "[")
	r.said = append(r.said, fmt.Sprintf("%q %q", section, entry))
}

func (r *profileReader) readers(b *behaviour) readers {
	code := func(class ActClass) func(field) {
		return func(f field) {
			f.pairs(func(key, val field) {
				if pattern, ok := r.filePattern(key); ok {
					hashes := val.hashes()
					b.paths[class].add(pattern, hashes)
					r.note(key, pattern, asSet(hashes))
				}
			})
		}
	}
	files := func(class ActClass) func(field) {
		return each(func(f field) {
			if pattern, ok := r.filePattern(f); ok {
				b.paths[class].add(pattern, nil)
				r.note(f, pattern)
			}
		})
	}
	return readers{
		"programs":  code(ActProgram),
		"libraries": code(ActLibrary),
		"files":     func(f field) { f.object(readers{"read": files(ActRead), "write": files(ActWrite)}) },
		"destinations": each(func(f field) {
			if s, ok := f.word(); ok {
				b.destinations = append(b.destinations, f.site(s, "", ProtocolTCP, ProtocolUDP, ProtocolICMP))
				r.note(f, s)
			}
		}),
		"requests": func(f field) { f.pairs(func(key, val field) { r.readRequests(b, key, val) }) },
	}
}

var methodAndOrigin = regexp.MustCompile(`^(\S+) +(\S+)$`)

// IsProfileMethod is false of what looks like a pattern or a list of methods, which would match nothing.
func IsProfileMethod(method string) bool { return !strings.ContainsAny(method, "*?,|/{}[]") }

func (r *profileReader) readRequests(b *behaviour, key, paths field) {
	text, ok := key.word()
	parts := methodAndOrigin.FindStringSubmatch(text)
	if parts == nil {
		if ok {
			key.failf(`write "GET https://api.example.com", with a list of paths`, "%q is not a method and an origin", text)
		}
		return
	}
	if !IsProfileMethod(parts[1]) {
		key.failf("give each method an entry of its own", "%q is not one method", parts[1])
	}
	s := key.site(parts[2], ProtocolHTTPS, ProtocolHTTP)
	s.method, b.requests = strings.ToUpper(parts[1]), append(b.requests, s)
	eachOfSome(func(f field) {
		if pattern, ok := f.word(); ok && !path.IsAbs(pattern) {
			f.failf(`begin it with "/"`, "%q is not the path of a request", pattern)
		} else if pattern = path.Clean(pattern); ok && f.isGlob(pattern) {
			s.paths.add(pattern, nil)
			r.note(key, text, pattern)
		}
	})(paths)
}

// site reads [PROTOCOL://]HOST[:PORT].
func (f field) site(text string, protocols ...string) *site {
	hint := "write a name that is only looked up, tcp://HOST:PORT, udp://HOST:PORT or icmp://HOST"
	if protocols[0] != "" {
		hint = `write "GET https://HOST[:PORT]", and list the paths below it`
	}
	s := new(site)
	if protocol, rest, ok := strings.Cut(text, "://"); ok {
		s.protocol, text = strings.ToLower(protocol), strings.TrimSuffix(rest, "/")
	}
	host, port, err := splitHostPort(text)
	if err == nil {
		s.host, err = normalizeHostPattern(host)
	}
	s.port = cmp.Or(port, schemePort(s.protocol))
	if portless := s.protocol == "" || s.protocol == ProtocolICMP; err != nil {
		f.failf(hint, "%w", err)
	} else if !slices.Contains(protocols, s.protocol) || portless != (s.port == 0) {
		f.failf(hint, "%q has a wrong or missing protocol or port", f.text)
	}
	return s
}

// filePattern reads a pattern, which starts from the workspace unless it begins with / or ~.
func (r *profileReader) filePattern(f field) (string, bool) {
	s, ok := f.word()
	if !ok {
		return "", false
	}
	if rest, home := strings.CutPrefix(s+"/", "~/"); home {
		if !path.IsAbs(r.opts.Home) {
			f.failf("set HOME, or write the whole path", "~ stands for no folder")
			return "", false
		}
		s = access.Literal(r.resolve(r.opts.Home).path) + "/" + rest
	} else if !path.IsAbs(s) {
		s = access.Literal(r.workspace) + "/" + s
	}
	s = path.Clean(s)
	return s, f.isGlob(s)
}

func (f field) isGlob(pattern string) bool {
	err := access.CheckPattern(pattern)
	if err == nil && !doublestar.ValidatePattern(pattern) {
		err = errors.New("the pattern is not well formed")
	}
	return !f.fail(err)
}

var sha256Text = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// hashes reads one hash, a list of them, or "any", for which it returns nil.
func (f field) hashes() (hashes []string) {
	const hint = `write "sha256:" and 64 hex digits, a list of those, or any`
	add := func(f field) {
		if text := strings.ToLower(f.text); f.is(kindText, hint) && !sha256Text.MatchString(text) {
			f.failf(hint, "%q is not a hash", f.text)
		} else {
			hashes = append(hashes, strings.TrimPrefix(text, "sha256:"))
		}
	}
	if f.kind == kindList {
		eachOfSome(add)(f)
	} else if f.kind != kindText || !strings.EqualFold(f.text, "any") {
		add(f)
	}
	return hashes
}
