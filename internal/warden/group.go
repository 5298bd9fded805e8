package warden

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/respond"
)

// serviceAccount finds the user of a service without an image. An ordinary user's sandbox shows all files
// of others under the overflow id, so a service with that id would be the owner of its whole system.
func serviceAccount(user string) (image.Account, error) {
	account, err := image.HostAccount(user)
	if err != nil || os.Geteuid() == 0 || account.UID == uint32(os.Geteuid()) {
		return account, err
	}
	overflow, _ := os.ReadFile("/proc/sys/kernel/overflowuid") // or else it is Linux's default
	if strconv.FormatUint(uint64(account.UID), 10) == cmp.Or(strings.TrimSpace(string(overflow)), "65534") {
		return account, hinted{
			fmt.Errorf("the user %q would own the system's files, as a sandbox that root has not started shows them under the id %d", user, account.UID),
			"choose another user, such as daemon, or give the service an image",
		}
	}
	return account, nil
}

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

// checkPeers refuses a rule for a peer that the group lacks, as the Compose file's reader does: a deny rule with a slip would close nothing.
// The names that are in force already may be a hub's, which are meant for other groups too.
func (w *warden) checkPeers(now, next *policy.Policy) error {
	for _, name := range next.Network.Peers() {
		if w.members != nil && w.members.Named(name) == nil && !slices.Contains(now.Network.Peers(), name) {
			return fmt.Errorf("the policy names the peer %q, and the group %s has no such service", name, w.Member.Group)
		}
	}
	return nil
}

// checkNoMember refuses a destination that is a member, which no rule for a host opens.
func (w *warden) checkNoMember(destination string) error {
	host, _, _ := strings.Cut(destination, ":")
	addr, _ := netip.ParseAddr(host) // or else it is a name
	if member := cmp.Or(w.members.Named(strings.TrimSuffix(host, ".")), w.members.At(addr)); member != nil {
		return fmt.Errorf("%s is a member of the group, which only a rule like {peer: %s} opens; add one with zariba policy set", host, member.Service)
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
