package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// wantVerdict checks a decision against "allow RULE" or "deny RULE", and then parts of its reason.
func wantVerdict(t *testing.T, what any, d Decision, want string) {
	t.Helper()
	parts := strings.Split(want, " … ")
	got := map[bool]string{true: "allow ", false: "deny "}[d.Allowed] + strings.TrimPrefix(d.Rule, "network.")
	if got != parts[0] || slices.ContainsFunc(parts[1:], func(s string) bool { return !strings.Contains(d.Reason, s) }) {
		t.Errorf("%v: got %s (%s), want %s", what, got, d.Reason, want)
	}
}

func TestStreams(t *testing.T) {
	n := parse(t, `network:
  allow:
    - {host: raw.test, protocol: tcp, port: [40-60, 8000-8100]}
    - {host: raw.test, protocol: udp, port: [123, 443]}
    - {host: raw.test, protocol: icmp}
    - {host: git.test, protocol: ssh, binaries: [git]}
    - {host: db.test, protocol: postgres}
    - {host: "*.tls.test", protocol: tls}
    - {host: web.test}
    - {host: both.tls.test, protocol: https}
    - {host: api.tls.test, protocol: udp, port: [123, 443]}
  deny:
    - {host: raw.test, protocol: ssh}
    - {host: raw.test, protocol: https, port: [8001, 443]}
    - {host: raw.test, port: 8002}
    - {host: raw.test, port: 8003, binaries: [nc]}
    - {host: raw.test, port: 8004, paths: [/admin]}
    - {host: api.tls.test, methods: [DELETE]}
    - {host: both.tls.test, upgrade: [websocket]}
    - {host: git.test, methods: [DELETE]}
    - {host: plain.tls.test, port: 80, methods: [DELETE]}
`, nowhere).Network
	for _, tc := range []struct {
		transport, host string
		port            uint16
		bytes, caller   string
		want            string
	}{
		{"", "raw.test", 8000, "", "", "allow allow[0]"},
		{"tcp", "RAW.test.", 8100, "tls", "", "allow allow[0]"},
		{"", "raw.test", 8101, "", "", "deny default … port 8101"},
		{"", "raw.test", 52, "", "", "allow allow[0]"},
		{"", "raw.test", 53, "", "", "deny default"},
		{"", "raw.test", 8000, "ssh", "", "deny deny[0]"},
		{"", "raw.test", 8001, "tls", "", "deny deny[1]"},
		{"", "raw.test", 8001, "http", "", "allow allow[0]"},
		{"", "raw.test", 8002, "", "", "deny deny[2]"},
		{"", "raw.test", 8003, "", "nc", "deny deny[3]"},
		{"", "raw.test", 8003, "", "", "deny deny[3] … unknown"},
		{"", "raw.test", 8003, "", "curl", "allow allow[0]"},
		{"", "raw.test", 8004, "", "", "deny deny[4] … not inspected"},
		{"", "raw.test", 123, "", "", "deny default"},
		{"udp", "raw.test", 123, "", "", "allow allow[1]"},
		{"udp", "raw.test", 443, "quic", "", "deny deny[1]"},
		{"udp", "raw.test", 8000, "", "", "deny default … UDP"},
		{"icmp", "raw.test", 0, "", "", "allow allow[2]"},
		{"sctp", "raw.test", 8000, "", "", "deny default"},
		{"icmp", "web.test", 0, "", "", "deny default … ICMP"},
		{"udp", "web.test", 443, "quic", "", "deny default"},
		{"", "web.test", 443, "tls", "", "deny default … uninspected TLS"},
		{"", "web.test", 80, "http", "", "deny default"},
		{"", "web.test", 443, "", "", "deny default … unknown protocol"},
		{"", "git.test", 22, "ssh", "git", "allow allow[3]"},
		{"", "git.test", 22, "ssh", "nc", "deny default … only from git"},
		{"", "git.test", 22, "", "git", "deny default … only over SSH on port 22"},
		{"", "db.test", 5432, "postgresql", "", "allow allow[4]"},
		{"", "db.test", 5432, "ssh", "", "deny default … no rule allows SSH"},
		{"", "plain.tls.test", 443, "tls", "", "allow allow[5]"},
		{"", "plain.tls.test", 443, "http", "", "deny default"},
		{"", "api.tls.test", 443, "tls", "", "deny deny[5] … not inspected"},
		{"", "both.tls.test", 443, "tls", "", "deny deny[6]"},
		{"udp", "api.tls.test", 443, "", "", "deny deny[5]"},
		{"udp", "api.tls.test", 123, "quic", "", "deny deny[5]"},
		{"udp", "api.tls.test", 123, "", "", "allow allow[8]"},
	} {
		target := Target{Host: tc.host, Port: tc.port, Transport: tc.transport, Caller: Caller{{Name: tc.caller}}}
		wantVerdict(t, tc, n.DecideStream(target, tc.bytes), tc.want)
	}
	for host, want := range map[string]string{"web.test": "https", "a.tls.test": "tls", "both.tls.test": "https", "db.test": ""} {
		if got := strings.Join(n.Protocols(Target{Host: host, Port: 443}), " "); got != want {
			t.Errorf("the protocols of %s are %q, want %q", host, got, want)
		}
	}
	wantVerdict(t, "a request under a tls rule", n.DecideRequest(Request{Target: Target{Host: "a.tls.test", Port: 443}, TLS: true, Method: "GET"}), "deny default")
}

