package cli

import (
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

	// Only a hub knows these, and the states starting and unreachable.
	Node     string `json:"node,omitempty"`
	Owner    string `json:"owner,omitempty"`
	Identity string `json:"identity,omitempty"`
	Alarm    string `json:"alarm,omitempty"`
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
		targets, err := selectTargets(cmd.Context(), *selector)
		if err != nil {
			return err
		}
		rows := make([]listing, len(targets))
		for i, t := range targets {
			if rows[i] = t.row(); rows[i].State == "frozen" {
				defer tellOfEvidence(cmd.ErrOrStderr(), t)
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

func runningListing(r *state.Record) listing {
	row := listing{Record: r, State: "running"}
	for _, halted := range []string{"paused", "frozen"} {
		if slices.Contains(r.Restrictions, halted) {
			row.State = halted
		}
	}
	return row
}

// ended reports whether the sandbox is known to have ended.
func (l listing) ended() bool { return l.Outcome != "" || l.State == "warden-lost" }

func writeListings(w io.Writer, rows []listing) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	ofHub := len(rows) > 0 && rows[0].Node != ""
	if ofHub {
		fmt.Fprintln(table, "ID\tNAME\tNODE\tOWNER\tSTATE\tSTATUS\tSTARTED\tTIME\tCOMMAND")
	} else {
		fmt.Fprintln(table, "ID\tNAME\tSTATE\tSTATUS\tSTARTED\tTIME\tCOMMAND")
	}
	for _, row := range rows {
		status, took := "-", "-"
		if row.Status != nil {
			status = strconv.Itoa(*row.Status)
			took = summary.Duration(row.End.Sub(row.Start))
		} else if !row.ended() && row.Err == nil {
			for _, restriction := range row.Restrictions {
				if restriction != "paused" && restriction != "frozen" {
					row.State += "," + restriction
				}
			}
			took = summary.Duration(time.Since(row.Start))
		}
		if row.Alarm != "" {
			row.State += ",alarm"
		}
		cells := []string{row.ID, row.Name}
		if ofHub {
			cells = append(cells, cutRunes(row.Node, listedCommandRunes), row.Owner)
		}
		writeCells(table, append(cells, row.State, status, row.Start.Local().Format(time.DateTime), took, cutRunes(plain.Command(row.Command), listedCommandRunes))...)
	}
	return table.Flush()
}

func cutRunes(text string, limit int) string {
	if runes := []rune(text); len(runes) > limit {
		return string(runes[:limit-1]) + "…"
	}
	return text
}
