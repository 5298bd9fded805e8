package policy

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestNormalizeHost(t *testing.T) {
	for want, spellings := range map[string]string{
		"example.com":           "example.com EXAMPLE.Com example.com. ｅxample。com exam\u00adple.com",
		"xn--bcher-kva.example": "bücher.example BÜCHER.example XN--bcher-kva.example. bu\u0308cher.example",
		"xn--fa-hia.de":         "faß.de",
		"r3---sn_x.example":     "r3---sn_x.example",
		"127.0.0.1": "127.0.0.1 127.0.0.1. 127.1 127.0.1 2130706433 0x7f000001 0X7F.1 0177.0.0.01 017700000001 " +
			"::ffff:127.0.0.1 [::FFFF:7f00:1] 0:0:0:0:0:ffff:7f00:1 １２７.0.0.1",
		"0.0.0.0":     "0 0x 00.0",
		"2001:db8::1": "2001:db8::1 [2001:DB8::1] 2001:0db8:0000:0000:0000:0000:0000:0001 2001:db8::0.0.0.1",
	} {
		for spelling := range strings.FieldsSeq(spellings) {
			if got, err := NormalizeHost(spelling); got != want {
				t.Errorf("NormalizeHost(%q) = %q, %v; want %q", spelling, got, err, want)
			}
		}
	}
	for _, bad := range []string{
		"", ".", "a..b", "a.b..", ".a", "a b", "a/b", "a@b", "a:80", "a\x00.b", "*.a", "%61.b", "a\xff", "a／b",
		"256.0.0.1", "1.2.3.4.5", "4294967296", "08.0.0.1", "a.1", "1.1_0.1", "[1.2.3.4]", "[::1", "fe80::1%eth0",
		strings.Repeat("a", 64), strings.Repeat("a.", 127) + "a",
	} {
		if got, err := NormalizeHost(bad); err == nil {
			t.Errorf("NormalizeHost(%q) = %q, want an error", bad, got)
		}
	}
}

func TestMatchHost(t *testing.T) {
	for _, c := range [][3]string{
		{"a.example", "A.example.", "b.a.example a.example.org aa.example"},
		{"*.a.example", "b.a.example c.b.a.example", "a.example ba.example .a.example *.a.example"},
		{"*", "localhost a.example", "8.8.8.8 ::1 134744072"},
		{"127.0.0.1", "127.1", "127.0.0.2"},
	} {
		for host := range strings.FieldsSeq(c[1] + " " + c[2]) {
			if want := strings.Contains(" "+c[1]+" ", " "+host+" "); MatchHost(c[0], host) != want {
				t.Errorf("MatchHost(%q, %q) is not %v", c[0], host, want)
			}
		}
	}
}

func TestEverySpellingOfAnAddressGetsOneVerdict(t *testing.T) {
	n := parse(t, "network: {allow: [{cidr: 0.0.0.0/0}], deny: [{cidr: 64.0.0.0/3}]}", nowhere).Network
	rapid.Check(t, func(t *rapid.T) {
		b := [4]byte(rapid.SliceOfN(rapid.Byte(), 4, 4).Draw(t, "address"))
		v := uint32(b[0])<<24 | uint32(b[1])<<16 | uint32(b[2])<<8 | uint32(b[3])
		dotted := netip.AddrFrom4(b).String()
		want := n.DecideConnect(Target{Host: dotted, Port: 443})
		for _, s := range []string{
			fmt.Sprint(v), fmt.Sprintf("%#x", v), fmt.Sprintf("0%o", v), fmt.Sprintf("%d.%d", b[0], v&0xffffff),
			fmt.Sprintf("0%o.%#X.%d.", b[0], b[1], v&0xffff), "[::ffff:" + dotted + "]", "64:ff9b::" + dotted,
		} {
			if got := n.DecideConnect(Target{Host: s, Port: 443}); got.Allowed != want.Allowed || got.Rule != want.Rule {
				t.Fatalf("%s gets %v, but %s gets %v", s, got, dotted, want)
			}
		}
	})
}

func FuzzHost(f *testing.F) {
	for _, s := range []string{"Example.com.", "bücher.example", "0x7f.1", "[::ffff:1.2.3.4]:80", "*.a.b", "xn--.é"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if r, _, err := flagRule(allowFlag, s); err == nil && (r.host == "") == !r.cidr.IsValid() {
			t.Fatalf("--allow %q gives %v", s, r)
		}
		host, err := NormalizeHost(s)
		if err != nil {
			return
		}
		if again, err := NormalizeHost(host); again != host {
			t.Fatalf("%q gives %q, then %q, %v", s, host, again, err)
		}
		if strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.:") != "" || !MatchHost(host, s) {
			t.Fatalf("%q gives %q", s, host)
		}
	})
}
