package e2e

import (
	"archive/tar"
	"bytes"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

const underReview = "files: {workspace: review}"

// listing prints every name below the current folder, with its kind, mode and contents.
const listing = `find . -mindepth 1 -printf '%p %y %m %l\n' | LC_ALL=C sort; find . -type f -exec sha256sum {} + | LC_ALL=C sort`

func TestChangesUnderReviewReachTheHostOnlyByApply(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.hostSh(`mkdir -p gone/deep redone moved folder2file modes; printf 'one\ntwo\n' > edited; ln -s edited link; ln -s modes link2folder
			touch gone/deep/x redone/old redone/again moved/m folder2file/x file2folder script deleted touched; echo x > shared; ln shared shared2`)
		before := w.hostSh(listing).stdout
		inside := w.sh(`set -e; printf 'one\n\033[2J\n' > edited; rm -r gone redone deleted folder2file file2folder link2folder; mv moved renamed
			mkdir -p redone file2folder/in link2folder new/closed; touch redone/again touched link2folder/x new/closed/x "$(printf 'odd\377\nname')"
			echo y > folder2file; chmod 755 script; chmod 700 modes; chmod 555 new/closed; ln -sfn /etc/passwd link; echo more >> shared
			head -c 3000000 /dev/urandom > binary; `+listing, w.policy(underReview)).exits(0).says("held for review").stdout
		w.hostSh(listing).prints(before)
		w.zariba("diff", "last").exits(0).neverSays("\033").neverSays("touched").neverSays("redone/again").neverSays("CONFLICT").says(
			"modified edited\n--- a/edited\n+++ b/edited\n@@ -1,2 +1,2 @@\n one\n-two\n+\\x1b[2J\n", "deleted  gone/deep/x\ndeleted  gone/deep/\ndeleted  gone/\n",
			"deleted  redone/old\n", "modified script (file 644 to file 755)", "+(a link to /etc/passwd)", "+(binary data, not shown: 3000000 bytes", `'odd\xff\nname'`)
		w.zariba("rm", "last").exits(125).says("never applied")
		w.zariba("apply", "last").exits(0).says("added    renamed/m\n")
		w.hostSh(listing).prints(inside)
		w.zariba("apply", "last").exits(125).says("have been applied")
		w.zariba("rm", "last").exits(0)
		w.hostSh("chmod -R u+w .")
	})
}

func TestApplyRefusesWhatChangedMeanwhile(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.hostSh("mkdir emptied swapped ~/elsewhere; echo old | tee both ours theirs lost alike emptied/x swapped/x")
	w.sh("echo agent | tee both ours lost added alike swapped/x; rm -r emptied; mkdir -p closed/in; chmod 555 closed", w.policy(underReview)).exits(0)
	w.hostSh("echo usr | tee both theirs added emptied/new; echo agent > alike; rm -r lost swapped; ln -s ~/elsewhere swapped")
	before := w.hostSh(listing).stdout
	w.zariba("diff", "last", "--names", "both").exits(0).prints("modified both CONFLICT: changed on the host meanwhile\n")
	w.zariba("apply", "last").exits(1).neverSays("alike").neverSays("theirs").says("nothing was applied",
		"both: it has changed", "lost: it has changed", "added: it has changed", "emptied/new: it has changed", "swapped/: it has changed")
	w.zariba("apply", "last", "--except=bath").exits(125).says("there is no bath")
	w.zariba("apply", "last", "../x").exits(125).says("not within the workspace")
	w.hostSh(listing).prints(before)

	w.zariba("apply", "last", w.path("ours")).exits(0).prints("modified ours\n")
	w.zariba("apply", "last", "--except=both", "--except=lost", "--except=added", "--except=emptied/new", "--except=swapped/", "--except=closed").
		exits(0).prints("deleted  emptied/x\n")
	w.hostSh("cat ours both theirs emptied/*; ls ~/elsewhere").prints("agent\nusr\nusr\nusr\n")
	w.zariba("rm", "last").exits(125).says("never applied")
	w.zariba("rm", "last", "--discard").exits(0)
}

