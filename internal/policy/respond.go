package policy

import (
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
	key    string // a severity, or a detection's id
	by     field
	bound  bool // a layer above keeps it from lowering the response to a critical finding
}

// Responses holds the entries of respond, file after file.
type Responses []Response

// For returns the response to a finding: the strongest that any file of the policy gives, so that none can weaken
// another's, and at least the rule's own. Within a file an entry for the rule comes first, then one for the
// severity, then one for the next severity below. With none it is an alert; critical must be named to get less than isolate.
func (r Responses) For(rule, severity string, own Action) Response {
	keys := slices.Clone(Severities[:slices.Index(Severities, severity)+1]) // the best comes last
	if !slices.Contains(Severities, rule) {
		keys = append(keys, rule)
	}
	var best Responses // one for each file
	for _, entry := range r {
		switch fit, last := slices.Index(keys, entry.key), len(best)-1; {
		case fit < 0:
		case last < 0 || best[last].by.doc != entry.by.doc:
			best = append(best, entry)
		case fit > slices.Index(keys, best[last].key):
			best[last] = entry
		}
	}
	floor := Response{Action: Alert, Origin: DefaultRule}
	if severity == "critical" && !slices.ContainsFunc(best, func(e Response) bool { return !e.bound && (e.key == rule || e.key == severity) }) {
		floor.Action = Isolate
	}
	best = append(best, floor, Response{Action: own, Origin: DetectionPrefix + rule})
	return slices.MaxFunc(best, func(a, b Response) int { return a.Action.Rank() - b.Action.Rank() })
}

// Same reports whether both have the same entries.
func (r Responses) Same(other Responses) bool {
	return slices.EqualFunc(r, other, func(a, b Response) bool {
		return a.key == b.key && a.Action == b.Action && a.Origin == b.Origin && a.bound == b.bound
	})
}

// DetectionPrefix and a detection's id name it as the rule of a denial.
const DetectionPrefix = "detection:"

// ExternalPrefix begins the id of each finding that is submitted from outside.
const ExternalPrefix = "external:"

// CheckRules refuses an entry for a detection that is not among ids: it would never apply.
func (r Responses) CheckRules(ids []string) (errs []error) {
	ids = slices.Concat(ids, Severities)
	for _, entry := range r {
		if !slices.Contains(ids, entry.key) && !strings.HasPrefix(entry.key, ExternalPrefix) {
			errs = append(errs, at(entry.by.pos, "respond", hinted(suggest(entry.key, ids), "%q is neither a severity nor a detection in force", entry.key)))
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
	case len(l.policy.Respond) >= maxListEntries:
		key.failf("respond by severity", "more than %d responses in all", maxListEntries)
	default:
		l.setBound(field{f.value, "respond." + name, f.doc}, float64(-action.Rank())) // only to tell a child that tries
		l.policy.Respond = append(l.policy.Respond, Response{action, f.ruleID(), name, key, false})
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
	for _, entry := range d.Respond {
		d.say(entry.Origin, "%s: %s", entry.key, entry.Action)
	}
	if r := d.Respond.For("", "critical", ""); r.Origin == DefaultRule {
		d.say(r.Origin, "critical: %s", r.Action)
	}
	d.section = "approvals"
	if origin := d.origins["approvals.timeout"]; origin != "" {
		d.say(origin, "deny what nobody has answered after %v", d.Approvals.Timeout)
	}
	if !d.Approvals.Notify {
		d.say(d.origins["approvals.notify"], "ring no bell and tell no desktop")
	}
}
