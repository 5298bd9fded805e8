package warden

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/snapshot"
)

// identify has the gateway get fresh tokens for the sandbox's identity.
func (w *warden) identify() error {
	if w.Hub != nil {
		w.secrets.Identify(func(ctx context.Context, audience string) (string, time.Duration, error) {
			r, err := w.Hub.Hub().Link.IssueToken(ctx, &zaribav1.IssueTokenRequest{Audience: audience})
			return r.GetToken(), r.GetLife().AsDuration(), err
		})
	} else if i := slices.IndexFunc(w.Policy.Secrets, func(s policy.Secret) bool { return s.Identity }); i >= 0 && w.Replay == "" {
		return hinted{fmt.Errorf("secret %s: only a hub gives a sandbox an identity", w.Policy.Secrets[i].Name), "set ZARIBA_HUB and ZARIBA_TOKEN"}
	}
	return nil
}

// tenant returns the start of the sandbox's identity, which names the hub and the tenant, or "".
func (w *warden) tenant() string {
	parts := strings.SplitN(w.assigned.Load().GetIdentity().GetId(), "/", 6) // spiffe://DOMAIN/tenant/TENANT/...
	return strings.Join(parts[:min(len(parts), 5)], "/")
}

// mayReplace keeps a hub's caller from the snapshots of this machine's user, and of other tenants.
func (w *warden) mayReplace(ctx context.Context, store *snapshot.Store, name string) error {
	if _, remote := ctx.Value(callerKey{}).(hubCaller); !remote {
		return nil
	}
	entries, err := store.List()
	if slices.ContainsFunc(entries, func(e snapshot.Entry) bool { return e.Name == name && e.Tenant != w.tenant() }) {
		return errors.New("the snapshot of that name on the sandbox's machine is not the tenant's, so it cannot be replaced through the hub")
	}
	return err
}
