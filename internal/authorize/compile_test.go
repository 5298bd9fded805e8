package authorize

import (
	"errors"
	"strings"
	"testing"

	"github.com/open-policy-agent/opa/v1/ast"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

var refused = map[string]string{
	``:                                                   "p.rego",
	"package main\ndeny contains 1":                      "p.rego:1:1: nothing in package main would ever be evaluated",
	"package Zariba\ndeny contains 1":                    "nothing in package Zariba",
	"package zariba.net\ndeny contains 1":                "nothing in package zariba.net",
	"package zariba.deny\nx := 1":                        "takes the name of a rule",
	"package zariba\nviolation contains 1":               "defines no deny, ask or respond",
	"package zariba\ndeny contains 1\naks contains 1":    "p.rego:3:1: aks would never be evaluated",
	"package zariba\nask contains 1\nDeny if input.task": "Deny would never be evaluated",
	"package zariba\ndeny contains 1\nallow := false":    "allow would never be evaluated",
	"package zariba\ndeny if input.sensitive":            "p.rego:2:1: deny must be a set of messages",
	"package zariba\ndeny[m] if m := \"x\"":              "deny must be a set of messages",
	"package zariba\nask := \"x\"":                       "ask must be a set of messages",
	"package zariba\ndeny(x) := {x}":                     "deny must be a set of messages",
	"package zariba\ndeny { input.sensitive }":           "deny must be a set of messages",
	"package zariba\ndeny[1] { http.send({}) }":          "http.send is not available",
	"package zariba\ndeny[1] { input.http.hots }":        "undefined ref",
	"package zariba\nrespond if input.sensitive":         "respond must be",
	"package zariba\nrespond := \"quarantine\"":          `respond is "quarantine", which is not`,
	"package zariba\nrespond contains \"release\"":       `respond is "release", which is not`,

	"package zariba\ndeny contains 1 if input.http.hots":                               "p.rego:2:20: undefined ref: input.http.hots",
	"package zariba\ndeny contains 1 if { h := input.http; h.hots }":                   "undefined ref",
	"package zariba\ndeny contains 1 if input.file.path":                               "undefined ref: input.file",
	"package zariba\ndeny contains 1 if input.http.port == \"443\"":                    "match error",
	"package zariba\ndeny contains 1 if input.headers.accept == \"x\"":                 "is a list, which never equals",
	"package zariba\ndeny contains 1 if input.query.force == \"1\"":                    "is a list, which never equals",
	"package zariba\ndeny contains 1 if input.headers.Accept":                          `input.headers never has "Accept"`,
	"package zariba\ndeny contains 1 if input.task in data.lists.bad":                  "no rule defines data.lists.bad",
	"package zariba\ndeny contains 1 if http.send({})":                                 "p.rego:2:20: the built-in http.send is not available",
	"package zariba\ndeny contains 1 if net.lookup_ip_addr(\"a\")":                     "net.lookup_ip_addr is not available",
	"package zariba\ndeny contains 1 if opa.runtime().env":                             "opa.runtime is not available",
	"package zariba\ndeny contains 1 if time.now_ns() > 0":                             "time.now_ns is not available",
	"package zariba\ndeny contains 1 if json.match_schema({}, {})":                     "json.match_schema is not available",
	"package zariba\ndeny contains 1 if object.keys({}) with object.keys as http.send": "p.rego:2",
}

func TestRefusedAtLoad(t *testing.T) {
	for text, want := range refused {
		_, err := New([]policy.Module{{Path: "p.rego", Text: text}})
		if _, hinted := errors.AsType[*fault](err); !hinted || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q with a hint", text, err, want)
		}
	}
}

func TestHelpersAndAnnotationsAreAccepted(t *testing.T) {
	r := compile(t, `import rego.v1
import data.lib.hosts

# METADATA
# schemas:
#   - input: {"$ref": "http://schema.invalid/never-fetched.json"}
deny contains "listed" if { print(input.kind); input.http.host in hosts.bad; strict }
deny contains m if some m in hosts.deny
test_listed if deny with input as {}`,
		"package lib.hosts\nbad := {\"b.test\"}\nunused := 1\ndeny contains \"c\" if input.http.host == \"c.test\"", "package zariba\nstrict := true")
	expect(t, r, request("GET", "a.test", "/"), Context{}, "allow")
	expect(t, r, request("GET", "b.test", "/"), Context{}, "deny rego: listed")
	expect(t, r, request("GET", "c.test", "/"), Context{}, "deny rego: c")
}

func TestAllowedBuiltinsExistAndAreDeterministic(t *testing.T) {
	for name := range strings.FieldsSeq(readingBuiltins + " " + buildingBuiltins) {
		if b := ast.BuiltinMap[name]; b == nil || b.Nondeterministic {
			t.Errorf("%s: %+v", name, b)
		}
	}
}

func FuzzNew(f *testing.F) {
	for text := range refused {
		f.Add(text)
	}
	f.Add("package zariba\ndeny contains input.http.host if input.body.x")
	f.Fuzz(func(t *testing.T, text string) {
		r, err := New([]policy.Module{{Path: "p.rego", Text: text}})
		if err != nil {
			if _, hinted := errors.AsType[*fault](err); !hinted {
				t.Fatalf("no hint: %v", err)
			}
			return
		}
		a := request("GET", "a.test", "/")
		a.Unread = "unread"
		if d := r.Decide(t.Context(), a, Context{}); d != allowed && (!strings.HasPrefix(d.Rule, Rule) || d.Reason == "") {
			t.Fatalf("%+v", d)
		}
	})
}
