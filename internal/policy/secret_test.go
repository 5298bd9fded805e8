package policy

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestSecretSourcesAndLogins(t *testing.T) {
	dir := Resolve(t.TempDir())
	if err := errors.Join(os.MkdirAll(dir+"/my work", 0o700), os.Mkdir(dir+"/out", 0o700), os.WriteFile(dir+"/key", nil, 0o600),
		os.WriteFile(dir+"/my work/key", nil, 0o600), os.Symlink("my work", dir+"/link")); err != nil {
		t.Fatal(err)
	}
	const login = "oauth: {token_url: 'https://Auth.Test./t?p=1', client_id: c"
	for _, c := range []struct{ folder, secret, want string }{
		{"", "from: 'cmd:cat key', refresh: never", "cmd:cat key (run in DIR), read once"},
		{"/my work", "from: 'cmd:pass show key a/b', refresh: 1m", "(run in /), read every 1m"},
		{"/my work", "from: 'cmd:./key'", "the sandbox can write DIR/my work"},
		{"", `from: 'cmd:sh "DIR/my work/later.sh"'`, "the sandbox can write DIR/my work"},
		{"", `from: 'cmd:sh my\ work/key'`, "the sandbox can write DIR/my work"},
		{"", "from: 'cmd:cat <link/key'", "the sandbox can write DIR/my work"},
		{"", "from: 'cmd:tool --config=~/out/c'", "the sandbox can write DIR/out"},
		{"", "from: 'env:A', refresh: 1m", "cannot be refreshed"},
		{"", "from: 'file:key', " + login + "}", "the refresh token of A comes from file:DIR/key and goes only to auth.test:443/t?p=1"},
		{"", login + ", client_secret: 'file:key'}", "the client secret of A comes from file:DIR/key"},
		{"", "from: 'file:link/key', " + login + "}", "would be written into DIR/my work"},
		{"", login + ", grant: client_credentials}", "from gives the client secret"},
		{"", login + ", refresh_token_as: B}", "no refresh token"},
		{"", "from: 'env:A', " + login + ", client_auth: basic}", "need a client secret"},
		{"", "from: 'env:A', " + login + ", refresh_token_as: A}", "already puts a placeholder in A"},
		{"", "from: 'env:A', oauth: {token_url: 'http://auth.test/t', client_id: c}", "expected an https URL"},
	} {
		text := fmt.Sprintf("version: 1\nfiles: {write: [DIR/out]}\nsecrets: {A: {hosts: [a.test], %s}}", c.secret)
		p, err := Parse([]byte(strings.ReplaceAll(text, "DIR", dir)), Options{File: dir + c.folder + "/p.yaml", Workspace: dir + "/my work", Home: dir})
		got := fmt.Sprint(err)
		if err == nil {
			got = p.Secrets[len(p.Secrets)-1].Describe()
		}
		if !strings.Contains(got, strings.ReplaceAll(c.want, "DIR", dir)) {
			t.Errorf("%s: got %s, want %s", c.secret, got, c.want)
		}
	}
	_, err := Parse([]byte("version: 1\nsecrets: {A: {hosts: [a.test], from: 'cmd:gh auth token'}}"), Options{Workspace: dir, Home: dir})
	if !strings.Contains(fmt.Sprint(err), "can write the home folder") {
		t.Errorf("with the home folder as the workspace: %v", err)
	}
}
