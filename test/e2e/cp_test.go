package e2e

import (
	"os"
	"testing"
)

func TestARepositorySurvivesACopyInAndOut(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.needs("git")
		w.box(w.policy("processes: {allow: [sleep, sh, git, cat]}"))
		w.hostSh(`cd; mkdir -p repo/a/empty; cd repo; printf '#!/bin/sh\n' > run; chmod 755 run; ln -s run link; ln -s /nowhere dangling
			head -c 3000000 /dev/urandom > 'a/big file'; : > "$(printf 'odd\377\nname')"; echo x > one; ln one a/two; chmod 640 one
			git init -q; git add -A; git -c user.name=t -c user.email=t@example.test commit -qm all; chmod 555 a
			zariba cp ~/repo box:/tmp/deep/er/copy`)
		w.exec("git --no-optional-locks status --short", "-w", "/tmp/deep/er/copy").exits(0).prints("")
		w.hostSh(`cd; mkdir into contents; zariba cp box:/tmp/deep/er/copy back; zariba cp box:/tmp/deep/er/copy into; zariba cp box:/tmp/deep/er/copy/. contents
			list() { (cd $1; find . -mindepth 1 ! -type l -printf '%p %y %m %n %Ts\n' -o -printf '%p %l\n' | sort); }
			for copy in back into/copy contents; do test "$(list repo)" = "$(list $copy)"; git -C $copy status --short; done
			echo new > file; zariba cp file box:/tmp/; zariba cp file box:relative`).prints("")
		w.exec("cat /tmp/file relative").prints("new\nnew\n")
		w.logged(`kind == "file.create" && file.path == "/tmp/file" && process.exec > 0`)
		w.logged(`exec.copy == "in"`)
		w.exec("/.zariba/init pack /tmp/file").exits(126) // the rules give way only to a copy
	})
}

func TestACopyFollowsNoLinkOfTheSandboxs(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	private := w.write(w.home+"/private/key", classified)
	w.box()
	w.exec(`mkdir /tmp/out; echo changed > /tmp/key; ln -s $HOME/private /tmp/out/dir; ln -s $HOME/private/key /tmp/out/file
		ln -s $HOME/private planted; ln -s $HOME/private/key planted-file; cp /bin/true /tmp/out/setuid; chmod 4755 /tmp/out/setuid`).exits(0)
	w.zariba("cp", "box:/tmp/key", "planted/key").exits(1).says("a link that the sandbox could have made")
	w.zariba("cp", "box:/tmp/key", "planted").exits(1).says("a link that the sandbox could have made")
	w.zariba("cp", "box:/tmp/key", "planted-file").exits(1).says("a link that the sandbox could have made")
	w.zariba("cp", "planted/key", "box:/tmp/stolen").exits(1).says("a link that the sandbox could have made")
	w.zariba("cp", "planted-file", "box:/tmp/stolen").exits(0)
	w.exec("cat /tmp/stolen").exits(1).neverSays(classified)

	// The first copy leaves links on the host, and the second has a folder and a file by their names.
	w.zariba("cp", "box:/tmp/out", w.home).exits(0)
	w.exec("cd /tmp/out; rm dir file; mkdir dir; echo changed | tee file dir/key").exits(0)
	w.zariba("cp", "box:/tmp/out", w.home).exits(1).says("out/dir")
	info, err := os.Stat(w.home + "/out/setuid")
	if w.check(err); w.read(private) != classified || w.read(w.home+"/out/file") != "changed\n" || info.Mode() != 0o755 {
		t.Errorf("the key is %q, and the mode %v", w.read(private), info.Mode())
	}

	w.check(os.Symlink(w.home+"/private", w.home+"/own")) // the user's own link is followed
	w.zariba("cp", "box:/tmp/key", w.home+"/own/new").exits(0)
	w.read(w.home + "/private/new")
}

