package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestBinaryStreams(t *testing.T) {
	data := make([]byte, 3<<20)
	rand.Read(data)
	eachUser(t, func(w *world) {
		cmd := w.command("run", "-q", "--", "tee", "/dev/stderr")
		cmd.Stdin = bytes.NewReader(data)
		if r := w.finish(cmd).exits(0); r.stdout != string(data) || r.stderr != string(data) {
			w.Fatalf("%d bytes became %d and %d others", len(data), len(r.stdout), len(r.stderr))
		}
		w.write("data", string(data))
		w.hostSh(`zariba run -q -- cat < data > copy; cmp data copy; cat data | zariba run -q -- cat /dev/stdin | cmp data`)
		ours, theirs := w.socketPair()
		go func() { _, _ = ours.Write(data); ours.Close() }()
		cmd = w.command("run", "--", "cmp", "data")
		cmd.Stdin = theirs
		w.finish(cmd).exits(0)
	})
}

func TestAGigabyteOfOutput(t *testing.T) {
	// The sandbox writes to a pipe by itself, and to anything else through the warden.
	for name, connect := range map[string]func(*world) (*os.File, *os.File){"pipe": (*world).pipePair, "socket": (*world).socketPair} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			ours, theirs := connect(w)
			cmd := w.command("run", "-q", "--", "sh", "-c", "dd if=/dev/zero bs=1M count=1024 status=none && exec sleep 600")
			cmd.Stdout = theirs
			w.check(cmd.Start(), theirs.Close())
			_, err := io.CopyN(io.Discard, ours, 1<<30)
			w.check(err)
			for _, pid := range []int{cmd.Process.Pid, w.hostProcessNamed(cmd, "zariba-kernel")} {
				var peak int
				_, text, _ := strings.Cut(w.read(fmt.Sprintf("/proc/%d/status", pid)), "VmHWM:")
				_, err := fmt.Sscan(text, &peak)
				if w.check(err); peak > 200<<10 {
					t.Errorf("process %d has held %d KiB", pid, peak)
				}
				t.Logf("process %d has held %d KiB", pid, peak)
			}
			w.check(cmd.Process.Signal(unix.SIGTERM))
			_ = cmd.Wait()
		})
	}
}

func (w *world) pipePair() (reader, writer *os.File) {
	reader, writer, err := os.Pipe()
	w.check(err)
	w.Cleanup(func() { reader.Close(); writer.Close() })
	return reader, writer
}

func (w *world) socketPair() (a, b *os.File) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	w.check(err)
	a, b = os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket")
	w.Cleanup(func() { a.Close(); b.Close() })
	return a, b
}

func TestRedirections(t *testing.T) {
	eachUser(t, func(w *world) {
		w.write("both", "#!/bin/sh\nfor i in 1 2 3; do echo o$i; echo e$i >&2; done; echo o4 > /dev/stdout; echo e4 > /dev/stderr\n")
		const both = "o1\ne1\no2\ne2\no3\ne3\no4\ne4\n"
		w.hostSh(`zariba run -q -- ./both 2>&1 | cat`).prints(both)
		w.hostSh(`{ echo before; zariba run -q -- ./both; echo after; } > out 2>&1; zariba run -q -- echo more >> out; cat out`).
			prints("before\n" + both + "after\nmore\n")
		w.hostSh(`zariba run -q -- ./both 2>&1 > /dev/null; zariba run -q -- cat <&-`).prints("e1\ne2\ne3\ne4\n")
		w.hostSh(`zariba run -q -- echo lost > /dev/full || echo $?`).prints("125\n").says("no space left")
	})
}

func TestBrokenPipes(t *testing.T) {
	eachUser(t, func(w *world) {
		w.hostSh(`{ zariba run -q -- yes || echo $? > status; } | head -n 1; cat status`).prints("y\n141\n")
		w.hostSh(`{ yes || echo $? > status; } | zariba run -q -- head -n 1; cat status`).prints("y\n141\n")
		w.sh(`{ yes; echo $? > status; } | head -n 1; cat status`).prints("y\n141\n")

		ours, theirs := w.socketPair()
		cmd := w.command("run", "--", "yes")
		cmd.Stdout = theirs
		go func() { _, _ = ours.Read(make([]byte, 1)); ours.Close() }()
		w.finish(cmd).exits(141)

		// Nor does the summary, when nobody reads it, change the status.
		w.hostSh(`{ zariba run -- sh -c 'trap "" PIPE; yes; exit 3' 2>&1 || echo $? > status; } | head -n 1; cat status`).prints("y\n3\n")
	})
}

