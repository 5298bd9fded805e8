package peer

import (
	"fmt"
	"math/big"
	"slices"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Scopes knows which members each member is meant to test. A test reaches beyond its tester: a shell
// starts in the target, and the next target is scanned from there. It is safe for concurrent use.
type Scopes struct {
	m *Membership

	mu      sync.Mutex
	unknown []string                           // the members that had not started when last looked for
	targets map[string]map[string]policy.Ports // by tester; a scope never changes
	strays  map[string]*big.Int                // by member, a bit for each port
}

// ShareScope tells the other members of the sandbox's scope. It comes before the workload starts.
func (m *Membership) ShareScope(scope policy.Scope) (*Scopes, error) {
	s := &Scopes{m: m, targets: map[string]map[string]policy.Ports{}, strays: map[string]*big.Int{}}
	for _, member := range m.Members {
		s.unknown = append(s.unknown, member.Service)
	}
	if err := m.writeScope(scope.Within(m.Peers(), Subnet)); err != nil {
		return nil, fmt.Errorf("joining the group %s: %w", m.Group, err)
	}
	return s, nil
}

// some reports whether test holds for the targets of any tester.
func (s *Scopes) some(test func(tester string, targets map[string]policy.Ports) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unknown = slices.DeleteFunc(s.unknown, func(service string) bool {
		targets, err := s.m.readScope(service)
		if err == nil && len(targets) > 0 {
			s.targets[service] = targets
		}
		return err == nil
	})
	for tester, targets := range s.targets {
		if test(tester, targets) {
			return true
		}
	}
	return false
}

func within(tester string, targets map[string]policy.Ports, service string) bool {
	_, targeted := targets[service]
	return targeted || service == tester
}

// Covers reports whether a flow to a port of to lies within one scope: each end is its tester, or a target.
// For an address that is no member's, to is policy.AnyPeer.
func (s *Scopes) Covers(from, to string, port uint16) bool {
	return s.some(func(tester string, targets map[string]policy.Ports) bool {
		return within(tester, targets, from) && within(tester, targets, to) && (to == tester || targets[to].Has(port))
	})
}

// Joins is Covers for whichever port, and in either direction.
func (s *Scopes) Joins(a, b string) bool {
	return s.some(func(tester string, targets map[string]policy.Ports) bool {
		return within(tester, targets, a) && within(tester, targets, b)
	})
}

// Stray notes that the sandbox has reached a port of a member that no scope covers. The far port of a socket
// does not tell who has dialled, so only this sets such a flow apart from a target's call back.
func (s *Scopes) Stray(to string, port uint16) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.strays[to] == nil {
		s.strays[to] = new(big.Int)
	}
	s.strays[to].SetBit(s.strays[to], int(port), 1)
}

// Strayed reports whether Stray has noted that port.
func (s *Scopes) Strayed(to string, port uint16) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.strays[to] != nil && s.strays[to].Bit(int(port)) == 1
}

// Encloses reports whether the sandbox is a target of a scope that also has each member that it can reach.
func (s *Scopes) Encloses(all []*policy.Peer, reaches func(*policy.Peer) bool) bool {
	return s.some(func(tester string, targets map[string]policy.Ports) bool {
		_, targeted := targets[s.m.Service]
		return targeted && tester != s.m.Service &&
			!slices.ContainsFunc(all, func(p *policy.Peer) bool { return !within(tester, targets, p.Service) && reaches(p) })
	})
}
