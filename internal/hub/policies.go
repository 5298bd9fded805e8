package hub

import (
	"context"

	"github.com/zariba-sandbox/zariba/api/zariba/v1/zaribav1connect"
	"github.com/zariba-sandbox/zariba/internal/hub/policies"
)

// addPolicies comes before whatever starts sandboxes, which needs h.policies.Submitted.
func (h *hub) addPolicies() (err error) {
	if h.policies, err = policies.Open(h.Config.Policies.From(h.Config.Dir), h.db, h.fleet, h.gate); err != nil {
		return err
	}
	h.relay.OnAllow, h.relay.OnSetPolicy = h.policies.Allow, h.policies.SetPolicy
	h.serve(zaribav1connect.NewPolicyServiceHandler(h.policies, h.gate.Options()))
	h.work(func(ctx context.Context) error {
		h.policies.Run(ctx)
		return nil
	})
	return nil
}
