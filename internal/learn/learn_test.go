package learn

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func learnt(e event.Event) event.Event {
	e.Verdict, e.Rule, e.Reason = event.Allow, policy.LearnRule, policy.NotEnforced+e.Reason
	return e
}

func request(method, host, path string) event.Event {
	return learnt(event.Event{Kind: event.HTTPRequest, HTTP: &event.HTTP{Scheme: "https", Port: 443, Method: method, Host: host, Path: path}})
}

func denied(e event.Event, rule, reason string) event.Event {
	e.Verdict, e.Rule, e.Reason = event.Deny, rule, reason
	return e
}

func by(e event.Event, id, parent uint64) event.Event {
	e.Process = &event.Process{ID: id, Parent: parent}
	return e
}

func many(n int, method, format string) (events []event.Event) {
	for i := range n {
		events = append(events, request(method, "a.test", fmt.Sprintf(format, i)))
	}
	return events
}

func policyOf(t *testing.T, events ...event.Event) (*Result, *policy.Policy) {
	t.Helper()
	r := New(nil)
	for i, e := range events {
		e.Seq = uint64(i + 1)
		if err := r.Observe(&e); err != nil {
			t.Fatal(err)
		}
	}
	result, err := r.Policy("")
	if err != nil {
		t.Fatal(err)
	}
	p, err := policy.Parse(result.Text, policy.Options{Workspace: "/nonexistent"})
	if err != nil {
		t.Fatalf("%v\n%s", err, result.Text)
	}
	return result, p
}

func TestWhatIsLearnt(t *testing.T) {
	closed := func(application string, port uint16) event.Event {
		return event.Event{Kind: event.NetClose, Net: &event.Net{Conn: 1, Protocol: "tcp", Host: "a.test", Port: port, Application: application, Upstream: "somewhere"}}
	}
	finding := func(f event.Finding) event.Event {
		f.Rule = "odd"
		return event.Event{Kind: event.FindingRaised, Finding: &f}
	}
	asked := request("POST", "a.test", "/pay")
	asked.Rule = "network.ask[0]"
	for name, c := range map[string]struct {
		events     []event.Event
		has, lacks string
	}{
		"few paths stay literal":   {many(7, "GET", "/f/n%d"), `"/f/n6"`, "*"},
		"many reads":               {many(8, "GET", "/n%d/-/n%[1]d.tgz"), `paths: ["/*/-/*"]`, "**"},
		"many writes":              {many(30, "POST", "/op%d"), `"/op29"`, "*"},
		"ids":                      {many(3, "PUT", "/jobs/%d/log"), `methods: [PUT], paths: ["/jobs/*/log"]`, "**"},
		"methods share a rule":     {[]event.Event{request("GET", "a.test", "/"), request("PUT", "a.test", "/")}, "[GET, PUT]", "*"},
		"a star is literal":        {[]event.Event{request("GET", "a.test", "/**")}, `"/%2A%2A"`, "*"},
		"dot segments":             {[]event.Event{request("GET", "a.test", "/a/../b")}, "no rule can name", "network:"},
		"a preset":                 {[]event.Event{request("GET", "registry.npmjs.org", "/x"), request("PUT", "registry.npmjs.org", "/x")}, `["builtin:npm"]`, "GET"},
		"too wide a preset":        {[]event.Event{request("GET", "github.com", "/a/b.zip")}, `"/a/b.zip"`, "builtin"},
		"ssh":                      {[]event.Event{closed("ssh", 22)}, `{host: "a.test", protocol: ssh}`, "port"},
		"tcp":                      {[]event.Event{closed("", 6379)}, "protocol: tcp, port: 6379", "guess"},
		"an ask stays one":         {[]event.Event{asked}, "  ask:", "allow:"},
		"an enforced run":          {[]event.Event{denied(request("PUT", "a.test", "/x"), "default", "")}, "[PUT]", "Left out"},
		"a denied look-up":         {[]event.Event{denied(event.Event{DNS: &event.DNS{Name: "a.test", Type: "A"}}, "default", "")}, "A guess", "Left out"},
		"an idle look-up":          {[]event.Event{learnt(event.Event{DNS: &event.DNS{Name: "a.test", Type: "A"}})}, "nothing was sent", "network:"},
		"an explicit denial":       {[]event.Event{denied(request("PUT", "a.test", "/x"), "network.deny[0]", "")}, `denied by "network.deny[0]"`, "network:"},
		"denied only at times":     {[]event.Event{request("PUT", "a.test", "/x"), denied(request("PUT", "a.test", "/x"), "rego", "")}, "[PUT]", "Left out"},
		"another port of loopback": {[]event.Event{denied(request("GET", "127.0.0.1", "/"), "default", "")}, "Left out", "network:"},
		"denied QUIC":              {[]event.Event{denied(event.Event{Net: &event.Net{Conn: 1, Protocol: "udp", Host: "a.test", Port: 443}}, "default", "")}, "Left out", "network:"},
		"udp":                      {[]event.Event{learnt(event.Event{Net: &event.Net{Conn: 1, Protocol: "udp", Host: "a.test", Port: 123}})}, "protocol: udp, port: 123", "Left out"},
		"a special address": {[]event.Event{denied(request("GET", "10.0.0.1", "/"), "default",
			"no rule allows the private address 10.0.0.1; that takes a cidr within 10.0.0.0/8")}, "Left out", "network:"},
		"a finding's cause": {[]event.Event{request("GET", "a.test", "/"), request("GET", "b.test", "/"), finding(event.Finding{Cause: 2})},
			`host: "a.test"`, `host: "b.test"`},
		"a finding on a preset's host": {[]event.Event{request("GET", "pypi.org", "/"), finding(event.Finding{Host: "files.pythonhosted.org"})},
			`host: "pypi.org"`, "builtin"},
		"a suspect's child": {[]event.Event{by(request("GET", "a.test", "/"), 1, 0), by(finding(event.Finding{Severity: event.High}), 2, 1),
			by(request("GET", "b.test", "/"), 3, 2)}, `host: "a.test"`, `host: "b.test"`},
		"a script's interpreter": {[]event.Event{learnt(event.Event{Kind: event.ProcessExec, Process: &event.Process{Exe: "/opt/[x]"},
			Reason: "/opt/sh is not among the allowed programs"})}, `- "/opt/\\[x\\]"` + "\n    - \"/opt/sh\"", "network"},
		"a model with a star": {[]event.Event{learnt(event.Event{Model: &event.Model{Name: "*"}})}, "models: {allow: []}", `- "*"`},
	} {
		result, _ := policyOf(t, c.events...)
		if text := string(result.Text); !strings.Contains(text, c.has) || strings.Contains(text, c.lacks) {
			t.Errorf("%s: want %q and no %q in\n%s", name, c.has, c.lacks, text)
		}
	}
}

