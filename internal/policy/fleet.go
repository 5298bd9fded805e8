package policy

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
)

// The rules under which a hub's blocks and blocklists deny.
const (
	FleetBlockRule = "fleet:block"
	FleetListRule  = "fleet:blocklist"
)

// FleetBlock closes a destination because a hub says so.
type FleetBlock struct {
	Target string // as ParseDestination spells it
	Reason string
	By     string
	// Narrow closes only what asks for Target itself: neither a name that leads to it, nor a provider's tool
	// or a proxy that might. A block that no person has looked at must not take anything else along.
	Narrow bool
}

// FleetList is a blocklist of a hub.
type FleetList struct {
	Name, Digest string
	Set          *HostSet
}

// Fleet holds a hub's blocks and blocklists, and does not change. Nil holds none.
type Fleet struct {
	names   map[string]*FleetBlock
	ranges  map[netip.Prefix]*FleetBlock
	lengths []int         // of ranges, longest first
	wide    []*FleetBlock // those that are not narrow
	lists   []FleetList
	digest  string
}

// NewFleet keeps its arguments. Of blocks with one target, the first that is not narrow counts.
func NewFleet(blocks []FleetBlock, lists []FleetList) *Fleet {
	if len(blocks)+len(lists) == 0 {
		return nil
	}
	f := &Fleet{names: map[string]*FleetBlock{}, ranges: map[netip.Prefix]*FleetBlock{}, lists: lists}
	wider := func(old, b *FleetBlock) *FleetBlock {
		if old == nil || old.Narrow && !b.Narrow {
			return b
		}
		return old
	}
	sum := sha256.New()
	for i := range blocks {
		b := &blocks[i]
		if r := RangeOf(b.Target); r.IsValid() {
			f.ranges[r], f.lengths = wider(f.ranges[r], b), append(f.lengths, r.Bits())
		} else {
			f.names[b.Target] = wider(f.names[b.Target], b)
		}
		if !b.Narrow {
			f.wide = append(f.wide, b)
		}
		fmt.Fprintln(sum, b.Target, b.Narrow)
	}
	for _, list := range lists {
		fmt.Fprintln(sum, list.Name, list.Digest)
	}
	slices.SortFunc(f.lengths, func(a, b int) int { return b - a })
	f.lengths, f.digest = slices.Compact(f.lengths), fmt.Sprintf("%x", sum.Sum(nil))
	return f
}

func (b *FleetBlock) decision() Decision {
	return Decision{Rule: FleetBlockRule, Reason: b.Target + " is blocked for the fleet: " + b.Reason}
}

func (l *FleetList) decision(what string) Decision {
	return Decision{Rule: FleetListRule, Reason: what + " is on the blocklist " + l.Name}
}

// denies takes a normalised host and, if it is known, that host's address.
func (f *Fleet) denies(host string, addr netip.Addr) (Decision, bool) {
	if f == nil {
		return Decision{}, false
	}
	named := !literalAddr(host).IsValid()
	if named {
		if d, denied := f.deniesName(host); denied {
			return d, true
		}
	}
	for _, end := range ends(addr) {
		if d, denied := f.deniesAddr(end, named); denied {
			if named {
				d.Reason = fmt.Sprintf("%s leads to %s, and %s", host, addr, d.Reason)
			}
			return d, true
		}
	}
	return Decision{}, false
}

func (f *Fleet) deniesName(name string) (Decision, bool) {
	b := f.names[name]
	if b != nil || eachDomain(name, func(dotted string) bool { b = f.names["*"+dotted]; return b != nil }) {
		return b.decision(), true
	}
	for _, list := range f.lists {
		if list.Set.hasName(name) {
			return list.decision(name), true
		}
	}
	return Decision{}, false
}

func (f *Fleet) deniesAddr(addr netip.Addr, byName bool) (Decision, bool) {
	for _, bits := range f.lengths {
		r, _ := addr.Prefix(bits) // the zero Prefix if the length is one of IPv6
		if b := f.ranges[r]; b != nil && (!b.Narrow || !byName) {
			return b.decision(), true
		}
	}
	for _, list := range f.lists {
		if list.Set.hasAddr(addr) {
			return list.decision(addr.String()), true
		}
	}
	return Decision{}, false
}

// deniesAny returns the denial of the first block that is not narrow and fits, or else of the first list that does.
func (f *Fleet) deniesAny(block func(target string, isRange bool) bool, list func(*HostSet) bool, what string) (Decision, bool) {
	if f == nil {
		return Decision{}, false
	}
	for _, b := range f.wide {
		if block(b.Target, f.names[b.Target] == nil) {
			return b.decision(), true
		}
	}
	for _, l := range f.lists {
		if list(l.Set) {
			return l.decision(what), true
		}
	}
	return Decision{}, false
}

func (f *Fleet) deniesSomeAddress() (Decision, bool) {
	return f.deniesAny(func(_ string, isRange bool) bool { return isRange }, func(s *HostSet) bool { return len(s.v4)+len(s.v6) > 0 }, "an address")
}

func (f *Fleet) deniesBelow(domain string) (Decision, bool) {
	return f.deniesAny(func(target string, isRange bool) bool { return !isRange && inDomain(target, domain) },
		func(s *HostSet) bool { return s.hasKey("." + domain) }, "a name below "+domain)
}

func (f *Fleet) deniesSomeName(except []string) (Decision, bool) {
	return f.deniesAny(func(target string, isRange bool) bool {
		return !isRange && !slices.ContainsFunc(except, func(domain string) bool { return inDomain(target, domain) })
	}, func(s *HostSet) bool { return len(s.names) > 0 }, "a name that the tool could fetch")
}

// FleetDenial returns why the fleet keeps HOST[:PORT] closed, as far as that takes no look-up, or "".
func (n *Network) FleetDenial(hostport string) string {
	r, _, err := flagRule(AllowCommandRule, hostport)
	if err != nil {
		return ""
	}
	host := cmp.Or(r.host, r.cidr.Addr().String())
	d, _ := n.fleet.denies(host, n.knownAddr(host))
	return d.Reason
}

// PresetHosts returns the names that the presets allow, sorted.
func PresetHosts() (hosts []string) {
	for _, preset := range Presets() {
		var file struct {
			Network struct{ Allow []struct{ Host string } }
		}
		data, _ := presetFiles.ReadFile("presets/" + strings.TrimPrefix(preset, presetPrefix) + ".yaml") // embedded, and
		_ = yaml.Unmarshal(data, &file)                                                                  // tested
		for _, rule := range file.Network.Allow {
			hosts = append(hosts, rule.Host)
		}
	}
	return asSet(hosts)
}
