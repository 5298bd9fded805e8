package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/zariba-sandbox/zariba/internal/event"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
)

// finalWait is how long a warden's last report waits for the end of its log.
const finalWait = time.Second

var knownRestrictions = []string{"sensitive", "blocked", "isolated", "frozen", "paused"}

// Link implements LinkService.
type Link struct {
	Fleet *Fleet
	// Issue signs identity tokens.
	Issue func(context.Context, *Box, *zaribav1.IssueTokenRequest) (*zaribav1.IssueTokenResponse, error)
}

// IssueToken implements LinkService.
func (l *Link) IssueToken(ctx context.Context, r *zaribav1.IssueTokenRequest) (*zaribav1.IssueTokenResponse, error) {
	b, err := l.Fleet.Lookup(ctx, access.From(ctx).Sandbox)
	if err != nil {
		return nil, err
	}
	if l.Issue == nil {
		return nil, connect.NewError(connect.CodeUnimplemented, errors.New("this hub issues no identity tokens"))
	}
	return l.Issue(ctx, b, r)
}

// Enrol implements LinkService.
func (l *Link) Enrol(ctx context.Context, r *zaribav1.EnrolRequest) (*zaribav1.EnrolResponse, error) {
	caller := access.From(ctx)
	// An identity names only a parent that the hub can vouch for.
	if parent := l.Fleet.Get(r.GetParent()); parent == nil || parent.Tenant != caller.Tenant {
		r.Parent = ""
	}
	_, response, err := l.Fleet.Enrol(ctx, caller, r)
	if err == nil {
		response.Socket = ""
	}
	return response, err
}

// Withdraw implements LinkService.
func (l *Link) Withdraw(ctx context.Context, _ *zaribav1.WithdrawRequest) (*zaribav1.WithdrawResponse, error) {
	b, err := l.Fleet.Lookup(ctx, access.From(ctx).Sandbox)
	if err != nil {
		return nil, err
	}
	if b.Position().Size > 0 {
		return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("the sandbox has begun its log"))
	}
	return new(zaribav1.WithdrawResponse), l.Fleet.Remove(b)
}

// Report implements LinkService.
func (l *Link) Report(ctx context.Context, r *zaribav1.ReportRequest) (*zaribav1.ReportResponse, error) {
	f := l.Fleet
	b, err := f.Lookup(ctx, access.From(ctx).Sandbox)
	if err != nil {
		return nil, err
	}
	if r.GetSize() > 1<<62 || r.GetSent() > 1<<62 {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("no log has that size"))
	}
	if r.GetFinal() {
		f.awaitEnd(ctx, b, int64(r.GetSize()), int64(r.GetSent()))
	}
	restrictions := slices.DeleteFunc(slices.Clone(knownRestrictions), func(word string) bool { return !slices.Contains(r.GetRestrictions(), word) })
	b.mu.Lock()
	if b.receipt == nil {
		b.receipt = b.Receipt(b.durable)
	}
	response := &zaribav1.ReportResponse{Receipt: b.receipt, Refused: b.refused, Ordered: b.ordered()}
	// What was sent before the last report has not come, and the stream does not hold it either.
	if lost := b.reported.sent > b.size && b.reported.have == b.size && f.waiting.Load() == 0; b.gap || lost {
		response.Resend = new(uint64(b.size))
	}
	stalled := int64(r.GetSize()) > b.size && b.reported.have == b.size
	b.reported, b.gap = report{time.Now(), int64(r.GetSent()), b.size}, false
	if response.Resend != nil {
		b.reported.sent = b.size
	}
	changed := b.info.Alarm == silentMessage
	if changed {
		b.info.Alarm = ""
	}
	if r.GetFinal() && b.refused != "" && b.info.Outcome == "" { // no signed end will come
		b.info.Ended, b.info.Outcome, b.info.Reason, b.info.Restrictions, changed = timestamppb.Now(), string(event.EndFailed), b.refused, nil, true
	}
	if b.info.Outcome == "" && !slices.Equal(restrictions, b.info.Restrictions) {
		b.info.Restrictions, changed = restrictions, true
	}
	b.mu.Unlock()
	if changed {
		b.touch()
	}
	if stalled {
		transport, err := f.Transport(b.ID)
		if err != nil {
			return nil, err
		}
		response.Servers = &zaribav1.Transport{Urls: transport.GetUrls(), Roots: transport.GetRoots()}
	}
	return response, nil
}

// awaitEnd gives the last batches of a log of this size a moment to arrive, and notices if it is no whole log.
func (f *Fleet) awaitEnd(ctx context.Context, b *Box, size, sent int64) {
	ctx, cancel := context.WithTimeout(ctx, finalWait)
	defer cancel()
	var problem string
	b.Await(ctx, func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		switch {
		case b.at.Complete() && b.at.Size == size:
			return b.durable.Complete()
		case b.examined >= size:
			problem = fmt.Sprintf("its log was cut short on its node: it has %d bytes there, and no signed end; the hub holds %d events in %d bytes",
				size, b.at.Events, b.at.Size)
		}
		return problem != "" || b.refused != "" || b.gap || sent < size && b.size < size
	})
	if problem != "" {
		f.ingest.Lock()
		defer f.ingest.Unlock()
		f.refuse(b, AlarmDamaged, problem)
	}
}
