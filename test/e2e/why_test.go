package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/story"
)

// why explains an event of the last sandbox.
func (w *world) why(seq uint64) (c *story.Chain) {
	w.Helper()
	w.check(json.Unmarshal([]byte(w.zariba("why", "last", fmt.Sprint(seq), "--format=json").exits(0).stdout), &c))
	return c
}

// outline names each step of a chain, and of its causes, by its program or else by its role or kind.
func outline(c *story.Chain) string {
	var words []string
	for _, s := range c.Steps {
		word := s.Title()
		if s.Role == "process" || s.Role == "ancestor" {
			word, _, _ = strings.Cut(s.Process, "[")
		}
		if s.Inferred != nil {
			word += "(" + string(s.Inferred.Basis) + ")"
		}
		words = append(words, word)
	}
	text := strings.Join(words, " < ")
	for _, cause := range c.Causes {
		text += "; " + cause.Relation + " " + outline(cause)
	}
	return text
}

func (w *world) explains(where, want string) {
	w.Helper()
	if seq := w.logged(where).Seq; outline(w.why(seq)) != want {
		w.Errorf("%s:\n got %s\nwant %s\n%s", where, outline(w.why(seq)), want, w.zariba("why", "last", fmt.Sprint(seq)).stdout)
	}
}

func TestWhyLeadsThroughSubshellsAndTheSensitiveMark(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("curl", "bash")
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.write("customers/list", "Ann")
	const trace = "4bf92f3577b34da6a3ce929d0e0e4736"
	// The first subshell exits by itself. The second becomes its last command, and so has no exit.
	w.zariba("run", n.policy("files: {sensitive: [customers/**]}"), "--allow=api.example.test", "--task=T-9", "--trace-id="+trace, "--", "bash", "-c", `
		(curl -s https://api.example.test/one; :)
		(curl -s https://api.example.test/two; exec cat customers/list)
		curl -s https://api.example.test/three; :`).exits(0)
	api.got("GET /one", "GET /two")
	w.explains(`http.path == "/one"`, "http.request < connection < curl < bash < bash < task")
	w.explains(`http.path == "/two"`, "http.request < connection < curl < bash < bash < task")
	if got := outline(w.why(w.logged(`rule == "files.sensitive" && verdict == "deny"`).Seq)); !strings.HasSuffix(got,
		"curl < bash < task; denied under policy.change; set by file.open < cat < bash < task") {
		t.Errorf("got %s", got)
	}
	w.zariba("why", "last").exits(0).says("rule files.sensitive", "customers/list sensitive", "T-9 trace="+trace)

	for _, e := range w.events(`kind != "file.open"`) {
		if c := w.why(e.Seq); c.Steps[0].Seq != e.Seq || c.TraceID != trace {
			t.Errorf("event %d gives %+v", e.Seq, c)
		}
	}
	w.zariba("why", "last", "99999").exits(125).says("there is no event 99999")
	w.zariba("why", "last", "0").exits(125).says("SEQ is the number of an event")
	w.zariba("why").exits(125).says("why takes a sandbox")
}

func TestWhyAndReportOfARunningSandboxAndOfItsDamagedLog(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	n := w.internet()
	api := n.serve("api.example.test", nil)
	box := w.startLive("echo ready; curl -s https://api.example.test/held; for i in $(seq 600); do [ -e go ] && break; sleep 0.1; done; curl -s https://api.example.test/cut; cat",
		n.policy("network: {ask: [{host: api.example.test}]}\nrespond: {high: isolate}"))
	var question struct{ ID string }
	w.eventually("the request is held", func() bool {
		return json.Unmarshal([]byte(w.zariba("approvals", "--format=json").stdout), &question) == nil
	})
	w.zariba("approve", question.ID).exits(0)
	w.eventually("it has gone", func() bool { return len(w.events(`http.status == 200`)) > 0 })
	w.zariba("finding", "last", "--rule=judge", "--severity=high", "--message=It is off its task").exits(0)
	w.write("go", "")
	w.eventually("the next is denied", func() bool { return len(w.events(`rule == "response:isolate" && verdict == "deny"`)) > 0 })
	api.got("GET /held")

	answer := w.logged(`approval.state == "approved"`).Approval
	w.zariba("why", "last", fmt.Sprint(w.logged(`http.status == 200`).Seq)).exits(0).says("is decided by", "approved", answer.By)
	w.zariba("why", "last").exits(0).says("is denied under", "is in answer to", "external:judge", "It is off its task")
	w.zariba("report", "last").exits(0).says("still running", "1 finding (1 high)", "isolate", "approved", answer.By)

	logs, err := filepath.Glob(w.state + "/sandboxes/*/log/*.zlog")
	w.check(err)
	early, err := os.Stat(logs[0])
	box.release().exits(0)
	w.zariba("report", "last").exits(0).says("exited with status 0", "intact: every signature holds")
	last := w.logged(`kind == "sandbox.end"`).Seq

	w.check(err, os.Chmod(logs[0], 0o600), os.Truncate(logs[0], early.Size()))
	w.zariba("why", "last").exits(1).says("external:judge", "is not intact")
	w.zariba("why", "last", fmt.Sprint(last)).exits(1).says("is not intact")
	w.zariba("report", "last").exits(1).says("damaged: ", "external:judge", "its end is not in the log")
	w.zariba("report", "last", "-o", "cut.html").exits(1).says("wrote cut.html", "is not intact")
	if !strings.Contains(w.read("cut.html"), "The log is damaged") {
		t.Error("the page does not say that the log is damaged")
	}
}
