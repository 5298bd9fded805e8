package loop

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"
	"sync"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/findings"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/responses"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/swarm"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// The sources of findings.
const (
	fromSandbox = "sandbox"
	fromFleet   = "fleet"
	fromHub     = "hub"
)

const maxText = 1024 // bytes of a finding's text

// tenant holds all that the loop knows of one. Nothing in it refers to another's. Its methods need mu, and do no I/O.
type tenant struct {
	name string // everyone, for the ledger of all tenants

	mu sync.Mutex
	ledger
	unsaved   bool                     // the ledger has changed
	entries   []*zaribav1.Blocks_Entry // of Blocks; nil until somebody asks
	newest    time.Time                // when the last unopposed block was made
	settings  *responses.Settings
	findings  *findings.Store
	inventory *inventory.Inventory
	detector  *swarm.Detector
	live      map[string]*sandbox
	due       due
}

// due is what has been decided and is still to be carried out, once mu is released.
type due struct {
	blocks     bool
	restrained []*sandbox
	audit      []auditEntry
}

type auditEntry struct{ tenant, action, sandbox, detail string }

// box is what the loop needs of a *fleet.Box.
type box interface {
	Info() *zaribav1.Sandbox
	Name() string
	Labels() map[string]string
	RuleLabels() map[string]string
	Live() bool
}

// sandbox is one that has not ended.
type sandbox struct {
	box
	id      string
	started time.Time
	work    string // a digest of its image and command
	job     string
	group   string            // the id of its group's start
	last    *zaribav1.Finding // whose response is its next event

	// mayHaveBlocks and mayHaveLists are false while it is known to have none, and so needs no word of that.
	mayHaveBlocks, mayHaveLists bool
	enrolling                   bool     // its first order of lists is still to be made
	lists                       []string // the digests of those that it has
}

func newTenant(name string, settings *responses.Settings) *tenant {
	return &tenant{
		name: name, ledger: newLedger(), settings: settings,
		findings: findings.New(), inventory: inventory.New(), detector: swarm.New(settings.WarmUp), live: map[string]*sandbox{},
	}
}

func digest(parts ...any) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%#v", parts))
	return fmt.Sprintf("%x", sum[:6])
}

func text(s string) string { return strings.Clone(plain.Cut(s, maxText)) }

// sandbox makes b known, if it is not.
func (t *tenant) sandbox(id string, b box) *sandbox {
	s := t.live[id]
	if s == nil {
		info := b.Info()
		s = &sandbox{box: b, id: id, started: info.GetStarted().AsTime(), work: digest(info.GetImage(), info.GetCommand()), group: info.GetGroupId(), enrolling: true}
		t.live[id] = s
	}
	return s
}

// join puts s among its peers: those with the same value of the label for that, or else the same image and command.
func (t *tenant) join(s *sandbox, now time.Time) {
	job := s.work
	if value, ok := s.Labels()[t.settings.PeerLabel]; ok {
		job = "=" + value
	}
	if service, ok := s.Labels()[peer.ServiceLabel]; ok { // a web server is no peer of the agent beside it
		job += "\x00" + service
	}
	if s.job != "" && s.job != job { // a pool has handed it out
		s.started = now
	}
	s.job = job
	t.detector.Join(s.id, job, s.started)
}

func (t *tenant) observe(s *sandbox, events []*event.Event, now time.Time) {
	if first := events[0]; first.Kind == event.SandboxStart {
		info := s.Info() // which has the image only now
		s.work = digest(info.GetImage(), info.GetCommand())
	}
	t.join(s, now)
	name := s.Name()
	for _, e := range events {
		switch {
		case e.Kind == event.FindingRaised && e.Finding != nil:
			f := describe(e.Finding, fromSandbox, []string{s.id}, name, now)
			if f.Id, f.Seq = digest(s.id, e.Seq), e.Seq; e.Time.Before(now) && e.Time.Unix() > 0 {
				f.Time = stamp(e.Time)
			}
			if s.last = nil; t.findings.Get(f.Id) == nil { // a call may have stored it just before a crash
				s.last = t.raise(f, now)
			}
		case e.Kind == event.ResponseMade && e.Response != nil && policy.Action(e.Response.Action).Rank() >= 0:
			f := t.findings.Get(digest(s.id, e.Response.Finding))
			if f == nil && s.last.GetSeq() == e.Response.Finding {
				f = s.last // there was no room for it
			}
			if s.last = nil; f != nil && f.Response == "" {
				t.answered(f, strings.Clone(e.Response.Action), now)
			}
		case e.Net != nil || e.HTTP != nil || e.DNS != nil:
			if c, ok := inventory.ContactOf(e, now); ok {
				c.Sandbox, c.Name, c.Host = s.id, name, strings.Clone(c.Host)
				t.contact(s, &c, now)
			}
		}
	}
}

// contact keeps what a sandbox is meant to test from the detections, and what is within a group from all who are not.
func (t *tenant) contact(s *sandbox, c *inventory.Contact, now time.Time) {
	if c.Peer {
		if !c.InScope {
			t.raiseAll(t.detector.ObserveWithin(cmp.Or(s.group, s.id), c), now)
		}
		return
	}
	isNew := t.inventory.Add(c)
	if c.Use() && c.Time.Before(t.newest) {
		t.reconsider(c, now)
	}
	if !c.InScope {
		t.raiseAll(t.detector.Observe(c, isNew), now)
	}
}

func (t *tenant) raiseAll(found []swarm.Finding, now time.Time) {
	for _, one := range found {
		var name string
		if s := t.live[one.Sandboxes[0]]; s != nil {
			name = s.Name()
		}
		t.raise(describe(&one.Finding, fromFleet, one.Sandboxes, name, now), now)
	}
}

func describe(f *event.Finding, source string, sandboxes []string, name string, now time.Time) *zaribav1.Finding {
	severity := f.Severity
	if severity.Rank() < 0 {
		severity = event.Info
	}
	return &zaribav1.Finding{
		Id: digest(f.Rule, f.Message, sandboxes, now.UnixNano()), Time: stamp(now), Source: source, Sandboxes: sandboxes, SandboxName: name,
		Rule: strings.Clone(plain.Cut(f.Rule, 64)), Severity: strings.Clone(string(severity)), Message: text(f.Message), Host: text(f.Host), Binary: text(f.Binary),
		Attack: strings.Clone(plain.Cut(f.Attack, 16)), Heuristic: f.Heuristic, SubmittedBy: text(f.By),
		Expected: f.Expected, Peer: f.Peer || inventory.IsPeerAddress(f.Host),
	}
}

// tick lets go of what has expired or ended, and runs the detections that need no event.
func (t *tenant) tick(now time.Time, detect bool) {
	if t.expire(now) {
		t.unsaved, t.entries = true, nil
	}
	for id, s := range t.live {
		if !s.Live() {
			delete(t.live, id)
			t.inventory.End(id)
			t.detector.Leave(id, now)
		}
	}
	for id := range t.Restraints {
		if t.live[id] == nil {
			delete(t.Restraints, id)
			t.unsaved = true
		}
	}
	for id := range t.Halted {
		if t.live[id] == nil {
			delete(t.Halted, id)
			t.unsaved = true
		}
	}
	if detect {
		t.raiseAll(t.detector.Tick(now), now)
	}
}

func (t *tenant) blocksChanged() { t.unsaved, t.entries, t.due.blocks = true, nil, true }

func (t *tenant) audit(action, sandbox, detail string) {
	t.due.audit = append(t.due.audit, auditEntry{t.name, action, sandbox, detail})
}
