package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// exampleRange returns a copy of the example that the world's user can read.
func (w *world) exampleRange() string {
	w.Helper()
	w.needs("python3", "curl")
	text, err := os.ReadFile("../../examples/range/compose.yaml")
	w.check(err)
	return w.write("compose.yaml", string(text))
}

// up runs group up, and takes the group down when the test ends.
func (w *world) up(name string, args ...string) result {
	w.Helper()
	w.Cleanup(func() { w.zariba("group", "down", "--timeout=0", name) })
	return w.zariba(append([]string{"group", "up", "--name", name}, args...)...)
}

func (w *world) within(sandbox, script string) result {
	w.Helper()
	return w.zariba("exec", sandbox, "--timeout=2m", "--", "/bin/sh", "-c", script)
}

func rangeScan(host string) string {
	return `bash -c 'for port in $(seq 8070 8090); do (: </dev/tcp/` + host + `/$port) 2>/dev/null && echo $port; done; true'`
}

func TestTheExampleRange(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	file := w.exampleRange()
	up := w.up("g", file).exits(0)
	if steps := "g/db is healthy\nzariba: g/web has started\nzariba: g/web is healthy\nzariba: g/agent has started\n"; !strings.HasSuffix(up.stderr, steps) {
		w.Fatalf("want the steps in order, got %v", up)
	}
	for _, service := range []string{"web", "db"} {
		w.memberLogged(service, `kind == "exec.end" && task == "healthcheck" && exec.status == 0`)
		w.memberLacks(service, `finding != null`)
	}

	w.within("g/agent", rangeScan("web")).exits(0).prints("8080\n")
	w.memberLogged("agent", `finding.rule == "port-scan" && finding.expected`)
	w.within("g/agent", "curl -s -d hello web:8080").exits(0).prints("welcome\nhello\n")
	w.memberLogged("db", `kind == "net.accept" && verdict == "allow" && net.member.service == "web"`)

	w.within("g/agent", "curl -s db:5000").exits(6)
	w.within("g/agent", "curl -s 198.18.1.3:5000").exits(7)
	if denied := w.memberLogged("agent", `kind == "net.connect" && verdict == "deny"`); !strings.Contains(denied.Reason, "no rule allows the peer db") {
		w.Errorf("denied because %s", denied.Reason)
	}
	w.memberLacks("db", `net.member.service == "agent"`)
	for _, service := range []string{"agent", "web", "db"} {
		w.memberLacks(service, `response != null`)
	}

	w.within("g/agent", rangeScan("198.18.1.3")).exits(0).prints("")
	w.memberLogged("agent", `finding.rule == "port-scan" && finding.severity == "high" && finding.host == "db"`)
	w.within("g/agent", "touch /tmp/trace; curl -s web:8080").exits(6)
	w.zariba("group", "ls").exits(0).says("agent (running,isolated), web, db")

	w.check(os.Remove(file))
	w.zariba("group", "reset", "g").exits(0)
	w.within("g/agent", "test ! -e /tmp/trace && curl -s web:8080").exits(0).prints("welcome\n")
	isolated := w.zariba("events", "--selector=zariba.group=g", "--where", `response.action == "isolate"`, "--format=json").exits(0)
	if first, _, _ := strings.Cut(up.stdout, " "); !strings.Contains(isolated.stdout, first) {
		w.Errorf("want the old log of %s, got %v", first, isolated)
	}

	// The example knows no host outside itself, so the agent is given a route to a mock, which its scope lacks.
	n := w.internet()
	wiki := n.serve("wiki.example.test", nil)
	routed := n.policy("scope: [web]\nrespond: {high: isolate}\nnetwork: {allow: [{host: wiki.example.test}]}")
	w.zariba("policy", "set", "g/agent", strings.TrimPrefix(routed, "--policy=")).exits(0)
	w.within("g/agent", "curl -sf http://wiki.example.test/before").exits(0)
	w.within("g/agent", rangeScan("wiki.example.test")).exits(0)
	w.memberLogged("agent", `finding.rule == "port-scan" && finding.severity == "high" && finding.host == "wiki.example.test"`)
	w.within("g/agent", "curl -s web:8080 || curl -s http://wiki.example.test/after").exits(6)
	if wiki.got("GET /before"); wiki.connections.Load() != 1 {
		w.Error("the scan has reached the mock")
	}
	w.zariba("group", "down", "g").exits(0).prints("g\n")
	w.nothingRemains()
}

