package e2e

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// unpack extracts a bundle with tar, and returns its one folder.
func (w *world) unpack(bundle string) string {
	w.Helper()
	dir := bundle + ".d"
	w.hostSh(fmt.Sprintf("mkdir %s; tar -C %[1]s -xf %s", dir, bundle)).neverSays("tar:")
	folders, err := filepath.Glob(dir + "/*")
	if w.check(err); len(folders) != 1 {
		w.Fatalf("the bundle holds %q", folders)
	}
	return folders[0]
}

func sumOf(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

// holder puts together a string that is in no file, event or packet, and reserves far more memory than there is.
const holder = `#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <netinet/in.h>
#include <unistd.h>
char *held, *shared;
void *worker_waits(void *unused) { for (;;) pause(); }
int main(void) {
	size_t size = 64ul << 30;
	char *reserved = mmap(0, size, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS|MAP_NORESERVE, -1, 0);
	for (size_t at = 0; at < size; at += 512 << 20) reserved[at] = 1;
	sprintf(held = reserved + size/2 + 12345, "only-in-%s-%d", "memory", 6*7);
	mprotect(reserved, size, PROT_NONE);
	sprintf(shared = mmap(0, 1 << 30, PROT_READ|PROT_WRITE, MAP_SHARED|MAP_ANONYMOUS, -1, 0), "shared-%d", 7*7);
	struct sockaddr_in address = {AF_INET, htons(7007), {htonl(INADDR_LOOPBACK)}};
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1)) return 1;
	pthread_t thread;
	pthread_create(&thread, 0, worker_waits, 0);
	fprintf(fopen("/tmp/held-open", "w"), "x");
	usleep(100000);
	fclose(fopen("ready", "w"));
	for (;;) pause();
}
`

func TestABundleHasMemoryButNoSecretAndShowsEveryChange(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"gcc", "gdb", "strings"} {
		testneed.Program(t, name)
	}
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.write("holder.c", holder)
	w.hostSh("gcc -g -pthread -o holder holder.c")
	w.env = append(w.env, "TOKEN="+realMark+"0token0of0some0length")
	flag := n.policy(allowAll + "# was " + realMark + "0token0of0some0length, via http://me:" + realMark + "@proxy.example.test\n" +
		`secrets: {TOKEN: {from: "env:TOKEN", hosts: [api.example.test]}}`)
	id := w.detach(flag, "--name=case", "--", "sh", "-c",
		`curl -s -H "Authorization: Bearer $TOKEN" https://api.example.test/; echo dropped > /tmp/drop; ./holder & `+ticking)
	w.eventually("it is ready", func() bool { return exists(w.path("ready")) })
	if got := api.got("GET /"); !strings.Contains(got[0].Header.Get("Authorization"), realMark) {
		t.Fatalf("the secret was not used: %v", got)
	}
	w.zariba("allow", "case", "later.example.test").exits(0)
	w.zariba("finding", "case", "--rule=judge", "--severity=medium", "--message=looks odd").exits(0)

	file := w.dir + "/case.tar"
	w.zariba("evidence", "case", "-o", w.dir+"/nowhere/case.tar").exits(125)
	w.ticksOn()
	w.zariba("evidence", "case", "-o", file).exits(0).says("isolated and paused").neverSays("missing")
	w.standsStill()
	w.logged(`kind == "sandbox.evidence" && reason.contains("uid")`)
	data := w.read(file)
	if !strings.Contains(data, "only-in-memory-42") || strings.Contains(data, realMark) || len(data) > 200<<20 {
		t.Errorf("of %d bytes: the string is at %d, the secret at %d", len(data), strings.Index(data, "only-in-memory-42"), strings.Index(data, realMark))
	}

	dir := w.unpack(file)
	in := func(script string) result { return w.hostSh("cd " + dir + "\n" + script) }
	in("cat moments/1/processes.txt").says("./holder", "threads 2", "tcp 127.0.0.1:7007 listening", "w /tmp/held-open")
	in("grep -l only-in-memory-42 moments/1/snapshot/memory; cat moments/1/snapshot/kernel.json").says("gvisor")
	in("cat policy/*").says("later.example.test", "http://REDACTED@proxy", `from: "env:TOKEN"`)
	in("cat findings.jsonl; test -s capture/all.pcapng").says("looks odd")
	in("cat moments/1/changed-root.jsonl files/"+sumOf("dropped\n")).says(`"/tmp/drop"`, sumOf("dropped\n"), "dropped").neverSays("ca.pem")
	in(`core=$(grep -l only-in-memory moments/1/cores/*); strings $core | grep only-in-memory
		gdb -nx -batch -ex 'thread apply all bt' -ex 'p held' -ex 'p shared' -ex 'p $xmm0.v2_int64' -ex 'info sharedlibrary' `+w.path("holder")+` -c $core`).
		says("in worker_waits", "in main ()", `"only-in-memory-42"`, `"shared-49"`, "$3 = {", "libc.so.6").neverSays("Failed to read")

	// The investigator has another machine, with no state folder.
	other := newWorld(t)
	key, copied := other.write("log.pub", w.read(w.state+"/keys/log.pub")), other.write("case.tar", data)
	other.zariba("verify", "case.tar", "--key", key).exits(0).says("is intact", "had not ended").neverSays("NOT PROVED")
	other.zariba("verify", "case.tar").exits(0).says("NOT PROVED").neverSays("is intact")
	other.zariba("events", "case.tar", "--follow").exits(0).says("api.example.test", "is not proved").neverSays(realMark)
	other.zariba("why", "case.tar", "--key", key).exits(0).says("looks odd")
	other.zariba("report", "case.tar", "--key", key).exits(0).says(id, "looks odd")
	if exists(other.state) {
		t.Error("reading a bundle has made a state folder")
	}
	other.sh("true").exits(0)
	other.zariba("verify", copied, "--key", other.state+"/keys/log.pub").exits(1).says("not by the trusted key")

	f, err := os.OpenFile(copied, os.O_WRONLY, 0)
	w.check(err)
	defer f.Close()
	put := func(at int, b byte) {
		_, err := f.WriteAt([]byte{b}, int64(at))
		w.check(err)
	}
	random := rand.New(rand.NewPCG(1, 2))
	places := []int{0, 511, 600, strings.Index(data, "only-in-memory-42"), strings.LastIndex(data, `"framing"`), len(data) - 1400, len(data) - 1}
	for _, at := range append(places, random.IntN(len(data)), random.IntN(len(data))) {
		put(at, data[at]^1)
		other.zariba("verify", copied, "--key", key).exits(1).says("is not intact")
		put(at, data[at])
	}
	put(len(data), 0)
	other.zariba("verify", copied).exits(1)
	w.check(f.Truncate(int64(len(data) - 512)))
	other.zariba("verify", copied).exits(1)

	w.zariba("resume", "case").exits(0).says("still isolated")
	w.ticksOn()
	w.zariba("release", "case").exits(0)
	w.hostSh("zariba evidence case --resume -o - | tar -t").says("moments/1/processes.txt", "moments/2/processes.txt")
	w.ticksOn()
	w.zariba("ls").neverSays("isolated")
}

