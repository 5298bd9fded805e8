package cli

import (
	"errors"
	"fmt"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/tree"
)

// hostSide keeps a copy from doing on the host what the sandbox's file rules keep the sandbox from.
func hostSide(described *zaribav1.DescribeResponse) (*tree.Host, error) {
	protected, err := compileRules(described.GetProtected())
	sensitive, otherErr := compileRules(described.GetSensitive())
	judge := func(p string, isDir, writing bool) error {
		switch rule := protected.Match(p, isDir); {
		case access.EffectOf(rule) == access.Denied:
			return fmt.Errorf("it is denied to the sandbox (%s)", rule.ID)
		case access.EffectOf(rule) == access.ReadOnly && writing:
			return fmt.Errorf("it is read-only for the sandbox (%s)", rule.ID)
		case !writing && !isDir && sensitive.Match(p, false) != nil:
			return errors.New("it is under files.sensitive, and its copy would not be")
		}
		return nil
	}
	return &tree.Host{Writable: asStrings(described.GetWritable()), Judge: judge}, errors.Join(err, otherErr)
}

func compileRules(message *zaribav1.FileRules) (*access.Matcher, error) {
	rules := access.FileRules{Except: asStrings(message.GetExcept()), Harmless: asStrings(message.GetHarmless())}
	for _, r := range message.GetRules() {
		rule := access.FileRule{ID: string(r.GetId()), Pattern: string(r.GetPattern()), Effect: access.Denied, Builtin: r.GetBuiltin(), FilesOnly: r.GetFilesOnly()}
		if r.GetReadOnly() {
			rule.Effect = access.ReadOnly
		}
		rules.Rules = append(rules.Rules, rule)
	}
	return access.Compile(rules)
}

func asStrings(paths [][]byte) (all []string) {
	for _, p := range paths {
		all = append(all, string(p))
	}
	return all
}
