package cli

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/spf13/cobra"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/ownfile"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/policy"
	"github.com/zariba-sandbox/zariba/internal/profile"
	"github.com/zariba-sandbox/zariba/internal/profile/sbom"
	"github.com/zariba-sandbox/zariba/internal/profile/slim"
	"github.com/zariba-sandbox/zariba/internal/profile/trace"
	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

func init() { commands = append(commands, profileCommand, slimCommand) }

// pastRuns reads what runs have used.
type pastRuns struct {
	cmd     *cobra.Command
	keyFile *string
	accept  []string
	runs    []*used.Run
	images  []*image.Image
	running bool
}

func newPastRuns(cmd *cobra.Command) *pastRuns {
	p := &pastRuns{cmd: cmd, keyFile: keyFlag(cmd)}
	cmd.Flags().StringSliceVar(&p.accept, "accept", nil, "go on although a run raised the finding `RULE`")
	return p
}

func (p *pastRuns) note(notes ...string) {
	for _, note := range notes {
		fmt.Fprintln(p.cmd.ErrOrStderr(), "zariba:", plain.Text(note))
	}
}

func (p *pastRuns) read(sandbox string) error {
	return readLog(p.cmd, sandbox, *p.keyFile, func(l *sandboxLog) error {
		if slices.ContainsFunc(p.runs, func(r *used.Run) bool { return r.ID == l.record.ID }) {
			return nil
		}
		r := used.New()
		running, err := l.each(r.Observe)
		if err == nil {
			r.Files, err = p.filesOf(l)
		}
		if err != nil {
			return fmt.Errorf("sandbox %s: %w", l.record.ID, err)
		}
		if parent := r.Start.Parent; parent != nil {
			p.note("Sandbox " + r.ID + " started from a snapshot; what was done before that is in sandbox " + parent.Sandbox)
		}
		if r.Gaps {
			p.note("The log of sandbox " + r.ID + " has a gap, so some of what it did may be missing")
		}
		p.runs, p.running = append(p.runs, r), p.running || running
		return nil
	})
}

func (p *pastRuns) filesOf(l *sandboxLog) (*used.Tree, error) {
	if l.target == nil {
		return nil, errors.New("a bundle lacks the files that the run used; name the sandbox, on the machine where it ran")
	}
	store, err := l.target.folder()
	if err != nil {
		return nil, err
	}
	t, err := trace.Read(store.Dir(l.record.ID))
	if err != nil {
		return nil, err
	}
	if t.Image == "" {
		return used.NewTree(t, nil)
	}
	img, err := image.OpenFile(t.Image, image.Identity{})
	if errors.Is(err, os.ErrNotExist) {
		return nil, errors.New("its image is no longer in the cache; run that image again to fetch it")
	} else if err != nil {
		return nil, err
	}
	p.images = append(p.images, img)
	return used.NewTree(t, img)
}

func (p *pastRuns) close() {
	for _, img := range p.images {
		img.Close()
	}
}

// vet refuses to call a run normal if it raised a finding that ordinary tools do not, and tells of the others.
func (p *pastRuns) vet() error {
	var errs []error
	for _, r := range p.runs {
		for _, rule := range used.Sorted(r.Findings) {
			f := r.Findings[rule]
			words := fmt.Sprintf("sandbox %s raised the %s finding %s: %s", r.ID, f.Severity, rule, plain.Text(f.Message))
			if slices.Contains(p.accept, rule) || f.Severity.Rank() < event.Medium.Rank() && rule != policy.DriftRule {
				p.note("Taken as normal, although " + words)
			} else {
				errs = append(errs, fmt.Errorf("%s\nread 'zariba report %s'; if all that it did is normal, add --accept %s", words, r.ID, plain.Word(rule)))
			}
		}
	}
	return errors.Join(errs...)
}

// writeOwn writes a file that takes its name only once it is whole.
func writeOwn(path string, write func(*os.File) error) error {
	f, err := ownfile.Create(path)
	if err != nil {
		return err
	}
	if err = write(f.File); err == nil {
		err = f.Publish()
	}
	return errors.Join(err, f.Close())
}

