package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/retention"
)

func init() { commands = append(commands, blockCommand, unblockCommand, blocksCommand, haltCommand) }

const takesDestination = "one destination: a name, '*.name', an address or a range"

func blockCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "block HOST|CIDR",
		Short: "Close a destination for every sandbox of a hub",
		Long: "Close a name, a wildcard, an address or a range for all of the tenant's sandboxes, with all that is open to it. This also\n" +
			"accepts a proposal. It returns when the sandboxes have acknowledged, and exits with 1 if some have not.\n" +
			"Without a hub, put the destination under network.deny and apply that with 'zariba policy set'.",
		Example: "  zariba block evil.example --reason 'incident 42'\n  zariba block 203.0.113.0/24 --for 7d",
		Args:    exactly(1, takesDestination),
	}
	reason := cmd.Flags().String("reason", "", "say why in `TEXT`, which the sandboxes see in their denials")
	lasts := cmd.Flags().String("for", "24h", "let it last for `TIME`, such as 30m or 7d, or 'ever'")
	all, wait := allTenantsFlag(cmd), waitFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		r := &zaribav1.BlockRequest{Target: plain.Valid(args[0]), Reason: plain.Valid(*reason), AllTenants: *all, Forever: *lasts == "ever" || *lasts == "forever"}
		if d := retention.ParseAge(*lasts); d > 0 {
			r.Duration = durationpb.New(d)
		} else if !r.Forever {
			return usageError(cmd, fmt.Sprintf("--for takes a time above zero, such as 30m or 7d, or 'ever', not %q", *lasts))
		}
		response, err := orderFleet(cmd, hub, hub.Loop.Block, r, &r.Wait, *wait)
		if err != nil {
			return err
		}
		if n := response.GetUsers(); n > 0 {
			fmt.Fprintf(cmd.ErrOrStderr(), "zariba: %s used it in the last week\n", sandboxCount(int(n)))
		}
		b := response.GetBlock()
		return tellDelivery(cmd, b.GetTarget()+" is blocked until "+localTime(b.GetExpires(), "it is unblocked"), "acknowledged", response.GetDelivery())
	})
}

func unblockCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "unblock HOST|CIDR",
		Short: "Lift a block of a hub, or reject a proposal",
		Long:  "Lift a block, or reject a proposal. No finding blocks that destination for the next day.",
		Args:  exactly(1, takesDestination),
	}
	all, wait := allTenantsFlag(cmd), waitFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		r := &zaribav1.UnblockRequest{Target: plain.Valid(args[0]), AllTenants: *all}
		response, err := orderFleet(cmd, hub, hub.Loop.Unblock, r, &r.Wait, *wait)
		if err != nil {
			return err
		}
		target := response.GetBlock().GetTarget()
		for _, closer := range response.GetStillClosed() {
			fmt.Fprintln(cmd.ErrOrStderr(), plain.Text("zariba: warning: "+closer+" still closes "+target))
		}
		if response.GetBlock().GetHeld() != "" {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), plain.Text("the proposal to block "+target+" is rejected"))
			return err
		}
		return tellDelivery(cmd, "the block of "+target+" is lifted", "acknowledged", response.GetDelivery())
	})
}

func blocksCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "blocks", Short: "List a hub's blocks, and the proposals that wait for a person", Args: cobra.NoArgs,
		Long: "List the blocks in force, and the proposals. 'zariba block' accepts a proposal, and 'zariba unblock' rejects it.",
	}
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		response, err := askHub(cmd.Context(), hub, hub.Loop.ListBlocks, new(zaribav1.ListBlocksRequest))
		if err != nil {
			return err
		}
		if h := response.GetHalt(); h != nil {
			fmt.Fprintln(cmd.ErrOrStderr(), "zariba:", haltWords(h))
		}
		all := slices.Concat(response.GetProposals(), response.GetBlocks())
		return writeMessages(cmd.OutOrStdout(), *format, all, "TARGET\tSTATE\tBY\tSINCE\tEXPIRES\tREASON", func(b *zaribav1.Block) []string {
			state, reason := "blocked", b.GetReason()
			if b.GetHeld() != "" {
				state, reason = "proposed", reason+"; not blocked, as "+b.GetHeld()
			}
			return []string{b.GetTarget(), state, b.GetBy(), localTime(b.GetCreated(), "-"), localTime(b.GetExpires(), "never"), reason}
		})
	})
}

func haltWords(h *zaribav1.Halt) string {
	return plain.Text(fmt.Sprintf("the swarm is halted since %s, by %s: %s", localTime(h.GetSince(), "-"), h.GetBy(), h.GetReason()))
}

// warnOfOtherTenants tells the holder of a root token that a halt has left tenants out, as after a slip in ZARIBA_TENANT.
func warnOfOtherTenants(cmd *cobra.Command, hub *client.Hub) {
	me, _ := askHub(cmd.Context(), hub, hub.Access.WhoAmI, new(zaribav1.WhoAmIRequest)) // the halt stands without it
	tenant := me.GetToken().GetTenant()
	if slices.ContainsFunc(me.GetTenants(), func(other string) bool { return other != tenant }) {
		fmt.Fprintln(cmd.ErrOrStderr(), plain.Text("zariba: warning: this halts only the tenant "+tenant+", and the hub has others; --all-tenants halts them too"))
	}
}

func haltCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "halt",
		Short: "End every sandbox of a hub, and let none start",
		Long: "Cut off and kill all of the tenant's sandboxes, and keep new ones and pools from starting until 'zariba halt --lift'.\n" +
			"One that is out of reach ends as soon as it is back, even after that. It exits with 1 if some have not ended.",
		Example: "  zariba halt --reason 'leaked deploy key'\n  zariba halt --lift",
		Args:    exactly(0, "no sandbox, as it ends them all; 'zariba stop' ends some"),
	}
	reason := cmd.Flags().String("reason", "", "say why in `TEXT`")
	lift := cmd.Flags().Bool("lift", false, "let sandboxes start again")
	all, wait := allTenantsFlag(cmd), waitFlag(cmd)
	cmd.MarkFlagsMutuallyExclusive("lift", "reason")
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		if *lift {
			response, err := askHub(cmd.Context(), hub, hub.Loop.LiftHalt, &zaribav1.LiftHaltRequest{AllTenants: *all})
			if err != nil {
				return err
			} else if h := response.GetHalt(); h != nil {
				fmt.Fprintln(cmd.ErrOrStderr(), "zariba: warning: another halt holds:", haltWords(h))
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "the halt is lifted")
			return err
		}
		r := &zaribav1.HaltRequest{Reason: plain.Valid(strings.TrimSpace(*reason)), AllTenants: *all}
		response, err := orderFleet(cmd, hub, hub.Loop.Halt, r, &r.Wait, *wait)
		if err != nil {
			return err
		}
		undo := "zariba halt --lift"
		if *all {
			undo += " --all-tenants"
		} else {
			warnOfOtherTenants(cmd, hub)
		}
		return tellDelivery(cmd, "the swarm is halted until '"+undo+"'", "ended", response.GetDelivery())
	})
}