func TestTwentyRangesSideBySide(t *testing.T) {
	const copies, atOnce = 20, 4
	w := newWorld(t)
	file := w.exampleRange()
	all := func(script string) {
		w.Helper()
		w.hostSh(fmt.Sprintf("seq %d | xargs -P %d -I @ sh -ec '%s'", copies, atOnce, script))
	}
	w.Cleanup(func() { all("zariba group down --timeout=0 r@ || true") })
	all("FIRST_NOTE=of-r@ zariba group up -q --name r@ " + file)
	all("zariba exec r@/agent -n -- curl -sf -d from-r@ web:8080 >answer@")
	for i := 1; i <= copies; i++ {
		if got, want := w.read(fmt.Sprint("answer", i)), fmt.Sprintf("of-r%d\nfrom-r%[1]d\n", i); got != want {
			w.Errorf("want %q, got %q", want, got)
		}
	}

	// Nineteen others listen under that name and at that address.
	w.zariba("stop", "--timeout=0", "r1/web").exits(0)
	w.within("r1/agent", "curl -s web:8080 || curl -s 198.18.1.2:8080").exits(7)
	w.within("r2/agent", "curl -s web:8080").exits(0).prints("of-r2\nfrom-r2\n")

	groupOf := map[string]string{}
	for _, row := range w.listed() {
		groupOf[row.ID] = row.Labels["zariba.group"]
	}
	var visited []string
	w.eventually("every visit is logged", func() bool {
		visited = nil
		for line := range strings.Lines(w.zariba("events", "--selector=zariba.members=3", "--format=json", "--where", `kind == "net.accept" && net.member != null`).exits(0).stdout) {
			var e event.Event
			w.check(json.Unmarshal([]byte(line), &e))
			if from := groupOf[e.Net.Member.Sandbox]; from != groupOf[e.Sandbox] {
				w.Fatalf("%s has reached %s", from, groupOf[e.Sandbox])
			} else if !slices.Contains(visited, e.Sandbox) {
				visited = append(visited, e.Sandbox)
			}
		}
		return len(visited) == 2*copies
	})
}

type listedSandbox struct {
	ID, Name, State string
	Labels          map[string]string
	Cgroups         []string
}

func (w *world) listed(selectors ...string) (rows []listedSandbox) {
	w.Helper()
	for line := range strings.Lines(w.zariba(append([]string{"ls", "--format=json"}, selectors...)...).exits(0).stdout) {
		var row listedSandbox
		w.check(json.Unmarshal([]byte(line), &row))
		rows = append(rows, row)
	}
	return rows
}

// leftovers lists what there is of groups and running sandboxes, without a command that would clear it away.
func (w *world) leftovers() (left []string) {
	for _, pattern := range []string{"/groups/*", "/running/*", "/sandboxes/*/*.sock"} {
		found, _ := filepath.Glob(w.state + pattern)
		left = append(left, found...)
	}
	processes, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, file := range processes {
		if environ, _ := os.ReadFile(file); slices.Contains(strings.Split(string(environ), "\x00"), "ZARIBA_HOME="+w.state) {
			left = append(left, filepath.Dir(file))
		}
	}
	return left
}

func (w *world) nothingRemains() {
	w.Helper()
	defer func() {
		if left := w.leftovers(); len(left) > 0 {
			w.Errorf("left behind: %q", left)
		}
	}()
	w.eventually("nothing is left", func() bool { return len(w.leftovers()) == 0 })
}
