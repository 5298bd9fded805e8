package respond

import (
	"errors"
	"net/http"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/authorize"
	"github.com/zariba-sandbox/zariba/internal/detect"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Rego sees the first findings of each rule, so that a flood of one cannot hide another.
const (
	maxKeptPerRule = 16
	maxKeptRules   = 4096
)

// Config is what a Loop needs.
type Config struct {
	Rules  *Rules
	Labels map[string]string
	// Parent is the Loop of the sandbox that has asked for this one, or nil. One lock must guard both.
	Parent *Loop
	// Stamp fills in an event's sandbox, task and trace id. It may be nil.
	Stamp func(*event.Event)
	// Log appends an event and sets its Seq. It must not show the event to the Loop.
	Log func(*event.Event) error
	// Apply is given each new State before the change is logged, and must put it in force without waiting.
	Apply func(State)
}

// Loop judges the events of one sandbox, in the order of its log. It is not safe for concurrent use.
type Loop struct {
	Config
	findings []event.Finding // only ever appended to, so that a Context may share it
	kept     map[string]int  // by rule

	mark   *restriction // nil until the sandbox has opened a sensitive file
	active []restriction
	fleet  fleet
	above  above
	state  State
}

// New returns a Loop under which nothing is restricted. It does not call Apply.
func New(config Config) *Loop {
	l := &Loop{Config: config, kept: map[string]int{}}
	l.state = l.derive()
	return l
}

// SetRules puts another policy beneath the restrictions. Detections that are the same keep their counts.
func (l *Loop) SetRules(rules *Rules) {
	rules.engine.Succeed(l.Rules.engine)
	if rules.asksRego() || !rules.Policy.Respond.Same(l.Rules.Policy.Respond) {
		rules.engine.Rearm() // a repeat has no response, and the act may now call for one
	}
	l.Rules = rules
	l.apply()
}

// Context returns what Rego knows of the run. It stays valid.
func (l *Loop) Context() authorize.Context {
	return authorize.Context{Findings: slices.Clip(l.eldest().findings), Sensitive: l.mark != nil, Labels: l.eldest().Labels}
}

// Observe judges an event that has been logged. When it returns, all that follows from it is in force.
// An allowed request must have been through Screen.
func (l *Loop) Observe(e *event.Event) error {
	var hits []detect.Hit
	var markErr error
	switch {
	case e.Verdict == event.Ask: // its outcome follows
	case e.Kind == event.HTTPRequest && e.Verdict != event.Deny:
		hits = l.Rules.engine.ObserveOutcome(e)
	default:
		if e.File != nil && e.File.Sensitive && e.Verdict != event.Deny && l.mark == nil {
			markErr = l.markByFile(e)
		}
		hits = l.Rules.engine.Observe(e)
	}
	if len(hits) == 0 {
		return markErr
	}
	return errors.Join(markErr, l.raise(l.weigh(e, hits), e.Seq))
}

// Screen judges an allowed request that has not been sent or logged. If that raises findings it logs
// the request, as a denial if a response stops it, and then the findings.
func (l *Loop) Screen(e *event.Event) (logged bool, _ error) {
	hits := l.Rules.engine.Observe(e)
	if len(hits) == 0 {
		return false, nil
	}
	weighed := l.weigh(e, hits)
	if i := slices.IndexFunc(weighed, func(w verdict) bool { return w.response.Action != policy.Alert }); i >= 0 {
		f := weighed[i].event.Finding
		e.Verdict, e.Rule, e.Reason = event.Deny, policy.DetectionPrefix+f.Rule, f.Message
		e.HTTP.Status, e.HTTP.Replayed = http.StatusForbidden, false
	}
	err := l.Log(e)
	return true, errors.Join(err, l.raise(weighed, e.Seq))
}

// Submit raises a finding from outside, and returns its Seq and the response that is in force.
func (l *Loop) Submit(f event.Finding) (seq uint64, _ policy.Action, _ error) {
	weighed := l.weigh(new(event.Event), []detect.Hit{{Finding: f}})
	err := l.raise(weighed, f.Cause)
	return weighed[0].event.Seq, weighed[0].response.Action, err
}

// verdict is a finding that is not logged yet, with its response.
type verdict struct {
	event    *event.Event
	response policy.Response
	why      string // if there is more to say than the response's origin
}

func (l *Loop) weigh(cause *event.Event, hits []detect.Hit) []verdict {
	weighed, first := make([]verdict, len(hits)), l.eldest()
	for i, hit := range hits {
		f := hit.Finding
		if f.Cause == 0 {
			f.Cause = cause.Seq
		}
		if n := first.kept[f.Rule]; !f.Expected && n < maxKeptPerRule && (n > 0 || len(first.kept) < maxKeptRules) {
			first.findings, first.kept[f.Rule] = append(first.findings, f), n+1
		}
		w := &weighed[i]
		w.event = &event.Event{Time: cause.Time, Kind: event.FindingRaised, Rule: f.Rule, Reason: f.Message, Process: cause.Process, Finding: &f}
		if l.Stamp != nil {
			l.Stamp(w.event)
		}
		if f.Expected {
			w.response.Action = policy.Alert
			continue
		}
		w.response, w.why = l.Rules.choose(w.event, hit.Respond, l.Context())
		if hit.Overflow && w.response.Action == policy.BlockIt {
			w.response.Action, w.why = policy.Isolate, "there is too much to block one by one"
		}
	}
	return weighed
}

// raise goes on after a failure to log, since a response must hold whether or not it can be recorded.
func (l *Loop) raise(weighed []verdict, cause uint64) error {
	var errs []error
	for i := range weighed {
		w := &weighed[i]
		w.event.Finding.Cause = cause
		if errs = append(errs, l.Log(w.event)); !w.event.Finding.Expected {
			errs = append(errs, l.respond(w))
		}
	}
	return errors.Join(errs...)
}
