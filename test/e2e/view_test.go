package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

func TestDefaultView(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write(w.home+"/notes", "private")
		w.write(w.dir+"/neighbour/file", "private")
		w.write("input", "hello\n")
		w.env = append(w.env, "UNRELATED_TOKEN=private", "TERM=vt100", "LC_TIME=C")
		w.sh(`pwd; id -u; cat input; ls -A ~; ls ..; echo $TERM $LC_TIME; whoami >/dev/null; echo made > output`).exits(0).
			prints(fmt.Sprintf("%s\n%d\nhello\nhome\nproject\nvt100 C\n", w.workspace, w.uid))
		w.sh(`env; cat /proc/*/environ`).neverSays("private")

		info, err := os.Stat(w.path("output"))
		w.check(err)
		if owner := info.Sys().(*syscall.Stat_t).Uid; int(owner) != w.uid {
			w.Errorf("the new file belongs to %d", owner)
		}
		w.hostSh("echo edited >> output")

		w.sh(`echo x > ~/kept && echo x > /tmp/kept && echo x > /var/tmp/kept && echo x > /dev/shm/kept`).exits(0)
		w.sh(`ls ~/kept /tmp/kept /var/tmp/kept /dev/shm/kept`).prints("")
	})
}

func TestSystemFoldersAreThrowAway(t *testing.T) {
	t.Parallel()
	testneed.Root(t)
	w := newWorld(t)
	w.sh(`echo x > /usr/zariba-test && rm /etc/passwd && cat /usr/zariba-test`).exits(0).prints("x\n")
	if exists("/usr/zariba-test") || !exists("/etc/passwd") {
		t.Fatal("the host has changed")
	}
	w.sh(`test -s /etc/passwd && ! test -s /etc/shadow && ! test -e /usr/zariba-test`).exits(0)
}

func TestWorkspaceModes(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write("file", "old\n")
		w.sh(`cat file; echo new > file || rm file || touch other`, w.policy("files: {workspace: read}")).prints("old\n").says("Read-only").exits(1)
		w.sh(`pwd; cat `+w.path("file"), w.policy("files: {workspace: none}")).prints(w.home + "\n").says("No such file")
		if w.read("file") != "old\n" || exists(w.path("other")) {
			w.Fatal("the workspace has changed")
		}
		w.sh(`echo new > file`, w.policy("files: {workspace: write}")).exits(0)
		if w.read("file") != "new\n" {
			w.Fatal("the write did not reach the host")
		}
	})
}

func TestSharedPaths(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write(w.dir+"/corpus/text", "corpus\n")
		w.write(w.dir+"/single", "single\n")
		w.write(w.dir+"/out/old", "")
		w.write("third/vendor/lib", "vendor\n")
		w.check(os.Symlink("corpus", w.dir+"/link"))
		policy := w.policy("files: {read: [../link, ../single, third/vendor], write: [../out]}")
		w.sh(`cat ../link/text ../single third/vendor/lib && echo result > ../out/new && echo ok > file`, policy).exits(0).prints("corpus\nsingle\nvendor\n")
		for _, script := range []string{"echo x > ../corpus/text", "echo x > ../single", "echo x > third/vendor/lib"} {
			w.sh(script, policy).says("Read-only")
		}
		w.sh(`mkdir free && mv free freed && ! mv third moved`, policy).exits(0)
		w.logged(`kind == "file.rename" && rule == "guard:mount"`)
		if w.read("../out/new") != "result\n" || w.read("../corpus/text")+w.read("../single")+w.read("third/vendor/lib") != "corpus\nsingle\nvendor\n" {
			w.Fatal("the host's files are wrong")
		}
	})
}

