package cases

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/approval"
	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestOnlyAWardenWithAnOpenQuestionIsAsked(t *testing.T) {
	o := &openQuestions{ids: map[string][]string{}, dirty: map[string]bool{}}
	step := func(id string, state event.ApprovalState, want ...string) {
		t.Helper()
		o.observe("a", []*event.Event{{Kind: event.ApprovalStep, Approval: &event.Approval{ID: id, State: state}}})
		if got := o.sandboxes(); !slices.Equal(got, want) {
			t.Fatalf("after %s is %s: %q", id, state, got)
		}
	}
	step("a-1", event.Asked, "a")
	step("a-2", event.Asked, "a")
	step("a-1", event.Approved, "a")
	step("a-1", event.Approved, "a") // an answer that holds for the run is logged again
	step("a-2", event.Expired)
	for i := range 1000 {
		step(fmt.Sprint(i, strings.Repeat("x", i)), event.Asked, "a")
	}
	if ids := o.ids["a"]; len(ids) != approval.MaxWaiting || len(ids[0]) > 2*maxIDBytes {
		t.Errorf("it keeps %d, such as %q", len(ids), ids[0])
	}
	if o.observe("a", []*event.Event{{Kind: event.SandboxEnd}}); len(o.ids) > 0 {
		t.Error("a question outlives its sandbox")
	}
}

func TestAWardenListsOnlyItsOwnQuestionsAndLittleOfThem(t *testing.T) {
	long := strings.Repeat("é", 1<<16)
	own := &zaribav1.Approval{Id: "a-7", What: "GET /", Detail: long, Command: slices.Repeat([]string{long}, 100)}
	got := questionsOf("a", "agent", append([]*zaribav1.Approval{{Id: "b-1"}, {Id: "a-b-1"}, {Id: "a-"}, {}}, slices.Repeat([]*zaribav1.Approval{own}, 100)...))
	if len(got) != approval.MaxWaiting-4 {
		t.Fatalf("got %d", len(got))
	}
	if a := got[0].GetApproval(); a.GetId() != "a-7" || a.GetWhat() != "GET /" || len(a.GetCommand()) != 2 || !strings.HasSuffix(a.GetDetail(), "é…") {
		t.Errorf("got %.200v", a)
	}
}

func TestATenantUsesUpOnlyItsOwnShare(t *testing.T) {
	s, nothing := newShare("downloads", 1), func() error { return nil }
	err := s.within("a", func() error {
		if err := s.within("a", nothing); connect.CodeOf(err) != connect.CodeResourceExhausted {
			t.Errorf("got %v", err)
		}
		return s.within("b", nothing)
	})
	if err != nil || s.within("a", nothing) != nil || len(s.used) > 0 {
		t.Errorf("%v, with %v in use", err, s.used)
	}
}
