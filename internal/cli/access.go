package cli

import (
	"cmp"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/retention"
)

func init() { commands = append(commands, tokenCommand, whoamiCommand, auditCommand) }

// auditPage is the most entries that a hub returns at once.
const auditPage = 1000

var tokenRoles = map[string]zaribav1.Role{
	"viewer": zaribav1.Role_ROLE_VIEWER, "operator": zaribav1.Role_ROLE_OPERATOR, "admin": zaribav1.Role_ROLE_ADMIN,
}

// onHub makes cmd a command that needs a hub, and gives it --tenant.
func onHub(cmd *cobra.Command, run func(hub *client.Hub, args []string) error) *cobra.Command {
	tenant := cmd.Flags().String("tenant", "", "with a root token, act in `TENANT` (default: $ZARIBA_TENANT, or the token's own)")
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		hub, err := hubClient()
		switch {
		case err != nil:
		case hub == nil:
			err = fmt.Errorf("'%s' needs a hub: set ZARIBA_HUB to its URL, and ZARIBA_TOKEN", cmd.CommandPath())
		case *tenant != "":
			config := hub.Config()
			config.Tenant = *tenant
			hub, err = client.Dial(config)
		case cmd.Flags().Changed("tenant"): // as from an unset variable
			err = usageError(cmd, "--tenant is empty")
		}
		if err != nil {
			return err
		}
		return ignoreClosedPipe(run(hub, args))
	}
	return cmd
}

// tokenRow is a token, less its secret.
type tokenRow struct {
	Name      string    `json:"name"`
	Tenant    string    `json:"tenant"`
	Role      string    `json:"role"`
	Root      bool      `json:"root,omitempty"`
	Created   time.Time `json:"created"`
	CreatedBy string    `json:"created_by,omitempty"`
	Expires   time.Time `json:"expires,omitzero"`
}

func newTokenRow(t *zaribav1.Token) tokenRow {
	row := tokenRow{
		Name: t.GetName(), Tenant: t.GetTenant(), Role: strings.ToLower(strings.TrimPrefix(t.GetRole().String(), "ROLE_")),
		Root: t.GetRoot(), Created: t.GetCreated().AsTime(), CreatedBy: t.GetCreatedBy(),
	}
	if t.GetExpires() != nil {
		row.Expires = t.GetExpires().AsTime()
	}
	return row
}

func (t tokenRow) rights() string {
	if t.Root {
		return t.Role + ",root"
	}
	return t.Role
}

func (t tokenRow) expiry() string {
	if t.Expires.IsZero() {
		return "never"
	}
	return t.Expires.Local().Format(time.DateTime)
}

func tokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "token", Short: "Make, list and revoke the tokens of a hub", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return usageError(cmd, "token takes create, ls or revoke") },
	}
	cmd.AddCommand(tokenCreateCommand(), tokenListCommand(), tokenRevokeCommand())
	return cmd
}

func tokenCreateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create NAME --role ROLE",
		Short: "Make a token, and print its secret once",
		Long: "Make a token and print its secret, of which the hub keeps only a hash. A viewer reads. An operator also starts and\n" +
			"steers sandboxes, and reads their files and evidence. An admin also sets policies and tokens. A tenant exists from its first token.",
		Example: "  zariba token create ci --role operator --expires 30d\n  zariba token create ops --role admin --tenant research",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return usageError(cmd, "token create takes the name of the token's holder")
			}
			return nil
		},
	}
	role := cmd.Flags().String("role", "", "the `ROLE`: viewer, operator or admin")
	expires := cmd.Flags().String("expires", "", "let it last for `TIME`, such as 12h or 30d (default: as long as your own)")
	root := cmd.Flags().Bool("root", false, "let it act in every tenant and on the hub as a whole")
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, args []string) error {
		request := &zaribav1.CreateTokenRequest{Name: plain.Valid(args[0]), Role: tokenRoles[strings.ToLower(*role)], Root: *root}
		if request.GetRole() == zaribav1.Role_ROLE_UNSPECIFIED {
			return usageError(cmd, fmt.Sprintf("--role takes viewer, operator or admin, not %q", *role))
		}
		if cmd.Flags().Changed("expires") {
			lifetime := retention.ParseAge(*expires)
			if lifetime <= 0 {
				return usageError(cmd, fmt.Sprintf("--expires takes a time above zero, such as 12h or 30d, not %q", *expires))
			}
			request.Lifetime = durationpb.New(lifetime)
		}
		made, err := askHub(cmd.Context(), hub, hub.Access.CreateToken, request)
		if err != nil {
			return err
		}
		row := newTokenRow(made.GetToken())
		if *format == formatJSON {
			return writeJSON(cmd.OutOrStdout(), struct {
				tokenRow
				Secret string `json:"secret"`
			}{row, made.GetSecret()})
		}
		fmt.Fprintln(cmd.ErrOrStderr(), plain.Text(fmt.Sprintf("zariba: made the token %s (%s) in tenant %s; it expires: %s", row.Name, row.rights(), row.Tenant, row.expiry())))
		_, err = fmt.Fprintln(cmd.OutOrStdout(), plain.Text(made.GetSecret()))
		return err
	})
}

func tokenListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the tenant's tokens", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		response, err := askHub(cmd.Context(), hub, hub.Access.ListTokens, new(zaribav1.ListTokensRequest))
		if err != nil {
			return err
		}
		var rows []tokenRow
		for _, token := range response.GetTokens() {
			rows = append(rows, newTokenRow(token))
		}
		if *format == formatJSON {
			return writeJSONLines(cmd.OutOrStdout(), rows)
		}
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "NAME\tROLE\tCREATED\tBY\tEXPIRES")
		for _, t := range rows {
			writeCells(table, t.Name, t.rights(), t.Created.Local().Format(time.DateTime), t.CreatedBy, t.expiry())
		}
		return table.Flush()
	})
}

