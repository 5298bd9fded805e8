package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/net/websocket"
)

// unplug sends the mocks' names to addresses where nothing listens.
func (n *internet) unplug() {
	for _, m := range n.mocks {
		m.take()
		m.addr = newMockAddress()
		m.connections.Store(0)
	}
}

func TestReplayOfGitAndNpm(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("node", "npm")
	w.gitRepository(nil)
	n := w.internet()
	github := n.gitHub()
	registry := n.serve("registry.npmjs.org", serveFiles(npmPackage(w)))
	const (
		secret = "--secret=GITHUB_TOKEN@github.com"
		script = `set -e; cd /tmp; git clone -q https://user:$GITHUB_TOKEN@github.com/acme/private.git; cd private; cat README
			echo {} > package.json; npm install -s --cache /tmp/cache greet; node_modules/.bin/greet`
	)
	policy := func() string {
		return n.policy("env: [npm_config_update_notifier=false]", "builtin:npm", "builtin:github")
	}
	tape, env := w.dir+"/tape.jsonl", w.env
	w.env = append(w.env, "GITHUB_TOKEN="+dummyKey)
	w.sh(script, policy(), secret, "--record", tape).exits(0).prints("first\nhello\n")
	w.isPrivateFile(tape)

	n.unplug()
	w.env = env
	w.sh(script, policy(), secret, "--replay", tape).exits(0).prints("first\nhello\n")
	w.logged(`http.replayed && http.path == "/acme/private.git/git-upload-pack" && http.status == 200`)
	github.untouched()
	registry.untouched()
}

func TestReplayOfAModelCall(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("curl")
	n := w.internet()
	api := n.serve("api.example.test", func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Type", "text/event-stream")
		rw.Header().Set("Set-Cookie", "session=own-cookie")
		for _, text := range []string{"hello", r.Header.Get("X-Api-Key")} {
			fmt.Fprintf(rw, "data: %s\n\n", text)
			w.check(http.NewResponseController(rw).Flush())
		}
		rw.Header().Set(http.TrailerPrefix+"X-Done", "yes")
	})
	call := func(body string, flags ...string) result {
		w.Helper()
		return w.sh(`echo $KEY >&2; curl -sSi -H "X-Api-Key: $KEY" -H "Authorization: own-token" -d '`+body+`' https://api.example.test/v1/messages | sed s/$KEY/PLACEHOLDER/`,
			append(flags, n.policy(""), "--quiet", "--allow=api.example.test", "--secret=KEY@api.example.test")...).exits(0)
	}
	env := w.env
	w.env = append(w.env, "KEY="+dummyKey)
	live := call(`{"model":"m","stream":true}`, "--record=tape.jsonl").says("data: hello\n\ndata: PLACEHOLDER\n\n", "x-done: yes", "own-cookie")
	api.got("POST /v1/messages")
	tape := w.read("tape.jsonl")
	if strings.Contains(tape, dummyKey) || strings.Contains(tape, strings.TrimSpace(live.stderr)) || strings.Contains(tape, "own-") || !strings.Contains(tape, "{{secret:KEY}}") {
		t.Fatalf("the tape holds:\n%s", tape)
	}

	w.env = env // the server is still there, and must not be asked
	api.connections.Store(0)
	call(`{"stream": true, "model": "m"}`, "--replay=tape.jsonl").says("HTTP/2 200", "text/event-stream", "data: hello\n\ndata: PLACEHOLDER\n\n", "x-done: yes")
	call(`{"model":"other"}`, "--replay=tape.jsonl").says("/v1/messages is not in the recording", "on line 2, differs in its body").neverSays("data:")
	w.logged(`verdict == "deny" && http.path == "/v1/messages" && reason.contains("is not in the recording")`)
	w.sh("curl -sS -d '{\"model\":\"m\",\"stream\":true}' https://api.example.test/v1/messages", "--replay=tape.jsonl").says("denied").neverSays("data:")
	api.untouched()

	w.write("bad.jsonl", strings.Replace(tape, `"status"`, `"state"`, 1))
	w.sh("echo ran", "--replay=bad.jsonl").exits(125).says(`bad.jsonl:3: unknown field "state"`).prints("")
}

func TestARunThatNeverStartsKeepsTheEarlierRecording(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	tape := w.write(w.dir+"/tape.jsonl", "earlier\n")
	w.zariba("run", "--record", tape, "--", "no-such-command").exits(127)
	if got := w.read(tape); got != "earlier\n" {
		t.Errorf("after a run that did not start, the file holds %q", got)
	}
	w.sh("true", "--record", tape).exits(0)
	if got := w.read(tape); got != `{"zariba_tape":1}`+"\n" {
		t.Errorf("after a run that did, the file holds %q", got)
	}
	w.sh("echo ran", "--record", tape, "--replay", tape).exits(125).says("cannot be used together").prints("")
}

func TestARecordingLeavesOutAWebSocketAndSaysSo(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("node")
	n := w.internet()
	server := n.serve("socket.example.test", socketHandler(func(conn *websocket.Conn) {
		fmt.Fprint(conn, "hello")
		_, _ = io.Copy(conn, conn)
	}))
	w.zariba("run", n.policy("network: {allow: [{host: socket.example.test, upgrade: [websocket]}]}"), "--record", w.dir+"/tape.jsonl",
		"--", "node", "--experimental-websocket", "-e", nodeSocket, "wss://socket.example.test/", "echo").
		exits(0).prints("hello\necho\n").says("the recording leaves out 1")
	server.got("GET /")
	w.logged(`kind == "gap" && reason.contains("cannot be recorded")`)
}
