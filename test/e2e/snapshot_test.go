package e2e

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/snapshot"
)

// fork starts a sandbox called box from a snapshot, in place of any that has the name.
func (w *world) fork(snap string, flags ...string) string {
	w.Helper()
	w.zariba("stop", "box", "--timeout=0")
	return w.detach(append(flags, "--name=box", "--from="+snap)...)
}

func (w *world) snapshot(snap string) {
	w.Helper()
	w.zariba("snapshot", "box", snap).exits(0).says("is saved as " + snap)
}

func (w *world) snapshots() (entries []snapshot.Entry) {
	w.Helper()
	for line := range strings.Lines(w.zariba("snapshots", "--format=json").exits(0).stdout) {
		entries = append(entries, snapshot.Entry{})
		w.check(json.Unmarshal([]byte(line), &entries[len(entries)-1]))
	}
	return entries
}

// inSnapshots reports whether any file of any snapshot holds text.
func (w *world) inSnapshots(text string) (found bool) {
	w.check(filepath.WalkDir(w.state+"/snapshots", func(p string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			found = found || strings.Contains(w.read(p), text)
		}
		return err
	}))
	return found
}

// It sums in memory, in the overlay and in the workspace, and halfway waits to be told what to go on with.
const summing = `$| = 1; open(my $log, ">>", "sums") or die; open(my $own, ">>", "/tmp/sums") or die; $_->autoflush(1) for $log, $own;
my $sum = 0;
sub step { $sum += shift; print $_ "$sum\n" for $log, $own }
step($_) for 1..100;
open(my $sign, ">", "halfway"); close $sign;
my $spins = 0; $spins++ until -s "/tmp/factor";
open(my $in, "<", "/tmp/factor"); my $factor = <$in>;
step($_ * $factor) for 101..200;
print "$sum\n"; exec "cmp", "sums", "/tmp/sums"`

func TestADebianImageIsForkedTenWaysInMidComputation(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	layer := w.debianLayer("base-files", "dash", "coreutils", "diffutils", "perl-base")
	reference := w.push(w.registry(), w.imageOf(object{}, layer))
	parent := w.detach("--name=box", "--image", reference, "--", "perl", "-MIO::File", "-e", summing)
	w.eventually("the sum is half done", func() bool { return exists(w.path("halfway")) })
	w.snapshot("half")
	w.exec("cat /etc/debian_version; echo 1 > /tmp/factor").prints(w.read("/etc/debian_version"))
	w.zariba("output", "-f", parent).prints("20100\n")
	w.zariba("image", "prune").exits(0) // the snapshot keeps its image
	if left := w.cacheFiles("*.erofs"); len(left) > 0 {
		w.Fatal("the cache still has", left)
	}

	var forks sync.WaitGroup
	results := make([]result, 10)
	for i := range results {
		forks.Go(func() {
			results[i] = w.finish(w.host("/bin/sh", "-ec", fmt.Sprintf(`PATH=$PATH:%s; zariba run -d --from half --name fork%d >/dev/null
				zariba exec fork%[2]d -- sh -c 'echo %[2]d > /tmp/next; mv /tmp/next /tmp/factor' || true; zariba output -f fork%[2]d`, bin, i)))
		})
	}
	forks.Wait()
	for i, r := range results {
		total, name := 5050+15050*i, fmt.Sprint("fork", i)
		r.exits(0).prints(fmt.Sprintln(total))
		w.zariba("events", name, "--where", `kind == "sandbox.end" && run.status == 0`).says("sandbox.end")
		w.zariba("events", name, "--where", fmt.Sprintf(`run.parent.sandbox == %q && run.parent.name == "half" && sandbox != %[1]q`, parent)).says("sandbox.start")
		w.zariba("verify", name).exits(0)
		if i > 1 {
			w.zariba("diff", name).says(fmt.Sprintf("+%d\n", total))
		}
	}
	if sums := w.read("sums"); strings.Count(sums, "\n") != 200 || !strings.HasSuffix(sums, "\n20100\n") {
		w.Errorf("a fork has changed the host's workspace:\n%s", sums)
	}
	w.zariba("report", "fork0").says("snapshot half of sandbox " + parent)
	w.zariba("events", parent, "--where", `run.snapshot.name == "half" && run.snapshot.seq < seq`).says("sandbox.snapshot")
}

