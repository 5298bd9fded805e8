package dns

import (
	"encoding/binary"
	"encoding/hex"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
)

// MaxNames is how many names a sandbox can look up. A binding is never dropped, since
// a process may hold on to an address for as long as it likes.
const MaxNames = 16384

// perBlock leaves out the addresses that end in .0 and .255, which some clients refuse.
const perBlock = 254

// Names binds each name to one synthetic address, and each address to one name.
// The zero value is ready for use.
type Names struct {
	mu     sync.RWMutex
	byName map[string]netip.Addr
	byAddr map[netip.Addr]string
}

// Bind returns the address of a normalised name, or false if the table is full.
func (n *Names) Bind(name string) (netip.Addr, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if addr, ok := n.byName[name]; ok {
		return addr, true
	}
	count := len(n.byName)
	if count >= MaxNames {
		return netip.Addr{}, false
	}
	if count == 0 {
		n.byName, n.byAddr = make(map[string]netip.Addr), make(map[netip.Addr]string)
	}
	octets := wire.Synthetic.Addr().As4()
	binary.BigEndian.PutUint16(octets[2:], uint16(count/perBlock<<8|(count%perBlock+1)))
	addr := netip.AddrFrom4(octets)
	n.byName[name], n.byAddr[addr] = addr, name
	return addr, true
}

// List returns the names in an order that, bound anew, gives each the same address.
func (n *Names) List() (names []string) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for _, addr := range slices.SortedFunc(maps.Keys(n.byAddr), netip.Addr.Compare) {
		names = append(names, n.byAddr[addr])
	}
	return names
}

// Lookup returns the name that addr, or its twin in IPv4, is bound to.
func (n *Names) Lookup(addr netip.Addr) (string, bool) {
	if wire.Synthetic6.Contains(addr) {
		addr = netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	n.mu.RLock()
	defer n.mu.RUnlock()
	name, ok := n.byAddr[addr]
	return name, ok
}

// twin returns the IPv6 address that stands for the same name as addr.
func twin(addr netip.Addr) netip.Addr {
	octets := wire.Synthetic6.Addr().As16()
	copy(octets[12:], addr.AsSlice())
	return netip.AddrFrom16(octets)
}

// reversed returns the address that a name under in-addr.arpa or ip6.arpa spells, if any.
func reversed(name string) (addr netip.Addr) {
	backwards := func(labels, separator string) string {
		parts := strings.Split(labels, ".")
		slices.Reverse(parts)
		return strings.Join(parts, separator)
	}
	if labels, ok := strings.CutSuffix(name, ".in-addr.arpa"); ok {
		addr, _ = netip.ParseAddr(backwards(labels, ".")) // the zero Addr on error
	} else if labels, ok := strings.CutSuffix(name, ".ip6.arpa"); ok {
		if octets, err := hex.DecodeString(backwards(labels, "")); err == nil && len(octets) == 16 {
			addr = netip.AddrFrom16([16]byte(octets))
		}
	}
	return addr
}
