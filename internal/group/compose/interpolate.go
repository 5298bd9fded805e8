package compose

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// hubToken gives power over the hub, which no sandbox may have.
	hubToken = "ZARIBA_TOKEN"

	maxDefaults = 16 // within one another
	maxExpanded = 1 << 20
	dollarHint  = "write ${NAME}, ${NAME:-default}, ${NAME:+other} or ${NAME:?message}, and $$ for a dollar sign"
)

func (r *reader) lookup(at node, name string) (value string, set bool) {
	if name == hubToken {
		at.Failf("remove it", "%s may not go into a sandbox", hubToken)
	} else if r.Lookup != nil {
		if value, set = r.Lookup(name); set {
			r.Variables[name] = value
		}
	}
	return value, set
}

// interpolate replaces the variables in one text. It is computed if it was one variable and no more.
func (r *reader) interpolate(at policy.Node, text string) (_ string, computed bool) {
	if !strings.Contains(text, "$") {
		return text, false
	}
	e := expansion{reader: r, at: at, rest: text}
	result, err := e.until(false, true, 0)
	if err != nil {
		hint := dollarHint
		if errors.Is(err, errRequired) {
			hint = "export it; a .env file is not read"
		}
		at.Failf(hint, "%w", err)
		return text, false
	}
	return result, text[0] == '$' && e.pieces == 1
}

var errRequired = errors.New("a variable is required")

// expansion reads one text from left to right.
type expansion struct {
	*reader
	at     node
	rest   string
	pieces int // at the top
}

// until reads to the end or, within braces, past the closing one. What is not live is only read: it looks nothing up.
func (e *expansion) until(braced, live bool, depth int) (string, error) {
	var out strings.Builder
	for open := 0; e.rest != ""; {
		if depth == 0 {
			e.pieces++
		}
		c := e.rest[0]
		e.rest = e.rest[1:]
		switch {
		case out.Len() > maxExpanded:
			return "", fmt.Errorf("the text comes to more than %d KiB", maxExpanded>>10)
		case c == '}' && braced && open == 0:
			return out.String(), nil
		case c == '$' && strings.HasPrefix(e.rest, "$"):
			e.rest = e.rest[1:]
		case c == '$' && strings.HasPrefix(e.rest, "{"):
			e.rest = e.rest[1:]
			value, err := e.braces(live, depth+1)
			if err != nil {
				return "", err
			}
			out.WriteString(value)
			continue
		case c == '$':
			if name := e.name(); name != "" {
				out.WriteString(e.plain(name, live))
				continue
			}
		case c == '{':
			open++
		case c == '}':
			open--
		}
		out.WriteByte(c)
	}
	if braced {
		return "", errors.New("a ${ is not closed")
	}
	return out.String(), nil
}

func (e *expansion) name() (name string) {
	end := 0
	for ; end < len(e.rest); end++ {
		if c := e.rest[end]; c != '_' && (c|0x20 < 'a' || c|0x20 > 'z') && (end == 0 || c < '0' || c > '9') {
			break
		}
	}
	name, e.rest = e.rest[:end], e.rest[end:]
	return name
}

func (e *expansion) plain(name string, live bool) string {
	if !live {
		return ""
	}
	const maxWarnings = 20
	value, set := e.lookup(e.at, name)
	if !set && !e.unset[name] && len(e.Warnings) < maxWarnings {
		e.unset[name] = true
		e.Warnings = append(e.Warnings, fmt.Sprintf("%s: the variable %.80s is not set, and counts as empty; write $$ for a dollar sign that is meant for a shell", e.at.Where(), name))
	}
	return value
}

// braces reads what follows ${.
func (e *expansion) braces(live bool, depth int) (string, error) {
	name := e.name()
	rest, orEmpty := strings.CutPrefix(e.rest, ":")
	switch {
	case depth > maxDefaults:
		return "", fmt.Errorf("variables nest more than %d deep", maxDefaults)
	case name != "" && strings.HasPrefix(e.rest, "}"):
		e.rest = e.rest[1:]
		return e.plain(name, live), nil
	case name == "" || rest == "" || !strings.Contains("-+?", rest[:1]):
		return "", errors.New("a ${ is not followed by a variable's name and one of } :- - :+ + :? ?")
	}
	operator, value, set := rest[0], "", false
	if e.rest = rest[1:]; live {
		value, set = e.lookup(e.at, name)
		set = set && (value != "" || !orEmpty)
	}
	other, err := e.until(true, live && set == (operator == '+'), depth)
	switch {
	case err != nil || !live:
		return "", err
	case operator == '+' && !set:
		return "", nil
	case operator == '?' && !set:
		return "", fmt.Errorf("%w: %.80s: %.200s", errRequired, name, cmp.Or(other, "it has no value"))
	case operator == '+' || !set:
		return other, nil
	}
	return value, nil
}
