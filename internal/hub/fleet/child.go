package fleet

import (
	"cmp"
	"context"
	"errors"
	"maps"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/peer"
	"github.com/zariba-sandbox/zariba/internal/state"
)

type delegatorKey struct{}

// Delegator returns the sandbox that asks for the enrolment that an Admission is given, or nil.
func Delegator(ctx context.Context) *Box {
	parent, _ := ctx.Value(delegatorKey{}).(*Box)
	return parent
}

// EnrolChild implements LinkService. All that could select a policy, a quota or a budget is the parent's, whatever its warden says.
func (l *Link) EnrolChild(ctx context.Context, r *zaribav1.EnrolChildRequest) (*zaribav1.EnrolChildResponse, error) {
	parent, err := l.Fleet.Lookup(ctx, access.From(ctx).Sandbox)
	if err != nil {
		return nil, err
	}
	info := parent.Info()
	if !state.IsWord(r.GetName()) {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("a child's name is 1 to 63 letters, digits and ._-"))
	} else if !parent.Live() || info.GetWaiting() {
		return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("a sandbox that has ended, or waits in a pool, gets no child"))
	}
	request := &zaribav1.EnrolRequest{
		Name: cmp.Or(info.GetName(), parent.ID) + "/" + r.GetName(), Labels: maps.Clone(info.GetLabels()), Command: r.GetCommand(),
		Node: info.GetNode(), LogKey: info.GetLogKey(), Parent: parent.ID,
	}
	delete(request.Labels, peer.ServiceLabel)
	owner := access.Caller{Tenant: parent.Tenant, Name: info.GetIdentity().GetOwner()}
	_, enrolment, err := l.Fleet.Enrol(context.WithValue(ctx, delegatorKey{}, parent), owner, request, func(child *zaribav1.Sandbox) {
		child.ChildOf, child.Hosted = parent.ID, info.GetHosted()
		child.UnderService = cmp.Or(info.GetLabels()[peer.ServiceLabel], info.GetUnderService())
	})
	if err != nil {
		return nil, err
	}
	enrolment.Socket = "" // it goes the way that its parent does
	return &zaribav1.EnrolChildResponse{Enrolment: enrolment}, nil
}

// RuleLabels returns the labels that choose the sandbox's policy, budgets and responses. A child lacks that of its parent's service, but is bound by it.
func (b *Box) RuleLabels() map[string]string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.info.GetUnderService() == "" {
		return b.info.GetLabels()
	}
	labels := map[string]string{peer.ServiceLabel: b.info.GetUnderService()}
	maps.Copy(labels, b.info.GetLabels())
	return labels
}
