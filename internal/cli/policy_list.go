package cli

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/central"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// policyRow is one version of a hub's policy.
type policyRow struct {
	Name      string    `json:"name"`
	Version   uint32    `json:"version"`
	For       string    `json:"for,omitempty"`
	Priority  int32     `json:"priority,omitempty"`
	WhenStale string    `json:"when_stale,omitempty"`
	Bundles   []string  `json:"bundles,omitempty"`
	Author    string    `json:"author"`
	Created   time.Time `json:"created"`
	Note      string    `json:"note,omitempty"`
	Digest    string    `json:"digest,omitempty"`
	CopyOf    uint32    `json:"copy_of,omitempty"`
	Removed   bool      `json:"removed,omitempty"`

	Sandboxes *zaribav1.PolicyRollout `json:"sandboxes,omitempty"`
	Policy    string                  `json:"policy,omitempty"`
	Files     map[string]string       `json:"files,omitempty"`
}

func newPolicyRow(v *zaribav1.PolicyVersion) policyRow {
	row := policyRow{
		Name: v.GetName(), Version: v.GetVersion(), Priority: v.GetPriority(), Bundles: v.GetBundles(), Author: v.GetAuthor(),
		Created: v.GetCreated().AsTime(), Note: v.GetNote(), Digest: v.GetDigest(), CopyOf: v.GetCopyOf(), Removed: v.GetRemoved(),
	}
	if !row.Removed {
		row.For, row.WhenStale = central.SelectorWords(v), central.StaleWord(v)
	}
	return row
}

func policyListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List a hub's policies, in the order in which they are tried", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		response, err := askHub(cmd.Context(), hub, hub.Policies.ListPolicies, new(zaribav1.ListPoliciesRequest))
		if err != nil {
			return err
		}
		var rows []policyRow
		for _, listed := range response.GetPolicies() {
			row := newPolicyRow(listed.GetVersion())
			row.Sandboxes = listed.GetRollout()
			rows = append(rows, row)
		}
		for _, b := range response.GetBundles() {
			if b.GetError() != "" {
				defer warn("the bundle " + b.GetName() + ": " + b.GetError())
			}
		}
		if *format == formatJSON {
			return writeJSONLines(cmd.OutOrStdout(), rows)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "POLICY\tVERSION\tFOR\tPRIORITY\tBUNDLES\tAUTHOR\tCREATED\tSANDBOXES")
		for _, r := range rows {
			writeCells(table, r.Name, fmt.Sprint(r.Version), r.For, fmt.Sprint(r.Priority), strings.Join(r.Bundles, ","), r.Author,
				r.Created.Local().Format(time.DateTime), rolloutWords(r.Sandboxes))
		}
		if len(response.GetBundles()) > 0 {
			fmt.Fprintln(table, "\nBUNDLE\tREVISION\tCONFIRMED")
		}
		for _, b := range response.GetBundles() {
			confirmed := "never"
			if b.GetConfirmed() != nil {
				confirmed = b.GetConfirmed().AsTime().Local().Format(time.DateTime)
			}
			writeCells(table, b.GetName(), b.GetRevision(), confirmed)
		}
		return table.Flush()
	})
}

func policyHistoryCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "history POLICY", Short: "List the versions of a hub's policy, newest first", Args: argsBetween(1, 1, "policy history takes a policy's name")}
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		// A page holds all that the hub keeps.
		response, err := askHub(cmd.Context(), hub, hub.Policies.ListPolicyVersions, &zaribav1.ListPolicyVersionsRequest{Name: plain.Valid(args[0]), Limit: 1000})
		if err != nil {
			return err
		}
		var rows []policyRow
		for _, v := range response.GetVersions() {
			rows = append(rows, newPolicyRow(v))
		}
		if *format == formatJSON {
			return writeJSONLines(cmd.OutOrStdout(), rows)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "VERSION\tCREATED\tAUTHOR\tFOR\tCHANGE\tNOTE")
		for _, r := range rows {
			change := "pushed"
			if r.Removed {
				change = "removed"
			} else if r.CopyOf != 0 {
				change = fmt.Sprint("back to ", r.CopyOf)
			}
			writeCells(table, fmt.Sprint(r.Version), r.Created.Local().Format(time.DateTime), r.Author, r.For, change, r.Note)
		}
		return table.Flush()
	})
}

