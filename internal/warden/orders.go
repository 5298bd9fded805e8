package warden

import (
	"context"
	"fmt"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/event"
)

// obey puts an order in force. The caller holds changing. The kernel may not have booted, so it must not wait for the supervisor.
func (w *warden) obey(order *zaribav1.Order) (*zaribav1.ObeyResponse, error) {
	if response, err := w.obeyFleet(order); response != nil || err != nil {
		return response, err
	}
	switch order := order.GetOrder().(type) {
	case *zaribav1.Order_Assignment:
		return new(zaribav1.ObeyResponse), w.assign(order.Assignment)
	case *zaribav1.Order_Policy:
		return w.obeyPolicy(order.Policy)
	case *zaribav1.Order_Lease:
		return w.obeyLease(order.Lease)
	default:
		// Any answer would count as acknowledgement. Without one the grace runs, and the sandbox is isolated.
		return nil, connect.NewError(connect.CodeUnimplemented, fmt.Errorf("release %s on its node does not know this order", w.Version))
	}
}

func (a *api) Obey(_ context.Context, r *zaribav1.ObeyRequest) (response *zaribav1.ObeyResponse, _ error) {
	if response, err := a.obeyFleet(r.GetOrder()); response != nil || err != nil { // it must not wait behind a call
		return response, err
	}
	err := a.whileRunning(func() (err error) {
		response, err = a.obey(r.GetOrder())
		return err
	})
	return response, err
}

// obeyFirstOrders keeps a sandbox from starting under less than the hub has ordered.
func (w *warden) obeyFirstOrders() error {
	return w.whileRunning(func() error {
		for _, order := range w.Hub.Orders() {
			response, err := w.obey(order)
			if err != nil {
				return fmt.Errorf("obeying the hub: %w", err)
			} else if response.GetRefused() != "" && order.GetPolicy() == nil { // checkCentral has judged that one
				return fmt.Errorf("the sandbox cannot obey its hub: %s", response.GetRefused())
			}
		}
		return nil
	})
}

func (w *warden) assign(a *zaribav1.Assignment) error {
	if proto.Equal(a, w.assigned.Load()) {
		return nil
	}
	if err := w.identify(); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.assigned.Store(a)
	w.loop.Labels = a.GetLabels()
	return w.log(&event.Event{Time: time.Now(), Kind: event.SandboxAssign, Run: &event.Run{Name: a.GetName(), Labels: a.GetLabels(), Identity: a.GetIdentity().GetId()}})
}
