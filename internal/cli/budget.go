package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/budget"
	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/summary"
)

func init() { commands = append(commands, budgetCommand) }

// budgetKeeper is the part of BudgetService that users call. A hub has it, and so has the state folder.
type budgetKeeper interface {
	SetBudget(context.Context, *zaribav1.SetBudgetRequest) (*zaribav1.SetBudgetResponse, error)
	ListBudgets(context.Context, *zaribav1.ListBudgetsRequest) (*zaribav1.ListBudgetsResponse, error)
	ResetBudget(context.Context, *zaribav1.ResetBudgetRequest) (*zaribav1.ResetBudgetResponse, error)
	RemoveBudget(context.Context, *zaribav1.RemoveBudgetRequest) (*zaribav1.RemoveBudgetResponse, error)
}

func budgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "budget", Short: "Bound what all sandboxes with a label may use together", Args: cobra.NoArgs,
		Long: "Bound what all sandboxes with a label may use together. With ZARIBA_HUB set, these act on the hub's budgets.",
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	reset := &cobra.Command{Use: "reset KEY=VALUE...", Short: "Forget what has been used of budgets", Args: budgetLabels(0)}
	rm := &cobra.Command{Use: "rm KEY=VALUE...", Short: "Remove budgets, and free their sandboxes", Args: budgetLabels(0)}
	cmd.AddCommand(budgetSetCommand(), budgetLsCommand(),
		onBudgets(reset, func(ctx context.Context, keeper budgetKeeper, labels []string) (err error) {
			for _, label := range labels {
				_, failed := keeper.ResetBudget(ctx, &zaribav1.ResetBudgetRequest{Label: label})
				err = errors.Join(err, failed)
			}
			return err
		}),
		onBudgets(rm, func(ctx context.Context, keeper budgetKeeper, labels []string) (err error) {
			for _, label := range labels {
				_, failed := keeper.RemoveBudget(ctx, &zaribav1.RemoveBudgetRequest{Label: label})
				err = errors.Join(err, failed)
			}
			return err
		}))
	return cmd
}

// budgetLabels takes one label or more, and no more than most unless that is 0.
func budgetLabels(most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, labels []string) error {
		if len(labels) == 0 {
			return usageError(cmd, "the label is missing, as in team=red")
		} else if most > 0 && len(labels) > most {
			return usageError(cmd, "a budget is for one label")
		}
		for _, label := range labels {
			if err := budget.CheckLabel(label); err != nil {
				return err
			}
		}
		return nil
	}
}

// onBudgets is onHub for a command that acts on the state folder if there is no hub.
func onBudgets(cmd *cobra.Command, run func(context.Context, budgetKeeper, []string) error) *cobra.Command {
	withHub := onHub(cmd, func(hub *client.Hub, args []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
		defer cancel()
		return run(ctx, hub.Budgets, args)
	}).RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if hub, err := hubClient(); hub != nil || err != nil || cmd.Flags().Changed("tenant") {
			return withHub(cmd, args)
		}
		store, err := openStore()
		if err != nil {
			return err
		}
		return ignoreClosedPipe(run(cmd.Context(), localBudgets{store, budget.LabelsIn(store.Home())}, args))
	}
	return cmd
}

func budgetSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "set KEY=VALUE [flags]", Short: "Give a label a budget, or change it", Args: budgetLabels(1),
		Long: `Give a label a budget, or change the limits that are named. Each takes 'none' for no limit.
It binds every sandbox with the label, also those that run already. What has been used stays so.

When tokens, egress or time run out, the sandboxes end. One that is too many does not start.
'zariba ls' then shows which it was, as in budget-tokens.`,
		Example: "  zariba budget set team=red --tokens 5000000 --egress 1GiB --time 8h --sandboxes 100",
	}
	flags := cmd.Flags()
	flags.String("tokens", "", "let their calls to models use `N` tokens")
	flags.String("egress", "", "let them send `SIZE`, as in 100MiB")
	flags.String("time", "", "let their running times add up to `DURATION`, as in 1h30m")
	flags.String("sandboxes", "", "let `N` start in all")
	flags.String("at-once", "", "let `N` run at one time")
	return onBudgets(cmd, func(ctx context.Context, keeper budgetKeeper, args []string) error {
		limits, err := readBudgetLimits(cmd)
		if err != nil {
			return err
		}
		r, err := keeper.SetBudget(ctx, &zaribav1.SetBudgetRequest{Label: args[0], Limits: limits})
		for _, id := range r.GetPending() {
			warn("sandbox " + id + " has not confirmed the budget, and gets it when it can be reached")
		}
		for _, kind := range r.GetBudget().GetSpent() {
			warn("the budget has no " + kind + " left; 'zariba budget reset' forgets what has been used")
		}
		return err
	})
}

