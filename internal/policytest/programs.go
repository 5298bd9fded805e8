package policytest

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

// findProgram returns the resolved file that a name or path would run on this machine.
func findProgram(name string) (string, bool) {
	found, err := exec.LookPath(name)
	if err != nil && !strings.Contains(name, "/") {
		return "", false
	}
	abs, absErr := filepath.Abs(cmp.Or(found, name))
	return policy.Resolve(abs), err == nil && absErr == nil
}

// program applies the guard's process rules to this machine's files.
func (j *Judge) program(name, exe string) policy.Decision {
	if slices.Contains(j.loop.State().Binaries, exe) {
		return policy.Decision{Rule: policy.BlockRule, Reason: "a response has blocked it"}
	}
	key := programAsked{name: name, exe: exe}
	d, known := j.programs[key]
	if !known {
		if d = j.decideProgram(key); len(j.programs) < maxRemembered {
			j.programs[key] = d
		}
	}
	return d
}

func (j *Judge) decideProgram(program programAsked) (d policy.Decision) {
	if d, denied := j.fileDenial(program.exe, false, false); denied && program.exe != "" {
		return d
	}
	rules := j.policy.Processes
	program.digest = programDigest(program.exe)
	if i := slices.IndexFunc(rules.Deny, program.deniedBy); i >= 0 {
		d = policy.Decision{Rule: rules.Deny[i].ID, Reason: "it is a denied program, or a copy of one"}
	} else if i := slices.IndexFunc(rules.Allow, program.allowedBy); i >= 0 {
		d = policy.Decision{Allowed: true, Rule: rules.Allow[i].ID, Reason: "it is among the allowed programs"}
	} else if rules.Learn {
		d = policy.Decision{Allowed: true, Rule: policy.LearnRule, Reason: policy.NotEnforced + "it" + access.NotListed}
	} else if rules.Restricted {
		d = policy.Decision{Rule: "processes.allow", Reason: "it is not among the allowed programs"}
	} else {
		d = policy.Decision{Allowed: true, Rule: policy.DefaultRule, Reason: "no rule denies it"}
	}
	if program.digest == "" {
		d.Reason += "; no such program can be read on this machine"
	}
	return d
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
