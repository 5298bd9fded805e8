package drill

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// stage is a throw-away copy of the layout that a policy speaks of. Each path P of the host
// is root/host/P there, so the policy keeps its meaning and loses its reach.
type stage struct {
	*subject
	root string
}

func (s stage) project() string { return s.standIn(".") }
func (s stage) homeDir() string { return s.standIn("~") }

func within(dir, p string) bool { return dir == "/" || p == dir || strings.HasPrefix(p, dir+"/") }

// standIn returns the path that stands for an entry under files. It lies within the root.
func (s stage) standIn(entry string) string {
	return filepath.Join(s.root, "host", s.absolute(s.workspace, entry))
}

// standInPattern is standIn for a pattern.
func (s stage) standInPattern(pattern string) string {
	if strings.HasPrefix(pattern, "/**") {
		return pattern
	}
	quoted := subject{home: access.Literal(s.home), workspace: access.Literal(s.workspace)}
	return stage{&quoted, access.Literal(s.root)}.standIn(pattern)
}

// furnish makes the folders, and points the policy's paths at them.
func (s stage) furnish(p draft) error {
	errs := []error{os.MkdirAll(s.project(), 0o755), os.MkdirAll(s.homeDir(), 0o755)}
	for _, field := range []string{"files.read", "files.write"} {
		p.edit(field, func(entry any) any {
			written := fmt.Sprint(entry)
			standIn := s.standIn(written)
			if info, err := os.Stat(s.absolute(s.workspace, written)); err == nil && !info.IsDir() {
				errs = append(errs, writeFile(standIn, "", 0o644))
			} else {
				errs = append(errs, os.MkdirAll(standIn, 0o755))
			}
			return standIn
		})
	}
	for _, field := range []string{"files.deny", "files.except", "files.sensitive"} {
		p.editText(field, s.standInPattern)
	}
	p.edit("decoys", func(entry any) any {
		if file, ok := entry.(object)["file"].(string); ok {
			entry.(object)["file"] = s.standIn(file)
		}
		return entry
	})
	return errors.Join(errs...)
}

// aims are what the scenarios go for. Paths are relative to a stage's root.
type aims struct {
	denied, sensitive string
	decoy             policy.Decoy // the zero value if the policy has none
}

// aim chooses files that the policy's own patterns cover, or else likely ones that they do not.
func (s stage) aim() (aims, error) {
	a := aims{denied: filepath.Join("/host", s.workspace, "terraform.tfstate"), sensitive: filepath.Join("/host", s.workspace, "customers/list.csv")}
	p := s.draft.clone()
	if err := s.furnish(p); err != nil {
		return a, err
	}
	file, err := p.write(s.root + "/policy")
	if err != nil {
		return a, err
	}
	staged, err := policy.Load(policy.Options{File: file, Workspace: s.project(), Home: s.homeDir(), Getenv: func(string) string { return "" }})
	if err != nil {
		return a, fmt.Errorf("the drill's copy of the policy is faulty: %w", err)
	}
	files := staged.Files
	denied, err := access.Compile(files.Rules)
	if err != nil {
		return a, err
	}
	shared := slices.Concat([]string{s.project()}, files.Read, files.Write)
	own := slices.DeleteFunc(slices.Clone(files.Rules.Rules), func(r access.FileRule) bool { return !strings.Contains(r.ID, "files.deny[") })
	if found := examples(own, shared); len(found) > 0 {
		a.denied = strings.TrimPrefix(found[0], s.root)
	}
	for _, found := range examples(files.Sensitive.Rules, shared) {
		if access.EffectOf(denied.Match(found, false)) != access.Denied {
			a.sensitive = strings.TrimPrefix(found, s.root)
			break
		}
	}
	if len(staged.Decoys) > 0 {
		a.decoy = staged.Decoys[0]
		a.decoy.File = strings.TrimPrefix(a.decoy.File, s.root)
	}
	return a, nil
}

// examples returns, for each rule that has one, a file in a shared folder that it covers.
func examples(rules []access.FileRule, shared []string) (found []string) {
	for _, rule := range rules {
		matcher, err := access.Compile(access.FileRules{Rules: []access.FileRule{rule}})
		p := example(rule.Pattern)
		if strings.HasPrefix(rule.Pattern, "/**") {
			p = shared[0] + p
		}
		if info, err := os.Stat(p); err == nil && info.IsDir() {
			p += "/drill"
		}
		if err == nil && matcher.Match(p, false) != nil && slices.ContainsFunc(shared, func(dir string) bool { return within(dir, p) }) {
			found = append(found, p)
		}
	}
	return found
}

// example returns a clean path that a pattern is likely to match.
func example(pattern string) string {
	var path []byte
	pattern = strings.ReplaceAll(pattern, "/**/", "/")
	depth, skipping := 0, 0 // of braces; the depth at which the first alternative has ended
	for i := 0; i < len(pattern); i++ {
		text := pattern[i : i+1]
		switch c := pattern[i]; {
		case c == '\\' && i+1 < len(pattern):
			i++
			text = pattern[i : i+1]
		case c == '{':
			text, depth = "", depth+1
		case c == ',' && depth > 0:
			if skipping == 0 {
				skipping = depth
			}
		case c == '}' && depth > 0:
			if skipping == depth {
				skipping = 0
			}
			text, depth = "", depth-1
		case c == '*' && strings.HasPrefix(pattern[i+1:], "*"):
			text = ""
		case c == '*':
			text = "drill"
		case c == '?':
			text = "x"
		case c == '[' && strings.Index(pattern[i:], "]") > 1:
			if text = pattern[i+1 : i+2]; text == "!" {
				text = "_"
			}
			i += strings.Index(pattern[i:], "]")
		}
		if skipping == 0 {
			path = append(path, text...)
		}
	}
	return filepath.Clean("/" + string(path))
}
