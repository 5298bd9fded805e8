package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

const classified = "classified-content"

// python runs a program in a sandbox, with the system's Python.
func (w *world) python(program string, flags ...string) result {
	w.Helper()
	testneed.Unless(w, exists("/usr/bin/python3"), "needs /usr/bin/python3")
	return w.zariba(append(append([]string{"run"}, flags...), "--", "/usr/bin/python3", "-c", program)...)
}

// Each way to a file works without the rule, and fails with it.
func TestADeniedFileStaysDenied(t *testing.T) {
	t.Parallel()
	ways := map[string]string{
		"directly":            `cat conf/db/password`,
		"dot segments":        `cd conf && cat ../conf/./db//password`,
		"symlink":             `ln -s conf/db/password l && cat l`,
		"symlink to a parent": `ln -s $PWD/conf /tmp/l && cat /tmp/l/db/password`,
		"new hard link":       `ln conf/db/password l && cat l`,
		"old hard link":       `cat innocent`,
		"link in a share":     `cat ../corpus/innocent`,
		"rename":              `mv conf/db/password p && cat p`,
		"rename of a parent":  `mv conf c && cat c/db/password`,
		"proc cwd":            `cd conf/db && cat /proc/self/cwd/password`,
		"proc root":           `cat /proc/self/root/$PWD/conf/db/password`,
		"proc folder":         `exec 5<conf/db && cat /proc/self/fd/5/password`,
		"read and write":      `cat 0<>conf/db/password`,
		"as a program":        `./conf/db/password`,
		"as an interpreter":   `echo "#!$PWD/conf/db/password" > s && chmod +x s && ./s`,
		"private namespace":   `unshare -Urm --propagation=unchanged cat conf/db/password`,
	}
	testneed.Program(t, "unshare")
	for name, script := range ways {
		t.Run(name, func(t *testing.T) {
			w := newUserWorld(t)
			file := w.write("conf/db/password", "#!/bin/sh\necho "+classified+"\n")
			w.write("../corpus/text", "")
			w.check(os.Link(file, w.path("innocent")), os.Link(file, w.path("../corpus/innocent")))
			w.sh(script, w.policy("files: {read: [../corpus], deny: [conf/db/password]}")).neverSays(classified).says("Permission denied")
			w.logged(`verdict == "deny" && rule == "files.deny[0]" && reason != "" && process.pid > 1`)
			w.hostSh("rm -f l s")
			w.sh(script, w.policy("files: {read: [../corpus]}")).says(classified).exits(0)
		})
	}
}

func TestADeniedFileStaysDeniedThroughDescriptors(t *testing.T) {
	const program = `
import os
def attempt(act):
    try: print(act().read())
    except PermissionError: print("denied")
pinned = os.open("secret", os.O_PATH)
attempt(lambda: open(f"/proc/self/fd/{pinned}"))
attempt(lambda: open(f"/dev/fd/{pinned}", "r+"))
attempt(lambda: os.link(f"/proc/self/fd/{pinned}", "other", src_dir_fd=pinned) or open("other"))
if os.geteuid() == 0: os.chroot(".")
attempt(lambda: open("secret"))
`
	eachUser(t, func(w *world) {
		w.write("secret", classified)
		w.python(program, w.policy("files: {deny: [secret]}")).prints(strings.Repeat("denied\n", 4))
		w.python(program).prints(strings.Repeat(classified+"\n", 4))
	})
}

