package events

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet/fleettest"
)

func start(h *fleettest.Hub) (s *Service) {
	h.Start(func() func(context.Context) error {
		var err error
		s, err = Open(h.Fleet, nil)
		h.Must(err)
		return nil
	})
	return s
}

func TestSearchAndAggregateStayInTheTenantAcrossARestart(t *testing.T) {
	h := fleettest.New(t)
	start(h)
	// The clock of this one's node is a day ahead.
	ahead := time.Now().Add(24 * time.Hour).Truncate(time.Minute)
	a := h.Sandbox("acme", "a").Add(fleettest.Opens(2)...).Add(&event.Event{Kind: event.Gap, Time: ahead})
	b := h.Sandbox("acme", "b").Add(fleettest.Finding("x")).End()
	foreign := h.Sandbox("other", "c").Add(fleettest.Opens(9)...)
	s := start(h)
	search := func(query *zaribav1.EventQuery) string {
		t.Helper()
		var got []string
		for token := ""; got == nil || token != ""; {
			page, err := s.SearchEvents(h.As("acme"), &zaribav1.SearchEventsRequest{Query: query, NewestFirst: true, PageSize: 1, PageToken: token})
			if err != nil {
				return connect.CodeOf(err).String()
			}
			_, err = proto.Marshal(page)
			h.Must(err)
			for _, e := range page.GetEvents() {
				got = append(got, fmt.Sprint(page.GetOrigins()[0].GetName(), e.GetSeq()))
			}
			if got, token = append(got, page.GetTrouble().GetUnreadable()...), page.GetNextPageToken(); got == nil {
				got = []string{}
			}
		}
		return strings.Join(got, " ")
	}
	for want, query := range map[string]*zaribav1.EventQuery{
		"a4 b3 b2 b1 a3 a2 a1": nil, "b3 b2 b1": {Selector: map[string]string{"for": "b"}}, "a3 a2": {Sandbox: "a", Where: []string{"file != null"}},
		"a4": {Since: timestamppb.New(ahead)}, "": {Selector: map[string]string{"for": "c"}},
		"not_found": {Sandbox: foreign.ID}, "invalid_argument": {Where: []string{"knd"}},
	} {
		if got := search(query); got != want {
			t.Errorf("%v gives %q, want %q", query, got, want)
		}
	}

	counts, err := s.AggregateEvents(h.As("acme"), &zaribav1.AggregateEventsRequest{GroupBy: []string{"file.path"}, Sum: "seq"})
	h.Must(err)
	if want := (&zaribav1.EventGroup{Keys: []string{counts.GetGroups()[0].GetKeys()[0]}, Count: 2, Sum: 5}); !proto.Equal(counts.GetGroups()[0], want) {
		t.Errorf("got %v", counts)
	}
	_, err = proto.Marshal(counts)
	h.Must(err)
	counts, err = s.AggregateEvents(h.As("acme"), &zaribav1.AggregateEventsRequest{Bucket: durationpb.New(time.Minute),
		Query: &zaribav1.EventQuery{Since: timestamppb.New(ahead.Add(-time.Second)), Until: timestamppb.New(ahead.Add(2 * time.Minute))}})
	if h.Must(err); fmt.Sprint(counts.GetTotal().GetCounts()) != "[0 1 0]" {
		t.Errorf("got %v", counts)
	}

	h.Must(os.Truncate(h.Fleet.Dir+"/"+b.ID+".zlog", 150), h.Fleet.Remove(h.Fleet.Get(a.ID)))
	if got := search(nil); !strings.HasPrefix(got, "the log of sandbox "+b.ID+" is not intact") {
		t.Errorf("a damaged copy gives %q", got)
	}
}

func TestOneTenantCannotTakeAllQuestionsOrAllReaders(t *testing.T) {
	h := fleettest.New(t)
	s := start(h)
	h.Sandbox("acme", "a")
	h.Sandbox("other", "b")
	ask := func(ctx context.Context) error {
		_, err := s.SearchEvents(ctx, new(zaribav1.SearchEventsRequest))
		return err
	}
	var open []*question
	for i := range maxOfTenant {
		q, err := s.limiter.admit(h.As("acme"))
		if h.Must(err); i < cap(q.share.readers) {
			done, err := q.turn()
			h.Must(err)
			defer done()
		}
		open = append(open, q)
	}
	if err := ask(h.As("acme")); connect.CodeOf(err) != connect.CodeResourceExhausted {
		t.Errorf("one more question gives %v", err)
	}
	h.Must(ask(h.As("other")), open[maxOfTenant-1].end(nil))
	// It is let in now, and waits for its turn until its caller gives up. That is no damage to a log.
	ctx, cancel := context.WithTimeout(h.As("acme"), 50*time.Millisecond)
	defer cancel()
	if err := ask(ctx); ctx.Err() == nil || err == nil {
		t.Errorf("with every reader taken it gives %v", err)
	}
}
