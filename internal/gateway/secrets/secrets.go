// Package secrets holds the real values that the sandbox knows only by placeholders.
package secrets

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// MaxValue is the longest value, in bytes.
	MaxValue = 16 << 10
	// minDistinct is the shortest value that is masked in the responses of every host.
	// A shorter one would turn up by chance and corrupt downloads.
	minDistinct = 8
)

type secret struct {
	name, value, placeholder string
	hosts                    []string
	forms                    []mask.Pair
}

// Set is the secrets of one sandbox. The nil Set is empty.
type Set struct {
	all      []*secret
	anywhere *mask.Masker
}

// Load reads the value of each secret and gives it a fresh placeholder.
// Its errors never hold a value.
func Load(specs []policy.Secret, getenv func(string) string) (*Set, error) {
	s := new(Set)
	for _, spec := range specs {
		value, err := read(spec, getenv)
		if err != nil {
			return nil, fmt.Errorf("secret %s: %w", spec.Name, err)
		}
		placeholder, err := newPlaceholder(value)
		if err != nil {
			return nil, fmt.Errorf("secret %s: %w", spec.Name, err)
		}
		sec := &secret{name: spec.Name, value: value, placeholder: placeholder, hosts: spec.Hosts, forms: forms(value, placeholder)}
		s.all = append(s.all, sec)
		if len(value) >= minDistinct {
			s.anywhere = s.anywhere.With(sec.forms...)
		}
	}
	return s, nil
}

func read(spec policy.Secret, getenv func(string) string) (string, error) {
	var source, value string
	switch {
	case spec.Env != "":
		source, value = "the variable "+spec.Env, getenv(spec.Env)
		if value == "" {
			return "", fmt.Errorf("%s is not set, or is empty", source)
		}
	case spec.File != "":
		content, err := readFile(spec.File)
		if err != nil {
			return "", err
		}
		source, value = "the file "+spec.File, strings.TrimRight(strings.TrimPrefix(content, "\ufeff"), "\r\n")
		if value == "" {
			return "", fmt.Errorf("%s is empty", source)
		}
	default:
		return "", errors.New("it has no source")
	}
	switch {
	case len(value) > MaxValue:
		return "", fmt.Errorf("%s holds more than %d bytes", source, MaxValue)
	case !httpguts.ValidHeaderFieldValue(value):
		return "", fmt.Errorf("%s holds a line break or a control character, which cannot go in a header", source)
	case strings.Trim(value, " \t") != value:
		// A header loses them, and the echo of what is left would not be masked.
		return "", fmt.Errorf("%s begins or ends with a space, which cannot go in a header", source)
	}
	return value, nil
}

func readFile(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	content, err := io.ReadAll(io.LimitReader(f, 2*MaxValue))
	return string(content), errors.Join(err, f.Close())
}

// Format keeps the values out of anything that prints a Set.
func (s *Set) Format(f fmt.State, _ rune) { _, _ = fmt.Fprint(f, s.Placeholders()) }

// Placeholders maps the name of each secret to what the sandbox gets for it.
func (s *Set) Placeholders() map[string]string {
	placeholders := make(map[string]string)
	if s != nil {
		for _, sec := range s.all {
			placeholders[sec.name] = sec.placeholder
		}
	}
	return placeholders
}

// Redact masks the values in text that is bound for a log.
func (s *Set) Redact(text string) string {
	if s == nil {
		return text
	}
	return s.anywhere.String(text)
}

// Scope is a Set as it applies to one host.
type Scope struct {
	own    []*secret
	masker *mask.Masker
}

// For returns the scope of a normalised host.
func (s *Set) For(host string) *Scope {
	scope := new(Scope)
	if s == nil {
		return scope
	}
	var own, others []mask.Pair
	for _, sec := range s.all {
		if slices.ContainsFunc(sec.hosts, func(pattern string) bool { return policy.MatchHost(pattern, host) }) {
			scope.own, own = append(scope.own, sec), append(own, sec.forms...)
		} else if len(sec.value) >= minDistinct {
			others = append(others, sec.forms...)
		}
	}
	scope.masker = s.anywhere
	if len(own) > 0 {
		// The host's own come first: two secrets may share a value.
		scope.masker = new(mask.Masker).With(append(own, others...)...)
	}
	return scope
}

// Entrusted reports whether the host may receive any secret.
func (s *Scope) Entrusted() bool { return len(s.own) > 0 }

// Masker returns the masker for a response of the host, or nil if none is needed.
func (s *Scope) Masker() *mask.Masker { return s.masker }
