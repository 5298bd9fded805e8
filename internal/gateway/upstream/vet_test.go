package upstream

import (
	"errors"
	"log"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// This tests the decision alone, and opens no socket.
func TestOwnPublicAddressIsLikeAPrivateOne(t *testing.T) {
	const own = "11.0.0.5"
	parsed, err := policy.Parse([]byte(`version: 1
network:
  allow: [{host: "*.test"}, {cidr: 11.0.0.5/32, port: 81}, {cidr: 0.0.0.0/0}]
  hosts: {pinned.test: 11.0.0.5}
`), policy.Options{Workspace: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	c := New(Config{Rules: live.New(parsed.Network)})
	defer c.Close()
	c.interfaceAddrs = func() ([]net.Addr, error) { return []net.Addr{&net.IPNet{IP: net.ParseIP(own)}}, nil }
	for _, tc := range []struct {
		host    string
		port    uint16
		addr    string
		allowed bool
	}{
		{"a.test", 443, "11.0.0.6", true},
		{"a.test", 443, own, false},
		{"a.test", 443, "64:ff9b::" + own, false},
		{"pinned.test", 443, own, true},
		{own, 443, own, false},
		{own, 81, own, true},
	} {
		d := vet(parsed.Network, policy.Target{Host: tc.host, Port: tc.port}, netip.MustParseAddr(tc.addr), c.interfaceAddrs)
		if d.Allowed != tc.allowed || !d.Allowed && d.Rule != record.RuleAddress {
			t.Errorf("%+v: got %+v", tc, d)
		}
	}
	c.interfaceAddrs = func() ([]net.Addr, error) { return nil, errors.New("no netlink") }
	if d := vet(parsed.Network, policy.Target{Host: "a.test", Port: 443}, netip.MustParseAddr("11.0.0.6"), c.interfaceAddrs); d.Allowed {
		t.Error("an address passed that could not be checked")
	}
}

func TestStrayFilterPassesOtherLines(t *testing.T) {
	var out strings.Builder
	logger := log.New(strayFilter{&out}, "", 0)
	logger.Print(`Unsolicited response received on idle HTTP channel starting with "dummy"`)
	logger.Print("other")
	if out.String() != "other\n" {
		t.Error(out.String())
	}
}