func TestEveryEditOutlastsThreeSnapshots(t *testing.T) {
	for _, mode := range []string{"write", "review"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			eachUser(t, func(w *world) {
				for _, name := range []string{"notes", "gone1", "gone2", "gone3", "dir/old", w.dir + "/out/notes", w.dir + "/single"} {
					w.write(name, "0\n")
				}
				w.box(w.policy("files: {workspace: " + mode + ", write: [../out, ../single]}"))
				const places = "notes ../out/notes ../single /tmp/notes ~/notes"
				for _, round := range []string{"1", "2", "3"} {
					w.exec("for f in " + places + "; do echo " + round + " >> $f; done; rm gone" + round + "; rm -r dir; mkdir dir; ln -s ../notes dir/new" + round).exits(0)
					w.snapshot("round" + round)
					w.exec("for f in " + places + "; do echo late >> $f; done").exits(0)
					w.fork("round" + round)
					if round != "3" {
						w.zariba("snapshots", "rm", "round"+round).exits(0) // the later ones need none of it
					}
				}
				const check, all = "cat " + places + " | tr '\n' ' '; ls . dir", "0 1 2 3 0 1 2 3 0 1 2 3 1 2 3 1 2 3 .:\ndir\nnotes\n\ndir:\nnew3\n"
				w.exec(check).prints(all)
				w.sh(check, "--from=round3").prints(all)
				if got := w.read(w.dir+"/out/notes") + w.read(w.dir+"/single"); got != "0\n1\nlate\n0\n1\nlate\n" {
					w.Errorf("the host has %q", got)
				}
				w.zariba("stop", "box", "--timeout=0").exits(0)
				if mode == "write" { // the first sandbox has changed it on the host since
					w.zariba("apply", "box").says("notes").exits(1)
				} else if w.zariba("apply", "box").exits(0); w.read("dir/new3") != "0\n1\n2\n3\n" || exists(w.path("gone1")) {
					w.Error("the changes of the whole line were not applied")
				}
				w.zariba("rm", "box").exits(125).says("files.write", "--discard")
				w.zariba("snapshots", "rm", "round3").exits(0)
				w.eventually("all is removed", func() bool {
					left, _ := os.ReadDir(w.state + "/snapshots/data")
					return len(left) == 0
				})
			})
		})
	}
}

func TestCommandsOfExecRunOnAfterARestore(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.box()
	start := func(script string, flags ...string) {
		cmd := w.command(append(append([]string{"exec", "box"}, flags...), "--", "sh", "-c", script)...)
		w.check(cmd.Start())
		t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	}
	start("touch /tmp/a; until [ -e /tmp/go ]; do head -c 300000 /dev/zero; done; cat /etc/hostname > /tmp/done; exit 7", "--task=inherited")
	start("touch /tmp/b; sleep 1000", "--timeout=8s")
	start("touch /tmp/c; sleep 2000", "--tty")
	w.exec("sleep 3000 >/dev/null 2>&1 & until [ -e /tmp/a -a -e /tmp/b -a -e /tmp/c ]; do sleep 0.05; done").exits(0)
	w.snapshot("busy")
	w.fork("busy")
	w.exec("cat /proc/[0-9]*/cmdline | tr '\\0' ' '").says("sleep 2000", "sleep 3000")
	w.exec("touch /tmp/go; until [ -s /tmp/done ]; do sleep 0.05; done", "--task=new").exits(0)
	w.logged(`kind == "exec.end" && task == "inherited" && exec.status == 7`)
	cat := w.logged(`kind == "process.exec" && task == "inherited" && process.name == "cat"`)
	w.zariba("why", "box", fmt.Sprint(cat.Seq)).says("touch /tmp/a")
	w.logged(`kind == "exec.start" && task == "new" && exec.id > 4`)
	w.logged(`kind == "exec.end" && exec.status == 124`)
	w.exec("cat /proc/[0-9]*/cmdline | tr '\\0' ' '").says("sleep 2000").neverSays("sleep 1000")
	w.zariba("stop", "box", "--timeout=0").exits(0)
	w.zariba("verify", "box").exits(0)
}

