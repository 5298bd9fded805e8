package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/forensics"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
)

func init() { commands = append(commands, evidenceCommand) }

type evidenceFlags struct {
	output string
	resume bool
}

func evidenceCommand() *cobra.Command {
	var f evidenceFlags
	cmd := &cobra.Command{
		Use:   "evidence NAME -o FILE",
		Short: "Freeze a sandbox, and write all that it did and holds as one signed file",
		Long: "Write a signed tar of a sandbox's log, policies, findings, packets, processes, changed files and memory.\n" +
			"A running sandbox is left paused and isolated. Of one that has ended, the bundle has what is left, and says what is not.\n" +
			"verify, events, why and report take the file in place of a name, on any machine.",
		Example: "  zariba evidence agent -o case.tar\n  zariba verify case.tar --key log.pub",
		Args:    oneName, ValidArgsFunction: completeName,
		RunE: func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0]) },
	}
	cmd.Flags().StringVarP(&f.output, "output", "o", "", "write to `FILE`, or to a pipe for -")
	cmd.Flags().BoolVar(&f.resume, "resume", false, "only pause the sandbox meanwhile, and leave it as it was")
	return cmd
}

func (f *evidenceFlags) run(cmd *cobra.Command, name string) error {
	if f.output == "" {
		return usageError(cmd, "evidence needs -o FILE, or -o - for a pipe")
	}
	if out, ok := cmd.OutOrStdout().(*os.File); ok && f.output == "-" && term.IsTerminal(int(out.Fd())) {
		return usageError(cmd, "a bundle is not written to a terminal; give -o FILE")
	}
	store, record, err := findSandbox(name)
	if err != nil {
		return err
	}
	// The file comes first, so that a bad name freezes nothing.
	file, deliver, drop, err := f.create(cmd.OutOrStdout(), store.Dir(record.ID))
	if err != nil {
		return err
	}
	defer func() { _ = drop() }() // a bundle has been synced by then
	var response *zaribav1.TakeEvidenceResponse
	liveErr := callWarden(cmd.Context(), store, record, func(ctx context.Context, warden wardenClient) (err error) {
		// Memory can take longer than a call is given, but a suspended warden must not be waited for.
		if _, err = warden.FlushCapture(ctx, new(zaribav1.FlushCaptureRequest)); ctx.Err() == nil {
			response, err = warden.TakeEvidence(cmd.Context(), &zaribav1.TakeEvidenceRequest{Resume: f.resume})
		}
		return err
	})
	request := forensics.Request{Store: store, Record: record, Reason: "asked for by " + caller()}
	if errors.Is(liveErr, errNotRunning) {
		sweep(store) // its warden may have died just now
		if request.Record, liveErr = store.Find(record.ID); liveErr != nil {
			return liveErr
		}
	}
	result, err := request.Export(file, liveErr)
	if err == nil {
		err = deliver()
	}
	if err != nil {
		return errors.Join(liveErr, fmt.Errorf("writing the bundle: %w", err))
	}
	stderr := cmd.ErrOrStderr()
	fmt.Fprintf(stderr, "zariba: wrote %s\n  digest  %s\n%s", plain.Word(f.output), result.Digest, missingLines(result.Missing))
	if left := response.GetRestrictions(); slices.Contains(left, "paused") || slices.Contains(left, "frozen") {
		fmt.Fprintf(stderr, "zariba: sandbox %s is %s; zariba resume, release or stop takes it from there\n", record.ID, plain.Text(strings.Join(left, " and ")))
	}
	to, _ := filepath.Abs(f.output) // then the note has none
	if f.output == "-" {
		to = "-"
	}
	return errors.Join(liveErr, request.NoteCustody(result, to))
}

// create returns the file to fill. A pipe cannot go back to a header, so it gets a copy of one in dir.
func (f *evidenceFlags) create(stdout io.Writer, dir string) (_ *os.File, deliver, drop func() error, _ error) {
	if f.output != "-" {
		file, err := ownfile.Create(f.output)
		if err != nil {
			return nil, nil, nil, err
		}
		return file.File, file.Publish, file.Close, nil
	}
	file, err := os.CreateTemp(dir, ".new-*")
	if err != nil {
		return nil, nil, nil, err
	}
	_ = os.Remove(file.Name()) // or else it goes with the sandbox
	return file, func() error {
		_, err := io.Copy(stdout, file)
		return err
	}, file.Close, nil
}

func caller() string {
	who := fmt.Sprintf("uid %d, pid %d", os.Getuid(), os.Getpid())
	if account, err := user.Current(); err == nil {
		who += ", user " + account.Username
	}
	return who
}

func missingLines(all []bundle.Missing) string {
	var b strings.Builder
	for _, m := range all {
		fmt.Fprintf(&b, "  missing %s: %s\n", plain.Text(m.Part), plain.Text(m.Why))
	}
	return b.String()
}

// tellOfEvidence names the bundles of a frozen sandbox, whose warden has no terminal to say so.
func tellOfEvidence(w io.Writer, store *state.Store, id string) {
	paths, _ := forensics.Stored(store.Dir(id)) // then there is nothing to tell
	for _, path := range paths {
		fmt.Fprintf(w, "zariba: sandbox %s has evidence in %s\n", id, plain.Word(path))
	}
}
