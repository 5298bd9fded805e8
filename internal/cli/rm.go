package cli

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/state"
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
	cmd.MarkFlagsMutuallyExclusive("all", "selector")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		many := *all || len(*selector) > 0
		if many == (len(names) > 0) {
			return usageError(cmd, "rm takes either names, --selector or --all")
		}
		store, err := openStore()
		if err != nil {
			return err
		}
		var records []*state.Record
		if many {
			records, err = selectSandboxes(store, *selector)
		}
		errs := []error{err}
		// Names are looked up first: once a sandbox is gone, its name means an older one.
		for _, name := range names {
			r, err := store.Find(name)
			if err == nil && !slices.ContainsFunc(records, func(seen *state.Record) bool { return seen.ID == r.ID }) {
				records = append(records, r)
			}
			errs = append(errs, err)
		}
		for _, r := range records {
			var err error
			switch running, _ := store.Running(r.ID); {
			case running && many:
				printError(cmd.ErrOrStderr(), fmt.Errorf("sandbox %s is still running, and stays", r.ID))
				continue
			case running: // it may have ended, with a finding, by the time that Remove looks
				err = state.StillRunning(r.ID)
			default:
				err = allowed.check(store, r)
			}
			if err == nil {
				err = store.Remove(r.ID)
			}
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), r.ID)
			}
			errs = append(errs, ignoreClosedPipe(err))
		}
		return errors.Join(errs...)
	}
	return cmd
}
