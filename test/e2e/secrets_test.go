package e2e

import (
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
)

// realMark is in every real value of these tests.
const realMark = "dummy0real"

// holdsNoRealValue checks a run's output, its log as it is read, and the state folder as it is stored.
func (w *world) holdsNoRealValue(r result) {
	w.Helper()
	r.neverSays(realMark)
	w.zariba("events", "last", "--format=json").exits(0).neverSays(realMark)
	w.check(filepath.WalkDir(w.state, func(p string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() && strings.Contains(w.read(p), realMark) {
			w.Errorf("%s holds a real value", p)
		}
		return err
	}))
}

func mockJWT(n int32) string {
	encode := base64.RawURLEncoding.EncodeToString
	return fmt.Sprintf("%s.%s.%s0signature0of0token0number0%06d", encode([]byte(`{"alg":"RS256"}`)), encode([]byte(`{"account":"acme"}`)), realMark, n)
}

// serveTokens starts a token endpoint that takes each refresh token once, and an API that echoes Authorization.
func (n *internet) serveTokens() (auth, api *mock) {
	var grants atomic.Int32
	auth = n.serve("auth.example.test", func(rw http.ResponseWriter, r *http.Request) {
		body := make([]byte, r.ContentLength)
		_, _ = r.Body.Read(body) // it is in memory
		if !strings.Contains(string(body), "client_credentials") && !strings.Contains(string(body), fmt.Sprint(realMark, "0refresh", grants.Load())) {
			http.Error(rw, `{"error":"invalid_grant"}`, http.StatusBadRequest)
			return
		}
		rw.Header().Set("Content-Type", "application/json")
		reply := fmt.Sprintf(`{"access_token":%q,"id_token":%q,"refresh_token":"%s0refresh%d","expires_in":3600}`,
			mockJWT(grants.Add(1)), mockJWT(99), realMark, grants.Load())
		if !strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
			fmt.Fprint(rw, reply)
			return
		}
		rw.Header().Set("Content-Encoding", "gzip")
		compressed := gzip.NewWriter(rw)
		fmt.Fprint(compressed, reply)
		compressed.Close()
	})
	return auth, n.serve("api.example.test", func(rw http.ResponseWriter, r *http.Request) { fmt.Fprintln(rw, r.Header.Get("Authorization")) })
}

const pythonLogin = `
import base64, gzip, json, os, urllib.request as u
body = json.dumps({"grant_type": "refresh_token", "client_id": "app", "refresh_token": os.environ["REFRESH"]}).encode()
reply = u.urlopen(u.Request("https://auth.example.test/token", body, {"Content-Type": "application/json", "Accept-Encoding": "gzip"}))
tokens = json.load(reply)
print(tokens, json.loads(base64.urlsafe_b64decode(tokens["id_token"].split(".")[1] + "=="))["account"] + " is the account")
bearer = "Bearer " + tokens["access_token"]
assert u.urlopen(u.Request("https://api.example.test/own", headers={"Authorization": bearer})).read().decode().strip() == bearer
`

func TestAnOAuthLoginWorksBothWaysAndOutlastsTheSandbox(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		n := w.internet()
		auth, api := n.serveTokens()
		file := w.write(w.home+"/acme/refresh", realMark+"0refresh0\n")
		w.write("login.py", pythonLogin)
		policy := n.policy(`network: {allow: [{host: "*.example.test"}]}
secrets:
  ACCESS:
    from: file:~/acme/refresh
    hosts: [api.example.test]
    oauth: {token_url: "https://auth.example.test/token", client_id: app, refresh_token_as: REFRESH}`)
		const steady = `test "$(curl -fsS -H "Authorization: Bearer $ACCESS" https://api.example.test/steady)" = "Bearer $ACCESS"`
		w.holdsNoRealValue(w.sh(`set -e; env; `+steady+`; python3 login.py
			curl -fsS -d grant_type=refresh_token -d refresh_token=$REFRESH https://auth.example.test/token
			curl -sS -d grant_type=refresh_token -d refresh_token=$REFRESH https://auth.example.test/token/`, policy).
			exits(0).says("acme is the account", "invalid_grant"))
		for i, r := range api.got("GET /steady", "GET /own") {
			if got := r.Header.Get("Authorization"); got != "Bearer "+mockJWT(int32(i+1)) {
				w.Errorf("%s received %s", r.URL, got)
			}
		}
		if misspelt := auth.got("POST /token", "POST /token", "POST /token", "POST /token/")[3]; strings.Contains(misspelt.body, realMark) {
			w.Errorf("another path received %s", misspelt.body)
		}
		w.logged(`kind == "secret.refresh" && secret.name == "ACCESS" && reason.contains("saved to its file")`)
		w.logged(`kind == "secret.use" && secret.where == "refresh_token" && process.exe.endsWith("curl")`)
		if info, err := os.Stat(file); err != nil || info.Mode() != 0o600 || w.read(file) != realMark+"0refresh3\n" {
			w.Fatalf("the file holds %q: %v, %v", w.read(file), info, err)
		}
		w.sh(steady, policy).exits(0)
	})
}

