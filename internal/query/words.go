package query

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// Never explains why no event has word in field, or returns nil if one may. A field is written
// like http.host, and an item of a list like process.ancestors.*.
func Never(field, word string) *Error {
	never := func(hint string) *Error {
		return &Error{fmt.Sprintf("%s never holds %.80q", strings.TrimSuffix(field, ".*"), word), hint}
	}
	// What has no place in the tree of files has a name such as pipe:[1].
	relative := word != "" && word[0] != '/' && !strings.Contains(word, ":")
	switch field {
	case "kind":
		return oneOf("no event has the kind", word, event.Kinds)
	case "verdict":
		if word != "" {
			return oneOf("no event has the verdict", word, []event.Verdict{event.Allow, event.Deny, event.Ask})
		}
	case "finding.severity", "findings.*.severity":
		return oneOf("no finding has the severity", word, event.Severities)
	case "http.method":
		if upper := strings.ToUpper(word); word != upper {
			return &Error{fmt.Sprintf("clients do not send the method %.80q", word), fmt.Sprintf("write it in upper case: %.80q", upper)}
		}
	case "http.host", "net.host", "tool.host", "model.host":
		if word != strings.ToLower(word) || strings.ContainsAny(word, "/*") {
			return never(`a host is in lower case, with no scheme, path or *, as in "api.example.com"`)
		}
	case "http.git.creates.*", "http.git.updates.*", "http.git.deletes.*", "http.git.*.*":
		if !strings.HasPrefix(word, "refs/") {
			return never(fmt.Sprintf("write the ref's full name, as in %.80q", "refs/heads/"+word))
		}
	case "process.exe":
		if relative {
			return never("it is a whole path; for a name, use process.name")
		}
	case "process.ancestors.*":
		if relative {
			return never("it lists whole paths; compare the end of each")
		}
	case "file.path":
		if relative {
			return never("it is a whole path, with no ~; use file.path.base() or file.path.endsWith()")
		}
	}
	return nil
}

func oneOf[T ~string](problem, word string, choices []T) *Error {
	if slices.Contains(choices, T(word)) {
		return nil
	}
	words := make([]string, len(choices))
	for i, choice := range choices {
		words[i] = string(choice)
	}
	hint := "the choices are " + strings.Join(words, ", ")
	if near := closest(word, words); near != "" {
		hint = fmt.Sprintf("did you mean %q?", near)
	}
	return &Error{fmt.Sprintf("%s %.80q", problem, word), hint}
}
