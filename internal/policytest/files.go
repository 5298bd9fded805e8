package policytest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

// file judges reading or changing a file of the host, and shows that to the detections.
func (j *Judge) file(name string, changes bool, process *event.Process) Verdict {
	if !filepath.IsAbs(name) {
		name = j.workspace + "/" + name
	}
	name = policy.Resolve(name)
	read, write := shareDecisions(j.policy.Files, j.workspace, name)
	v, op := Verdict{Action: "read " + name, Decision: read}, "read"
	if changes {
		v, op = Verdict{Action: "write " + name, Decision: write}, "write"
	}
	if d, denied := j.fileDenial(name, isFolder(name), changes); denied {
		v.Decision = d
	}
	e := &event.Event{Kind: event.FileOpen, Process: process, File: &event.File{Path: name, Op: op, Shared: write.Allowed}}
	if e.File.Sensitive = j.marks(e); e.File.Sensitive && v.Allowed {
		v.Reason += "; it is sensitive, so only trusted rules stay open afterwards"
	}
	j.observe(e, v.Decision)
	return v
}

func isFolder(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}

// fileDenial applies the guard's patterns to a resolved path.
func (j *Judge) fileDenial(name string, isDir, changes bool) (_ policy.Decision, denied bool) {
	if slices.Contains(j.policy.Sources, name) {
		return policy.Decision{Rule: policy.SourcesRule, Reason: "a sandbox never sees its own policy"}, true
	}
	rule := j.files.Match(name, isDir)
	if rule == nil || rule.Effect != access.Denied && !changes {
		return policy.Decision{}, false
	}
	d := policy.Decision{Rule: rule.ID, Reason: "it matches " + rule.Pattern}
	if rule.Builtin {
		d.Reason += "; files.except lifts this rule"
	}
	return d, true
}

// marks reports whether an event, if allowed, gives access to a file with a sensitive name.
func (j *Judge) marks(e *event.Event) bool {
	f := e.File
	if j.sensitive.Match(f.Path, false) == nil {
		return false
	}
	if e.Kind == event.FileRename {
		return j.sensitive.Match(f.To, false) == nil
	}
	return e.Kind == event.FileOpen && f.Op != "write" && !isFolder(f.Path)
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
		consider("files.workspace", files.Workspace != policy.WorkspaceRead, workspace)
	}
	consider("files.read", false, files.Read...)
	consider("files.write", true, files.Write...)
	return read, write
}
