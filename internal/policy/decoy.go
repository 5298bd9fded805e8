package policy

import (
	"cmp"
	"slices"
)

const maxDecoys = 64

// DecoyKinds are the kinds of credential that a decoy can pass for.
var DecoyKinds = []string{"generic", "aws", "github", "npm"}

// Decoy is a worthless credential that is planted in the sandbox, in a file or in a variable.
type Decoy struct {
	File, Env string // exactly one is set
	Kind      string
	by        field
}

// Name identifies the decoy in events.
func (d Decoy) Name() string { return cmp.Or(d.File, d.Env) }

func (l *loader) readDecoy(f field) {
	const example = "write a decoy like {file: ~/.aws/credentials, kind: aws} or {env: ADMIN_TOKEN}"
	if !f.is(kindMap, example) {
		return
	}
	d, faults := Decoy{Kind: DecoyKinds[0], by: f}, len(l.errs)
	f.object(readers{
		"file": func(f field) { d.File, _ = f.path(l.workspace) },
		"env": func(f field) {
			var ok bool
			if d.Env, ok = f.word(); ok && !variableName.MatchString(d.Env) {
				f.failf("use only letters, digits and _", "%q is not a variable's name", d.Env)
			}
		},
		"kind": func(f field) { d.Kind, _ = f.choice(DecoyKinds) },
	})
	switch {
	case len(l.errs) > faults:
	case f.has("file") == f.has("env"):
		f.failf(example, "a decoy has either file or env")
	case slices.ContainsFunc(l.policy.Decoys, func(other Decoy) bool { return other.Name() == d.Name() }):
		f.failf("keep one of the two", "%s is a decoy already", d.Name())
	case len(l.policy.Decoys) >= maxDecoys:
		f.failf("list fewer", "more than %d decoys in all", maxDecoys)
	default:
		l.policy.Decoys = append(l.policy.Decoys, d)
	}
}

// checkDecoys refuses a decoy that would be written to the host, or would take the place of something real.
func (l *loader) checkDecoys() {
	p := l.policy
	shared := slices.Concat(p.Files.Read, p.Files.Write)
	if p.Files.Workspace != WorkspaceNone {
		shared = append(shared, l.workspace)
	}
	for _, d := range p.Decoys {
		if d.File == "" {
			if slices.ContainsFunc(p.Env, func(v EnvVar) bool { return v.Name == d.Env }) ||
				slices.ContainsFunc(p.Secrets, func(s Secret) bool { return s.Name == d.Env }) {
				d.by.failf("give the decoy another name", "%s is set by env or secrets too", d.Env)
			}
		} else if i := slices.IndexFunc(shared, func(dir string) bool { return within(dir, d.File) || within(d.File, dir) }); i >= 0 {
			d.by.failf("plant it outside the shared folders, as in ~/.aws/credentials", "%s overlaps %s, which is the host's", d.File, shared[i])
		}
	}
}

func (d *description) decoys() {
	d.section = "decoys"
	for _, decoy := range d.Decoys {
		d.say(decoy.by.ruleID(), "plant a decoy of the kind %s in %s", decoy.Kind, decoy.Name())
	}
}
