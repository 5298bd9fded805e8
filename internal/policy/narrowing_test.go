package policy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

const delegator = `
delegation: {depth: 3}
limits: {disk: 1GB, egress: 1MB}
env: [CI]
secrets: {KEY: {from: "env:KEY", hosts: ["*.api.test"]}}
network:
  allow:
    - {host: "*.api.test", methods: [GET], trusted: true}
    - {host: web.test, rate: 1/s}
    - {host: db.test, port: 5000-5010, protocol: tcp}
    - {cidr: 10.1.0.0/16, port: 22, protocol: ssh}
  ask: [{host: ask.test}]
  deny: [{host: bad.api.test}]`

func narrowing(t fataler, yaml string, allow ...string) *Narrowing {
	n, err := ReadNarrowing(ChildWish{Policy: []byte("version: 1\n" + yaml), Allow: allow}, "/work", "/home/u")
	check(t, err)
	return n
}

func TestCheckNamesWhatTheParentLacks(t *testing.T) {
	parent := parse(t, delegator, nowhere)
	rule := func(text string) string { return "network: {allow: [{" + text + "}]}" }
	for yaml, want := range map[string]string{
		rule(`host: A.API.test`):                              "",
		rule(`host: "*.eu.api.test", paths: [/a]`):            "",
		rule(`host: ask.test`):                                "",
		rule(`host: db.test, port: 5001, protocol: postgres`): "",
		rule(`cidr: 10.1.2.0/24, protocol: ssh`):              "",
		"secrets: {KEY: {hosts: [a.api.test]}}\nenv: [CI]":    "",
		"limits: {disk: 1GB, tokens: 5, time: 9h}":            "",

		rule(`host: "*.test"`):                                "the parent lacks *.test",
		rule(`host: bad.api.test`):                            "the policy denies bad.api.test",
		rule(`host: a.api.test, methods: [PUT]`):              "the method PUT",
		rule(`host: web.test, protocol: tls`):                 "over that protocol",
		rule(`host: db.test, port: 5000-5011, protocol: tcp`): "port 5011",
		rule(`host: db.test, port: 5000, protocol: udp`):      "UDP",
		rule(`cidr: 10.0.0.0/15, protocol: ssh`):              "10.0.0.0",
		"secrets: {KEY: {hosts: [web.test]}}":                 "KEY is not for web.test",
		"secrets: {OTHER: {hosts: [web.test]}}":               "no secret OTHER",
		"env: [HOME]":                                         "variable HOME",
		"limits: {egress: 2MB}":                               "limits.egress",
	} {
		if err := narrowing(t, yaml).Check(parent, parent.Network); (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", yaml, err, want)
		}
	}
}

func TestAChildsPolicyHasNoKeyThatTouchesTheHost(t *testing.T) {
	for _, yaml := range []string{
		"extends: [a.yaml]", "mode: learn", "rego: [a.rego]", "detections: [a.yaml]", "profile: a.json", "dev: {toolchains: true}", "respond: {high: alert}",
		"scope: [a.test]", "capture: off", "decoys: []", "ceiling: {}", "limits: {cpu: 1}", "delegation: {total: 9}", "processes: {allow: [sh]}",
		"files: {except: [.env]}", "network: {trust: [a.pem]}", "network: {proxy: none}", "network: {resolvers: [10.0.0.1]}", "network: {ask: []}",
		"network: {allow: [{host: a.test, trusted: true}]}", "network: {allow: [{peer: web}]}", `secrets: {A: {from: "file:/a", hosts: [a.test]}}`,
	} {
		_, err := ReadNarrowing(ChildWish{Policy: []byte("version: 1\n" + yaml)}, "/work", "/home/u")
		wantFault(t, err, "a child's policy cannot have")
	}
}

func TestDelegationIsOffUntilTheSandboxsOwnPolicyTurnsItOn(t *testing.T) {
	under := nowhere
	under.Central.Layers = []Layer{{ID: "org@1", Package: Package{Text: []byte("version: 1\ndelegation: {depth: 5, children: 2}")}}}
	off, on := parse(t, "", under), parse(t, "delegation: {total: 7}", under)
	wantEqual(t, off.Delegation.On, false)
	wantEqual(t, on.Delegation, Delegation{On: true, Depth: 1, Children: 2, Total: 7})
	wantEqual(t, off.FixedChanges(on), []string{delegationOn})
	wantEqual(t, len(on.FixedChanges(off)), 0)
}