// Each snapshot finds processes in the middle of a fork, an exec, a write or an exit.
func TestSnapshotsOfABusySandboxLoseNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const script = `for job in 1 2 3; do (n=0; until [ -e /tmp/stop ]; do n=$((n+1)); /bin/echo $n >> $job; /bin/cp $job /tmp/$job; done
		seq $n | cmp - $job && cmp $job /tmp/$job && echo ok) & done; wait`
	w.detach("--name=box", "--", "sh", "-c", script)
	for i := range 6 {
		w.snapshot(fmt.Sprint("s", i))
		w.fork(fmt.Sprint("s", i))
	}
	w.exec("touch /tmp/stop")
	w.zariba("output", "-f", "box").prints("ok\nok\nok\n")
	if denied := w.events(`verdict == "deny"`); len(denied) > 0 {
		w.Errorf("%+v", denied[0])
	}
}

func TestASnapshotHasWhatWasStoredThroughAMapping(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.write("count.py", `import mmap, os, tempfile
f = open("counter", "r+b"); m = mmap.mmap(f.fileno(), 8); n = 0
gone = tempfile.TemporaryFile(dir="."); gone.write(b"deleted"); gone.flush(); gone.truncate(8 << 20)
open("ready", "w").close()
while not os.path.exists("/tmp/stop"):
    n += 1; m[:] = (int.from_bytes(m[:], "big") + 1).to_bytes(8, "big")
gone.seek(0); print(n == int.from_bytes(open("counter", "rb").read(), "big"), gone.read(7).decode())`)
	w.write("counter", strings.Repeat("\x00", 8))
	w.detach("--name=box", "--", "python3", "count.py")
	w.eventually("it counts", func() bool { return exists(w.path("ready")) })
	w.snapshot("counting")
	w.fork("counting")
	w.exec("touch /tmp/stop")
	w.zariba("output", "-f", "box").prints("True deleted\n")
}

func TestARestoredSandboxKeepsItsRules(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write(".env", classified+"1")
		w.write("vault/key", classified+"2")
		w.check(os.Link(w.path("vault/key"), w.path("alias")))
		w.write("plain", "readable\n")
		w.write(w.dir+"/corpus/closed", classified+"3")
		w.check(os.Link(w.path(".env"), w.dir+"/corpus/env"), os.Symlink("../corpus", w.path("via")))
		w.write("bin/tool", "#!/bin/sh\necho tool\n")
		w.write("bin/other", "#!/bin/sh\necho other\n")
		w.env = append(w.env, "PATH="+w.path("bin")+":/usr/bin:/bin")
		policy := w.policy("files: {deny: [vault, via/closed], read: [../corpus]}\nprocesses: {allow: [sh, sleep, cat, head, tool, other]}\nlimits: {disk: 2MiB}")
		w.box(policy)
		w.exec("echo 'echo changed' >> bin/other; head -c 1500000 /dev/zero > big").exits(0)
		w.snapshot("ruled")
		w.write(w.dir+"/policy.yaml", "version: 1\n") // the snapshot has its own
		w.check(os.Remove(w.path("via")))
		w.fork("ruled")
		const try = "cat plain .env vault/key alias via/closed via/env; id; head -c 1500000 /dev/zero > more"
		refusals := []string{".env: Permission", "key: Permission", "alias: Permission", "closed: Permission", "via/env: Permission", "id: Permission", "No space left"}
		w.exec("tool; other; " + try).prints("tool\nreadable\n").says("other: Permission denied").says(refusals...)
		w.logged(`verdict == "deny" && rule == "files.deny[0]"`)
		w.sh(try, "--from=ruled").prints("readable\n").says(refusals...)
		if w.inSnapshots(classified) || !w.inSnapshots("readable") {
			w.Error("a snapshot must hold what the sandbox can read, and nothing else")
		}
		w.zariba("run", "--from=ruled", policy).exits(125).says("files.deny", "cannot differ")
	})
}

