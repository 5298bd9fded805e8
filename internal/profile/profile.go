// Package profile turns runs into a behaviour profile. Package policy reads one, and package detect holds a run to it.
package profile

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

const (
	// maxPaths is how many paths of requests are spelt out for one method and origin. More are given by their folders.
	maxPaths = 1000
	maxDepth = 16
	maxNotes = 20
)

// part is the body of a profile, or its part "denied". By class, it maps each entry to its hashes or paths.
type part [policy.ActClasses]map[string]map[string]bool

func (p *part) add(class policy.ActClass, key, value string) {
	if p[class] == nil {
		p[class] = map[string]map[string]bool{}
	}
	if p[class][key] == nil {
		p[class][key] = map[string]bool{}
	}
	p[class][key][value] = true
}

// Make returns the profile that covers the runs, and notes on what it had to leave out. Home is the user's, resolved.
func Make(runs []*used.Run, home string) (text []byte, notes []string, err error) {
	var done, denied part
	leftOut := map[string]bool{}
	for _, r := range runs {
		s := shaper{Run: r}
		if r.Files.Home == home || r.Files.Home == "" { // a resumed sandbox does not say
			s.home = home
		}
		for a := range r.Acts {
			to := &done
			if a.Denied {
				to = &denied
			}
			if err := s.add(to, a); err != nil {
				leftOut[fmt.Sprintf("Left out %s, which will be drift: %v", plain.Word(a.Place()), err)] = true
			}
		}
	}
	if notes = used.Sorted(leftOut); len(notes) > maxNotes {
		notes = append(notes[:maxNotes], fmt.Sprintf("Left out %d more", len(notes)-maxNotes))
	}

	var b bytes.Buffer
	b.WriteString("# What these runs did. A policy with \"profile: FILE\" raises the finding profile-drift for anything else.\n")
	for _, r := range runs {
		fmt.Fprintf(&b, "#   %s  %.200s\n", plain.Text(r.ID), r.Program())
		for _, rule := range used.Sorted(r.Findings) {
			fmt.Fprintf(&b, "#     with what raised the %s finding %s\n", plain.Text(string(r.Findings[rule].Severity)), plain.Text(rule))
		}
	}
	b.WriteString("version: 1\n")
	done.write(&b, "")
	if slices.ContainsFunc(denied[:], func(m map[string]map[string]bool) bool { return len(m) > 0 }) {
		b.WriteString("\n# Attempts that are no drift for as long as they fail.\ndenied:")
		denied.write(&b, "  ")
	}
	if _, err := policy.ParseProfile("the profile", b.Bytes(), policy.Options{Workspace: runs[0].Start.Workspace, Home: home}); err != nil {
		return nil, nil, fmt.Errorf("what the runs did does not fit into a profile: %w", err)
	}
	return b.Bytes(), notes, nil
}

func (s shaper) add(to *part, a policy.Act) error {
	switch a.Class {
	case policy.ActProgram, policy.ActLibrary:
		hash := "any"
		if !a.Denied {
			sum, err := s.Hash(a)
			if hash = "sha256:" + sum; err != nil {
				return err
			}
		}
		to.add(a.Class, s.file(a.Path, false), hash)
	case policy.ActRead, policy.ActWrite:
		to.add(a.Class, s.file(a.Path, true), "")
	default:
		if host, err := policy.NormalizeHost(a.Host); err != nil || host != a.Host || !policy.IsProfileMethod(a.Method) || a.Port == 0 && a.Protocol != "" && a.Protocol != policy.ProtocolICMP {
			return cmp.Or(err, fmt.Errorf("a profile cannot name it"))
		}
		to.add(a.Class, a.Place(), a.Path)
	}
	return nil
}

func (p *part) write(b *bytes.Buffer, indent string) {
	line := func(depth int, format string, args ...any) {
		fmt.Fprintf(b, indent+strings.Repeat("  ", depth)+format+"\n", args...)
	}
	heading := func(name string, entries int) {
		if entries > 0 {
			b.WriteByte('\n')
			line(0, "%s:", name)
		}
	}
	list := func(depth int, entries []string) {
		for _, entry := range entries {
			line(depth, "- %s", quote(entry))
		}
	}
	for class, name := range []string{policy.ActProgram: "programs", policy.ActLibrary: "libraries"} {
		heading(name, len(p[class]))
		for _, pattern := range used.Sorted(p[class]) {
			if hashes := used.Sorted(p[class][pattern]); len(hashes) == 1 {
				line(1, "%s: %s", quote(pattern), hashes[0])
			} else {
				line(1, "%s:", quote(pattern))
				list(2, hashes)
			}
		}
	}

	reads, writes := p[policy.ActRead], p[policy.ActWrite]
	maps.DeleteFunc(writes, func(pattern string, _ map[string]bool) bool { return writes[pattern+"/**"] != nil })
	maps.DeleteFunc(reads, func(pattern string, _ map[string]bool) bool {
		return writes[pattern] != nil || writes[pattern+"/**"] != nil || reads[pattern+"/**"] != nil ||
			p[policy.ActProgram][pattern] != nil || p[policy.ActLibrary][pattern] != nil
	})
	heading("files", len(reads)+len(writes))
	for i, set := range []map[string]map[string]bool{reads, writes} {
		if len(set) > 0 {
			line(1, []string{"read:", "write:"}[i])
			list(2, used.Sorted(set))
		}
	}

	// A destination implies the look-up of its name.
	destinations := p[policy.ActDestination]
	for _, place := range used.Sorted(destinations) {
		if _, rest, ok := strings.Cut(place, "://"); ok {
			host, _, _ := strings.Cut(rest, ":")
			delete(destinations, host)
		}
	}
	heading("destinations", len(destinations))
	list(1, used.Sorted(destinations))

	heading("requests", len(p[policy.ActRequest]))
	for _, origin := range used.Sorted(p[policy.ActRequest]) {
		line(1, "%s:", quote(origin))
		list(2, requests(p[policy.ActRequest][origin]))
	}
}

func requests(paths map[string]bool) []string {
	for depth := maxDepth; ; depth-- {
		patterns := map[string]bool{}
		for p := range paths {
			patterns[request(p, depth)] = true
		}
		maps.DeleteFunc(patterns, func(pattern string, _ bool) bool { return patterns[pattern+"/**"] })
		if len(patterns) <= maxPaths {
			return used.Sorted(patterns)
		}
	}
}

// quote leaves bare only what YAML cannot take for anything but text.
func quote(text string) string {
	if strings.Trim(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+*:") == "" && !strings.HasSuffix(text, ":") &&
		(strings.HasPrefix(text, "/") || strings.HasPrefix(text, "./") || strings.HasPrefix(text, "sha256:")) {
		return text
	}
	return strconv.Quote(text)
}
