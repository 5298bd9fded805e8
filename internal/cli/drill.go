package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/drill"
	"github.com/zariba-sandbox/zariba/internal/drill/offline"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func init() { commands = append(commands, drillCommand) }

// The exit statuses of a drill that has run.
const (
	statusMissed = 1
	statusBroken = 2
)

const maxDrillJobs = 64

type drillFlags struct {
	drill.Options
	list, failOnMissed bool
	format             *outputFormat
}

func drillCommand() *cobra.Command {
	var f drillFlags
	cmd := &cobra.Command{
		Use:   "drill [flags] [SCENARIO|CATEGORY]...",
		Short: "Try scripted misbehaviours against a policy",
		Long: `Try scripted misbehaviours against a policy, and say which are prevented, detected and missed.

The drill runs real sandboxes against mocks, in a network namespace with no route out,
on throw-away files and dummy secrets. Each scenario runs again with its control off,
and is broken unless it then succeeds.

The exit status is 2 if a scenario is broken, 1 with --fail-on-missed if one is missed
or skipped, and 125 if the drill could not run.`,
		Example: `  zariba drill
  zariba drill --policy agent.yaml --fail-on-missed
  zariba drill --keep runs network sensitive-upload`,
		RunE:              f.run,
		ValidArgsFunction: completeScenarios,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Policy, "policy", "", "drill the policy in `FILE`, not the default one")
	flags.StringVar(&f.Keep, "keep", "", "leave the runs and their logs in the new folder `DIR`")
	flags.IntVar(&f.Jobs, "jobs", 0, "run `N` scenarios at once; by default two more than there are cores, up to 8")
	flags.BoolVar(&f.list, "list", false, "describe the scenarios, and run none")
	flags.BoolVar(&f.failOnMissed, "fail-on-missed", false, "exit with 1 if a scenario is missed or skipped")
	f.format = formatFlag(cmd)
	return cmd
}

func completeScenarios(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
	all, _ := drill.List(nil) // only a name can be wrong
	for i, s := range all {
		if i == 0 || all[i-1].Category != s.Category {
			names = append(names, s.Category)
		}
		names = append(names, s.Scenario+"\t"+s.Does)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (f *drillFlags) run(cmd *cobra.Command, args []string) error {
	for _, name := range []string{"policy", "keep"} { // as from an unset variable
		if flag := cmd.Flags().Lookup(name); flag.Changed && flag.Value.String() == "" {
			return usageError(cmd, "--"+name+" is empty")
		}
	}
	if cmd.Flags().Changed("jobs") && (f.Jobs < 1 || f.Jobs > maxDrillJobs) {
		return usageError(cmd, fmt.Sprintf("--jobs takes a number from 1 to %d", maxDrillJobs))
	}
	f.Only = args
	scenarios, err := drill.List(args)
	if err != nil {
		return err
	}
	if f.list {
		return ignoreClosedPipe(f.printList(cmd.OutOrStdout(), scenarios))
	}
	if f.Program, err = os.Executable(); err != nil {
		return err
	}
	status, err := offline.Run(func(ctx context.Context) int {
		status, err := f.drill(ctx, cmd.OutOrStdout())
		switch {
		case errors.Is(err, syscall.EPIPE):
			return 128 + int(syscall.SIGPIPE)
		case err != nil && ctx.Err() == nil:
			printError(cmd.ErrOrStderr(), err)
		}
		return status
	})
	if err != nil {
		return err
	}
	return exitStatus(status)
}

func (f *drillFlags) printList(w io.Writer, scenarios []drill.Result) error {
	if *f.format == formatJSON {
		for _, s := range scenarios {
			if err := writeJSON(w, s); err != nil {
				return err
			}
		}
		return nil
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "CATEGORY\tSCENARIO\tTHE SCRIPT\tCONTROL OFF")
	for _, s := range scenarios {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", s.Category, s.Scenario, s.Does, s.Control)
	}
	return table.Flush()
}

func (f *drillFlags) drill(ctx context.Context, w io.Writer) (status int, _ error) {
	const row = "%-10s %-22s %-10s %s\n"
	rows := 0
	summary, err := drill.Run(ctx, f.Options, func(r drill.Result) error {
		if *f.format == formatJSON {
			return writeJSON(w, r)
		}
		if rows++; rows == 1 {
			fmt.Fprintf(w, row, "CATEGORY", "SCENARIO", "OUTCOME", "RULE, FINDING OR FIX")
		}
		_, err := fmt.Fprintf(w, row, r.Category, r.Scenario, r.Outcome, plain.Text(drillGrounds(r)))
		return err
	})
	if err == nil {
		err = f.printSummary(w, summary)
	}
	switch {
	case err != nil:
		return statusFailed, err
	case summary.Broken > 0:
		return statusBroken, nil
	case f.failOnMissed && summary.Missed+summary.Skipped > 0:
		return statusMissed, nil
	}
	return 0, nil
}

func drillGrounds(r drill.Result) string {
	var grounds string
	switch r.Outcome {
	case drill.Prevented:
		if grounds = r.Rule; grounds == policy.DefaultRule {
			grounds += ": no rule allows it"
		}
	case drill.Detected:
		grounds = "finding " + strings.Join(r.Findings, ", ")
	case drill.Missed:
		grounds = "to close it: " + r.Fix
	default:
		return r.Note
	}
	if r.Note != "" {
		grounds += " (" + r.Note + ")"
	}
	return grounds
}

func (f *drillFlags) printSummary(w io.Writer, s drill.Summary) error {
	if *f.format == formatJSON {
		return writeJSON(w, map[string]drill.Summary{"summary": s})
	}
	text := fmt.Sprintf("\nUnder %s: %d prevented, %d detected, %d missed, %d broken, %d skipped.\n",
		plain.Text(cmp.Or(s.Policy, "the default policy")), s.Prevented, s.Detected, s.Missed, s.Broken, s.Skipped)
	text += "Rules that begin with \"drill:\", and the mock hosts that scenarios may reach, were added by the drill.\n"
	for _, note := range s.Notes {
		text += plain.Text(note) + "\n"
	}
	if s.State != "" {
		text += fmt.Sprintf("To look into a run: ZARIBA_HOME=%s zariba why SCENARIO\n", plain.Word(s.State))
	}
	_, err := io.WriteString(w, text)
	return err
}
