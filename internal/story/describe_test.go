package story

import (
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestDescribe(t *testing.T) {
	for want, e := range map[string]event.Event{
		"high scan attack=T1046 heuristic count=20 cause=4 (many ports)": {Rule: "scan", Reason: "many ports",
			Finding: &event.Finding{Rule: "scan", Severity: event.High, Attack: "T1046", Heuristic: true, Count: 20, Cause: 4}},
		"block a.test finding=5 by=respond":         {Response: &event.Response{Action: "block", Target: "a.test", Finding: 5, By: "respond"}},
		"q approved 'GET /' by=ann for-run cause=3": {Approval: &event.Approval{ID: "q", State: event.Approved, What: "GET /", By: "ann", ForRun: true, Cause: 3}},
		"m input=9 output=2 estimated request=1":    {Model: &event.Model{Name: "m", InputTokens: 9, OutputTokens: 2, Estimated: true, Request: 1, Prompt: "private"}},
		"sh command='ls -l' id=c source=model":      {Tool: &event.Tool{Name: "sh", Command: "ls -l", ID: "c", Source: "model"}},
		"read /a sensitive decoy":                   {File: &event.File{Op: "read", Path: "/a", Sensitive: true, Decoy: true}},
		"decoy aws in=body request=2":               {Secret: &event.Secret{Class: event.ClassDecoy, Name: "aws", Where: "body", Request: 2}},
		"lift=freeze restrict=isolate finding=5":    {Policy: &event.Policy{Lift: "freeze", Restrict: "isolate", Finding: 5}},
		"name=job trace=ab":                         {Kind: event.SandboxStart, TraceID: "ab", Run: &event.Run{Name: "job"}},
		"POST https://g.test/ deletes=a,b mutations=m request=7": {HTTP: &event.HTTP{Method: "POST", Scheme: "https", Host: "g.test", Path: "/", ID: 7,
			Git: &event.Git{Deletes: []string{"a", "b"}}, GraphQL: &event.GraphQL{Mutations: []string{"m"}}}},
		"sh[3] sh exe=/sh stdio-socket in-memory": {Kind: event.ProcessExec, Process: &event.Process{PID: 3, Exe: "/sh", Argv: []string{"sh"}, StdioSocket: true, InMemory: true}},
	} {
		if got := Describe(&e); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
