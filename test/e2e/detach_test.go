package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

// detach starts a sandbox in the background, and returns its id.
func (w *world) detach(args ...string) string {
	w.Helper()
	id := strings.TrimSpace(w.zariba(append([]string{"run", "--detach"}, args...)...).exits(0).stdout)
	w.Cleanup(func() { w.zariba("stop", "--timeout=0", id) })
	return id
}

const ticking = `while :; do echo >> ticks; sleep 0.01; done`

func (w *world) ticks() int64 {
	if info, err := os.Stat(w.path("ticks")); err == nil {
		return info.Size()
	}
	return 0
}

func (w *world) ticksOn() {
	w.Helper()
	was := w.ticks()
	w.eventually("the sandbox runs", func() bool { return w.ticks() > was })
}

func (w *world) standsStill() {
	w.Helper()
	was := w.ticks()
	if time.Sleep(300 * time.Millisecond); w.ticks() != was {
		w.Fatal("the sandbox still runs")
	}
}

func TestADetachedSandboxRunsUntilItIsStopped(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		id := w.detach("--name=agent", "--trace-id=abc", "--", "sh", "-c", `trap 'echo bye; exit 7' TERM; cat; echo out; echo err >&2; `+ticking)
		w.ticksOn()
		w.zariba("ls").says(id, "running")
		w.zariba("output", "agent").exits(0).prints("out\n").says("err")

		w.zariba("pause", "agent").exits(0).says("is paused")
		w.zariba("pause", "agent").exits(0)
		w.zariba("ls").says("paused")
		w.standsStill()
		w.zariba("resume", "agent").exits(0)
		w.ticksOn()

		w.zariba("stop", "agent").exits(0).prints(id + "\n")
		w.zariba("stop", "agent").exits(0).prints(id + "\n")
		w.zariba("output", "agent", "--follow").exits(0).prints("out\nbye\n")
		w.zariba("pause", "agent").exits(125).says("is not running")
		w.zariba("stop", "nobody").exits(125).says("nobody")
		w.zariba("verify", "agent").exits(0)
		w.logged(`run.end == "stopped" && run.status == 7 && reason.contains("uid ") && trace_id == "abc"`)
		if pauses := w.events(`kind in ["sandbox.pause", "sandbox.resume"] && reason.contains("uid ")`); len(pauses) != 2 {
			w.Errorf("%+v", pauses)
		}
	})
}

func TestDetachReportsWhatKeepsASandboxFromStarting(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.zariba("run", "-d", w.policy("networks: {}"), "--", "true").exits(125).prints("").says(`"network"`)
	w.zariba("run", "-d", "--", "no-such-program").exits(127).prints("").says("not found")
	w.hostSh(`id=$(echo 'version: 1' | zariba run -d --policy /dev/stdin -- echo run); zariba output -f $id`).prints("run\n")
	w.sh("true").exits(0)
	w.zariba("output", "last").exits(125).says("--detach")
}

func TestStopKillsWhatIgnoresIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.detach("--", "sh", "-c", `trap '' TERM; `+ticking)
	w.ticksOn()
	w.zariba("stop", "last", "--timeout=100ms").exits(0)
	w.standsStill()
	w.logged(`run.end == "stopped" && run.status == 137`)
}

func TestAFrozenSandboxWaitsForItsUser(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.detach(n.policy(allowAll+"respond: {high: freeze}"), "--", "sh", "-c",
		`while :; do echo >> ticks; if [ -e go ]; then curl -s https://api.example.test/; rm go; fi; sleep 0.01; done`)
	fetch := func() {
		w.write("go", "")
		w.eventually("it has tried", func() bool { return !exists(w.path("go")) })
	}
	freeze := func() {
		w.zariba("finding", "last", "--rule=judge", "--severity=high", "--message=why not").exits(0).says("response: freeze")
		w.zariba("ls").says("frozen,isolated")
		w.standsStill()
	}
	freeze()
	w.zariba("resume", "last").exits(0).says("still isolated")
	fetch()
	api.untouched()
	freeze()
	w.zariba("release", "last").exits(0).says("freeze").neverSays("still")
	fetch()
	api.got("GET /")
	freeze()
	was := w.ticks()
	w.zariba("stop", "last").exits(0)
	if w.logged(`run.end == "detection" && run.status == 123`); w.ticks() != was {
		t.Error("it ran again before it ended")
	}
}

func TestTheTimeLimitStandsStillInAPause(t *testing.T) {
	w := newWorld(t)
	w.detach(w.policy("limits: {time: 4s}"), "--", "sh", "-c", ticking)
	w.zariba("pause", "last").exits(0)
	time.Sleep(4500 * time.Millisecond)
	w.zariba("resume", "last").exits(0)
	w.zariba("output", "last", "--follow").exits(0)
	if limit := w.logged(`kind == "sandbox.limit" && run.limit == "time"`); limit.Seq < w.logged(`kind == "sandbox.resume"`).Seq {
		t.Error("time ran out in the pause")
	}
}

func TestASignalEndsAPausedForegroundRun(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	cmd := w.command("run", "--", "sh", "-c", ticking)
	w.check(cmd.Start())
	w.ticksOn()
	w.zariba("pause", "last").exits(0)
	w.check(cmd.Process.Signal(syscall.SIGTERM))
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 143 {
		t.Error(cmd.ProcessState)
	}
}
