package secrets

import (
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
)

// maxEarlier is how many of a secret's earlier values stay masked.
const maxEarlier = 32

// spelling is a value with the forms in which it is masked.
type spelling struct {
	value string
	forms []mask.Pair
}

// held is a secret at one moment.
type held struct {
	*secret
	value   string     // empty until a login has its first access token
	expires time.Time  // zero if unknown
	masked  []spelling // value, then the earlier ones
}

func (h held) with(value string, expires time.Time) held {
	earlier := slices.DeleteFunc(slices.Clone(h.masked), func(s spelling) bool { return s.value == value })
	masked := append([]spelling{{value, h.forms(value)}}, earlier[:min(len(earlier), maxEarlier)]...)
	return held{h.secret, value, expires, masked}
}

func (h held) expired() bool { return !h.expires.IsZero() && time.Now().After(h.expires) }

// state is all values at one moment. It never changes, so whoever can send a value
// also has a masker that knows it.
type state struct {
	all      []held
	anywhere *mask.Masker
	// uniform says that anywhere serves every host: no value is short, or held twice.
	uniform bool
}

func newState(all []held) *state {
	st := &state{all: all, uniform: true}
	var pairs []mask.Pair
	seen := make(map[string]bool)
	for _, h := range all {
		for _, s := range h.masked {
			if len(s.value) >= minDistinct {
				pairs = append(pairs, s.forms...)
			}
			st.uniform = st.uniform && len(s.value) >= minDistinct && !seen[s.value]
			seen[s.value] = true
		}
	}
	st.anywhere = st.anywhere.With(pairs...)
	return st
}

func (st *state) index(sec *secret) int {
	return slices.IndexFunc(st.all, func(h held) bool { return h.secret == sec })
}

var empty state

func (s *Set) now() *state {
	if s == nil {
		return &empty
	} else if s.lender != nil {
		return s.lender.now()
	}
	return s.state.Load()
}

// get returns a secret as it is now. One that has left the table has no value.
func (s *Set) get(sec *secret) held {
	st := s.now()
	if i := st.index(sec); i >= 0 {
		return st.all[i]
	}
	return held{secret: sec}
}

// put gives a secret another value.
func (s *Set) put(sec *secret, value string, expires time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	st := s.now()
	if i := st.index(sec); i >= 0 {
		all := slices.Clone(st.all)
		all[i] = all[i].with(value, expires)
		s.state.Store(newState(all))
	}
}
