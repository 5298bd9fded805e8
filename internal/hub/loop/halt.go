package loop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
)

func (l *Loop) haltOf(t *tenant) (h *halt) {
	l.with(t, func(time.Time) { h = t.Halt })
	return h
}

// Halted says why no sandbox of a tenant may start, or returns nil.
func (l *Loop) Halted(tenant string) error {
	if h := cmp.Or(l.haltOf(l.all), l.haltOf(l.tenant(tenant))); h != nil {
		return connect.NewError(connect.CodeFailedPrecondition, fmt.Errorf("%v; no sandbox starts until 'zariba halt --lift'", h))
	}
	return nil
}

// admit is only the early answer. A sandbox that slips past it finds the halt among its first orders.
func (l *Loop) admit(_ context.Context, caller access.Caller, _ *zaribav1.EnrolRequest) (func(), error) {
	return nil, l.Halted(caller.Tenant)
}

func (l *Loop) restraintsOf(b *fleet.Box) *zaribav1.Order {
	t, order := l.tenant(b.Tenant), new(zaribav1.Restraints)
	l.with(t, func(time.Time) { t.sandbox(b.ID, b) }) // from here on, a halt of all tenants finds it
	common := l.haltOf(l.all)
	l.with(t, func(time.Time) {
		if order.Halt = t.Halted[b.ID]; common != nil || t.Halt != nil {
			order.Halt = cmp.Or(common, t.Halt).String()
		}
		for _, r := range t.Restraints[b.ID] {
			order.Entries = append(order.Entries, &zaribav1.Restraints_Entry{Id: r.ID, Action: r.Action, Reason: r.Reason})
		}
	})
	if order.Halt == "" && len(order.Entries) == 0 {
		return nil
	}
	return &zaribav1.Order{Order: &zaribav1.Order_Restraints{Restraints: order}}
}

// Halt implements LoopService. A sandbox counts as acknowledged once the hub has the end of its log.
func (l *Loop) Halt(ctx context.Context, r *zaribav1.HaltRequest) (*zaribav1.HaltResponse, error) {
	t, by, err := l.scope(ctx, r.GetAllTenants())
	if err = cmp.Or(err, checkText("reason", r.GetReason())); err != nil {
		return nil, err
	}
	response := &zaribav1.HaltResponse{Delivery: new(zaribav1.Delivery)}
	l.with(t, func(now time.Time) {
		if t.Halt == nil || r.GetReason() != "" {
			t.Halt, t.unsaved = &halt{cmp.Or(r.GetReason(), noReason), by, now}, true
		}
		response.Halt = t.Halt.describe(t == l.all)
	})
	boxes := l.boxesOf(t)
	l.restraintOrders.Send(boxes)
	if err := l.decide(t, func(time.Time) error { return nil }); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience(r.GetWait()))
	defer cancel()
	for _, b := range boxes {
		if !lost(b) && b.Await(ctx, func() bool { return !b.Live() }) {
			response.Delivery.Acknowledged++
		} else {
			response.Delivery.Pending = append(response.Delivery.Pending, b.ID)
		}
	}
	slices.Sort(response.Delivery.Pending)
	return response, nil
}

// LiftHalt implements LoopService. The sandboxes that the halt has not reached still end when they are back.
func (l *Loop) LiftHalt(ctx context.Context, r *zaribav1.LiftHaltRequest) (*zaribav1.LiftHaltResponse, error) {
	t, _, err := l.scope(ctx, r.GetAllTenants())
	if err != nil {
		return nil, err
	}
	own, lifted := l.tenant(access.From(ctx).Tenant), l.haltOf(t)
	switch {
	case lifted == nil && l.haltOf(l.all) != nil:
		return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("the halt is one of all tenants, which the hub's operator lifts with --all-tenants"))
	case lifted == nil:
		return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("there is no such halt to lift"))
	}
	tenants := []*tenant{t}
	if t == l.all { // which goes last, so that no sandbox is ever without its order
		tenants = append(slices.DeleteFunc(l.everyTenant(), func(other *tenant) bool { return other == t }), t)
	}
	for _, each := range tenants {
		err := l.decide(each, func(time.Time) error {
			for id := range each.live {
				each.Halted[id], each.unsaved = lifted.String(), true
			}
			if each == t && t.Halt == lifted {
				t.Halt, t.unsaved = nil, true
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return &zaribav1.LiftHaltResponse{Halt: cmp.Or(l.haltOf(l.all).describe(true), l.haltOf(own).describe(false))}, nil
}
