package e2e

import (
	"net/http"
	"net/http/cgi"
	"os"
	"strings"
	"testing"
)

// gitRepository makes the workspace a repository whose one commit holds these files and a README.
func (w *world) gitRepository(files map[string]string) {
	w.needs("git")
	w.write(w.home+"/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n[init]\ndefaultBranch = main\n")
	w.write("README", "first\n")
	for name, content := range files {
		w.write(name, content)
	}
	w.hostSh("git init -q; git add -A; git commit -qm first")
}

// gitHub serves the workspace's repository as acme/public, and to the holder of dummyKey as acme/private.
// It then moves the world to an empty workspace.
func (n *internet) gitHub() *mock {
	w := n.w
	w.hostSh(`for name in public private; do git clone -q --bare . ../served/acme/$name.git; done`)
	w.workspace = w.dir + "/clones"
	w.check(os.Mkdir(w.workspace, 0o755))
	w.own(w.workspace)
	backend := &cgi.Handler{
		Path: strings.TrimSpace(w.hostSh("git --exec-path").stdout) + "/git-http-backend",
		Env: []string{
			"GIT_PROJECT_ROOT=" + w.dir + "/served", "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=test",
			"GIT_CONFIG_GLOBAL=" + w.write(w.dir+"/served/config", "[safe]\ndirectory = *\n"),
		},
	}
	return n.serve("github.com", func(rw http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); strings.HasPrefix(r.URL.Path, "/acme/private") && password != dummyKey {
			rw.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			rw.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(rw, r)
	})
}

func TestGitOverHTTPS(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.check(os.Symlink("README", w.path("link")))
		w.gitRepository(map[string]string{"build.sh": "#!/bin/sh\necho built\n"})
		n := w.internet()
		server := n.gitHub()
		policy := n.policy("", "builtin:dev", "builtin:github")
		w.env = append(w.env, "GITHUB_TOKEN="+dummyKey)
		const secret = "--secret=GITHUB_TOKEN@github.com"

		w.sh("git clone -q https://github.com/acme/public.git", policy).exits(0).neverSays("denied")
		w.hostSh("cd public; git fsck; git status --porcelain; cat link; ./build.sh").prints("first\nbuilt\n")

		const clone = "git clone -q https://user:$GITHUB_TOKEN@github.com/acme/private.git"
		w.sh("GITHUB_TOKEN=wrong; "+clone, policy, secret).exits(128).says("Authentication failed")
		w.sh(clone, policy, secret).exits(0).neverSays(dummyKey)
		w.logged(`kind == "secret.use" && secret.where == "basic" && process.ancestors.exists(a, a.endsWith("/git"))`)
		w.holdsNo(w.workspace, dummyKey)

		const (
			push   = "cd private; git commit -q --allow-empty -m second; git push -q https://user:$GITHUB_TOKEN@github.com/acme/private.git main"
			newest = "git -C ../served/acme/private.git log -1 --format=%s"
		)
		server.take()
		w.sh(push, policy, secret).exits(1).says("403")
		w.logged(`verdict == "deny" && http.path == "/acme/private.git/git-receive-pack" && reason.contains("builtin:github allows github.com only for the paths")`)
		server.got("GET /acme/private.git/info/refs", "GET /acme/private.git/info/refs")
		w.hostSh(newest).prints("first\n")
		w.sh(push, policy, secret, "--allow=github.com").exits(0)
		w.hostSh(newest).prints("second\n")
	})
}

// gitUntouchable lists what everyday work must leave alone, with its times and inode numbers.
const gitUntouchable = `find .env zariba.yaml untouched .git/config .git/hooks -printf '%p %i %m %s %T@ %C@\n' | sort`

func newGitProject(w *world) (policyFlag string) {
	w.gitRepository(map[string]string{".env": "TOKEN=dummy\n", "zariba.yaml": "version: 1\nextends: [builtin:dev]\n", "untouched": "old\n"})
	w.write(".git/hooks/post-commit", "#!/bin/sh\necho hook ran\n")
	return "--policy=zariba.yaml"
}

func TestEverydayGitWork(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		policy := newGitProject(w)
		// Git reads a file again if it is no older than the index.
		w.hostSh("touch -d '1 hour ago' .env zariba.yaml; git status -s")
		before := w.hostSh(gitUntouchable).stdout
		w.sh(`set -ex; git status --porcelain; git diff
			git switch -qc topic; echo second >> README; echo new > new; git add -A; git commit -qm second
			git switch -q main; echo other > other; git add .; git commit -qam third
			echo draft >> other; git stash -q; git merge -q --no-edit topic; git stash pop -q; git commit -qam fourth
			git tag v1; git gc -q; git status --porcelain`, policy).exits(0).prints("").says("hook ran").neverSays("denied")
		w.hostSh("git fsck --no-dangling; git status --porcelain; git diff --name-status $(git rev-list --max-parents=0 v1)").
			prints("M\tREADME\nA\tnew\nA\tother\n")

		w.sh("git branch -d topic; git branch", policy).exits(0).says("Deleted branch topic", "could not write config file")
		for _, command := range []string{"git remote add origin ../elsewhere", "git config core.pager cat", "echo true > .git/hooks/pre-push"} {
			if r := w.sh(command, policy); r.status == 0 {
				w.Fatalf("%s worked: %v", command, r)
			}
			w.logged(`verdict == "deny" && rule == "builtin:git"`)
		}
		w.hostSh("find .git -name '*.lock'; " + gitUntouchable).prints(before)
		w.sh("git remote add origin ../elsewhere", w.policy("files: {except: [.git/config]}")).exits(0)
		w.hostSh("git remote").prints("origin\n")
	})
}

func TestGitStumblesOnADeniedFileThatItMustRead(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	policy := newGitProject(w)
	const work = "echo more >> README; git add -A && git status --porcelain"
	w.hostSh("touch -d '1 hour ago' .env zariba.yaml; git status -s; touch -r .env .git/index") // as after a quick clone
	w.sh(work, policy).exits(128).says("unable to index file '.env'", "read .env")
	w.hostSh("git status")
	w.sh(work, policy).exits(0).prints("M  README\n")

	w.hostSh("echo '# edited' >> zariba.yaml")
	w.sh(work, policy).exits(128).says("unable to index file 'zariba.yaml'")
	w.hostSh("git update-index --assume-unchanged zariba.yaml")
	w.sh(work, policy).exits(0).prints("M  README\n")

	w.sh("git worktree add tree", policy).says("unable to create file .env")
	w.sh("git worktree add other", w.policy("files: {except: [other]}")).exits(0)
}

func TestGitWorktrees(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.gitRepository(nil)
		const dev, commit = "extends: [builtin:dev]\n", "echo more >> README && git commit -qam "
		w.sh("git worktree add -q topic && cd topic && "+commit+"second", w.policy(dev)).exits(0).neverSays("denied")
		w.hostSh("git -C topic status --porcelain; git log -1 --format=%s topic --").prints("second\n")

		const warning = "add the main repository's .git to files.write"
		w.workspace += "/topic"
		w.sh("git status", w.policy(dev)).exits(128).says(warning)
		shared := w.policy(dev + "files: {write: [../.git]}")
		w.sh(commit+"third", shared).exits(0).neverSays(warning)
		w.sh(`for file in hooks/pre-push config config.worktree commondir; do touch ../.git/$file && echo $file; done`, shared).prints("")
		w.logged(`verdict == "deny" && rule == "builtin:git"`)
		w.hostSh("git status --porcelain; git log -1 --format=%s").prints("third\n")
	})
}
