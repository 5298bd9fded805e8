// Package agent reads an agent's own traffic: its calls to models and to MCP servers.
package agent

import (
	"sync/atomic"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Watch holds the rules for one sandbox's calls, and what they have used. It is safe for concurrent use.
type Watch struct{ rules atomic.Pointer[policy.Models] }

// New returns a Watch under rules.
func New(rules policy.Models) *Watch {
	w := new(Watch)
	w.SetRules(rules)
	return w
}

// SetRules puts other rules in force. The tokens that have been used still count.
func (w *Watch) SetRules(rules policy.Models) { w.rules.Store(&rules) }
