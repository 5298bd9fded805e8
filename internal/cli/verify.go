package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
)

func init() { commands = append(commands, verifyCommand) }

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify NAME|BUNDLE",
		Short: "Check that a sandbox's log, or an evidence bundle, has not been changed",
		Long: "Check every signature in a sandbox's log, and that nothing was changed, removed, reordered or added.\n" +
			"Of a bundle, check every byte. Only --key proves who signed it.\n" +
			"With a hub, check its copy and its receipt, compare this machine's copy with that, and show the hub's alarm.\n" +
			"NAME is an id, a name or 'last'. The status is 0 if the log is intact, 1 if it is not,\n" +
			"and 125 if it could not be checked.",
		Example:           "  zariba verify last\n  zariba verify build --key trusted.pub",
		Args:              oneName,
		ValidArgsFunction: completeName,
	}
	key := keyFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return readLog(cmd, args[0], *key, func(l *sandboxLog) error {
			report, err := verifyLog(l)
			if l.bundle != nil {
				report, err = l.bundle.report(report), cmp.Or(l.bundle.damage, err)
			}
			if hub, ok := l.source.(*hubLog); ok && err == nil {
				var lines string
				lines, err = hub.witness()
				report, err = report+lines, cmp.Or(err, hub.row().alarm())
			}
			if err == nil {
				_, err = fmt.Fprint(cmd.OutOrStdout(), report)
			}
			return err
		})
	}
	return cmd
}

func verifyLog(l *sandboxLog) (report string, _ error) {
	var events, gaps uint64
	running, err := l.each(func(e *event.Event) error {
		events++
		if e.Kind == event.Gap {
			gaps++
		}
		// The record is not signed, so an edit to it could give a name to another sandbox's log.
		if name := l.record.Name; e.Seq == 1 && e.Kind == event.SandboxStart && e.Run != nil && name != "" && name != e.Run.Name {
			return &evidence.Damage{Problem: fmt.Sprintf("it was started under the name %q, but its record says %q", e.Run.Name, name)}
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	verdict := "is intact"
	switch {
	case l.bundle != nil && l.bundle.Log.Unfinished:
		verdict = "is whole up to when the bundle was taken; the sandbox had not ended"
	case running && l.target.row().State == stateUnreachable:
		verdict = "is intact as far as the hub has it"
	case running:
		verdict = "is intact so far; the sandbox is still running"
	case l.Ending() == evidence.Sealed:
		verdict = "is intact but incomplete: it was sealed after its warden died"
	case l.Ending() == evidence.WriteFailed:
		verdict = "is intact but incomplete: its warden could not write every event"
	}
	report = fmt.Sprintf("the log of sandbox %s %s\n  events  %d\n", l.record.ID, verdict, events)
	if gaps > 0 {
		report += fmt.Sprintf("  gaps    %d; see: zariba events %s --where 'kind == \"gap\"'\n", gaps, l.name())
	}
	return report + fmt.Sprintf("  chain   %s\n  key     %s\n", l.Chain(), evidence.Fingerprint(l.key)), nil
}
