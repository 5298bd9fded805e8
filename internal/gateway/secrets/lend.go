package secrets

import (
	"slices"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Lend returns the Set of a child sandbox. It reads no source: the values stay those of s, which must outlast it and
// alone refreshes them. All of them are masked, and those of specs go only where both s and specs let them.
func (s *Set) Lend(specs []policy.Secret) *Set { return &Set{lender: s, lent: specs} }

// lends reports whether the Set has the secret name, and for host unless that is empty.
func (s *Set) lends(name, host string) bool {
	if s == nil || s.lender == nil {
		return true
	}
	return s.lender.lends(name, host) &&
		slices.ContainsFunc(s.lent, func(spec policy.Secret) bool { return spec.Name == name && (host == "" || matches(spec.Hosts, host)) })
}

// borrowedFor is For in a Set that Lend has made.
func (s *Set) borrowedFor(host string) *Scope {
	scope := s.lender.For(host)
	if scope != &noSecrets {
		scope.borrower = s
	}
	return scope
}
