package cli

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// policyVerdict is a policy's decision on an action that explain was asked about.
type policyVerdict struct {
	action string
	policy.Decision
}

// explainFile judges reading and writing a file of the host.
func explainFile(p *policy.Policy, workspace, name string) ([]policyVerdict, error) {
	if !filepath.IsAbs(name) {
		name = workspace + "/" + name
	}
	name = policy.Resolve(name)
	matcher, err := access.Compile(p.Files.Rules)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(name)
	read, write := shareDecisions(p.Files, workspace, name)
	switch rule := matcher.Match(name, err == nil && info.IsDir()); {
	case slices.Contains(p.Sources, name):
		read = policy.Decision{Rule: policy.SourcesRule, Reason: "a sandbox never sees its own policy"}
		write = read
	case rule != nil:
		d := policy.Decision{Rule: rule.ID, Reason: "it matches " + rule.Pattern}
		if rule.Builtin {
			d.Reason += "; files.except lifts this rule"
		}
		if write = d; rule.Effect == access.Denied {
			read = d
		}
	}
	return []policyVerdict{{"read " + name, read}, {"write " + name, write}}, nil
}

// shareDecisions judges a path by the innermost shared folder around it.
func shareDecisions(files policy.Files, workspace, name string) (read, write policy.Decision) {
	read = policy.Decision{Rule: policy.DefaultRule, Reason: "the policy does not share it; " +
		"the sandbox sees it only if it is part of the system folders or of a toolchain"}
	write = policy.Decision{Rule: policy.DefaultRule, Reason: "the policy does not share it, so the host's file cannot change"}
	innermost := ""
	consider := func(rule string, writable bool, dirs ...string) {
		for _, dir := range dirs {
			if len(dir) >= len(innermost) && strings.HasPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/") {
				reason := dir + " is shared read-only"
				if writable {
					reason = dir + " is shared writable"
				}
				innermost = dir
				read, write = policy.Decision{Allowed: true, Rule: rule, Reason: reason}, policy.Decision{Allowed: writable, Rule: rule, Reason: reason}
			}
		}
	}
	if files.Workspace != policy.WorkspaceNone {
		consider("files.workspace", files.Workspace == policy.WorkspaceWrite, workspace)
	}
	consider("files.read", false, files.Read...)
	consider("files.write", true, files.Write...)
	return read, write
}

// findProgram returns the resolved file that a name or path would run on this machine.
func findProgram(name string) (string, bool) {
	found, err := exec.LookPath(name)
	if err != nil && !strings.Contains(name, "/") {
		return "", false
	}
	abs, absErr := filepath.Abs(cmp.Or(found, name))
	return policy.Resolve(abs), err == nil && absErr == nil
}

// explainExec applies the guard's process rules to this machine's files.
func explainExec(p *policy.Policy, name string) (policyVerdict, error) {
	exe, _ := findProgram(name)
	v := policyVerdict{action: "run " + cmp.Or(exe, name)}
	program := programAsked{name: filepath.Base(name), exe: exe, digest: programDigest(exe)}
	matcher, err := access.Compile(p.Files.Rules)
	if err != nil {
		return v, err
	}
	if rule := matcher.Match(exe, false); exe != "" && access.EffectOf(rule) == access.Denied {
		v.Decision = policy.Decision{Rule: rule.ID, Reason: "it matches " + rule.Pattern}
		return v, nil
	}
	rules := p.Processes
	if i := slices.IndexFunc(rules.Deny, program.deniedBy); i >= 0 {
		v.Decision = policy.Decision{Rule: rules.Deny[i].ID, Reason: "it is a denied program, or a copy of one"}
	} else if i := slices.IndexFunc(rules.Allow, program.allowedBy); i >= 0 {
		v.Decision = policy.Decision{Allowed: true, Rule: rules.Allow[i].ID, Reason: "it is among the allowed programs"}
	} else if rules.Restricted {
		v.Decision = policy.Decision{Rule: "processes.allow", Reason: "it is not among the allowed programs"}
	} else {
		v.Decision = policy.Decision{Allowed: true, Rule: policy.DefaultRule, Reason: "no rule denies it"}
	}
	if program.digest == "" {
		v.Reason += "; no such program can be read on this machine"
	}
	return v, nil
}

// programAsked is a program to judge. Exe and digest are empty if it is not installed.
type programAsked struct{ name, exe, digest string }

func (p programAsked) allowedBy(rule access.ProcessRule) bool {
	switch {
	case p.exe == "":
		return false
	case rule.SHA256 != "":
		return rule.SHA256 == p.digest
	case rule.Name != "":
		return slices.Contains(filesOfRule(rule), p.exe)
	}
	m, err := access.Compile(access.FileRules{Rules: []access.FileRule{{Pattern: rule.Path, Effect: access.Denied}}})
	return err == nil && m.Match(p.exe, false) != nil
}

func (p programAsked) deniedBy(rule access.ProcessRule) bool {
	return rule.Name == p.name || rule.Name == filepath.Base(p.exe) || p.allowedBy(rule) ||
		p.digest != "" && slices.ContainsFunc(filesOfRule(rule), func(file string) bool { return programDigest(file) == p.digest })
}

// filesOfRule returns the files that a rule's name finds on PATH, or that its plain path names.
func filesOfRule(rule access.ProcessRule) (files []string) {
	if file, rest := access.SplitPattern(rule.Path); rule.Path != "" && rest == "" {
		return []string{file}
	}
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if file, found := findProgram(dir + "/" + rule.Name); found && filepath.IsAbs(dir) {
			files = append(files, file)
		}
	}
	return files
}

// programDigest returns a regular file's SHA-256 in hex, or "" if it cannot be read.
func programDigest(name string) string {
	if info, err := os.Stat(name); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.Open(name)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }() // it was only read
	h := sha256.New()
	if _, err := io.Copy(h, file); err != nil {
		return ""
	}
	return hex.EncodeToString(h.Sum(nil))
}