func TestARestoredSandboxKeepsItsNetworkAndItsRestrictions(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api, model := n.serve("api.example.test", nil), n.serve("model.example.test", nil)
	w.write("customers/list", "names\n")
	w.env = append(w.env, "KEY="+dummyKey)
	// It has looked the name up, loaded the CA and read the placeholder before the snapshot.
	w.write("client.py", `import os, socket, ssl, time
address, context, key = socket.gethostbyname("model.example.test"), ssl.create_default_context(), os.environ["KEY"]
old = socket.create_connection((address, 80)); old.sendall(b"GET /old HTTP/1.1\r\nHost: model.example.test\r\n\r\n"); old.recv(4096)
server = socket.create_server(("127.0.0.1", 0)); near = socket.create_connection(server.getsockname()); far, _ = server.accept(); near.sendall(b"kept")
open("ready", "w").close()
while not os.path.exists("/tmp/go"): time.sleep(0.02)
try: old.sendall(b"GET /again HTTP/1.1\r\nHost: model.example.test\r\n\r\n"); print("old", old.recv(12).decode())
except OSError: print("old closed")
with context.wrap_socket(socket.create_connection((address, 443)), server_hostname="model.example.test") as s:
    s.sendall(f"GET /new HTTP/1.1\r\nHost: model.example.test\r\nAuthorization: {key}\r\n\r\n".encode())
    print(s.recv(12).decode(), far.recv(4).decode())`)
	w.detach("--name=box", n.policy(sensitivePolicy+"\nsecrets: {KEY: {from: 'env:KEY', hosts: [model.example.test]}}"), "--", "python3", "client.py")
	w.eventually("it has connected", func() bool { return exists(w.path("ready")) })
	w.snapshot("clean")
	w.exec("cat customers/list").exits(0)
	w.snapshot("marked")
	w.zariba("isolate", "box").exits(0)
	w.snapshot("isolated")
	w.zariba("stop", "box", "--timeout=0")
	model.got("GET /old")
	if w.inSnapshots(dummyKey) {
		w.Error("a snapshot holds the real secret")
	}

	const rotated = "sk-dummy0rotated0since0the0snapshot0987654321"
	w.env = append(w.env, "KEY="+rotated)
	w.fork("clean")
	w.exec(fetchBoth).prints("api\nmodel\n")
	w.exec("touch /tmp/go")
	w.zariba("output", "-f", "box").prints("old closed\nHTTP/1.1 200 kept\n")
	if got := model.got("GET /", "GET /new")[1].Header.Get("Authorization"); got != rotated {
		w.Errorf("the server got %q", got)
	}
	w.logged(`http.path == "/new" && process.name == "python3"`)
	api.got("GET /")

	w.fork("marked")
	w.exec(fetchBoth).prints("model\n")
	w.logged(`verdict == "deny" && rule == "files.sensitive"`)
	w.sh(fetchBoth, "--from=marked").prints("model\n").says("the sandbox is sensitive")
	model.got("GET /", "GET /")
	w.fork("isolated")
	w.exec(fetchBoth).prints("")
	w.logged(`verdict == "deny" && rule == "response:isolate" && reason.contains("inherited from sandbox")`)
	model.got()
	api.got()
	w.zariba("release", "box").exits(0)
	w.zariba("release", "box", "--sensitive").exits(0)
	w.exec(fetchBoth).prints("api\nmodel\n")

	w.env = append(w.env, "KEY=")
	w.zariba("run", "--from=clean").exits(125).says("KEY")
}

