// Package inventory keeps the names and addresses that a tenant's sandboxes have contacted, and so knows which
// they rely on. It does no I/O.
package inventory

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Limits. At each, what is worth least goes.
const (
	MaxEntries = 50_000
	// MaxSole entries can be about one sandbox alone.
	MaxSole = 2048
	// MaxVisitors are kept of an entry, and fewVisitors while there are maxAllVisitors in all.
	MaxVisitors    = 128
	fewVisitors    = 8
	maxAllVisitors = 400_000
	maxPorts       = 16
	maxRelated     = 8
	// manySole entries make a sandbox one whose entries go first.
	manySole = 256
	// Memory is how long a use counts.
	Memory = 7 * 24 * time.Hour
)

// Traffic is what has passed. FirstUse and LastUse are zero if nothing was let through.
type Traffic struct {
	First, Last       time.Time
	FirstUse, LastUse time.Time `json:",omitzero"`
	Allowed, Denied   uint64    `json:",omitempty"`
	Sent, Received    uint64    `json:",omitempty"`
}

// Visitor is one sandbox's share in an entry.
type Visitor struct {
	Sandbox string
	Name    string `json:",omitempty"`
	Traffic
	// Discounted is the time up to which its use is no sign of reliance.
	Discounted time.Time `json:",omitzero"`
}

// Entry is a name or an address. It is stored as JSON, so its fields keep their names.
type Entry struct {
	Host string
	Traffic
	Sandboxes uint32
	Visitors  []Visitor
	Ports     []uint16 `json:",omitempty"`
	Related   []string `json:",omitempty"` // the addresses of a name, or the names of an address

	addr   netip.Addr
	stored bool
}

// running is what is known of a sandbox that has not ended.
type running struct {
	made []*Entry        // which may have other visitors by now, or be gone
	left map[string]bool // the hosts from whose visitors it was pushed out, so that it is not counted twice
}

// Inventory is not safe for concurrent use.
type Inventory struct {
	Dropped  uint64
	entries  map[string]*Entry
	running  map[string]*running
	changed  map[string]struct{}
	visitors int
}

// New returns an empty inventory.
func New() *Inventory {
	return &Inventory{entries: map[string]*Entry{}, running: map[string]*running{}, changed: map[string]struct{}{}}
}

// Load takes back a stored entry. Live says which sandboxes have not ended.
func (v *Inventory) Load(e *Entry, live func(sandbox string) bool) {
	e.addr, e.stored = policy.RangeOf(e.Host).Addr(), true
	v.entries[e.Host] = e
	if v.visitors += len(e.Visitors); e.sole() && live(e.Visitors[0].Sandbox) {
		r := v.runningOf(e.Visitors[0].Sandbox)
		r.made = append(r.made, e)
	}
}

// Save gives store each entry that has changed, or nil for one that is gone.
func (v *Inventory) Save(store func(host string, e *Entry) error) error {
	for host := range v.changed {
		e := v.entries[host]
		if err := store(host, e); err != nil {
			return err
		} else if e != nil {
			e.stored = true
		}
	}
	clear(v.changed)
	return nil
}

func (e *Entry) sole() bool { return e.Sandboxes == 1 && len(e.Visitors) == 1 }

func (v *Inventory) runningOf(sandbox string) *running {
	r := v.running[sandbox]
	if r == nil {
		r = new(running)
		v.running[sandbox] = r
	}
	return r
}

// End lets go of what is kept only while a sandbox runs.
func (v *Inventory) End(sandbox string) { delete(v.running, sandbox) }

// Add counts a contact, and reports whether its host is new.
func (v *Inventory) Add(c *Contact) (isNew bool) {
	if c.Kind == event.NetSend { // net.close has those bytes too
		return false
	}
	if c.Upstream == "" || c.Upstream == c.Host {
		return v.add(c, c.Host, "")
	}
	v.add(c, c.Upstream, c.Host)
	return v.add(c, c.Host, c.Upstream)
}

func (v *Inventory) add(c *Contact, host, related string) (isNew bool) {
	e := v.entries[host]
	if isNew = e == nil; isNew {
		r := v.runningOf(c.Sandbox)
		v.makeRoom(r, c.Time)
		e = &Entry{Host: strings.Clone(host), addr: policy.RangeOf(host).Addr()}
		v.entries[e.Host], r.made = e, append(r.made, e)
	}
	v.changed[e.Host] = struct{}{}
	e.count(c)
	v.visitor(e, c).count(c)
	if c.Port != 0 && len(e.Ports) < maxPorts && !slices.Contains(e.Ports, c.Port) {
		e.Ports = append(e.Ports, c.Port)
	}
	if related != "" && !slices.Contains(e.Related, related) {
		e.Related = append(e.Related[max(0, len(e.Related)+1-maxRelated):], strings.Clone(related))
	}
	return isNew
}

func (t *Traffic) count(c *Contact) {
	span := func(first, last *time.Time) {
		if first.IsZero() || c.Time.Before(*first) {
			*first = c.Time
		}
		if c.Time.After(*last) {
			*last = c.Time
		}
	}
	if span(&t.First, &t.Last); c.Use() {
		span(&t.FirstUse, &t.LastUse)
	}
	switch {
	case c.Verdict == event.Allow && c.Use(): // a look-up reaches nothing
		t.Allowed++
	case c.Verdict == event.Deny:
		t.Denied++
	}
	t.Sent += min(c.Sent, math.MaxUint64-t.Sent)
	t.Received += min(c.Received, math.MaxUint64-t.Received)
}

