package secrets

import (
	"fmt"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
)

// minRun is the fewest letters and digits in a row that are masked by themselves.
const minRun = 16

func isAlphanumeric(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
}

// runs returns the long runs of letters and digits in value, which no escaping changes.
// Each is paired with as much of the placeholder, from the same place.
func runs(value, placeholder string) (pairs []mask.Pair) {
	start := len(publicPrefix(value))
	for end := start; end <= len(value); end++ {
		if end < len(value) && isAlphanumeric(rune(value[end])) {
			continue
		}
		if end-start >= minRun && placeholder != "" {
			pairs = append(pairs, mask.Pair{Real: value[start:end], Fake: strings.Repeat(placeholder, end/len(placeholder)+1)[start:end]})
		}
		start = end + 1
	}
	return pairs
}

// escaping is how an encoder writes the characters that are not letters or digits.
type escaping struct {
	named   map[rune]string // these come first
	numeric string          // the characters that are written by number
	wide    bool            // and all beyond ASCII
	all     bool            // and all others
	formats []string        // for the number
}

func escapings() []escaping {
	unicode, hex, decimal := []string{`\u%04x`, `\u%04X`}, []string{"&#x%x;", "&#x%X;"}, []string{"&#%d;"}
	json := map[rune]string{'\\': `\\`, '"': `\"`, '\t': `\t`}
	markup := map[rune]string{'&': "&amp;", '<': "&lt;", '>': "&gt;"}
	quoted := map[rune]string{'&': "&amp;", '<': "&lt;", '>': "&gt;", '"': "&quot;"}
	return []escaping{
		{named: json, numeric: `<>&='`, formats: unicode},                                                    // Gson
		{named: map[rune]string{'\\': `\\`, '\t': `\t`}, numeric: "<>&'+`\"", wide: true, formats: unicode},  // .NET
		{named: json, wide: true, formats: unicode},                                                          // Python
		{named: map[rune]string{'\\': `\\`, '"': `\"`, '\t': `\t`, '/': `\/`}, wide: true, formats: unicode}, // PHP
		{all: true, formats: unicode},
		{named: markup, formats: decimal},
		{named: markup, numeric: `'"`, formats: decimal},                               // Go, Jinja
		{named: markup, numeric: `'"+`, formats: decimal},                              // Go's templates
		{named: quoted, numeric: `'`, formats: []string{"&#x%x;", "&#%d;", "&#%03d;"}}, // Python, Ruby, PHP
		{named: quoted, numeric: "'`=", formats: hex},                                  // Handlebars
		{named: quoted, numeric: `'+`, wide: true, formats: hex},                       // .NET
		{all: true, formats: append(hex, decimal...)},
	}
}

// escapedForms lists the spellings of value in JSON and HTML.
func escapedForms(value, placeholder string) (pairs []mask.Pair) {
	if !strings.ContainsFunc(value, func(r rune) bool { return !isAlphanumeric(r) }) {
		return nil
	}
	// The forms of a usual key keep their length, so that Content-Length stays true:
	// the placeholder is escaped in the same places.
	usual := len(value) == len(placeholder) && escape(value) == value
	for _, e := range escapings() {
		for _, format := range e.formats {
			form, fake := e.spell(value, value, format), placeholder
			if usual {
				fake = e.spell(placeholder, value, format)
			}
			if form != value && (!usual || len(form) == len(fake)) {
				pairs = append(pairs, mask.Pair{Real: form, Fake: fake})
			}
		}
	}
	return pairs
}

// spell escapes text wherever model needs it. They are the same, or ASCII of one length.
func (e escaping) spell(text, model, format string) string {
	var b []byte
	for i, r := range text {
		m, size := utf8.DecodeRuneInString(model[i:])
		switch {
		case e.named[m] != "":
			b = append(b, e.named[m]...)
		case isAlphanumeric(m) || !e.all && (!e.wide || m < utf8.RuneSelf) && !strings.ContainsRune(e.numeric, m):
			b = append(b, text[i:i+size]...)
		case r > 0xffff && format[0] == '\\':
			high, low := utf16.EncodeRune(r)
			b = fmt.Appendf(b, format+format, high, low)
		default:
			b = fmt.Appendf(b, format, r)
		}
	}
	return string(b)
}
