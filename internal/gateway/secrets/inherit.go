package secrets

import (
	"cmp"
	"slices"
)

// Steady maps the label of each secret that the policy gives to its placeholder. It leaves out
// the tokens that servers issued to the sandbox, as nothing could give their values again.
func (s *Set) Steady() map[string]string {
	steady := map[string]string{}
	for _, h := range s.now().all {
		if !h.issued {
			steady[h.label] = h.placeholder
		}
	}
	return steady
}

// Inherit takes over the placeholders of an earlier Set's Steady. Call it straight after Load.
func (s *Set) Inherit(steady map[string]string) {
	all := slices.Clone(s.now().all)
	for i, h := range all {
		if h.placeholder = cmp.Or(steady[h.label], h.placeholder); h.value != "" {
			all[i] = held{secret: h.secret}.with(h.value, h.expires)
		}
	}
	s.state.Store(newState(all))
}
