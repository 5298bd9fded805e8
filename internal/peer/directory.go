package peer

import (
	"net/netip"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Directory finds the members of a group. A nil Directory has none.
type Directory struct {
	Self   *policy.Peer
	All    []*policy.Peer // Self too
	byName map[string]*policy.Peer
}

// Directory returns nil for a sandbox outside any group. The membership must have passed Check.
func (m *Membership) Directory() *Directory {
	if m == nil {
		return nil
	}
	d := &Directory{All: m.Peers(), byName: map[string]*policy.Peer{}}
	d.Self = d.All[m.index(m.Service)]
	for _, p := range d.All {
		for _, name := range p.Names {
			d.byName[name] = p
		}
	}
	return d
}

// Named returns the member of that service or alias, or nil.
func (d *Directory) Named(name string) *policy.Peer {
	if d == nil {
		return nil
	}
	return d.byName[policy.PeerKey(name)]
}

// Has reports whether addr is in the group's subnet.
func (d *Directory) Has(addr netip.Addr) bool { return d != nil && Subnet.Contains(addr) }

// At returns the member that has addr, or nil.
func (d *Directory) At(addr netip.Addr) *policy.Peer {
	if !d.Has(addr) {
		return nil
	}
	if i := int(addr.As4()[3]) - 1; i >= 0 && i < len(d.All) {
		return d.All[i]
	}
	return nil
}
