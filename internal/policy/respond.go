package policy

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Action is a response to a finding.
type Action string

// The responses.
const (
	Alert   Action = "alert"
	BlockIt Action = "block"
	Isolate Action = "isolate"
	Freeze  Action = "freeze"
	Kill    Action = "kill"
)

// Actions lists them, the weakest first.
var Actions = []Action{Alert, BlockIt, Isolate, Freeze, Kill}

// Rank orders responses. It is negative for an unknown one.
func (a Action) Rank() int { return slices.Index(Actions, a) }

// Severities names those of findings, the mildest first.
var Severities = []string{"info", "low", "medium", "high", "critical"}

// RuleName matches the id of a detection, and of a finding that is submitted from outside.
var RuleName = regexp.MustCompile(`^[a-z0-9][a-z0-9._:/-]{0,63}$`)

// Response is an entry of respond.
type Response struct {
	Action Action
	Origin string // a rule ID, or DefaultRule
	by     field
}

// Responses holds respond, by severity or by a detection's id.
type Responses map[string]Response

// For returns the response to a finding. An entry for its rule comes first. Without one, the stronger of
// the rule's own response, if it has one, and that for its severity holds. A severity without an entry
// takes that of the next below, and is otherwise an alert; critical is then at least isolated.
func (r Responses) For(rule, severity string, own Action) Response {
	if chosen, ok := r[rule]; ok && !slices.Contains(Severities, rule) {
		return chosen
	}
	chosen, exact := Response{Action: Alert, Origin: DefaultRule}, false
	for _, step := range Severities[:slices.Index(Severities, severity)+1] {
		var entry Response
		if entry, exact = r[step]; exact {
			chosen = entry
		}
	}
	if severity == "critical" && !exact && chosen.Action.Rank() < Isolate.Rank() {
		chosen = Response{Action: Isolate, Origin: DefaultRule}
	}
	if own.Rank() > chosen.Action.Rank() {
		return Response{Action: own, Origin: DetectionPrefix + rule}
	}
	return chosen
}

// DetectionPrefix and a detection's id name it as the rule of a denial.
const DetectionPrefix = "detection:"

// ExternalPrefix begins the id of each finding that is submitted from outside.
const ExternalPrefix = "external:"

// CheckRules refuses an entry for a detection that is not among ids: it would never apply.
func (r Responses) CheckRules(ids []string) (errs []error) {
	ids = slices.Concat(ids, Severities)
	for _, key := range slices.Sorted(maps.Keys(r)) {
		if by := r[key].by; !slices.Contains(ids, key) && !strings.HasPrefix(key, ExternalPrefix) {
			errs = append(errs, at(by.pos, "respond", hinted(suggest(key, ids), "%q is neither a severity nor a detection in force", key)))
		}
	}
	return errs
}

func (l *loader) readResponse(key, f field) {
	name, keyOK := key.word()
	action, ok := f.action()
	switch name = strings.ToLower(name); {
	case !keyOK || !ok:
	case !RuleName.MatchString(name):
		key.failf("write a severity, as in high, or the id of a detection", "%q is neither", key.text)
	case l.setBound(field{f.value, "respond." + name, f.doc}, float64(-action.Rank())):
		l.policy.Respond[name] = Response{action, f.ruleID(), key}
	}
}

// action reads the name of a response.
func (f field) action() (Action, bool) {
	names := make([]string, len(Actions))
	for i, action := range Actions {
		names[i] = string(action)
	}
	s, ok := f.choice(names)
	return Action(s), ok
}

func (d *description) responses() {
	d.section = "respond"
	for _, severity := range Severities {
		r := d.Respond.For("", severity, "")
		if r.Action != Alert || r.Origin != DefaultRule {
			d.say(r.Origin, "%s: %s", severity, r.Action)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(d.Respond)) {
		if !slices.Contains(Severities, key) {
			d.say(d.Respond[key].Origin, "%s: %s", key, d.Respond[key].Action)
		}
	}
	d.section = "approvals"
	if origin := d.origins["approvals.timeout"]; origin != "" {
		d.say(origin, "deny what nobody has answered after %v", d.Approvals.Timeout)
	}
	if !d.Approvals.Notify {
		d.say(d.origins["approvals.notify"], "ring no bell and tell no desktop")
	}
}
