package policy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy/access"
	"github.com/zariba-sandbox/zariba/internal/testneed"
)

const (
	secret = "deny " + SecretsRule
	pinned = "pin " + GitRule
)

func TestBuiltinSecrets(t *testing.T) {
	dir := tree(t, map[string]string{
		"w[1]/.env.local": "-> conf/local", "w[1]/conf/local": "", "w[1]/.env.sample": "-> conf/sample", "w[1]/conf/sample": "",
		"data/a": "", "out/a": "", "named/id_rsa": "", "w[1]/tls.key": "",
	})
	p := parse(t, "files: {read: [../data, ~/named/id_rsa, tls.key], write: [~/out], except: [.env.test, a.txt], deny: ['*.txt', '~/data/x/']}",
		Options{Workspace: dir + "/w[1]", Home: dir})
	wantEqual(t, p.Files.Read, []string{dir + "/data", dir + "/named/id_rsa", dir + "/w[1]/tls.key"})
	wantEqual(t, p.Files.Write, []string{dir + "/out"})
	wantRules(t, p, dir+"/w[1]", map[string]string{
		".env": secret, "a/b/.env.production": secret, "id_ed25519_sk": secret, "a.key": secret, "a/.netrc": secret, "ca-key.pem": secret,
		"conf/local": secret, "../data/a/.env": secret, "../out/a.p12": secret,
		".env.example": "", "a/.env.local.dist": "", "id_rsa.pub": "", "ca.pem": "", "monkey.pem": "", ".env/bin/python": "", "conf/sample": "",
		"node_modules/a/test.key": "", ".venv/lib/site-packages/a/.env": "", "../w1/.env": "",
		".env.test": "", "a/.env.test": secret, "tls.key": "", "../named/id_rsa": "",
		"a.txt": "deny files.deny[0]", "a/a.txt": "", "../data/x/y": "deny files.deny[1]", ".git/config": "",
	})
}

func TestPatternsFollowSymlinks(t *testing.T) {
	dir := tree(t, map[string]string{"work/link": "-> ../real", "real/tool": "", "work/later": "-> missing/file", "to-work": "-> work", "to-real": "-> real"})
	p := parse(t, `
files: {read: [~/to-real], deny: ["link/*.db", later], except: [~/to-real/.env]}
processes: {deny: ["./link/t*"]}
network: {allow: [{host: a.test, binaries: [~/to-real/tool]}]}`, Options{Workspace: dir + "/to-work", Home: dir})
	wantRules(t, p, dir, map[string]string{
		"real/a.db": "deny files.deny[0]", "work/link/a.db": "deny files.deny[0]", "real/a.txt": "",
		"work/missing/file": "deny files.deny[1]", "work/.env": secret, "real/.env": "", "real/.env.b": secret,
	})
	wantEqual(t, p.Files.Read, []string{dir + "/real"})
	wantEqual(t, p.Files.Links, map[string]string{dir + "/to-real": dir + "/real"})
	wantEqual(t, p.Processes.Deny[1], access.ProcessRule{ID: "processes.deny[0]", Path: access.Literal(dir) + "/real/t*"})
	wantRequests(t, p.Network, map[string]string{"GET https://a.test/ " + dir + "/real/tool": "allow network.allow[0]"})
}

func TestSymlinksInTheWorkspaceWidenNothing(t *testing.T) {
	dir := tree(t, map[string]string{
		"work/out": "-> ../home", "home/.ssh/id_rsa": "", "work/fixture": "-> .env", "work/.env": "",
		"work/policy.yaml": "-> ../policy.yaml", "policy.yaml": "version: 1", "shared/sub": "-> ../home",
	})
	opts := Options{Workspace: dir + "/work"}
	for _, files := range []string{"write: [out]", "read: [out/.ssh]", "read: [fixture]", "read: [../shared/sub], write: [../shared]"} {
		_, err := Parse([]byte("version: 1\nfiles: {"+files+"}"), opts)
		wantFault(t, err, "a symlink that a sandbox could have made … write that path")
	}
	wantRules(t, parse(t, "files: {except: [fixture]}", opts), dir, map[string]string{"work/.env": secret})
	opts.File = dir + "/work/policy.yaml"
	p, err := Load(opts)
	check(t, err)
	wantEqual(t, p.Sources, []string{dir + "/policy.yaml"})
	wantRules(t, p, dir, map[string]string{"work/policy.yaml": "pin " + SourcesRule})
}

