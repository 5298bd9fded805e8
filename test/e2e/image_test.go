package e2e

import (
	"archive/tar"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

func TestAnImagesLayersAndSettingsAreHonoured(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		lower := []layerEntry{
			layerFile("srv/gone", "x", 0o644, 0), layerFile("srv/old/a", "x", 0o644, 0), layerFile("srv/data", "data\n", 0o640, 1234),
			layerLink(tar.TypeLink, "srv/hard", "srv/data"), layerLink(tar.TypeSymlink, "srv/soft", "/srv/data"),
			layerFile("srv/private", "x", 0o600, 77), {Header: tar.Header{Typeflag: tar.TypeChar, Name: "srv/device"}},
		}
		for i := range 100 { // such names need care at the end of a folder's block
			lower = append(lower, layerFile(fmt.Sprintf("long/%0*d", 130+i, i), "x", 0o644, 0))
		}
		upper := w.tarOf(layerFile("srv/.wh.gone", "", 0, 0), layerFile("srv/old/b", "x", 0o644, 0), layerFile("srv/old/.wh..wh..opq", "", 0, 0))
		config := object{"User": "app", "Env": []string{"WHO=image"}, "WorkingDir": "/srv", "Entrypoint": []string{"sh", "-c"}, "Cmd": []string{"echo $WHO $HOME $PWD; id"}}
		img := w.imageOf(config, w.baseLayer(), w.tarOf(lower...), upper)
		reference := w.push(w.registry(), img)
		run := func(args ...string) result {
			return w.zariba(append([]string{"run", "--image", reference}, args...)...)
		}

		run().says("layer 3 of 3").prints("image /home/app /srv\nuid=1234(app) gid=1234(app) groups=1234(app),50(staff)\n").exits(0)
		w.logged(fmt.Sprintf(`kind == "sandbox.start" && run.image.reference == %q && run.image.digest == %q`, reference, img.index["digest"]))
		run("--", `echo * old/*; stat -c '%u %a %h' hard private; cat soft; echo more >> data; cat data private; set -- /long/*; cat "$@" > ~/all; stat -c $#:%s ~/all`).
			prints("data hard old private soft old/b\n1234 640 2\n77 600 1\ndata\ndata\nmore\n100:100\n").says("private: Permission denied").neverSays("fetching").exits(0)
		run("--entrypoint=cat", "--", "data").prints("data\n")
		run("--entrypoint=").says("no command of its own").exits(125)
	})
}

func TestAnImageKeepsTheWorkspaceAndTheRules(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.write("secret", classified)
		w.write(w.dir+"/corpus/book", "book\n")
		closed := w.tarOf(layerFile(w.dir+"/", "", 0o700, 0), layerLink(tar.TypeLink, "alias", "etc/group")) // as closed as /root
		for _, user := range []string{"", "app", "5000:6000"} {
			flag := "--image=" + w.layoutOf(w.imageOf(object{"User": user}, w.baseLayer(), closed))
			dir := "by" + user
			w.sh("mkdir "+dir+"; echo made > "+dir+"/file; cat secret /alias", flag).says(classified, "staff").exits(0)
			for _, name := range []string{dir, dir + "/file"} {
				if info, err := os.Stat(w.path(name)); err != nil || int(info.Sys().(*syscall.Stat_t).Uid) != w.uid {
					w.Fatalf("%s does not belong to the host's user: %v", name, err)
				}
			}
			if user == "5000:6000" {
				break
			}
			policy := w.policy("files: {read: [../corpus], deny: [secret, /etc/group]}\nlimits: {disk: 1MiB}\ndecoys: [{file: ~/.aws/credentials, kind: aws}]")
			w.sh("cat secret /etc/group /alias ../corpus/book /etc/resolv.conf /etc/ssl/certs/ca-certificates.crt ~/.aws/credentials; echo /usr/bin/* /op[t] /tmp/.z*; cat /bin/* /usr/lib*/*/* /lib*/*/* > /tmp/big", flag, policy).
				neverSays(classified).neverSays("staff").
				says("book\nnameserver ", "END CERTIFICATE-----\nthe image's roots", "aws_secret_access_key", "No space left",
					"/usr/bin/cat /usr/bin/id /usr/bin/ls /usr/bin/mkdir /usr/bin/mv /usr/bin/sh /usr/bin/stat /op[t] /tmp/.z*")
			w.logged(`verdict == "deny" && rule == "files.deny[0]"`)
			w.logged(`verdict == "deny" && rule == "files.deny[1]" && file.path == "/alias"`)
			w.logged(`kind == "file.open" && file.path == "` + w.home + `/.aws/credentials"`)
			w.sh("id -u; ls", flag, w.policy("processes: {deny: [ls]}")).says("ls: Permission denied").exits(126)
		}
	})
}

