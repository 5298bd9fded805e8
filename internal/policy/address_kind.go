package policy

import "net/netip"

// AddressKind names the range that addr leads to: public, private, loopback, cloud metadata and so on.
func AddressKind(addr netip.Addr) string {
	if r, special := classify(addr); special {
		return r.kind
	}
	return "public"
}
