package summary

import (
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policy/access"
)

func denied(rule string, e event.Event) *event.Event {
	e.Verdict, e.Rule = event.Deny, rule
	return &e
}

func connection(protocol, host string, port uint16) event.Event {
	return event.Event{Kind: event.NetConnect, Net: &event.Net{Protocol: protocol, Host: host, Port: port}}
}

func TestAdvice(t *testing.T) {
	lookup := func(kind, name string) []*event.Event {
		return []*event.Event{denied("default", event.Event{Kind: event.DNSQuery, DNS: &event.DNS{Name: name, Type: kind}})}
	}
	one := func(rule string, e event.Event) []*event.Event { return []*event.Event{denied(rule, e)} }
	post := event.Event{Kind: event.HTTPRequest, Reason: "the reason", HTTP: &event.HTTP{Method: "POST", Host: "a.example", Port: 443, Path: "/x"}}
	tcp := connection("tcp", "a.example", 443)
	nc := event.Event{Kind: event.ProcessExec, Process: &event.Process{Exe: "/usr/bin/nc", Ancestors: []string{"/usr/bin/bash"}}}
	for want, events := range map[string][]*event.Event{
		"reach a.example; to allow: --allow a.example":                                                   {denied("default", tcp), denied("default", post)},
		"POST a.example/x; the reason":                                                                   {&tcp, denied("default", post)},
		"POST a.example/x; to allow: change the rule network.deny[0] (the reason)":                       one("network.deny[0]", post),
		"reach a.example:8080; to allow HTTP or HTTPS: --allow a.example:8080":                           one("default", connection("tcp", "a.example", 8080)),
		`reach a.example:22; to allow: network: {allow: [{host: "a.example", port: 22, protocol: ssh}]}`: one("default", connection("tcp", "a.example", 22)),
		"reach a.example; that is QUIC, which clients do without":                                        one("default", connection("udp", "a.example", 443)),
		"reach 10.1.2.3; a private address; to allow: --allow 10.1.2.3":                                  one("default", connection("tcp", "10.1.2.3", 80)),
		"reach 169.254.7.7; a local or link-local address, which only a cidr rule allows":                one("default", connection("tcp", "169.254.7.7", 80)),
		"tcp to a.example; to allow: a rule with the right protocol":                                     one("gateway:protocol", tcp),
		"tcp to a.example; fixed rule gateway:tls":                                                       one("gateway:tls", tcp),
		"reach '*.com'; not a name that a rule can allow":                                                lookup("A", "*.com"),
		"reach '$(id).example'; not a name that a rule can allow":                                        lookup("A", "$(id).example"),
		"look up a.example; no rule allows it":                                                           lookup("TXT", "a.example"),
		"reach db; to allow: --allow db, with a network.hosts entry if its address is private":           lookup("A", "db"),
		"run /usr/bin/nc by bash; to allow: add /usr/bin/nc to processes.allow":                          one("processes.allow", nc),
		"run /usr/bin/nc ×2 by bash; to allow: change the rule processes.deny[1]":                        {denied("processes.deny[1]", nc), denied("processes.deny[1]", nc)},
		"read '$HOME/a.key'; rule builtin:secrets; files.except lifts it":                                one("builtin:secrets", event.Event{Kind: event.FileOpen, File: &event.File{Path: "/w/$HOME/a.key", Op: "read"}}),
		"call mount by sh; fixed rule guard:mount":                                                       one("guard:mount", event.Event{Kind: event.ProcessSyscall, Process: &event.Process{Name: "sh", Syscall: "mount"}}),
	} {
		if got := body(render(t, events...)); got != "denied "+want {
			t.Errorf("got  %s\nwant denied %s", got, want)
		}
	}
}

func TestAdvisedFlagsWork(t *testing.T) {
	for _, target := range []policy.Target{
		{Host: "a.example", Port: 443}, {Host: "a.example", Port: 8443}, {Host: "10.1.2.3", Port: 8080},
		{Host: "2001:db8::1", Port: 443}, {Host: "2001:db8::1", Port: 81},
	} {
		_, flag, _ := strings.Cut(body(render(t, denied("default", connection("tcp", target.Host, target.Port)))), "--allow ")
		p, err := policy.Load(policy.Options{Workspace: t.TempDir(), Allow: []string{strings.Trim(flag, "'")}})
		if err != nil || !p.Network.DecideConnect(target).Allowed {
			t.Errorf("--allow %s does not allow %v: %v", flag, target, err)
		}
	}
}

func TestAdvisedExceptionsLiftOneFile(t *testing.T) {
	dir := policy.Resolve(t.TempDir())
	for _, name := range []string{".env", "sub/.env.local", "*.key", "a], b.key", `a "#\.key`, "~/a.key", "!a.key", "{x,other}.key"} {
		s := New(dir)
		s.Observe(denied(policy.SecretsRule, event.Event{Kind: event.FileOpen, File: &event.File{Path: dir + "/" + name}}))
		_, line, _ := strings.Cut(body(text(t, s)), "to allow: ")
		p, err := policy.Parse([]byte("version: 1\n"+line+"\n"), policy.Options{Workspace: dir})
		if err != nil {
			t.Fatalf("%s: %v", line, err)
		}
		m, err := access.Compile(p.Files.Rules)
		if err != nil {
			t.Fatal(err)
		}
		if access.EffectOf(m.Match(dir+"/"+name, false)) != access.Open || access.EffectOf(m.Match(dir+"/other.key", false)) != access.Denied {
			t.Errorf("%s does not lift just %s", line, name)
		}
	}
}
