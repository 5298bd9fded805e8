package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// otelCollector is the OpenTelemetry Collector's own receiver.
type otelCollector struct {
	w                *world
	program, address string
	output           string
}

func (w *world) otelCollector() *otelCollector {
	program, err := filepath.Abs("../../.tools/bin/otlp-receiver")
	testneed.Unless(w, err == nil && exists(program), "needs the receiver that scripts/tools.sh otlp-receiver builds")
	return &otelCollector{w, program, newMockAddress().String() + ":4318", w.dir + "/collected.json"}
}

func (c *otelCollector) start() {
	w := c.w
	output, err := os.Create(c.output)
	w.check(err)
	defer output.Close()
	cmd := exec.Command(c.program, c.address)
	cmd.Stdout, cmd.Stderr = output, w.Output()
	stdin, err := cmd.StdinPipe()
	w.check(err, cmd.Start())
	w.Cleanup(func() { w.check(stdin.Close(), cmd.Wait()) })
	w.eventually("the collector listens", func() bool {
		conn, err := net.Dial("tcp", c.address)
		return err == nil && conn.Close() == nil
	})
}

type otelRecord struct {
	TraceID, SpanID, ParentSpanID, Name, EventName string
	Attributes                                     []struct {
		Key   string
		Value struct{ StringValue string }
	}
}

// accepted returns the ids of the log records that the collector has understood, and each span's way up from its name to its root.
func (c *otelCollector) accepted() (uids, spans []string) {
	var all []otelRecord
	for line := range strings.Lines(c.w.read(c.output)) {
		var request struct {
			ResourceLogs []struct {
				ScopeLogs []struct{ LogRecords []otelRecord }
			}
			ResourceSpans []struct {
				ScopeSpans []struct{ Spans []otelRecord }
			}
		}
		if !strings.HasSuffix(line, "\n") {
			break
		}
		c.w.check(json.Unmarshal([]byte(line), &request))
		for _, resource := range request.ResourceLogs {
			for _, record := range resource.ScopeLogs[0].LogRecords {
				if record.EventName == "" || len(record.TraceID) != 32 || len(record.SpanID) != 16 {
					c.w.Fatalf("the collector has understood %+v", record)
				}
				uids = append(uids, record.Attributes[0].Value.StringValue)
			}
		}
		for _, resource := range request.ResourceSpans {
			all = append(all, resource.ScopeSpans[0].Spans...)
		}
	}
	for _, span := range all {
		way := span.Name
		for depth := 0; span.ParentSpanID != "" && depth < 20; depth++ {
			i := slices.IndexFunc(all, func(other otelRecord) bool { return other.SpanID == span.ParentSpanID && other.TraceID == span.TraceID })
			if i < 0 {
				way += " < nothing"
				break
			}
			span, way = all[i], way+" < "+all[i].Name
		}
		spans = append(spans, way)
	}
	return uids, spans
}

// busyAgent has a sandbox called box call a model, open a file with a hostile name and get a finding.
func (w *world) busyAgent(n *internet) {
	w.needs("curl")
	n.serve("api.model.test", obedientModel)
	w.box(n.policy(""), "--allow=api.model.test", "--label=team=web")
	w.exec(`echo > "$(printf '/tmp/\033[31m\377')"; curl -s http://other.test/
		curl -s --compressed -H 'Content-Type: application/json' -d '{"model":"big","messages":[{"role":"user","content":"ls"}]}' https://api.model.test/v1/chat/completions; true`).says("tool_calls")
	w.zariba("finding", "box", "--rule=judge", "--severity=low", "--message=odd").exits(0)
}

func (w *world) wantWholeTrace(spans []string) {
	w.Helper()
	const want = "execute_tool Bash < chat big < POST api.model.test < curl < sh < exec < sandbox"
	if !slices.Contains(spans, want) || slices.ContainsFunc(spans, func(way string) bool { return !strings.HasSuffix(way, "sandbox") }) {
		w.Errorf("want %q, and all below the sandbox, in\n%s", want, strings.Join(spans, "\n"))
	}
}

func (w *world) parquetRows(pattern string) (rows int) {
	names, err := filepath.Glob(pattern)
	w.check(err)
	for _, name := range names {
		file := strings.NewReader(w.read(name))
		opened, err := parquet.OpenFile(file, file.Size())
		w.check(err)
		rows += int(opened.NumRows())
	}
	return rows
}

func TestEventsOfSeveralRunsAreCountedAndExported(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	collector := w.otelCollector()
	collector.start()
	w.busyAgent(w.internet())
	w.zariba("stop", "box").exits(0)
	w.sh("true", "--label=team=db").exits(0)

	w.zariba("events", "--group-by=labels.team", "--where", `kind == "sandbox.end"`).prints("COUNT  labels.team\n1      db\n1      web\n")
	w.zariba("events", "--since=1h", "--selector=team=web", "--group-by=model.name", "--sum=model.input_tokens").prints("COUNT  SUM  model.name\n1      100  big\n")
	events := strings.Count(w.zariba("events").exits(0).neverSays("\x1b").stdout, "\n")
	w.zariba("events", "--format=parquet", "-o", "all.parquet").exits(0)
	if rows := w.parquetRows(w.path("all.parquet")); rows != events {
		t.Errorf("the file has %d of %d events", rows, events)
	}

	for line := range strings.Lines(w.zariba("events", "--format=otlp").exits(0).neverSays("\x1b").stdout) {
		signal := map[bool]string{true: "logs", false: "traces"}[strings.HasPrefix(line, `{"resourceLogs"`)]
		response, err := http.Post("http://"+collector.address+"/v1/"+signal, "application/json", strings.NewReader(line))
		w.check(err)
		if w.check(response.Body.Close()); response.StatusCode != http.StatusOK {
			t.Fatalf("the collector answers %s to %.2000s", response.Status, line)
		}
	}
	uids, spans := collector.accepted()
	if w.wantWholeTrace(spans); len(uids) != events {
		t.Errorf("the collector has %d of %d events", len(uids), events)
	}
}