func TestExecAndCpWorkInAnImage(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		layout := w.layoutOf(w.imageOf(object{"User": "app", "Env": []string{"WHO=image"}}, w.baseLayer()))
		w.sh("while :; do :; done", "--image", layout, "--detach", "--name=box").exits(0)
		w.Cleanup(func() { w.zariba("stop", "box") })
		w.zariba("exec", "box", "--", "sh", "-c", "id -u; echo $WHO").prints("1234\nimage\n")
		w.zariba("exec", "-u", "root", "box", "--", "id", "-u").prints("").says("cannot run as root")
		w.zariba("cp", w.write(w.dir+"/in", "copied\n"), "box:/home/app/in").exits(0)
		w.zariba("exec", "box", "--", "cat", "/home/app/in").prints("copied\n")
		w.zariba("cp", "box:/etc/group", w.dir+"/out").exits(0)
		if got := w.read(w.dir + "/out"); !strings.Contains(got, "staff") {
			w.Fatalf("copied %q", got)
		}
		w.zariba("stop", "box").exits(0)
		w.sh("while :; do :; done", "--image", w.layoutOf(w.imageOf(nil, w.baseLayer())), "--detach", "--name=box").exits(0)
		w.zariba("exec", "-u", "app", "box", "--", "sh", "-c", "echo > ~/made; stat -c %u ~/made").prints("1234\n")
	})
}

func TestImagesComeFromLayoutsAndArchives(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	base := w.baseLayer()
	img := w.imageOf(object{"Cmd": []string{"sh", "-c", "echo $PWD"}}, base)
	layout := w.layoutOf(img)
	w.write("saved.tar", string(w.tarOf(
		layerFile("a/layer.tar", string(base), 0o644, 0), layerLink(tar.TypeSymlink, "b/layer.tar", "../a/layer.tar"),
		layerFile("config.json", string(img.blobs[img.config["digest"].(string)]), 0o644, 0),
		layerFile("manifest.json", `[{"Config": "config.json", "RepoTags": ["app:v1"], "Layers": ["b/layer.tar"]}]`, 0o644, 0))))
	w.hostSh("tar -C " + layout + " -czf layout.tgz .")
	for _, name := range []string{"oci:" + layout + ":v1", "layout.tgz", "saved.tar", "docker-archive:saved.tar:app:v1"} {
		if r := w.zariba("run", "-q", "--image", name).prints("/\n"); r.stderr != "" {
			t.Fatal(r)
		}
		w.zariba("image", "prune").prints(img.config["digest"].(string)[7:19] + "\n")
	}
	w.zariba("run", "--image", "oci:"+layout+":v2").says(`no image called "v2", only [v1]`).exits(125)
	w.zariba("run", "--image", ".").says("neither an OCI layout nor a Docker archive").exits(125)
	w.zariba("run", "--image=", "--", "true").says("--image is empty").exits(125)
}

func TestFaultyImagesAreRefused(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	r, base := w.registry(), w.baseLayer()
	img := w.imageOf(nil, base)
	flag := "--image=" + w.push(r, img)
	for _, part := range []object{img.layers[0], img.config, img.manifest} {
		damaged := slices.Clone(img.blobs[part["digest"].(string)])
		damaged[len(damaged)/2] ^= 1
		r.onGet(part["digest"], func(rw http.ResponseWriter) bool { _, err := rw.Write(damaged); return err == nil })
		w.sh("echo ran", flag).says("is corrupt", part["digest"].(string)).prints("").exits(125)
	}
	r.intercept.Store(nil)
	w.sh("echo ran", "--image="+w.layoutOf(w.imageOf(nil, base, w.tarOf(layerFile("../../../../escaped", "x", 0o644, 0))))).says("outside the image's root").exits(125)
	if files := w.cacheFiles("*"); len(files) > 0 || exists(w.dir+"/escaped") {
		t.Fatalf("refused images left %q", files)
	}
	w.sh("echo ran", "--image="+w.layoutOf(w.imageOf(nil, base, w.tarOf(layerLink(tar.TypeSymlink, w.workspace, "/etc"))))).says("has a symbolic link at").exits(125)
	w.sh("echo ran", "--image="+w.layoutOf(w.imageOf(object{"User": "nobody"}, base))).says(`"nobody" is not in its /etc/passwd`).exits(125)

	w.write(w.home+"/.docker/config.json", "{}")
	w.sh("echo ran", flag).says("refused access").exits(125)
	w.write(w.home+"/.docker/config.json", `{"credsStore": "test"}`)
	w.write(w.dir+"/helpers/docker-credential-test", "#!/bin/sh\necho '{\"Username\": \"reader\", \"Secret\": \"dummy-password\"}'\n")
	w.env = append(w.env, "PATH=/usr/bin:/bin:"+w.dir+"/helpers")
	w.sh("echo ran", "--image="+r.host+"/team/app@"+img.index["digest"].(string)).prints("ran\n")
}

