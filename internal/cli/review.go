package cli

import (
	"bufio"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/review"
	"github.com/zariba-sandbox/zariba/internal/snapshot"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func init() { commands = append(commands, diffCommand, applyCommand) }

// statusConflict is the exit status of an apply that was refused.
const statusConflict = 1

// reviewed is what diff and apply work on.
type reviewed struct {
	*review.Review
	id      string
	running bool
	whole   bool // no path was picked or left out
	changes []review.Change
}

// reviewCommand gives cmd its arguments, and has it act on the changes that they pick.
func reviewCommand(cmd *cobra.Command, act func(*reviewed) error) *cobra.Command {
	except := cmd.Flags().StringArray("except", nil, "leave out the file or folder `PATH` (repeat for more)")
	cmd.ValidArgsFunction = completeName
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return oneName(cmd, args)
		}
		t, err := findTarget(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		store, err := t.folder()
		if err != nil {
			return err
		}
		record, err := store.Find(t.row().ID)
		if err != nil {
			return err
		}
		r := &reviewed{id: record.ID, whole: len(args) == 1 && len(*except) == 0}
		if r.running, err = store.Running(record.ID); err != nil {
			return err
		}
		if r.Review, err = review.Open(store.Dir(record.ID), record.Workspace); err != nil {
			return fmt.Errorf("sandbox %s has nothing to review: %w", record.ID, err)
		}
		defer r.Close()
		only, err := r.Paths(args[1:])
		left, otherErr := r.Paths(*except)
		if err = errors.Join(err, otherErr); err != nil {
			return err
		}
		if r.changes, err = r.Changes(review.Selection{Only: only, Except: left}); err != nil {
			return fmt.Errorf("%w; --except leaves a path out", err)
		}
		return act(r)
	}
	return cmd
}

func diffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff NAME [PATH...]",
		Short: "Show what a sandbox has changed in a workspace under review",
		Long:  "Show what 'zariba apply' would change, for a sandbox whose files.workspace is review.\nA PATH starts from the workspace.",
	}
	names := cmd.Flags().Bool("names", false, "list the changes without their lines")
	return reviewCommand(cmd, func(r *reviewed) error {
		out := bufio.NewWriter(cmd.OutOrStdout())
		var errs []error
		for i := range r.changes {
			c := &r.changes[i]
			if _, err := fmt.Fprintln(out, c.Line()); err != nil {
				break // Flush has it too
			}
			if !*names {
				lines, err := r.Diff(c)
				errs = append(errs, err)
				fmt.Fprint(out, lines)
			}
		}
		if r.running {
			printError(cmd.ErrOrStderr(), fmt.Errorf("sandbox %s is still running, and may change more", r.id))
		}
		return errors.Join(append(errs, ignoreClosedPipe(out.Flush()))...)
	})
}

func applyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply NAME [PATH...]",
		Short: "Make an ended sandbox's changes in the real workspace",
		Long: "Make the changes that 'zariba diff' shows, and list them. A PATH starts from the workspace.\n" +
			"If any of them would overwrite what has changed meanwhile, none is made and the status is 1.",
	}
	return reviewCommand(cmd, func(r *reviewed) error {
		if r.running {
			return fmt.Errorf("sandbox %s is still running, and could change what you have reviewed; end it with 'zariba stop %[1]s'", r.id)
		}
		conflicts := slices.DeleteFunc(slices.Clone(r.changes), func(c review.Change) bool { return !c.Conflict })
		for _, c := range conflicts {
			printError(cmd.ErrOrStderr(), fmt.Errorf("%s: %w", plain.Word(c.Name()), review.ErrConflict))
		}
		if len(conflicts) > 0 {
			printError(cmd.ErrOrStderr(), errors.New("nothing was applied; --except leaves a path out"))
			return exitStatus(statusConflict)
		}
		made, err := r.Apply(r.changes)
		if err == nil && r.whole {
			err = r.Finish()
		}
		out := bufio.NewWriter(cmd.OutOrStdout())
		for _, c := range r.changes[:made] {
			fmt.Fprintln(out, c.Line())
		}
		return errors.Join(err, ignoreClosedPipe(out.Flush()))
	})
}

// checkApplied fails if removing a sandbox could lose changes that are held for review.
func checkApplied(store *state.Store, record *state.Record) error {
	if changed := snapshot.Unreviewed(store.Dir(record.ID)); len(changed) > 0 {
		return fmt.Errorf("sandbox %s holds changes to its files.write, in %s; --discard throws them away", record.ID, strings.Join(changed, " and "))
	}
	if !review.Touched(store.Dir(record.ID)) {
		return nil
	}
	r, err := review.Open(store.Dir(record.ID), record.Workspace)
	if err == nil {
		defer r.Close()
		if changes, err := r.Changes(review.Selection{}); err == nil && len(changes) == 0 {
			return nil
		}
	} else if errors.Is(err, review.ErrNone) {
		return nil
	}
	return fmt.Errorf("sandbox %s has changes that were never applied, and stays; see 'zariba diff %[1]s', or add --discard", record.ID)
}
