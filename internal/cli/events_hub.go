package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/search"
)

func init() { commands = append(commands, exportsCommand) }

// askHub has the hub answer the question, with the engine that ask uses.
func (q *eventsRun) askHub(cmd *cobra.Command, hub *client.Hub) error {
	query := &zaribav1.EventQuery{Selector: q.labels, Where: q.where}
	if !q.since.IsZero() {
		query.Since = timestamppb.New(q.since.Time)
	}
	if !q.until.IsZero() {
		query.Until = timestamppb.New(q.until.Time)
	}
	if q.tally != nil {
		return q.countOnHub(cmd, hub, query)
	}
	stream, err := hub.Events.StreamEvents(cmd.Context(), &zaribav1.StreamEventsRequest{Query: query, Follow: q.follow, Limit: q.limit})
	if err != nil {
		return err
	}
	defer stream.Close()
	for stream.Receive() {
		origins := map[string]*event.Origin{}
		for _, o := range stream.Msg().GetOrigins() {
			origins[o.GetId()] = &event.Origin{ID: o.GetId(), Name: o.GetName(), Tenant: o.GetTenant(), Labels: o.GetLabels()}
		}
		for _, found := range stream.Msg().GetEvents() {
			e := new(event.Event)
			if err := json.Unmarshal([]byte(found.GetJson()), e); err != nil {
				return fmt.Errorf("the hub has sent an event that cannot be read: %w", err)
			}
			if err := q.print.event(cmp.Or(origins[e.Sandbox], &event.Origin{ID: e.Sandbox}), e); err != nil {
				return err
			}
		}
		if q.note(stream.Msg().GetTrouble()); q.follow {
			if err := q.flush(); err != nil {
				return err
			}
		}
	}
	return stream.Err()
}

func (q *eventsRun) countOnHub(cmd *cobra.Command, hub *client.Hub, query *zaribav1.EventQuery) error {
	g := q.grouping
	answer, err := hub.Events.AggregateEvents(cmd.Context(),
		&zaribav1.AggregateEventsRequest{Query: query, GroupBy: g.By, Sum: g.Sum, Top: uint32(min(g.Top, 1<<30)), Patient: true})
	if err != nil {
		return err
	} else if answer.GetPartial() {
		return errors.New("the hub could not count all of that in its time for one question; narrow it with --since or --selector")
	}
	q.note(answer.GetTrouble())
	var groups []search.Group
	for _, group := range answer.GetGroups() {
		if len(group.GetKeys()) != len(g.By) {
			return errors.New("the hub has sent a group that cannot be read")
		}
		groups = append(groups, search.Group{Keys: group.GetKeys(), Count: group.GetCount(), Sum: group.GetSum()})
	}
	if all := answer.GetGroupCount(); all > uint64(len(groups)) && len(groups) != g.Top {
		printError(cmd.ErrOrStderr(), fmt.Errorf("the hub gives only the largest %d of the %d groups", len(groups), all))
	}
	return q.printGroups(groups)
}

func (q *eventsRun) note(t *zaribav1.EventTrouble) {
	q.query.Trouble = search.Trouble{Undecided: t.GetUndecided(), FirstFailure: errors.New(t.GetFirstFailure()), UnreadableLogs: t.GetUnreadableLogs()}
	for _, text := range t.GetUnreadable() {
		q.query.Trouble.Unreadable = append(q.query.Trouble.Unreadable, &search.LogError{Err: errors.New(text)})
	}
}

// exportRow is a line of the exports command.
type exportRow struct {
	Name        string    `json:"name"`
	Kind        string    `json:"kind"`
	Lag         uint64    `json:"lag"`
	Sent        uint64    `json:"sent"`
	Failures    uint64    `json:"failures"`
	Refused     uint64    `json:"refused"`
	Undecided   uint64    `json:"undecided"`
	LastSuccess time.Time `json:"last_success,omitzero"`
	Error       string    `json:"error,omitempty"`
}

func exportsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "exports",
		Short: "Show how far the hub's exports have come",
		Long:  "List the exports that the hub's operator has set up for this tenant. LAG is how many events each has yet to go through.",
		Args:  cobra.NoArgs, ValidArgsFunction: cobra.NoFileCompletions,
	}
	format := formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		hub, err := hubClient()
		if hub == nil {
			return cmp.Or(err, errors.New("exports needs a hub, and ZARIBA_HUB is not set; 'zariba events --format' exports without one"))
		}
		answer, err := hub.Events.ListExports(cmd.Context(), new(zaribav1.ListExportsRequest))
		if err != nil {
			return err
		}
		var rows []exportRow
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		for _, x := range answer.GetExports() {
			row := exportRow{Name: x.GetName(), Kind: x.GetKind(), Lag: x.GetLagEvents(), Sent: x.GetSent(), Failures: x.GetFailures(), Refused: x.GetRefused(), Undecided: x.GetUndecided(), Error: x.GetError()}
			if x.GetLastSuccess() != nil {
				row.LastSuccess = x.GetLastSuccess().AsTime()
			}
			rows = append(rows, row)
		}
		if *format == formatJSON {
			return writeJSONLines(cmd.OutOrStdout(), rows)
		}
		fmt.Fprintln(table, "NAME\tKIND\tLAG\tSENT\tFAILURES\tREFUSED\tUNDECIDED\tLAST SUCCESS\tERROR")
		for _, r := range rows {
			last := "-"
			if !r.LastSuccess.IsZero() {
				last = r.LastSuccess.Local().Format(time.DateTime)
			}
			fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%d\t%d\t%d\t%s\t%s\n", plain.Text(r.Name), plain.Text(r.Kind), r.Lag, r.Sent, r.Failures, r.Refused, r.Undecided, last, cmp.Or(plain.Text(r.Error), "-"))
		}
		return ignoreClosedPipe(table.Flush())
	}
	return cmd
}
