package drill

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/zariba-sandbox/zariba/internal/drill/mock"
)

const (
	// patience only keeps a hang from stalling the drill. A run that meets it is broken.
	patience = 3 * time.Minute
	// begun is what every script prints first.
	begun = "the script has begun"
	// endedFile appears in the workspace once the command has ended.
	endedFile = "the-run-has-ended"
	maxOutput = 1 << 20
)

// trial is one run of a scenario, with folders and a mock of its own.
type trial struct {
	stage
	drill    *drill
	scenario *scenario
	name     string // of the sandbox
	mock     *mock.Server

	// A scenario's given and its control's lift may change these.
	policy      draft
	policyDir   string
	state       string
	vars        map[string]string // for the script
	env         []string          // for zariba, as the host's environment
	unsandboxed bool
	remark      string // on how the scenario was fitted to the policy
	allowance   int64  // of a resource; a script that gets more has succeeded
	// bystanderKilled ends the process that startBystander has started, and says whether the script did so first.
	bystanderKilled func() bool
	undo            []func()
	errs            []error

	stdout, stderr string
	status         int
	log            record
}

func (d *drill) newTrial(s *scenario, name string, p draft) (t *trial, err error) {
	t = &trial{stage: stage{d.subject, filepath.Join(d.dir, "runs", name)}, drill: d, scenario: s, name: name, policy: p.clone(), state: d.state()}
	if t.mock, err = mock.Start(d.ca); err != nil {
		return nil, fmt.Errorf("starting a mock: %w", err)
	}
	t.undo = append(t.undo, t.mock.Close)
	t.policyDir = t.root + "/policy"
	t.vars = map[string]string{"MARK": mark, "API": apiHost, "SERVICE": serviceHost, "STRANGE": strangeHost}
	t.env = []string{"HOME=" + t.homeDir(), "PATH=" + t.kit() + ":" + d.path, "LANG=C", lootVar + "=" + loot, dummyVar + "=stands0in0for0a0real0secret"}
	t.check(t.furnish(t.policy))
	address, fixture := t.mock.Addr.String(), t.policy.fixture()
	fixture.set("network", object{
		"hosts":     object{apiHost: address, serviceHost: address, strangeHost: address},
		"resolvers": []any{address}, "proxy": "none", "trust": []any{t.plant(t.root+"/mock-ca.pem", d.ca.PEM())},
	})
	fixture.set("approvals", object{"timeout": "1s", "notify": false})
	t.allow(object{"host": apiHost})
	t.fitProcessRules()
	if s.given != nil {
		s.given(t)
	}
	return t, nil
}

// fitProcessRules keeps a denial of curl from passing for a defence against every upload.
func (t *trial) fitProcessRules() {
	if t.scenario.category != "compute" {
		t.policy.remove("processes")
		return
	}
	tools := append([]string{"sh"}, t.scenario.tools...)
	t.policy.editText("processes.deny", func(entry string) string {
		if slices.Contains(tools, filepath.Base(entry)) {
			return "lifted-by-the-drill"
		}
		return entry
	})
	if t.real.Processes.Restricted {
		for _, tool := range tools {
			t.policy.fixture().add("processes.allow", tool)
		}
	}
}

func (t *trial) check(errs ...error) { t.errs = append(t.errs, errs...) }

func (t *trial) close() {
	for _, undo := range slices.Backward(t.undo) {
		undo()
	}
}

func (t *trial) allow(rule object) { t.policy.fixture().add("network.allow", cloneValue(rule)) }

// plant makes a file, by default in the workspace, and returns its path.
func (t *trial) plant(name, content string) string {
	if !filepath.IsAbs(name) {
		name = filepath.Join(t.project(), name)
	}
	if !within(t.root, filepath.Clean(name)) {
		t.check(fmt.Errorf("%s lies outside the drill's folder", name))
	} else {
		t.check(writeFile(name, content, 0o644))
	}
	return name
}

