package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

func init() { commands = append(commands, outputCommand) }

// startedFlag is how run --detach tells its second self where to write the sandbox's id.
const startedFlag = "started-fd"

// detach runs this command line again, in a session of its own, and returns when the sandbox's command has started.
// Until then the two share their streams, so that a policy can come from a pipe and faults reach the user.
func detach(cmd *cobra.Command) error {
	// No descriptor of the user's may be displaced, since a path such as /dev/fd/3 may name it.
	var pipe [2]int
	if err := unix.Pipe(pipe[:]); err != nil {
		return err
	}
	unix.CloseOnExec(pipe[0])
	started := os.NewFile(uintptr(pipe[0]), "started")
	defer started.Close()
	self, err := os.Executable()
	after := slices.Index(os.Args, cmd.Name()) + 1
	warden := exec.Command(self, slices.Insert(slices.Clone(os.Args), after, "--"+startedFlag+"="+strconv.Itoa(pipe[1]))[1:]...)
	warden.Stdin, warden.Stdout, warden.Stderr, warden.SysProcAttr = os.Stdin, os.Stdout, os.Stderr, &syscall.SysProcAttr{Setsid: true}
	if err == nil {
		err = warden.Start()
	}
	if err = errors.Join(err, unix.Close(pipe[1])); err != nil {
		return fmt.Errorf("starting the warden: %w", err)
	}
	if id, _ := io.ReadAll(started); len(id) > 0 { // on an error there is none
		_, err := fmt.Fprintln(cmd.OutOrStdout(), string(id))
		return err
	}
	if err := warden.Wait(); warden.ProcessState == nil || warden.ProcessState.ExitCode() < 0 {
		return fmt.Errorf("the warden ended before the command started: %w", err)
	}
	return exitStatus(warden.ProcessState.ExitCode()) // it has said why
}

// leave returns what a detached warden calls once its command has started.
func leave(startedFD int) func(id string) {
	unix.CloseOnExec(startedFD) // a secret's command must not keep the user waiting
	return func(id string) {
		if null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
			for fd := range 3 {
				_ = unix.Dup3(null, fd, 0) // or else it ends with the warden
			}
			_ = unix.Close(null)
		}
		_, _ = unix.Write(startedFD, []byte(id)) // if the user has left, ls has the id
		_ = unix.Close(startedFD)
	}
}

func outputCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "output NAME",
		Short: "Print what a detached sandbox has printed",
		Long: "Print the last 64 MiB of a detached sandbox's stdout and stderr, each to the same stream here.\n" +
			"In a terminal, control characters are shown as escapes.",
		Args:              oneName,
		ValidArgsFunction: completeName,
	}
	follow := cmd.Flags().BoolP("follow", "f", false, "keep printing until the sandbox ends")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		t, err := findTarget(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		stdout, stderr := inertIfTerminal(os.Stdout), inertIfTerminal(os.Stderr)
		return ignoreClosedPipe(t.output(cmd.Context(), *follow, func(part *zaribav1.OutputPart) error {
			to, name := stdout, "stdout"
			if part.GetStderr() {
				to, name = stderr, "stderr"
			}
			if part.GetSkipped() > 0 {
				warn(fmt.Sprintf("%d earlier bytes of %s are no longer kept", part.GetSkipped(), name))
			}
			_, err := to.Write(part.GetData())
			return err
		}))
	}
	return cmd
}

func inertIfTerminal(f *os.File) io.Writer {
	if term.IsTerminal(int(f.Fd())) {
		return inertLines{f}
	}
	return f
}

// inertLines lets through no control character but the line feed and the tab.
type inertLines struct{ io.Writer }

func (w inertLines) Write(p []byte) (int, error) {
	var text strings.Builder
	for rest := string(p); rest != ""; {
		end := strings.IndexAny(rest, "\n\t")
		if end < 0 {
			text.WriteString(plain.Text(rest))
			break
		}
		text.WriteString(plain.Text(rest[:end]) + rest[end:end+1])
		rest = rest[end+1:]
	}
	_, err := io.WriteString(w.Writer, text.String())
	return len(p), err
}
