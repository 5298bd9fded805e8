package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// box starts a sandbox that only waits for further commands.
func (w *world) box(flags ...string) {
	w.Helper()
	w.detach(append(flags, "--name=box", "--", "sleep", "infinity")...)
}

func (w *world) exec(script string, flags ...string) result {
	w.Helper()
	return w.zariba(slices.Concat([]string{"exec", "box"}, flags, []string{"--", "sh", "-c", script})...)
}

func TestExecHasStreamsAndStatuses(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write("sub/plain", "echo no interpreter named\n")
		w.check(os.Chmod(w.path("sub/plain"), 0o755))
		w.box(w.policy("env: [A=first, B=first]\nprocesses: {deny: [id]}"))
		if r := w.exec("printf 'out é'; printf err >&2; exit 70").exits(70).prints("out é"); r.stderr != "err" {
			w.Error(r)
		}
		w.exec("kill -TERM $$").exits(143)
		w.exec("kill -KILL $$").exits(137)
		w.exec("echo $A $B $LANG; pwd", "-e", "B=x y", "-e", "LANG", "-w", "sub").prints("first x y C.UTF-8\n" + w.path("sub") + "\n")
		w.exec("pwd; echo via > /dev/stdout", "-w", "/usr/bin").prints("/usr/bin\nvia\n")
		w.exec("true", "-w", "nowhere").exits(126).says("no such folder")
		w.exec("true", "-u", "stranger").exits(126).says("stranger")
		w.zariba("exec", "box", "-w", "sub", "--", "./plain").prints("no interpreter named\n")
		w.zariba("exec", "box", "--", "no-such-program").exits(127).says("no-such-program: not found")
		w.zariba("exec", "box", "--", "/etc/passwd").exits(126).says("permission denied")
		w.zariba("exec", "box", "--", "id").exits(126)
		long := slices.Repeat([]string{strings.Repeat("x", 64<<10)}, 16)
		w.zariba(append([]string{"exec", "box", "--", "sh", "-c", `echo $# ${#1}`, "sh"}, long...)...).prints("16 65536\n")

		data := make([]byte, 50<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		cmd, got := w.command("exec", "box", "--", "cat"), sha256.New()
		cmd.Stdin, cmd.Stdout = bytes.NewReader(data), got
		if w.finish(cmd).exits(0); [32]byte(got.Sum(nil)) != sha256.Sum256(data) {
			w.Error("what came back is not what went in")
		}
		w.hostSh("yes | zariba exec box -- head -n1; zariba exec box -- yes | head -n1; echo in | { zariba exec box -n -- cat; cat; }").prints("y\ny\nin\n")

		w.zariba("pause", "box").exits(0)
		w.exec("true").exits(125).says("is paused")
		w.zariba("stop", "box").exits(0)
		w.exec("true").exits(125).says("is not running")
		w.logged(`kind == "process.exec" && verdict == "deny" && process.name == "id" && process.exec > 0`)
		w.logged(fmt.Sprintf(`kind == "exec.start" && exec.id == 1 && exec.command[0] == "sh" && exec.by.startsWith("uid %d,")`, w.uid))
		w.logged(`kind == "exec.end" && exec.id == 1 && exec.status == 70`)
	})
}

