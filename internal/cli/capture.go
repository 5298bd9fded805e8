package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"google.golang.org/protobuf/types/known/timestamppb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func init() { commands = append(commands, captureCommand) }

type captureFlags struct {
	output, since, until        string
	hosts, protocols, processes []string
	ports, conns                []uint
	finding                     uint64
	realPorts                   bool
	many                        labelSelector
}

func captureCommand() *cobra.Command {
	var f captureFlags
	cmd := &cobra.Command{
		Use:   "capture NAME -o FILE | --selector K=V -o FOLDER",
		Short: "Write a sandbox's packets for Wireshark, with the keys to their TLS",
		Long: "Write the packets of a sandbox, running or ended, as pcapng. Each is labelled with its process,\n" +
			"and the file holds the TLS keys of the flows in it. NAME is an id, a name or 'last'.\n" +
			"A flow must pass every filter. A filter that is repeated passes any of its values.",
		Example: "  zariba capture last -o agent.pcapng\n  zariba capture last --finding 42 -o finding.pcapng\n  zariba capture build --host '*.github.com' --since 10m -o - | tshark -r -",
		RunE:    f.run,
	}
	f.many.register(cmd, "write ID.pcapng into the folder that -o names for every sandbox")
	flags := cmd.Flags()
	flags.StringVarP(&f.output, "output", "o", "", "write to `FILE`, or with - to a pipe")
	flags.Uint64Var(&f.finding, "finding", 0, "the packets that were kept around the finding `SEQ`")
	flags.StringSliceVar(&f.hosts, "host", nil, "only flows with `HOST`: a name, *.name or an address")
	flags.UintSliceVar(&f.ports, "port", nil, "only flows with `PORT` at either end")
	flags.StringSliceVar(&f.protocols, "protocol", nil, "only flows of `PROTOCOL`: tcp, udp or icmp")
	flags.StringArrayVar(&f.processes, "process", nil, "only flows of `PROCESS`: a name, a path or a pid")
	flags.UintSliceVar(&f.conns, "conn", nil, "only the flow that events call conn `N`")
	flags.StringVar(&f.since, "since", "", "only flows that were active after `TIME`: 10m for that long ago, or 2026-01-31T14:00:00Z")
	flags.StringVar(&f.until, "until", "", "only packets up to `TIME`")
	flags.BoolVar(&f.realPorts, "real-ports", false, "keep a port on which Wireshark would not look for TLS or HTTP")
	cmd.MarkFlagsMutuallyExclusive("finding", "selector")
	flags.Lookup("port").DefValue, flags.Lookup("conn").DefValue = "", "" // or the help shows "[]"
	return cmd
}

func (f *captureFlags) query(cmd *cobra.Command, now time.Time) (*zaribav1.CaptureQuery, error) {
	q := &zaribav1.CaptureQuery{Hosts: f.hosts, Protocols: f.protocols, RealPorts: f.realPorts}
	for _, process := range f.processes {
		q.Processes = append(q.Processes, []byte(process))
	}
	for _, port := range f.ports {
		q.Ports = append(q.Ports, uint64(port))
	}
	for _, conn := range f.conns {
		q.Conns = append(q.Conns, uint64(conn))
	}
	if cmd.Flags().Changed("finding") {
		q.Finding = &f.finding
	}
	since, err := parseMoment("--since", f.since, now)
	until, otherErr := parseMoment("--until", f.until, now)
	if err = cmp.Or(err, otherErr); err != nil {
		return nil, err
	}
	if f.since != "" {
		q.Since = timestamppb.New(since)
	}
	if f.until != "" {
		q.Until = timestamppb.New(until)
	}
	if _, err := download.Filter(q); err != nil {
		return nil, fmt.Errorf("--%w", err)
	}
	return q, nil
}

// parseMoment reads a time, which is local if it has no zone, or a duration before now.
func parseMoment(flag, text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if ago, err := time.ParseDuration(text); err == nil && ago >= 0 {
		return now.Add(-ago), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), time.Local); err == nil {
			return t, nil
		}
	}
	return time.Time{}, fmt.Errorf("%s takes a duration such as 10m or a time such as 2026-01-31T14:00:00Z, not %q", flag, text)
}

func (f *captureFlags) run(cmd *cobra.Command, args []string) error {
	q, err := f.query(cmd, time.Now())
	if err != nil {
		return usageError(cmd, err.Error())
	}
	if f.output == "" {
		return usageError(cmd, "capture needs -o FILE, or -o - for a pipe")
	}
	if out, ok := cmd.OutOrStdout().(*os.File); ok && f.output == "-" && term.IsTerminal(int(out.Fd())) {
		return usageError(cmd, "a capture is not written to a terminal; give -o FILE, or pipe it to 'tshark -r -'")
	}
	write := func(t target, path string, notes io.Writer) error {
		var summary *zaribav1.CaptureSummary
		err := writeOutput(path, cmd.OutOrStdout(), func(w io.Writer) (err error) {
			summary, err = t.capture(cmd.Context(), w, q)
			return err
		})
		if err != nil {
			return ignoreClosedPipe(err)
		}
		if path != "-" {
			defer fmt.Fprintf(notes, "zariba: wrote %s (packets: %d, flows: %d, with TLS keys: %d)\n", plain.Word(path), summary.GetPackets(), summary.GetFlows(), summary.GetDecryptable())
		}
		for _, notice := range summary.GetNotices() {
			fmt.Fprintln(notes, "zariba:", plain.Text(notice))
		}
		return nil
	}
	if len(f.many) > 0 {
		return f.many.intoFolder(cmd, f.output, ".pcapng", write)
	}
	t, err := findTarget(cmd.Context(), args[0])
	if err != nil {
		return err
	}
	return write(t, f.output, cmd.ErrOrStderr())
}

// writeOutput writes to the file output, or to stdout for "-". It leaves an existing file as it was unless export succeeds.
func writeOutput(output string, stdout io.Writer, export func(io.Writer) error) error {
	if output == "-" {
		return export(stdout)
	}
	file, err := ownfile.Create(output)
	if err != nil {
		return err
	}
	if err = export(file); err == nil {
		err = file.Publish()
	}
	return errors.Join(err, file.Close())
}
