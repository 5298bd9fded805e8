package agent

import (
	"regexp"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/leak"
)

const (
	maxName = 256      // of a model, a tool or an id in an event
	maxText = 32 << 10 // of a prompt, a reply or arguments in an event
	// margin is kept beyond a bound until secrets are redacted, so that none is cut in two first.
	margin   = 16 << 10
	redacted = "[redacted]"
)

func clip(text string, size int) string {
	if len(text) <= size {
		return text
	}
	return strings.ToValidUTF8(text[:size], "") + "…"
}

func (x *Exchange) clean(text string, size int) string {
	return clip(x.Redact(clip(text, size+margin)), size)
}

var (
	privateKey = regexp.MustCompile(`(?s)-----BEGIN[A-Z ]*PRIVATE.*?(?:-----END[A-Z ]*-----|$)`)
	token      = regexp.MustCompile(`[\w+/-]{12,}`)
)

// stored makes text fit to be kept: it loses the policy's secrets, decoys and what looks like a credential.
func (x *Exchange) stored(text string) string {
	leaks := func(text string) (found bool) {
		x.Leaks.Scan([]byte(text), func(leak.Match) { found = true })
		return found
	}
	if text = x.Redact(clip(text, maxText+margin)); leaks(text) {
		text = token.ReplaceAllStringFunc(privateKey.ReplaceAllString(text, redacted), func(word string) string {
			if leaks(word) {
				return redacted
			}
			if leaks(word[1:]) { // after an escape such as \n
				return word[:1] + redacted
			}
			return word
		})
	}
	return clip(text, maxText)
}

// textOf returns the text of a message, up to about size bytes.
func textOf(message value, size int) string {
	var text []byte
	var walk func(v value, depth int)
	walk = func(v value, depth int) {
		for item := range v.items() {
			if len(text) >= size || depth > maxDepth/8 {
				return
			}
			if item.is('"') {
				if len(text) > 0 {
					text = append(text, '\n')
				}
				text = append(text, item.text()...)
			}
			for _, m := range item.object().members {
				if m.name == "text" || m.name == "content" || m.name == "output" {
					walk(m.value, depth+1)
				}
			}
		}
	}
	walk(message, 0)
	return string(text)
}
