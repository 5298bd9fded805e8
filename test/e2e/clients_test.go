package e2e

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// needs says that the test runs these programs from the system's folders, which every user can reach.
func (w *world) needs(programs ...string) {
	w.Helper()
	for _, name := range programs {
		installed := slices.ContainsFunc([]string{"/usr/local/bin/", "/usr/bin/", "/bin/"}, func(dir string) bool { return exists(dir + name) })
		testneed.Unless(w, installed, "needs "+name+" in /usr/bin or /usr/local/bin")
	}
}

// mirror brings a tree within the world's reach, by hard links where it can. Never pass the result to own.
func (w *world) mirror(from, to string) {
	w.Helper()
	w.check(filepath.WalkDir(from, func(p string, d fs.DirEntry, err error) error {
		switch target := to + p[len(from):]; {
		case err != nil:
			return err
		case d.IsDir():
			return os.MkdirAll(target, 0o755)
		case os.Link(p, target) == nil:
			return nil
		default:
			return exec.Command("cp", "-Pp", p, target).Run()
		}
	}))
}

// serveFiles answers with the content of each path, and with 404 for any other.
func serveFiles(files map[string]string) http.HandlerFunc {
	return func(rw http.ResponseWriter, r *http.Request) {
		if content, ok := files[r.URL.Path]; ok {
			fmt.Fprint(rw, content)
		} else {
			http.NotFound(rw, r)
		}
	}
}

func TestClientsTrustTheGateway(t *testing.T) {
	t.Parallel()
	clients := []struct{ name, program, script string }{
		{"curl", "curl", `curl -fsS --http1.1 $URL`},
		{"curl-h2", "curl", `curl -fsS --http2 -w '%{stderr}%{http_version}' $URL 2>/tmp/version && grep -qx 2 /tmp/version`},
		{"node", "node", `node -e 'fetch(process.env.URL).then(r => r.text()).then(t => process.stdout.write(t))'`},
		{"python", "python3", `python3 -c '
import os, ssl, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen(os.environ["URL"], context=context).read().decode(), end="")'`},
	}
	eachUser(t, func(w *world) {
		n := w.internet()
		api := n.serve("api.example.test", nil)
		for _, c := range clients {
			w.needs(c.program)
			w.sh("export URL=https://api.example.test/"+c.name+"; "+c.script, n.policy(""), "--allow=api.example.test").
				exits(0).prints("GET /" + c.name + "\n")
			api.got("GET /" + c.name)
			w.logged(fmt.Sprintf(`kind == "http.request" && http.status == 200 && process.name == %q`, c.program))
		}
	})
}

// npmPackage returns a registry's files for the package greet, which has a program and an install script.
func npmPackage(w *world) map[string]string {
	const manifest = `"name": "greet", "version": "1.0.0", "bin": {"greet": "cli.js"}, "scripts": {"postinstall": "echo built > built"}`
	var archive bytes.Buffer
	compressor := gzip.NewWriter(&archive)
	writer := tar.NewWriter(compressor)
	for name, content := range map[string]string{"package.json": "{" + manifest + "}", "cli.js": "#!/usr/bin/env node\nconsole.log('hello')\n"} {
		w.check(writer.WriteHeader(&tar.Header{Name: "package/" + name, Mode: 0o644, Size: int64(len(content))}))
		_, err := io.WriteString(writer, content)
		w.check(err)
	}
	w.check(writer.Close(), compressor.Close())
	sum := sha512.Sum512(archive.Bytes())
	return map[string]string{
		"/greet/-/greet-1.0.0.tgz":           archive.String(),
		"/-/npm/v1/security/advisories/bulk": "{}",
		"/greet": fmt.Sprintf(`{"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {%s, "hasInstallScript": true,
			"dist": {"tarball": "https://registry.npmjs.org/greet/-/greet-1.0.0.tgz", "integrity": "sha512-%s"}}}}`,
			manifest, base64.StdEncoding.EncodeToString(sum[:])),
	}
}

func TestNpmInstallsButCannotPublish(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.needs("node", "npm")
		n := w.internet()
		registry := n.serve("registry.npmjs.org", serveFiles(npmPackage(w)))
		policy := n.policy("env: [npm_config_update_notifier=false]", "builtin:npm")
		w.write("package.json", `{"name": "project", "version": "1.0.0"}`)

		w.zariba("run", policy, "--", "npm", "install", "greet").exits(0).says("added 1 package", "found 0 vulnerabilities").neverSays("denied")
		w.logged(`rule == "builtin:npm" && http.path == "/greet/-/greet-1.0.0.tgz" && http.status == 200`)
		w.hostSh(`node_modules/.bin/greet; cat node_modules/greet/built; ls -A . ~ | xargs`).
			prints("hello\nbuilt\n.: node_modules package-lock.json package.json " + w.home + ":\n")

		registry.take()
		w.zariba("run", policy, "--", "npm", "publish", "--//registry.npmjs.org/:_authToken=dummy").exits(1).says("403")
		w.logged(`verdict == "deny" && http.method == "PUT" && reason.contains("builtin:npm allows registry.npmjs.org only")`)
		if slices.ContainsFunc(registry.take(), func(r mockRequest) bool { return r.Method != http.MethodGet }) {
			w.Fatal("the registry received the package")
		}
	})
}