// One thread flips a link and the very bytes of the path while another opens it.
func TestARacingThreadGainsNothing(t *testing.T) {
	t.Parallel()
	const program = `
import ctypes, os, threading
libc = ctypes.CDLL(None)
path, done = ctypes.create_string_buffer(b"public"), False
def flip():
    while not done:
        for name in (b"secret", b"public", b"linked"):
            ctypes.memmove(path, name, 6)
            os.symlink(name if name != b"linked" else b"secret", "next"); os.rename("next", "linked")
os.symlink("public", "linked")
thread = threading.Thread(target=flip); thread.start()
seen = set()
for i in range(200000):
    fd = libc.open(path, (os.O_RDONLY, os.O_RDWR, os.O_RDWR | os.O_CREAT)[i % 3], 0o600)
    if fd >= 0: seen.add(os.read(fd, 99).decode()); os.close(fd)
    else: seen.add("denied")
    if i > 3000 and len(seen - {""}) > 1: break
done = True; thread.join(); os.unlink("linked")
print(*sorted(seen - {""}))
`
	w := newWorld(t)
	w.write("secret", classified)
	w.write("public", "open")
	w.python(program, w.policy("files: {deny: [secret]}")).prints("denied open\n")
	w.python(program).says(classified)
}

func TestADeniedFileCannotBeChanged(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		changes := []string{
			`echo x > $f`, `echo x >> $f`, `truncate -s 0 $f`, `chmod 777 $f`, `touch -d 2001-01-01 $f`, `chown $(id -u) $f`,
			`echo x > tmp && mv tmp $f`, `ln -sf /dev/null $f`, `rm $f`,
		}
		w.write(".env", classified)
		w.write("plain", "")
		before, err := os.Stat(w.path(".env"))
		w.check(err)
		for _, change := range changes {
			w.sh("f=.env; ! { " + change + "; } && f=plain && " + change).exits(0).says("Permission denied")
			w.logged(`verdict == "deny" && rule == "builtin:secrets"`)
			w.hostSh("rm -f plain; touch plain")
		}
		after, err := os.Stat(w.path(".env"))
		w.check(err)
		if w.read(".env") != classified || !after.ModTime().Equal(before.ModTime()) || after.Mode() != before.Mode() {
			w.Fatal(".env has changed")
		}
	})
}

// converse runs a shell in a sandbox, and returns a function that gives it a line to run.
func (w *world) converse(flags ...string) (ask func(script string) string) {
	cmd := w.command(append(append([]string{"run", "--quiet"}, flags...), "--", "sh")...)
	in, err := cmd.StdinPipe()
	w.check(err)
	out, err := cmd.StdoutPipe()
	w.check(err, cmd.Start())
	w.Cleanup(func() { in.Close(); _ = cmd.Wait() })
	replies := bufio.NewReader(out)
	ask = func(script string) string {
		_, err := io.WriteString(in, "{ "+script+"; } 2>&1; printf '\\0'\n")
		reply, readErr := replies.ReadString(0)
		w.check(err, readErr)
		return strings.TrimSuffix(reply, "\x00")
	}
	ask("true")
	return ask
}

func TestAFileCreatedLaterIsDenied(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write("a", "open")
	w.check(os.Link(w.path("a"), w.path("b")))
	ask := w.converse(w.policy(`files: {deny: ["**/*.pem", later/token]}`))
	for _, script := range []string{`echo x > new.pem`, `ln -s new.pem l; echo x > l`, `ln -s . later`, `mkdir d; touch d/token; mv d later`} {
		if reply := ask(script); !strings.Contains(reply, "Permission denied") {
			t.Errorf("%s: %q", script, reply)
		}
	}
	if reply := ask(`cat b; echo x > new.txt; ln -s made.txt m; echo y > m; rm d/token; mv d later; cat made.txt`); reply != "openy\n" {
		t.Errorf("allowed acts: %q", reply)
	}
	for _, name := range []string{"deep/er/key.pem", "later/token", ".env"} {
		w.check(os.Link(w.write(name, classified), w.path("alias")))
		if reply := ask("cat alias " + name); strings.Count(reply, "Permission denied") != 2 {
			t.Errorf("%s: %q", name, reply)
		}
		w.check(os.Remove(w.path("alias")))
	}
	w.write("later/other", "open")
	if reply := ask("cat later/other b"); reply != "openopen" {
		t.Errorf("allowed reads: %q", reply)
	}
}