// Whatever the rules, a flow that could hide a denied request does not pass uninspected,
// and DecideConnect refuses nothing that a later step would allow.
func TestStreamsNeverVoidADenial(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pick := func(choices ...string) string { return rapid.SampledFrom(choices).Draw(t, "") }
		var allow, deny []string
		for range 3 {
			allow = append(allow, fmt.Sprintf("{host: %s, port: %s, protocol: %s}", pick("a.test", "'*'"), pick("443", "400-500", "22"), pick("tcp", "tls", "https", "udp")))
		}
		for range 2 {
			deny = append(deny, fmt.Sprintf("{host: %s, %s%s}", pick("a.test", "b.test", "'*'"), pick("", "port: 443, ", "port: 22, "),
				pick("methods: [DELETE]", "paths: [/a]", "headers: {A: {present: false}}", "protocol: https", "protocol: tls", "protocol: tcp", "protocol: ssh")))
		}
		n := parse(t, "network: {allow: ["+strings.Join(allow, ",")+"], deny: ["+strings.Join(deny, ",")+"]}", nowhere).Network
		target := Target{Host: "a.test", Port: 443}
		request, stream := n.DecideRequest(Request{Target: target, TLS: true, Method: "DELETE", Path: "/a"}), n.DecideStream(target, "tls")
		if stream.Allowed && !request.Allowed && request.Rule != DefaultRule || (stream.Allowed || request.Allowed) && !n.DecideConnect(target).Allowed {
			t.Fatal(allow, deny, request, stream)
		}
	})
}

func TestRangesForRawFlows(t *testing.T) {
	n := parse(t, `network:
  allow:
    - {host: db.test, protocol: postgres}
    - {host: db.test, protocol: udp, port: 5432}
    - {cidr: 10.1.0.0/16, protocol: tcp, port: 5432}
    - {cidr: 10.2.0.0/16, protocol: tcp, port: 5432, rate: 1/s}
  deny: [{cidr: 11.0.0.0/8, protocol: udp}]
`, nowhere).Network
	for key, want := range map[[2]string]string{
		{"tcp", "10.1.0.1"}: "allow allow[2]", {"udp", "10.1.0.1"}: "deny default … private", {"tcp", "10.2.0.1"}: "deny default",
		{"tcp", "11.0.0.1"}: "allow allow[0]", {"udp", "11.0.0.1"}: "deny deny[0]", {"udp", "12.0.0.1"}: "allow allow[1]",
	} {
		wantVerdict(t, key, n.DecideAddress(Target{Host: "db.test", Port: 5432, Transport: key[0]}, netip.MustParseAddr(key[1]), false), want)
	}
}

func TestEverySpellingOfAnAddressGetsOneVerdictOnEveryTransport(t *testing.T) {
	n := parse(t, `network:
  allow:
    - {cidr: 0.0.0.0/0, protocol: tcp, port: 7}
    - {cidr: "::/0", protocol: tcp, port: 7}
    - {cidr: 0.0.0.0/0, protocol: icmp}
    - {cidr: "::/0", protocol: icmp}
    - {host: "*", protocol: tcp, port: 7}
    - {host: "*", protocol: icmp}
  deny: [{cidr: "64:ff9b::b00:0/104"}, {host: "0xc000001"}]
`, nowhere).Network
	for addr, want := range map[string]string{
		"13.0.0.1": "", "11.2.3.4": "network.deny[0]", "12.0.0.1": "network.deny[1]",
		"127.0.0.1": DefaultRule, "10.0.0.1": DefaultRule, "169.254.169.254": DefaultRule, "0.0.0.0": DefaultRule,
	} {
		b := netip.MustParseAddr(addr).As4()
		v := uint32(b[0])<<24 | uint32(b[1])<<16 | uint32(b[2])<<8 | uint32(b[3])
		for _, target := range []Target{{Port: 7}, {Transport: ProtocolICMP}} {
			judge := func(d Decision) {
				if d.Allowed != (want == "") || !d.Allowed && d.Rule != want {
					t.Errorf("%+v (%s): %+v", target, addr, d)
				}
			}
			for _, target.Host = range []string{
				addr, addr + ".", fmt.Sprint(v), fmt.Sprintf("0X%X", v), fmt.Sprintf("0%o", v), fmt.Sprintf("0%o.0x%x.%d", b[0], b[1], v&0xffff),
				strings.ReplaceAll(addr, ".", "。"), "::ffff:" + addr, fmt.Sprintf("[::FFFF:%x:%x]", v>>16, v&0xffff), "64:ff9b::" + addr,
				fmt.Sprintf("0064:FF9B:0:0:0:0:%x:%x", v>>16, v&0xffff),
			} {
				judge(n.DecideConnect(target))
				judge(n.DecideStream(target, ""))
			}
			target.Host = "a.test"
			for _, prefix := range []string{"", "::ffff:", "64:ff9b::"} {
				judge(n.DecideAddress(target, netip.MustParseAddr(prefix+addr), false))
			}
			// The other ways to embed an IPv4 address have no fixed meaning, and are closed.
			for _, prefix := range []string{"::", "::ffff:0:", "64:ff9b:1::", "2001::"} {
				wantVerdict(t, prefix+addr, n.DecideAddress(target, netip.MustParseAddr(prefix+addr), false), "deny default")
			}
		}
	}
}
