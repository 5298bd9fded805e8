package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func hostSet(t interface{ Fatal(...any) }, targets ...string) *HostSet {
	var b HostSetBuilder
	for _, target := range targets {
		b.Add(target)
	}
	data, _ := b.Encode()
	set, err := OpenHostSet(data)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func TestParseDestination(t *testing.T) {
	for given, want := range map[string]string{
		"Evil.TEST.": "evil.test", "*.Bücher.test": "*.xn--bcher-kva.test", "0x7f.1": "127.0.0.1", "10.0.0.1/32": "10.0.0.1",
		"[2001:DB8:0::1]": "2001:db8::1", "::ffff:10.0.0.0/104": "10.0.0.0/8", "64:ff9b::808:808": "8.8.8.8",
		"*": "", "": "", "10.0.0.1/8": "", "https://evil.test": "", "evil.test:443": "", "evil.test/x": "", "*.10.0.0.1": "", "a b": "",
	} {
		if got, err := ParseDestination(given); got != want || (err != nil) != (want == "") {
			t.Errorf("%q: %q, %v", given, got, err)
		}
	}
}

func TestTheFleetDeniesAtEveryStep(t *testing.T) {
	p, err := Parse([]byte(`{version: 1, mode: learn, network: {allow: [{host: "*.test"}, {host: "*.test", protocol: tcp, port: 99}, {cidr: 8.0.0.0/8}]}}`), Options{Workspace: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	targets := []string{"evil.test", "*.bad.test", "8.8.0.0/16"}
	var blocks []FleetBlock
	for _, target := range targets {
		blocks = append(blocks, FleetBlock{Target: target, Reason: "the reason"})
	}
	for rule, fleet := range map[string]*Fleet{FleetBlockRule: NewFleet(blocks, nil), FleetListRule: NewFleet(nil, []FleetList{{"the reason", "", hostSet(t, targets...)}})} {
		n := p.Network.Restricted(Restrictions{Fleet: fleet})
		check := func(what string, d Decision, denied bool) {
			t.Helper()
			if d.Allowed == denied || denied && (d.Rule != rule || !strings.Contains(d.Reason, "the reason")) {
				t.Errorf("%s, %s: %+v", rule, what, d)
			}
		}
		for host, denied := range map[string]bool{"EVIL.test.": true, "a.b.bad.test": true, "8.8.1.1": true, "64:ff9b::808:101": true, "a.evil.test": false, "bad.test": false, "notbad.test": false, "8.9.0.0": false} {
			to := Target{Host: host, Port: 443}
			check(host, n.DecideName(host), denied)
			check(host, n.DecideConnect(to), denied)
			check(host, n.DecideRequest(Request{Target: to, TLS: true, Method: "GET", Path: "/"}), denied)
			check(host, n.DecideStream(Target{Host: host, Port: 99}, ""), denied)
		}
		good := Target{Host: "good.test", Port: 443}
		for addr, denied := range map[string]bool{"8.8.4.4": true, "::ffff:8.8.4.4": true, "2002:808:404::1": true, "8.7.255.255": false} {
			check(addr, n.DecideAddress(good, netip.MustParseAddr(addr), false), denied)
		}
		check("a proxy", n.DecideUnresolved(good, true), true)
		check("a provider", n.DecideRemote("evil.test", false), true)
		check("a provider, below", n.DecideRemote("bad.test", true), true)
		check("a provider, elsewhere", n.DecideRemote("good.test", true), false)
		check("a tool that fetches", n.DecideAnyHost(true, nil), true)
		check("a tool that searches", n.DecideAnyHost(false, nil), false)
		check("a published port", n.DecideAnswer(), false)
	}
}

func TestANarrowBlockTakesNothingAlong(t *testing.T) {
	p, err := Parse([]byte(`{version: 1, network: {allow: [{host: good.test}, {cidr: 8.0.0.0/8}]}}`), Options{Workspace: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	blocks := []FleetBlock{{Target: "8.8.8.8", Narrow: true}, {Target: "evil.test", Narrow: true}}
	n, good, addr := p.Network.Restricted(Restrictions{Fleet: NewFleet(blocks, nil)}), Target{Host: "good.test", Port: 443}, netip.MustParseAddr("8.8.8.8")
	if d := n.DecideConnect(Target{Host: "8.8.8.8", Port: 443}); d.Rule != FleetBlockRule {
		t.Errorf("the address itself: %+v", d)
	}
	for _, d := range []Decision{n.DecideAddress(good, addr, false), n.DecideUnresolved(good, true), n.DecideAnyHost(true, nil)} {
		if !d.Allowed {
			t.Errorf("%+v", d)
		}
	}
	n = p.Network.Restricted(Restrictions{Fleet: NewFleet(append(blocks, FleetBlock{Target: "8.8.8.8"}), nil)})
	if d := n.DecideAddress(good, addr, false); d.Allowed {
		t.Error("a narrow block hides a wide one")
	}
}

func TestAHostSetAgreesWithAScan(t *testing.T) {
	name := rapid.StringMatching(`[ab](\.[ab]){0,3}`)
	addr := rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.MustParseAddr(fmt.Sprintf(rapid.SampledFrom([]string{"9.9.9.%d", "2001:db8::%x"}).Draw(t, "family"), rapid.Byte().Draw(t, "last")))
	})
	target := rapid.OneOf(name, rapid.Map(name, func(s string) string { return "*." + s }), rapid.Custom(func(t *rapid.T) string {
		a := addr.Draw(t, "addr")
		return netip.PrefixFrom(a, a.BitLen()-rapid.IntRange(0, 7).Draw(t, "free")).Masked().String()
	}))
	rapid.Check(t, func(t *rapid.T) {
		targets := rapid.SliceOf(target).Draw(t, "targets")
		set := hostSet(t, targets...)
		for _, host := range rapid.SliceOfN(rapid.OneOf(name, rapid.Map(addr, netip.Addr.String)), 20, 20).Draw(t, "hosts") {
			if want := slices.ContainsFunc(targets, func(target string) bool { return Covers(target, host) }); set.Has(host) != want {
				t.Fatalf("%s: want %v", host, want)
			}
		}
	})
}

func FuzzOpenHostSet(f *testing.F) {
	var b HostSetBuilder
	for _, target := range []string{"a.test", "*.b.test", "10.0.0.0/8", "fd00::/8"} {
		b.Add(target)
	}
	data, _ := b.Encode()
	f.Add(data)
	f.Add(data[:len(data)-1])
	f.Fuzz(func(_ *testing.T, data []byte) {
		if set, err := OpenHostSet(data); err == nil {
			_ = set.Has("a.b.test") || set.Has("10.1.1.1") || set.Has("fd00::1")
		}
	})
}

func TestPresetHostsAreThoseThatPresetsAllow(t *testing.T) {
	p, err := Parse(fmt.Appendf(nil, "version: 1\nextends: [%s]", strings.Join(Presets(), ", ")), Options{Workspace: t.TempDir(), Home: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	if got, want := PresetHosts(), p.Network.AllowedHosts(); len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
