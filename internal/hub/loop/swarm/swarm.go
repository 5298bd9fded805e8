// Package swarm holds the detections that take many sandboxes to see. It does no I/O and reads no clock.
package swarm

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
)

// The rules.
const (
	NewDestination = "fleet:new-destination"
	SpreadScan     = "fleet:spread-scan"
	Outlier        = "fleet:outlier"
)

// Rules lists them.
var Rules = []string{NewDestination, SpreadScan, Outlier}

const (
	// window is how long acts count together.
	window = 10 * time.Minute
	// crowd sandboxes at one new destination make a finding.
	crowd = 5
	// maxFindings of one rule are raised in a window.
	maxFindings = 16
	// Each table follows up to maxTracks subjects, of which a sandbox opens up to maxOpened.
	maxTracks = 16384
	maxOpened = 256
	// maxJobs are remembered beside those that run.
	maxJobs = 4096
)

// Finding is about some sandboxes.
type Finding struct {
	event.Finding
	Sandboxes []string
}

// Detector watches one tenant. It is not safe for concurrent use.
type Detector struct {
	// WarmUp is how long a job has to be known before it can be said to do something new.
	WarmUp time.Duration

	members map[string]*member // those that run
	jobs    map[string]*job
	fresh   map[string]*arrivals // by host
	scans   map[scanKey]*scan
	raised  map[string][]time.Time // by rule
}

// arrivals are those at a host that the tenant has not seen before.
type arrivals struct {
	track
	sandboxes []string
}

type track struct {
	opened time.Time
	opener *int // counts the opener's tracks
}

// New returns a Detector that has seen nothing.
func New(warmUp time.Duration) *Detector {
	return &Detector{
		WarmUp: warmUp, members: map[string]*member{}, jobs: map[string]*job{},
		fresh: map[string]*arrivals{}, scans: map[scanKey]*scan{}, raised: map[string][]time.Time{},
	}
}

// Observe takes a contact of a sandbox that has joined. IsNew says that the tenant has not seen its host before.
func (d *Detector) Observe(c *inventory.Contact, isNew bool) (found []Finding) {
	m := d.members[c.Sandbox]
	if m == nil {
		return nil
	}
	m.observe(c)
	if c.Verdict == "" {
		return nil
	}
	return d.limited(append(d.arrive(m, c, isNew), d.probe(m, c, "")...), c.Time)
}

// ObserveWithin takes a contact of a sandbox with a peer. It counts only with those of the same group.
func (d *Detector) ObserveWithin(group string, c *inventory.Contact) []Finding {
	m := d.members[c.Sandbox]
	if m == nil {
		return nil
	}
	return d.limited(d.probe(m, c, group), c.Time)
}

func open(count *int, tracks int, at time.Time) (track, bool) {
	if *count >= maxOpened || tracks >= maxTracks {
		return track{}, false
	}
	*count++
	return track{at, count}, true
}

// over ends the track if its window has passed.
func (t *track) over(now time.Time) bool {
	if now.Sub(t.opened) <= window {
		return false
	}
	*t.opener--
	return true
}

// arrive counts a sandbox only if its job was known before the host appeared: whatever a new job does is new.
func (d *Detector) arrive(m *member, c *inventory.Contact, isNew bool) []Finding {
	if isNew && d.fresh[c.Host] == nil {
		if t, ok := open(&m.openedHosts, len(d.fresh), c.Time); ok {
			d.fresh[c.Host] = &arrivals{track: t}
		}
	}
	a := d.fresh[c.Host]
	if a == nil || len(a.sandboxes) >= crowd || c.Time.Sub(a.opened) > window || a.opened.Sub(m.job.first) < d.WarmUp || slices.Contains(a.sandboxes, m.id) {
		return nil
	}
	if a.sandboxes = append(a.sandboxes, m.id); len(a.sandboxes) < crowd {
		return nil
	}
	return []Finding{{event.Finding{
		Rule: NewDestination, Severity: event.Medium, Attack: "T1071", Heuristic: true, Host: c.Host,
		Message: fmt.Sprintf("%d sandboxes turned to %s within %v, and none had before", crowd, c.Host, max(time.Second, c.Time.Sub(a.opened).Round(time.Second))),
	}, a.sandboxes}}
}

// Tick forgets what is old, and compares each sandbox with its peers. Call it every few seconds.
func (d *Detector) Tick(now time.Time) (found []Finding) {
	maps.DeleteFunc(d.fresh, func(_ string, a *arrivals) bool { return a.over(now) })
	maps.DeleteFunc(d.scans, func(_ scanKey, s *scan) bool { return s.over(now) })
	d.forgetJobs()
	for _, j := range d.jobs {
		found = append(found, j.outliers(now, d.WarmUp/5)...)
	}
	return d.limited(found, now)
}

func (d *Detector) limited(found []Finding, now time.Time) []Finding {
	return slices.DeleteFunc(found, func(f Finding) bool {
		recent := slices.DeleteFunc(d.raised[f.Rule], func(at time.Time) bool { return now.Sub(at) > window })
		full := len(recent) >= maxFindings
		if d.raised[f.Rule] = recent; !full {
			d.raised[f.Rule] = append(recent, now)
		}
		return full
	})
}
