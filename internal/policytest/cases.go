package policytest

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxEvents bounds the events of one case, with their repeats.
const maxEvents = 100_000

const none = "none" // the response where there is no finding

// Case is one entry of a file of cases.
type Case struct {
	Place policy.Place `json:"-"`
	Name  string       `json:"name"`

	// At most one of these is the action.
	Request string    `json:"request"`
	Connect string    `json:"connect"`
	Lookup  string    `json:"lookup"`
	Tool    *toolCall `json:"tool"`
	Read    string    `json:"read"`
	Write   string    `json:"write"`
	Exec    string    `json:"exec"`

	Headers  map[string][]string `json:"headers"`
	Body     any                 `json:"body"`
	Push     *event.Git          `json:"push"`
	Protocol string              `json:"protocol"`

	Process   *event.Process    `json:"process"`
	Task      string            `json:"task"`
	Labels    map[string]string `json:"labels"`
	Sensitive bool              `json:"sensitive"`
	Findings  []event.Finding   `json:"findings"`
	Events    []pastEvent       `json:"events"`

	Expect string `json:"expect"`
	Rule   string `json:"rule"`
	Reason string `json:"reason"`
}

type toolCall struct {
	Name      string `json:"name"`
	Host      string `json:"host"`
	Source    string `json:"source"`
	Command   string `json:"command"`
	Arguments any    `json:"arguments"`
}

type pastEvent struct {
	event.Event
	Repeat int           `json:"repeat"`
	After  time.Duration `json:"after"` // since the event before
}

const seeDocs = "docs/policy-test.md describes a case"

// ReadCases reads a file of cases. Its error joins one error for each fault.
func ReadCases(name string) ([]Case, error) {
	var file struct {
		Place policy.Place
		Cases []Case `json:"cases"`
	}
	if err := policy.DecodeFile(name, &file); err != nil {
		return nil, err
	}
	if len(file.Cases) == 0 {
		return nil, file.Place.Errorf(seeDocs, "the file has no cases")
	}
	var faults []error
	for i := range file.Cases {
		faults = append(faults, file.Cases[i].check())
	}
	return file.Cases, errors.Join(faults...)
}

func (c *Case) actions() (count int) {
	for _, given := range []bool{c.Request != "", c.Connect != "", c.Lookup != "", c.Tool != nil, c.Read != "", c.Write != "", c.Exec != ""} {
		if given {
			count++
		}
	}
	return count
}

func (c *Case) expectsVerdict() bool {
	return slices.Contains([]event.Verdict{event.Allow, event.Ask, event.Deny}, event.Verdict(c.Expect))
}

func (c *Case) check() error {
	const actions = "give one of request, connect, lookup, tool, read, write and exec"
	const outcomes = "expect allow, ask or deny of an action, or else a response: none, alert, block, isolate, freeze or kill"
	fail := c.Place.Errorf
	c.Expect = strings.ToLower(c.Expect)
	switch words := len(strings.Fields(c.Request)); {
	case c.Expect == "":
		return fail(outcomes, "the case expects nothing")
	case !c.expectsVerdict() && c.Expect != none && policy.Action(c.Expect).Rank() < 0:
		return fail(outcomes, "the case expects %q", c.Expect)
	case c.actions() > 1:
		return fail(actions, "the case has %d actions", c.actions())
	case c.actions() == 0 && (c.expectsVerdict() || len(c.Findings)+len(c.Events) == 0):
		return fail(actions, "the case has no action")
	case c.Request == "" && (c.Headers != nil || c.Body != nil || c.Push != nil):
		return fail(seeDocs, "headers, body and push need a request")
	case c.Request != "" && (words == 0 || words > 2):
		return fail("write it like: POST https://example.com/path", "%q is not a request", c.Request)
	case c.Connect == "" && c.Protocol != "":
		return fail(seeDocs, "protocol needs connect")
	case c.Body != nil && c.Push != nil:
		return fail("remove one of them", "push makes a body, and the case has one")
	case c.Tool != nil && (c.Tool.Name == "" || !slices.Contains([]string{"", "mcp", "model"}, c.Tool.Source)):
		return fail("its source is mcp, the default, or model", "the tool has no name, or an unknown source")
	}
	for i := range c.Findings {
		f := &c.Findings[i]
		if f.Severity = event.Severity(strings.ToLower(string(f.Severity))); f.Rule == "" || f.Severity.Rank() < 0 {
			return fail("the severities are "+strings.Join(policy.Severities, ", "), "findings[%d] needs a rule and a severity", i)
		}
	}
	count := 0
	for i, e := range c.Events {
		if count += max(e.Repeat, 1); count > maxEvents {
			return fail("repeat less", "the case has more than %d events", maxEvents)
		}
		if err := checkEvent(&e.Event); err != nil {
			return fail("docs/events.md describes each kind", "events[%d] %w", i, err)
		}
	}
	return nil
}

func checkEvent(e *event.Event) error {
	object, _, _ := strings.Cut(string(e.Kind), ".")
	has := map[string]bool{
		"sandbox": e.Run != nil, "process": true, "file": e.File != nil, "dns": e.DNS != nil, "net": e.Net != nil, "http": e.HTTP != nil,
		"secret": e.Secret != nil, "model": e.Model != nil, "tool": e.Tool != nil, "policy": e.Policy != nil, "gap": e.Gap != nil, "approval": e.Approval != nil,
	}
	switch given, known := has[object]; {
	case !known || !slices.Contains(event.Kinds, e.Kind) || e.Finding != nil || e.Response != nil:
		return fmt.Errorf("has the kind %q, which detections never see", e.Kind)
	case !given:
		return fmt.Errorf("is of the kind %s, and lacks its details", e.Kind)
	case !slices.Contains([]event.Verdict{"", event.Allow, event.Ask, event.Deny}, e.Verdict):
		return fmt.Errorf("has the unknown verdict %q", e.Verdict)
	}
	return nil
}
