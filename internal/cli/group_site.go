package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/group"
	"github.com/zariba-sandbox/zariba/internal/image"
	"github.com/zariba-sandbox/zariba/internal/state"
)

// openGroups returns this machine's groups. Notes hears of the logs that stay of a start that failed.
func openGroups(store *state.Store, notes io.Writer) *group.Store {
	groups := group.OpenStore(store)
	groups.Discard = func(start string) error {
		sweep(store)
		targets, err := localSite{store}.list(context.Background(), map[string]string{group.StartLabel: start})
		for _, t := range targets {
			// A log with a finding is evidence, however the start went.
			if stays := t.remove(context.Background(), removal{}); stays != nil {
				printError(notes, stays)
			}
		}
		return err
	}
	return groups
}

// localStart is a group.Site that runs each member under a warden of its own on this machine.
type localStart struct {
	store  *state.Store
	entry  *group.Entry
	start  *group.Start
	launch *group.Launch
	warn   func(service, warning string)

	lifelines group.Lifelines
}

func (l *localStart) Discard(context.Context) error {
	l.lifelines.Cut()
	return l.entry.Tidy()
}

func (l *localStart) command(s *group.Service) (*exec.Cmd, error) {
	args := []string{"run", "--detach", "--" + startedFlag + "=3", "--" + memberFlag + "=4", "--task=" + l.start.Task}
	for key, value := range l.start.Labels {
		args = append(args, "--label="+key+"="+value)
	}
	if l.start.Snapshot != "" {
		args = append(args, "--from="+l.start.Part(s.Name))
	}
	self, err := os.Executable()
	cmd := exec.Command(self, args...)
	// In a session of its own, it does not get the terminal's signals.
	cmd.Env, cmd.SysProcAttr = append(os.Environ(), "ZARIBA_HOME="+l.store.Home()), &syscall.SysProcAttr{Setsid: true}
	return cmd, err
}

func (l *localStart) Start(ctx context.Context, s *group.Service) (group.Member, error) {
	cmd, err := l.command(s)
	m := &localMember{store: l.store, gone: make(chan struct{})}
	if err == nil && s.Image != "" {
		var identity image.Identity
		identity, err = group.Pinned(l.launch.Images, s.Image)
		m.health = identity.Config.Healthcheck
	}
	started, theirStarted, err1 := os.Pipe()
	theirSpec, lifeline, err2 := os.Pipe()
	stderr, theirStderr, err3 := os.Pipe()
	l.lifelines.Add(lifeline)
	defer started.Close()
	defer stderr.Close()
	if err = errors.Join(err, err1, err2, err3); err == nil {
		cmd.Stderr, cmd.ExtraFiles = theirStderr, []*os.File{theirStarted, theirSpec}
		err = cmd.Start()
	}
	if err = errors.Join(err, theirStarted.Close(), theirSpec.Close(), theirStderr.Close()); err != nil {
		return nil, fmt.Errorf("starting the warden: %w", err)
	}
	go func() {
		defer close(m.gone)
		_ = cmd.Wait() // the record says how it ended
	}()
	go func() { _ = json.NewEncoder(lifeline).Encode(l.launch.Spec(s)) }() // the warden says what it lacks
	defer context.AfterFunc(ctx, func() { _, _ = stderr.Close(), started.Close() })()
	var said group.Tail
	_, _ = io.Copy(&said, stderr) // the warden closes it once the command has started
	id, _ := io.ReadAll(started)  // on an error there is none
	if m.id = string(id); ctx.Err() != nil {
		return nil, ctx.Err()
	} else if m.id == "" {
		select {
		case <-m.gone:
		case <-ctx.Done():
		}
		return nil, wardensError(said.String())
	}
	for line := range strings.Lines(said.String()) {
		l.warn(s.Name, strings.TrimPrefix(strings.TrimPrefix(strings.TrimSpace(line), "zariba: "), "warning: "))
	}
	return m, nil
}

// wardensError is what a warden has said, less its summary.
type wardensError string

func (e wardensError) lines(prefix string) (lines []string) {
	for line := range strings.Lines(string(e)) {
		if rest, ok := strings.CutPrefix(strings.TrimRight(line, "\n"), prefix); ok {
			lines = append(lines, rest)
		}
	}
	return lines
}

func (e wardensError) Error() string {
	return cmp.Or(strings.Join(e.lines("zariba: "), "\n"), strings.TrimSpace(string(e)), "its warden ended before the command started")
}

func (e wardensError) Hint() string { return strings.Join(e.lines("  hint: "), "; ") }

type localMember struct {
	store  *state.Store
	id     string
	health *image.Healthcheck
	gone   chan struct{} // closed when its warden has ended
}

func (m *localMember) Health() *image.Healthcheck { return m.health }

func (m *localMember) Check(ctx context.Context, argv []string, timeout time.Duration) (int, string, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout+wardenTimeout)
	defer cancel()
	var printed group.Tail
	start := &zaribav1.ExecStart{Task: group.HealthTask, Timeout: durationpb.New(timeout)}
	for _, arg := range argv {
		start.Argv = append(start.Argv, []byte(arg))
	}
	end, err := client.Exec(ctx, client.Local(m.store.Dir(m.id)), &client.Command{Start: start, Stdout: &printed, Stderr: &printed})
	if err == nil && end.GetError() != "" {
		err = errors.New(end.GetError())
	}
	return int(end.GetStatus()), printed.String(), execError(err)
}

func (m *localMember) Wait(ctx context.Context) (int, string, error) {
	select {
	case <-m.gone:
	case <-ctx.Done():
		return 0, "", ctx.Err()
	}
	r, err := m.store.Find(m.id)
	if err != nil || r.Status == nil {
		return statusFailed, string(event.EndWardenLost), err
	}
	return *r.Status, string(r.Outcome), nil
}

func (m *localMember) Output(context.Context) string { return group.LastOutput(m.store.Dir(m.id)) }