func TestBinariesCoverAScriptAndItsChildren(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.needs("node", "npm", "curl")
		n := w.internet()
		api := n.serve("api.example.test", nil)
		w.write("package.json", `{"scripts": {"fetch": "curl -sS https://api.example.test/child"}}`)
		w.write("fetch.sh", "#!/bin/sh\ncurl -sS https://api.example.test/script\n")
		w.sh(`npm run -s fetch; npm ping --registry https://api.example.test; ./fetch.sh; curl -sS https://api.example.test/alone
			node -e 'fetch("https://api.example.test/node")'`,
			n.policy("env: [npm_config_update_notifier=false]\nnetwork: {allow: [{host: api.example.test, binaries: [npm, fetch.sh]}]}"))
		api.got("GET /child", "GET /-/ping", "GET /script")
		for path, name := range map[string]string{"/alone": "curl", "/node": "node"} {
			w.logged(fmt.Sprintf(`verdict == "deny" && http.path == %q && process.name == %q && reason.contains("only from ")`, path, name))
		}
	})
}

// goModule returns a module proxy's files for example.test/greet.
func goModule(w *world) map[string]string {
	const mod, at = "module example.test/greet\n", "/example.test/greet/@v/"
	var archive bytes.Buffer
	writer := zip.NewWriter(&archive)
	for name, content := range map[string]string{"go.mod": mod, "greet.go": "package greet\n\nconst Text = `hello`\n"} {
		file, err := writer.Create("example.test/greet@v1.0.0/" + name)
		w.check(err)
		_, err = io.WriteString(file, content)
		w.check(err)
	}
	w.check(writer.Close())
	return map[string]string{at + "v1.0.0.info": `{"Version": "v1.0.0"}`, at + "v1.0.0.mod": mod, at + "v1.0.0.zip": archive.String()}
}

func TestGoBuildsWithAModuleFromTheProxy(t *testing.T) {
	t.Parallel()
	output, err := exec.Command(testneed.Program(t, "go"), "env", "GOROOT").Output()
	if err != nil {
		t.Fatal(err)
	}
	compiled := t.TempDir() // the runtime takes long to compile, so the second user gets it from the first
	eachUser(t, func(w *world) {
		root, err := filepath.EvalSymlinks(strings.TrimSpace(string(output)))
		w.check(err)
		if !strings.HasPrefix(root, "/usr/") {
			w.mirror(root, w.home+"/sdk/go")
			root = w.home + "/sdk/go"
		}
		w.env = append(w.env, "PATH="+root+"/bin:/usr/bin:/bin")
		n := w.internet()
		proxy := n.serve("proxy.golang.org", serveFiles(goModule(w)))
		policy := n.policy("env: [GOSUMDB=off, GOPROXY=https://proxy.golang.org, GOFLAGS=-mod=mod]", "builtin:dev", "builtin:go")
		w.write("go.mod", "module project\n\ngo 1.21\n\nrequire example.test/greet v1.0.0\n")
		w.write("main.go", "package main\n\nimport `example.test/greet`\n\nfunc main() { println(greet.Text) }\n")

		w.sh("go list -deps", policy).exits(0).says("example.test/greet\n").neverSays("denied")
		w.logged(`rule == "builtin:go" && http.path.endsWith(".zip") && http.status == 200 && process.name == "go"`)
		cache := strings.TrimSpace(w.hostSh("ls -d $ZARIBA_HOME/caches/*/go-build").stdout)
		w.check(os.RemoveAll(cache), os.CopyFS(cache, os.DirFS(compiled)))
		w.own(cache)
		w.sh("go build && ./project 2>&1", policy).exits(0).prints("hello\n").neverSays("denied")
		w.check(os.RemoveAll(compiled), os.CopyFS(compiled, os.DirFS(cache)))
		w.hostSh("./project 2>&1; ls -A | xargs; test ! -e ~/go; test ! -e ~/.cache").prints("hello\ngo.mod go.sum main.go project\n")

		proxy.take()
		w.sh("rm project; go build -v 2>&1", policy).exits(0).neverSays("runtime\n")
		proxy.got() // both caches were kept
	})
}

func TestACProgramCompiles(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.needs("cc", "make")
		w.write("hello.c", "#include <stdio.h>\nint main(void) { return puts(\"hello\") < 0; }\n")
		w.sh("make -s hello && ./hello && make -q hello").exits(0).prints("hello\n").says("created   hello\n")
		w.hostSh("./hello; make -q hello; ls -A").prints("hello\nhello\nhello.c\n")
	})
}
