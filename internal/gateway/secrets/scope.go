package secrets

import (
	"slices"
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Scope is a Set as it applies to one host. It follows the Set's changes.
type Scope struct {
	set       *Set
	borrower  *Set // nil unless it is a child's
	host      string
	logins    []*login // whose token endpoint is on the host
	entrusted bool
	masker    *mask.Masker
	latest    atomic.Pointer[view]
}

// view is a state as it applies to one host.
type view struct {
	state  *state
	own    []held // may go into the host's headers and queries
	masker *mask.Masker
}

var noSecrets Scope

// For returns the scope of a normalised host.
func (s *Set) For(host string) *Scope {
	if s != nil && s.lender != nil {
		return s.borrowedFor(host)
	}
	if s == nil || len(s.now().all) == 0 && len(s.logins) == 0 {
		return &noSecrets
	}
	scope := &Scope{set: s, host: host}
	for _, l := range s.logins {
		if l.spec.Host == host {
			scope.logins = append(scope.logins, l)
		}
		scope.entrusted = scope.entrusted || l.spec.Host == host || matches(l.hosts, host)
	}
	v := scope.view()
	scope.entrusted, scope.masker = scope.entrusted || len(v.own) > 0, v.masker
	if s.changes() {
		scope.masker = mask.Follow(func() *mask.Masker { return scope.view().masker })
	}
	return scope
}

func matches(patterns []string, host string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return policy.MatchHost(pattern, host) })
}

func (s *Scope) view() *view {
	st := s.set.now()
	if v := s.latest.Load(); v != nil && v.state == st {
		return v
	}
	v := &view{state: st, masker: st.anywhere}
	var first, rest []mask.Pair
	for _, h := range st.all {
		own := matches(h.hosts, s.host)
		if own {
			v.own = append(v.own, h)
		}
		for _, m := range h.masked {
			switch {
			case st.uniform:
			case own || slices.Contains(s.logins, h.login):
				first = append(first, m.forms...)
			case len(m.value) >= minDistinct:
				rest = append(rest, m.forms...)
			}
		}
	}
	if len(first) > 0 {
		// The host's own come first: two secrets may share a value.
		v.masker = new(mask.Masker).With(append(first, rest...)...)
	}
	s.latest.Store(v)
	return v
}

// Entrusted reports whether the host may receive any secret, now or later.
func (s *Scope) Entrusted() bool { return s.entrusted }

// Masker returns the masker for a response of the host, or nil if none is needed.
// It also masks values that come after this call.
func (s *Scope) Masker() *mask.Masker { return s.masker }