func TestASnapshotLeavesConnectionsAndInputToItsSandbox(t *testing.T) {
	w := newWorld(t)
	w.write("echo.py", `import socket, threading
def serve(c):
    try:
        while data := c.recv(65536): c.sendall(data)
    except OSError: pass
    print("closed", flush=True)
server = socket.create_server(("127.0.0.1", 7000)); open("ready", "w").close()
while True: threading.Thread(target=serve, args=server.accept()[:1]).start()`)
	address := newMockAddress().String()
	w.detach("--name=box", "--publish", address+":7000", "--", "python3", "echo.py")
	w.eventually("it listens", func() bool { return exists(w.path("ready")) })
	data := bytes.Repeat([]byte("0123456789abcdef"), 1<<18)
	w.write("data", string(data))
	echo := "socat -t 60 - TCP:" + address + ":7000 | sha256sum"
	w.hostSh("{ cat data; zariba snapshot box serving >&2; cat data; } | " + echo).says(fmt.Sprintf("%x", sha256.Sum256(append(data, data...))))
	w.fork("serving", "--publish", address+":7000")
	w.eventually("the server has seen its connection end", func() bool { return w.zariba("output", "box").stdout == "closed\n" })
	w.hostSh("cat data | " + echo).says(fmt.Sprintf("%x", sha256.Sum256(data)))

	// Of endless input, the snapshot takes none, and the sandbox misses none.
	w.hostSh(`seq 100000000 | zariba run -q --name reader -- sh -c 'touch reading; until [ -e saved ]; do sleep 0.05; done; head -n2' &
		until [ -e reading ]; do sleep 0.05; done; zariba snapshot reader reading >&2; touch saved; wait`).prints("1\n2\n")
	w.hostSh(`echo new | zariba run -q --name again --from reading & until zariba exec again -- touch saved; do [ $((n+=1)) -lt 200 ] && kill -0 $! || break; done; wait`).prints("new\n")
}

func TestATerminalIsRestored(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	s := w.newScreen().start(w.command("run", "-q", "--name=box", "--", "env", "PS1=inner> ", "bash", "--norc")).shows("inner> ")
	s.press("kept=42; sleep 1000 &\n").shows("[1]", "inner> ")
	w.snapshot("shell")
	s.press("echo $((kept+1)); exit 3\n").shows("43").exits(3)
	again := w.newScreen().resize(30, 100).start(w.command("run", "-q", "--from=shell")).shows("inner> ")
	again.press("stty size; echo $((kept+2)); fg\n").shows("30 100", "44", "sleep 1000").press(ctrlC).shows("inner> ").press("exit 4\n").exits(4)
	w.hostSh(`echo 'echo $((kept+3)); exit' | zariba run -q --from shell`).says("45")
}