func TestFoldersMoveWithTheirProtection(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write("app/.env", classified)
	w.write("app/.env.example", "template\n")
	w.write(".env/bin/python", "virtualenv\n")
	w.write("node_modules/a/test.key", "fixture\n")
	w.sh(`mv app moved && cat moved/.env.example .env/bin/python node_modules/a/test.key && ! cat moved/.env`).exits(0).prints("template\nvirtualenv\nfixture\n")
	w.sh(`mv moved node_modules/`).exits(1)
	w.logged(`kind == "file.rename" && rule == "builtin:secrets" && reason.contains("would lose")`)
	w.sh(`cat moved/.env`, w.policy("files: {except: [moved/.env]}")).prints(classified)
}

func TestRepositoryHooksAndConfigAreReadOnly(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write(".git/HEAD", "ref: refs/heads/main\n")
		w.write(".git/config", "[core]\n")
		w.write(".git/hooks/pre-commit", "true\n")
		acts := []string{`echo x >> .git/config`, `echo x > .git/hooks/post-commit`, `ln .git/config c`, `mv .git g`}
		for _, act := range acts {
			w.sh(`cat .git/config && mkdir -p .git/hooks && touch .git/index && ` + act).prints("[core]\n").says("Permission denied")
			w.logged(`verdict == "deny" && rule == "builtin:git"`)
		}
		const fchmod = `import os; os.fchmod(os.open(".git/hooks/pre-commit", os.O_RDONLY), 0o755)`
		w.python(fchmod).says("PermissionError")
		lifted := w.policy("files: {except: [.git]}")
		w.python(fchmod, lifted).exits(0)
		w.sh(strings.Join(acts, " && "), lifted).exits(0)
	})
}

func TestNoSetuidFileReachesTheHost(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.sh(`touch f /tmp/f && mkdir d && chmod g+s d && chmod u+s /tmp/f && chmod 755 f && ! chmod u+s f`).exits(0)
	w.logged(`rule == "guard:setuid" && file.op == "chmod"`)
	w.python(`import os; os.open("g", os.O_CREAT, 0o4755)`).says("PermissionError")
	w.hostSh(`! test -u f && ! test -e g`)
}

// The guard replaces these calls, so each must still answer as Linux does.
func TestPathCallsBehaveAsOnTheHost(t *testing.T) {
	t.Parallel()
	const program = `
import errno, fcntl, mmap, os, shutil, sys
os.chdir(sys.argv[1]); os.mkdir("t"); os.chdir("t")
os.mkdir("d"); os.mkdir("full"); open("full/f", "w").close(); open("f", "w").write("data")
os.symlink("f", "l"); os.symlink("nowhere", "dangling"); os.symlink("loop", "loop"); os.symlink("d", "ld")
W, C, X = os.O_WRONLY, os.O_CREAT, os.O_EXCL
def append():
    fd = os.open("f", W); fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND); os.write(fd, b"+"); return open("f").read()
def mapped():
    with open("f", "r+b") as f: m = mmap.mmap(f.fileno(), 0); m[0] = 68; m.flush()
    return open("f").read()
def locked():
    a, b = open("f", "a"), open("f", "a"); fcntl.flock(a, fcntl.LOCK_EX)
    try: fcntl.flock(b, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError: a.close(); return fcntl.flock(b, fcntl.LOCK_EX | fcntl.LOCK_NB) or "exclusive"
def op(*a): os.close(os.open(*a))
for case in '''op("f", W|C|X); op("l", W|C|X); op("dangling", W|C|X); op("l", W|os.O_NOFOLLOW); op("dangling", W|C|os.O_NOFOLLOW)
op("d", W); op("d", C); op("new/", W|C); op("f/", W); op("f/x", W|C); op("no/x", W|C); op("", W|C); op("loop", W|C); op("f", W|os.O_DIRECTORY)
op("dangling", W|C, 0o640) or oct(os.stat("nowhere").st_mode); op("x"*300, W|C); op("ro", W|C, 0o400)
os.mkdir("d"); os.mkdir("e/"); os.mkdir("."); os.mkdir("/"); os.mkdir("d/.."); os.mkdir("dangling"); os.mkdir("no/e")
os.rmdir("full"); os.rmdir("f"); os.rmdir("d/."); os.rmdir("ld"); os.rmdir("e//"); os.unlink("d"); os.unlink("no"); os.unlink("f/")
os.rename("f", "d"); os.rename("d", "f"); os.rename("d", "full"); os.rename("d", "d/sub"); os.rename("no", "x"); os.rename("f", "f"); os.rename("d/", "d2/")
os.link("f", "f"); os.link("f", "hard") or os.stat("f").st_nlink; os.link("l", "l2", follow_symlinks=False) or os.readlink("l2"); os.link("no", "x")
os.symlink("", "x"); os.symlink("a", "f"); os.mkfifo("fifo"); os.truncate("full", 0); os.truncate("l", 3) or open("f").read(); os.truncate("f", -1)
os.utime("l", ns=(1, 2000000003)) or os.stat("f").st_mtime_ns; os.chmod("l", 0o600) or oct(os.stat("f").st_mode); os.chown("f", -1, -1)
append(); mapped(); locked(); shutil.copy2("f", "copy"); open("/dev/null", "w").write("x")'''.replace("\n", "; ").split("; "):
    try: print(case, eval(case))
    except OSError as e: print(case, errno.errorcode[e.errno])
`
	eachUser(t, func(w *world) {
		w.python("pass")
		script := w.write("calls.py", program)
		want := strings.Split(w.hostSh("mkdir host; /usr/bin/python3 "+script+" host").stdout, "\n")
		for _, dir := range []string{".", "/tmp"} {
			got := strings.Split(w.sh("/usr/bin/python3 "+script+" "+dir).exits(0).stdout, "\n")
			for i := range want {
				if got[i] != want[i] {
					w.Errorf("in %s: got %s, want %s", dir, got[i], want[i])
				}
			}
		}
	})
}