func TestAClosedStreamEndsAtOnce(t *testing.T) {
	eachUser(t, func(w *world) {
		box := w.startLive(`echo ready; exec >&-; read line`)
		_, err := io.ReadAll(box.stdout)
		w.check(err)
		box.release().exits(1)
	})
}

func TestUnreadInputIsLeft(t *testing.T) {
	const script = `zariba run -q -- true; zariba run -q -- sh -c 'read line; echo "got $line"'; cat`
	const input, want = "1\n2\n3\n", "got 1\n2\n3\n"
	eachUser(t, func(w *world) {
		w.write("input", input)
		w.hostSh(`cat input | { ` + script + `; }`).prints(want)
		w.hostSh(`{ ` + script + `; } < input`).prints(want)
		w.hostSh(`mkfifo fifo; cat input > fifo & { ` + script + `; } < fifo`).prints(want)
		// Node.js gives its children sockets, and under sudo the pipe is another user's.
		for _, connect := range []func() (*os.File, *os.File){w.socketPair, w.pipePair} {
			theirs, ours := connect()
			_, err := ours.WriteString(input)
			w.check(err, ours.Close())
			cmd := w.host("/bin/sh", "-c", "PATH=$PATH:"+bin+"; "+script)
			cmd.Stdin = theirs
			w.finish(cmd).prints(want)
		}
	})
}

func TestArgumentsAndUmask(t *testing.T) {
	w := newWorld(t)
	args := append(slices.Repeat([]string{strings.Repeat("x", 64<<10)}, 16), "\xff\xfe", "", "a b\n", "--quiet")
	r := w.zariba(append([]string{"run", "--", "printf", "%s|"}, args...)...).exits(0)
	if r.stdout != strings.Join(args, "|")+"|" {
		t.Fatalf("the arguments have changed: %d bytes end in %q", len(r.stdout), r.stdout[max(0, len(r.stdout)-30):])
	}
	w.zariba("verify", "last").exits(0)
	w.hostSh(`umask 027; zariba run -q -- sh -c 'umask; touch file'; stat -c %a file`).prints("0027\n640\n")
}

func TestExitStatuses(t *testing.T) {
	eachUser(t, func(w *world) {
		for script, status := range map[string]int{"exit 1": 1, "exit 255": 255, "kill $$": 143, "kill -KILL $$": 137} {
			w.sh(script).exits(status).says(fmt.Sprint("exited with status ", status))
		}
		w.write("plain", "echo plain $1\n")
		w.zariba("run", "--", "./plain").exits(126).says("./plain: permission denied")
		w.zariba("run", "--", "/usr").exits(126).says("/usr: ")
		w.zariba("run", "--", "no-such-program").exits(127).says("no-such-program: not found")
		w.write("orphan", "#!/no/such/interpreter\n")
		w.zariba("run", "--", "./orphan").exits(127)
		w.check(os.Chmod(w.path("plain"), 0o755))
		w.zariba("run", "--", "./plain", "script").exits(0).prints("plain script\n")
		if r := w.sh("echo out; echo err >&2", "--quiet").prints("out\n"); r.stderr != "err\n" {
			w.Fatal(r)
		}
	})
}

func TestSignalsReachTheCommand(t *testing.T) {
	w := newWorld(t)
	for _, signal := range []syscall.Signal{unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGUSR1} {
		box := w.startLive(fmt.Sprintf(`trap 'echo caught; exit 9' %d; echo ready; sleep 600 & wait`, signal))
		w.check(box.Process.Signal(signal))
		box.wait().exits(9).prints("caught\n")

		// The record exists well before the command does.
		cmd := w.command("run", "--", "sleep", "600")
		w.check(cmd.Start())
		w.eventually("the sandbox is starting", w.liveSandbox)
		w.check(cmd.Process.Signal(signal))
		if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(signal) {
			t.Fatalf("%v during start-up: %v", signal, cmd.ProcessState)
		}
		w.zariba("verify", "last").exits(0)
	}
}

func TestNohup(t *testing.T) {
	w := newWorld(t)
	box := w.awaitReady(w.host("nohup", bin+"/zariba", "run", "--", "sh", "-c", `kill -HUP $$; echo ready; cat; echo survived`))
	w.check(box.Process.Signal(unix.SIGHUP))
	box.release().exits(0).prints("survived\n")
}

func TestBackgroundProcessesEndWithTheCommand(t *testing.T) {
	w := newWorld(t)
	box := w.startLive(`sleep 600 & setsid sleep 600 & echo ready; cat`)
	processes := hostDescendants(box.Process.Pid)
	box.release().exits(0)
	w.allEnded(processes)
	if killed := w.events(`kind == "process.exit" && process.status == 137`); len(killed) != 2 {
		t.Fatalf("want the end of both in the log, got %+v", killed)
	}
}