func (h *testHub) metrics(token string) (status int, text string) {
	request, err := http.NewRequest(http.MethodGet, h.url+"/metrics", nil)
	h.w.check(err)
	request.Header.Set("Authorization", "Bearer "+token)
	response, err := http.DefaultClient.Do(request)
	h.w.check(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	h.w.check(err)
	return response.StatusCode, string(body)
}

func TestHubAnswersQuestionsAndExportsThroughAnOutageAndAKill(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	collector, n := w.otelCollector(), w.internet()
	hook := n.serve("hook.example.test", nil)
	w.write(w.dir+"/hook.secret", "ZHVtbXkgZHVtbXkgZHVtbXkgZHVtbXkgZHVtbXk=\n")
	h := w.hub("--config", w.write(w.dir+"/hub.yaml", fmt.Sprintf(`version: 1
exports:
  - {name: otel, tenant: default, otlp: {url: "http://%s"}}
  - {name: lake, tenant: default, parquet: {dir: lake, every: 200ms}}
  - {name: pager, webhook: {url: "http://%s/hook", secret: "file:hook.secret"}}
retention: {tenants: {default: {older_than: 1s}}}
`, collector.address, hook.addr)))

	follow := w.command("events", "--follow", "--selector=team=web", "--where", `kind == "finding"`, "--limit=1")
	followed, err := follow.StdoutPipe()
	w.check(err, follow.Start())
	w.busyAgent(n)
	if line, _ := bufio.NewReader(followed).ReadString('\n'); !strings.Contains(line, "odd") || follow.Wait() != nil {
		t.Errorf("--follow has printed %q", line)
	}
	w.zariba("stop", "box").exits(0)
	w.sh("true", "--name=dull").exits(0)
	box, dull := h.inState("box", "stopped"), h.inState("dull", "exited")
	events := int(box.GetEvents() + dull.GetEvents())

	// The hub's answers are those of the node's own logs.
	for _, question := range [][]string{{"--format=json"}, {"--group-by=kind", "--group-by=sandbox_name", "--sum=seq", "--top=5", "--since=1h"}} {
		question = append([]string{"events"}, question...)
		w.zariba(question...).exits(0).prints(strings.ReplaceAll(w.local(w.state, question...).exits(0).stdout, `\ufffd`, "\uFFFD"))
	}
	w.zariba("events", "box", "--group-by=model.name").prints("COUNT  model.name\n1      big\n")

	// The collector has been down all along. That shows, and retention waits for it.
	w.eventually("the outage shows", func() bool { return strings.Contains(w.zariba("exports").stdout, "connection refused") })
	viewer, stranger := h.token("default", "viewer"), h.token("other", "admin")
	for token, wants := range map[string][]string{
		h.admin: {"go_goroutines"}, "none": nil, stranger: {`zariba_sandboxes{state="ended",tenant="other"} 0`},
		viewer: {`zariba_findings_total{severity="low",tenant="default"} 1`, `zariba_model_tokens_total{direction="input",tenant="default"} 100`,
			fmt.Sprintf(`zariba_export_lag_events{export="otel",kind="otlp-logs",tenant="default"} %d`, events)},
	} {
		status, text := h.metrics(token)
		if (status == http.StatusUnauthorized) != (wants == nil) || slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(text, want) }) ||
			token == stranger && (strings.Contains(text, "default") || strings.Contains(text, "otel") || strings.Contains(text, "go_")) {
			t.Errorf("want %q, got %d and\n%s", wants, status, text)
		}
	}
	w.useHub(h, viewer)
	w.zariba("exports").says("the hub's operator can see why").neverSays(collector.address)
	w.useHub(h, stranger)
	w.zariba("events").exits(0).prints("")
	w.zariba("exports").says("pager").neverSays("otel")
	w.useHub(h, h.admin)

	h.kill()
	collector.start()
	h.start()
	w.eventually("retention has removed the dull one", func() bool { return !strings.Contains(w.zariba("ls").stdout, dull.GetId()) })
	w.eventually("no export lags", func() bool { return strings.Count(w.zariba("exports", "--format=json").stdout, `"lag":0`) == 4 })
	uids, spans := collector.accepted()
	if w.wantWholeTrace(spans); len(uids) != events || len(slices.Compact(slices.Sorted(slices.Values(uids)))) != events {
		t.Errorf("the collector has %d records for %d events", len(uids), events)
	}
	w.eventually("the files have each event once", func() bool { return w.parquetRows(w.dir+"/lake/*.parquet") == events })
	if got := hook.take(); !slices.ContainsFunc(got, func(r mockRequest) bool { return strings.Contains(r.body, `"message":"odd"`) }) {
		t.Errorf("the webhook has got %v", got)
	}
	w.zariba("audit").says("retention/remove", dull.GetId())
	w.zariba("events", "box", "--where", `kind == "finding"`).exits(0).says("odd")

	hosted := w.create(h.client, new(wish))
	w.in(hosted, "echo x > file").exits(0)
	folder := h.home + "/hub/hosted/default/sandboxes/" + hosted.ID
	if !exists(folder) {
		t.Fatal("a hosted sandbox has no folder at", folder)
	}
	w.check(hosted.Stop(t.Context()))
	w.eventually("retention has removed a hosted sandbox's folder", func() bool { return !exists(folder) })
}