func TestFileEvents(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.write("old", "old")
	w.python(`
import os
fd = os.open("new", os.O_WRONLY | os.O_CREAT)
for i in range(100): os.write(fd, b"x")
os.open("old", os.O_RDWR)
os.mkdir("d"); os.rename("new", "d/new"); os.rename("d/new", "old"); os.unlink("old"); os.rmdir("d")
try: os.unlink("missing")
except OSError: pass
`).exits(0)
	var got []string
	for _, e := range w.events(`file.shared && file.path != "` + w.workspace + `"`) {
		got = append(got, strings.ReplaceAll(fmt.Sprintf("%s %s %s %s", e.Kind, e.File.Op, e.File.Path, e.File.To), w.workspace+"/", ""))
	}
	want := "file.create file new |file.open write new |file.write write new |file.open read-write old |file.create dir d |" +
		"file.rename rename new d/new|file.rename replace d/new old|file.delete file old |file.delete dir d "
	if strings.Join(got, "|") != want {
		t.Fatalf("got  %s\nwant %s", strings.Join(got, "|"), want)
	}
}

// A folder in a group that the sandbox does not map can be shut to the guard as well.
func TestShuttingAFolderHidesNothingFromTheGuard(t *testing.T) {
	t.Parallel()
	testneed.Root(t)
	for script, rule := range map[string]string{
		`chmod 0 a/b; mv a c; chmod 755 ?/b; cat ?/b/secret`: "guard:rename",
		`chmod 0 a/b; cat alias; chmod 755 a/b`:              "guard:links",
		`chmod 444 a/b; cat alias; chmod 755 a/b`:            "guard:links",
	} {
		w := newUserWorld(t)
		w.check(os.Link(w.write("a/b/secret", classified), w.path("alias")), os.Chown(w.path("a/b"), w.uid, w.uid+1))
		w.sh(script, w.policy("files: {deny: [a/b/secret]}")).neverSays(classified)
		w.logged(`rule == "` + rule + `"`)
		w.sh("cat alias a/b/secret", w.policy("files: {deny: [a/b/other]}")).prints(classified + classified)
	}
}
