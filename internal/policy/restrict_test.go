package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"testing"

	"pgregory.net/rapid"
)

func verdictWords(d Decision) string {
	switch {
	case !d.Allowed:
		return "deny " + d.Rule
	case d.Ask:
		return "ask " + d.Rule
	}
	return "allow " + d.Rule
}

func requestTo(host, method, path, exe string) Request {
	return Request{Target: Target{Host: host, Port: 443, Caller: Caller{{Exe: cmp.Or(exe, "/bin/curl")}, {Exe: "/bin/sh"}}}, TLS: true, Method: method, Path: path}
}

const askRules = `network:
  allow:
    - {host: api.test}
    - {host: api.test, port: 7000, protocol: tcp}
    - {host: model.test, paths: [/v1/messages], trusted: true}
    - {host: model.test}
    - {host: db.test, port: 5432, protocol: postgres}
    - {host: free.test, port: 5432, protocol: postgres}
  ask:
    - {host: api.test, paths: ["/admin/**"]}
    - {host: "*.pypi.test", methods: [GET]}
    - {host: db.test}
    - {cidr: 10.0.0.0/8}
    - {host: careful.test, trusted: true}
  deny: [{host: evil.pypi.test}]`

func TestDenyBeatsAskBeatsAllow(t *testing.T) {
	n := parse(t, askRules, nowhere).Network
	stream := func(host string, port uint16, protocol string) Decision {
		return n.DecideStream(Target{Host: host, Port: port}, protocol)
	}
	for i, c := range []struct {
		got  Decision
		want string
	}{
		{n.DecideRequest(requestTo("api.test", "GET", "/open", "")), "allow network.allow[0]"},
		{n.DecideRequest(requestTo("API.test.", "GET", "/admin/x", "")), "ask network.ask[0]"},
		{n.DecideRequest(requestTo("api.test", "GET", "/open/..%2fadmin/x", "")), "ask network.ask[0]"},
		{n.DecideRequest(requestTo("files.pypi.test", "GET", "/", "")), "ask network.ask[1]"},
		{n.DecideRequest(requestTo("files.pypi.test", "POST", "/", "")), "deny default"},
		{n.DecideRequest(requestTo("evil.pypi.test", "GET", "/", "")), "deny network.deny[0]"},
		{n.DecideName("files.pypi.test"), "allow network.ask[1]"},
		{stream("db.test", 5432, "postgres"), "ask network.ask[2]"},
		{stream("free.test", 5432, "postgres"), "allow network.allow[5]"},
		{stream("api.test", 7000, ""), "ask network.ask[0]"}, // it could carry such a request unseen
		// Nobody would be asked about a name that leads into the range.
		{n.DecideAddress(Target{Host: "api.test", Port: 443}, netip.MustParseAddr("10.1.1.1"), false), "deny default"},
	} {
		if got := verdictWords(c.got); got != c.want {
			t.Errorf("case %d: %s (%s), want %s", i, got, c.got.Reason, c.want)
		}
	}
}

func TestRestrictions(t *testing.T) {
	open := parse(t, askRules, nowhere).Network
	marked, isolated := Restrictions{Sensitive: "marked"}, Restrictions{Isolated: "isolated", Sensitive: "marked"}
	blocks := Restrictions{Blocks: []Block{{Host: "*.pypi.test", Reason: "b"}, {Binary: "/bin/wget", Reason: "b"}, {Host: "10.0.0.1", Reason: "b"}}}
	for i, c := range []struct {
		r       Restrictions
		request Request
		want    string
	}{
		{marked, requestTo("api.test", "GET", "/", ""), "deny files.sensitive"},
		{marked, requestTo("model.test", "POST", "/v1/messages", ""), "allow network.allow[2]"},
		{marked, requestTo("model.test", "POST", "/v1/files", ""), "deny files.sensitive"},
		{marked, requestTo("files.pypi.test", "GET", "/", ""), "deny files.sensitive"},
		{marked, requestTo("careful.test", "GET", "/", ""), "ask network.ask[4]"},
		{marked, requestTo("unlisted.test", "GET", "/", ""), "deny default"},
		{isolated, requestTo("model.test", "POST", "/v1/messages", ""), "deny response:isolate"},
		{blocks, requestTo("api.test", "GET", "/", ""), "allow network.allow[0]"},
		{blocks, requestTo("api.test", "GET", "/", "/bin/wget"), "deny response:block"},
		{blocks, requestTo("a.b.pypi.test", "GET", "/", ""), "deny response:block"},
		{blocks, requestTo("::ffff:10.0.0.1", "GET", "/", ""), "deny response:block"},
		{blocks, requestTo("10.0.0.2", "GET", "/", ""), "ask network.ask[3]"},
	} {
		if got := verdictWords(open.Restricted(c.r).DecideRequest(c.request)); got != c.want {
			t.Errorf("case %d: %s, want %s", i, got, c.want)
		}
	}
	for want, r := range map[string]Restrictions{"allow ": blocks, "deny files.sensitive": marked, "deny response:isolate": isolated} {
		if got := verdictWords(open.Restricted(r).DecidePublished()); got != want {
			t.Errorf("a published port: %s, want %s", got, want)
		}
	}
}