func TestRepositoryRules(t *testing.T) {
	for name, c := range map[string]struct {
		files        map[string]string
		pinned, open string
	}{
		"plain": {map[string]string{".git/HEAD": ""},
			".git/config .git/config.worktree .git/commondir .git/hooks .git/hooks/pre-commit",
			".git .git/index .git/config.lock .git/refs/heads/config .git/worktrees/new/commondir .git/modules/new/config clone/.git/config"},
		"gitfile": {map[string]string{".git": "gitdir: store\r\n", "store/HEAD": ""}, ".git store/config store/hooks/a", "store/index"},
		"symlink": {map[string]string{".git": "-> store", "store/HEAD": ""}, ".git store/config store/hooks/a", "store/index"},
		"linked hooks": {map[string]string{".git/hooks": "-> ../hooks", "hooks/pre-push": "-> ../bin/a", "bin/a": "-> b"},
			".git/hooks hooks/new bin/a bin/b", "bin/c"},
		"includes": {map[string]string{
			".git/config": "[include]\npath = ../a.conf\n[includeIf \"onbranch:x\"] PATH = \"../b c\"/../later.conf",
			"a.conf":      "[include]\npath = a.conf\n[Core]\nHooksPath = tools/hooks # ours",
		}, "a.conf later.conf tools/hooks/pre-commit", "tools/a"},
		"husky":          {map[string]string{".git/config": "[core]\nhooksPath = .husky/_"}, ".husky/_/h .husky/pre-commit", ".husky/README"},
		"hooks on top":   {map[string]string{".git/config": "[core]\nhooksPath = ."}, "pre-commit commit-msg", "main.go"},
		"hooks off":      {map[string]string{".git/config": "[core]\nhooksPath = /dev/null"}, ".git/hooks/a", "main.go"},
		"user's setting": {map[string]string{".git/HEAD": "", "home/.gitconfig": "[core]\nhooksPath = .githooks"}, ".githooks/a", "main.go"},
		"submodules": {map[string]string{
			".git/modules/lib/a/config": "[core]\nworktree = ../../../../lib/a\nhooksPath = h", "lib/a/.git": "gitdir: ../../.git/modules/lib/a",
			".git/modules/lib/a/modules/b/config": "",
		}, ".git/modules/lib/a/config .git/modules/lib/a/hooks/x .git/modules/lib/a/modules/b/hooks/x lib/a/.git lib/a/h/x",
			".git/modules/lib/a/index .git/modules/lib/a/refs/heads/hooks lib/a/main.go"},
		"worktrees": {map[string]string{
			".git/worktrees/w/commondir": "../..\n", ".git/worktrees/w/gitdir": "../../../w/.git\n", "w/.git": "gitdir: ../.git/worktrees/w",
		}, ".git/worktrees/w/commondir .git/worktrees/w/config.worktree w/.git", ".git/worktrees/w/HEAD w/main.go"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := tree(t, c.files)
			want := map[string]string{}
			for p := range strings.FieldsSeq(c.pinned) {
				want[p] = pinned
			}
			for p := range strings.FieldsSeq(c.open) {
				want[p] = ""
			}
			wantRules(t, parse(t, "", Options{Workspace: dir, Home: dir + "/home"}), dir, want)
		})
	}
}

func TestExceptLiftsRepositoryRules(t *testing.T) {
	dir := tree(t, map[string]string{".git/config": ""})
	wantRules(t, parse(t, "files: {except: [.git/config]}", Options{Workspace: dir}), dir, map[string]string{".git/config": "", ".git/hooks/a": pinned})
}

func TestDamagedRepository(t *testing.T) {
	dir := tree(t, map[string]string{".git/modules/loop": "-> .", ".git/HEAD": ""})
	check(t, syscall.Mkfifo(dir+"/.git/commondir", 0o600))
	check(t, syscall.Mkfifo(dir+"/.git/worktrees", 0o600))
	wantRules(t, parse(t, "", Options{Workspace: dir}), dir, map[string]string{".git/config": pinned})
	check(t, os.WriteFile(dir+"/.git/config", make([]byte, maxGitFileBytes+1), 0o600))
	_, err := Load(Options{Workspace: dir})
	wantFault(t, err, ".git/config: it is larger than … repair the repository")
}

func TestGitSettingsAgreeWithGit(t *testing.T) {
	testneed.Program(t, "git")
	for _, text := range []string{
		"[core]\n\thooksPath = a b  ; note\n", "\ufeff[CORE] HOOKSPATH=\" a#b \"c\r\n", "[core]\nhooksPath = a\\\n  b\\t\\\"\\\\",
		"[core]\nflag\n# hooksPath = no\nhooksPath = yes\n[core \"s]\\\"\"]\nhooksPath = other",
		"[alias]\nx = a \\\n[core] hooksPath = no\n[a][core]hooksPath = yes",
	} {
		file := filepath.Join(tree(t, map[string]string{"config": text}), "config")
		want, err := exec.Command("git", "config", "--file", file, "--get-all", "core.hooksPath").Output()
		check(t, err)
		got := ""
		for key, val := range gitSettings(text) {
			if key == "core.hookspath" {
				got += val + "\n"
			}
		}
		wantEqual(t, got, string(want))
	}
}

func FuzzGitSettings(f *testing.F) {
	f.Add("[core \"a\"]\nb = \"c\\\n\" ; d")
	f.Fuzz(func(t *testing.T, text string) {
		for key, val := range gitSettings(text) {
			if !strings.Contains(key, ".") || len(val) > len(text) {
				t.Fatalf("got %q = %q", key, val)
			}
		}
	})
}
