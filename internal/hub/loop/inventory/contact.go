package inventory

import (
	"cmp"
	"net/netip"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const maxService = 63 // bytes

// IsPeerAddress reports whether host is among the addresses that every group gives its members.
func IsPeerAddress(host string) bool {
	r := policy.RangeOf(host)
	return r.IsValid() && r.Bits() >= peer.Subnet.Bits() && peer.Subnet.Contains(r.Addr())
}

// Contact is what one event says of a sandbox and a destination.
type Contact struct {
	Sandbox, Name  string // the sandbox's id and name
	Time           time.Time
	Kind           event.Kind
	Verdict        event.Verdict
	Host           string // normalised
	Port           uint16
	Upstream       string // the address that the name led to, if that is known
	Sent, Received uint64
	// Peer means that Host is a service or an address of the sandbox's own group, and means something else to every other group.
	Peer    bool
	InScope bool
}

// Use reports whether the sandbox was let through to the destination. A look-up is not that.
func (c *Contact) Use() bool {
	return c.Kind != event.DNSQuery && (c.Verdict == event.Allow || c.Verdict == "" && c.Upstream != "")
}

// ContactOf leaves Sandbox and Name to its caller. No contact is later than now.
func ContactOf(e *event.Event, now time.Time) (c Contact, ok bool) {
	switch {
	case e.Verdict == event.Ask: // its outcome follows
		return c, false
	case e.Kind == event.HTTPRequest && e.HTTP != nil && !e.HTTP.Replayed:
		c.Host, c.Port, c.Upstream = e.HTTP.Host, e.HTTP.Port, e.HTTP.Upstream
	case e.Kind == event.DNSQuery && e.DNS != nil && e.DNS.Type != "PTR":
		c.Host, c.Peer = cmp.Or(e.DNS.Member, e.DNS.Name), e.DNS.Member != ""
	case e.Net != nil && e.Net.Member != nil && e.Net.Peer == "":
		c.Host, c.Port, c.Peer = e.Net.Member.Service, e.Net.Port, true
	case e.Net != nil && e.Net.Host != "" && e.Net.Peer == "" && e.Net.Conn != 0:
		c.Host, c.Port, c.Upstream, c.Sent, c.Received = e.Net.Host, e.Net.Port, e.Net.Upstream, e.Net.Sent, e.Net.Received
	default:
		return c, false
	}
	if c.Kind, c.Verdict, c.Time = e.Kind, e.Verdict, e.Time.UTC(); c.Time.After(now) || c.Time.Unix() <= 0 {
		c.Time = now.UTC()
	}
	if c.InScope = e.InScope; c.Peer {
		c.Host = plain.Cut(c.Host, maxService)
		return c, true
	}
	var err error
	if c.Host, err = policy.NormalizeHost(c.Host); err != nil {
		return c, false
	}
	if strings.Contains(c.Host, ":") { // NAT64 leads to the IPv4 address, as blocks have it
		c.Host = policy.RangeOf(c.Host).Addr().String()
	}
	c.Peer = IsPeerAddress(c.Host)
	if c.Upstream != "" {
		to, err := netip.ParseAddrPort(c.Upstream)
		if c.Upstream = ""; err == nil {
			c.Upstream = policy.RangeOf(to.Addr().String()).Addr().String()
		}
	}
	return c, true
}
