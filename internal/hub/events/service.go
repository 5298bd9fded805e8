package events

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/exports"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/query"
	"github.com/zariba-sandbox/zariba/internal/search"
	"github.com/zariba-sandbox/zariba/internal/story"
)

const (
	defaultPage = 100
	maxPage     = 1000
	maxGroups   = 10_000
	// maxGroupBytes bounds the memory of one question's groups, and so its answer.
	maxGroupBytes = 32 << 20
	// After answerTime a question gets a short page or a partial count. After overTime more, it fails.
	answerTime  = 5 * time.Second
	patientTime = 10 * time.Minute
	overTime    = 55 * time.Second
	// A message of a stream is sent when it has streamBytes. A quiet stream has one each heartbeat.
	streamBytes = 256 << 10
	heartbeat   = 15 * time.Second
	// followPause is the least time between two looks for news.
	followPause  = 100 * time.Millisecond
	maxTextBytes = 2048
)

// Service implements EventService.
type Service struct {
	fleet   *fleet.Fleet
	exports *exports.Exports
	catalog *catalog
	limiter *limiter
	cache   search.Cache
}

// Open must be called before the fleet runs.
func Open(f *fleet.Fleet, x *exports.Exports) (*Service, error) {
	c, err := openCatalog(f)
	return &Service{fleet: f, exports: x, catalog: c, limiter: newLimiter()}, err
}

func invalid(err error) error {
	if fault, ok := errors.AsType[*query.Error](err); ok && fault.Hint() != "" {
		err = fmt.Errorf("%w (%s)", err, fault.Hint())
	}
	return connect.NewError(connect.CodeInvalidArgument, err)
}

// asked is a query that has been checked.
type asked struct {
	*question
	*search.Query
	logs func() []*search.Log
}

// answer lets a question in, and calls f for it.
func (s *Service) answer(ctx context.Context, r *zaribav1.EventQuery, f func(asked) error) (err error) {
	var a asked
	if a.question, err = s.limiter.admit(ctx); err != nil {
		return err
	}
	defer func() { err = a.end(err) }()
	var bounds [2]time.Time
	for i, t := range []*timestamppb.Timestamp{r.GetSince(), r.GetUntil()} {
		if t != nil {
			if bounds[i] = t.AsTime(); !t.IsValid() {
				return invalid(t.CheckValid())
			}
		}
	}
	if a.Query, err = search.NewQuery(r.GetWhere(), bounds[0], bounds[1]); err != nil {
		return invalid(err)
	}
	boxes := func() []*fleet.Box { return s.fleet.Select(a.tenant, r.GetSelector()) }
	if r.GetSandbox() != "" {
		b, err := s.fleet.Lookup(ctx, r.GetSandbox())
		if err != nil {
			return err
		} else if len(r.GetSelector()) > 0 {
			return invalid(errors.New("give either a sandbox or a selector"))
		}
		boxes = func() []*fleet.Box { return []*fleet.Box{b} }
	}
	a.logs = func() (logs []*search.Log) {
		for _, b := range boxes() {
			logs = append(logs, s.catalog.log(b, a.question))
		}
		return logs
	}
	return f(a)
}

func (a asked) trouble() *zaribav1.EventTrouble {
	t := a.Trouble
	if t.Undecided == 0 && t.UnreadableLogs == 0 {
		return nil
	}
	told := &zaribav1.EventTrouble{Undecided: t.Undecided, UnreadableLogs: t.UnreadableLogs}
	if t.FirstFailure != nil {
		told.FirstFailure = plain.Cut(t.FirstFailure.Error(), maxTextBytes)
	}
	for _, err := range t.Unreadable {
		told.Unreadable = append(told.Unreadable, plain.Cut(err.Error(), maxTextBytes))
	}
	return told
}

// batch is the events of one message.
type batch struct {
	events  []*zaribav1.FoundEvent
	origins []*zaribav1.EventOrigin
	bytes   int
}

func (b *batch) add(f search.Found) (*zaribav1.FoundEvent, error) {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(f.Event); err != nil {
		return nil, err
	}
	e, o := f.Event, f.Origin
	added := &zaribav1.FoundEvent{
		Json: strings.TrimSuffix(text.String(), "\n"), Sandbox: o.ID, Seq: e.Seq, Time: timestamppb.New(e.Time),
		Kind: strings.Clone(plain.Valid(string(e.Kind))), Verdict: strings.Clone(plain.Valid(string(e.Verdict))),
	}
	b.events, b.bytes = append(b.events, added), b.bytes+text.Len()
	if !slices.ContainsFunc(b.origins, func(known *zaribav1.EventOrigin) bool { return known.GetId() == o.ID }) {
		b.origins = append(b.origins, &zaribav1.EventOrigin{Id: o.ID, Name: o.Name, Tenant: o.Tenant, Labels: o.Labels})
	}
	return added, nil
}

