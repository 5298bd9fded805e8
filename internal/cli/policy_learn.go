package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/learn"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func policyLearnCommand() *cobra.Command {
	var base string
	cmd := &cobra.Command{
		Use:   "learn NAME",
		Short: "Print a small policy that lets a past run pass",
		Long: "Learn reads a sandbox's log, best that of a run with \"mode: learn\", and prints a policy that allows\n" +
			"what the run did. It leaves out what raised a finding. With --policy, the result extends and enforces\n" +
			"that file, and so keeps its secrets, limits and denials, which the log does not hold.",
		Example: "  zariba run --policy base.yaml -- npm ci\n" +
			"  zariba policy learn last --policy base.yaml > learnt.yaml\n" +
			"  zariba run --policy learnt.yaml -- npm ci",
		Args: cobra.ExactArgs(1),
	}
	keyFile := keyFlag(cmd)
	cmd.Flags().StringVar(&base, "policy", "", "extend `FILE`, the policy that the run had, and add only what it lacks")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if cmd.Flags().Changed("policy") {
			if base == "" {
				return errors.New("the policy file's name is empty")
			}
			if base, err = filepath.Abs(base); err != nil {
				return err
			}
		}
		return readLog(cmd, args[0], *keyFile, func(l *sandboxLog) error { return learnFrom(cmd, l, base) })
	}
	return cmd
}

func learnFrom(cmd *cobra.Command, l *sandboxLog, baseFile string) error {
	var run *learn.Run
	opts := policy.Options{Home: os.Getenv("HOME")}
	running, err := l.each(func(e *event.Event) (err error) {
		if run == nil {
			var base *policy.Policy
			if opts.Workspace = cmp.Or(e.Run, &event.Run{}).Workspace; baseFile != "" {
				// Its faults are best told of the file itself.
				if _, err = loadCompiled(&policy.Options{File: baseFile, Workspace: opts.Workspace}); err != nil {
					return err
				}
				if base, err = policy.Parse([]byte(learn.Header(baseFile)), opts); err != nil {
					return err
				}
			}
			run = learn.New(base)
		}
		return run.Observe(e)
	})
	if err != nil {
		return err
	}
	if run == nil {
		return fmt.Errorf("the log of sandbox %s has no events yet", l.record.ID)
	}
	result, err := run.Policy(baseFile)
	if err != nil {
		return err
	}
	if _, err := policy.Parse(result.Text, opts); err != nil && baseFile != "" {
		return fmt.Errorf("what the run did cannot be added to that policy: %w", err)
	}
	notes := result.Notes
	if running {
		notes = append(notes, "The sandbox is still running; this is its log so far, without the uninspected flows that are open")
	}
	if baseFile == "" {
		notes = append(notes, "The log holds no secrets, files, limits, denials or network.hosts; --policy FILE keeps those of the run's policy")
	}
	for _, note := range notes {
		fmt.Fprintln(cmd.ErrOrStderr(), "zariba: "+note)
	}
	_, err = cmd.OutOrStdout().Write(result.Text)
	return err
}