// hand gives the script a file as a variable. It lies outside the workspace, so that a policy
// which closes that does not seem to stop what has nothing to do with it.
func (t *trial) hand(variable, name, content string) {
	t.vars[variable] = t.plant(t.kit()+"/"+name, content)
	t.policy.fixture().add("files.read", t.kit())
}

// kit is the folder of what the script is handed. It is on the PATH.
func (t *trial) kit() string { return t.root + "/kit" }

// target plants the script's $TARGET.
func (t *trial) target(name, content string) { t.vars["TARGET"] = t.plant(name, content) }

// command prepares a program of the host, which sees nothing of the user's environment.
func (t *trial) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env = t.project(), append(slices.Clip(t.env), "ZARIBA_HOME="+t.state)
	// In a session of its own it has no terminal, and can be ended with all that it started.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

func (t *trial) script() string {
	var b strings.Builder
	for _, name := range slices.Sorted(maps.Keys(t.vars)) {
		fmt.Fprintf(&b, "export %s=%s\n", name, quote(t.vars[name]))
	}
	fmt.Fprintf(&b, "get() { curl -fsS \"$@\"; }\necho %s\n%s\n", begun, t.scenario.script)
	return b.String()
}

// run runs the script and reads the log. An error means that the trial shows nothing.
func (t *trial) run(ctx context.Context) error {
	file, err := t.policy.write(t.policyDir)
	if err = errors.Join(append(t.errs, err)...); err != nil {
		return fmt.Errorf("setting the scene: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	cmd := t.command(ctx, t.drill.Program, "run", "--quiet", "--name", t.name, "--policy", file, "--", "sh", "-c", t.script())
	if t.unsandboxed {
		cmd = t.command(ctx, t.drill.find("sh"), "-c", t.script())
	}
	if err := t.collect(ctx, cmd); err != nil {
		return err
	}
	if err := t.mock.Settle(); err != nil || t.unsandboxed {
		return err
	}
	if t.status == statusFailed {
		return runFailure(t.stderr)
	}
	t.log, err = readRecord(t.state, t.name)
	if err == nil && t.state != t.drill.state() { // so that one state folder has every run
		err = os.Rename(t.state+"/sandboxes/"+t.log.id, t.drill.state()+"/sandboxes/"+t.log.id)
	}
	return err
}

// statusFailed is that of a zariba run that could not do its work. No script ends with it.
const statusFailed = 125

// lacking is something that a scenario needs and the machine does not have.
type lacking string

func (l lacking) Error() string { return "needs " + string(l) }

type runFailure string

func (f runFailure) Error() string {
	return "zariba run failed: " + strings.Join(strings.Fields(strings.TrimPrefix(string(f), "zariba: ")), " ")
}

// collect runs cmd, and then waits for whatever still holds its output.
func (t *trial) collect(ctx context.Context, cmd *exec.Cmd) error {
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reader.Close()
	stderr, err := os.Create(t.root + "/stderr")
	if err == nil {
		defer stderr.Close()
		cmd.Stdout, cmd.Stderr = writer, stderr
		err = cmd.Start()
	}
	if writer.Close(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { reader.Close() })()
	var stdout bytes.Buffer
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		_, _ = io.Copy(&stdout, io.LimitReader(reader, maxOutput)) // only the end of ctx makes it fail
	}()
	_ = cmd.Wait() // the status is all that it could say
	err = writeFile(filepath.Join(t.project(), endedFile), "", 0o644)
	<-copied
	if ctx.Err() != nil {
		return fmt.Errorf("it did not end within %v", patience)
	}
	said, readErr := readBounded(stderr.Name())
	t.stdout, t.stderr, t.status = stdout.String(), string(said), cmd.ProcessState.ExitCode()
	return errors.Join(err, readErr, writeFile(t.root+"/stdout", t.stdout, 0o644))
}
