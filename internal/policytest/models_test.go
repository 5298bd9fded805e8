package policytest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const provider = "version: 1\nnetwork: {allow: [{host: api.openai.com}]}\n"

func TestCasesMeetTheRulesForModels(t *testing.T) {
	dir := policy.Resolve(t.TempDir())
	p := load(t, write(t, dir+"/p.yaml", provider+"models: {allow: [small], provider_tools: [web_search], store_text: true}\nlimits: {tokens: 100}"), dir)
	cases, err := ReadCases(write(t, dir+"/c.yaml", strings.ReplaceAll(`version: 1
cases:
- {request: URL/responses, body: {model: small, input: [{type: function_call_output, call_id: a, output: b}]}, expect: allow}
- {request: URL/responses, body: {model: large}, expect: deny, rule: models.allow, reason: large}
- {request: URL/responses, body: {model: small, tools: [{type: web_search}]}, expect: allow}
- {request: URL/responses, body: {model: small, tools: [{type: code_interpreter}]}, expect: deny, rule: models.provider_tools}
- {request: URL/responses, body: {model: small}, events: [{kind: model.call, model: {input_tokens: 99}}], expect: allow}
- {request: URL/responses, body: {model: small}, events: [{kind: model.call, model: {output_tokens: 50}, repeat: 2}], expect: deny, rule: limits.tokens}
- {request: URL/images/generations, body: {prompt: a}, expect: deny, rule: limits.tokens}
- {request: URL/models, expect: allow}
`, "URL", "https://api.openai.com/v1")))
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range cases {
		if r, err := c.Run(t.Context(), p, dir); err != nil || !r.Passed {
			t.Errorf("%+v, %v", r, err)
		}
	}
}

func TestReplayOfModelCalls(t *testing.T) {
	dir := policy.Resolve(t.TempDir())
	const original = "models: {allow: [small]}"
	log := []*event.Event{{Kind: event.SandboxStart, Run: &event.Run{Policy: load(t, write(t, dir+"/p.yaml", provider+original), dir).Digest}}}
	request := func(id uint64, path string, verdict event.Verdict, rule string) *event.Event {
		return &event.Event{Kind: event.HTTPRequest, Verdict: verdict, Rule: rule, HTTP: &event.HTTP{
			ID: id, Scheme: "https", Method: "POST", Host: "api.openai.com", Port: 443, Path: path,
		}}
	}
	for id := range uint64(2) {
		log = append(log, request(id+1, "/v1/responses", event.Allow, "network.allow[0]"),
			&event.Event{Kind: event.ModelCall, Verdict: event.Allow, Model: &event.Model{Request: id + 1, Name: "small", InputTokens: 60}})
	}
	log = append(log,
		&event.Event{Kind: event.ModelCall, Verdict: event.Deny, Rule: "models.allow", Reason: `the model "large" is not`, Model: &event.Model{Request: 3, Name: "large"}},
		request(3, "/v1/responses", event.Deny, "models.allow"), request(4, "/v1/batches", event.Deny, "models.allow"))
	for rules, want := range map[string]string{
		original:                          "",
		"models: {allow: [large]}":        "2: 2 deny models.allow; 5: 1 allow default; 7: 1 unknown ; ",
		"models: {allow: [small, other]}": "2: 2 unknown ; 7: 1 unknown ; ",
		"models: {provider_tools: ['*']}\nlimits: {tokens: 60}":  "4: 1 deny limits.tokens; 7: 1 unknown ; ",
		"models: {provider_tools: ['*']}\nlimits: {tokens: 121}": "5: 1 allow default; 7: 1 unknown ; ",
	} {
		j, err := New(t.Context(), load(t, write(t, dir+"/p.yaml", provider+rules), dir), dir, nil)
		if err != nil {
			t.Fatal(err)
		}
		r, got := NewReplay(j), ""
		for i, e := range log {
			e.Seq = uint64(i)
			r.Add(e)
		}
		for _, c := range r.Finish() {
			got += fmt.Sprintf("%d: %d %s %s; ", c.Seq, c.Count, c.Now.Outcome, c.Now.Rule)
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", rules, got, want)
		}
	}
}
