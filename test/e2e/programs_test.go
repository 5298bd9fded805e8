package e2e

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

func resolved(w *world, program string) string {
	p, err := filepath.EvalSymlinks(program)
	w.check(err)
	return p
}

func dynamicLoader(w *world) string {
	loaders, _ := filepath.Glob("/lib*/ld-linux-*64.so.[0-9]")
	testneed.Unless(w, len(loaders) > 0, "needs glibc's dynamic loader in /lib")
	return loaders[0]
}

func TestADeniedProgramDoesNotRun(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	ways := []string{
		`tac text`, `env tac text`, `ln -sf /usr/bin/tac /tmp/other; /tmp/other text`, `cp /usr/bin/tac copy; ./copy text`,
		`printf '#!/usr/bin/tac\nran\n' > script; chmod +x script; ./script`, dynamicLoader(w) + ` /usr/bin/tac text`,
		`exec 5</usr/bin/tac; /proc/self/fd/5 text`,
	}
	w.write("text", "ran\n")
	hash := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(w.read("/usr/bin/tac"))))
	for _, rule := range []string{"tac", "/usr/bin/tac", hash} {
		policy := w.policy("processes: {deny: ['" + rule + "']}")
		w.zariba("run", policy, "--", "tac", "text").exits(126).prints("")
		w.logged(`kind == "process.exec" && verdict == "deny" && process.argv == ["tac", "text"] && process.parent == 0`)
		w.sh(strings.Join(ways, "; ")+"; head text", policy).prints("ran\n")
		if denied := w.events(`kind == "process.exec" && rule == "processes.deny[0]"`); len(denied) < len(ways) {
			t.Errorf("%s: %d denials for %d ways", rule, len(denied), len(ways))
		}
	}
	if ran := strings.Count(w.sh(strings.Join(ways, "; ")).stdout, "ran\n"); ran != len(ways) {
		t.Errorf("without a rule, %d of %d ways work", ran, len(ways))
	}
}

func TestOnlyAllowedProgramsRun(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		loader := dynamicLoader(w)
		w.write("text", "ran\n")
		w.write("tools/ok", "#!/bin/sh\ncat text\n")
		w.write("other", "#!/bin/sh\ncat text\n")
		policy := w.policy("processes: {allow: [sh, cat, cp, /usr/bin/head, '" + w.path("tools/*") + "', '" + loader + "']}")
		w.sh(`cat text; head text; tools/ok; `+loader+` /bin/cat text`, policy).exits(0).prints("ran\nran\nran\nran\n")
		for _, script := range []string{`tac text`, `./other`, `cp /usr/bin/tac /tmp/cat; /tmp/cat text`, loader + ` /usr/bin/tac text`} {
			w.sh(script, policy).prints("")
			w.logged(`kind == "process.exec" && verdict == "deny" && rule == "processes.allow"`)
		}
		w.zariba("run", policy, "--", "tac", "text").exits(126)
		w.zariba("run", w.policy("processes: {allow: []}"), "--", "true").exits(126)
		if w.uid == 0 { // who could otherwise replace them in the overlay
			policy := w.policy("processes: {allow: [sh, cp, cat, /usr/bin/head]}")
			w.sh(`cp /usr/bin/tac /bin/cat; cat text`, policy).exits(126)
			w.sh(`cp /usr/bin/tac /usr/bin/head`, policy).exits(1)
		}
	})
}

func TestProcessEvents(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	script := w.write("tool", "#!/usr/bin/env sh\n(cat /dev/null; true); sh -c 'kill -TERM $$'; exit 3\n")
	w.zariba("run", "--", "./tool", "an argument").exits(3)
	sh := resolved(w, "/bin/sh")
	tool := w.logged(`kind == "process.exec"`).Process
	if tool.Exe != script || tool.Parent != 0 || !slices.Equal(tool.Argv, []string{"./tool", "an argument"}) || tool.Cwd != w.workspace {
		t.Errorf("first process: %+v", tool)
	}
	cat := w.logged(`kind == "file.open" && file.path == "/dev/null"`).Process
	if cat.Name != "cat" || !slices.Equal(cat.Ancestors, []string{sh, sh, script}) {
		t.Errorf("cat: %+v", cat)
	}
	subshell := w.logged(`kind == "process.exit" && process.id == ` + strconv.FormatUint(cat.Parent, 10)).Process
	shell := w.logged(`kind == "process.exit" && process.status == 3`).Process
	if subshell.Parent != shell.ID || shell.Parent != tool.ID || shell.PID != tool.PID {
		t.Errorf("the chain is broken: %+v, %+v", subshell, shell)
	}
	w.logged(`kind == "process.exit" && process.status == 143`)
}