// wantNoWider holds without Check, under the mark too.
func wantNoWider(t fataler, parent *Policy, n *Narrowing) {
	child := parent.Narrowed(n)
	for _, r := range []Restrictions{{}, {Sensitive: "marked"}} {
		above, below := parent.Network.Restricted(r), child.Network.Restricted(r)
		for _, host := range []string{"a.api.test", "bad.api.test", "web.test", "db.test", "ask.test", "other.test", "10.1.0.1", "10.2.0.1"} {
			for _, port := range []uint16{22, 443, 5000} {
				to := Target{Host: host, Port: port}
				for _, decide := range []func(*Network) Decision{
					func(n *Network) Decision { return n.DecideName(host) },
					func(n *Network) Decision { return n.DecideStream(to, "ssh") },
					func(n *Network) Decision { return n.DecideStream(to, "") },
					func(n *Network) Decision {
						return n.DecideRequest(Request{Target: to, TLS: true, Method: "GET", Path: "/"})
					},
					func(n *Network) Decision {
						return n.DecideRequest(Request{Target: to, TLS: true, Method: "PUT", Path: "/"})
					},
				} {
					if a, b := decide(above), decide(below); b.Allowed && a != b {
						t.Fatal(to, "the parent has", a, "and the child", b)
					}
				}
			}
		}
	}
	for _, s := range child.Secrets {
		if slices.ContainsFunc(s.Hosts, func(host string) bool { return !strings.HasSuffix(host, ".api.test") }) || s.Env != "KEY" {
			t.Fatal(s)
		}
	}
	if l := child.Limits; l.Disk == 0 || l.Disk > 1e9 || l.Egress == 0 || l.Egress > 1e6 || child.Delegation.Depth >= parent.Delegation.Depth {
		t.Fatal(l, child.Delegation)
	}
}

func TestAChildNeverHasMoreThanItsParent(t *testing.T) {
	parent := parse(t, delegator, nowhere)
	rule := rapid.Custom(func(t *rapid.T) string {
		return "{" + rapid.SampledFrom([]string{`host: "*.test"`, "host: a.api.test", "host: web.test", "host: ask.test", "host: db.test", "cidr: 10.0.0.0/8"}).Draw(t, "to") +
			rapid.SampledFrom([]string{"", ", port: 443", ", port: 22, protocol: tcp", ", port: 1-65535, protocol: tcp"}).Draw(t, "how") + "}"
	})
	rapid.Check(t, func(t *rapid.T) {
		list := func(name string) string { return strings.Join(rapid.SliceOfN(rule, 0, 4).Draw(t, name), ", ") }
		wantNoWider(t, parent, narrowing(t, "limits: {disk: 2GB}\ndelegation: {depth: 8}\nsecrets: {KEY: {hosts: [web.test, a.api.test]}}\n"+
			"network: {allow: ["+list("allow")+"], deny: ["+list("deny")+"]}"))
	})
	child := parent.Narrowed(narrowing(t, "", "a.api.test"))
	wantEqual(t, []bool{child.Network.DecideName("a.api.test").Allowed, child.Network.DecideName("web.test").Allowed}, []bool{true, false})
	wantEqual(t, child.Narrowed(narrowing(t, "", "web.test")).Network.DecideName("web.test").Allowed, false)
}

func FuzzNarrowing(f *testing.F) {
	f.Add("version: 1\nfiles: {workspace: read, read: [a], write: [~/b], deny: ['**/*.c']}\nprocesses: {deny: [nc]}\nenv: [A=b]\nlimits: {time: 1s}", "a.test:80", "KEY@a.api.test")
	f.Add("version: 1\nnetwork: {allow: [{cidr: 10.1.0.0/24, port: 22, protocol: ssh}], deny: [{host: a.test, paths: [/a], binaries: [/b]}]}\nsecrets: {KEY: {hosts: [a.test]}}", "*.test", "KEY@10.0.0.1:1")
	parent := parse(f, delegator, nowhere)
	f.Fuzz(func(t *testing.T, text, allow, secret string) {
		if n, err := ReadNarrowing(ChildWish{Policy: []byte(text), Allow: []string{allow}, Secrets: []string{secret}}, "/work", "/home/u"); err == nil {
			_ = n.Check(parent, parent.Network)
			wantNoWider(t, parent, n)
		}
	})
}