func TestAFreezeLeavesABundleThatStays(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	flag := w.policy("decoys: [{file: ~/.aws/credentials, kind: aws}]\nrespond: {decoy-read: freeze}")
	r := w.sh(`x=$(printf 'held-%s' back); cat ~/.aws/credentials >/dev/null; sleep 60`, flag).exits(123)
	_, stored, _ := strings.Cut(r.stderr, "The evidence is in ")
	stored = strings.TrimSpace(stored)
	w.zariba("verify", stored).exits(0).says("decoy-read", "this state folder's own")

	later := w.dir + "/later.tar"
	w.zariba("evidence", "last", "-o", later).exits(0)
	w.zariba("events", later).exits(0).says("sandbox.end")
	w.hostSh("grep -l held-back " + w.unpack(later) + "/moments/1/cores/*")
	w.hostSh("printf X | dd bs=1 seek=$(grep -abo held-back " + stored + " | head -1 | cut -d: -f1) conv=notrunc of=" + stored)
	w.zariba("evidence", "last", "-o", later).exits(0).says("missing moments/1", "was changed")
	w.hostSh("tar -xOf " + later + " --wildcards '*/custody.jsonl'").says(later)

	// A command that is over before it can be halted still leaves one.
	w.sh(`: < ~/.aws/credentials`, flag).exits(123).says("The evidence is in ")

	id := w.detach(w.policy("respond: {high: freeze}"), "--", "sleep", "60")
	stored = w.state + "/sandboxes/" + id + "/evidence/1.tar"
	w.zariba("finding", id, "--rule=judge", "--severity=high", "--message=no").exits(0).says(stored)
	w.zariba("ls").says("frozen", stored)
	w.hostSh("zariba evidence last -o - | tar -t").says("moments/1/cores/").neverSays("moments/2")
}

