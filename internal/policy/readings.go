package policy

import (
	"encoding/hex"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// Limits on a request's path. Beyond them it has no readings.
const (
	maxPathBytes = 8192
	maxReadings  = 64
)

// rewrites are the things that servers and proxies do to a path before they route it.
// A chain of them may apply any of these in any order, and more than once.
var rewrites = []func(string) string{
	func(p string) string { return unescape(p, "") },
	func(p string) string { return unescape(p, "/") },
	func(p string) string { return strings.ReplaceAll(p, `\`, "/") },
	func(p string) string { return before(p, "?#") },
	func(p string) string { return mapSegments(p, func(s string) string { return before(s, ";") }) },
	func(p string) string { return mapSegments(p, trimLikeWindows) },
	norm.NFKC.String,
	mergeSlashes,
	removeDotSegments,
}

var (
	badEscape = regexp.MustCompile(`%($|[^[:xdigit:]]|.$|.[^[:xdigit:]])`)
	iisEscape = regexp.MustCompile(`%[uU][[:xdigit:]]{4}`)
	npmScope  = regexp.MustCompile(`/(?:@|%40)([\w~-][\w.~-]*)%2[fF]`)
)

// readings returns each path that a server might take raw for, as decoded segments, the
// plain reading first. It returns nil when there is no telling.
func readings(raw string) [][]string {
	if raw == "" {
		raw = "/"
	}
	if len(raw) > maxPathBytes || raw[0] != '/' || badEscape.MatchString(raw) {
		return nil
	}
	paths := []string{splitScope(raw)}
	var all [][]string
	for i := 0; i < len(paths); i++ {
		p := paths[i]
		if len(paths) > maxReadings || len(p) > maxPathBytes || !utf8.ValidString(p) ||
			strings.ContainsFunc(p, unicode.IsControl) || iisEscape.MatchString(p) {
			return nil
		}
		for _, rewrite := range rewrites {
			if next := rewrite(p); !slices.Contains(paths, next) {
				paths = append(paths, next)
			}
		}
		segments := strings.Split(p[1:], "/")
		for j := range segments {
			segments[j] = unescape(segments[j], "")
		}
		all = append(all, segments)
	}
	return all
}

// splitScope turns npm's /@scope%2fname into /@scope/name, which registries take for the same.
func splitScope(p string) string {
	if !strings.Contains(p, "%2") {
		return p
	}
	return npmScope.ReplaceAllString(p, "/@$1/")
}

// unescape decodes each well-formed %XX, other than those for the bytes in keep.
func unescape(s, keep string) string {
	if !strings.Contains(s, "%") {
		return s
	}
	out := make([]byte, 0, len(s))
	for i := 0; i < len(s); i++ {
		var b [1]byte
		if s[i] == '%' && i+2 < len(s) {
			if _, err := hex.Decode(b[:], []byte(s[i+1:i+3])); err == nil && strings.IndexByte(keep, b[0]) < 0 {
				out, i = append(out, b[0]), i+2
				continue
			}
		}
		out = append(out, s[i])
	}
	return string(out)
}

func before(s, anyOf string) string {
	if i := strings.IndexAny(s, anyOf); i >= 0 {
		return s[:i]
	}
	return s
}

func mapSegments(p string, f func(string) string) string {
	segments := strings.Split(p, "/")
	for i, s := range segments {
		segments[i] = f(s)
	}
	return strings.Join(segments, "/")
}

func trimLikeWindows(segment string) string {
	if trimmed := strings.TrimRight(segment, ". "); trimmed != "" {
		return trimmed
	}
	return strings.TrimRight(segment, " ")
}

func mergeSlashes(p string) string {
	for strings.Contains(p, "//") {
		p = strings.ReplaceAll(p, "//", "/")
	}
	return p
}

// removeDotSegments follows RFC 3986. Unlike path.Clean, it keeps empty segments.
func removeDotSegments(p string) string {
	if !strings.Contains(p, "/.") {
		return p
	}
	var out []string
	segments := strings.Split(p[1:], "/")
	for i, s := range segments {
		if s == ".." && len(out) > 0 {
			out = out[:len(out)-1]
		}
		if s != "." && s != ".." {
			out = append(out, s)
		} else if i == len(segments)-1 {
			out = append(out, "")
		}
	}
	return "/" + strings.Join(out, "/")
}
