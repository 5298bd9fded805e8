package cli

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policytest"
)

// statusCaseFailed is the exit status when a policy does not decide as a case expects.
const statusCaseFailed = 1

func policyTestCommand() *cobra.Command {
	var opts policy.Options
	var replay string
	cmd := &cobra.Command{
		Use:   "test POLICY (CASES... | --replay NAME)",
		Short: "Run table cases against a policy, or replay a past run against it",
		Long: "Test judges each case in the files CASES, and exits with 1 if any fails. With --replay it\n" +
			"reads the log of the sandbox NAME instead, and lists each decision that POLICY would\n" +
			"have made otherwise. It starts nothing and sends nothing.",
		Example: "  zariba policy test agent.yaml agent.cases.yaml\n" +
			"  zariba policy test tighter.yaml --replay last",
	}
	format, keyFile := formatFlag(cmd), keyFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		flags := cmd.Flags()
		if !flags.Changed("policy") && len(args) > 0 {
			opts.File, args = args[0], args[1:]
		}
		switch replays := flags.Changed("replay"); {
		case opts.File == "":
			return usageError(cmd, "name a policy file")
		case replays == (len(args) > 0):
			return usageError(cmd, "give either files of cases or --replay NAME")
		case replays:
			return readLog(cmd, replay, *keyFile, func(l *sandboxLog) error { return replayLog(cmd, l, opts, *format) })
		}
		return runCases(cmd, opts, args, *format)
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.File, "policy", "", "the policy `FILE`, if it is not the first argument")
	flags.StringVar(&replay, "replay", "", "replay the log of the sandbox `NAME`")
	flags.StringArrayVar(&opts.Allow, "allow", nil, "also allow `HOST[:PORT]`, as run does")
	flags.StringArrayVar(&opts.Secrets, "secret", nil, "also bind `VAR@HOST`, as run does")
	return cmd
}

func runCases(cmd *cobra.Command, opts policy.Options, files []string, format outputFormat) error {
	p, err := loadCompiled(&opts)
	faults := []error{err}
	var cases []policytest.Case
	for _, file := range files {
		more, err := policytest.ReadCases(file)
		cases, faults = append(cases, more...), append(faults, err)
	}
	if err := errors.Join(faults...); err != nil {
		return err
	}
	var out strings.Builder
	failed := 0
	for _, c := range cases {
		r, err := c.Run(cmd.Context(), p, opts.Workspace)
		if !r.Passed {
			failed++
		}
		switch {
		case err != nil:
		case format == formatJSON:
			err = writeJSON(&out, r)
		case r.Passed:
			fmt.Fprintf(&out, "ok    %s\n", plain.Text(r.Name))
		default:
			fmt.Fprintf(&out, "FAIL  %s  (%s)\n      want: %s\n      got:  %s\n", plain.Text(r.Name), plain.Text(r.Place), outcomeWords(r.Want), outcomeWords(r.Got))
		}
		faults = append(faults, err)
	}
	if err := errors.Join(faults...); err != nil {
		return err
	}
	if format == formatText {
		fmt.Fprintf(&out, "%d passed, %d failed\n", len(cases)-failed, failed)
	}
	if _, err := io.WriteString(cmd.OutOrStdout(), out.String()); ignoreClosedPipe(err) != nil || failed == 0 {
		return ignoreClosedPipe(err)
	}
	return exitStatus(statusCaseFailed)
}

func outcomeWords(o policytest.Outcome) string {
	words := o.Outcome
	if o.Rule != "" {
		words += " [" + o.Rule + "]"
	}
	if o.Reason != "" {
		words += " " + o.Reason
	}
	return plain.Text(words)
}
