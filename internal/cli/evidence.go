package cli

import (
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/zariba-sandbox/zariba/internal/bundle"
	"github.com/zariba-sandbox/zariba/internal/download"
	"github.com/zariba-sandbox/zariba/internal/forensics"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func init() { commands = append(commands, evidenceCommand) }

type evidenceFlags struct {
	output string
	resume bool
	many   labelSelector
}

func evidenceCommand() *cobra.Command {
	var f evidenceFlags
	cmd := &cobra.Command{
		Use:   "evidence NAME -o FILE | --selector K=V -o FOLDER",
		Short: "Freeze a sandbox, and write all that it did and holds as one signed file",
		Long: "Write a signed tar of a sandbox's log, policies, findings, packets, processes, changed files and memory.\n" +
			"A running sandbox is left paused and isolated. Of one that has ended, the bundle has what is left, and says what is not.\n" +
			"verify, events, why and report take the file in place of a name, on any machine.",
		Example: "  zariba evidence agent -o case.tar\n  zariba verify case.tar --key log.pub",
		RunE:    f.run,
	}
	f.many.register(cmd, "write ID.tar into the folder that -o names for every sandbox")
	cmd.Flags().StringVarP(&f.output, "output", "o", "", "write to `FILE`, or to a pipe for -")
	cmd.Flags().BoolVar(&f.resume, "resume", false, "only pause the sandbox meanwhile, and leave it as it was")
	return cmd
}

func (f *evidenceFlags) run(cmd *cobra.Command, args []string) error {
	if f.output == "" {
		return usageError(cmd, "evidence needs -o FILE, or -o - for a pipe")
	}
	if out, ok := cmd.OutOrStdout().(*os.File); ok && f.output == "-" && term.IsTerminal(int(out.Fd())) {
		return usageError(cmd, "a bundle is not written to a terminal; give -o FILE")
	}
	write := func(t target, path string, notes io.Writer) error { return f.write(cmd, t, path, notes) }
	if len(f.many) > 0 {
		return f.many.intoFolder(cmd, f.output, ".tar", write)
	}
	if meansGroup(cmd, args[0]) {
		return interruptible(cmd, func(ctx context.Context) error { return f.writeGroup(ctx, cmd, args[0]) })
	}
	t, err := findTarget(cmd.Context(), args[0])
	if err != nil {
		return err
	}
	return write(t, f.output, cmd.ErrOrStderr())
}

func (f *evidenceFlags) write(cmd *cobra.Command, t target, path string, notes io.Writer) error {
	// The file comes first, so that a bad name freezes nothing.
	file, err := createBundleFile(path, cmd.OutOrStdout(), t)
	if err != nil {
		return err
	}
	defer func() { _ = file.drop() }() // a bundle has been synced by then
	summary, err := t.evidence(cmd.Context(), file, f.resume)
	if summary == nil {
		return err
	}
	var missing []bundle.Missing
	for _, m := range summary.GetMissing() {
		missing = append(missing, bundle.Missing{Part: m.GetPart(), Why: m.GetWhy()})
	}
	fmt.Fprintf(notes, "zariba: wrote %s\n  digest  %s\n%s", plain.Word(path), plain.Text(summary.GetDigest()), missingLines(missing))
	if left := summary.GetRestrictions(); slices.Contains(left, "paused") || slices.Contains(left, "frozen") {
		fmt.Fprintf(notes, "zariba: sandbox %s is %s; zariba resume, release or stop takes it from there\n", t.row().ID, plain.Text(strings.Join(left, " and ")))
	}
	return err
}

// bundleFile is an empty file for a bundle, which the user does not get before deliver is called.
type bundleFile struct {
	*os.File
	name          string // for the record of custody
	deliver, drop func() error
}

func createBundleFile(path string, stdout io.Writer, t target) (*bundleFile, error) {
	if path != "-" {
		file, err := ownfile.Create(path)
		if err != nil {
			return nil, err
		}
		name, _ := filepath.Abs(path) // then the note has none
		return &bundleFile{file.File, name, file.Publish, file.Close}, nil
	}
	dir := os.TempDir()
	if store, err := t.folder(); err == nil {
		dir = store.Dir(t.row().ID)
	}
	file, err := download.Scratch(dir)
	if err != nil {
		return nil, err
	}
	return &bundleFile{file, "-", func() error {
		_, err := io.Copy(stdout, io.NewSectionReader(file, 0, math.MaxInt64))
		return err
	}, file.Close}, nil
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

// tellOfEvidence names the bundles that a frozen sandbox has on this machine, as its warden has no terminal to say so.
func tellOfEvidence(w io.Writer, t target) {
	id := t.row().ID
	store, err := t.folder()
	if err != nil {
		return
	}
	if now, err := store.Find(id); err != nil || !slices.Contains(now.Restrictions, "frozen") {
		return
	}
	paths, _ := forensics.Stored(store.Dir(id)) // then there is nothing to tell
	for _, path := range paths {
		fmt.Fprintf(w, "zariba: sandbox %s has evidence in %s\n", id, plain.Word(path))
	}
}
