package policy

import (
	"fmt"
	"slices"
	"strings"
)

const maxPathPatternBytes = 1024

// pathPattern is one entry of a rule's paths.
type pathPattern struct {
	text  string
	exact pathGlob // a %2F stays within its segment
	split pathGlob // a %2F divides segments
}

// pathGlob holds, for each segment, the decoded text between its stars; nil stands for **.
type pathGlob [][]string

// parsePathPattern compiles a pattern. One that denies is compiled to ignore case.
func parsePathPattern(text string, denies bool) (pathPattern, error) {
	var err error
	switch {
	case len(text) > maxPathPatternBytes:
		err = fmt.Errorf("the path is longer than %d bytes", maxPathPatternBytes)
	case !strings.HasPrefix(text, "/"):
		err = hinted(`write it like "/repos/acme/**"`, "%q does not begin with a slash", text)
	case strings.ContainsAny(text, "?#"):
		err = hinted("rules see the path without its query; the wildcards are * and **", "%q holds ? or #", text)
	case strings.ContainsAny(text, `{}[]\^|`):
		err = hinted("the wildcards are * and **; list alternatives one by one, and percent-encode a literal character",
			`%q holds one of {}[]\^|`, text)
	case text != removeDotSegments(mergeSlashes(text)):
		err = hinted("write "+removeDotSegments(mergeSlashes(text)), "%q holds an empty or dot segment", text)
	case readings(text) == nil:
		err = hinted("write a literal % as %25", "%q is not a well-formed path", text)
	case slices.ContainsFunc(strings.Split(text, "/"), func(s string) bool { return s != "**" && strings.Contains(s, "**") }):
		err = hinted("** stands alone between slashes; * matches within a segment", "%q joins ** to other text", text)
	}
	if err != nil {
		return pathPattern{}, err
	}
	split := strings.NewReplacer("%2f", "/", "%2F", "/").Replace(text)
	return pathPattern{text, compileGlob(splitScope(text), denies), compileGlob(split, denies)}, nil
}

func compileGlob(text string, fold bool) (glob pathGlob) {
	for segment := range strings.SplitSeq(text[1:], "/") {
		var parts []string
		if segment != "**" {
			for part := range strings.SplitSeq(segment, "*") {
				if part = unescape(part, ""); fold {
					part = foldCase(part)
				}
				parts = append(parts, part)
			}
		}
		glob = append(glob, parts)
	}
	return glob
}

func foldCase(s string) string { return strings.ToLower(strings.ToUpper(s)) }

// match backtracks only to the latest **, which bounds its steps by len(g) × len(segments).
func (g pathGlob) match(segments []string) bool {
	at, star, resume := 0, -1, 0
	for i := 0; i < len(segments); {
		switch {
		case at < len(g) && g[at] == nil:
			star, resume, at = at, i, at+1
		case at < len(g) && matchSegment(g[at], segments[i]):
			at, i = at+1, i+1
		case star >= 0:
			resume++
			at, i = star+1, resume
		default:
			return false
		}
	}
	return !slices.ContainsFunc(g[at:], func(parts []string) bool { return parts != nil })
}

func matchSegment(parts []string, segment string) bool {
	if len(parts) == 1 {
		return parts[0] == segment
	}
	rest, ok := strings.CutPrefix(segment, parts[0])
	for i := 1; ok && i < len(parts)-1; i++ {
		_, rest, ok = strings.Cut(rest, parts[i])
	}
	return ok && strings.HasSuffix(rest, parts[len(parts)-1])
}

// pathsAllow reports whether the patterns cover every reading of a path.
func pathsAllow(patterns []pathPattern, readings [][]string) bool {
	for i, segments := range readings {
		if !slices.ContainsFunc(patterns, func(p pathPattern) bool {
			return p.exact.match(segments) || i > 0 && p.split.match(segments)
		}) {
			return false
		}
	}
	return len(readings) > 0
}

// pathsForbid reports whether a pattern covers any reading of a path, in any letter case,
// with or without a trailing slash.
func pathsForbid(patterns []pathPattern, readings [][]string) bool {
	for _, segments := range readings {
		slashed := make([]string, 0, len(segments)+1)
		for _, s := range segments {
			slashed = append(slashed, foldCase(s))
		}
		hadSlash := slashed[len(slashed)-1] == ""
		if !hadSlash {
			slashed = append(slashed, "")
		}
		bare := slashed[:len(slashed)-1]
		for _, p := range patterns {
			// "/a/*" is about what lies below /a, so it does not reach for /a itself.
			trySlash := hadSlash || strings.HasSuffix(p.text, "/")
			if p.exact.match(bare) || p.split.match(bare) || trySlash && (p.exact.match(slashed) || p.split.match(slashed)) {
				return true
			}
		}
	}
	return len(readings) == 0
}
