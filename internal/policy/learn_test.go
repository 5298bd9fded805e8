package policy

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestLearnModeLiftsOnlyTheDefault(t *testing.T) {
	n := parse(t, `mode: learn
network:
  allow: [{host: a.test, methods: [GET], paths: [/ok], trusted: true}, {host: web.test, port: 3000}, {cidr: 10.1.0.0/16}]
  ask: [{host: pay.test, methods: [POST]}]
  deny: [{host: bad.test}, {host: b.test, methods: [DELETE]}, {protocol: postgres}]`, nowhere).Network
	marked, isolated := n.Restricted(Restrictions{Sensitive: "why"}), n.Restricted(Restrictions{Isolated: "why"})
	at := func(host string, port uint16) Target { return Target{Host: host, Port: port} }
	req := func(method, host, path string, upgrade ...string) Request {
		return Request{Target: at(host, 443), TLS: true, Method: method, Path: path, Upgrade: upgrade}
	}
	udp := func(port uint16) Target { return Target{Host: "c.test", Port: port, Transport: ProtocolUDP} }
	resolved := func(port uint16, addr string) Decision {
		return n.DecideAddress(at("c.test", port), netip.MustParseAddr(addr), false)
	}
	for i, c := range []struct {
		got  Decision
		want string
	}{
		{n.DecideRequest(req("GET", "a.test", "/ok")), "allow network.allow[0]"},
		{n.DecideRequest(req("PUT", "a.test", "/ok")), "allow learn"},
		{n.DecideRequest(req("GET", "a.test", "/other")), "allow learn"},
		{n.DecideRequest(req("GET", "a.test", "/ok", "websocket")), "allow learn"},
		{n.DecideRequest(req("CONNECT", "a.test", "")), "deny default"},
		{n.DecideName("c.test"), "allow learn"},
		{n.DecideName("bad.test"), "deny network.deny[0]"},
		{n.DecideRequest(req("GET", "b.test", "/")), "allow learn"},
		{n.DecideRequest(req("DELETE", "b.test", "/")), "deny network.deny[1]"},
		{n.DecideRequest(req("GET", "pay.test", "/")), "allow learn"},
		{n.DecideRequest(req("post", "pay.test", "/")), "ask network.ask[0]"},
		{n.DecideStream(at("pay.test", 9000), ""), "ask network.ask[0]"},
		{n.DecideStream(at("c.test", 9000), ""), "allow learn"},
		{n.DecideStream(at("c.test", 443), "ssh"), "allow learn"},
		{n.DecideStream(at("c.test", 5432), "postgresql"), "deny network.deny[2]"},
		{n.DecideStream(at("c.test", 9000), "tls"), "deny default"},
		{n.DecideStream(at("c.test", 9000), "http"), "deny default"},
		{n.DecideStream(at("c.test", 443), ""), "deny default"},
		{n.DecideStream(at("web.test", 3000), ""), "deny default"},
		{n.DecideStream(at("b.test", 9000), ""), "deny default"},
		{n.DecideStream(udp(123), ""), "allow learn"},
		{n.DecideStream(udp(4433), "quic"), "deny default"},
		{n.DecideConnect(at("93.184.216.34", 80)), "allow learn"},
		{resolved(443, "93.184.216.34"), "allow learn"},
		{resolved(443, "10.1.0.1"), "allow network.allow[2]"},
		{resolved(22, "10.1.0.1"), "deny default"},
		{n.DecideConnect(at("10.1.0.1", 22)), "deny default"},
		{n.DecideUnresolved(at("c.test", 443), true), "deny default"},
		{marked.DecideRequest(req("GET", "a.test", "/ok")), "allow network.allow[0]"},
		{marked.DecideRequest(req("GET", "a.test", "/other")), "deny files.sensitive"},
		{marked.DecideStream(at("c.test", 9000), ""), "deny files.sensitive"},
		{isolated.DecideConnect(at("c.test", 443)), "deny response:isolate"},
	} {
		word := map[[2]bool]string{{true, false}: "allow", {true, true}: "ask", {}: "deny"}[[2]bool{c.got.Allowed, c.got.Ask}]
		if word+" "+c.got.Rule != c.want || (c.got.Rule == LearnRule) != strings.HasPrefix(c.got.Reason, NotEnforced+"no rule allows") {
			t.Errorf("case %d: got %+v, want %s", i, c.got, c.want)
		}
	}
	for addr := range strings.FieldsSeq("127.0.0.1 ::1 0.0.0.0 10.0.0.1 192.168.1.1 169.254.1.1 fe80::1 169.254.169.254 64:ff9b::a00:1") {
		for _, d := range []Decision{n.DecideConnect(at(addr, 80)), n.DecideRequest(req("GET", addr, "/")), n.DecideStream(at(addr, 22), "ssh"), resolved(443, addr)} {
			if d.Allowed || !strings.Contains(d.Reason, "that takes a") {
				t.Errorf("%s: %+v", addr, d)
			}
		}
	}
}

func TestTheModeOnlyTightens(t *testing.T) {
	dir := tree(t, map[string]string{"learn.yaml": "version: 1\nmode: learn", "enforce.yaml": "version: 1\nmode: enforce", "silent.yaml": "version: 1"})
	opts := nowhere
	opts.File = dir + "/p.yaml"
	for text, want := range map[string]bool{
		"extends: [learn.yaml]": true, "extends: [silent.yaml]\nmode: learn": true,
		"extends: [learn.yaml]\nmode: enforce": false, "extends: [learn.yaml, enforce.yaml]": false,
	} {
		if p := parse(t, text, opts); p.Learning() != want || p.Models.Learn != want {
			t.Errorf("%q: learning is not %v", text, want)
		}
	}
	_, err := Parse([]byte("version: 1\nmode: learn\nextends: [enforce.yaml]"), opts)
	wantFault(t, err, "enforce.yaml enforces its rules")

	learning, enforcing := parse(t, "mode: learn", nowhere), parse(t, "mode: enforce", nowhere)
	if learning.Digest == enforcing.Digest || learning.FixedChanges(enforcing) != nil || enforcing.FixedChanges(learning) == nil {
		t.Error("the digests agree, or the wrong change is refused")
	}
	const programs = "\nprocesses: {allow: []}"
	fixed := parse(t, "mode: learn"+programs, nowhere).FixedChanges(parse(t, programs, nowhere))
	if !slices.Equal(fixed, []string{"mode (of a sandbox with processes.allow)"}) {
		t.Errorf("fixed: %q", fixed)
	}
}