func TestChangedFilesAndNewProgramsOfAnEndedSandbox(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		outside := filepath.Dir(w.write(w.dir+"/outside/file", realMark))
		w.write("old/.env", realMark)
		w.write("gone", "")
		w.write("was-there.sh", "#!/bin/sh\n")
		w.sh("true").exits(0) // which also lets those files age
		const script = "#!/bin/sh\nrm $0\n"
		w.sh(`printf '#!/bin/sh\nrm $0\n' > /tmp/s; chmod +x /tmp/s; /tmp/s; cp /bin/ls /dev/shm/l; /dev/shm/l; rm /dev/shm/l; ./was-there.sh
			echo moved > old/new; mv old renamed; rm gone; echo 1 > edited; mkfifo pipe
			mkdir d; echo x > d/file; rm -r d; ln -s `+outside+` d; ln -s `+outside+`/file link`, w.policy("extends: [builtin:forensic]")).exits(0)
		w.sh("true").exits(0)
		w.write("edited", realMark)
		id := strings.Fields(strings.Split(w.zariba("ls").stdout, "\n")[2])[0]
		file := w.dir + "/ended.tar"
		w.zariba("evidence", id, "-o", file).exits(0).says("missing processes, memory", "edited: it has changed since")
		w.zariba("verify", file).exits(0).says("missing processes, memory")
		if strings.Contains(w.read(file), realMark) {
			w.Error("the bundle holds a file that the sandbox has not changed")
		}
		dir := w.unpack(file)
		w.hostSh("cat "+dir+"/end/*").says(`/renamed/new","type":"file"`, sumOf("moved\n"), `/gone","type":"deleted"`, `/link","type":"symlink"`, `/d/file","type":"deleted"`)
		w.hostSh("cd " + dir + "/executed; ls | wc -l; cmp /bin/ls " + sumOf(w.read("/bin/ls")) + "; cat " + sumOf(script)).prints("2\n" + script)
		w.zariba("events", file, "--where", `kind == "process.copy"`).says(sumOf(script) + " /tmp/s")
	})
}

func TestNothingRemovesAFindingUnasked(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	run := func(script string, flags ...string) string {
		w.sh(script, flags...).exits(0)
		return w.logged(`kind == "sandbox.start"`).Sandbox
	}
	found := run("cat ~/.aws/credentials", w.policy("decoys: [{file: ~/.aws/credentials, kind: aws}]"))
	unreadable, held := run("true"), run("touch new", w.policy("files: {workspace: review}"))
	w.check(os.Truncate(w.state+"/sandboxes/"+unreadable+"/log/events.zlog", 200))
	older, newer := run("true"), run("true")
	w.write(w.state+"/sandboxes/"+older+"/ballast", strings.Repeat("x", 4<<20))

	w.zariba("prune").exits(125).says("--older-than")
	w.zariba("prune", "--older-than=0d").exits(125).says("above zero")
	w.zariba("prune", "--older-than=30d").exits(0).prints("")
	w.zariba("prune", "--older-than=1ms", "--dry-run").exits(0).prints(older + "\n" + newer + "\n")
	w.zariba("prune", "--max-size=2MiB").exits(0).prints(older+"\n").says("has a finding", "cannot be read", "never applied")
	w.zariba("rm", found, unreadable, "--discard").exits(125).prints("").says("--findings")

	w.zariba("retention", "--older-than=1ms").exits(0)
	last := run("true")
	w.zariba("ls").says(found, unreadable, held, last).neverSays(newer)
	w.zariba("retention", "--off").exits(0).says("stay until")
	w.zariba("rm", "--all").exits(125).prints(last + "\n")
	w.zariba("rm", found, "--findings").exits(0)
	w.zariba("prune", "--max-size=1B", "--findings").exits(0).prints(unreadable + "\n").says("over the limit")
}

