package policy

import (
	"net/netip"
	"strings"
)

// specialRange is a range of addresses that is not the public internet.
type specialRange struct {
	netip.Prefix
	kind string
}

var (
	nat64Range     = netip.MustParsePrefix("64:ff9b::/96")
	sixToFourRange = netip.MustParsePrefix("2002::/16")
	globalIPv6     = netip.MustParsePrefix("2000::/3")
)

// specialRanges lists a range before any that contains it.
var specialRanges = func() (ranges []specialRange) {
	for _, group := range [][2]string{
		{"cloud metadata", "169.254.169.254/32 169.254.170.2/32 169.254.170.23/32 100.100.100.200/32 " +
			"168.63.129.16/32 192.0.0.192/32 fd00:ec2::254/128 fd00:ec2::23/128 fd20:ce::254/128"},
		{"loopback", "127.0.0.0/8 ::1/128"},
		{"unspecified", "0.0.0.0/32 ::/128"},
		{"private", "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10"},
		{"carrier-grade NAT", "100.64.0.0/10"},
		{"link-local", "169.254.0.0/16 fe80::/10"},
		{"multicast", "224.0.0.0/4 ff00::/8"},
		{"reserved", "0.0.0.0/8 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 " +
			"203.0.113.0/24 240.0.0.0/4 2001::/23 2001:db8::/32 3fff::/20"},
	} {
		for prefix := range strings.FieldsSeq(group[1]) {
			ranges = append(ranges, specialRange{netip.MustParsePrefix(prefix), group[0]})
		}
	}
	return ranges
}()

// destination returns the address that packets for addr end at: IPv4-mapped and NAT64
// addresses stand for the IPv4 address in them.
func destination(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	if nat64Range.Contains(addr) {
		b := addr.As16()
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return addr
}

// sixToFourRouter returns the IPv4 address that a 6to4 address is tunnelled to.
func sixToFourRouter(addr netip.Addr) netip.Addr {
	b := addr.As16()
	return netip.AddrFrom4([4]byte(b[2:6]))
}

// classify returns the narrowest special range that addr's destination lies in.
func classify(addr netip.Addr) (r specialRange, special bool) {
	addr = destination(addr)
	if sixToFourRange.Contains(addr) {
		r, special = classify(sixToFourRouter(addr))
		return specialRange{netip.PrefixFrom(addr, sixToFourRange.Bits()+r.Bits()).Masked(), r.kind}, special
	}
	for _, r := range specialRanges {
		if r.Contains(addr) {
			return r, true
		}
	}
	if addr.Is6() && !globalIPv6.Contains(addr) {
		return specialRange{netip.PrefixFrom(addr, 16).Masked(), "reserved"}, true
	}
	return specialRange{}, false
}

// IsPublic reports whether addr leads to the public internet.
func IsPublic(addr netip.Addr) bool {
	_, special := classify(addr)
	return addr.IsValid() && !special
}

// rangeAdmits reports whether an allowed range opens addr. It opens a special address only
// if it is no wider than that address's special range, so 0.0.0.0/0 means the public internet.
func rangeAdmits(allowed netip.Prefix, addr netip.Addr) bool {
	if !allowed.Contains(destination(addr)) {
		return false
	}
	r, special := classify(addr)
	return !special || allowed.Bits() >= r.Bits()
}

// rangeForbids reports whether a denied range holds addr, or an address that it leads to.
func rangeForbids(denied netip.Prefix, addr netip.Addr) bool {
	addr = addr.WithZone("").Unmap()
	switch {
	case denied.Contains(addr) || denied.Contains(destination(addr)):
		return true
	case sixToFourRange.Contains(addr):
		return denied.Contains(sixToFourRouter(addr))
	case addr == netip.IPv4Unspecified(): // Linux connects these to loopback
		return denied.Contains(netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	case addr == netip.IPv6Unspecified():
		return denied.Contains(netip.IPv6Loopback())
	}
	return false
}

// addressRange returns the range that holds just addr's destination.
func addressRange(addr netip.Addr) netip.Prefix {
	addr = destination(addr)
	return netip.PrefixFrom(addr, addr.BitLen())
}

// parseRange reads a CIDR range or a single address.
func parseRange(s string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(s); err == nil && addr.Zone() == "" {
		return addressRange(addr), nil
	}
	p, err := netip.ParsePrefix(s)
	switch {
	case err != nil:
		return p, hinted("write it like 10.0.0.0/8 or fd00::/8", "%q is not a range of addresses", s)
	case p != p.Masked():
		return p, hinted("write "+p.Masked().String()+" for the range, or "+p.Addr().String()+" for the one address",
			"%q has bits set beyond its prefix length", s)
	case p.Addr().Is4In6() || nat64Range.Contains(p.Addr()) && p.Bits() > nat64Range.Bits():
		return netip.PrefixFrom(destination(p.Addr()), p.Bits()-96), nil
	}
	return p, nil
}
