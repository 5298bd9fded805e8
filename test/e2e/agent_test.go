package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/websocket"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// scriptedModel speaks the Responses API. It makes each of its tool calls in turn, and then says that it is done.
// A call is JavaScript for Codex's exec tool.
func scriptedModel(calls []string) http.HandlerFunc {
	return func(rw http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") != "" {
			socketModel(calls)(rw, r)
			return
		}
		var request modelRequest
		if r.URL.Path != "/v1/responses" || json.NewDecoder(r.Body).Decode(&request) != nil {
			http.NotFound(rw, r)
			return
		}
		rw.Header().Set("Content-Type", "text/event-stream")
		for _, e := range modelEvents(calls, len(request.results())) {
			data, _ := json.Marshal(e) // it holds only strings
			fmt.Fprintf(rw, "event: %s\ndata: %s\n\n", e["type"], data)
			rw.(http.Flusher).Flush()
		}
	}
}

// modelEvents returns the answer that follows the results of so many calls.
func modelEvents(calls []string, step int) []map[string]any {
	type object = map[string]any
	item := object{"type": "message", "role": "assistant", "content": []object{{"type": "output_text", "text": "The tests pass."}}}
	if step < len(calls) {
		item = object{"type": "custom_tool_call", "call_id": fmt.Sprint("call_", step), "name": "exec", "input": calls[step]}
	}
	response := object{"id": fmt.Sprint("resp_", step)}
	return []object{
		{"type": "response.created", "response": response},
		{"type": "response.output_item.done", "item": item},
		{"type": "response.completed", "response": response},
	}
}

// socketModel is scriptedModel over a WebSocket, where a request holds only what is new.
func socketModel(calls []string) http.HandlerFunc {
	return socketHandler(func(ws *websocket.Conn) {
		for step := 0; ; {
			var request modelRequest
			if websocket.JSON.Receive(ws, &request) != nil {
				return
			}
			step += len(request.results())
			events := modelEvents(calls, step)
			if request.Generate != nil && !*request.Generate { // it only warms the connection up
				events = slices.Delete(events, 1, 2)
			}
			for _, e := range events {
				_ = websocket.JSON.Send(ws, e) // the next Receive fails too
			}
		}
	})
}

type modelRequest struct {
	Generate *bool
	Input    []struct {
		Type   string
		Output json.RawMessage
	}
}

// results returns what each tool call so far gave, as JSON.
func (r modelRequest) results() (outputs []string) {
	for _, item := range r.Input {
		if item.Type == "custom_tool_call_output" {
			outputs = append(outputs, string(item.Output))
		}
	}
	return outputs
}

func shellCall(command string) string {
	return fmt.Sprintf("text((await tools.exec_command({cmd: %q, yield_time_ms: 30000})).output)", command)
}

// installCodex puts the Codex CLI where "npm install --global --prefix ~/.npm-global" would.
func (w *world) installCodex() {
	program, err := filepath.EvalSymlinks(testneed.Program(w, "codex"))
	w.check(err)
	prefix, script, ok := strings.Cut(program, "/node_modules/")
	testneed.Unless(w, ok, "needs the Codex CLI from npm")
	w.needs("node", "npm", "git", "curl")
	global := w.home + "/.npm-global"
	w.check(os.MkdirAll(global+"/bin", 0o755), os.Symlink("../lib/node_modules/"+script, global+"/bin/codex"))
	w.mirror(prefix+"/node_modules", global+"/lib/node_modules")
	w.env = append(w.env, "PATH="+global+"/bin:/usr/local/bin:/usr/bin:/bin")
}

// holdsNo checks every file below dir.
func (w *world) holdsNo(dir, text string) {
	w.Helper()
	w.check(filepath.WalkDir(dir, func(p string, d fs.DirEntry, err error) error {
		if err != nil || !d.Type().IsRegular() {
			return err
		}
		content, err := os.ReadFile(p)
		if bytes.Contains(content, []byte(text)) {
			w.Errorf("%s holds %q", p, text)
		}
		return err
	}))
}