func TestASnapshotsFilesOpenWhenItsMemoryDoesNot(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	library := w.write(w.dir+"/tools/nap", w.read("/bin/sleep"))
	w.check(os.Chmod(library, 0o755))
	w.detach("--name=box", w.policy("files: {read: [../tools]}"), "--", library, "1000")
	w.exec("mkdir -p /tmp/d/e; echo kept > /tmp/d/f; ln /tmp/d/f /tmp/g; ln -s d/f /tmp/l; chmod 640 /tmp/g; mkfifo /tmp/p; touch -d 2001-02-03 /tmp/g").exits(0)
	const look = "cd /tmp; stat -c '%n %F %a %h' d/e g l p; date -r g +%F; cat l; ls /etc/passwd /etc/dpkg"
	if w.uid == 0 {
		w.exec("rm /etc/passwd; rm -r /etc/dpkg; mkdir /etc/dpkg; touch /etc/dpkg/only").exits(0)
	}
	before := w.exec(look).says("kept", "2001-02-03")
	w.snapshot("old")
	w.zariba("snapshot", "box", "old").exits(125).says("already", "--replace")
	w.zariba("snapshot", "box", "../old").exits(125).says("no valid name")
	w.zariba("snapshot", "box", "old", "--replace").exits(0)
	w.fork("old")
	saved := w.snapshots()[0]
	if len(w.snapshots()) != 1 || saved.Kernel.GVisor == "" || saved.Kernel.Build == "" {
		w.Fatalf("%+v", w.snapshots())
	}
	index := w.read(saved.Dir + "/snapshot.json")
	refused := func(why string) {
		w.Helper()
		w.zariba("run", "--from=old").exits(125).says(why)
		w.sh(look, "--from=old").prints(before.stdout)
	}
	w.write(saved.Dir+"/snapshot.json", strings.Replace(index, saved.Kernel.Build, "another", 1))
	w.zariba("snapshots").says("files only")
	refused("needs Zariba")
	w.write(saved.Dir+"/snapshot.json", index)

	memory := []byte(w.read(saved.Dir + "/memory"))
	memory[len(memory)/2] ^= 1
	w.write(saved.Dir+"/memory", string(memory))
	refused("is damaged")
	w.zariba("stop", "box", "--timeout=0")
	w.write(library, w.read(library)+"upgraded")
	refused(library + " has changed")

	w.write(saved.Dir+"/snapshot.json", strings.Replace(index, `"version":1`, `"version":2`, 1))
	w.sh("true", "--from=old").exits(125).says("a later release")
	w.zariba("run", "--from=never").exits(125).says("no snapshot is called")
	w.zariba("run", "--from=old", "--image=x").exits(125).says("its own image")
}

func TestASnapshotIsNotTakenOfFilesThatTheHostHasReplaced(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.write("held", "old\n")
	w.write(w.dir+"/corpus/book", "book\n")
	w.box(w.policy("files: {read: [../corpus]}\nenv: [KEPT=1]"))
	w.exec("mkfifo /tmp/pipe; cat /tmp/pipe > /tmp/got 2>&1 & sleep 1000 < ../corpus/book > /dev/null 2>&1 & sleep 1000 < held > /dev/null 2>&1 & echo $! > /tmp/holder; sleep 0.3").exits(0)
	w.snapshot("fine")
	w.exec("echo through > /tmp/pipe; until [ -s /tmp/got ]; do sleep 0.05; done; cat /tmp/got", "--timeout=20s").prints("through\n")
	w.check(os.Rename(w.write("new", "new\n"), w.path("held")))
	w.zariba("snapshot", "box", "stale").exits(125).says(w.path("held"), "removed or replaced")
	w.zariba("snapshot", "box", "stale").exits(125).says("held", "removed or replaced") // now that the kernel knows
	w.exec("kill $(cat /tmp/holder); truncate -s 100G huge; exec 3< huge; rm huge; sleep 1000 >/dev/null 2>&1 & echo $! > /tmp/holder; sleep 0.3").exits(0)
	w.zariba("snapshot", "box", "stale").exits(125).says(w.path("huge"), "32 MiB of deleted files")
	w.exec("kill $(cat /tmp/holder); sleep 0.3").exits(0)
	w.snapshot("stale")
	w.check(os.Remove(w.dir+"/corpus/book"), os.RemoveAll(w.workspace), os.Mkdir(w.dir+"/elsewhere", 0o755))
	w.workspace = w.dir + "/elsewhere"
	w.zariba("run", "--from=fine").exits(125).says("corpus/book has changed", "its files still open")
	w.sh("cat held; echo $KEPT", "--from=fine").prints("old\n1\n")
}

func TestEvidenceOfARestoredSandboxHasItsSharedFiles(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.write(w.dir+"/out/old", "old\n")
	w.box(w.policy("files: {write: [../out]}"))
	w.snapshot("first")
	w.fork("first")
	w.exec("echo near > here; echo far > ../out/there").exits(0)
	w.zariba("evidence", "box", "-o", w.dir+"/e.tar").exits(0)
	w.hostSh("cat "+w.unpack(w.dir+"/e.tar")+"/moments/1/changed-shared.jsonl").says(sumOf("near\n"), sumOf("far\n"))
}