func TestACommitUnderReviewOutlastsAKilledWarden(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("git")
	const commit = "git add file; git -c user.name=t -c user.email=t@example.test commit -qm"
	w.hostSh("git init -q; echo one > file; " + commit + " first")
	w.write(".env", classified)
	w.box(w.policy(underReview))
	w.exec("echo two > file; " + commit + " second").exits(0)
	w.exec("cat .env; echo x > .git/hooks/pre-commit").exits(2).neverSays(classified)
	w.zariba("diff", "box", "file").exits(0).says("+two", "still running")
	w.zariba("apply", "box").exits(125).says("still running")
	w.hostSh(`zariba stop box; git log --format=%s; zariba apply box > /dev/null; git log --format=%s; git status --short -uno`).says("first\nsecond\nfirst\n")

	run := w.command("run", "--policy="+w.dir+"/policy.yaml", "--name=killed", "--", "sh", "-c", "echo three > file; sleep 600")
	w.check(run.Start())
	w.eventually("it has written", func() bool {
		return len(w.zariba("diff", "killed").stdout) > 0 && w.zariba("exec", "killed", "--", "grep", "three", "file").status == 0
	})
	w.check(run.Process.Kill())
	_ = run.Wait() // it was killed
	w.zariba("apply", "killed").exits(0).prints("modified file\n")
	w.hostSh("cat file").prints("three\n")
}

func TestACopyOnWriteFreesNoHardLinkFromItsRules(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write(".env", classified)
	w.hostSh("mkdir customers; echo list > customers/list; echo plain > plain; ln .env denied; ln customers/list alias; ln plain other")
	rules := w.policy("files: {workspace: review, sensitive: [customers]}")
	w.sh("mv denied freed; chmod 600 denied; cat freed denied", rules).exits(1).neverSays(classified)
	w.logged(`kind == "file.rename" && verdict == "deny" && reason.contains("hard link")`)
	for _, split := range []string{"chmod 600 alias", "mv alias freed", ": >> alias", ": > customers/list"} {
		w.sh(split, rules).exits(0)
		w.logged("file.sensitive")
	}
	w.sh("chmod 600 other; mv plain freed; cat freed", rules).exits(0).prints("plain\n")
	if marks := w.events("file.sensitive"); len(marks) > 0 {
		t.Errorf("plain files have marked the sandbox: %v", marks)
	}
}

func TestReviewRefusesAWorkspaceThatHoldsTheState(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.env = append(w.env, "ZARIBA_HOME="+w.path("state"))
	w.sh("touch made", w.policy(underReview)).exits(125).says("holds Zariba's state")
	if _, err := os.Stat(w.path("made")); err == nil {
		t.Error("the command has run")
	}
}

func TestARenameInAnImageFreesNoHardLinkFromItsRules(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	files := w.tarOf(layerFile("srv/key", classified, 0o644, 0), layerLink(tar.TypeLink, "data/alias", "srv/key"),
		layerFile("srv/plain", "plain", 0o644, 0), layerLink(tar.TypeLink, "open/alias", "srv/plain"))
	image := "--image=" + w.layoutOf(w.imageOf(object{}, w.baseLayer(), files))
	const moves = "mv /data/alias /file; mv /data /folder; mv /open /moved; cat /file /folder/alias /moved/alias"
	w.sh(moves, image, w.policy("files: {deny: [/srv/key]}")).prints("plain")
	if denials := w.events(`kind == "file.rename" && verdict == "deny" && reason.contains("hard link")`); len(denials) != 2 {
		t.Errorf("want both renames denied, got %v", denials)
	}
	w.sh("mv /data /folder", image, w.policy("files: {sensitive: [/srv/key]}")).exits(0)
	w.logged("file.sensitive")
}

func TestReviewWorksUnderAnImagesUser(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write("file", "old\n")
		w.sh("echo new > file; mkdir made", "--image="+w.layoutOf(w.imageOf(object{"User": "app"}, w.baseLayer())), w.policy(underReview)).exits(0)
		w.hostSh("cat file; zariba apply last; cat file; test -O made").prints("old\nmodified file\nadded    made/\nnew\n")
	})
}

func TestApplyWidensNoAccessUnseen(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	file := w.write("file", "old\n")
	// The owner and user 1234 may read and write, and the group may not.
	acl := []byte("\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x06\x00\xd2\x04\x00\x00" +
		"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x06\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff")
	w.check(unix.Setxattr(file, "system.posix_acl_access", acl, 0))
	w.hostSh("echo aaa > linked; ln linked other; truncate -s 5M large")
	w.sh("echo new | tee file linked large open; chown 1234 file open; chmod 666 open; mkdir -m 777 dir", w.policy(underReview)).exits(0)
	w.hostSh("touch -r linked ~/date; echo bbb > linked; touch -r ~/date linked")
	w.zariba("diff", "last").says("open (file 666)", "dir/ (folder 777)", "linked CONFLICT", "-(too large to show: 5242880 bytes", ")\n+new\n")
	w.hostSh("zariba apply last --except linked; test -O file; test -O open")
	kept := make([]byte, len(acl))
	if _, err := unix.Getxattr(file, "system.posix_acl_access", kept); err != nil || !bytes.Equal(kept, acl) || w.read(file) != "new\n" {
		t.Errorf("the file has %q and the ACL %x: %v", w.read(file), kept, err)
	}
}