func TestExecAsAnotherUser(t *testing.T) {
	t.Parallel()
	testneed.Root(t)
	w := newWorld(t)
	w.box()
	w.exec("echo guest:x:777:778::/home/guest:/bin/sh >> /etc/passwd; echo extra:x:779:other,guest >> /etc/group").exits(0)
	w.exec("whoami; id -G; echo $HOME > /dev/stdout; cat /etc/shadow 2>/dev/null", "-u", "guest", "-w", "/").prints("guest\n778 779\n/home/guest\n")
	w.exec("id -u; id -G", "-u", "900:extra", "-w", "/").prints("900\n779\n")
	w.exec("whoami", "-u", "root").prints("root\n")

	w = newUserWorld(t)
	w.box()
	w.exec("true", "-u", "root").exits(126).says("only the user who started it")
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

func TestAGigabyteStreamsInBoundedMemory(t *testing.T) {
	w := newWorld(t)
	warden := w.command("run", "--name=box", "--", "sh", "-c", "touch up; exec sleep infinity")
	w.check(warden.Start())
	w.eventually("it runs", func() bool { return exists(w.path("up")) })
	var got counter
	cmd := w.command("exec", "box", "--", "dd", "if=/dev/zero", "bs=1M", "count=1024")
	cmd.Stdout = &got
	w.finish(cmd).exits(0)
	var peak int
	_, rest, _ := strings.Cut(w.read(fmt.Sprintf("/proc/%d/status", warden.Process.Pid)), "VmHWM:")
	_, err := fmt.Sscan(rest, &peak)
	w.zariba("stop", "box").exits(0)
	if _ = warden.Wait(); err != nil || got != 1<<30 || peak > 200<<10 {
		t.Errorf("%d bytes came, and the warden took %d KiB: %v", got, peak, err)
	}
}

func TestATimeoutEndsTheWholeTreeAndNothingElse(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.box()
	w.exec("(" + ticking + "; ) & (while :; do echo chatter; sleep 0.01; done) & echo $! > chatter").exits(0)
	w.exec(`trap '' TERM; echo so far; (setsid env -i sleep 4001 &); sh -c 'while :; do sleep 4002 & kill -9 $!; wait; done' 2>/dev/null & sleep 4003`, "--timeout=2s").
		exits(124).prints("so far\n").says("ran out of time")
	survivors := func() bool { return w.exec(`grep -la '400[1-4]' /proc/[0-9]*/cmdline 2>/dev/null`).stdout != "" }
	w.eventually("there is no survivor", func() bool { return !survivors() })
	w.ticksOn()
	w.exec("kill -0 $(cat chatter)").exits(0)

	caller := w.command("exec", "box", "--", "sh", "-c", "setsid sleep 4004 & touch begun; wait")
	w.check(caller.Start())
	w.eventually("it has begun", func() bool { return exists(w.path("begun")) && survivors() })
	w.check(caller.Process.Kill())
	_ = caller.Wait()
	w.eventually("it has gone with its caller", func() bool { return !survivors() })
}

func TestExecPassesSignalsOnPastUnreadInput(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.hostSh("trap '' INT; zariba run -d --name box -- sleep infinity")
	t.Cleanup(func() { w.zariba("stop", "--timeout=0", "box") })
	cmd := w.command("exec", "box", "--", "sh", "-c", "trap 'exit 9' INT; "+ticking)
	cmd.Stdin = bytes.NewReader(make([]byte, 8<<20))
	w.check(cmd.Start())
	w.ticksOn()
	w.check(cmd.Process.Signal(syscall.SIGINT))
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 9 {
		t.Error(cmd.ProcessState)
	}
}

func TestEachExecCarriesItsTaskToAllDescendants(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.env = append(w.env, "KEY="+dummyKey)
	w.box("--task=base", "--trace-id=t0", "--secret=KEY@api.example.test", n.policy(""))
	var all sync.WaitGroup
	for i := range 8 {
		all.Go(func() {
			w.exec(fmt.Sprintf(`(setsid env -i /bin/sh -c 'while [ ! -e go ]; do /bin/sleep 0.1; done; : > late-%d' >/dev/null &); curl -s https://api.example.test/%[1]d`, i),
				fmt.Sprint("--task=task-", i), fmt.Sprint("--trace-id=trace-", i))
		})
	}
	all.Wait()
	w.exec(`touch go; until [ $(ls | grep -c late) = 8 ]; do sleep 0.1; done; echo $COPY; test $COPY = $KEY`, "-e", "COPY="+dummyKey).exits(0).neverSays(dummyKey)
	w.zariba("stop", "box").exits(0)
	if len(api.take()) != 8 {
		t.Error("not every request arrived")
	}
	events := w.events(`kind == "http.request" || kind == "file.create" && file.path.contains("/late-")`)
	for _, e := range events {
		name := ""
		if e.HTTP != nil {
			name = e.HTTP.Path
		} else {
			name = e.File.Path
		}
		if i := name[len(name)-1:]; e.Task != "task-"+i || e.TraceID != "trace-"+i || len(events) != 16 {
			t.Errorf("%s, one of %d, has %s and %s", name, len(events), e.Task, e.TraceID)
		}
	}
	w.logged(`kind == "file.create" && file.path.endsWith("/go") && task == "base" && trace_id == "t0" && process.exec == 9`)
	w.zariba("why", "box", fmt.Sprint(events[0].Seq)).says(events[0].Task)
}

func TestAnExecEndsWithItsSandbox(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.box()
	cmd := w.command("exec", "box", "--", "sh", "-c", ticking)
	w.check(cmd.Start())
	w.ticksOn()
	w.zariba("stop", "--timeout=0", "box").exits(0)
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 125 {
		t.Error(cmd.ProcessState)
	}
	w.logged(`kind == "exec.end" && reason.contains("sandbox ended")`)
	w.zariba("verify", "box").exits(0)
}

func TestExecHasATerminal(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.box()
	s := w.newScreen().start(w.command("exec", "box", "-e", "PS1=inner> ", "--", "bash", "--norc", "--noprofile")).shows("inner> ")
	s.press("stty size; echo $TERM\r").shows("24 80", "vt100", "inner> ")
	s.press("sh -c 'echo wait$((1+1)); exec sleep 100'\r").shows("wait2").press(ctrlC).shows("inner> ")
	s.press("stty raw; echo raw$((1+1)); head -c1 | od -An -tx1; stty sane\r").shows("raw2").press(ctrlC).shows(" 03", "inner> ")
	s.press("sh -c 'trap \"stty size; exit\" WINCH; echo size$((1+1)); while :; do sleep 0.05; done'\r").shows("size2").resize(30, 100).shows("30 100", "inner> ")
	s.press("exit 5\r").exits(5)
}

func TestAPausedSandboxHoldsNoCallerPastItsTimeoutOrASignal(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.box()
	w.hostSh(`zariba exec box --timeout 5s -- sh -c 'echo so far; touch one; sleep 600' 2>&1 & timed=$!
		zariba exec box -- sh -c 'touch two; sleep 600' & signalled=$!
		for i in $(seq 500); do test -e one -a -e two || sleep 0.02; done
		zariba pause box > /dev/null 2>&1
		wait $timed || echo "timed $?"; kill $signalled; wait $signalled || echo "signalled $?"
		zariba resume box`).says("so far\n", "paused or frozen", "timed 124\nsignalled 143\n")
	w.eventually("both are killed", func() bool { return w.exec("cat /proc/*/cmdline | grep -c '60[0]'").stdout == "0\n" })
	w.hostSh("printf abc | zariba exec box -t -- wc -c").says("3")
}
