package swarm

import (
	"fmt"
	"maps"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// A scan has scanSize different targets, of which one sandbox counts for scanShare: it takes three.
// Copies that all run into the same denials add nothing to each other.
const (
	scanSize  = 24
	scanShare = scanSize / 3
)

// scanKey is a host and a port. Of what a scan holds fixed, the other is zero.
type scanKey struct {
	group string // for a scan of peers
	host  string
	port  uint16
}

type scan struct {
	track
	targets []scanKey
	shares  map[string]int // by sandbox
}

func (d *Detector) probe(m *member, c *inventory.Contact, group string) (found []Finding) {
	if c.Kind != event.NetConnect || c.Verdict != event.Deny {
		return nil
	}
	report := func(sandboxes []string, host, what string) {
		found = append(found, Finding{event.Finding{
			Rule: SpreadScan, Severity: event.High, Attack: "T1046", Heuristic: true, Host: host, Peer: group != "",
			Message: fmt.Sprintf("%d sandboxes together tried %s", len(sandboxes), what),
		}, sandboxes})
	}
	if sandboxes := d.count(m, c, scanKey{group: group, host: c.Host}); sandboxes != nil {
		report(sandboxes, c.Host, fmt.Sprintf("%d ports of %s", scanSize, c.Host))
	}
	if !c.Peer && !policy.RangeOf(c.Host).IsValid() {
		return found
	}
	if sandboxes := d.count(m, c, scanKey{group: group, port: c.Port}); sandboxes != nil {
		report(sandboxes, "", fmt.Sprintf("port %d of %d addresses, the last %s", c.Port, scanSize, c.Host))
	}
	return found
}

// count returns the sandboxes of a scan that this contact completes.
func (d *Detector) count(m *member, c *inventory.Contact, key scanKey) []string {
	s := d.scans[key]
	if s == nil || s.over(c.Time) {
		delete(d.scans, key)
		t, ok := open(&m.openedScans, len(d.scans), c.Time)
		if !ok {
			return nil
		}
		s = &scan{track: t, shares: map[string]int{}}
		d.scans[key] = s
	}
	target := scanKey{host: c.Host, port: c.Port}
	if len(s.targets) >= scanSize || s.shares[m.id] >= scanShare || slices.Contains(s.targets, target) {
		return nil
	}
	s.shares[m.id]++
	if s.targets = append(s.targets, target); len(s.targets) < scanSize {
		return nil
	}
	return slices.Sorted(maps.Keys(s.shares))
}
