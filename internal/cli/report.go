package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/story"
)

func init() { commands = append(commands, reportCommand) }

var reportFormats = map[string]func(*story.Report, io.Writer) error{
	"text": (*story.Report).WriteText,
	"html": (*story.Report).WriteHTML,
	"json": func(r *story.Report, w io.Writer) error { return writeJSON(w, r) },
}

func reportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "report NAME",
		Short: "Tell a whole run, in the terminal or as one HTML file",
		Long: "Tell what a sandbox did: its findings with their causes and responses, denials, approvals, destinations,\n" +
			"model and tool calls, processes and timeline. NAME is an id, a name, 'last' or a bundle.\n" +
			"On a damaged log, the report has what is intact and the status is 1.",
		Example:           "  zariba report last\n  zariba report build -o build.html",
		Args:              oneName,
		ValidArgsFunction: completeName,
	}
	format := cmd.Flags().String("format", "", "`FORMAT` is text, html or json (default: by the ending of -o, else text)")
	_ = cmd.RegisterFlagCompletionFunc("format", // fails only if there is no such flag
		cobra.FixedCompletions([]string{"text", "html", "json"}, cobra.ShellCompDirectiveNoFileComp))
	output, key := cmd.Flags().StringP("output", "o", "-", "write to `FILE`"), keyFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		byEnding := map[string]string{".html": "html", ".htm": "html", ".json": "json"}[strings.ToLower(filepath.Ext(*output))]
		write := reportFormats[cmp.Or(strings.ToLower(*format), byEnding, "text")]
		if write == nil {
			return usageError(cmd, fmt.Sprintf("--format takes text, html or json, not %q", *format))
		}
		return readLog(cmd, args[0], *key, func(l *sandboxLog) error {
			var damage error
			// The file is opened first, so that a bad name is refused before a long log is read.
			err := writeOutput(*output, cmd.OutOrStdout(), func(w io.Writer) error {
				survey := story.NewSurvey()
				var running bool
				if running, damage = l.each(survey.Add); damage != nil && !isDamage(damage) {
					return damage
				}
				report, err := survey.Report(l.again, l.record.ID, l.integrity(running, damage))
				if err != nil {
					return err
				}
				return write(report, w)
			})
			if err == nil && *output != "-" {
				fmt.Fprintln(cmd.ErrOrStderr(), "zariba: wrote", plain.Word(*output))
			}
			return cmp.Or(ignoreClosedPipe(err), damage)
		})
	}
	return cmd
}

// integrity describes a log that has been read to its end, or to damage.
func (l *sandboxLog) integrity(running bool, damage error) story.Integrity {
	switch {
	case errors.Is(damage, errUnsealed):
		damage = errors.New("the log's warden is gone, and it has not been sealed")
	case damage != nil:
	case l.bundle == nil:
		damage = l.target.row().alarm()
	case l.bundle.damage != nil:
		damage = fmt.Errorf("in the bundle, %w", l.bundle.damage)
	}
	i := story.IntegrityOf(l.Reader, l.key, running, damage)
	if damage == nil && l.bundle != nil && l.bundle.Log.Unfinished {
		i.State, i.Detail = story.Running, "every signature holds up to when the bundle was taken"
	}
	if l.bundle != nil && l.bundle.signer == "" {
		i.Detail += "; who signed the bundle is not proved"
	}
	return i
}
