package e2e

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

func TestFollowingALiveSandbox(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	box := w.startLive(`touch first; echo ready; cat; touch second`, "--name=live")
	w.zariba("ls").says("live", "running")
	w.zariba("rm", "live").exits(125).says("running")

	follow := w.command("events", "live", "--follow", "--where", `kind == "file.create"`)
	pipe, err := follow.StdoutPipe()
	w.check(err, follow.Start())
	lines := bufio.NewReader(pipe)
	first, _ := lines.ReadString('\n')
	box.release().exits(0)
	rest, err := io.ReadAll(lines)
	w.check(err, follow.Wait())
	if !strings.Contains(first, "first") || !strings.Contains(string(rest), "second") {
		t.Fatalf("got %q, then %q", first, rest)
	}
}

func TestTaskLabelsAndRemoval(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.sh("true", "--name=other").exits(0)
	w.sh("true", "--name=build", "--task=T-7", "--label=team=red").exits(0)
	w.logged(`kind == "process.exec" && task == "T-7"`)
	for _, e := range w.events("true") {
		if e.Task != "T-7" {
			t.Fatalf("an event lacks the task: %+v", e)
		}
	}
	w.zariba("ls", "--selector=team=red").says("build").neverSays("other")
	w.zariba("__complete", "events", "bu").says("build\n")
	w.zariba("rm", "build").exits(0)
	w.zariba("ls").says("other").neverSays("build")
	w.zariba("events", "build").exits(125)
}

func TestVersionAndCompletion(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.zariba("--version").exits(0).says("zariba version ")
	w.zariba("__complete", "run", "--po").says("--policy")
	w.hostSh(`zariba completion bash | ` + testneed.Program(t, "bash") + ` -n`)
}

func TestVerifyFindsAnEdit(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.sh("true").exits(0)
	w.zariba("verify", "last").exits(0)
	files, _ := filepath.Glob(w.state + "/sandboxes/*/log/*")
	if len(files) == 0 {
		t.Fatal("there is no log")
	}
	for _, file := range files {
		log := []byte(w.read(file))
		log[len(log)/2] ^= 1
		w.check(os.Chmod(file, 0o600), os.WriteFile(file, log, 0o600))
	}
	if r := w.zariba("verify", "last"); r.status == 0 {
		t.Fatal(r)
	}
}

func TestASandboxThatCannotLogStops(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.check(os.Mkdir(w.state, 0o700))
	cmd := w.host("/bin/sh", "-c", `PATH=$PATH:`+bin+`
		mount -t tmpfs -o size=1m,mode=700 state $ZARIBA_HOME || exit
		fallocate -l 768k $ZARIBA_HOME/ballast
		zariba run -- sh -c 'for i in $(seq 3000); do /bin/true $(head -c 3000 /dev/urandom | base64); done; echo finished'
		echo run $?
		zariba events last --where 'kind == "sandbox.start"' | wc -l
		zariba run -- echo started; echo next $?
		rm $ZARIBA_HOME/ballast
		zariba verify last >&2; echo verify $?
		zariba run -- echo again`)
	cmd.SysProcAttr.Unshareflags = unix.CLONE_NEWNS
	if w.uid != 0 {
		cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: w.uid, Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	w.finish(cmd).says("cannot be logged", "no space left").prints("run 125\n1\nnext 125\nverify 0\nagain\n")
}
