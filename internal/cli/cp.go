package cli

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/guestinit"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/state"
	"github.com/zariba-sandbox/zariba/internal/tree"
)

func init() { commands = append(commands, cpCommand) }

// statusIncomplete is the exit status of a copy that has left something out.
const statusIncomplete = 1

func cpCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cp SOURCE NAME:PATH | NAME:PATH DESTINATION",
		Short: "Copy a file or a folder into or out of a running sandbox",
		Long: `Copy a file or a folder into or out of a running sandbox, with its modes, dates and links.
If the destination is a folder the copy goes into it, and otherwise it takes that name. DIR/. copies a
folder's contents. Both sides are subject to the sandbox's file rules.
The status is 1 if anything was left out.`,
		Example: `  zariba cp fixtures box:/tmp/
  zariba cp box:/tmp/results out`,
		Args: twoArgs("cp takes a source and a destination"),
	}
	start := new(zaribav1.ExecStart)
	cmd.Flags().StringVarP(&start.User, "user", "u", "", "read or write in the sandbox as `USER[:GROUP]`")
	cmd.Flags().StringVar(&start.Task, "task", "", "put the task `ID` on its events")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		from, source := cutSandbox(args[0])
		to, destination := cutSandbox(args[1])
		if (from == "") == (to == "") || source == "" || destination == "" {
			return usageError(cmd, "exactly one of the two must be NAME:PATH; write ./ before a path of this machine that has a colon")
		}
		warden, described, err := runningWarden(cmd.Context(), from+to)
		if err != nil {
			return err
		}
		host, err := hostSide(described)
		if err != nil {
			return err
		}
		var said bytes.Buffer
		command := &client.Command{Start: start, Stdout: io.Discard, Stderr: firstBytes{&said}}
		reader, writer := io.Pipe()
		ours := make(chan error, 1)
		if to != "" {
			start.Copy, command.Stdin = &zaribav1.Copy{Inward: true, Path: []byte(destination), Name: []byte(source)}, reader
			go func() {
				out := bufio.NewWriterSize(writer, guestinit.MaxData)
				ours <- errors.Join(tree.Pack(out, source, host), out.Flush(), writer.Close())
			}()
		} else {
			start.Copy, command.Stdout = &zaribav1.Copy{Path: []byte(source)}, writer
			go func() {
				err := tree.Unpack(reader, destination, tree.Name(source), host)
				_, _ = io.CopyN(io.Discard, reader, guestinit.MaxData) // what follows the end is no fault, unless it goes on and on
				ours <- errors.Join(err, reader.Close())
			}()
		}
		end, err := client.Exec(cmd.Context(), warden, command)
		writer.Close()
		if to != "" {
			reader.Close()
		}
		return copyOutcome(cmd, end, err, <-ours, said.String())
	}
	return cmd
}

// cutSandbox takes NAME: off a path, if it has that.
func cutSandbox(arg string) (name, path string) {
	if name, path, ok := strings.Cut(arg, ":"); ok && name != "" && (!strings.Contains(name, "/") || state.CheckName(name) == nil) {
		return name, path
	}
	return "", arg
}

// copyOutcome reports the faults of both sides, but for those that only echo the other's.
func copyOutcome(cmd *cobra.Command, end *zaribav1.ExecEnd, callErr, ours error, said string) error {
	if callErr != nil && !errors.Is(callErr, io.ErrClosedPipe) {
		return execError(callErr)
	}
	if end.GetError() != "" {
		return errors.New(plain.Text(end.GetError()))
	}
	if errors.Is(ours, io.ErrClosedPipe) && said != "" || errors.Is(ours, tree.ErrNothing) && said != "" {
		ours = nil
	}
	for line := range strings.Lines(said) {
		if line = strings.TrimSpace(strings.TrimPrefix(line, "zariba-init:")); line != tree.ErrNothing.Error() || ours == nil {
			printError(cmd.ErrOrStderr(), errors.New("in the sandbox: "+line))
		}
	}
	switch {
	case ours != nil:
		printError(cmd.ErrOrStderr(), ours)
	case callErr == nil && end.GetStatus() == 0:
		return nil
	case said == "":
		printError(cmd.ErrOrStderr(), errors.New("the sandbox's side of the copy did not finish"))
	}
	return exitStatus(statusIncomplete)
}

// firstBytes keeps the start of what the sandbox's side says.
type firstBytes struct{ kept *bytes.Buffer }

func (f firstBytes) Write(p []byte) (int, error) {
	f.kept.Write(p[:min(len(p), guestinit.MaxData-f.kept.Len())])
	return len(p), nil
}
