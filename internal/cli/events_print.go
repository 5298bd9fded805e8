package cli

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export/otlp"
	"github.com/zariba-sandbox/zariba/internal/export/parquet"
	"github.com/zariba-sandbox/zariba/internal/ocsf"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/search"
)

const (
	formatOTLP    outputFormat = "otlp"
	formatParquet outputFormat = "parquet"
)

// eventPrinter writes events in one format.
type eventPrinter struct {
	event func(*event.Origin, *event.Event) error
	flush func() error // writes what it holds back, if the format lets it
	end   func() error
}

func newEventPrinter(w io.Writer, format outputFormat, many bool) eventPrinter {
	nothing := func() error { return nil }
	p := eventPrinter{flush: nothing, end: nothing}
	switch format {
	case formatJSON:
		p.event = func(_ *event.Origin, e *event.Event) error { return writeJSON(w, e) }
	case formatOCSF:
		p.event = func(o *event.Origin, e *event.Event) error { return writeJSON(w, ocsf.Convert(o, e, version)) }
	case formatOTLP:
		lines := &otlpLines{w, otlp.NewRequest(version), otlp.NewRequest(version), map[string]traced{}}
		p = eventPrinter{lines.add, lines.flush, lines.end}
	case formatParquet:
		file := parquet.NewWriter(w, version)
		p.event, p.end = file.Write, file.Close
	default:
		p.event = func(o *event.Origin, e *event.Event) (err error) {
			if many {
				fmt.Fprintf(w, "%s %s %-12s ", e.Time.Local().Format("2006-01-02"), plain.Text(o.ID), plain.Word(cmp.Or(o.Name, "-")))
			}
			_, err = fmt.Fprintln(w, eventText(e))
			return err
		}
	}
	return p
}

// otlpLines writes requests for logs and for traces as lines, as the Collector's file exporter does.
type otlpLines struct {
	w           io.Writer
	logs, spans *otlp.Request
	open        map[string]traced // the sandboxes whose end has not been seen
}

type traced struct {
	origin *event.Origin
	*otlp.Tracer
}

func (l *otlpLines) add(o *event.Origin, e *event.Event) error {
	t, known := l.open[o.ID]
	if !known {
		t = traced{o, new(otlp.Tracer)}
		l.open[o.ID] = t
	}
	l.logs.AddLog(o, e)
	if l.spans.AddSpans(o, t.Add(e)); e.Kind == event.SandboxEnd {
		delete(l.open, o.ID)
	}
	if l.logs.Full() || l.spans.Full() {
		return l.flush()
	}
	return nil
}

func (l *otlpLines) flush() error {
	for _, request := range []**otlp.Request{&l.logs, &l.spans} {
		if (*request).Records() > 0 {
			if err := writeJSON(l.w, *request); err != nil {
				return err
			}
			*request = otlp.NewRequest(version)
		}
	}
	return nil
}

func (l *otlpLines) end() error {
	for _, id := range slices.Sorted(maps.Keys(l.open)) {
		if l.spans.AddSpans(l.open[id].origin, l.open[id].Close()); l.spans.Full() {
			if err := l.flush(); err != nil {
				return err
			}
		}
	}
	return l.flush()
}

// groupRow is a group as JSON.
type groupRow struct {
	Keys  map[string]string `json:"keys,omitempty"`
	Count uint64            `json:"count"`
	Sum   *int64            `json:"sum,omitempty"`
}

func (q *eventsRun) printGroups(groups []search.Group) error {
	by, sums := q.grouping.By, q.grouping.Sum != ""
	if len(by) == 0 && len(groups) == 0 {
		groups = []search.Group{{}} // the sum of nothing
	}
	if *q.format == formatJSON {
		rows := make([]groupRow, len(groups))
		for i, g := range groups {
			if rows[i].Keys, rows[i].Count = map[string]string{}, g.Count; sums {
				rows[i].Sum = &g.Sum
			}
			for j, key := range g.Keys {
				rows[i].Keys[by[j]] = key
			}
		}
		return writeJSONLines(q.out, rows)
	}
	table := tabwriter.NewWriter(q.out, 0, 0, 2, ' ', 0)
	line := func(count, sum any, keys []string, spell func(string) string) {
		cells := []string{fmt.Sprint(count)}
		if sums {
			cells = append(cells, fmt.Sprint(sum))
		}
		for _, key := range keys {
			cells = append(cells, spell(key))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	line("COUNT", "SUM", by, plain.Text)
	for _, g := range groups {
		line(g.Count, g.Sum, g.Keys, plain.Word)
	}
	return table.Flush()
}
