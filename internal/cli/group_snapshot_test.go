package cli

import (
	"context"
	"testing"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// staleMember is listed as running, whatever has become of it since.
type staleMember struct {
	target
	wardenClient
	id           string
	held, frozen bool
}

func (m *staleMember) row() listing {
	return listing{Record: &state.Record{ID: m.id}, State: "running"}
}

func (m *staleMember) call(ctx context.Context, call func(context.Context, wardenClient) error) error {
	return call(ctx, m)
}

func (m *staleMember) Pause(context.Context, *zaribav1.PauseRequest) (*zaribav1.PauseResponse, error) {
	response := &zaribav1.PauseResponse{Already: m.held}
	m.held = true
	return response, nil
}

func (m *staleMember) Resume(_ context.Context, r *zaribav1.ResumeRequest) (*zaribav1.ResumeResponse, error) {
	m.held, m.frozen = false, m.frozen && r.GetKeepFrozen()
	return new(zaribav1.ResumeResponse), nil
}

func TestAGroupsPauseUndoesOnlyItself(t *testing.T) {
	runs, paused, freezes := &staleMember{id: "runs"}, &staleMember{id: "paused", held: true}, &staleMember{id: "freezes"}
	resume, err := pauseGroup(t.Context(), func() ([]target, error) { return []target{runs, paused, freezes}, nil })
	if err != nil || !runs.held || !freezes.held {
		t.Fatal(err, runs, freezes)
	}
	freezes.frozen = true
	if err := resume(); err != nil || runs.held || !paused.held || freezes.held || !freezes.frozen {
		t.Error(err, runs, paused, freezes)
	}
}