// writeCells writes one row of a table as inert text.
func writeCells(table io.Writer, cells ...string) {
	for i, cell := range cells {
		cells[i] = plain.Text(cmp.Or(cell, "-"))
	}
	fmt.Fprintln(table, strings.Join(cells, "\t"))
}

func tokenRevokeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "revoke NAME...", Short: "Revoke tokens, and end the calls that they have open", Args: cobra.MinimumNArgs(1)}
	return onHub(cmd, func(hub *client.Hub, names []string) error {
		var errs []error
		for _, name := range names {
			_, err := askHub(cmd.Context(), hub, hub.Access.RevokeToken, &zaribav1.RevokeTokenRequest{Name: plain.Valid(name)})
			if errs = append(errs, err); err == nil {
				fmt.Fprintln(cmd.OutOrStdout(), plain.Text(name))
			}
		}
		return errors.Join(errs...)
	})
}

func whoamiCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "whoami", Short: "Show the hub, the tenant and the role that commands act with", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	keyOnly := cmd.Flags().Bool("hub-key", false, "print only the hub's public key, in the form that --key reads")
	cmd.MarkFlagsMutuallyExclusive("format", "hub-key")
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		me, err := askHub(cmd.Context(), hub, hub.Access.WhoAmI, new(zaribav1.WhoAmIRequest))
		if err != nil {
			return err
		}
		out, token, key := cmd.OutOrStdout(), newTokenRow(me.GetToken()), ed25519.PublicKey(me.GetHubKey())
		switch {
		case *keyOnly:
			der, err := x509.MarshalPKIXPublicKey(key)
			if err != nil {
				return err
			}
			return pem.Encode(out, &pem.Block{Type: "PUBLIC KEY", Bytes: der})
		case *format == formatJSON:
			return writeJSON(out, struct {
				tokenRow
				Tenants []string `json:"tenants"`
				Hub     string   `json:"hub"`
				Version string   `json:"version"`
				HubKey  string   `json:"hub_key"`
			}{token, me.GetTenants(), hub.Config().URL, me.GetVersion(), evidence.Fingerprint(key)})
		}
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		writeCells(table, "name", token.Name)
		writeCells(table, "tenant", token.Tenant)
		writeCells(table, "role", token.rights())
		writeCells(table, "expires", token.expiry())
		if token.Root {
			writeCells(table, "tenants", strings.Join(me.GetTenants(), ", "))
		}
		writeCells(table, "hub", hub.Config().URL+", release "+me.GetVersion())
		writeCells(table, "hub key", evidence.Fingerprint(key))
		return table.Flush()
	})
}

// auditRow is one entry of the audit trail.
type auditRow struct {
	ID      uint64    `json:"id"`
	Time    time.Time `json:"time"`
	Tenant  string    `json:"tenant"`
	Actor   string    `json:"actor"`
	Peer    string    `json:"peer,omitempty"`
	Action  string    `json:"action"`
	Sandbox string    `json:"sandbox,omitempty"`
	Detail  string    `json:"detail,omitempty"`
	Outcome string    `json:"outcome"`
}

func auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "audit",
		Short:   "List who changed what on a hub, newest first",
		Example: "  zariba audit --since 24h --actor ci\n  zariba audit --limit 0 --format json > audit.jsonl",
		Args:    cobra.NoArgs,
	}
	flags, format := cmd.Flags(), formatFlag(cmd)
	limit := flags.Uint("limit", 100, "print at most `N` entries; 0 prints all")
	sinceText := flags.String("since", "", "only entries after `TIME`: 10m for that long ago, or 2026-01-31T14:00:00Z")
	actor, sandbox := flags.String("actor", "", "only what the token `NAME` did"), flags.String("sandbox", "", "only what was done to the sandbox `ID`")
	return onHub(cmd, func(hub *client.Hub, _ []string) error {
		since, err := parseMoment("--since", *sinceText, time.Now())
		if err != nil {
			return usageError(cmd, err.Error())
		}
		out := cmd.OutOrStdout()
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		request, printed := &zaribav1.ListAuditRequest{Limit: auditPage}, uint(0)
		for more := true; more; {
			page, err := askHub(cmd.Context(), hub, hub.Access.ListAudit, request)
			if err != nil {
				return err
			}
			if *format == formatText && request.GetBefore() == 0 {
				fmt.Fprintln(table, "ID\tTIME\tACTOR\tACTION\tSANDBOX\tOUTCOME\tDETAIL")
			}
			more = len(page.GetEntries()) > 0
			for _, e := range page.GetEntries() {
				row := auditRow{e.GetId(), e.GetTime().AsTime(), e.GetTenant(), e.GetActor(), e.GetPeer(), e.GetAction(), e.GetSandbox(), e.GetDetail(), e.GetOutcome()}
				if request.Before = row.ID; row.Time.Before(since) || printed == *limit && *limit > 0 {
					more = false
					break
				}
				if *actor != "" && row.Actor != *actor || *sandbox != "" && row.Sandbox != *sandbox {
					continue
				}
				if printed++; *format == formatText {
					writeCells(table, strconv.FormatUint(row.ID, 10), row.Time.Local().Format(time.DateTime), row.Actor, row.Action, row.Sandbox,
						cutRunes(row.Outcome, listedCommandRunes), cutRunes(row.Detail, shownRunes))
				} else if err := writeJSON(out, row); err != nil {
					return err
				}
			}
			if err := table.Flush(); err != nil {
				return err
			}
		}
		return nil
	})
}
