package loop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/findings"
	"github.com/zariba-sandbox/zariba/internal/hub/loop/inventory"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

const (
	defaultPage     = 100
	maxFindingsPage = 1000
	maxHostsPage    = inventory.MaxEntries
	shownVisitors   = 3
)

// filters resolves the two that both lists have. An id may be that of a sandbox which has been removed.
func (l *Loop) filters(tenant, sandbox, host string) (id, target string, err error) {
	if id = sandbox; id != "" && !state.IsID(id) {
		b, err := l.fleet.Find(tenant, sandbox)
		if err != nil {
			return "", "", err
		}
		id = b.ID
	}
	if host != "" {
		target, err = parseTarget(host)
	}
	return id, target, err
}

// ListFindings implements LoopService.
func (l *Loop) ListFindings(ctx context.Context, r *zaribav1.ListFindingsRequest) (*zaribav1.ListFindingsResponse, error) {
	t := l.tenant(access.From(ctx).Tenant)
	sandbox, target, err := l.filters(t.name, r.GetSandbox(), r.GetHost())
	if err != nil {
		return nil, err
	}
	mildest := event.Severity(strings.ToLower(r.GetSeverity())).Rank()
	if mildest < 0 && r.GetSeverity() != "" {
		return nil, invalid(fmt.Errorf("the severity %.80q is none of %s", r.GetSeverity(), strings.Join(policy.Severities, ", ")))
	}
	if err := checkText("filter", r.GetContains()); err != nil {
		return nil, err
	}
	words := strings.Fields(strings.ToLower(r.GetContains()))
	var after *zaribav1.Finding
	if r.GetPage() != "" {
		var nanos int64
		after = new(zaribav1.Finding)
		if _, err := fmt.Sscanf(r.GetPage(), "%d-%s", &nanos, &after.Id); err != nil {
			return nil, invalid(errors.New("the page is not one that the hub has given"))
		}
		after.Time = stamp(time.Unix(0, nanos))
	}
	response := &zaribav1.ListFindingsResponse{Open: map[string]uint32{}}
	var all []*zaribav1.Finding
	l.with(t, func(time.Time) { all, response.Dropped = t.findings.All(), t.findings.Dropped })
	for _, f := range all {
		if f.Expected {
			response.Expected++
		} else if findings.IsOpen(f) {
			response.Open[f.Severity]++
		}
		switch {
		case event.Severity(f.Severity).Rank() < mildest, r.GetRule() != "" && !strings.EqualFold(r.GetRule(), f.Rule), r.GetId() != "" && r.GetId() != f.Id:
		case sandbox != "" && !slices.Contains(f.Sandboxes, sandbox), target != "" && !policy.Covers(target, f.Host):
		case r.GetOpen() && !findings.IsOpen(f), r.GetExpected() && !f.Expected, f.Time.AsTime().Before(r.GetSince().AsTime()), len(words) > 0 && !mentions(f, words):
		default:
			if response.Total++; after == nil || findings.ByAge(after, f) < 0 {
				response.Findings = append(response.Findings, f)
			}
		}
	}
	slices.SortFunc(response.Findings, findings.ByAge)
	if limit := int(min(cmp.Or(r.GetLimit(), defaultPage), maxFindingsPage)); len(response.Findings) > limit {
		last := response.Findings[limit-1]
		response.Findings, response.NextPage = response.Findings[:limit], fmt.Sprintf("%d-%s", last.Time.AsTime().UnixNano(), last.Id)
	}
	return response, nil
}

// mentions reports whether f has each of the words, which are in lower case.
func mentions(f *zaribav1.Finding, words []string) bool {
	text := strings.ToLower(strings.Join(append([]string{f.Rule, f.Message, f.Host, f.Binary, f.SandboxName}, f.Sandboxes...), " "))
	return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}

// AcknowledgeFindings implements LoopService.
func (l *Loop) AcknowledgeFindings(ctx context.Context, r *zaribav1.AcknowledgeFindingsRequest) (*zaribav1.AcknowledgeFindingsResponse, error) {
	if n := len(r.GetIds()); n == 0 || n > maxFindingsPage {
		return nil, invalid(fmt.Errorf("give the ids of 1 to %d findings", maxFindingsPage))
	} else if err := checkText("note", r.GetNote()); err != nil {
		return nil, err
	}
	caller, response := access.From(ctx), new(zaribav1.AcknowledgeFindingsResponse)
	t := l.tenant(caller.Tenant)
	return response, l.decide(t, func(now time.Time) error {
		for _, id := range r.GetIds() {
			f := proto.CloneOf(t.findings.Get(id))
			switch {
			case f == nil:
				return connect.NewError(connect.CodeNotFound, fmt.Errorf("the hub has no finding %.80q", id))
			case r.GetReopen():
				f.Acknowledged, f.AcknowledgedBy = nil, ""
			case f.Acknowledged == nil || r.GetNote() != "":
				f.Acknowledged, f.AcknowledgedBy = stamp(now), caller.Name
			}
			f.Note, response.Findings = cmp.Or(r.GetNote(), f.Note), append(response.Findings, f)
		}
		for _, f := range response.Findings {
			t.findings.Put(f)
		}
		return nil
	})
}

