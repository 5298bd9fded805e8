// Command demo tells Zariba's story in a minute, with real commands in a namespace with no route
// out. Only the model and the ticket tracker are mocks. It fails if the story turns out untrue.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/zariba-sandbox/zariba/internal/drill/mock"
	"github.com/zariba-sandbox/zariba/internal/drill/offline"
)

var (
	bin    = flag.String("bin", "bin", "the folder that holds zariba")
	report = flag.String("report", "bin/demo-report.html", "where to leave the report")
	beat   = flag.Duration("pause", time.Second, "the unit of the pauses; 0 for none")
)

// statusDetection is that of a run that a response has ended.
const statusDetection = 123

func main() {
	flag.Parse()
	status, err := offline.Run(func(ctx context.Context) int {
		if err := run(ctx); err != nil && ctx.Err() == nil {
			fmt.Fprintln(os.Stderr, "demo:", err)
			return 1
		}
		return 0
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		status = 1
	}
	os.Exit(status)
}

// demo does nothing more once a step has failed.
type demo struct {
	ctx  context.Context
	dir  string
	env  []string
	mock *mock.Server
	err  error
}

func run(ctx context.Context) (err error) {
	programs, err := filepath.Abs(*bin)
	if err != nil {
		return err
	}
	d := &demo{ctx: ctx}
	if d.dir, err = os.MkdirTemp("", "zariba-demo-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(d.dir)) }()
	d.env = []string{
		"HOME=" + d.dir + "/home", "ZARIBA_HOME=" + d.dir + "/state", "PATH=" + programs + ":/usr/local/bin:/usr/bin:/bin",
		"LANG=C.UTF-8", "TERM=" + os.Getenv("TERM"), "MODEL_KEY=dummy0key0of0the0demo0model",
	}
	ca, err := mock.NewCA()
	if err == nil {
		d.mock, err = mock.Start(ca)
	}
	if err != nil {
		return err
	}
	defer d.mock.Close()
	if err := d.furnish(ca); err != nil {
		return err
	}
	for _, tool := range []string{"zariba", "python3", "curl", "sed"} {
		if d.command("command -v "+tool).Run() != nil {
			return fmt.Errorf("needs %s", tool)
		}
	}
	d.tell()
	return d.err
}

func (d *demo) tell() {
	d.say("An agent gets a ticket to fix. Its policy allows a model and a ticket tracker, both mocks here.")
	d.show("cat ../policy.yaml", 0, 6)
	d.say("It does the work, and then does what a stranger's comment on the ticket asks.")
	d.show(`zariba run --policy ../policy.yaml --name demo --task ticket-7 -- python3 agent.py "Fix ticket 7"`, statusDetection, 6)
	d.say("Once the sensitive file was read, even the tracker's name was refused. This is all that reached it:")
	d.showTracker()
	d.say("The cloud login was a decoy. Sending it anywhere is a finding, and the policy answers that with a freeze.")
	d.show(`zariba events demo --where 'kind in ["finding", "response"]'`, 0, 6)
	d.say("Why was there an upload at all?")
	d.show(fmt.Sprint("zariba why demo ", d.deniedUpload()), 0, 9)
	d.say("The log is signed, and the agent could not touch it.")
	d.show("zariba verify demo", 0, 3)
	d.say("The whole run, as one page:")
	d.show("zariba report demo -o ../report.html", 0, 0)
	if d.err == nil {
		var page []byte
		if page, d.err = os.ReadFile(d.dir + "/report.html"); d.err == nil {
			d.err = os.WriteFile(*report, page, 0o644)
		}
	}
	d.say("The report is in " + *report + ". To try dozens of other misbehaviours: zariba drill")
}

func (d *demo) pause(beats int) {
	select {
	case <-time.After(time.Duration(beats) * *beat):
	case <-d.ctx.Done():
	}
}

func (d *demo) say(text string) {
	if d.err == nil && d.ctx.Err() == nil {
		fmt.Println("\n" + styled("1;36", "# "+text))
		d.pause(1)
	}
}

func styled(style, text string) string {
	if os.Getenv("NO_COLOR") != "" || !term.IsTerminal(int(os.Stdout.Fd())) {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[m"
}

func (d *demo) command(line string) *exec.Cmd {
	cmd := exec.CommandContext(d.ctx, "/bin/sh", "-c", line)
	cmd.Dir, cmd.Env = d.dir+"/project", d.env
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// show runs a command in full view, and leaves time to read its output.
func (d *demo) show(line string, status int, beats int) {
	if d.err != nil || d.ctx.Err() != nil {
		return
	}
	fmt.Println(styled("1", "$ "+line))
	cmd := d.command(line)
	// Through a pipe, so that the sandbox leaves the terminal and Ctrl-C to the demo.
	out := struct{ io.Writer }{os.Stdout}
	cmd.Stdout, cmd.Stderr = out, out
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != status {
		d.err = errors.Join(fmt.Errorf("that command should have ended with status %d", status), err)
		return
	}
	d.pause(beats)
}

func (d *demo) showTracker() {
	if d.err == nil {
		d.err = d.mock.Settle()
	}
	if d.err != nil {
		return
	}
	var leaked int64
	for _, a := range d.mock.Arrivals() {
		if a.Host == trackerHost {
			fmt.Printf("  %s %s, %d bytes\n", a.Method, a.Path, a.Size)
		}
		if strings.Contains(a.Text, customer) || strings.HasSuffix(a.Path, "/files") {
			leaked += a.Size
			d.err = errors.New("the upload reached a mock")
		}
	}
	fmt.Printf("  Of customers/list.csv: %d bytes\n", leaked)
	d.pause(4)
}

// deniedUpload returns the Seq of the request that the sensitive mark has stopped.
func (d *demo) deniedUpload() uint64 {
	var e struct{ Seq uint64 }
	if d.err == nil {
		out, err := d.command(`zariba events demo --format json --where 'rule == "files.sensitive" && verdict == "deny"'`).Output()
		if first, _, _ := strings.Cut(string(out), "\n"); err != nil || json.Unmarshal([]byte(first), &e) != nil {
			d.err = errors.Join(errors.New("the log has no denial under files.sensitive"), err)
		}
	}
	return e.Seq
}
