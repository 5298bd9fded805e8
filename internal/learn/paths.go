package learn

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

// When different names in one place of a path are taken for a wildcard.
const (
	manyIDs   = 3
	manyNames = 8  // in reads only: the names in the paths of other methods are often operations
	manyPaths = 24 // beyond which reads are given by their folders
)

var idLike = regexp.MustCompile(`^(?:[0-9]+|[[:xdigit:]-]{12,})$`)

// generalise returns sorted patterns that cover the literal ones. They stay literal
// unless enough of them differ in the same place.
func generalise(literals []string, reads bool) []string {
	var split [][]string
	for _, p := range literals {
		split = append(split, strings.Split(p[1:], "/"))
	}
	patterns := fold("", split, reads)
	for depth := 8; reads && len(patterns) > manyPaths; depth-- {
		for i, p := range patterns {
			if segments := strings.Split(p, "/"); len(segments) > depth+1 {
				patterns[i] = strings.Join(segments[:depth+1], "/") + "/**"
			}
		}
		patterns = asSet(patterns)
	}
	return asSet(patterns)
}

// fold returns the patterns for paths, which are what follows prefix.
func fold(prefix string, paths [][]string, reads bool) (patterns []string) {
	below, ids := map[string][][]string{}, 0
	for _, p := range paths {
		if len(p) == 0 {
			patterns = []string{prefix}
			continue
		}
		if below[p[0]] == nil && idLike.MatchString(p[0]) {
			ids++
		}
		below[p[0]] = append(below[p[0]], p[1:])
	}
	all := reads && len(below) >= manyNames
	for _, name := range slices.Collect(maps.Keys(below)) {
		if all || ids >= manyIDs && idLike.MatchString(name) {
			below["*"] = append(below["*"], below[name]...)
			delete(below, name)
		}
	}
	for name, rest := range below {
		patterns = append(patterns, fold(prefix+"/"+name, rest, reads)...)
	}
	return patterns
}

func asSet(list []string) []string { return slices.Compact(slices.Sorted(slices.Values(list))) }
