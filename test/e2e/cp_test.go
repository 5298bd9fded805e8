package e2e

import (
	"os"
	"testing"
)

func TestARepositorySurvivesACopyInAndOut(t *testing.T) {
	eachUser(t, func(w *world) {
		w.needs("git")
		w.box(w.policy("processes: {allow: [sleep, sh, git, cat]}"))
		w.hostSh(`cd; mkdir -p repo/a/empty; cd repo; printf '#!/bin/sh\n' > run; chmod 755 run; ln -s run link; ln -s /nowhere dangling
			head -c 3000000 /dev/urandom > 'a/big file'; : > "$(printf 'odd\377\nname')"; echo x > one; ln one a/two; chmod 640 one
			git init -q; git add -A; git -c user.name=t -c user.email=t@example.test commit -qm all; chmod 555 a
			zariba cp ~/repo box:/tmp/deep/er/copy`)
		w.exec("git status --short", "-w", "/tmp/deep/er/copy").exits(0).prints("")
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