func TestACopySaysWhatItLeftOut(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write(".env", classified)
	w.write("open", "open")
	w.box()
	w.zariba("cp", "box:.", w.home+"/all").exits(1).says(".env", "permission denied")
	if w.read(w.home+"/all/open") != "open" || exists(w.home+"/all/.env") {
		t.Error("the copy is not just the open file")
	}
	w.zariba("cp", "box:missing", w.home+"/missing").exits(1).says("missing", "no such file").neverSays("nothing was copied")
	w.zariba("cp", "missing", "box:/tmp/").exits(1).says("missing", "no such file").neverSays("in the sandbox")
	w.exec("echo kept > /tmp/locked; chmod -w /tmp/locked").exits(0)
	w.zariba("cp", "open", "box:/tmp/locked").exits(1).says("locked", "permission denied")
	w.exec("cat /tmp/locked").prints("kept\n")
	w.zariba("cp", "open", "other").exits(125).says("NAME:PATH")
	w.zariba("cp", "box:open", "box:other").exits(125).says("NAME:PATH")
	if exists(w.home + "/missing") {
		t.Error("a failed copy left something")
	}
}

func TestALinkThatWasCopiedOutIsNeverFollowed(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	private := w.write(w.home+"/private/key", classified)
	w.box()
	w.exec("ln -s $HOME/private /tmp/out; echo changed > /tmp/key").exits(0)
	w.zariba("cp", "box:/tmp/out", w.home+"/out").exits(0)
	for _, paths := range [][2]string{{"box:/tmp/key", w.home + "/out"}, {"box:/tmp/key", w.home + "/out/key"}, {w.home + "/out/key", "box:/tmp/"}} {
		w.zariba("cp", paths[0], paths[1]).exits(1).says("a link that the sandbox could have made")
	}
	if w.exec("cat /tmp/key").prints("changed\n"); w.read(private) != classified {
		t.Error("the key has been overwritten")
	}
}

func TestTheHostsSideOfACopyKeepsToTheFileRules(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("git")
	w.hostSh("git init -q")
	for _, name := range []string{".env", "token", "customers/list"} {
		w.write(name, classified)
	}
	w.write("open", "open")
	own := "version: 1\nfiles: {sensitive: [customers]}\nsecrets: {K: {from: 'file:token', hosts: [a.test]}}\n"
	w.box("--policy=" + w.write("own.yaml", own))
	w.zariba("cp", ".", "box:/tmp/in").exits(1).says(".env: it is denied", "token: it is denied", "own.yaml: it is denied", "list: it is under files.sensitive")
	w.exec("cd /tmp/in; cat open; grep -r " + classified + " .").exits(1).prints("open")
	w.exec("mkdir -p /tmp/out/.git/hooks; cd /tmp/out; echo new | tee own.yaml open .git/config .git/description .git/hooks/x").exits(0)
	w.zariba("cp", "box:/tmp/out/.", ".").exits(1).says("own.yaml: it is denied", ".git/hooks: it is read-only", ".git/config: it is read-only")
	if w.read("own.yaml") != own || exists(w.path(".git/hooks/x")) || w.read(".git/config") == "new\n" || w.read("open")+w.read(".git/description") != "new\nnew\n" {
		t.Error("the copy has not changed just the open files")
	}
}

func TestACopyOverExistingFilesSpoilsNone(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.box()
	w.hostSh(`head -c 5000000 /dev/urandom > big; cp big ~/big; zariba cp big box:.; cmp big ~/big; zariba cp box:big .; cmp big ~/big
		zariba exec box -- sh -c 'mkdir /tmp/h; cd /tmp/h; echo A > a; ln a b; echo long > c'; zariba cp box:/tmp/h ~
		zariba exec box -- sh -c 'cd /tmp/h; rm b; echo B > b; echo C > c'; zariba cp box:/tmp/h ~; cat ~/h/*
		zariba cp box:/proc/cpuinfo ~; test -s ~/cpuinfo`).prints("A\nB\nC\n")
}
