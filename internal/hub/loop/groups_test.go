package loop

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/swarm"
	"github.com/zariba-sandbox/zariba/internal/peer"
)

const answerAll = "warm_up: 1s\nresponses: [{severity: info, do: block}, {severity: info, do: isolate}]\n"

func (s *scene) member(id, group string) {
	s.sandbox(id, fakeBox{map[string]string{peer.GroupLabel: group, peer.ServiceLabel: "agent"}}).group = group
}

func dial(host string, port int, member, inScope bool) *event.Event {
	e := &event.Event{Kind: event.NetConnect, Verdict: event.Deny, InScope: inScope, Net: &event.Net{Conn: 1, Protocol: "tcp", Host: host, Port: uint16(port)}}
	if member {
		e.Net.Member = &event.Member{Service: host}
	}
	return e
}

func (s *scene) rules() (rules []string) {
	s.tick(s.now.Add(time.Minute), true)
	for _, f := range s.findings.All() {
		rules = append(rules, f.Rule)
	}
	return slices.Compact(slices.Sorted(slices.Values(rules)))
}

func (s *scene) wantNoResponse() {
	s.Helper()
	if len(s.Blocks)+len(s.Proposals)+len(s.Restraints)+len(s.due.audit) > 0 {
		s.Errorf("the fleet has responded: %+v", s.due.audit)
	}
}

func TestCopiesThatScanTheirOwnTargetsRaiseNothing(t *testing.T) {
	for name, c := range map[string]struct {
		host            string
		member, inScope bool
		want            []string
	}{
		"a peer in scope":          {"web", true, true, nil},
		"a peer":                   {"web", true, false, nil},
		"an address of the group":  {"198.18.1.77", false, false, nil},
		"a host in scope":          {"lab.test", false, true, nil},
		"a host outside the scope": {"lab.test", false, false, []string{swarm.NewDestination, swarm.SpreadScan}},
		"a host called as a peer":  {"web", false, false, []string{swarm.NewDestination, swarm.SpreadScan}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t, answerAll)
			for i := range 20 {
				id := fmt.Sprint("agent", i)
				s.member(id, fmt.Sprint("range", i))
				if c.member {
					s.log(id, &event.Event{Kind: event.DNSQuery, Verdict: event.Allow, DNS: &event.DNS{Name: "alias", Type: "A", Member: c.host}})
				}
				for port := range 10 {
					s.log(id, dial(c.host, 1+10*i+port, c.member, c.inScope))
				}
			}
			if got := s.rules(); !slices.Equal(got, c.want) {
				t.Errorf("raised %q, want %q", got, c.want)
			} else if got == nil {
				s.wantNoResponse()
			} else {
				s.wantBlocked(c.host)
			}
			var hosts []string
			_ = s.inventory.Save(func(host string, _ *inventory.Entry) error { hosts = append(hosts, host); return nil })
			if listed := len(hosts) > 0; listed == (c.member || c.host == "198.18.1.77") {
				t.Errorf("the inventory has %q", hosts)
			}
		})
	}
}

func TestMembersThatShareAScanOfAPeerAreNoticedButItIsNotBlocked(t *testing.T) {
	for _, inScope := range []bool{true, false} {
		s := newScene(t, answerAll)
		s.member("other", "beside")
		for i := range 24 {
			s.member(fmt.Sprint(i/8), "range")
			s.log(fmt.Sprint(i/8), dial("db", 1+i, true, inScope))
		}
		if s.wantBlocked(); inScope {
			s.wantNoResponse()
		} else if got := slices.Sorted(maps.Keys(s.Restraints)); !slices.Equal(got, []string{"0", "1", "2"}) || len(s.Proposals) > 0 {
			t.Errorf("isolated %q, and proposed %v", got, s.Proposals)
		}
	}
}

func TestExpectedFindingsAndThoseAboutPeers(t *testing.T) {
	s := newScene(t, answerAll)
	raise := func(sandbox string, f event.Finding) {
		f.Rule, f.Severity = "port-scan", event.High
		s.log(sandbox, &event.Event{Kind: event.FindingRaised, Finding: &f})
	}
	raise("a", event.Finding{Host: "lab.test", Expected: true})
	raise("a", event.Finding{Host: "web", Expected: true, Peer: true})
	if s.wantNoResponse(); len(s.findings.All()) != 2 {
		t.Errorf("the hub keeps %v", s.findings.All())
	}
	raise("b", event.Finding{Host: "web", Peer: true})
	raise("c", event.Finding{Host: "198.18.1.2"})
	if s.wantBlocked(); len(s.Proposals) > 0 || len(s.Restraints) != 2 {
		t.Errorf("%+v", s.ledger)
	}
	raise("d", event.Finding{Host: "lab.test"})
	s.wantBlocked("lab.test")
}
