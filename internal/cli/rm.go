package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
)

func init() { commands = append(commands, rmCommand) }

func rmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rm NAME... | --selector K=V | --all",
		Short: "Remove ended sandboxes and their logs",
		Long: "Remove ended sandboxes and their logs, and print their ids. NAME is an id, a name or 'last'.\n" +
			"Naming a running sandbox is an error; --all and --selector pass over those that run.\n" +
			"One that has a finding stays, unless --findings is given.",
		ValidArgsFunction: completeNames,
	}
	all := cmd.Flags().Bool("all", false, "remove every sandbox that has ended")
	selector := cmd.Flags().StringArray("selector", nil, "remove the ended sandboxes with the label `K=V` (repeat to require several)")
	var allowed removal
	allowed.register(cmd)
	cmd.Flags().BoolVar(&allowed.unreachable, "unreachable", false, "also have a hub forget a sandbox that it has lost, which may still be running")
	cmd.MarkFlagsMutuallyExclusive("all", "selector")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		many := *all || len(*selector) > 0
		if many == (len(names) > 0) {
			return usageError(cmd, "rm takes either names, --selector or --all")
		}
		var targets []target
		var err error
		if many {
			targets, err = selectTargets(cmd.Context(), *selector)
		} else { // names are looked up first: once a sandbox is gone, its name means an older one
			targets, err = findTargets(cmd.Context(), names)
		}
		errs := []error{err}
		for _, t := range targets {
			r := t.row()
			if many && !r.ended() && r.Err == nil && (r.State != stateUnreachable || !allowed.unreachable) {
				printError(cmd.ErrOrStderr(), fmt.Errorf("sandbox %s is still running, and stays", r.ID))
				continue
			}
			err := t.remove(cmd.Context(), allowed)
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), r.ID)
			}
			errs = append(errs, ignoreClosedPipe(err))
		}
		return errors.Join(errs...)
	}
	return cmd
}
