package respond

import (
	"errors"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Saved is what a restored sandbox takes over. Snapshots store it, so its fields keep their names.
type Saved struct {
	Restrictions []SavedRestriction
	Findings     []event.Finding // for Rego
}

// SavedRestriction is a response that is in force, or the sensitive mark.
type SavedRestriction struct{ Action, Host, Binary, Reason string }

// Save returns what is in force.
func (l *Loop) Save() Saved {
	saved := Saved{Findings: slices.Clone(l.findings)}
	all := l.active
	if l.mark != nil {
		all = append(slices.Clone(all), *l.mark)
	}
	for _, r := range all {
		saved.Restrictions = append(saved.Restrictions, SavedRestriction{string(r.action), r.host, r.binary, r.reason})
	}
	return saved
}

// Inherit puts in force what was so in the sandbox parent, and logs that as the doing of by.
// A freeze becomes isolation, as with Thaw: somebody has asked for the sandbox to run.
func (l *Loop) Inherit(saved Saved, parent, by string) (err error) {
	for _, f := range saved.Findings {
		l.findings = append(l.findings, f)
		l.kept[f.Rule]++
	}
	for _, was := range saved.Restrictions {
		r := restriction{action: policy.Action(was.Action), host: was.Host, binary: was.Binary, reason: was.Reason}
		if !strings.Contains(r.reason, inherited) { // the events that it names are in the log of the first
			r.reason += inherited + parent
		}
		if r.action != sensitive && r.action != policy.BlockIt {
			r.action = policy.Isolate
		}
		if r.action == sensitive {
			l.mark = &r
		} else if !slices.ContainsFunc(l.active, r.alike) {
			l.active = append(l.active, r)
		} else {
			continue
		}
		err = errors.Join(err, l.change(&event.Event{Reason: r.reason, Policy: &event.Policy{Restrict: string(r.action), Target: r.target(), By: by}}))
	}
	return err
}

const inherited = ", inherited from sandbox "
