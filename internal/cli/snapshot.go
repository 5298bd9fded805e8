package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/sandbox"
	"github.com/zariba-sandbox/zariba/internal/snapshot"
	"github.com/zariba-sandbox/zariba/internal/warden"
)

func init() { commands = append(commands, snapshotCommand, snapshotsCommand) }

func snapshotCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "snapshot NAME SNAP", Short: "Save a running sandbox's memory and files",
		Long: "Save a running sandbox's memory and files as SNAP. It runs on after a brief pause.\n" +
			"'zariba run --from SNAP' starts any number of sandboxes from there, and 'zariba snapshots' lists them.",
		Example:           "  zariba snapshot agent ready\n  zariba run --from ready --detach --name try1",
		ValidArgsFunction: completeName,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) != 2 {
				return usageError(cmd, "snapshot needs a sandbox's name, and one for the snapshot")
			}
			return nil
		},
	}
	replace := cmd.Flags().Bool("replace", false, "take the place of a snapshot that has the name")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return steer(cmd, args[0], func(_ context.Context, warden wardenClient) (string, error) {
			// It takes as long as the sandbox is large.
			saved, err := warden.Snapshot(cmd.Context(), &zaribav1.SnapshotRequest{Name: args[1], Replace: *replace})
			return fmt.Sprintf("is saved as %s: %s, in a pause of %v", args[1], image.Size(int64(saved.GetSize())), saved.GetPause().AsDuration().Round(time.Millisecond)), err
		})
	}
	return cmd
}

func openSnapshots() (*snapshot.Store, error) {
	store, err := openStore()
	if err != nil {
		return nil, err
	}
	return snapshot.OpenStore(store)
}

// restore has r start from a snapshot. The caller closes r.From and r.Image, even after an error.
func restore(r *warden.Run, name string) error {
	store, err := snapshot.OpenStore(r.Store)
	if err != nil {
		return err
	}
	from, err := store.Open(name)
	if err != nil {
		return err
	}
	return r.Restore(from)
}

func snapshotsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "snapshots", Short: "List and remove snapshots", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		store, err := openSnapshots()
		if err != nil {
			return err
		}
		_ = store.Collect() // so that the sizes are all there is; rm reports a failure
		entries, err := store.List()
		if err != nil {
			return err
		}
		if format.String() == "json" {
			return writeJSONLines(cmd.OutOrStdout(), entries)
		}
		programs, _ := sandbox.FindPrograms() // without them, no memory can be resumed
		build, _ := programs.Build()
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "NAME\tTAKEN\tOF\tSIZE\tRESTORES\tCOMMAND")
		for _, e := range entries {
			restores := "memory and files"
			if e.Error != "" {
				fmt.Fprintf(table, "%s\t-\t-\t-\tnothing\t%s\n", plain.Text(e.Name), plain.Text(e.Error))
				continue
			} else if e.Kernel.Build != build {
				restores = "files only"
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%.60s\n", plain.Text(e.Name), e.Time.Local().Format(time.DateTime), plain.Text(e.Sandbox),
				image.Size(e.Size), plain.Text(strings.Join(append([]string{restores}, e.Restrictions...), ", ")), plain.Text(strings.Join(e.Command, " ")))
		}
		return ignoreClosedPipe(table.Flush())
	}
	cmd.AddCommand(&cobra.Command{
		Use: "rm SNAP...", Short: "Remove snapshots; sandboxes that started from them run on", Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, names []string) error {
			store, err := openSnapshots()
			if err != nil {
				return err
			}
			var errs []error
			for _, name := range names {
				err := store.Remove(name)
				if errs = append(errs, err); err == nil {
					fmt.Fprintln(cmd.OutOrStdout(), name)
				}
			}
			return errors.Join(errs...)
		},
	})
	return cmd
}
