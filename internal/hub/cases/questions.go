package cases

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/approval"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

const (
	// askTimeout keeps suspended wardens from holding up the questions of all the others.
	askTimeout   = 3 * time.Second
	maxAsking    = 256 // wardens at once
	maxQuestions = 1000
	// A warden may be hostile, so the fleet's list keeps only this much of what it says.
	maxIDBytes   = 64
	maxTextBytes = 8 << 10
)

// questionTable holds, by a sandbox's id, the questions that its log has asked and not yet settled.
var questionTable = db.NewTable[storedQuestions]("open-questions")

type storedQuestions struct {
	IDs []string `json:"ids"`
}

// openQuestions knows which wardens are worth asking.
type openQuestions struct {
	mu    sync.Mutex
	ids   map[string][]string // by sandbox; none is empty
	dirty map[string]bool
}

func watchQuestions(f *fleet.Fleet) (*openQuestions, error) {
	o := &openQuestions{ids: map[string][]string{}, dirty: map[string]bool{}}
	f.Watch(fleet.Watcher{
		Events: func(b *fleet.Box, events []*event.Event) { o.observe(b.ID, events) },
		Save:   o.save,
		Removed: func(tx *db.Tx, b *fleet.Box) error {
			o.change(b.ID, func([]string) []string { return nil })
			return questionTable.Delete(tx, b.ID)
		},
	})
	return o, f.DB.View(func(tx *db.Tx) error {
		return questionTable.Scan(tx, "", func(sandbox string, stored *storedQuestions) error {
			o.ids[sandbox] = stored.IDs
			return nil
		})
	})
}

func (o *openQuestions) observe(sandbox string, events []*event.Event) {
	for _, e := range events {
		switch {
		case e.Kind == event.SandboxEnd:
			o.change(sandbox, func([]string) []string { return nil })
		case e.Kind == event.ApprovalStep && e.Approval != nil:
			id := strings.Clone(plain.Cut(e.Approval.ID, maxIDBytes))
			o.change(sandbox, func(ids []string) []string {
				if ids = slices.DeleteFunc(ids, func(open string) bool { return open == id }); e.Approval.State == event.Asked {
					ids = append(ids, id)
				}
				return ids[max(0, len(ids)-approval.MaxWaiting):]
			})
		}
	}
}

func (o *openQuestions) change(sandbox string, to func([]string) []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if ids := to(o.ids[sandbox]); len(ids) > 0 {
		o.ids[sandbox], o.dirty[sandbox] = ids, true
	} else if o.ids[sandbox] != nil {
		delete(o.ids, sandbox)
		o.dirty[sandbox] = true
	}
}

func (o *openQuestions) save(tx *db.Tx) (err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for sandbox := range o.dirty {
		if ids := o.ids[sandbox]; ids != nil {
			err = errors.Join(err, questionTable.Put(tx, sandbox, &storedQuestions{ids}))
		} else {
			err = errors.Join(err, questionTable.Delete(tx, sandbox))
		}
	}
	clear(o.dirty)
	return err
}

func (o *openQuestions) sandboxes() (ids []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for id := range o.ids {
		ids = append(ids, id)
	}
	slices.Sort(ids)
	return ids
}

// ListQuestions implements CaseService.
func (s *Service) ListQuestions(ctx context.Context, r *zaribav1.ListQuestionsRequest) (*zaribav1.ListQuestionsResponse, error) {
	var boxes []*fleet.Box
	for _, id := range s.open.sandboxes() {
		if b := s.fleet.Get(id); b != nil && b.Tenant == access.From(ctx).Tenant && b.Live() && b.Matches(r.GetSelector()) {
			boxes = append(boxes, b)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	found, errs, turns := make([][]*zaribav1.Question, len(boxes)), make([]error, len(boxes)), make(chan struct{}, maxAsking)
	var asking sync.WaitGroup
	for i, b := range boxes {
		turns <- struct{}{}
		asking.Go(func() {
			defer func() { <-turns }()
			var response *zaribav1.ListApprovalsResponse
			response, errs[i] = b.Warden().ListApprovals(ctx, new(zaribav1.ListApprovalsRequest))
			found[i] = questionsOf(b.ID, b.Name(), response.GetApprovals())
		})
	}
	asking.Wait()
	all := slices.Concat(found...)
	slices.SortStableFunc(all, func(a, b *zaribav1.Question) int {
		return a.GetApproval().GetAsked().AsTime().Compare(b.GetApproval().GetAsked().AsTime())
	})
	response := &zaribav1.ListQuestionsResponse{Questions: all[:min(len(all), maxQuestions)], More: uint32(max(0, len(all)-maxQuestions))}
	for i, b := range boxes {
		if errs[i] != nil && b.Live() {
			response.Silent = append(response.Silent, b.ID)
		}
	}
	return response, nil
}

// questionsOf drops a question whose id is not of this sandbox: an answer goes by the id, so it could be got for another's action.
func questionsOf(sandbox, name string, approvals []*zaribav1.Approval) (questions []*zaribav1.Question) {
	cut := func(text string) string { return strings.Clone(plain.Cut(text, maxTextBytes)) }
	for _, a := range approvals[:min(len(approvals), approval.MaxWaiting)] {
		if !approval.IsOf(a.GetId(), sandbox) {
			continue
		}
		kept := &zaribav1.Approval{
			Id: a.GetId(), What: cut(a.GetWhat()), Detail: cut(a.GetDetail()), Rule: cut(a.GetRule()), Reason: cut(a.GetReason()), Asked: a.GetAsked(), Expires: a.GetExpires(),
		}
		room := maxTextBytes
		for _, arg := range a.GetCommand() {
			if room <= 0 {
				kept.Command = append(kept.Command, "…")
				break
			}
			kept.Command, room = append(kept.Command, cut(arg)), room-len(arg)-16
		}
		questions = append(questions, &zaribav1.Question{Sandbox: sandbox, Name: name, Approval: kept})
	}
	return questions
}
