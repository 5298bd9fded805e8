package learn

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

const (
	shownNotes   = 40 // of those that are not about findings
	maxNoteBytes = 400
)

// Result is a learnt policy.
type Result struct {
	Text []byte
	// Notes says what is left out or uncertain, in printable ASCII. Text has them as comments.
	Notes []string

	kept []action // the network actions that Text allows by itself
}

// Header returns the start of a policy that enforces the file base, or that stands alone if base is empty.
func Header(base string, presets ...string) string {
	text := "version: 1\nmode: enforce\n"
	if base != "" {
		presets = append([]string{base}, presets...)
	}
	if len(presets) > 0 {
		text += "extends: " + list(presets) + "\n"
	}
	return text
}

// probe loads a policy that names no file of the host.
func probe(text string) (*policy.Policy, error) {
	return policy.Parse([]byte("version: 1\n"+text), policy.Options{
		Workspace: "/nonexistent/work", Home: "/nonexistent/home", Getenv: func(string) string { return "" },
	})
}

// Policy returns the policy for the events so far. It extends baseFile, which is where New's base is.
func (r *Run) Policy(baseFile string) (*Result, error) {
	r.flagContacts()
	kept, notes := r.choose()
	presets, rest, err := r.presetsFor(kept[kindHost])
	if err != nil {
		return nil, err
	}
	var body strings.Builder
	asks := slices.DeleteFunc(slices.Clone(rest), func(a action) bool { return !a.asks })
	if len(rest) > 0 {
		body.WriteString("network:\n")
	}
	section(&body, "  allow:\n", r.rules(slices.DeleteFunc(slices.Clone(rest), func(a action) bool { return a.asks })))
	section(&body, "  ask:\n", r.rules(asks))
	for _, kind := range []string{kindProgram, kindModel, kindTool} {
		var lines []string
		for _, a := range kept[kind] {
			lines = append(lines, "- "+entry(a.subject))
		}
		if len(lines) == 0 && r.base == nil && r.restricts(kind) { // all are left out, which must not lift the list
			body.WriteString(sections[kind] + ": {allow: []}\n")
		}
		section(&body, sections[kind]+":\n  allow:\n", lines)
	}
	p, err := probe("extends: " + list(presets) + "\n" + body.String())
	if err != nil {
		return nil, fmt.Errorf("the run needs more than a policy can hold: %w", err)
	}
	for _, a := range kept[kindHost] {
		if !a.decide(p.Network, a.request(nil)).Allowed {
			return nil, fmt.Errorf("the learnt policy would not allow %s", a)
		}
	}
	text := fmt.Sprintf("# Learnt from sandbox %s. It allows what that run did, good or bad: read it before you use it.\n", quote(r.id))
	for _, note := range notes {
		text += "# " + note + "\n"
	}
	return &Result{Text: []byte(text + Header(baseFile, presets...) + body.String()), Notes: notes, kept: kept[kindHost]}, nil
}

var sections = map[string]string{kindProgram: "processes", kindModel: "models", kindTool: "mcp"}

func section(b *strings.Builder, head string, lines []string) {
	if len(lines) > 0 {
		b.WriteString(head + "    " + strings.Join(lines, "\n    ") + "\n")
	}
}

func entry(s subject) string {
	if s.kind == kindProgram {
		return quote(access.Literal(s.name))
	}
	return quote(s.name)
}

// restricts reports whether the run had an allow list of this kind, as far as its log shows.
func (r *Run) restricts(kind string) bool {
	for a, s := range r.actions {
		if a.kind == kind && s.missed {
			return true
		}
	}
	return false
}

