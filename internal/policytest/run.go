package policytest

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/review"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Outcome is a verdict or a response, with its grounds.
type Outcome struct {
	Outcome string `json:"outcome"`
	Rule    string `json:"rule,omitempty"`
	Reason  string `json:"reason,omitempty"`
}

// Result says how a case went.
type Result struct {
	Place  string  `json:"place"`
	Name   string  `json:"name"`
	Passed bool    `json:"passed"`
	Want   Outcome `json:"want"`
	Got    Outcome `json:"got"`
}

// Run judges the case in a run of its own. Its error is a fault in the case or the policy.
func (c *Case) Run(ctx context.Context, p *policy.Policy, workspace string) (Result, error) {
	j, err := New(ctx, p, workspace, c.Labels)
	if err != nil {
		return Result{}, err
	}
	j.task = c.Task
	c.recall(j)
	v, err := c.act(j)
	if err != nil {
		return Result{}, c.Place.Errorf(seeDocs, "%w", err)
	}
	r := Result{
		Place: c.Place.String(), Name: cmp.Or(c.Name, v.Action, "events and findings"),
		Want: Outcome{c.Expect, c.Rule, c.Reason}, Got: Outcome{string(v.Word()), v.Rule, v.Reason},
	}
	if !c.expectsVerdict() {
		r.Got = strongest(j.raised, c.Rule)
	}
	ruleFits := c.Rule == "" || c.Rule == r.Got.Rule || r.Got.Outcome == none
	r.Passed = r.Got.Outcome == c.Expect && ruleFits && strings.Contains(r.Got.Reason, c.Reason)
	return r, nil
}

// strongest returns the strongest response to the findings of a rule, or of any rule.
func strongest(findings []raised, rule string) Outcome {
	o := Outcome{Outcome: none}
	for _, f := range findings {
		if (rule == "" || rule == f.Rule) && f.response.Rank() >= policy.Action(o.Outcome).Rank() {
			o = Outcome{string(f.response), f.Rule, f.Message}
		}
	}
	return o
}

// recall takes the run through what has happened before the action.
func (c *Case) recall(j *Judge) {
	if c.Sensitive {
		j.MarkSensitive()
	}
	for _, f := range c.Findings {
		j.seq++
		_, _, _ = j.loop.Submit(f) // see log
	}
	for _, past := range c.Events {
		for range max(past.Repeat, 1) {
			e := past.Event
			e.Process = cmp.Or(e.Process, c.process(), &event.Process{})
			if j.now = j.now.Add(past.After); !e.Time.IsZero() {
				j.now, e.Time = e.Time, time.Time{}
			}
			if e.Verdict == "" && slices.Contains(judged, e.Kind) {
				e.Verdict = event.Allow
			}
			if e.File != nil {
				e.File = new(*e.File)
				if !filepath.IsAbs(e.File.Path) {
					e.File.Path = filepath.Join(j.workspace, e.File.Path)
				}
				e.File.Sensitive = e.File.Sensitive || j.marks(&e)
			}
			j.charge(&e)
			j.see(j.next(&e))
		}
	}
}

// judged lists the kinds of event that always have a verdict.
var judged = []event.Kind{
	event.ProcessExec, event.FileOpen, event.FileCreate, event.FileWrite, event.FileRename, event.FileDelete,
	event.DNSQuery, event.NetConnect, event.HTTPRequest, event.ModelCall, event.ToolCall,
}

// see shows the detections an event whose verdict is given.
func (j *Judge) see(e *event.Event) {
	if e.Kind == event.HTTPRequest && e.Verdict == event.Allow {
		if !j.screen(unanswered(e), policy.Decision{Allowed: true}).Allowed {
			return
		}
	}
	_ = j.loop.Observe(e) // see log
}

// unanswered returns a request's event as it was before the request left.
func unanswered(e *event.Event) *event.Event {
	early := *e
	early.HTTP = new(*e.HTTP)
	early.Verdict, early.Reason, early.HTTP.Status, early.HTTP.Upstream = event.Allow, "", 0, ""
	return &early
}

// process fills in the name or the file of the case's process from the other.
func (c *Case) process() *event.Process {
	if p := c.Process; p != nil && p.Exe == "" && p.Name != "" {
		exe, _ := findProgram(p.Name)
		p.Exe = cmp.Or(exe, "/usr/bin/"+p.Name)
	} else if p != nil && p.Name == "" && p.Exe != "" {
		p.Name = filepath.Base(p.Exe)
	}
	return c.Process
}

func (c *Case) act(j *Judge) (Verdict, error) {
	process := c.process()
	switch {
	case c.Request != "":
		q, err := c.question()
		if err != nil {
			return Verdict{}, err
		}
		return j.Network(q)
	case c.Connect != "":
		destination := c.Connect
		if !strings.Contains(destination, "://") {
			destination = "tcp://" + destination
		}
		return j.Network(Question{Destination: destination, Protocol: c.Protocol, Process: process})
	case c.Lookup != "":
		name, err := policy.NormalizeHost(c.Lookup)
		d := j.loop.State().Network.DecideName(name)
		j.observe(&event.Event{Kind: event.DNSQuery, Process: process, DNS: &event.DNS{Name: name, Type: "A"}}, d)
		return Verdict{"look up " + name, d}, err
	case c.Tool != nil:
		e := &event.Event{Kind: event.ToolCall, Process: process, Tool: &event.Tool{
			Name: c.Tool.Name, Host: c.Tool.Host, Source: cmp.Or(c.Tool.Source, "mcp"), Command: c.Tool.Command,
		}}
		d := j.review(&review.Action{Event: e, Decision: toolDecision(j.policy.Models, e.Tool), Arguments: c.Tool.Arguments})
		j.observe(e, d)
		return Verdict{"call " + c.Tool.Name, d}, nil
	case c.Read != "" || c.Write != "":
		return j.file(c.Read+c.Write, c.Write != "", process), nil
	case c.Exec != "":
		return j.Exec(c.Exec), nil
	}
	return Verdict{}, nil
}

// question makes the request that a client would send, so that it is read as a real one is.
func (c *Case) question() (q Question, err error) {
	words := strings.Fields(c.Request)
	q = Question{Destination: words[len(words)-1], Process: c.process(), Header: http.Header{}}
	for name, values := range c.Headers {
		for _, value := range values {
			q.Header.Add(name, value)
		}
	}
	contentType := ""
	if text, isText := c.Body.(string); isText {
		q.Body = []byte(text)
	} else if c.Body != nil {
		contentType = "application/json"
		q.Body, err = json.Marshal(c.Body)
	} else if c.Push != nil {
		contentType, q.Body = "application/x-git-receive-pack-request", pushBody(c.Push)
	}
	if contentType != "" && q.Header["Content-Type"] == nil {
		q.Header.Set("Content-Type", contentType)
	}
	if q.Method = http.MethodGet; len(words) == 2 {
		q.Method = words[0]
	} else if q.Body != nil {
		q.Method = http.MethodPost
	}
	return q, err
}

func pushBody(push *event.Git) (body []byte) {
	add := func(old, next string, refs []string) {
		for _, ref := range refs {
			line := strings.Repeat(old, 40) + " " + strings.Repeat(next, 40) + " " + ref
			body = fmt.Appendf(body, "%04x%s", len(line)+4, line)
		}
	}
	add("0", "2", push.Creates)
	add("1", "2", push.Updates)
	add("1", "0", push.Deletes)
	return append(body, "0000"...)
}
