package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/capture"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func init() { commands = append(commands, captureCommand) }

type captureFlags struct {
	output, since, until        string
	hosts, protocols, processes []string
	ports, conns                []uint
	finding                     uint64
	realPorts                   bool
}

func captureCommand() *cobra.Command {
	var f captureFlags
	cmd := &cobra.Command{
		Use:   "capture NAME -o FILE",
		Short: "Write a sandbox's packets for Wireshark, with the keys to their TLS",
		Long: "Write the packets of a sandbox, running or ended, as pcapng. Each is labelled with its process,\n" +
			"and the file holds the TLS keys of the flows in it. NAME is an id, a name or 'last'.\n" +
			"A flow must pass every filter. A filter that is repeated passes any of its values.",
		Example:           "  zariba capture last -o agent.pcapng\n  zariba capture last --finding 42 -o finding.pcapng\n  zariba capture build --host '*.github.com' --since 10m -o - | tshark -r -",
		Args:              oneName,
		ValidArgsFunction: completeName,
		RunE:              func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0]) },
	}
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
	flags.Lookup("port").DefValue, flags.Lookup("conn").DefValue = "", "" // or the help shows "[]"
	return cmd
}

func (f *captureFlags) filter(now time.Time) (filter capture.Filter, err error) {
	filter.Processes, filter.RealPorts = f.processes, f.realPorts
	for _, host := range f.hosts {
		name, isWildcard := strings.CutPrefix(host, "*.")
		if name, err = policy.NormalizeHost(name); err != nil {
			return filter, fmt.Errorf("--host takes a name, *.name or an address, without a port: %w", err)
		}
		if isWildcard {
			name = "*." + name
		}
		filter.Hosts = append(filter.Hosts, name)
	}
	for _, port := range f.ports {
		if port == 0 || port > math.MaxUint16 {
			return filter, fmt.Errorf("--port takes a port from 1 to 65535, not %d", port)
		}
		filter.Ports = append(filter.Ports, uint16(port))
	}
	for _, protocol := range f.protocols {
		if protocol = strings.ToLower(protocol); protocol != "tcp" && protocol != "udp" && protocol != "icmp" {
			return filter, fmt.Errorf("--protocol takes tcp, udp or icmp, not %q; --port chooses a service", protocol)
		}
		filter.Protocols = append(filter.Protocols, protocol)
	}
	for _, conn := range f.conns {
		filter.Conns = append(filter.Conns, uint64(conn))
	}
	if filter.Since, err = parseMoment("--since", f.since, now); err == nil {
		filter.Until, err = parseMoment("--until", f.until, now)
	}
	if err == nil && f.until != "" && filter.Until.Before(filter.Since) {
		err = errors.New("--until is earlier than --since")
	}
	return filter, err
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

func (f *captureFlags) run(cmd *cobra.Command, name string) error {
	filter, err := f.filter(time.Now())
	if err != nil {
		return usageError(cmd, err.Error())
	}
	if f.output == "" {
		return usageError(cmd, "capture needs -o FILE, or -o - for a pipe")
	}
	if out, ok := cmd.OutOrStdout().(*os.File); ok && f.output == "-" && term.IsTerminal(int(out.Fd())) {
		return usageError(cmd, "a capture is not written to a terminal; give -o FILE, or pipe it to 'tshark -r -'")
	}
	store, record, err := findSandbox(name)
	if err != nil {
		return err
	}
	if err := flushCapture(cmd.Context(), store, record); err != nil {
		return err
	}
	running, err := store.Running(record.ID)
	if err != nil {
		return err
	}
	export := func(w io.Writer) (capture.Report, error) { return capture.Export(w, store.Dir(record.ID), filter) }
	if cmd.Flags().Changed("finding") {
		at, err := findingTime(cmd, record.ID, f.finding)
		if err != nil {
			return err
		}
		export = func(w io.Writer) (capture.Report, error) {
			return capture.ExportFinding(w, store.Dir(record.ID), f.finding, at, filter)
		}
	}
	var report capture.Report
	err = writeOutput(f.output, cmd.OutOrStdout(), func(w io.Writer) (err error) {
		switch report, err = export(w); {
		case errors.Is(err, capture.ErrNotKept):
			return fmt.Errorf("no packets were kept around finding %d: the sandbox had sent none by then, or a gap in its log says why; without --finding you get the ring", f.finding)
		case errors.Is(err, fs.ErrNotExist):
			return fmt.Errorf("sandbox %s has no capture: it has sent no packet, its policy says 'capture: off', or its warden died with the ring in memory", record.ID)
		}
		return err
	})
	if err != nil {
		return ignoreClosedPipe(err)
	}
	if !report.Closed && !running {
		report.Notices = append(report.Notices, "the capture was not closed, so its last packets may be missing")
	}
	if report.Moved > 0 {
		report.Notices = append(report.Notices, fmt.Sprintf(
			"flows shown on port 443 or 80, since Wireshark would misread their own: %d; their comments have the real port, and --real-ports keeps it", report.Moved))
	}
	if report.Flows == 0 {
		report.Notices = append(report.Notices, fmt.Sprintf("no flow passes the filters; the capture has %d", report.Stored))
	}
	for _, notice := range report.Notices {
		fmt.Fprintln(cmd.ErrOrStderr(), "zariba:", notice)
	}
	if f.output != "-" {
		fmt.Fprintf(cmd.ErrOrStderr(), "zariba: wrote %s (packets: %d, flows: %d, with TLS keys: %d)\n", plain.Word(f.output), report.Packets, report.Flows, report.Decryptable)
	}
	return nil
}

// findingTime returns the time of the finding seq. Damage further on in the log does not matter.
func findingTime(cmd *cobra.Command, id string, seq uint64) (at time.Time, _ error) {
	found := errors.New("found")
	err := readLog(cmd, id, "", func(l *sandboxLog) error {
		_, err := l.each(func(e *event.Event) error {
			if e.Seq != seq || e.Finding == nil {
				return nil
			}
			at = e.Time
			return found
		})
		if err == nil {
			return fmt.Errorf("sandbox %s has no finding %d; list them with: zariba events %[1]s --where 'kind == \"finding\"'", id, seq)
		}
		return err
	})
	if errors.Is(err, found) {
		err = nil
	}
	return at, err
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