func FuzzTextStaysInert(f *testing.F) {
	f.Add("GET", "a.test", "/a/b", "", "name")
	f.Add("GET", "*.test", "/*", "websocket", "*")
	f.Add("POST", "a.test", "/@a%2fb/x;y/%2A/'\"]}", "a, b", "/a\"\nmode: learn\n#{a,b}")
	f.Add("GET]\n", "a.test\"}\nenv: [X]", "/\u2028#\n", "h2c", "\xff\u0085")
	f.Add("CONNECT", "::1", "", "x/1", "/$HOME/~ -x")
	f.Fuzz(func(t *testing.T, method, host, path, upgrade, name string) {
		e := request(method, host, path)
		e.HTTP.Upgrade, e.Sandbox = upgrade, name
		result, p := policyOf(t, e, learnt(event.Event{Model: &event.Model{Name: name}}),
			learnt(event.Event{Kind: event.ProcessExec, Process: &event.Process{Exe: name}}))
		var doc map[string]any
		if err := yaml.Unmarshal(result.Text, &doc); err != nil || p.Learning() {
			t.Fatalf("%v\n%s", err, result.Text)
		}
		for key := range maps.Keys(doc) {
			if !slices.Contains([]string{"version", "mode", "extends", "network", "processes", "models"}, key) {
				t.Fatalf("the key %q in\n%s", key, result.Text)
			}
		}
		if strings.ContainsFunc(string(result.Text), func(r rune) bool { return r != '\n' && (r < ' ' || r > '~') }) {
			t.Fatalf("not printable ASCII: %q", result.Text)
		}
		if len(result.kept) == 0 && len(result.Notes) == 0 {
			t.Fatalf("the request is left out in silence:\n%s", result.Text)
		}
		if _, wider := p.Models.Allow.Match(name + "zq"); wider || !p.Models.Allow.Set || !p.Processes.Restricted {
			t.Fatalf("a list is widened:\n%s", result.Text)
		}
		for _, a := range result.kept {
			req := a.request(nil)
			if !a.decide(p.Network, req).Allowed {
				t.Fatalf("%s is denied by\n%s", a, result.Text)
			}
			otherHost, otherPath := req, req
			otherHost.Host, otherPath.Path = "zq."+strings.TrimPrefix(host, "*."), "/"+strings.Repeat("q", len(path)+1)
			if doc["extends"] == nil && (p.Network.DecideRequest(otherHost).Allowed || p.Network.DecideRequest(otherPath).Allowed) {
				t.Fatalf("%s has widened\n%s", a, result.Text)
			}
		}
	})
}

func TestARuleThatWidensOneOfTheBaseSaysSo(t *testing.T) {
	base, err := probe("network: {allow: [{host: a.test, binaries: [git], rate: 1/h}]}")
	if err != nil {
		t.Fatal(err)
	}
	for host, widens := range map[string]bool{"a.test": true, "b.test": false} {
		r, e := New(base), request("GET", host, "/")
		if err := r.Observe(&e); err != nil {
			t.Fatal(err)
		}
		if result, err := r.Policy("/base.yaml"); err != nil || strings.Contains(string(result.Text), "This widens") != widens {
			t.Errorf("%s: got %v and %+v", host, err, result)
		}
	}
}
