// Package responses reads what a tenant wants its hub to do about findings.
package responses

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/hub/loop/swarm"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Defaults holds until a tenant's admin sets another text.
const Defaults = `version: 1
responses:
  - {severity: high, do: block, for: 1h}
  - {response: block, do: block, for: 1h}
never_block: []
per_hour: {tenant: 30, sandbox: 3}
warm_up: 10m
peer_label: job
`

// What a response does.
const (
	Block   = "block"
	Propose = "propose"
	Isolate = "isolate"
	Freeze  = "freeze"
)

// MaxDuration bounds a block that expires.
const MaxDuration = 10 * 365 * 24 * time.Hour

const (
	maxText      = 64 << 10
	maxResponses = 64
	maxPerHour   = 1000
	seeDocs      = "docs/fleet.md describes each field"
)

// Settings does not change once it is parsed.
type Settings struct {
	Place      policy.Place
	Responses  []Response `json:"responses"`
	NeverBlock []string   `json:"never_block"`
	// RelyAfter is how long a destination must have been in use before others count as relying on it.
	RelyAfter time.Duration `json:"rely_after"`
	PerHour   struct {
		Tenant  int `json:"tenant"`
		Sandbox int `json:"sandbox"`
	} `json:"per_hour"`
	WarmUp    time.Duration `json:"warm_up"`
	PeerLabel string        `json:"peer_label"`
}

// Response answers the findings that meet each of its conditions.
type Response struct {
	Place    policy.Place
	Severity string `json:"severity"` // or graver
	Rule     string `json:"rule"`     // it may end in *
	Response string `json:"response"` // what the sandbox's own policy did

	Do    string        `json:"do"`
	For   time.Duration `json:"for"`
	Label string        `json:"label"` // whose value the sandboxes to isolate or freeze share
}

// Parse fills in the defaults of what text leaves out. Its error joins one for each fault.
func Parse(text string) (*Settings, error) {
	if len(text) > maxText {
		return nil, fmt.Errorf("the responses are larger than %d KiB", maxText>>10)
	}
	s := new(Settings)
	if err := policy.Decode("defaults", []byte(Defaults), s); err != nil {
		return nil, err
	}
	var given struct {
		Settings
		Responses *[]Response `json:"responses"` // so that none differs from no word of them
	}
	given.Settings = *s
	if err := policy.Decode("responses", []byte(text), &given); err != nil {
		return nil, err
	}
	if *s = given.Settings; given.Responses != nil {
		s.Responses = *given.Responses
	}
	var faults []error
	if len(s.Responses) > maxResponses || max(s.PerHour.Tenant, s.PerHour.Sandbox) > maxPerHour {
		faults = append(faults, s.Place.Errorf(seeDocs, "there may be up to %d responses, and %d acts an hour", maxResponses, maxPerHour))
	}
	for i, given := range s.NeverBlock {
		var err error
		if s.NeverBlock[i], err = policy.ParseDestination(given); err != nil {
			faults = append(faults, s.Place.Errorf(seeDocs, "never_block: %w", err))
		}
	}
	for i := range s.Responses {
		if problem := s.Responses[i].check(); problem != "" {
			faults = append(faults, s.Responses[i].Place.Errorf(seeDocs, "%s", problem))
		}
	}
	return s, errors.Join(faults...)
}

func (r *Response) check() (problem string) {
	for _, word := range []*string{&r.Severity, &r.Rule, &r.Response, &r.Do} {
		*word = strings.ToLower(strings.TrimSpace(*word))
	}
	blocks := r.Do == Block || r.Do == Propose
	switch rule, wild := strings.CutSuffix(r.Rule, "*"); {
	case r.Severity+r.Rule+r.Response == "":
		return "a response needs a severity, a rule or a response to say which findings it answers"
	case r.Severity != "" && !slices.Contains(policy.Severities, r.Severity):
		return fmt.Sprintf("the severity %q is none of %s", r.Severity, strings.Join(policy.Severities, ", "))
	case rule != "" && !policy.RuleName.MatchString(rule):
		return fmt.Sprintf("%q is not the id of a detection", r.Rule)
	case strings.HasPrefix(rule, "fleet:") && !wild && !slices.Contains(swarm.Rules, rule):
		return fmt.Sprintf("the rule %q is none of %s", r.Rule, strings.Join(swarm.Rules, ", "))
	case r.Response != "" && policy.Action(r.Response).Rank() < 0:
		return fmt.Sprintf("the response %q is none of alert, block, isolate, freeze, kill", r.Response)
	case !blocks && r.Do != Isolate && r.Do != Freeze:
		return fmt.Sprintf("do is %q, which is none of block, propose, isolate, freeze", r.Do)
	case blocks && r.Label != "":
		return "a block holds for all sandboxes, so it takes no label"
	case strings.Contains(r.Label, "="):
		return "label takes a key alone; the value is that of the finding's sandbox"
	case r.Do != Block && r.For != 0:
		return "only a block takes for"
	case r.For > MaxDuration:
		return "for is longer than ten years"
	}
	r.For = cmp.Or(r.For, time.Hour)
	return ""
}

// Matches reports whether r answers a finding.
func (r *Response) Matches(rule, severity, response string) bool {
	prefix, wild := strings.CutSuffix(r.Rule, "*")
	return slices.Index(policy.Severities, severity) >= slices.Index(policy.Severities, r.Severity) &&
		(r.Rule == "" || r.Rule == rule || wild && strings.HasPrefix(rule, prefix)) && (r.Response == "" || r.Response == response)
}

// Spares returns an entry of never_block that a block of target would close, wholly or in part, or "".
func (s *Settings) Spares(target string) string {
	for _, spared := range s.NeverBlock {
		if policy.Covers(spared, target) || policy.Covers(target, spared) {
			return spared
		}
	}
	return ""
}
