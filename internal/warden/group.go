package warden

import (
	"fmt"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

// checkMember refuses a group in which a name could mean two members, and warns of rules that can match nothing.
func (w *warden) checkMember() error {
	if w.Member != nil {
		if err := w.Member.Check(); err != nil {
			return err
		}
	}
	w.members = w.Member.Directory()
	for _, name := range append(w.Policy.Network.Peers(), w.Policy.Scope.Peers()...) {
		if w.members.Named(name) == nil && w.Member == nil && len(w.Policy.Origin.Central.Layers) == 0 {
			w.Warn(fmt.Sprintf("the policy names the peer %s, but the sandbox is in no group; write a host without a dot as {host: %[1]s}", name))
			break
		}
	}
	return nil
}

// joinGroup returns nil outside a group.
func (w *warden) joinGroup() (_ *gateway.Group, err error) {
	if w.Member == nil {
		return nil, nil
	}
	group := &gateway.Group{Directory: w.members, ID: w.Member.ID, Sandbox: w.record.ID, Server: w.kernel.Server, Mark: w.markByPeer}
	group.Transport, err = w.Member.Listen()
	return group, err
}

func (w *warden) markByPeer(from *event.Member, cause uint64) error {
	return w.mark(respond.Mark{
		Reason: fmt.Sprintf("the sandbox has a flow with %s, which has sensitive data (event %d)", from.Service, cause),
		By:     record.RulePeer, Target: from.Sandbox, Cause: cause,
	})
}
