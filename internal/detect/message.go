package detect

import (
	"cmp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// Limits on a message.
const (
	maxMessageBytes = 1024 // as it is written
	maxValueBytes   = 256
)

// template is a message: text, with expressions in braces.
type template []piece

// piece is text, and then a value or the count, if either.
type piece struct {
	text  string
	value *expr
	count bool
}

func (b *builder) template(message policy.Phrase, counts bool) (t template) {
	const hint = "write values as in {file.path}, and a brace of the text twice"
	if len(message.Text) > maxMessageBytes {
		b.fail(message.Faultf("shorten it", "the message is longer than %d bytes", maxMessageBytes))
		return nil
	}
	for rest := message.Text; ; {
		at := strings.IndexAny(rest, "{}")
		if at < 0 {
			return append(t, piece{text: rest})
		}
		if at+1 < len(rest) && rest[at+1] == rest[at] {
			t, rest = append(t, piece{text: rest[:at+1]}), rest[at+2:]
			continue
		}
		next, inner := piece{text: rest[:at]}, message
		source, after, closed := strings.Cut(rest[at+1:], "}")
		switch inner.Text = strings.TrimSpace(source); {
		case rest[at] == '}' || !closed || inner.Text == "":
			b.fail(message.Faultf(hint, "a brace has no partner, or a pair holds nothing"))
			return nil
		case inner.Text != "count":
			next.value = b.expr(inner, query.Other)
		case !counts:
			b.fail(message.Faultf("remove {count}", "only a threshold has a count"))
		default:
			next.count = true
		}
		t, rest = append(t, next), after
	}
}

func (t template) render(g *Engine, c *variant, count int64) string {
	var message strings.Builder
	for _, p := range t {
		message.WriteString(p.text)
		if p.count {
			message.WriteString(strconv.FormatInt(count, 10))
		} else if p.value != nil {
			message.WriteString(cmp.Or(shorten(g.text(c, p.value)), "?"))
		}
	}
	return message.String()
}

// shorten cuts the middle out of a long text: both ends of a path or a name say much.
func shorten(text string) string {
	if len(text) <= maxValueBytes {
		return text
	}
	head, tail := maxValueBytes/2, len(text)-maxValueBytes/2
	for range utf8.UTFMax - 1 {
		if !utf8.RuneStart(text[head]) {
			head--
		}
		if !utf8.RuneStart(text[tail]) {
			tail++
		}
	}
	return text[:head] + "…" + text[tail:]
}
