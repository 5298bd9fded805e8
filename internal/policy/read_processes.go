package policy

import (
	"regexp"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// maxProcessRules bounds processes.allow and processes.deny, each over all files.
const maxProcessRules = 4096

var sha256Digest = regexp.MustCompile(`^[[:xdigit:]]{64}$`)

func (l *loader) readProcesses(f field) {
	rules := &l.policy.Processes
	f.object(readers{
		"allow": func(f field) {
			rules.Restricted, l.policy.origins[f.name] = true, f.ruleID()
			f.wrote("") // even an empty list counts
			each(func(f field) { readProcessRule(f, &rules.Allow) })(f)
		},
		"deny": each(func(f field) { readProcessRule(f, &rules.Deny) }),
	})
}

// program reads a program's name, path or digest.
func (f field) program() (string, bool) {
	if f.kind == kindBoolean { // the programs true and false
		return f.text, true
	}
	s, ok := f.word()
	if ok && (!strings.Contains(s, "/") && strings.ContainsAny(s, " ,") || strings.Contains(s, " -")) {
		f.failf("give one program to an entry, without arguments; write a path if its name holds a space", "%q is not one program's name", s)
		return "", false
	}
	return s, ok
}

func readProcessRule(f field, to *[]access.ProcessRule) {
	s, ok := f.program()
	switch scheme, digest, hasScheme := strings.Cut(s, ":"); {
	case !ok:
	case len(*to) >= maxProcessRules:
		f.failf("use path patterns", "more than %d programs in all", maxProcessRules)
	case strings.Contains(s, "/"):
		if base, rest, ok := f.pattern(f.doc.dir); ok {
			f.wrote(joinPattern(base, rest))
			for _, pattern := range f.doc.loader.bothForms(base, rest) {
				*to = append(*to, access.ProcessRule{ID: f.ruleID(), Path: pattern})
			}
		}
	case scheme == "sha256" && sha256Digest.MatchString(digest):
		f.wrote(strings.ToLower(s))
		*to = append(*to, access.ProcessRule{ID: f.ruleID(), SHA256: strings.ToLower(digest)})
	case hasScheme || sha256Digest.MatchString(s):
		f.failf(`write "sha256:" and the 64 hex digits that sha256sum prints`, "%q is not a digest", s)
	case strings.ContainsAny(s, "*?{") || strings.Contains(s, "]"):
		f.failf(`write a path pattern, as in "/**/`+s+`"`, "a name takes no wildcards")
	default:
		f.wrote(s)
		*to = append(*to, access.ProcessRule{ID: f.ruleID(), Name: s})
	}
}