func TestRestrictionsNeverLoosen(t *testing.T) {
	open := parse(t, askRules, nowhere).Network
	hosts := rapid.SampledFrom([]string{"api.test", "model.test", "db.test", "a.pypi.test", "evil.pypi.test", "careful.test", "10.0.0.1"})
	reasons := rapid.SampledFrom([]string{"", "so"})
	rapid.Check(t, func(t *rapid.T) {
		restricted := open.Restricted(Restrictions{
			Sensitive: reasons.Draw(t, "mark"), Isolated: reasons.Draw(t, "isolation"), Blocks: []Block{{Host: hosts.Draw(t, "block"), Reason: "so"}},
		})
		r := requestTo(hosts.Draw(t, "host"), "GET", rapid.SampledFrom([]string{"/", "/admin/x", "/v1/messages"}).Draw(t, "path"), "")
		r.Port = rapid.SampledFrom([]uint16{443, 5432, 7000}).Draw(t, "port")
		for _, decide := range []func(*Network) Decision{
			func(n *Network) Decision { return n.DecideRequest(r) },
			func(n *Network) Decision { return n.DecideStream(r.Target, "postgres") },
			func(n *Network) Decision { return n.DecideName(r.Host) },
		} {
			if before, after := decide(open), decide(restricted); after.Allowed && (!before.Allowed || before.Ask && !after.Ask) {
				t.Fatalf("%s became %s", verdictWords(before), verdictWords(after))
			}
		}
	})
}

func TestResponses(t *testing.T) {
	dir := tree(t, map[string]string{"parent.yaml": "version: 1\nrespond: {high: freeze}"})
	for _, c := range []struct {
		policy, rule, severity string
		own                    Action
		want                   string
	}{
		{"", "a", "high", "", "alert default"},
		{"", "a", "critical", "", "isolate default"},
		{"", "a", "low", Kill, "kill detection:a"},
		{"respond: {medium: block}", "a", "low", "", "alert default"},
		{"respond: {medium: block}", "a", "high", "", "block respond.medium"},
		{"respond: {medium: block}", "a", "critical", "", "isolate default"},
		{"respond: {Critical: alert, high: kill}", "a", "critical", "", "alert respond.Critical"},
		{"respond: {a: alert, high: kill}", "a", "high", "", "alert respond.a"},
		{"respond: {a: alert, high: kill}", "b", "high", "", "kill respond.high"},
		{"respond: {a: alert}", "a", "high", Isolate, "isolate detection:a"},
		{"extends: [parent.yaml]\nrespond: {a: alert, critical: alert}", "a", "critical", "", "freeze parent.yaml:respond.high"},
		{"extends: [parent.yaml]\nrespond: {a: kill}", "a", "high", "", "kill respond.a"},
	} {
		r := parse(t, c.policy, Options{Workspace: dir}).Respond.For(c.rule, c.severity, c.own)
		if got := fmt.Sprint(r.Action, " ", r.Origin); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
	for text, want := range map[string]string{
		"extends: [parent.yaml]\nrespond: {high: alert}":         "looser",
		"respond: {high: isolated}":                              `did you mean "isolate"`,
		"respond: {'a b': kill}":                                 "neither",
		"approvals: {timeout: 25h}":                              "at most 24h",
		"network: {deny: [{host: a.test, trusted: true}]}":       "cannot be trusted",
		"network: {ask: [{port: 22}]}":                           "no destination",
		"decoys: [{file: /x, env: X}]":                           "either file or env",
		"decoys: [{env: X, kind: gitub}]":                        `did you mean "github"`,
		"env: [X]\ndecoys: [{env: X}]":                           "set by env",
		"decoys: [{file: /x/y}, {file: /x/./y}]":                 "a decoy already",
		"files: {workspace: read}\ndecoys: [{file: credential}]": "overlaps",
	} {
		_, err := Parse([]byte("version: 1\n"+text), Options{Workspace: dir})
		wantFault(t, err, want)
	}
}