func TestTheCommandBringsItsInstallation(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write(w.home+"/runtime/bin/runner", "#!/bin/sh\ncat $(dirname $0)/../lib/runtime; exec sh \"$@\"\n")
		w.write(w.home+"/runtime/lib/runtime", "runtime\n")
		w.write(w.home+"/runtime/etc/token", "private\n")
		w.write(w.home+"/npm/lib/node_modules/tool/cli", "#!/usr/bin/env runner\ncat ~/npm/lib/node_modules/dependency/data ~/runtime/etc/token\n")
		w.write(w.home+"/npm/lib/node_modules/dependency/data", "dependency\n")
		w.hostSh("mkdir ~/npm/bin; ln -s ../lib/node_modules/tool/cli ~/npm/bin/tool")
		w.env = append(w.env, "PATH="+w.home+"/npm/bin:"+w.home+"/runtime/bin:/usr/bin:/bin")
		w.zariba("run", "--", "tool").prints("runtime\ndependency\n").says("token: No such file")
		w.sh("tool").exits(127)

		// What an earlier agent left in the workspace opens nothing up.
		w.check(os.Symlink(w.home+"/runtime/bin/runner", w.path("planted")))
		w.write("script", "#!"+w.home+"/runtime/bin/runner\n")
		w.zariba("run", "--", "./planted").exits(127)
		w.zariba("run", "--", "./script").exits(127)
	})
}

func TestDevPreset(t *testing.T) {
	t.Parallel()
	testneed.Program(t, "git")
	eachUser(t, func(w *world) {
		w.write(w.home+"/.cargo/bin/cargo", "#!/bin/sh\necho cargo works\n")
		w.write(w.home+"/.cargo/credentials.toml", "private")
		w.write(w.home+"/.cache/hosts-own", "private")
		w.write(w.home+"/.gitconfig", "[user]\nname = Test \\\"User\\\"\nemail = user@example.test\n[credential]\nhelper = private\n[http]\nextraHeader = private\n")
		w.write("bin/git", "#!/bin/sh\ntouch "+w.dir+"/planted-git-ran\nexec /usr/bin/git \"$@\"\n")
		w.env = append(w.env, "PATH="+w.path("bin")+":"+w.home+"/.cargo/bin:/usr/bin:/bin")
		dev := w.policy("extends: [builtin:dev]")

		w.sh(`cargo; git config user.name; echo cached > ~/.cache/entry; echo broken > ~/.cargo/bin/cargo`, dev).prints("cargo works\nTest \"User\"\n")
		w.sh(`cargo; cat $XDG_CACHE_HOME/entry; git config --list; grep -r . ~`, dev).says("cargo works\ncached\n").neverSays("private")
		w.sh(`cargo || cat ~/.cache/entry || git config user.name`).prints("")
		if exists(w.home+"/.cache/entry") || exists(w.dir+"/planted-git-ran") || strings.Contains(w.read(w.home+"/.cargo/bin/cargo"), "broken") {
			w.Fatal("the host has changed")
		}

		// A variable that points into the workspace does not follow a link out of it.
		w.write(w.dir+"/jdk/lib/data", "elsewhere")
		w.check(os.Symlink(w.dir+"/jdk", w.path("planted")))
		env := w.env
		for _, name := range []string{"JAVA_HOME", "VIRTUAL_ENV"} {
			w.env = append(env[:len(env):len(env)], name+"="+w.path("planted"))
			w.sh(`cat ../jdk/lib/data`, dev).prints("")
			w.env = append(w.env, name+"="+w.dir+"/jdk")
			w.sh(`cat ../jdk/lib/data`, dev).prints("elsewhere")
		}
		w.workspace = w.dir + "/other"
		w.write("file", "")
		w.sh(`ls -A ~/.cache`, dev).exits(0).prints("")
	})
}

func TestRunningFromHome(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.workspace = w.home
		w.write(".ssh/config", "private")
		w.write("notes", "notes\n")
		w.sh(`cat notes .ssh/config`, w.policy("extends: [builtin:dev]")).prints("notes\n").says("warning", "except: [.ssh/config]")
		w.hostSh("ls -A").prints(".ssh\nnotes\n")

		w.workspace = "/"
		w.sh("true").exits(125).says("cannot be shared", "hint")
		w.sh("true", w.policy("files: {workspace: none}")).exits(0)
	})
}
