package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
)

const (
	maxListed      = 1000
	maxFilterBytes = 500
	// maxSearched is how much of a command is searched.
	maxSearched = 4096
)

// listed is what a list needs of a sandbox. Only those on the page are copied whole.
type listed struct {
	box                       *Box
	name, state, owner        string
	live, restricted          bool
	gravest                   int
	findings, denials, events uint64
}

var listOrders = map[string]func(a, b listed) int{
	"name":     func(a, b listed) int { return cmp.Compare(a.name, b.name) },
	"state":    func(a, b listed) int { return cmp.Compare(a.state, b.state) },
	"owner":    func(a, b listed) int { return cmp.Compare(a.owner, b.owner) },
	"started":  func(a, b listed) int { return cmp.Compare(a.box.serial.Load(), b.box.serial.Load()) },
	"findings": func(a, b listed) int { return cmp.Or(a.gravest-b.gravest, cmp.Compare(a.findings, b.findings)) },
	"denials":  func(a, b listed) int { return cmp.Compare(a.denials, b.denials) },
	"events":   func(a, b listed) int { return cmp.Compare(a.events, b.events) },
}

// ListSandboxes implements FleetService.
func (s Service) ListSandboxes(ctx context.Context, r *zaribav1.ListSandboxesRequest) (*zaribav1.ListSandboxesResponse, error) {
	return list(s.Fleet.Select(access.From(ctx).Tenant, r.GetSelector()), r)
}

// list takes boxes with the newest first.
func list(boxes []*Box, r *zaribav1.ListSandboxesRequest) (*zaribav1.ListSandboxesResponse, error) {
	orderName, descending := strings.CutPrefix(r.GetOrder(), "-")
	order := listOrders[orderName]
	after, err := strconv.ParseUint(cmp.Or(r.GetAfter(), "0"), 10, 64)
	switch {
	case err != nil:
		err = fmt.Errorf("%.80q is not the next of an earlier response", r.GetAfter())
	case order == nil && r.GetOrder() != "":
		err = fmt.Errorf("the order %.80q is none of name, state, owner, started, findings, denials and events", r.GetOrder())
	case order != nil && after != 0:
		err = errors.New("a list with an order is paged by offset")
	case len(r.GetContains()) > maxFilterBytes:
		err = fmt.Errorf("the filter has more than %d bytes", maxFilterBytes)
	}
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}

	response := &zaribav1.ListSandboxesResponse{States: map[string]uint32{}}
	words := strings.Fields(strings.ToLower(r.GetContains()))
	var rows []listed
	for _, b := range boxes {
		row, hasWords := b.listed(words)
		if r.GetLive() && !row.live {
			continue
		}
		if response.States[row.state]++; hasWords && row.is(r.GetState()) {
			if response.Total++; after == 0 || b.serial.Load() < after {
				rows = append(rows, row)
			}
		}
	}
	if descending {
		slices.SortStableFunc(rows, func(a, b listed) int { return order(b, a) })
	} else if order != nil {
		slices.SortStableFunc(rows, order)
	}
	rows = rows[min(int(r.GetOffset()), len(rows)):]
	if limit := int(min(cmp.Or(r.GetLimit(), maxListed), maxListed)); len(rows) > limit {
		if rows = rows[:limit]; order == nil {
			response.Next = strconv.FormatUint(rows[limit-1].box.serial.Load(), 10)
		}
	}
	for _, row := range rows {
		response.Sandboxes = append(response.Sandboxes, row.box.Info())
	}
	return response, nil
}

func (l listed) is(state string) bool {
	switch state {
	case "live", "ended":
		return l.live == (state == "live")
	case "restricted":
		return l.live && l.restricted
	}
	return state == "" || state == l.state
}

// listed also reports whether the sandbox has each of the words, which are in lower case.
func (b *Box) listed(words []string) (listed, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := b.info
	row := listed{
		box: b, name: cmp.Or(i.GetName(), b.ID), state: b.state(), owner: i.GetIdentity().GetOwner(),
		live: i.GetOutcome() == "" && !b.removed, restricted: len(i.GetRestrictions()) > 0,
		gravest: event.Severity(i.GetGravest()).Rank(), findings: i.GetFindings(), denials: i.GetDenials(), events: i.GetEvents(),
	}
	if len(words) == 0 {
		return row, true
	}
	command := strings.Join(i.GetCommand(), " ")
	parts := []string{b.ID, row.name, row.owner, i.GetImage(), i.GetNode(), command[:min(len(command), maxSearched)]}
	for key, value := range i.GetLabels() {
		parts = append(parts, key+"="+value)
	}
	text := strings.ToLower(strings.Join(parts, " "))
	return row, !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}
