// Package access matches paths and programs against a policy's file and process rules.
// The guard links it, so it imports only the standard library.
package access

// Effect is what a file rule does to the paths that it matches. Larger is stricter.
type Effect uint8

// The effects.
const (
	Open     Effect = iota // no rule applies
	ReadOnly               // may be read, but not created, changed, moved or removed
	Denied                 // may not be read either
)

// FileRule protects the paths that match a pattern, and all that lies below them.
type FileRule struct {
	ID      string // names the rule in events
	Pattern string // absolute and clean; see CheckPattern
	Effect  Effect
	// Builtin rules give way to FileRules.Except.
	Builtin bool
	// FilesOnly rules pass over folders, so that a virtualenv called .env keeps working.
	FilesOnly bool
}

// FileRules is a sandbox's whole set of file rules.
type FileRules struct {
	Rules []FileRule
	// Except holds patterns where, and below which, built-in rules do not apply.
	Except []string
	// Harmless is like Except, but lifts only built-in denials, not read-only rules.
	Harmless []string
}

// ProcessRule names programs. Exactly one of Name, Path and SHA256 is set.
type ProcessRule struct {
	ID     string // names the rule in events
	Name   string // a file name without a slash
	Path   string // an absolute pattern; see CheckPattern
	SHA256 string // 64 lower-case hex digits
}

// ProcessRules says which programs may run.
type ProcessRules struct {
	Deny []ProcessRule
	// Restricted means that only what Allow names may run, even when Allow is empty.
	Restricted bool
	Allow      []ProcessRule
	// Learn lets what Allow leaves out run after all, under LearnRule.
	Learn bool
}

// The rule of what only learn mode allows, and the words that begin its reason.
const (
	LearnRule   = "learn"
	NotEnforced = "not enforced: "
)

// NotListed follows a program's path in the reason why processes.allow denies it.
const NotListed = " is not among the allowed programs"

// DefaultProcesses is how many a sandbox may have without limits.processes.
const DefaultProcesses = 2048
