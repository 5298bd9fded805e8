package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/ocsf"
	"github.com/zariba-sandbox/zariba/internal/query"
)

// followInterval is how often --follow looks for more.
const followInterval = 25 * time.Millisecond

func init() { commands = append(commands, eventsCommand) }

func eventsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events NAME",
		Short: "Print what a sandbox did",
		Long: "Print the events in a sandbox's log, checking its signatures on the way.\n" +
			"NAME is an id, a name, 'last' or a bundle. On a damaged log, what is intact is printed and the status is 1.",
		Example: `  zariba events last --where 'verdict == "deny"'
  zariba events build --follow --where 'http.host.endsWith(".github.com")' --format json`,
		Args:              oneName,
		ValidArgsFunction: completeName,
	}
	where := cmd.Flags().StringArray("where", nil, "print only events that meet this `CEL` condition (repeat to require several)")
	follow := cmd.Flags().BoolP("follow", "f", false, "keep printing until the sandbox ends")
	format, key := formatFlag(cmd, string(formatOCSF)), keyFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		p := eventPrinter{out: bufio.NewWriterSize(cmd.OutOrStdout(), 64<<10), format: *format}
		for _, expression := range *where {
			filter, err := query.Compile(expression)
			if err != nil {
				return err
			}
			p.filters = append(p.filters, filter)
		}
		defer p.warn(cmd.ErrOrStderr())
		return readLog(cmd, args[0], *key, func(l *sandboxLog) error {
			for {
				running, err := l.each(p.print)
				if flushErr := p.out.Flush(); err == nil {
					err = flushErr
				}
				if err != nil || !running || !*follow {
					return err
				}
				time.Sleep(followInterval)
			}
		})
	}
	return cmd
}

type eventPrinter struct {
	out     *bufio.Writer
	format  outputFormat
	filters []*query.Filter

	undecided  int // events on which a filter failed
	firstError error
}

func (p *eventPrinter) print(e *event.Event) error {
	for _, filter := range p.filters {
		match, err := filter.Match(e)
		if errors.Is(err, query.ErrTooCostly) {
			return fmt.Errorf("at event %d: %w", e.Seq, err)
		}
		if err != nil {
			if p.undecided++; p.firstError == nil {
				p.firstError = fmt.Errorf("event %d: %w", e.Seq, err)
			}
		}
		if !match {
			return nil
		}
	}
	switch p.format {
	case formatJSON:
		return writeJSON(p.out, e)
	case formatOCSF:
		return writeJSON(p.out, ocsf.Convert(e, version))
	}
	_, err := fmt.Fprintln(p.out, eventText(e))
	return err
}

// warn keeps an event that was left out by accident from passing for one that did not match.
func (p *eventPrinter) warn(w io.Writer) {
	if p.undecided > 0 {
		printError(w, fmt.Errorf("the filter failed on %d of the events, which are left out; the first was %w", p.undecided, p.firstError))
	}
}