// SearchEvents implements EventService.
func (s *Service) SearchEvents(ctx context.Context, r *zaribav1.SearchEventsRequest) (response *zaribav1.SearchEventsResponse, err error) {
	err = s.answer(ctx, r.GetQuery(), func(a asked) error {
		defer a.within(answerTime + overTime)()
		found, next, err := a.Page(a.ctx, a.logs(), search.Page{
			Size: int(min(cmp.Or(r.GetPageSize(), defaultPage), maxPage)), NewestFirst: r.GetNewestFirst(), Token: r.GetPageToken(), Deadline: time.Now().Add(answerTime),
		})
		if errors.Is(err, search.ErrToken) {
			return invalid(err)
		} else if err != nil {
			return err
		}
		var b batch
		for _, f := range found {
			added, err := b.add(f)
			if err != nil {
				return err
			}
			added.Text = plain.Cut(story.Describe(f.Event), maxTextBytes)
		}
		response = &zaribav1.SearchEventsResponse{Events: b.events, Origins: b.origins, NextPageToken: next, Trouble: a.trouble()}
		return nil
	})
	return response, err
}

// StreamEvents implements EventService.
func (s *Service) StreamEvents(ctx context.Context, r *zaribav1.StreamEventsRequest, out *connect.ServerStream[zaribav1.StreamEventsResponse]) error {
	return s.answer(ctx, r.GetQuery(), func(a asked) error {
		var b batch
		var sent time.Time
		send := func(always bool) error {
			if !always && len(b.events) == 0 && time.Since(sent) < heartbeat {
				return nil
			}
			defer func() { b, sent = batch{}, time.Now() }()
			return out.Send(&zaribav1.StreamEventsResponse{Events: b.events, Origins: b.origins, Trouble: a.trouble()})
		}
		var changed <-chan struct{}
		var listing time.Duration
		stream := search.Stream{
			Limit: r.GetLimit(), Fixed: r.GetQuery().GetSandbox() != "",
			Logs: func() ([]*search.Log, error) {
				err, began := send(false), time.Now()
				defer func() { listing = time.Since(began) }()
				changed = s.fleet.Changed()
				return a.logs(), err
			},
			Emit: func(f search.Found) error {
				if _, err := b.add(f); err != nil || b.bytes < streamBytes {
					return err
				}
				return send(true)
			},
		}
		if r.GetFollow() {
			stream.Follow = func(ctx context.Context) error {
				if err := send(false); err != nil {
					return err
				}
				wait(ctx, nil, max(followPause, 10*listing))
				wait(ctx, changed, time.Second)
				return ctx.Err()
			}
		}
		return cmp.Or(a.Stream(a.ctx, stream), send(true))
	})
}

func wait(ctx context.Context, news <-chan struct{}, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-news:
	case <-time.After(d):
	}
}

// AggregateEvents implements EventService.
func (s *Service) AggregateEvents(ctx context.Context, r *zaribav1.AggregateEventsRequest) (response *zaribav1.AggregateEventsResponse, err error) {
	err = s.answer(ctx, r.GetQuery(), func(a asked) error {
		limit := answerTime
		if r.GetPatient() {
			limit = patientTime
		}
		defer a.within(limit + overTime)()
		tally, err := a.Tally(search.Grouping{
			By: r.GetGroupBy(), Sum: r.GetSum(), Top: int(min(cmp.Or(r.GetTop(), maxGroups), maxGroups)), Step: r.GetBucket().AsDuration(), MaxBytes: maxGroupBytes,
		}, time.Now())
		if err != nil {
			return invalid(err)
		}
		counts, err := s.cache.Count(a.ctx, tally, a.logs(), time.Now().Add(limit))
		if err != nil {
			return err
		}
		response = &zaribav1.AggregateEventsResponse{Total: groupOf(counts.Total), GroupCount: uint64(counts.All), Partial: counts.Partial, Trouble: a.trouble()}
		for _, g := range counts.Groups {
			response.Groups = append(response.Groups, groupOf(g))
		}
		if !counts.Start.IsZero() {
			response.Start = timestamppb.New(counts.Start)
		}
		return nil
	})
	return response, err
}

func groupOf(g search.Group) *zaribav1.EventGroup {
	for i, key := range g.Keys {
		g.Keys[i] = plain.Valid(key)
	}
	return &zaribav1.EventGroup{Keys: g.Keys, Count: g.Count, Sum: g.Sum, Counts: g.Counts, Sums: g.Sums}
}

// ListExports implements EventService.
func (s *Service) ListExports(ctx context.Context, _ *zaribav1.ListExportsRequest) (*zaribav1.ListExportsResponse, error) {
	caller := access.From(ctx)
	all := s.exports.Status(caller.Tenant)
	for _, status := range all {
		// It can name the operator's hosts and folders, and another tenant's sandbox.
		if status.GetError() != "" && !caller.Root {
			status.Error = "the last attempt failed; the hub's operator can see why"
		}
	}
	return &zaribav1.ListExportsResponse{Exports: all}, nil
}
