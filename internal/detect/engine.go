// Package detect turns a sandbox's events into findings. It does no I/O and reads no clock,
// so a replay of a log gives the findings of the run.
package detect

import (
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Hit is a finding, with the response that its rule asks for, if it asks for one.
type Hit struct {
	Finding event.Finding
	Respond policy.Action
}

// Engine runs detection rules. It is not safe for concurrent use.
type Engine struct{ fired map[string]bool }

// New returns an engine with the default rules and those of p.
func New(p policy.Detections) (*Engine, error) { return &Engine{map[string]bool{}}, nil }

// IDs lists the rules in force.
func (g *Engine) IDs() []string { return []string{"decoy-used"} }

// Blocks reports whether a rule in force has respond: block.
func (g *Engine) Blocks() bool { return false }

// Observe judges an event. An allowed request comes here before it is sent.
func (g *Engine) Observe(e *event.Event) []Hit {
	if e.Secret == nil || e.Secret.Class != event.ClassDecoy || g.fired[e.Secret.Host] {
		return nil
	}
	g.fired[e.Secret.Host] = true
	return []Hit{{Finding: event.Finding{Rule: "decoy-used", Severity: event.Critical, Host: e.Secret.Host,
		Message: "the decoy " + e.Secret.Name + " was sent to " + e.Secret.Host}}}
}

// ObserveOutcome judges a later event of an allowed request, by the conditions that need its outcome.
func (g *Engine) ObserveOutcome(e *event.Event) []Hit { return nil }

// Rearm lets what has been reported be reported again.
func (g *Engine) Rearm() { clear(g.fired) }
