package policy

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"sort"
	"strings"
)

// ParseDestination returns the one spelling of a name, a wildcard, an address or a range of addresses.
func ParseDestination(s string) (string, error) {
	if before, _, ok := strings.Cut(s, "/"); ok && literalAddr(before).IsValid() {
		r, err := parseRange(s)
		if err != nil {
			return "", err
		} else if r.IsSingleIP() {
			return r.Addr().String(), nil
		}
		return r.String(), nil
	}
	if s == "*" {
		return "", errors.New(`"*" is no destination: name a domain, as in "*.example.com"`)
	}
	host, err := normalizeHostPattern(s)
	if h, ok := errors.AsType[*hintedError](err); ok { // its hint is about rules
		return "", hinted(`give a name, "*.name", an address or a range such as 10.0.0.0/8, without scheme, port or path`, "%s", h.Error())
	} else if r := RangeOf(host); r.IsValid() {
		return r.Addr().String(), nil
	}
	return host, err
}

// RangeOf returns the addresses of a destination that ParseDestination has spelt. It is not valid for a name or a wildcard.
func RangeOf(target string) netip.Prefix {
	if target == "" || target[len(target)-1] > '9' && !strings.Contains(target, ":") { // most names, at no cost for errors
		return netip.Prefix{}
	}
	if addr := literalAddr(target); addr.IsValid() {
		return addressRange(addr)
	}
	r, _ := netip.ParsePrefix(target) // the zero Prefix on error
	return r
}

// Covers reports whether all of the destination inner lies within outer. ParseDestination has spelt both.
func Covers(outer, inner string) bool {
	o, i := RangeOf(outer), RangeOf(inner)
	if o.IsValid() || i.IsValid() {
		return i.IsValid() && o.Contains(i.Addr()) && o.Bits() <= i.Bits()
	}
	return matchName(outer, inner)
}

// ends returns the addresses by which a denied range can hold addr, as rangeForbids has it.
func ends(addr netip.Addr) []netip.Addr {
	switch addr = addr.WithZone("").Unmap(); {
	case !addr.IsValid():
		return nil
	case sixToFourRange.Contains(addr):
		return []netip.Addr{addr, sixToFourRouter(addr)}
	case addr == netip.IPv4Unspecified():
		return []netip.Addr{addr, netip.AddrFrom4([4]byte{127, 0, 0, 1})}
	case addr == netip.IPv6Unspecified():
		return []netip.Addr{addr, netip.IPv6Loopback()}
	}
	return slices.Compact([]netip.Addr{addr, destination(addr)})
}

// eachDomain calls visit with ".b.c" and ".c" for a.b.c, until it returns true.
func eachDomain(name string, visit func(dotted string) bool) bool {
	for i := range len(name) {
		if name[i] == '.' && visit(name[i:]) {
			return true
		}
	}
	return false
}

// HostSet is a large set of destinations. It is searched in the form in which it is stored and sent, so that
// a warden spends no time on building it: after a header come the sorted 64-bit hashes of names, and then the
// first and last address of each IPv4 and each IPv6 range. A hash is that of a name, of a wildcard, or of
// ".domain" for each domain that has an entry below it.
type HostSet struct{ names, v4, v6 []byte }

const (
	hostSetMagic = "zbl\x01"
	hashSize     = 8
)

func hashName(key string) uint64 {
	sum := sha256.Sum256([]byte(key))
	return binary.BigEndian.Uint64(sum[:])
}

// HostSetBuilder gathers destinations. Its zero value is empty.
type HostSetBuilder struct {
	names, domains []uint64
	ranges         []netip.Prefix
}

// Add takes a destination that ParseDestination has spelt.
func (b *HostSetBuilder) Add(target string) {
	if r := RangeOf(target); r.IsValid() {
		b.ranges = append(b.ranges, r)
		return
	}
	b.names = append(b.names, hashName(target))
	eachDomain(target, func(dotted string) bool {
		if len(b.domains) == cap(b.domains) { // most are repeats
			slices.Sort(b.domains)
			b.domains = slices.Compact(b.domains)
			b.domains = slices.Grow(b.domains, len(b.domains))
		}
		b.domains = append(b.domains, hashName(dotted))
		return false
	})
}

