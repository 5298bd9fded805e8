package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/evidence"
	"github.com/zariba-sandbox/zariba/internal/story"
)

func init() { commands = append(commands, whyCommand) }

func whyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "why NAME [SEQ]",
		Short: "Explain an event, back to the tool call that caused it",
		Long: "Print what led to the event SEQ: its connection, its process and that one's ancestors, the tool call,\n" +
			"the model's response, and the task. A link that no id supports is marked as inferred.\n" +
			"For a child it goes on to the process and the tool call that asked for it.\n" +
			"Without SEQ, explain the last denial, question or finding of medium severity or more.\n" +
			"NAME is an id, a name, 'last' or a bundle. On a damaged log, what is intact is used and the status is 1.",
		Example: "  zariba why last\n  zariba why build 412 --format json",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 1 || len(args) > 2 {
				return usageError(cmd, "why takes a sandbox (an id, a name or 'last') and perhaps the number of an event")
			}
			return nil
		},
		ValidArgsFunction: completeName,
	}
	format, key := formatFlag(cmd), keyFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		var seq uint64
		if len(args) == 2 {
			if seq, err = strconv.ParseUint(strings.TrimPrefix(args[1], "#"), 10, 64); err != nil || seq == 0 {
				return usageError(cmd, fmt.Sprintf("SEQ is the number of an event, from 1, as 'zariba events' shows it, not %q", args[1]))
			}
		}
		return readLog(cmd, args[0], *key, func(l *sandboxLog) error {
			survey := story.NewSurvey()
			_, damage := l.each(survey.Add)
			if damage != nil && (!isDamage(damage) || cmp.Or(seq, 1) > survey.Events()) {
				return damage
			}
			chain, err := survey.Why(l.again, seq)
			if err == nil {
				survey.Ascend(chain, otherLogs(cmd, *key))
			}
			switch {
			case err != nil:
			case *format == formatJSON:
				err = writeJSON(cmd.OutOrStdout(), chain)
			default:
				err = chain.WriteText(cmd.OutOrStdout())
			}
			return cmp.Or(ignoreClosedPipe(err), damage)
		})
	}
	return cmd
}

// otherLogs opens the logs of a sandbox's ancestors. One that is damaged is not followed.
func otherLogs(cmd *cobra.Command, key string) story.Opener {
	return func(sandbox string, use func(*story.Survey, story.Log) error) error {
		return readLog(cmd, sandbox, key, func(l *sandboxLog) error {
			survey := story.NewSurvey()
			if _, err := l.each(survey.Add); err != nil {
				return err
			}
			return use(survey, l.again)
		})
	}
}

func isDamage(err error) bool {
	_, damaged := errors.AsType[*evidence.Damage](err)
	_, alarmed := errors.AsType[hubAlarm](err)
	return damaged || alarmed || errors.Is(err, errUnsealed)
}

// again reads the log anew from its start. It is a story.Log.
func (l *sandboxLog) again(visit func(*event.Event) error) (err error) {
	anew := *l
	if anew.Reader, err = l.source.open(); err != nil {
		return err
	}
	defer func() { _ = anew.Close() }()
	_, err = anew.each(visit)
	return err
}