// choose returns the actions that need a rule, sorted and by kind, and notes on those that get none.
func (r *Run) choose() (kept map[string][]action, notes []string) {
	kept = map[string][]action{}
	wanted, reached, loads := map[string]bool{kindHost: true}, map[string]bool{}, map[string]bool{}
	for kind := range sections {
		wanted[kind] = r.base != nil || r.restricts(kind)
	}
	for a := range r.actions {
		reached[a.name] = reached[a.name] || a.protocol != ""
	}
	var others []string
	for _, a := range slices.SortedFunc(maps.Keys(r.actions), compareActions) {
		s, rule := r.actions[a], r.findingOn(a.subject)
		why := s.refusal
		if s.allowed && !s.barred { // a limit, or something in one body, must not cost it the times that it passed
			why = ""
		}
		switch bare := a.kind == kindHost && a.protocol == ""; {
		case !wanted[a.kind] || rule != "" && s.listed && a.kind != kindHost:
			continue
		case rule != "":
			note := fmt.Sprintf("Left out, for the finding %s: the %s %s", quote(rule), a.kind, quote(a.name))
			if s.listed && s.refusal == "" && !bare {
				note += ", though the policy that this one extends allows some of it"
			}
			notes = append(notes, note)
			continue
		case bare && reached[a.name], s.listed && why == "":
			continue
		case why != "":
		case bare && s.allowed:
			why = "nothing was sent to it"
		case !a.nameable(loads):
			why = "no rule can name just that"
		default:
			if kept[a.kind] = append(kept[a.kind], a); s.refusal != "" && r.base == nil {
				others = append(others, fmt.Sprintf("Kept: %s, though at times %s", a, s.refusal))
			}
			continue
		}
		others = append(others, fmt.Sprintf("Left out: %s, as %s", a, why))
	}
	if others = slices.Compact(others); len(others) > shownNotes {
		others = append(others[:shownNotes], fmt.Sprintf("Left out: %d more", len(others)-shownNotes))
	}
	if notes = asSet(notes); len(notes) > 5*shownNotes {
		notes = append(notes[:5*shownNotes], fmt.Sprintf("Left out, for findings: %d more", len(notes)-5*shownNotes))
	}
	if notes = append(notes, others...); r.gaps {
		notes = append(notes, "The log has gaps, and what is missing there is not learnt")
	}
	for i, note := range notes {
		if len(note) > maxNoteBytes {
			notes[i] = note[:maxNoteBytes/2] + "..." + note[len(note)-maxNoteBytes/2:]
		}
	}
	return kept, notes
}

var bareWord = regexp.MustCompile(`^[A-Za-z]+$`)

// nameable reports whether a rule can allow a and nothing else. Loads remembers which texts are policies.
func (a action) nameable(loads map[string]bool) bool {
	text := sections[a.kind] + ": {allow: [" + entry(a.subject) + "]}"
	switch {
	case !utf8.ValidString(a.name + a.upgrade):
		return false
	case a.kind == kindProgram && !strings.HasPrefix(a.name, "/"), a.kind != kindProgram && strings.Contains(a.name, "*"):
		return false
	case a.kind == kindHost:
		if host, err := policy.NormalizeHost(a.name); err != nil || host != a.name {
			return false
		}
		if a.protocol == "" {
			return true
		}
		isRequest := a.protocol == policy.ProtocolHTTP || a.protocol == policy.ProtocolHTTPS
		if !bareWord.MatchString(a.protocol) || isRequest != (a.method != "") || a.port == 0 && a.protocol != policy.ProtocolICMP {
			return false
		}
		fields := action{subject: subject{name: "example.test"}, port: a.port, protocol: a.protocol, upgrade: a.upgrade}.endpoint()
		if isRequest {
			if !bareWord.MatchString(a.method) || a.method != strings.ToUpper(a.method) || policy.LiteralPaths(a.path) == nil {
				return false
			}
			fields += ", methods: [" + a.method + "], paths: [/]"
		}
		text = "network: {allow: [{" + fields + "}]}"
	}
	ok, known := loads[text]
	if !known {
		_, err := probe(text)
		ok, loads[text] = err == nil, err == nil
	}
	return ok
}

// String describes a in printable ASCII.
func (a action) String() string {
	switch {
	case a.protocol == "":
		return "the " + a.kind + " " + quote(a.name)
	case a.method == "":
		return quote(fmt.Sprintf("%s://%s:%d", a.protocol, a.name, a.port))
	}
	return quote(fmt.Sprintf("%s %s://%s:%d%s", a.method, a.protocol, a.name, a.port, a.path))
}
