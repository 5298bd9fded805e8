package profile

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

// containers are the folders whose entries each count as an area of their own.
var containers = []string{
	"usr", "etc", "opt", "var", "srv", "mnt", "run", "dev", "proc", "home", "root", "nix", "store",
	"bin", "sbin", "lib", "lib64", "libexec", "share", "local", "cache", "state", ".cache", ".config", ".local",
}

const number = "[0-9]*"

// shaper turns the paths of one run into patterns that hold for the next.
type shaper struct {
	*used.Run
	home string // what ~ stands for, or ""
}

// split returns how a path's root is spelt, where that is, and the names that follow.
func (s shaper) split(p string) (spelt, root string, names []string) {
	for _, r := range [][2]string{{"~", s.home}, {".", s.Start.Workspace}} {
		if len(r[1]) > 1 && len(r[1]) >= len(root) && used.Within(p, r[1]) {
			spelt, root = r[0], r[1]
		}
	}
	return spelt, root, strings.FieldsFunc(p[len(root):], func(r rune) bool { return r == '/' })
}

// file returns the pattern for a path. With area, it is that of the folder which stands for it.
func (s shaper) file(p string, area bool) string {
	pattern, at, names := s.split(p)
	inWorkspace := pattern == "."
	for i, name := range names {
		parent := at
		at += "/" + name
		kept, made := s.Made[at]
		if _, written := s.Acts[policy.Act{Class: policy.ActWrite, Path: at}]; written && !made { // an earlier run may have made it
			kept, made = true, true
		}
		isPID := parent == "/proc" && isNumber(name)
		if made || isPID {
			pattern += "/" + madeName(name, !kept)
		} else {
			pattern += "/" + literal(name)
		}
		if area && i < len(names)-1 && (inWorkspace || !isPID && parent != "/home" && !slices.Contains(containers, name)) {
			return pattern + "/**"
		}
	}
	if pattern == "" {
		return "/"
	}
	return pattern
}

var tempPrefixes = []string{"tmp", ".tmp", "temp"}

// madeName returns the pattern for a name that a run made, and that a passing one did not keep.
func madeName(name string, passing bool) string {
	for _, prefix := range tempPrefixes {
		// Python's random names have underscores.
		if rest, ok := strings.CutPrefix(name, prefix); ok && len(rest) >= 6 && (passing || changes(rest) >= 2) {
			return prefix + "*"
		}
	}
	tokens := tokens(name)
	last, varied := -1, false
	for i, token := range tokens {
		switch {
		case isNumber(token) && len(token) < 6:
			tokens[i], varied = number, true
		case isHex(token), len(token)-len(strings.TrimRight(token, "0123456789")) >= 6, len(token) >= 6 && (changes(token) >= 2 || passing && changes(token) >= 1):
			tokens[i], varied = random(token), true
		default:
			if tokens[i] = literal(token); len(token) >= 6 && tokens[i] == token {
				last = i
			}
		}
	}
	if passing && !varied && last >= 0 && tokens[len(tokens)-1] != "lock" { // chance may have drawn only small letters
		tokens[last] = random(tokens[last])
	}
	return widenIDs(strings.Join(tokens, ""), name, "????????-????-????-????-????????????")
}

// random returns the pattern for a token that differs each time. Numbers vary in length; mkstemp's letters do not.
func random(token string) string {
	stem := strings.TrimRight(token, "0123456789")
	switch {
	case isHex(token) && len(token) >= 8: // as a bare *, a folder of the workspace would stand for all of them
		return strings.Repeat("[0-9a-fA-F]", 6) + "*"
	case isNumber(token):
		return number
	case isHex(token):
	case len(token)-len(stem) >= 6:
		return stem + "*"
	case len(token) == 9 && strings.HasPrefix(token, "sed"):
		return "sed??????"
	}
	return strings.Repeat("?", len(token))
}

var uuid = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}`)
})

// widenIDs returns pattern, unless name has a UUID, whose short groups do not look random. That becomes id.
func widenIDs(pattern, name, id string) string {
	if at := uuid().FindStringIndex(name); at != nil {
		return literal(name[:at[0]]) + id + literal(name[at[1]:])
	}
	return pattern
}

// request returns the pattern for a request's path, with no more than depth segments spelt out.
func request(p string, depth int) string {
	segments := strings.Split(policy.RequestShape(p)[1:], "/")
	for i, segment := range segments {
		if i == depth {
			segments = append(segments[:i], "**")
			break
		}
		tokens := tokens(segment)
		for j, token := range tokens {
			if isHex(token) {
				tokens[j] = "*"
			} else if tokens[j] = literal(token); isNumber(token) && len(tokens) == 1 {
				tokens[j] = number
			}
		}
		// A token in base 64 has dashes and underscores.
		if segments[i] = widenIDs(strings.Join(tokens, ""), segment, "*"); len(segment) >= 16 && changes(segment) >= len(segment)/3 && !strings.Contains(segment, ".") {
			segments[i] = "*"
		}
	}
	return path.Join("/", strings.Join(segments, "/"))
}

func class(r rune) int {
	return slices.IndexFunc([]string{"az", "AZ", "09"}, func(span string) bool { return r >= rune(span[0]) && r <= rune(span[1]) })
}

// tokens cuts a name into runs of letters and digits, and what lies between them.
func tokens(name string) (all []string) {
	for name != "" {
		inWord := class(rune(name[0])) >= 0
		end := strings.IndexFunc(name, func(r rune) bool { return class(r) >= 0 != inWord })
		if end < 0 {
			end = len(name)
		}
		all, name = append(all, name[:end]), name[end:]
	}
	return all
}

// changes counts the steps between small letters, capitals and digits, but for that after an initial capital.
func changes(text string) (n int) {
	for i := 1; i < len(text); i++ {
		if a, b := class(rune(text[i-1])), class(rune(text[i])); a != b && a >= 0 && b >= 0 && (i > 1 || a != 1 || b != 0) {
			n++
		}
	}
	return n
}

func isNumber(token string) bool { return token != "" && strings.Trim(token, "0123456789") == "" }

// isHex is true of long numbers and of hashes, but not of words such as "decade".
func isHex(token string) bool {
	return len(token) >= 6 && strings.Trim(token, "0123456789abcdefABCDEF") == "" && (len(token) >= 8 || strings.ContainsAny(token, "0123456789"))
}

// literal returns the pattern for exactly this text, with ? for what a profile cannot hold.
func literal(text string) string {
	var b strings.Builder
	for i, r := range text {
		if r == utf8.RuneError || !unicode.IsPrint(r) || r == ' ' && i == len(text)-1 {
			b.WriteByte('?')
		} else {
			b.WriteString(access.Literal(string(r)))
		}
	}
	return b.String()
}