func TestEvidenceOfARestoredSandbox(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.detach(w.policy("extends: [builtin:forensic]"), "--", "sh", "-c", `x=$(printf 'before-%s' fork); cp /bin/true /tmp/t; : > ready; sleep 600`)
	w.eventually("it is ready", func() bool { return exists(w.path("ready")) })
	w.zariba("snapshot", "last", "base").exits(0)
	w.detach("--from=base")
	w.zariba("exec", "last", "--", "sh", "-c", "/tmp/t; echo forked > new").exits(0)
	file := w.dir + "/fork.tar"
	w.zariba("evidence", "last", "--resume", "-o", file).exits(0).neverSays("missing moments")
	w.hostSh("cd " + w.unpack(file) + "; grep -l before-fork moments/1/cores/*; cmp /bin/true executed/*; test -s files/" + sumOf("forked\n"))
	w.zariba("exec", "last", "--", "cat", "new").exits(0).prints("forked\n")
}

func TestNoFileKeepsAnotherOutOfABundle(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.python("pass")
	w.detach("--", "sh", "-c", `truncate -s 100G /tmp/a; echo odd > /tmp/.wh.b; echo last > /tmp/z; rm /usr/bin/yes
		python3 -c 'import os; os.chdir("/tmp"); [(os.mkdir("d"*200), os.chdir("d"*200)) for _ in range(25)]'; : > ready; sleep 600`)
	w.eventually("it is ready", func() bool { return exists(w.path("ready")) })
	w.zariba("evidence", "last", "-o", w.dir+"/e.tar").exits(0).says("/tmp/a: there is no room", "too long")
	w.hostSh("cat "+w.unpack(w.dir+"/e.tar")+"/moments/1/changed-root.jsonl").says(`"size":107374182400`, sumOf("odd\n"), sumOf("last\n"), `/usr/bin/yes","type":"deleted"`)
}

func TestAnUnfinishedBundleStaysAndIsNamed(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	id := w.detach("--", "sleep", "60")
	w.zariba("evidence", id, "-o", w.dir+"/e.tar").exits(0)
	w.zariba("stop", id).exits(0)
	folder := w.state + "/sandboxes/" + id + "/evidence/"
	w.check(os.Rename(folder+"1.tar", folder+".new-1")) // as a warden leaves it that is killed meanwhile
	w.zariba("evidence", id, "-o", w.dir+"/e.tar").exits(0).says(folder + ".new-1, unsigned")
	w.zariba("rm", id).exits(125).says("--findings")
	w.zariba("rm", id, "--findings").exits(0)
}

func TestAMomentThatDidNotFitIsTakenAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.python("pass")
	w.hostSh(`exec unshare -m sh -ec '
		export ZARIBA_HOME=`+w.dir+`/small; mkdir $ZARIBA_HOME; mount -t tmpfs -o size=40m,mode=700 small $ZARIBA_HOME
		zariba run --detach -- python3 -c "import os, time; b = os.urandom(8 << 20); open(\"ready\", \"w\"); time.sleep(60)"
		trap "zariba stop last" EXIT
		for i in $(seq 300); do test -e ready || sleep 0.1; done
		zariba evidence last -o ../first.tar
		mount -o remount,size=400m $ZARIBA_HOME
		zariba evidence last -o ../second.tar
		zariba evidence last -o ../third.tar
		tar -tf ../third.tar'`).says("of the disk are free", "moments/2/cores/core.", "moments/2/snapshot/memory").neverSays("moments/3")
}