func TestSocketAndSensitiveEvents(t *testing.T) {
	eachUser(t, func(w *world) {
		w.python(`
import ctypes, os, socket
libc = ctypes.CDLL(None)
for family, address in (socket.AF_INET, ("127.0.0.1", 8123)), (socket.AF_UNIX, "/tmp/s"):
    server = socket.socket(family); server.bind(address); server.listen()
    client = socket.socket(family); client.connect(address); server.accept()
assert libc.ptrace(16, 1, 0, 0) == -1
for name in "mem", "environ":
    try: open("/proc/1/" + name, "rb").read(1); assert name != "mem"
    except OSError: pass
for signal in 9, 11, 15, 19: assert libc.kill(1, signal) == -1
if os.fork() == 0:
    assert libc.unshare(0x10020000) == 0
    os._exit(libc.mount(b"none", b"/tmp", b"tmpfs", 0, None) + 1)
assert os.wait()[1] == 0
libc.setuid(77)
`).exits(0)
		for _, kind := range []string{"listen", "connect", "accept"} {
			w.logged(`kind == "net.` + kind + `" && net.protocol == "tcp" && net.addr == "127.0.0.1" && net.port == 8123 && process.name == "python3"`)
			w.logged(`kind == "net.` + kind + `" && net.protocol == "unix" && net.addr == "/tmp/s"`)
		}
		w.logged(`process.syscall == "ptrace" && process.detail == "attach to pid 1" && verdict == "deny"`)
		w.logged(`process.syscall == "kill" && rule == "guard:init"`)
		w.logged(`process.syscall == "unshare" && process.detail == "new namespaces: user, mount"`)
		w.logged(`process.syscall == "mount" && verdict == "deny" && process.detail == "tmpfs on /tmp"`)
		if change := w.logged(`kind == "process.privilege"`).Process; w.uid == 0 != (change.UID == 77) || w.uid != 0 && !strings.Contains(change.Detail, "failed") {
			w.Errorf("setuid: %+v", change)
		}
	})
}

// While the warden is stopped, the workload fills the ring many times over, were it free to.
func TestAFullRingSlowsTheWorkloadAndLosesNothing(t *testing.T) {
	t.Parallel()
	const opens = 40000
	w := newWorld(t)
	file := w.write(strings.Repeat("long-name-", 20), "")
	cmd := w.command("run", "--quiet", "--", "sh", "-c", fmt.Sprintf(
		`touch ready; until [ -e go ]; do :; done; i=0; while [ $i -lt %d ]; do : <%s; i=$((i+1)); [ $i = 1000 ] && touch begun; done; touch done`, opens, file))
	w.check(cmd.Start())
	w.eventually("it is ready", func() bool { return exists(w.path("ready")) })
	w.check(cmd.Process.Signal(syscall.SIGSTOP))
	w.write("go", "")
	w.eventually("it has begun", func() bool { return exists(w.path("begun")) })
	// An unhindered twin does twice the work meanwhile.
	w.sh(fmt.Sprintf(`i=0; while [ $i -lt %d ]; do : <%s; i=$((i+1)); done`, 2*opens, file), "--name=twin").exits(0)
	if exists(w.path("done")) {
		t.Error("the workload ran on unrecorded")
	}
	w.check(cmd.Process.Signal(syscall.SIGCONT), cmd.Wait())
	w.zariba("rm", "twin").exits(0)
	if got := len(w.events(`file.path == "` + file + `" || kind == "gap"`)); got != opens {
		t.Errorf("%d events for %d opens", got, opens)
	}
}
