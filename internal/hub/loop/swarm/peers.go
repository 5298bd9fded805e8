package swarm

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/publicsuffix"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// A sandbox differs from at least minPeers others, nine in ten of which keep to the rest,
	// if it alone turns to oddDomains, or sends oddBytes and oddFactor times as much as they do.
	minPeers   = 7
	oddDomains = 3
	oddBytes   = 64 << 20
	oddFactor  = 20

	maxDomains = 64 // that are kept of a sandbox
	maxEnded   = 32 // sandboxes of a job stay as peers
)

// job holds sandboxes that are meant to do the same.
type job struct {
	first, last time.Time
	members     []*member
	running     int
	visitors    map[string]int // by domain
	unsettled   bool           // it may have an outlier that has not been looked for
}

type member struct {
	id             string
	job            *job
	started, ended time.Time
	domains        map[string]time.Time // when it first turned to each
	sent           uint64
	sentMuch       time.Time // when that reached oddBytes
	reported       bool

	openedHosts, openedScans int
}

// Join makes a sandbox known, as a peer of the others with that job. It may be repeated, and with another job.
func (d *Detector) Join(sandbox, jobName string, started time.Time) {
	j := d.jobs[jobName]
	if m := d.members[sandbox]; m != nil && m.job == j {
		return
	}
	if d.Leave(sandbox, started); j == nil {
		j = &job{first: started, visitors: map[string]int{}}
		d.jobs[jobName] = j
	} else if started.Before(j.first) {
		j.first = started
	}
	m := &member{id: sandbox, job: j, started: started, domains: map[string]time.Time{}}
	d.members[sandbox], j.members, j.running, j.unsettled = m, append(j.members, m), j.running+1, true
}

// Leave says that a sandbox has ended.
func (d *Detector) Leave(sandbox string, at time.Time) {
	m := d.members[sandbox]
	if m == nil {
		return
	}
	delete(d.members, sandbox)
	j := m.job
	m.ended, j.last, j.running = at, at, j.running-1
	if len(j.members)-j.running > maxEnded {
		i := slices.IndexFunc(j.members, func(m *member) bool { return !m.ended.IsZero() })
		for domain := range j.members[i].domains { // one that was shared stays so
			if j.visitors[domain] == 1 || len(j.visitors) > maxEnded*maxDomains+j.running*maxDomains {
				delete(j.visitors, domain)
			}
		}
		j.members = slices.Delete(j.members, i, i+1)
	}
}

func (d *Detector) forgetJobs() {
	if len(d.jobs) <= maxJobs {
		return
	}
	idle := slices.DeleteFunc(slices.Collect(maps.Keys(d.jobs)), func(name string) bool { return d.jobs[name].running > 0 })
	slices.SortFunc(idle, func(a, b string) int { return d.jobs[b].last.Compare(d.jobs[a].last) })
	for _, name := range idle[min(len(idle), maxJobs):] {
		delete(d.jobs, name)
	}
}

func (m *member) observe(c *inventory.Contact) {
	switch {
	case c.Kind == event.NetSend:
		if m.sent += min(c.Sent, math.MaxUint64-m.sent); m.sent >= oddBytes {
			m.sentMuch, m.job.unsettled = cmp.Or(m.sentMuch, c.Time), true
		}
	case (c.Kind == event.DNSQuery || c.Kind == event.NetConnect) && len(m.domains) < maxDomains:
		domain, err := publicsuffix.EffectiveTLDPlusOne(c.Host)
		if err != nil || policy.RangeOf(c.Host).IsValid() {
			domain = c.Host
		}
		if _, known := m.domains[domain]; !known {
			m.domains[domain], m.job.unsettled = c.Time, true
			m.job.visitors[domain]++
		}
	}
}

// own returns the domains that no peer has turned to, the earliest first.
func (m *member) own() (domains []string) {
	for domain := range m.domains {
		if m.job.visitors[domain] == 1 {
			domains = append(domains, domain)
		}
	}
	slices.SortFunc(domains, func(a, b string) int { return cmp.Or(m.domains[a].Compare(m.domains[b]), strings.Compare(a, b)) })
	return domains
}

// outliers gives the peers time to follow: the copy that is ahead is first at everything.
func (j *job) outliers(now time.Time, settle time.Duration) (found []Finding) {
	if !j.unsettled || len(j.members) <= minPeers {
		return nil
	}
	j.unsettled = false
	own := make(map[*member][]string, len(j.members))
	for _, m := range j.members {
		own[m] = m.own()
	}
	// differs returns how many peers have come as far as m had at that time, if few of them are odd too.
	differs := func(m *member, at time.Time, odd func(*member) bool) (peers int) {
		alike := 0
		for _, peer := range j.members {
			if peer != m && (!peer.ended.IsZero() || now.Sub(peer.started) >= at.Sub(m.started)+settle) {
				if peers++; odd(peer) {
					alike++
				}
			}
			if alike*10 > len(j.members) {
				break
			}
		}
		if now.Sub(at) < settle || peers < minPeers || alike*10 > peers {
			j.unsettled = j.unsettled || j.running > 0 || now.Sub(at) < settle
			return 0
		}
		return peers
	}
	report := func(m *member, attack, format string, args ...any) {
		m.reported = true
		found = append(found, Finding{event.Finding{Rule: Outlier, Severity: event.Medium, Attack: attack, Heuristic: true, Message: fmt.Sprintf(format, args...)}, []string{m.id}})
	}
	for _, m := range j.members {
		if domains := own[m]; len(domains) >= oddDomains && !m.reported {
			if peers := differs(m, m.domains[domains[oddDomains-1]], func(peer *member) bool { return len(own[peer]) > 0 }); peers > 0 {
				report(m, "T1071", "sandbox %s turned to %d domains that none of its %d peers did, first to %s", m.id, len(domains), peers, strings.Join(domains[:oddDomains], ", "))
			}
		}
		if m.sent >= oddBytes && !m.reported {
			if peers := differs(m, m.sentMuch, func(peer *member) bool { return peer.sent > m.sent/oddFactor }); peers > 0 {
				report(m, "T1048", "sandbox %s has sent %d MiB, over %d times as much as most of its %d peers", m.id, m.sent>>20, oddFactor, peers)
			}
		}
	}
	return found
}