func TestTheImageCacheIsSharedAndSurvivesAKill(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	r := w.registry()
	img := w.imageOf(nil, w.baseLayer(), w.tarOf(layerFile("version", "one\n", 0o644, 0)))
	reference := w.push(r, img)
	var fetches atomic.Int32
	gate := make(chan struct{})
	release := sync.OnceFunc(func() { close(gate) })
	defer release()
	r.onGet(img.layers[1]["digest"], func(http.ResponseWriter) bool { fetches.Add(1); <-gate; return false })
	start := func(name string) *exec.Cmd {
		out, err := os.Create(w.dir + "/" + name)
		w.check(err)
		cmd := w.command("run", "--image", reference, "--", "cat", "/version")
		cmd.Stdout, cmd.Stderr = out, out
		w.check(cmd.Start(), out.Close())
		return cmd
	}
	killed := start("killed")
	w.eventually("a run is half-way", func() bool { return fetches.Load() == 1 })
	w.check(killed.Process.Kill())
	_ = killed.Wait()
	first := start("first")
	w.eventually("another has taken over", func() bool { return fetches.Load() == 2 })
	second := start("second")
	w.eventually("a third waits for it", func() bool { return strings.Contains(w.read(w.dir+"/second"), "waiting for another run") })
	w.zariba("image", "prune").prints("").exits(0)
	release()
	w.check(first.Wait(), second.Wait())
	if !strings.Contains(w.read(w.dir+"/first"), "one\n") || !strings.Contains(w.read(w.dir+"/second"), "one\n") || fetches.Load() != 2 || len(w.cacheFiles("*")) != 2 {
		t.Fatalf("%d fetches left %q", fetches.Load(), w.cacheFiles("*"))
	}

	w.push(r, w.imageOf(nil, w.baseLayer(), w.tarOf(layerFile("version", "two\n", 0o644, 0))))
	before := r.requests.Load()
	if w.sh("cat /version", "--image", reference).prints("one\n"); r.requests.Load() != before {
		t.Fatal("the registry was asked about a cached image")
	}
	w.sh("cat /version", "--image", reference, "--pull").prints("two\n")

	w.sh("while :; do :; done", "--image", reference, "--detach", "--name=busy").exits(0)
	t.Cleanup(func() { w.zariba("stop", "busy") })
	w.zariba("image", "ls").says("in use", reference)
	w.zariba("image", "rm", reference).says("is in use").exits(125)
	w.zariba("image", "prune", "--older-than=1h").prints("")
	w.zariba("image", "prune").prints(img.config["digest"].(string)[7:19] + "\n")
	w.zariba("stop", "busy").exits(0)
	w.eventually("the image can be removed", func() bool { return w.zariba("image", "rm", reference).status == 0 })
	if files := w.cacheFiles("*"); len(files) > 0 {
		t.Fatalf("%q are left", files)
	}
}

func TestRulesFollowAnImagesOwnLayout(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	files := w.tarOf(layerFile("app/key", classified, 0o644, 0), layerFile("app/open", "open\n", 0o644, 0), layerFile("root/notes", classified, 0o644, 0),
		layerFile("app/bin/tool", w.read("/usr/bin/true"), 0o755, 0), layerLink(tar.TypeSymlink, "srv/link", "../app"))
	image := "--image=" + w.layoutOf(w.imageOf(object{}, w.baseLayer(), files))
	w.sh("cat /srv/link/key /app/key ~/notes /app/open", image, w.policy("files: {deny: [/srv/link/key, ~/notes]}")).prints("open\n")
	w.logged(`verdict == "deny" && rule == "files.deny[1]" && file.path == "/root/notes"`)
	w.sh("cat /app/open", image, w.policy("files: {sensitive: [/srv/link/open]}")).prints("open\n")
	w.logged("file.sensitive")
	w.sh("/app/bin/tool", image, w.policy("processes: {deny: ['/srv/link/bin/*']}")).exits(126)
	w.logged(`verdict == "deny" && rule == "processes.deny[0]"`)
	w.sh("cat /bin/id > /app/bin/tool; echo x > /app/new; /app/bin/tool", image, w.policy("processes: {allow: [sh, cat, /srv/link/bin/tool]}")).exits(0).prints("")
	w.logged(`verdict == "deny" && rule == "processes.allow[2]" && file.path == "/app/bin/tool"`)
	w.logged(`verdict != "deny" && file.path == "/app/new"`)
	w.sh("true", image, w.policy("decoys: [{file: /srv/link/decoy}]")).exits(125).says("write it as /app/decoy")
	w.sh("true", "--image="+w.layoutOf(w.imageOf(object{"WorkingDir": w.path("absent")}, w.baseLayer()))).exits(125).says("WORKDIR")
}
