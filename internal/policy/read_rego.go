package policy

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	utf "golang.org/x/text/encoding/unicode"
)

const maxModules = 64

// Module is a file of Rego. Package authorize compiles it.
type Module struct {
	Path string // resolved
	Text string // UTF-8, with Unix line ends

	origin string
}

func (l *loader) readRego(f field) {
	p, ok := f.path(f.doc.dir)
	if !ok {
		return
	}
	data, err := readRegular(p, maxFileBytes)
	if err != nil {
		f.fail(fileError(relativeToPolicy, p, err))
		return
	}
	m := Module{Path: l.addSource(p), origin: f.ruleID()}
	if slices.ContainsFunc(l.policy.Rego, func(other Module) bool { return other.Path == m.Path }) {
		return
	}
	if len(l.policy.Rego) == maxModules {
		f.failf("merge some of the files", "there are more than %d files of Rego", maxModules)
	} else if m.Text, err = decodeRego(m.Path, data); err != nil {
		l.report(err)
	} else {
		l.policy.Rego = append(l.policy.Rego, m)
	}
}

// decodeRego is decodeText without YAML's objection to tabs.
func decodeRego(name string, data []byte) (string, error) {
	pos := position{file: name}
	if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) {
		var err error
		if data, err = utf.UTF16(utf.LittleEndian, utf.ExpectBOM).NewDecoder().Bytes(data); err != nil {
			return "", at(pos, "", hinted("save the file as UTF-8", "not valid UTF-16: %w", err))
		}
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(string(data), "\ufeff"))
	for line := range strings.Lines(text) {
		pos.line, pos.column = pos.line+1, 0
		for _, r := range line {
			pos.column++
			// Editors draw some of these as line breaks, which would hide a rule in a comment.
			if r == utf8.RuneError || r != '\n' && r != '\t' && unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp) {
				return "", at(pos, "", hinted("save the file as plain UTF-8 text", "a control character, or a byte that is not UTF-8"))
			}
		}
	}
	return text, nil
}

func (d *description) rego() {
	d.section = "rego"
	for _, m := range d.Rego {
		d.say(m.origin, "tighten by %s (sha256:%x)", m.Path, sha256.Sum256([]byte(m.Text)))
	}
}
