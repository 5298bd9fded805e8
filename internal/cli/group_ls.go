package cli

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/peer"
)

// groupListing is one row of group ls.
type groupListing struct {
	Name string `json:"name"`
	// State is starting, running, degraded, paused, frozen, stopped or unreadable.
	State    string          `json:"state"`
	Start    string          `json:"start,omitempty"`
	Started  time.Time       `json:"started,omitzero"`
	Snapshot string          `json:"snapshot,omitempty"`
	Hosted   bool            `json:"hosted,omitempty"`
	Members  []memberListing `json:"members"`
	Error    string          `json:"error,omitempty"`
}

type memberListing struct {
	Service      string   `json:"service"`
	Address      string   `json:"address"`
	ID           string   `json:"id,omitempty"`
	State        string   `json:"state"` // as in ls, or absent if it has no sandbox
	Status       *int     `json:"status,omitempty"`
	Restrictions []string `json:"restrictions,omitempty"`
}

func groupLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls [GROUP]", Short: "List the groups, or the members of one", Args: cobra.MaximumNArgs(1)}
	format := formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		rows, err := listGroups(cmd, args)
		switch {
		case err != nil:
			return err
		case *format == formatJSON:
			return writeJSONLines(cmd.OutOrStdout(), rows)
		case len(args) == 1 && len(rows) == 1 && len(rows[0].Members) > 0:
			return ignoreClosedPipe(writeMembers(cmd.OutOrStdout(), rows[0]))
		}
		return ignoreClosedPipe(writeGroups(cmd.OutOrStdout(), rows))
	}
	return cmd
}

// listLocalGroups lists all, unless it is given names.
func listLocalGroups(cmd *cobra.Command, names []string) (rows []groupListing, _ error) {
	store, err := openStore()
	if err != nil {
		return nil, err
	}
	groups, asked := sweptGroups(cmd, store), len(names) > 0
	if !asked {
		if names, err = groups.Names(); err != nil {
			return nil, err
		}
	}
	all, err := localSite{store}.list(cmd.Context(), nil)
	for _, name := range names {
		row := groupListing{Name: name, State: "starting", Members: []memberListing{}}
		switch start, err := groups.Current(name); {
		case !groups.Has(name) && asked:
			return nil, err
		case !groups.Has(name):
			continue
		case err == nil:
			if row = listGroup(start, all); len(groups.StartIDs(name)) > 1 {
				row.State = "starting"
			}
		case !errors.Is(err, group.ErrUnknown):
			row.State, row.Error = "unreadable", err.Error()
		}
		rows = append(rows, row)
	}
	return rows, err
}

func listGroup(start *group.Start, all []target) groupListing {
	row := groupListing{Name: start.Name, Start: start.ID, Started: start.Time, Snapshot: start.Snapshot}
	own := slices.DeleteFunc(slices.Clone(all), func(t target) bool { return t.row().Labels[group.StartLabel] != start.ID })
	membership, failed := peer.Membership{Members: start.Plan.Members()}, false
	var live []string
	for _, s := range start.Plan.Services {
		membership.Service = s.Name
		m := memberListing{Service: s.Name, Address: membership.Addr().String(), State: "absent"}
		if t := memberOf(own, s.Name); t != nil {
			r := t.row()
			if m.ID, m.State, m.Status, m.Restrictions = r.ID, r.State, r.Status, r.Restrictions; !r.ended() {
				live = append(live, r.State)
			} else if r.State != "exited" || r.Status == nil || *r.Status != 0 {
				failed = true
			}
		} else if !slices.Contains(start.Ended, s.Name) && !start.Plan.Awaits(s.Name, group.Completed) {
			failed = true // it has been removed, and nothing says that it ended well
		}
		row.Members = append(row.Members, m)
	}
	switch live = slices.Compact(live); {
	case len(live) == 0:
		row.State = "stopped"
	case len(live) == 1 && (live[0] != "running" || !failed):
		row.State = live[0]
	default:
		row.State = "degraded"
	}
	return row
}

// words says what is out of the ordinary about a member, too.
func (m memberListing) words() string {
	words := m.State
	for _, restriction := range m.Restrictions {
		if restriction != "paused" && restriction != "frozen" {
			words += "," + restriction
		}
	}
	return words
}

func writeGroups(w io.Writer, rows []groupListing) error {
	const listedRunes = 100
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAME\tSTATE\tSTARTED\tSERVICES")
	for _, row := range rows {
		var services, unusual, usual []string
		for _, m := range row.Members {
			words := m.words()
			if m.Status != nil {
				m.Service += fmt.Sprintf(" (%s %d)", words, *m.Status)
			} else if words != "running" {
				m.Service += " (" + words + ")"
			}
			if services = append(services, m.Service); words == "running" || words == "exited" && m.Status != nil && *m.Status == 0 {
				usual = append(usual, m.Service)
			} else {
				unusual = append(unusual, m.Service)
			}
		}
		if len(strings.Join(services, ", ")) > listedRunes { // the cut must not hide a member that has failed or is isolated
			services = slices.Concat(unusual, usual)
		}
		if row.Hosted {
			row.State += " on the hub"
		}
		started := "-"
		if !row.Started.IsZero() {
			started = row.Started.Local().Format(time.DateTime)
		}
		writeCells(table, row.Name, row.State, started, cutRunes(strings.Join(services, ", "), listedRunes)+row.Error)
	}
	return table.Flush()
}

func writeMembers(w io.Writer, row groupListing) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ID\tNAME\tADDRESS\tSTATE\tSTATUS")
	for _, m := range row.Members {
		status := "-"
		if m.Status != nil {
			status = strconv.Itoa(*m.Status)
		}
		writeCells(table, m.ID, row.Name+"/"+m.Service, m.Address, m.words(), status)
	}
	return table.Flush()
}
