package secrets

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	commandTimeout = 30 * time.Second
	// outputGrace is how long a daemon that the command left may keep its output open.
	outputGrace = time.Second
	shell       = "/bin/sh"
	notFound    = 127 // the shell's status
)

// runCommand runs a cmd: source on the host and returns what it prints. Its standard
// error is discarded, since it may hold a secret that nothing could mask.
func runCommand(ctx context.Context, spec policy.Secret, timeout time.Duration) (string, error) {
	env, searchPath := commandEnv(os.Environ(), spec.Writable)
	if err := spec.CheckCommand(os.Getenv("HOME"), searchPath); err != nil {
		return "", err
	}
	output, input, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer func() { _ = output.Close() }() // it was only read
	cmd := exec.Command(shell, "-c", spec.Command)
	cmd.Dir, cmd.Env, cmd.Stdout = cmp.Or(spec.Dir, "/"), env, input
	// A session of its own has no terminal, which the workload may share.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // Pdeathsig comes when the thread ends
	defer runtime.UnlockOSThread()
	err = cmd.Start()
	_ = input.Close() // the command has its own
	if err != nil {
		return "", fmt.Errorf("cannot start the command: %w", err)
	}

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var text []byte
	read, exited := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(read)
		if text, _ = io.ReadAll(io.LimitReader(output, 2*MaxValue)); len(text) == 2*MaxValue { // the only error is the deadline
			cancel()
		}
	}()
	go func() {
		defer close(exited)
		// It is not reaped yet, so its number cannot pass to another group before the kill.
		for errors.Is(unix.Waitid(unix.P_PID, cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
			continue
		}
	}()
	var late error
	select {
	case <-exited:
	case <-ctx.Done():
		late = ctx.Err()
	}
	_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL) // there may be nobody left
	<-exited
	err = cmd.Wait()
	_ = output.SetReadDeadline(time.Now().Add(outputGrace)) // never fails on a pipe
	<-read
	switch {
	case len(text) == 2*MaxValue:
		return "", fmt.Errorf("the command prints more than %d bytes", MaxValue)
	case late != nil:
		return "", fmt.Errorf("the command did not end within %v", timeout)
	case cmd.ProcessState.ExitCode() == notFound:
		return "", errors.New("the command was not found on PATH, from which relative entries and those that the sandbox can write are removed (exit status 127)")
	case err != nil:
		return "", fmt.Errorf("the command failed (%w); run it yourself to see its messages", err)
	}
	return string(text), nil
}

// searchVariables are lists in which a relative entry, or an empty one, makes sense
// only in the folder that Zariba was started from.
var searchVariables = []string{"PATH", "PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "PERL5LIB", "RUBYLIB", "CLASSPATH"}

// commandEnv returns the host's environment without what leads into a folder that the
// workload can write, and the folders of its PATH.
func commandEnv(environ []string, writable policy.Folders) (env, searchPath []string) {
	reachable := func(entry string) bool {
		return slices.ContainsFunc(append(policy.Words(entry), entry), func(word string) bool {
			_, rest, found := strings.Cut(word, "/") // as in -I/dir
			return found && (path.IsAbs(word) || word[0] == '-') && writable.Around("/"+rest) != ""
		})
	}
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		kept := slices.DeleteFunc(strings.Split(value, ":"), func(entry string) bool {
			return reachable(entry) || slices.Contains(searchVariables, name) && !path.IsAbs(entry)
		})
		if name == "PATH" {
			searchPath = kept
		} else if len(kept) > 0 {
			env = append(env, name+"="+strings.Join(kept, ":"))
		}
	}
	if len(searchPath) == 0 {
		searchPath = slices.DeleteFunc([]string{"/usr/local/bin", "/usr/bin", "/bin"}, reachable)
	}
	return append(env, "PATH="+strings.Join(searchPath, ":")), searchPath
}