// Encode returns what OpenHostSet reads, and the number of different entries.
func (b *HostSetBuilder) Encode() (data []byte, entries int) {
	slices.Sort(b.names)
	slices.SortFunc(b.ranges, netip.Prefix.Compare)
	b.names, b.ranges = slices.Compact(b.names), slices.Compact(b.ranges)
	hashes := slices.Concat(b.names, b.domains)
	slices.Sort(hashes)
	var names, v4, v6 []byte
	for _, hash := range slices.Compact(hashes) {
		names = binary.BigEndian.AppendUint64(names, hash)
	}
	var outer netip.Prefix
	for _, r := range b.ranges { // one that holds others comes before them
		if outer.Contains(r.Addr()) {
			continue
		}
		outer = r
		first, last := r.Addr().AsSlice(), r.Addr().AsSlice()
		for bit := r.Bits(); bit < 8*len(last); bit++ {
			last[bit/8] |= 0x80 >> (bit % 8)
		}
		if r.Addr().Is4() {
			v4 = append(append(v4, first...), last...)
		} else {
			v6 = append(append(v6, first...), last...)
		}
	}
	header := []byte(hostSetMagic)
	for _, part := range [][]byte{names, v4, v6} {
		header = binary.BigEndian.AppendUint32(header, uint32(len(part)))
	}
	return slices.Concat(header, names, v4, v6), len(b.names) + len(b.ranges)
}

// OpenHostSet checks what Encode has made, and keeps it.
func OpenHostSet(data []byte) (*HostSet, error) {
	errDamaged := errors.New("the list is damaged, or in a format that this version does not know")
	const header = len(hostSetMagic) + 3*4
	if len(data) < header || !bytes.HasPrefix(data, []byte(hostSetMagic)) {
		return nil, errDamaged
	}
	s, sizes, rest := new(HostSet), data[len(hostSetMagic):], data[header:]
	for i, part := range []struct {
		to         *[]byte
		key, width int
	}{{&s.names, hashSize, hashSize}, {&s.v4, 4, 8}, {&s.v6, 16, 32}} {
		size := uint64(binary.BigEndian.Uint32(sizes[4*i:]))
		if size > uint64(len(rest)) || size%uint64(part.width) != 0 {
			return nil, errDamaged
		}
		table := rest[:size]
		for at := part.key; at < len(table); at += part.key {
			if bytes.Compare(table[at-part.key:at], table[at:at+part.key]) > 0 {
				return nil, errDamaged
			}
		}
		*part.to, rest = table, rest[size:]
	}
	if len(rest) > 0 {
		return nil, errDamaged
	}
	return s, nil
}

// inTable reports whether a row of table begins at or before key, and ends at or after it.
func inTable(table, key []byte, width int) bool {
	i := sort.Search(len(table)/width, func(i int) bool { return bytes.Compare(table[(i+1)*width-len(key):(i+1)*width], key) >= 0 })
	return i < len(table)/width && bytes.Compare(table[i*width:i*width+len(key)], key) <= 0
}

func (s *HostSet) hasKey(key string) bool {
	var hash [hashSize]byte
	binary.BigEndian.PutUint64(hash[:], hashName(key))
	return inTable(s.names, hash[:], hashSize)
}

func (s *HostSet) hasName(name string) bool {
	return len(s.names) > 0 && (s.hasKey(name) || eachDomain(name, func(dotted string) bool { return s.hasKey("*" + dotted) }))
}

func (s *HostSet) hasAddr(addr netip.Addr) bool {
	if addr.Is4() {
		return inTable(s.v4, addr.AsSlice(), 8)
	}
	return inTable(s.v6, addr.AsSlice(), 32)
}

// Has reports whether the set covers a normalised name or address.
func (s *HostSet) Has(host string) bool {
	if addr := literalAddr(host); addr.IsValid() {
		return slices.ContainsFunc(ends(addr), s.hasAddr)
	}
	return s.hasName(host)
}
