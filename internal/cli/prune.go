package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/retention"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func init() { commands = append(commands, pruneCommand, retentionCommand) }

const day = 24 * time.Hour

// removal holds the flags that let rm and prune remove what they otherwise keep.
type removal struct{ findings, discard, unreachable bool }

func (f *removal) register(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.findings, "findings", false, "also remove a sandbox that has findings, evidence or an unreadable log")
	cmd.Flags().BoolVar(&f.discard, "discard", false, "also remove a sandbox whose changes are held for review")
}

// check fails if a sandbox that has ended must stay.
func (f removal) check(store *state.Store, r *state.Record) error {
	var errs []error
	if !f.findings {
		if why := retention.Evidence(store, r.ID); why != "" {
			errs = append(errs, fmt.Errorf("sandbox %s %s, and stays; save it with 'zariba evidence %[1]s -o FILE', and add --findings", r.ID, why))
		}
	}
	if !f.discard {
		errs = append(errs, checkApplied(store, r))
	}
	return errors.Join(errs...)
}

// limitFlags adds the flags for limits to cmd, and returns what reads them.
func limitFlags(cmd *cobra.Command) func() (retention.Limits, error) {
	age := cmd.Flags().String("older-than", "", "remove the sandboxes that ended more than `AGE` ago, such as 12h or 30d")
	size := cmd.Flags().String("max-size", "", "remove the oldest sandboxes until all take up `SIZE` at most, such as 10GiB")
	return func() (l retention.Limits, err error) {
		if cmd.Flags().Changed("older-than") {
			if l.Age = retention.ParseAge(*age); l.Age <= 0 {
				return l, usageError(cmd, fmt.Sprintf("--older-than takes a time above zero, such as 12h or 30d, not %q", *age))
			}
		}
		if cmd.Flags().Changed("max-size") {
			if l.Bytes, err = policy.ParseSize(*size); err != nil {
				return l, usageError(cmd, "--max-size: "+err.Error())
			}
		}
		return l, nil
	}
}

func pruneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prune [--older-than AGE] [--max-size SIZE]",
		Short: "Remove old sandboxes, but for the evidence of findings",
		Long: "Remove the ended sandboxes that are past an age or a total size, the oldest first, and print their ids.\n" +
			"Without limits, those of 'zariba retention' apply. Images have 'zariba image prune'.",
		Example: "  zariba prune --older-than 30d\n  zariba prune --max-size 10GiB --dry-run",
		Args:    cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
	}
	var allowed removal
	allowed.register(cmd)
	readLimits, dry := limitFlags(cmd), cmd.Flags().Bool("dry-run", false, "only print what would be removed")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		limits, err := readLimits()
		if err != nil {
			return err
		}
		store, err := openStore()
		if err == nil && limits == (retention.Limits{}) {
			limits, err = retention.Load(store)
		}
		if err != nil {
			return err
		} else if limits == (retention.Limits{}) {
			return usageError(cmd, "prune needs --older-than or --max-size, since no retention is set")
		}
		var errs []error
		total, err := limits.Apply(store, time.Now(), func(c retention.Candidate) bool {
			err := allowed.check(store, c.Record)
			if err != nil {
				printError(cmd.ErrOrStderr(), err)
				return false
			}
			if !*dry {
				err = store.Remove(c.ID)
			}
			if errs = append(errs, err); err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), c.ID)
			}
			return err == nil
		})
		if limits.Bytes > 0 && total > limits.Bytes {
			printError(cmd.ErrOrStderr(), fmt.Errorf("the sandboxes that stay take up %s, which is over the limit", image.Size(total)))
		}
		return errors.Join(append(errs, err)...)
	}
	return cmd
}

func retentionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retention [--older-than AGE] [--max-size SIZE] | --off",
		Short: "Show or set the limits past which sandboxes are removed unasked",
		Long: "Show or replace the limits that a run applies when it has ended, once an hour at most. There are none at first.\n" +
			"They never remove a sandbox that has findings, evidence, an unreadable log or changes held for review.",
		Example: "  zariba retention --older-than 30d --max-size 10GiB",
		Args:    cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
	}
	readLimits, off := limitFlags(cmd), cmd.Flags().Bool("off", false, "keep every sandbox")
	cmd.MarkFlagsMutuallyExclusive("off", "older-than")
	cmd.MarkFlagsMutuallyExclusive("off", "max-size")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		limits, err := readLimits()
		if err != nil {
			return err
		}
		store, err := openStore()
		switch {
		case err != nil:
		case *off || limits != retention.Limits{}:
			err = limits.Save(store)
		default:
			limits, err = retention.Load(store)
		}
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), describeLimits(limits))
		}
		return err
	}
	return cmd
}

func describeLimits(l retention.Limits) string {
	var when []string
	if l.Age > 0 && l.Age%day == 0 {
		when = append(when, fmt.Sprintf("%dd after they end", l.Age/day))
	} else if l.Age > 0 {
		when = append(when, l.Age.String()+" after they end")
	}
	if l.Bytes > 0 {
		when = append(when, "while all take up more than "+image.Size(l.Bytes))
	}
	if when == nil {
		return "sandboxes stay until rm or prune removes them"
	}
	return "sandboxes without findings are removed " + strings.Join(when, ", and ")
}

// applyRetention follows a run. It spares what has ended since that began, so that a run's log is there when it returns.
func applyRetention(store *state.Store, began time.Time) {
	limits, err := retention.Load(store)
	if limits != (retention.Limits{}) && retention.TakeTurn(store) {
		_, err = limits.Apply(store, time.Now(), func(c retention.Candidate) bool {
			return c.End.Before(began) && removal{}.check(store, c.Record) == nil && store.Remove(c.ID) == nil
		})
	}
	if err != nil {
		printError(os.Stderr, fmt.Errorf("retention: %w", err))
	}
}