// writeInert writes text line by line, so that only its line ends and tabs reach a terminal as they are.
func writeInert(w io.Writer, text string) error {
	var b strings.Builder
	for line := range strings.Lines(text) {
		cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		for i, cell := range cells {
			cells[i] = plain.Text(cell)
		}
		b.WriteString(strings.Join(cells, "\t") + "\n")
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func policyShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show POLICY[@VERSION]",
		Short: "Print a version of a hub's policy, and the files that came with it",
		Args:  argsBetween(1, 2, "policy show takes a policy's name, and perhaps a version"),
	}
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		name, versions, err := versionArgs(cmd, args, 1)
		if err != nil {
			return err
		}
		response, err := askHub(cmd.Context(), hub, hub.Policies.GetPolicy, &zaribav1.GetPolicyRequest{Name: name, Version: versions[0]})
		if err != nil {
			return err
		}
		row := newPolicyRow(response.GetVersion())
		row.Policy, row.Files = policy.PlainText(response.GetSource().GetPolicy()), map[string]string{}
		for name, data := range response.GetSource().GetFiles() {
			row.Files[name] = policy.PlainText(data)
		}
		if *format == formatJSON {
			return writeJSON(cmd.OutOrStdout(), row)
		} else if row.Removed {
			return fmt.Errorf("%s is the policy's removal; 'zariba policy history' lists the versions before it", plain.Text(versionID(response.GetVersion())))
		}
		text := row.Policy
		for _, name := range slices.Sorted(maps.Keys(row.Files)) {
			text = strings.TrimSuffix(text, "\n") + "\n\n==> " + name + " <==\n" + row.Files[name]
		}
		return writeInert(cmd.OutOrStdout(), text)
	})
}

func policyDiffCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "diff POLICY [FROM [TO]]",
		Short: "Compare two versions of a hub's policy; by default, the newest with the one before",
		Args:  argsBetween(1, 3, "policy diff takes a policy's name, and up to two versions"),
	}
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		name, versions, err := versionArgs(cmd, args, 2)
		if err != nil {
			return err
		}
		response, err := askHub(cmd.Context(), hub, hub.Policies.DiffPolicy, &zaribav1.DiffPolicyRequest{Name: name, From: versions[0], To: versions[1]})
		if err != nil {
			return err
		}
		return writeInert(cmd.OutOrStdout(), response.GetDiff())
	})
}

// policyStatusRow says how far one sandbox holds to the hub's policies.
type policyStatusRow struct {
	Sandbox      string    `json:"sandbox"`
	Name         string    `json:"name,omitempty"`
	State        string    `json:"state"`
	Wanted       []string  `json:"wanted,omitempty"`
	Acknowledged []string  `json:"acknowledged,omitempty"`
	Answered     time.Time `json:"answered,omitzero"`
	Reason       string    `json:"reason,omitempty"`
}

func stateWord(s zaribav1.PolicyState) string {
	if s == zaribav1.PolicyState_POLICY_STATE_UNSPECIFIED {
		return "unanswered"
	}
	return strings.ToLower(strings.TrimPrefix(s.String(), "POLICY_STATE_"))
}

func policyStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [NAME]",
		Short: "Show which versions of a hub's policies each running sandbox has acknowledged",
		Args:  argsBetween(0, 1, "policy status takes at most one sandbox"),
	}
	format := formatFlag(cmd)
	selector := cmd.Flags().StringArray("selector", nil, "only sandboxes with the label `K=V` (repeat to require several)")
	only := cmd.Flags().String("policy", "", "only sandboxes that `POLICY` is for")
	return onHub(cmd, func(hub *client.Hub, args []string) (err error) {
		request := &zaribav1.ListPolicyStatusRequest{Sandbox: plain.Valid(strings.Join(args, "")), Policy: plain.Valid(*only)}
		if request.Selector, err = state.ParseLabels(*selector); err != nil {
			return err
		}
		response, err := askHub(cmd.Context(), hub, hub.Policies.ListPolicyStatus, request)
		if err != nil {
			return err
		}
		var rows []policyStatusRow
		for _, s := range response.GetSandboxes() {
			row := policyStatusRow{Sandbox: s.GetSandbox(), Name: s.GetName(), State: stateWord(s.GetState()), Wanted: s.GetWanted(), Acknowledged: s.GetAcknowledged(), Reason: s.GetReason()}
			if s.GetAnswered() != nil {
				row.Answered = s.GetAnswered().AsTime()
			}
			rows = append(rows, row)
		}
		if *format == formatJSON {
			return writeJSONLines(cmd.OutOrStdout(), rows)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "ID\tNAME\tSTATE\tACKNOWLEDGED\tWHY")
		for _, r := range rows {
			if !slices.Equal(r.Wanted, r.Acknowledged) {
				r.Reason = "it is to have [" + strings.Join(r.Wanted, ", ") + "]"
			}
			writeCells(table, r.Sandbox, r.Name, r.State, strings.Join(r.Acknowledged, ", "), r.Reason)
		}
		return table.Flush()
	})
}
