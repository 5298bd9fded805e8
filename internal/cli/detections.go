package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/detect"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func init() { commands = append(commands, detectionsCommand) }

func detectionsCommand() *cobra.Command {
	var file string
	var source bool
	cmd := &cobra.Command{
		Use:   "detections [--policy FILE | --source]",
		Short: "List the detection rules in force",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if source {
				_, err := io.WriteString(cmd.OutOrStdout(), detect.Defaults)
				return err
			}
			p, err := policy.Load(policy.Options{File: file, Home: os.Getenv("HOME")})
			if err != nil {
				return err
			}
			engine, err := detect.New(p.Detections)
			if err == nil {
				err = errors.Join(p.Respond.CheckRules(engine.IDs())...)
			}
			if err != nil {
				return err
			}
			return listDetections(cmd.OutOrStdout(), p, engine.Rules())
		},
	}
	cmd.Flags().StringVar(&file, "policy", "", "apply the rule files and responses of this policy `FILE`")
	cmd.Flags().BoolVar(&source, "source", false, "print the default rules as a rule file")
	cmd.MarkFlagsMutuallyExclusive("policy", "source")
	return cmd
}

func listDetections(out io.Writer, p *policy.Policy, rules []policy.DetectionRule) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ID\tSEVERITY\tRESPONSE\tATT&CK\tFROM\tABOUT")
	for _, r := range rules {
		var severities, responses, attacks []string
		heuristic := ""
		for _, c := range slices.SortedStableFunc(slices.Values(r.Cases), func(a, b policy.DetectionCase) int {
			return slices.Index(policy.Severities, a.Severity) - slices.Index(policy.Severities, b.Severity)
		}) {
			severities, attacks = append(severities, c.Severity), append(attacks, c.Attack)
			responses = append(responses, string(p.Respond.For(r.ID.Text, c.Severity, c.Respond).Action))
			if c.Heuristic {
				heuristic = "Heuristic. "
			}
		}
		slices.Sort(attacks)
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", r.ID.Text, distinctWords(severities), distinctWords(responses), distinctWords(attacks),
			plain.Text(r.Origin), plain.Text(heuristic+cmp.Or(r.About, r.Cases[0].Message.Text)))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, w := range p.Detections.Waivers {
		line := fmt.Sprintf("%s disables %s", w.Origin, w.Rule.Text)
		if w.When.Text != "" {
			line = fmt.Sprintf("%s excepts from %s: %s", w.Origin, w.Rule.Text, w.When.Text)
		}
		if _, err := fmt.Fprintln(out, plain.Text(line)); err != nil {
			return err
		}
	}
	return nil
}

// distinctWords joins words with commas, without empty ones and without one that repeats the last.
func distinctWords(words []string) string {
	return cmp.Or(strings.Trim(strings.Join(slices.Compact(words), ","), ","), "-")
}
