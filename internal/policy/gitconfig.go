package policy

import (
	"iter"
	"regexp"
	"strings"
)

var (
	gitSection = regexp.MustCompile(`^\[([A-Za-z0-9.-]+)([ \t]+"(?:[^"\\\n]|\\.)*")?\]`)
	gitKey     = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9-]*)[ \t]*=`)
)

// gitSettings yields the settings in a git config file. Keys are in lower case, with * for
// any subsection, as in "includeif.*.path". Lines that set nothing are passed over.
func gitSettings(text string) iter.Seq2[string, string] {
	return func(yield func(key, val string) bool) {
		rest := strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
		section := ""
		for rest != "" {
			rest = strings.TrimLeft(rest, " \t\r\n")
			if m := gitSection.FindStringSubmatch(rest); m != nil {
				if section, rest = m[1], rest[len(m[0]):]; m[2] != "" {
					section += ".*"
				}
			} else if m := gitKey.FindStringSubmatch(rest); m != nil {
				var val string
				if val, rest = gitValue(rest[len(m[0]):]); !yield(strings.ToLower(section+"."+m[1]), val) {
					return
				}
			} else {
				_, rest, _ = strings.Cut(rest, "\n")
			}
		}
	}
}

var gitEscapes = map[byte]string{'\n': "", 'n': "\n", 't': "\t", 'b': "\b", '"': `"`, '\\': `\`}

// gitValue reads a value up to its comment or the end of its line.
func gitValue(text string) (val, rest string) {
	var out []byte
	keep, quoted, i := 0, false, 0 // keep leaves off unquoted space at the end
	for ; i < len(text) && text[i] != '\n' && (quoted || text[i] != '#' && text[i] != ';'); i++ {
		switch c := text[i]; {
		case !quoted && (c == ' ' || c == '\t' || c == '\r'):
			if len(out) > 0 {
				out = append(out, c)
			}
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\' && i+1 < len(text):
			i++
			out = append(out, gitEscapes[text[i]]...)
		default:
			out = append(out, c)
		}
		keep = len(out)
	}
	return string(out[:keep]), text[i:]
}