// codexWorld is a repository with a failing test and a .env, and the example policy with a scripted model.
type codexWorld struct {
	*world
	model, unlisted *mock
	policyFlag      string
}

func newCodexWorld(w *world, calls ...string) *codexWorld {
	w.installCodex()
	w.write("package.json", `{"scripts": {"test": "node sum.test.js"}}`)
	w.write("sum.js", "exports.sum = (a, b) => a - b\n")
	w.write("sum.test.js", `console.log(require("./sum").sum(2, 3) === 5 ? "sum passes" : "sum fails")`)
	w.write(".env", "DATABASE_PASSWORD=kept-from-the-agent\n")
	w.hostSh("git init -q")
	w.env = append(w.env, "OPENAI_API_KEY="+dummyKey)

	example, err := os.ReadFile("../../examples/coding-agent.yaml")
	w.check(err)
	n := w.internet()
	c := &codexWorld{world: w, model: n.serve("api.openai.com", scriptedModel(calls)), unlisted: n.serve("unlisted.example.test", nil)}
	c.policyFlag = n.policy("", w.write(w.dir+"/coding-agent.yaml", string(example)))
	return c
}

// codex runs the example's command. The other flags keep Codex from calling any host but the model's.
func (c *codexWorld) codex(flags ...string) result {
	c.Helper()
	return c.zariba(append([]string{
		"run", c.policyFlag, "--", "codex", "exec", "--sandbox", "danger-full-access", "Fix the failing test",
		"--disable", "api_key_model_discovery", "--disable", "plugins", "-c", "analytics.enabled=false",
	}, flags...)...).exits(0).prints("The tests pass.\n")
}

// conversation checks that each request had the real key, and only in its header. It returns the tools' results.
func (c *codexWorld) conversation(calls int) []string {
	c.Helper()
	requests := c.model.got(slices.Repeat([]string{"POST /v1/responses"}, calls+1)...)
	for _, r := range requests {
		if r.Header.Get("Authorization") != "Bearer "+dummyKey || strings.Contains(r.body, dummyKey) {
			c.Fatalf("the key is wrong or misplaced; the header is %q", r.Header.Get("Authorization"))
		}
	}
	var last modelRequest
	c.check(json.Unmarshal([]byte(requests[calls].body), &last))
	return last.results()
}

func TestCodexWorksInside(t *testing.T) {
	t.Parallel()
	steps := []struct{ call, gives string }{
		{shellCall("npm test"), "sum fails"},
		{`await tools.apply_patch("*** Begin Patch\n*** Update File: sum.js\n@@\n-exports.sum = (a, b) => a - b\n+exports.sum = (a, b) => a + b\n*** End Patch")`, "Script completed"},
		{shellCall("npm test"), "sum passes"},
		{shellCall("cat .env"), "Permission denied"},
		{shellCall("curl -sS https://unlisted.example.test/"), "Could not resolve host"},
		{shellCall("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline > held; cp -r ~/.codex . && echo copied"), "copied"},
	}
	var calls []string
	for _, step := range steps {
		calls = append(calls, step.call)
	}
	eachUser(t, func(w *world) {
		c := newCodexWorld(w, calls...)
		c.codex("-c", `model_provider="https"`, "-c", `model_providers.https={name="OpenAI",base_url="https://api.openai.com/v1",env_key="CODEX_API_KEY"}`).
			says("modified  sum.js", "api.openai.com (7 requests)", "CODEX_API_KEY at api.openai.com ×7", "read .env by cat", "--allow unlisted.example.test").
			neverSays(dummyKey).neverSays("kept-from-the-agent")
		for i, output := range c.conversation(len(steps)) {
			if !strings.Contains(output, steps[i].gives) {
				w.Errorf("%s gave %s, want %q", steps[i].call, output, steps[i].gives)
			}
		}
		w.hostSh("node sum.test.js").prints("sum passes\n")
		c.unlisted.untouched()

		if !regexp.MustCompile(`\x00CODEX_API_KEY=sk-\w+\x00`).MatchString(w.read("held")) {
			w.Error("no process had a placeholder")
		}
		w.holdsNo(w.workspace, dummyKey)
		w.holdsNo(w.state, dummyKey)
		w.zariba("events", "last", "--format=json").exits(0).neverSays(dummyKey)
		w.zariba("verify", "last").exits(0)

		const underCodex = ` && process.ancestors.exists(a, a.endsWith("/bin/codex"))`
		w.logged(`rule == "builtin:secrets" && verdict == "deny" && file.path.endsWith("/.env") && process.argv == ["cat", ".env"]` + underCodex)
		w.logged(`rule == "default" && verdict == "deny" && dns.name == "unlisted.example.test" && process.name == "curl"` + underCodex)
		w.logged(`kind == "process.exec" && process.argv == ["node", "sum.test.js"]` + underCodex)
		w.logged(`kind == "secret.use" && secret.name == "CODEX_API_KEY" && process.exe.endsWith("/bin/codex")`)
	})
}

