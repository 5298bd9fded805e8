package policies

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// maxReason bounds what is kept of a warden's refusal.
const maxReason = 4096

// answer is what a sandbox has last said to its order.
type answer struct {
	Versions []string  `json:"versions,omitempty"`
	Reason   string    `json:"reason,omitempty"`
	Isolated bool      `json:"isolated,omitempty"`
	Time     time.Time `json:"time"`

	attempt uint32
}

var answerTable = db.NewTable[answer]("policy-answers") // by sandbox

// answers holds those of every sandbox on record.
type answers struct {
	mu      sync.Mutex
	all     map[string]answer
	unsaved map[string]bool
}

func (a *answers) load(tx *db.Tx) error {
	a.all, a.unsaved = map[string]answer{}, map[string]bool{}
	return answerTable.Scan(tx, "", func(id string, value *answer) error {
		a.all[id] = *value
		return nil
	})
}

func (a *answers) get(id string) answer {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.all[id]
}

func (a *answers) edit(id string, change func(*answer)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	value := a.all[id]
	change(&value)
	a.all[id], a.unsaved[id] = value, true
}

// save may lose an answer with its transaction. A sandbox that runs gives it again when it reconnects.
func (a *answers) save(tx *db.Tx) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	for id := range a.unsaved {
		if err := answerTable.Put(tx, id, new(a.all[id])); err != nil {
			return err
		}
	}
	clear(a.unsaved)
	return nil
}

func (a *answers) remove(tx *db.Tx, b *fleet.Box) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.all, b.ID)
	delete(a.unsaved, b.ID)
	return answerTable.Delete(tx, b.ID)
}

func (s *Service) answered(b *fleet.Box, order *zaribav1.Order, response *zaribav1.ObeyResponse) {
	reason := response.GetRefused()
	s.answers.edit(b.ID, func(a *answer) {
		a.Versions, a.Time = central.Read(order.GetPolicy()).Versions(), time.Now()
		a.Reason, a.Isolated = plain.Valid(reason[:min(len(reason), maxReason)]), response.GetIsolated()
	})
}

// watch asks a sandbox that fell short again once its own policy has been replaced, which may have mended that.
func (s *Service) watch(b *fleet.Box, events []*event.Event) {
	replaced := slices.ContainsFunc(events, func(e *event.Event) bool {
		return e.Policy != nil && e.Verdict == event.Allow && e.Policy.File != "" && !strings.HasPrefix(e.Policy.File, "hub:")
	})
	if replaced && s.answers.get(b.ID).Reason != "" {
		s.answers.edit(b.ID, func(a *answer) { a.attempt++ })
		s.topic.Send([]*fleet.Box{b})
	}
}

func (s *Service) status(b *fleet.Box) *zaribav1.PolicyStatus {
	a := s.answers.get(b.ID)
	status := &zaribav1.PolicyStatus{Sandbox: b.ID, Name: b.Name(), Wanted: a.Versions, Acknowledged: a.Versions, Reason: a.Reason}
	if !a.Time.IsZero() {
		status.Answered = timestamppb.New(a.Time)
	}
	if b.Live() {
		status.Wanted = central.Read(s.order(b).GetPolicy()).Versions()
	}
	switch {
	case a.Time.IsZero() && !b.Live():
	case a.Time.IsZero() || !slices.Equal(status.Wanted, a.Versions):
		status.State = zaribav1.PolicyState_POLICY_STATE_WAITING
	case a.Isolated:
		status.State = zaribav1.PolicyState_POLICY_STATE_ISOLATED
	case a.Reason != "":
		status.State = zaribav1.PolicyState_POLICY_STATE_PARTIAL
	default:
		status.State = zaribav1.PolicyState_POLICY_STATE_APPLIED
	}
	return status
}

func count(rollout *zaribav1.PolicyRollout, state zaribav1.PolicyState) {
	switch state {
	case zaribav1.PolicyState_POLICY_STATE_APPLIED:
		rollout.Applied++
	case zaribav1.PolicyState_POLICY_STATE_PARTIAL:
		rollout.Partial++
	case zaribav1.PolicyState_POLICY_STATE_ISOLATED:
		rollout.Isolated++
	default:
		rollout.Waiting++
	}
}

// ListPolicyStatus implements PolicyService.
func (s *Service) ListPolicyStatus(ctx context.Context, r *zaribav1.ListPolicyStatusRequest) (*zaribav1.ListPolicyStatusResponse, error) {
	tenant, response := access.From(ctx).Tenant, new(zaribav1.ListPolicyStatusResponse)
	var boxes []*fleet.Box
	if r.GetSandbox() == "" {
		boxes = slices.DeleteFunc(s.fleet.Select(tenant, nil), func(b *fleet.Box) bool { return !b.Live() })
	} else if b, err := s.fleet.Find(tenant, r.GetSandbox()); err != nil {
		return nil, err
	} else {
		boxes = append(boxes, b)
	}
	for _, b := range boxes {
		if b.Matches(r.GetSelector()) && (r.GetPolicy() == "" || s.isFor(b, r.GetPolicy())) {
			response.Sandboxes = append(response.Sandboxes, s.status(b))
		}
	}
	return response, nil
}