func (v *Inventory) visitor(e *Entry, c *Contact) *Visitor {
	for i := range e.Visitors {
		if e.Visitors[i].Sandbox == c.Sandbox {
			e.Visitors[i].Name = c.Name
			return &e.Visitors[i]
		}
	}
	if !v.runningOf(c.Sandbox).left[e.Host] {
		e.Sandboxes++
	}
	at := len(e.Visitors)
	if at < fewVisitors || at < MaxVisitors && v.visitors < maxAllVisitors {
		e.Visitors = append(e.Visitors, Visitor{})
		v.visitors++
	} else {
		at = 0
		for i := range e.Visitors {
			if e.Visitors[i].compare(&e.Visitors[at].Traffic) < 0 {
				at = i
			}
		}
		if r := v.running[e.Visitors[at].Sandbox]; r != nil && len(r.left) < MaxSole {
			if r.left == nil {
				r.left = map[string]bool{}
			}
			r.left[e.Host] = true
		}
	}
	e.Visitors[at] = Visitor{Sandbox: c.Sandbox, Name: c.Name}
	return &e.Visitors[at]
}

// compare puts first what was never let through, and then what was so longest ago.
func (t *Traffic) compare(other *Traffic) int {
	return cmp.Or(t.LastUse.Compare(other.LastUse), t.Last.Compare(other.Last))
}

// makeRoom drops entries in batches, so that a flood costs little for each.
func (v *Inventory) makeRoom(r *running, now time.Time) {
	if len(r.made) >= MaxSole {
		r.made = slices.DeleteFunc(r.made, func(e *Entry) bool { return !e.sole() || v.entries[e.Host] != e })
		slices.SortFunc(r.made, func(a, b *Entry) int { return b.compare(&a.Traffic) })
		keep := min(len(r.made), MaxSole*7/8)
		v.drop(r.made[keep:])
		r.made = slices.Delete(r.made, keep, len(r.made))
	}
	if len(v.entries) < MaxEntries {
		return
	}
	sole := map[string]int{}
	for _, e := range v.entries {
		if e.sole() {
			sole[e.Visitors[0].Sandbox]++
		}
	}
	var byWorth [5][]*Entry
	for _, e := range v.entries {
		worth := 4
		switch {
		case now.Sub(e.Last) > Memory:
			worth = 0
		case e.sole() && sole[e.Visitors[0].Sandbox] > manySole:
			worth = 1
		case e.LastUse.IsZero():
			worth = 2
		case e.sole():
			worth = 3
		}
		byWorth[worth] = append(byWorth[worth], e)
	}
	for _, entries := range byWorth {
		if excess := len(v.entries) - MaxEntries*19/20; excess > 0 {
			slices.SortFunc(entries, func(a, b *Entry) int { return a.compare(&b.Traffic) })
			v.drop(entries[:min(excess, len(entries))])
		}
	}
}

func (v *Inventory) drop(entries []*Entry) {
	for _, e := range entries {
		if delete(v.entries, e.Host); e.stored {
			v.changed[e.Host] = struct{}{}
		} else {
			delete(v.changed, e.Host)
		}
		v.visitors -= len(e.Visitors)
		v.Dropped++
	}
}

// Within returns the entries that a destination covers, or all for "". They change with the inventory.
func (v *Inventory) Within(target string) (entries []*Entry) {
	addresses := policy.RangeOf(target)
	suffix, wild := strings.CutPrefix(target, "*")
	if target != "" && !wild && !strings.Contains(target, "/") {
		if e := v.entries[target]; e != nil {
			return []*Entry{e}
		}
		return nil
	}
	for _, e := range v.entries {
		if target == "" || wild && !e.addr.IsValid() && strings.HasSuffix(e.Host, suffix) || addresses.Contains(e.addr) {
			entries = append(entries, e)
		}
	}
	return entries
}

// Users returns the sandboxes that were let through to a destination within Memory, as far as it was first used
// by the time since, and for each whether that counts as reliance. Whoever uses a domain counts for its wildcard too.
func (v *Inventory) Users(target string, since, now time.Time) map[string]bool {
	users, entries := map[string]bool{}, v.Within(target)
	if domain, wild := strings.CutPrefix(target, "*."); wild {
		entries = append(entries, v.Within(domain)...)
	}
	for _, e := range entries {
		for i := range e.Visitors {
			if u := &e.Visitors[i]; !e.FirstUse.After(since) && now.Sub(u.LastUse) < Memory {
				users[u.Sandbox] = users[u.Sandbox] || u.LastUse.After(u.Discounted)
			}
		}
	}
	return users
}

// Discount keeps the use that has led to a block from protecting the destination the next time.
func (v *Inventory) Discount(target, sandbox string, until time.Time) {
	for _, e := range v.Within(target) {
		if i := slices.IndexFunc(e.Visitors, func(u Visitor) bool { return u.Sandbox == sandbox }); i >= 0 {
			e.Visitors[i].Discounted, v.changed[e.Host] = until, struct{}{}
		}
	}
}

// Share returns one sandbox's traffic, or that of all for "". It is nil for one that is not among the visitors.
func (e *Entry) Share(sandbox string) *Traffic {
	if sandbox == "" {
		return &e.Traffic
	}
	for i := range e.Visitors {
		if e.Visitors[i].Sandbox == sandbox {
			return &e.Visitors[i].Traffic
		}
	}
	return nil
}
