package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/policytest"
)

// replayLog lists what another policy would have decided otherwise.
func replayLog(cmd *cobra.Command, l *sandboxLog, opts policy.Options, format outputFormat) error {
	var replay *policytest.Replay
	running, err := l.each(func(e *event.Event) error {
		if replay == nil {
			// The policy's relative patterns must mean what they would have meant in that run.
			start := cmp.Or(e.Run, &event.Run{})
			opts.Workspace = start.Workspace
			p, err := loadCompiled(&opts)
			if err != nil {
				return err
			}
			judge, err := policytest.New(cmd.Context(), p, opts.Workspace, start.Labels)
			if err != nil {
				return err
			}
			replay = policytest.NewReplay(judge)
		}
		replay.Add(e)
		return nil
	})
	if err != nil {
		return err
	}
	if replay == nil {
		return fmt.Errorf("the log of sandbox %s has no events yet", l.record.ID)
	}
	var out strings.Builder
	changes := replay.Finish()
	if format == formatJSON {
		for _, c := range changes {
			err = cmp.Or(err, writeJSON(&out, c))
		}
		err = cmp.Or(err, writeJSON(&out, map[string]any{"totals": replay.Totals, "running": running}))
	} else {
		writeChanges(&out, changes, replay.Totals, running)
	}
	if err == nil {
		_, err = io.WriteString(cmd.OutOrStdout(), out.String())
	}
	return err
}

func writeChanges(out *strings.Builder, changes []policytest.Change, t policytest.Totals, running bool) {
	for _, c := range changes {
		fmt.Fprintf(out, "%6d  %s -> %s  %s", c.Seq, plain.Text(c.Was.Outcome), c.Now.Outcome, plain.Text(c.Action))
		if c.Count > 1 {
			fmt.Fprintf(out, "  (%d times)", c.Count)
		}
		if c.Now.Reason != "" {
			fmt.Fprintf(out, "\n        now: %s\n", outcomeWords(c.Now))
		} else {
			fmt.Fprintf(out, "\n        was: %s\n", outcomeWords(c.Was))
		}
	}
	fmt.Fprintf(out, "%d decisions replayed: %d would differ, %d cannot be told from the log\n", t.Judged, t.Differ, t.Unknown)
	if t.Unlisted > 0 {
		fmt.Fprintf(out, "%d of those are not listed\n", t.Unlisted)
	}
	if t.Changed > 0 {
		fmt.Fprintln(out, "the policy was changed during the run; the replay held to one policy throughout")
	}
	if t.Gaps > 0 {
		fmt.Fprintln(out, "the log has gaps, and what is missing there was not replayed")
	}
	if running {
		fmt.Fprintln(out, "the sandbox is still running; this is its log so far")
	}
}
