package secrets

import (
	"slices"
	"strings"
)

// Foreign names the secrets whose placeholder is in text although they are not for the host.
func (s *Scope) Foreign(text string) (names []string) {
	for _, h := range s.set.now().all {
		if strings.Contains(text, h.placeholder) && !matches(h.hosts, s.host) && !slices.Contains(s.logins, h.login) {
			names = append(names, h.name)
		}
	}
	return names
}

// IsPlaceholder reports whether text is a placeholder, a part of one or holds one. A placeholder
// keeps the public prefix of its secret, and so has the shape of a credential.
func (s *Set) IsPlaceholder(text string) bool {
	return slices.ContainsFunc(s.now().all, func(h held) bool {
		return strings.Contains(h.placeholder, text) || strings.Contains(text, h.placeholder)
	})
}