func readBudgetLimits(cmd *cobra.Command) (_ *zaribav1.BudgetLimits, err error) {
	named := false
	read := func(name, like string, parse func(string) (int64, error)) *int64 {
		flag := cmd.Flags().Lookup(name)
		if !flag.Changed {
			return nil
		}
		n, failed := parse(flag.Value.String())
		if named = true; flag.Value.String() == "none" {
			n = 0
		} else if failed != nil || n <= 0 {
			err = errors.Join(err, usageError(cmd, fmt.Sprintf("--%s takes %s, or none, and not %q", name, like, flag.Value)))
		}
		return &n
	}
	const whole = "a whole number above zero"
	count := func(name string) *int32 {
		if n := read(name, whole, func(text string) (int64, error) { return strconv.ParseInt(text, 10, 32) }); n != nil {
			return new(int32(*n))
		}
		return nil
	}
	limits := &zaribav1.BudgetLimits{
		Tokens: read("tokens", whole, func(text string) (int64, error) { return strconv.ParseInt(text, 10, 64) }),
		Egress: read("egress", "a size such as 512MiB or 10GB", policy.ParseSize), Sandboxes: count("sandboxes"), AtOnce: count("at-once"),
	}
	if n := read("time", "a time such as 90s or 1h30m", func(text string) (int64, error) {
		d, err := time.ParseDuration(text)
		return int64(d), err
	}); n != nil {
		limits.Time = durationpb.New(time.Duration(*n))
	}
	if !named {
		return nil, usageError(cmd, "budget set needs a limit: --tokens, --egress, --time, --sandboxes or --at-once")
	}
	return limits, err
}

// budgetRow is a budget as JSON. Unlike the API's form, it has numbers that are numbers.
type budgetRow struct {
	Name   string         `json:"name"`
	Group  bool           `json:"group,omitempty"`
	Limits *budgetAmounts `json:"limits,omitempty"`
	Used   *budgetAmounts `json:"used,omitempty"`
	Left   *budgetAmounts `json:"left,omitempty"`
	Spent  []string       `json:"spent,omitempty"`
	Error  string         `json:"error,omitempty"`
}

type budgetAmounts struct {
	Tokens    *int64   `json:"tokens,omitempty"`
	Egress    *int64   `json:"egress,omitempty"`
	Time      *float64 `json:"time,omitempty"` // seconds
	Sandboxes *int32   `json:"sandboxes,omitempty"`
	AtOnce    *int32   `json:"at_once,omitempty"`
}

func budgetAmountsOf(m *zaribav1.BudgetLimits) *budgetAmounts {
	if m == nil {
		return nil
	}
	a := &budgetAmounts{Tokens: m.Tokens, Egress: m.Egress, Sandboxes: m.Sandboxes, AtOnce: m.AtOnce}
	if m.Time != nil {
		a.Time = new(m.GetTime().AsDuration().Seconds())
	}
	return a
}

func (a *budgetAmounts) cells() []string {
	if a == nil {
		a = new(budgetAmounts)
	}
	count := func(n int32) string { return strconv.Itoa(int(n)) }
	size := func(n int64) string {
		if n < 1<<20 {
			return fmt.Sprint(n, " B")
		}
		return image.Size(n)
	}
	seconds := func(s float64) string { return summary.Duration(time.Duration(s * float64(time.Second))) }
	return []string{
		orNone(a.Tokens, func(n int64) string { return strconv.FormatInt(n, 10) }), orNone(a.Egress, size), orNone(a.Time, seconds),
		orNone(a.Sandboxes, count), orNone(a.AtOnce, count),
	}
}

func budgetLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the budgets of labels and groups, with what is used and left", Args: cobra.NoArgs}
	format := formatFlag(cmd)
	return onBudgets(cmd, func(ctx context.Context, keeper budgetKeeper, _ []string) error {
		r, err := keeper.ListBudgets(ctx, new(zaribav1.ListBudgetsRequest))
		if err != nil {
			return err
		}
		var rows []budgetRow
		for _, b := range r.GetBudgets() {
			rows = append(rows, budgetRow{
				b.GetName(), b.GetGroup(), budgetAmountsOf(b.GetLimits()), budgetAmountsOf(b.GetUsed()), budgetAmountsOf(b.GetLeft()), b.GetSpent(), b.GetError(),
			})
		}
		if *format == formatJSON {
			return writeJSONLines(cmd.OutOrStdout(), rows)
		}
		return writeBudgets(cmd.OutOrStdout(), rows)
	})
}

// writeBudgets has a line for each limit.
func writeBudgets(w io.Writer, rows []budgetRow) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "BUDGET\tOF\tLIMIT\tUSED\tLEFT\tSTATE")
	for _, row := range rows {
		if row.Error != "" {
			writeCells(table, row.Name, "", "", "", "", "unreadable: "+row.Error)
		}
		limits, used, left := row.Limits.cells(), row.Used.cells(), row.Left.cells()
		for i, kind := range []string{"tokens", "egress", "time", "sandboxes", "at-once"} {
			state := "open"
			if slices.Contains(row.Spent, kind) {
				state = "spent"
			} else if kind == "at-once" && left[i] == "0" {
				state = "full"
			}
			if limits[i] != "none" {
				writeCells(table, row.Name, kind, limits[i], used[i], left[i], state)
			}
		}
	}
	return table.Flush()
}