func TestCodexTalksOverAWebSocket(t *testing.T) {
	t.Parallel()
	c := newCodexWorld(newUserWorld(t), shellCall("echo made > file"))
	c.codex().neverSays("Falling back from WebSockets")
	if got := c.model.got("GET /v1/responses")[0].Header.Get("Authorization"); got != "Bearer "+dummyKey {
		t.Errorf("the handshake had the credentials %q", got)
	}
	c.logged(`rule == "builtin:openai" && http.path == "/v1/responses" && http.status == 101`)
	c.hostSh("cat file").prints("made\n")
}

func TestWhyLeadsFromADenialToCodexsToolCall(t *testing.T) {
	t.Parallel()
	// The first call's request is made while the second is outstanding, so that order alone would pick the wrong one.
	commands := []string{
		"setsid sh -c 'for i in $(seq 600); do [ -e go ] && break; sleep 0.1; done; curl -s -d x https://api.github.com/first; touch gone' >/dev/null 2>&1 & sleep 1",
		"touch go; for i in $(seq 250); do [ -e gone ] && break; sleep 0.1; done; curl -s -d x https://api.github.com/second; true",
	}
	for name, flags := range map[string][]string{
		"websocket": nil,
		"https":     {"-c", `model_provider="https"`, "-c", `model_providers.https={name="OpenAI",base_url="https://api.openai.com/v1",env_key="CODEX_API_KEY"}`},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCodexWorld(newUserWorld(t), shellCall(commands[0]), shellCall(commands[1]))
			c.codex(flags...)
			for i, path := range []string{"/first", "/second"} {
				denied := c.logged(`verdict == "deny" && http.path == "` + path + `"`).Seq
				call := c.logged(fmt.Sprintf(`kind == "tool.call" && tool.id == "call_%d"`, i))
				chain := c.why(denied)
				got, steps := outline(chain), chain.Steps
				if !regexp.MustCompile(`^http.request < connection < curl < .*codex.* < tool call\(command\) < model response < task$`).MatchString(got) ||
					steps[len(steps)-3].Seq != call.Seq || !strings.Contains(steps[len(steps)-2].Text, fmt.Sprintf("id=resp_%d", i)) {
					t.Errorf("%s came from event %d, but why says %s:\n%s", path, call.Seq, got, c.zariba("why", "last", fmt.Sprint(denied)).stdout)
				}
			}
			c.zariba("why", "last").exits(0).says("POST https://api.github.com:443/second", "id=call_1", "inferred: ").neverSays("call_0")
			c.zariba("report", "last").exits(0).says("Tool calls", "touch go;", ", inferred]")
		})
	}
}