var orders = map[string]func(*inventory.Entry, *inventory.Traffic) uint64{
	"last":      func(_ *inventory.Entry, t *inventory.Traffic) uint64 { return uint64(t.Last.UnixNano()) },
	"first":     func(_ *inventory.Entry, t *inventory.Traffic) uint64 { return uint64(t.First.UnixNano()) },
	"sandboxes": func(e *inventory.Entry, _ *inventory.Traffic) uint64 { return uint64(e.Sandboxes) },
	"sent":      func(_ *inventory.Entry, t *inventory.Traffic) uint64 { return t.Sent },
	"received":  func(_ *inventory.Entry, t *inventory.Traffic) uint64 { return t.Received },
	"allowed":   func(_ *inventory.Entry, t *inventory.Traffic) uint64 { return t.Allowed },
	"denied":    func(_ *inventory.Entry, t *inventory.Traffic) uint64 { return t.Denied },
}

// ListDestinations implements LoopService. It sorts without the lock, for which events wait.
func (l *Loop) ListDestinations(ctx context.Context, r *zaribav1.ListDestinationsRequest) (*zaribav1.ListDestinationsResponse, error) {
	t := l.tenant(access.From(ctx).Tenant)
	sandbox, target, err := l.filters(t.name, r.GetSandbox(), r.GetHost())
	if err != nil {
		return nil, err
	}
	order := orders[cmp.Or(r.GetOrder(), "last")]
	if order == nil {
		return nil, invalid(fmt.Errorf("the order %.80q is none of %s", r.GetOrder(), strings.Join(slices.Sorted(maps.Keys(orders)), ", ")))
	}
	type row struct {
		*inventory.Entry
		rank uint64
	}
	var rows []row
	response, since, part := new(zaribav1.ListDestinationsResponse), r.GetNewSince().AsTime(), strings.ToLower(r.GetContains())
	l.with(t, func(time.Time) {
		response.Dropped = t.inventory.Dropped
		for _, e := range t.inventory.Within(target) {
			if traffic := e.Share(sandbox); traffic != nil && !e.First.Before(since) && (!r.GetDenied() || traffic.Denied > 0) && strings.Contains(e.Host, part) {
				rows = append(rows, row{e, order(e, traffic)})
			}
		}
	})
	slices.SortFunc(rows, func(a, b row) int { return cmp.Or(cmp.Compare(b.rank, a.rank), strings.Compare(a.Host, b.Host)) })
	response.Total, rows = uint32(len(rows)), rows[min(len(rows), int(r.GetOffset())):]
	for _, row := range rows[:min(len(rows), int(cmp.Or(r.GetLimit(), defaultPage)), maxHostsPage)] {
		var d *zaribav1.Destination
		l.with(t, func(time.Time) { d = describeEntry(row.Entry, sandbox, row.Host == target) })
		d.Blocked, response.Destinations = strings.Join(l.closers(t, d.Host), ", and "), append(response.Destinations, d)
	}
	return response, nil
}

// describeEntry gives only one sandbox's traffic, if it is not "".
func describeEntry(e *inventory.Entry, sandbox string, whole bool) *zaribav1.Destination {
	traffic := func(t *inventory.Traffic) *zaribav1.Traffic {
		return &zaribav1.Traffic{FirstSeen: stamp(t.First), LastSeen: stamp(t.Last), Allowed: t.Allowed, Denied: t.Denied, Sent: t.Sent, Received: t.Received}
	}
	d := &zaribav1.Destination{Host: e.Host, Traffic: traffic(cmp.Or(e.Share(sandbox), new(inventory.Traffic))), Sandboxes: e.Sandboxes, Related: slices.Clone(e.Related)}
	for _, port := range slices.Sorted(slices.Values(e.Ports)) {
		d.Ports = append(d.Ports, uint32(port))
	}
	for _, v := range slices.SortedFunc(slices.Values(e.Visitors), func(a, b inventory.Visitor) int { return b.Last.Compare(a.Last) }) {
		if (whole || len(d.Visitors) < shownVisitors) && (sandbox == "" || sandbox == v.Sandbox) {
			d.Visitors = append(d.Visitors, &zaribav1.Visitor{Sandbox: v.Sandbox, SandboxName: v.Name, Traffic: traffic(&v.Traffic)})
		}
	}
	return d
}
