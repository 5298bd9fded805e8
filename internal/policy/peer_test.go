package policy

import (
	"net/netip"
	"reflect"
	"strings"
	"testing"
)

var (
	webPeer = &Peer{Service: "Web", Names: []string{"web", "www.shop.test"}, Addr: netip.MustParseAddr("198.18.1.2")}
	dbPeer  = &Peer{Service: "db", Names: []string{"db"}, Addr: netip.MustParseAddr("198.18.1.3"), Network: "back"}
)

func parsedForPeers(t *testing.T, yaml string) *Policy {
	t.Helper()
	p, err := Parse([]byte("version: 1\n"+yaml), Options{Workspace: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestAPeerIsOpenOnlyByARuleOrASharedNetwork(t *testing.T) {
	for _, c := range []struct {
		yaml      string
		peer      *Peer
		transport string
		port      uint16
		rule      string // a denial, unless it begins with +
	}{
		{"", webPeer, "tcp", 80, "default"},
		{"", dbPeer, "udp", 53, "+networks:back"},
		{"mode: learn", webPeer, "tcp", 22, "default"},
		{`network: {allow: [{host: "*"}, {host: web}, {cidr: 198.18.1.0/24, protocol: tcp, port: 80}]}`, webPeer, "tcp", 80, "default"},
		{"network: {allow: [{peer: WEB}]}", webPeer, "icmp", 0, "+network.allow[0]"},
		{"network: {allow: [{peer: www.shop.test, port: 80}]}", webPeer, "udp", 80, "+network.allow[0]"},
		{"network: {allow: [{peer: web, port: 80}]}", webPeer, "tcp", 81, "default"},
		{"network: {allow: [{peer: web, port: 80}]}", webPeer, "icmp", 0, "default"},
		{"network: {allow: [{peer: web, protocol: udp}]}", webPeer, "tcp", 80, "default"},
		{"network: {allow: [{peer: db}]}", webPeer, "tcp", 80, "default"},
		{`network: {allow: [{peer: "*", binaries: [curl]}]}`, webPeer, "tcp", 80, "+network.allow[0]"},
		{`network: {allow: [{peer: "*", binaries: [git]}]}`, webPeer, "tcp", 80, "default"},
		{"network: {deny: [{peer: db}]}", dbPeer, "icmp", 0, "network.deny[0]"},
		{"network: {deny: [{peer: db, port: 22}]}", dbPeer, "tcp", 22, "network.deny[0]"},
		{"network: {deny: [{peer: db, port: 22}]}", dbPeer, "tcp", 23, "+networks:back"},
		{"network: {deny: [{peer: web}]}", dbPeer, "tcp", 22, "+networks:back"},
		{"network: {deny: [{port: 22}]}", dbPeer, "tcp", 22, "network.deny[0]"},
		{"network: {deny: [{host: db}]}", dbPeer, "tcp", 22, "network.deny[0]"},
		{"network: {deny: [{cidr: 198.18.1.3}]}", dbPeer, "tcp", 22, "network.deny[0]"},
		{"network: {deny: [{methods: [DELETE]}]}", dbPeer, "tcp", 80, "network.deny[0]"},
		{"network: {deny: [{host: a.test, methods: [DELETE]}]}", dbPeer, "tcp", 80, "+networks:back"},
		{`ceiling: {network: [{host: "*"}]}`, dbPeer, "tcp", 80, "ceiling.network"},
		{`ceiling: {network: [{peer: "*"}]}`, dbPeer, "tcp", 80, "+networks:back"},
	} {
		target := Target{Host: c.peer.Service, Port: c.port, Transport: c.transport, Peer: c.peer, Caller: Caller{{Name: "curl"}}}
		rule, allowed := strings.CutPrefix(c.rule, "+")
		n := parsedForPeers(t, c.yaml).Network
		for _, d := range []Decision{n.DecideConnect(target), n.DecideStream(target, ""), n.Restricted(Restrictions{Sensitive: "marked"}).DecideStream(target, "")} {
			if d.Allowed != allowed || d.Rule != rule || d.Reason == "" {
				t.Errorf("%s: %s %s:%d: %+v", c.yaml, c.transport, c.peer.Service, c.port, d)
			}
		}
	}
}

func TestARuleForAPeerIsAboutNoHost(t *testing.T) {
	opens := parsedForPeers(t, `network: {allow: [{peer: "*"}, {peer: web}]}`).Network
	if d := opens.DecideConnect(Target{Host: "web", Port: 80}); d.Allowed || opens.DecideName("web").Allowed {
		t.Errorf("it opens a host: %+v", d)
	}
	closes := parsedForPeers(t, `network: {allow: [{host: web}], deny: [{peer: "*"}]}`).Network
	if d := closes.DecideRequest(Request{Target: Target{Host: "web", Port: 80}, Method: "GET", Path: "/"}); !d.Allowed {
		t.Errorf("it closes a host: %+v", d)
	}
}

func TestADenialOrARestrictionKeepsAPeerOut(t *testing.T) {
	visit := Target{Host: "Web", Port: 22, Peer: webPeer, Caller: Caller{{Exe: "/usr/sbin/sshd"}}}
	for _, c := range []struct {
		yaml string
		laid Restrictions
		rule string // empty if it is let in
	}{
		{"", Restrictions{}, ""},
		{"", Restrictions{Sensitive: "marked"}, ""},
		{"", Restrictions{Blocks: []Block{{Host: "a.test", Reason: "blocked"}}}, ""},
		{"network: {deny: [{peer: web, port: 80}]}", Restrictions{}, ""},
		{"network: {deny: [{peer: web, port: 22}]}", Restrictions{}, "network.deny[0]"},
		{"ceiling: {network: []}", Restrictions{}, "ceiling.network"},
		{"", Restrictions{Isolated: "isolated", Sensitive: "marked"}, IsolateRule},
		{"", Restrictions{Blocks: []Block{{Host: "web", Reason: "blocked"}}}, BlockRule},
		{"", Restrictions{Blocks: []Block{{Binary: "/bin/sh", Reason: "blocked"}}}, BlockRule},
	} {
		if d := parsedForPeers(t, c.yaml).Network.Restricted(c.laid).DecideVisit(visit); d.Allowed != (c.rule == "") || d.Rule != c.rule {
			t.Errorf("%s under %+v: %+v", c.yaml, c.laid, d)
		}
	}
}

func TestFaultyPeersAndScopesAreRefused(t *testing.T) {
	for yaml, words := range map[string]string{
		"network: {allow: [{peer: web, host: a.test}]}":    "one of host, cidr and peer",
		"network: {allow: [{peer: web, methods: [GET]}]}":  "not inspected",
		"network: {allow: [{peer: web, protocol: https}]}": "not inspected",
		"network: {allow: [{peer: web, trusted: true}]}":   "cannot be trusted",
		"network: {allow: [{peer: 10.0.0.1}]}":             "name of a service",
		"network: {allow: [{peer: ../web}]}":               "name of a service",
		"scope: [{port: 22}]":                              "exactly one of",
		"scope: [{peer: web, host: a.test}]":               "exactly one of",
		"scope: [10.0.0.1/24]":                             "bits set beyond",
		"scope: [{peer: web, protocol: tcp}]":              "protocol",
		"scope: web":                                       "list",
	} {
		if _, err := Parse([]byte("version: 1\n"+yaml), Options{Workspace: t.TempDir()}); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: %v", yaml, err)
		}
	}
}

func TestAScopeNamesTargetsAndOpensNothing(t *testing.T) {
	p := parsedForPeers(t, `
scope: [Web, "*.Lab.test", 10.1.0.0/16, {host: one.test, port: 20-22}, {peer: db, port: 5432}]
network: {hosts: {pinned.test: 10.1.2.3, away.test: 10.2.0.1}}`)
	for target, want := range map[[2]any]bool{
		{"a.lab.test", 1}: true, {"lab.test.evil.test", 1}: false, {"10.1.9.9", 1}: true, {"10.2.9.9", 1}: false, {"pinned.test", 1}: true,
		{"away.test", 1}: false, {"ONE.test.", 22}: true, {"one.test", 23}: false, {"web", 80}: false,
	} {
		host, port := target[0].(string), uint16(target[1].(int))
		if p.InScope(host, port) != want || p.Network.DecideName(host).Allowed {
			t.Errorf("%v: want %v", target, want)
		}
	}
	subnet := netip.MustParsePrefix("198.18.1.0/24")
	if got := p.Scope.Within([]*Peer{webPeer, dbPeer}, subnet); !reflect.DeepEqual(got, map[string]Ports{"Web": nil, "db": {{5432, 5432}}}) {
		t.Errorf("%v", got)
	}
	if got := parsedForPeers(t, "scope: [0.0.0.0/0]").Scope.Within([]*Peer{webPeer}, subnet); len(got) > 0 {
		t.Errorf("the internet takes in the group: %v", got)
	}
	if changes := p.FixedChanges(parsedForPeers(t, "")); !reflect.DeepEqual(changes, []string{"scope"}) {
		t.Errorf("%v", changes)
	}
}
