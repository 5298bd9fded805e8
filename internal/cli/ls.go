package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
	"github.com/zariba-sandbox/zariba/internal/summary"
)

// listedCommandRunes is how much of a command the table shows.
const listedCommandRunes = 60

func init() { commands = append(commands, lsCommand) }

// listing is one row of ls.
type listing struct {
	*state.Record
	State string `json:"state"` // running, paused, frozen, unreadable, or the record's outcome
	Error string `json:"error,omitempty"`
}

func lsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:               "ls",
		Short:             "List sandboxes, newest first",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	format := formatFlag(cmd)
	selector := cmd.Flags().StringArray("selector", nil, "list only sandboxes with the label `K=V` (repeat to require several)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		store, err := openStore()
		if err != nil {
			return err
		}
		records, err := selectSandboxes(store, *selector)
		if err != nil {
			return err
		}
		rows := make([]listing, len(records))
		for i, r := range records {
			if rows[i], err = newListing(store, r); err != nil {
				return err
			}
		}
		for _, row := range rows {
			if row.State == "frozen" {
				defer tellOfEvidence(cmd.ErrOrStderr(), store, row.ID)
			}
		}
		if *format == formatText {
			return ignoreClosedPipe(writeListings(cmd.OutOrStdout(), rows))
		}
		for _, row := range rows {
			if err := writeJSON(cmd.OutOrStdout(), row); err != nil {
				return ignoreClosedPipe(err)
			}
		}
		return nil
	}
	return cmd
}

func newListing(store *state.Store, r *state.Record) (listing, error) {
	if r.Err != nil {
		return listing{r, "unreadable", r.Err.Error()}, nil
	}
	if r.Outcome == "" {
		if running, err := store.Running(r.ID); running || err != nil {
			row := listing{Record: r, State: "running"}
			for _, halted := range []string{"paused", "frozen"} {
				if slices.Contains(r.Restrictions, halted) {
					row.State = halted
				}
			}
			return row, err
		}
		if ended, err := store.Find(r.ID); err == nil { // since it was read
			r = ended
		}
	}
	return listing{Record: r, State: cmp.Or(string(r.Outcome), "warden-lost")}, nil
}

func writeListings(w io.Writer, rows []listing) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := fmt.Fprintln(table, "ID\tNAME\tSTATE\tSTATUS\tSTARTED\tTIME\tCOMMAND"); err != nil {
		return err
	}
	for _, row := range rows {
		status, took := "-", "-"
		if row.Status != nil {
			status = strconv.Itoa(*row.Status)
			took = summary.Duration(row.End.Sub(row.Start))
		} else if row.Outcome == "" && row.State != "warden-lost" && row.Err == nil {
			for _, restriction := range row.Restrictions {
				if restriction != "paused" && restriction != "frozen" {
					row.State += "," + restriction
				}
			}
			took = summary.Duration(time.Since(row.Start))
		}
		command := []rune(plain.Command(row.Command))
		if len(command) > listedCommandRunes {
			command = append(command[:listedCommandRunes-1], '…')
		}
		if _, err := fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", row.ID, plain.Text(cmp.Or(row.Name, "-")),
			plain.Text(row.State), status, row.Start.Local().Format(time.DateTime), took, string(command)); err != nil {
			return err
		}
	}
	return table.Flush()
}
