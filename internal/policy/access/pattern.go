package access

import (
	"errors"
	"fmt"
	"path"
	"strings"
)

// Limits on patterns.
const (
	maxPatternBytes = 4096
	maxExpansions   = 256
)

// CheckPattern reports whether pattern is well formed. A pattern is an absolute path
// in which * and ? match within one name, leading dots included, [a-z] and [!a-z] match one
// character, {a,b} lists alternatives, a name ** stands for any number of folders,
// and a backslash makes the next character literal.
func CheckPattern(pattern string) error {
	_, err := parsePattern(pattern)
	return err
}

// Literal returns the pattern that matches exactly the path p.
func Literal(p string) string {
	var b strings.Builder
	for i := range len(p) {
		if strings.IndexByte(`\*?[]{},`, p[i]) >= 0 {
			b.WriteByte('\\')
		}
		b.WriteByte(p[i])
	}
	return b.String()
}

// SplitPattern splits a pattern into the path that its leading literal names spell,
// and the rest, which has no leading slash and is empty for a wholly literal pattern.
func SplitPattern(pattern string) (base, rest string) {
	base, rest = "/", strings.TrimLeft(pattern, "/")
	for rest != "" {
		name, after, _ := strings.Cut(rest, "/")
		literal, ok := literalName(name)
		if !ok {
			break
		}
		base, rest = path.Join(base, literal), after
	}
	return base, rest
}

// literalName returns the one name that a pattern's element matches, if there is just one.
func literalName(element string) (string, bool) {
	var b strings.Builder
	for i := 0; i < len(element); i++ {
		if strings.IndexByte("*?[{", element[i]) >= 0 {
			return "", false
		}
		if element[i] == '\\' && i+1 < len(element) {
			i++
		}
		b.WriteByte(element[i])
	}
	return b.String(), true
}

// parsePattern returns the elements of each alternative, in path.Match syntax.
func parsePattern(pattern string) ([][]string, error) {
	switch {
	case len(pattern) > maxPatternBytes:
		return nil, fmt.Errorf("pattern is longer than %d bytes", maxPatternBytes)
	case !strings.HasPrefix(pattern, "/"):
		return nil, errors.New("pattern is not absolute")
	case strings.Contains(pattern, "\x00"):
		return nil, errors.New("pattern holds a NUL byte")
	}
	var expanded []string
	if err := expandBraces(pattern, &expanded); err != nil {
		return nil, err
	}
	alternatives := make([][]string, len(expanded))
	for i, alternative := range expanded {
		for element := range strings.SplitSeq(alternative, "/") {
			if element == "" || element == "." {
				continue
			}
			if element == ".." {
				return nil, errors.New(`".." cannot follow a wildcard or stand in braces`)
			}
			element = caretNegation(element)
			if _, err := path.Match(element, ""); err != nil {
				return nil, fmt.Errorf("%q has a bad [ ] range or ends in a backslash", element)
			}
			alternatives[i] = append(alternatives[i], element)
		}
	}
	return alternatives, nil
}

// caretNegation rewrites the shell's [!a] as the [^a] that path.Match reads.
func caretNegation(element string) string {
	b := []byte(element)
	for i := 0; i+1 < len(b); i++ {
		if b[i] == '\\' {
			i++
		} else if b[i] == '[' && b[i+1] == '!' {
			b[i+1] = '^'
		}
	}
	return string(b)
}

func expandBraces(pattern string, out *[]string) error {
	var cuts []int // the first opening brace, then its commas
	depth := 0
	for i := 0; i < len(pattern); i++ {
		switch c := pattern[i]; {
		case c == '\\':
			i++
		case c == '{':
			if depth++; depth == 1 {
				cuts = append(cuts, i)
			}
		case c == ',' && depth == 1:
			cuts = append(cuts, i)
		case c == '}' && depth > 1:
			depth--
		case c == '}' && depth == 1:
			cuts = append(cuts, i)
			for j := 1; j < len(cuts); j++ {
				choice := pattern[:cuts[0]] + pattern[cuts[j-1]+1:cuts[j]] + pattern[i+1:]
				if err := expandBraces(choice, out); err != nil {
					return err
				}
			}
			return nil
		}
	}
	if depth > 0 {
		return errors.New("pattern has a { without a }")
	}
	if *out = append(*out, pattern); len(*out) > maxExpansions {
		return fmt.Errorf("pattern has more than %d alternatives", maxExpansions)
	}
	return nil
}