func profileCommand() *cobra.Command {
	var output, sbomFile string
	cmd := &cobra.Command{
		Use:   "profile NAME...",
		Short: "Turn runs into a behaviour profile, and an SBOM of what they used",
		Long: "Profile prints the programs, libraries, files, destinations and requests of one or more runs.\n" +
			"Under a policy with \"profile: FILE\", anything else raises the finding profile-drift.\n" +
			"With --sbom it also lists, as CycloneDX, the packages whose files the runs read or ran.",
		Example: "  zariba profile last -o build.profile.yaml --sbom build.cdx.json\n" +
			"  zariba profile last --sbom -        # the SBOM alone",
		Args: cobra.MinimumNArgs(1),
	}
	past := newPastRuns(cmd)
	cmd.Flags().StringVarP(&output, "output", "o", "-", "write the profile to `FILE`")
	cmd.Flags().StringVar(&sbomFile, "sbom", "", "write an SBOM to `FILE`; - prints it in the profile's place")
	put := func(path string, content []byte) error {
		if path == "-" {
			_, err := cmd.OutOrStdout().Write(content)
			return ignoreClosedPipe(err)
		}
		return writeOwn(path, func(f *os.File) error {
			_, err := f.Write(content)
			return err
		})
	}
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		defer past.close()
		if output == "" || sbomFile == "" && cmd.Flags().Changed("sbom") {
			return usageError(cmd, "a file's name is empty")
		} else if sbomFile == output && output != "-" {
			return usageError(cmd, "the profile and the SBOM need a file each")
		}
		for _, name := range names {
			if err := past.read(name); err != nil {
				return err
			}
		}
		if past.running {
			past.note("A sandbox is still running; this is what it has done so far")
		}
		if sbomFile != output {
			if err := past.vet(); err != nil {
				return err
			}
			text, notes, err := profile.Make(past.runs, policy.Resolve(os.Getenv("HOME")))
			if past.note(notes...); err == nil {
				err = put(output, text)
			}
			if err != nil || sbomFile == "" {
				return err
			}
		}
		var list bytes.Buffer
		if err := sbom.Write(&list, past.runs, version); err != nil {
			return err
		}
		return put(sbomFile, list.Bytes())
	}
	return cmd
}

func slimCommand() *cobra.Command {
	var output, tag string
	var shares bool
	cmd := &cobra.Command{
		Use:   "slim NAME",
		Short: "Write an OCI image of only what a run used",
		Long: "Slim copies the files of the host's system or of the image that a run opened, ran or looked up\n" +
			"into an OCI archive, whose command is that of the run. Secrets and denied files are left out.",
		Example: "  zariba run -- npm run build\n  zariba slim last -o build.tar\n  zariba run --image build.tar",
		Args:    cobra.ExactArgs(1),
	}
	past := newPastRuns(cmd)
	cmd.Flags().StringVarP(&output, "output", "o", "", "write the image to `FILE` (default slim-ID.tar)")
	cmd.Flags().StringVar(&tag, "tag", "", "name the image `REPO:TAG` (default zariba-slim:ID)")
	cmd.Flags().BoolVar(&shares, "shares", false, "also take what it used of the workspace and the policy's folders")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		defer past.close()
		if output == "-" || output == "" && cmd.Flags().Changed("output") {
			return usageError(cmd, "--output needs the name of a file")
		}
		if err := past.read(args[0]); err != nil {
			return err
		}
		r := past.runs[0]
		if past.running {
			return fmt.Errorf("sandbox %s is still running; end it first, with 'zariba stop %[1]s'", r.ID)
		}
		ref, err := name.NewTag(cmp.Or(tag, "zariba-slim:"+r.ID))
		if err != nil {
			return fmt.Errorf("--tag: %w", err)
		}
		if err := past.vet(); err != nil {
			return err
		}
		img, err := slim.Pick(r, shares)
		if err != nil {
			return fmt.Errorf("sandbox %s: %w", r.ID, err)
		}
		var written slim.Written
		output = cmp.Or(output, "slim-"+r.ID+".tar")
		if err := writeOwn(output, func(f *os.File) (err error) {
			written, err = img.Write(f, strings.TrimSuffix(ref.String(), ":"+ref.TagStr())+":"+ref.TagStr())
			return err
		}); err != nil {
			return err
		}
		past.note(img.Notes()...)
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "%s: %d files, %s\n", plain.Text(output), written.Files, image.Size(written.Bytes))
		return err
	}
	return cmd
}