func TestALoginIsRecordedAndReplayedWithoutItsTokens(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	auth, api := n.serveTokens()
	w.env = append(w.env, "LOGIN="+realMark+"0refresh0")
	w.write("login.py", pythonLogin)
	tape, policy := w.dir+"/login.tape", n.policy(`network: {allow: [{host: "*.example.test"}]}
secrets:
  ACCESS:
    from: env:LOGIN
    hosts: [api.example.test]
    oauth: {token_url: "https://auth.example.test/token", client_id: app, refresh_token_as: REFRESH}`)
	w.sh("python3 login.py", policy, "--record="+tape).exits(0).says("you may have to log in again")
	auth.got("POST /token")
	api.got("GET /own")
	if strings.Contains(w.read(tape), realMark) {
		w.Errorf("the recording holds a real value:\n%s", w.read(tape))
	}
	w.sh("python3 login.py", policy, "--replay="+tape).exits(0).says("acme is the account")
	auth.got()
	api.got()
}

func TestClientCredentialsBecomeAnAccessToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	auth, api := n.serveTokens()
	w.env = append(w.env, "CLIENT="+realMark+"0client")
	w.holdsNoRealValue(w.sh(`env; curl -fsS -H "Authorization: Bearer $ACCESS" https://api.example.test/`, n.policy(`network: {allow: [{host: "*.example.test"}]}
secrets:
  ACCESS:
    from: env:CLIENT
    hosts: [api.example.test]
    oauth: {token_url: "https://auth.example.test/token", client_id: app, grant: client_credentials, client_auth: basic, scopes: [a, b]}`)).exits(0))
	asked := auth.got("POST /token")[0]
	if user, password, _ := asked.BasicAuth(); user != "app" || password != realMark+"0client" || asked.body != "grant_type=client_credentials&scope=a+b" {
		w.Errorf("the token endpoint received %v %s", asked.Header, asked.body)
	}
	if got := api.got("GET /")[0].Header.Get("Authorization"); got != "Bearer "+mockJWT(1) {
		w.Errorf("the API received %s", got)
	}
}

func TestFilesAndCommandsAreRefreshedWhileRunning(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		n, file := w.internet(), w.write("token", realMark+"0file1")
		script := w.write(w.home+"/bin/mint", "#!/bin/sh\necho >>~/runs; echo "+realMark+"0stderr >&2; echo "+realMark+"0command$(wc -l <~/runs)\n")
		w.env = append(w.env, "PATH="+w.workspace+":"+filepath.Dir(script)+":/usr/bin:/bin")
		api := n.serve("api.example.test", func(rw http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/rotate" {
				_ = os.Rename(file+".next", file) // if it fails, no request ever succeeds
			}
			if r.URL.RawQuery != fmt.Sprintf("%s0file2&%[1]s0command2", realMark) {
				rw.WriteHeader(http.StatusUnauthorized)
			}
			fmt.Fprintln(rw, r.URL.RawQuery, realMark+"0file1", realMark+"0command1")
		})
		w.write("token.next", realMark+"0file2")
		rules := `network: {allow: [{host: api.example.test}]}
secrets:
  FILE: {from: "file:` + file + `", hosts: [api.example.test], refresh: 1h}
  COMMAND: {from: "cmd:mint", hosts: [api.example.test]}`
		w.holdsNoRealValue(w.sh(`printf '#!/bin/sh\necho from-the-workspace\n' >mint; chmod +x mint
			curl -sS "https://api.example.test/rotate?$FILE&$COMMAND"
			for i in $(seq 300); do curl -fs "https://api.example.test/?$FILE&$COMMAND" && { cat token; exit 0; }; sleep 0.1; done; exit 1`, n.policy(rules)).exits(0))
		if first := api.take()[0].URL.RawQuery; first != fmt.Sprintf("%s0file1&%[1]s0command1", realMark) {
			w.Errorf("the first request had %s", first)
		}
		w.logged(`kind == "secret.refresh" && secret.where == "cmd" && reason.contains("new value")`)
		w.logged(`kind == "secret.refresh" && secret.where == "file" && reason.contains("new value")`)
		w.sh("true", n.policy(strings.Replace(rules, "cmd:mint", "cmd:"+w.workspace+"/mint", 1))).exits(125).says("the sandbox can write " + w.workspace)
	})
}

func TestAnEscapedEchoComesBackAsThePlaceholder(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl", "python3")
	const value = "dummy+real/value0that0stays0outside=="
	n := w.internet()
	api := n.serve("api.example.test", func(rw http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("X-Api-Key")
		fmt.Fprintf(rw, `["%s", "%s"]`, strings.ReplaceAll(key, "=", `\u003d`), strings.ReplaceAll(key, "+", `\u002B`))
	})
	w.env = append(w.env, "KEY="+value)
	w.sh(`curl -sS -H "X-Api-Key: $KEY" https://api.example.test/ | python3 -c 'import json, os, sys; print([v == os.environ["KEY"] for v in json.load(sys.stdin)])'`,
		n.policy(""), "--secret=KEY@api.example.test").exits(0).prints("[True, True]\n")
	if got := api.got("GET /")[0].Header.Get("X-Api-Key"); got != value {
		t.Errorf("the server received %q", got)
	}
}
