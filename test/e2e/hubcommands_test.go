package e2e

import (
	"bufio"
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/story"
)

// machine returns another world, with a state folder of its own and a new token of the default tenant.
func (h *testHub) machine(name, role string) *world {
	h.w.Helper()
	m := newWorld(h.w.T)
	m.useHub(h, strings.TrimSpace(h.w.zariba("token", "create", name, "--role", role).exits(0).stdout))
	return m
}

// with returns the same world with other variables.
func (w *world) with(variables ...string) *world {
	other := *w
	other.env = slices.Concat(w.env, variables)
	return &other
}

func TestHubSelectorStandsForMany(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	manyAtOnce(h.machine("node", "operator"), h.machine("desk", "operator"))
}

func TestHubCommandsWorkFromAnotherMachine(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	h := w.hub()
	node, desk := h.machine("node", "operator"), h.machine("desk", "operator")
	n := node.internet()
	api, asked := n.serve("api.example.test", nil), n.serve("asked.example.test", nil)
	id := node.detach("--name=box", n.policy("network: {ask: [{host: asked.example.test}]}"), "--allow=api.example.test", "--",
		"sh", "-c", `trap 'echo bye; exit 7' TERM; echo out; echo err >&2; sleep infinity & wait`)
	host, _ := os.Hostname()
	desk.zariba("ls").exits(0).says(id, "box", host, "node", "running")

	desk.exec("echo $((6*7)); echo oops >&2; exit 3").exits(3).prints("42\n").says("oops")
	s := desk.newScreen().start(desk.command("exec", "box", "-e", "PS1=inner> ", "--", "bash", "--norc", "--noprofile")).shows("inner> ")
	s.press("sh -c 'trap \"stty size; exit\" WINCH; echo size$((1+1)); while :; do sleep 0.05; done'\r").shows("size2").resize(30, 100).shows("30 100", "inner> ")
	s.press("exit 5\r").exits(5)
	big := strings.Repeat("0123456789", 300_000)
	desk.write("in/big", big)
	desk.zariba("cp", "in", "box:/tmp/").exits(0)
	desk.zariba("cp", "box:/tmp/in", "out").exits(0)
	if desk.read("out/big") != big {
		t.Error("the copy differs")
	}

	const fetch = "curl -fsS https://api.example.test/x || exit 1"
	desk.zariba("isolate", "box").exits(0).says("is isolated")
	desk.exec(fetch).exits(1)
	api.untouched()
	desk.zariba("release", "box").exits(0).says("released from: isolate")
	desk.exec(fetch).exits(0)
	api.got("GET /x")

	for _, answer := range []string{"reject", "approve"} {
		waiting := desk.command("exec", "box", "--", "curl", "-fs", "https://asked.example.test/"+answer)
		desk.check(waiting.Start())
		q := desk.questions(1)[0]
		desk.zariba("approvals", "box").exits(0).says(q.ID, "GET https://asked.example.test/"+answer)
		asked.untouched()
		desk.zariba(answer, q.ID).exits(0)
		if err := waiting.Wait(); (err == nil) != (answer == "approve") {
			t.Errorf("after %s: %v", answer, err)
		}
		desk.questions(0)
	}
	asked.got("GET /approve")

	desk.zariba("finding", "box", "--rule=judge", "--severity=low", "--message=seen from afar").exits(0).says("response: alert")
	desk.zariba("capture", "box", "-o", "live.pcapng", "--host=api.example.test").exits(0).says("with TLS keys: 1")
	desk.dissect("live.pcapng", "http2.headers.path", "http2.headers.path").prints("/x\n")
	desk.zariba("capture", "box", "-o", "none.pcapng", "--finding=1").exits(125).says("has no finding 1")
	desk.zariba("evidence", "box", "--resume", "-o", "live.tar").exits(0).neverSays("is paused")
	desk.zariba("verify", "live.tar").exits(0).says("live.tar is intact", "the one that the sandbox enrolled with")
	desk.hostSh("tar -tf live.tar").says("/moments/1/cores/core.", "/capture/all.pcapng")
	desk.zariba("verify", "box").exits(0).says("intact so far", "countersigned").neverSays("copy ")
	desk.zariba("output", "box").exits(0).prints("out\n").says("err")
	w.zariba("rm", "box").exits(125).says("still running")

	follower := desk.command("output", "box", "--follow")
	pipe, err := follower.StdoutPipe()
	desk.check(err, follower.Start())
	followed := bufio.NewReader(pipe)
	first, _ := followed.ReadString('\n')
	desk.zariba("stop", "box").exits(0).prints(id + "\n")
	if rest, _ := followed.ReadString(0); first+rest != "out\nbye\n" || follower.Wait() != nil {
		t.Errorf("the follower got %q and %q, and %v", first, rest, follower.ProcessState)
	}
	desk.zariba("pause", "box").exits(125).says("is not running")

	// All that reads the log says what it says on the node, without a hub.
	alone := node.with("ZARIBA_HUB=")
	for _, command := range [][]string{{"why", id}, {"report", id, "--format=json"}, {"policy", "learn", id}, {"policy", "test", desk.write("none.yaml", "version: 1\n"), "--replay", id}} {
		desk.zariba(command...).exits(0).prints(alone.zariba(command...).exits(0).stdout)
	}
	alone.logged(`approval.state == "approved" && approval.by.contains("desk")`)
	report, err := h.client.Cases.GetReport(t.Context(), &zaribav1.GetReportRequest{Sandbox: "box"})
	chain, chainErr := h.client.Cases.GetChain(t.Context(), &zaribav1.GetChainRequest{Sandbox: "box"})
	w.check(err, chainErr)
	for command, served := range map[string]string{"report": report.GetJson(), "why": chain.GetJson()} {
		var want, got any
		w.check(json.Unmarshal([]byte(alone.zariba(command, id, "--format=json").stdout), &want), json.Unmarshal([]byte(served), &got))
		if !reflect.DeepEqual(got, want) {
			t.Errorf("the hub's %s differs: %s", command, served)
		}
	}
	if _, err := h.client.Cases.GetChain(t.Context(), &zaribav1.GetChainRequest{Sandbox: id, Seq: 1 << 40}); connect.CodeOf(err) != connect.CodeFailedPrecondition {
		t.Errorf("got %v", err)
	}

	for _, command := range [][]string{{"diff"}, {"apply"}, {"profile"}, {"slim"}, {"output"}, {"capture", "-o=f"}} {
		desk.zariba(append(command, "box")...).exits(125).says(host, "run the command there")
	}
	node.zariba("profile", "box").exits(0).says("api.example.test")
	node.zariba("output", "box").exits(0).prints("out\nbye\n").says("from this machine's state folder")
	node.zariba("evidence", "box", "-o", "whole.tar").exits(0)
	node.hostSh("tar -tf whole.tar").says("/moments/1/cores/core.")

	desk.zariba("evidence", "box", "-o", "hub.tar").exits(0).says("missing policies, packets", "has ended, and its files are only on "+host)
	desk.zariba("verify", "hub.tar").exits(0).says("hub.tar is intact", "the hub's own", "missing policies", "sandbox "+id+" is intact")
	desk.write("hub.pub", desk.zariba("whoami", "--hub-key").exits(0).stdout)
	offline := desk.with("ZARIBA_HUB=")
	offline.zariba("verify", "hub.tar").exits(0).says("NOT PROVED")
	offline.zariba("verify", "hub.tar", "--key=hub.pub").exits(0).says("hub.tar is intact")
	offline.zariba("verify", "hub.tar", "--key", node.state+"/keys/log.pub").exits(1).says("not by the trusted key")
	offline.zariba("report", "hub.tar", "--key=hub.pub").exits(0).says("seen from afar")
	desk.write("changed.tar", strings.Replace(desk.read("hub.tar"), "seen from afar", "seen from Afar", 1))
	desk.zariba("verify", "changed.tar").exits(1).says("is not intact", "changed")
	desk.write("box", desk.read("hub.tar")) // a workload could leave such a file
	desk.zariba("verify", "box").exits(0).neverSays("bundle")

	desk.zariba("rm", "box", "--findings").exits(125).says("needs the role admin")
	w.zariba("rm", "box").exits(125).says("has findings")
	node.with("ZARIBA_TOKEN="+h.admin).zariba("rm", "box", "--findings").exits(0).prints(id + "\n")
	desk.zariba("why", id).exits(125).says("no sandbox")
	if exists(node.state+"/sandboxes/"+id) || exists(desk.state) {
		t.Error("the node has kept the sandbox, or the desk has a state folder")
	}
}

func TestHubChangesAPolicyFromAnotherMachine(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	h := w.hub()
	node, desk := h.machine("node", "operator"), h.machine("desk", "operator")
	n := node.internet()
	api := n.serve("api.example.test", nil)
	node.box(n.policy(""))
	const fetch = "curl -fsS https://api.example.test/x || exit 1"
	desk.exec(fetch).exits(1)
	api.untouched()
	desk.zariba("allow", "box", "not a host").exits(125).says("the old policy stays")
	desk.zariba("allow", "box", "api.example.test").exits(0)
	desk.exec(fetch).exits(0)
	api.got("GET /x")

	desk.zariba("policy", "set", "box", desk.write("bad.yaml", "version: 1\nnetwrk: {}\n")).exits(125).says("netwrk", "the old policy stays")
	desk.zariba("policy", "set", "box", desk.write("fixed.yaml", "version: 1\nprocesses: {deny: [nc]}\n")).exits(125).says("cannot change", "the old policy stays")
	desk.write("closed.yaml", "version: 1\nnetwork: {deny: [{host: api.example.test}]}\n")
	desk.zariba("policy", "set", "box", desk.write("new.yaml", "version: 1\nextends: [closed.yaml]\n")).exits(0).says("has the new policy")
	desk.check(os.Remove(desk.path("closed.yaml")))
	desk.exec(fetch).exits(1)
	api.got()
	node.logged(`verdict == "deny" && rule.contains("closed.yaml")`)
}

func TestHubKeepsSnapshotsAndFilesOfWhatItHosts(t *testing.T) {
	t.Parallel()
	h := newWorld(t).hub()
	node, desk := h.machine("node", "operator"), h.machine("desk", "operator")
	id := strings.TrimSpace(desk.zariba("create", "--", "sh", "-c", "echo hosted; sleep infinity").exits(0).stdout)
	desk.zariba("snapshot", id, "kept").exits(0).says("is saved as kept on the hub")
	node.zariba("snapshots").exits(0).says("kept", id)
	desk.zariba("stop", "--timeout=0", id).exits(0)
	desk.zariba("output", id).exits(0).prints("hosted\n")
	desk.zariba("evidence", id, "-o", "case.tar").exits(0).neverSays("its files are only on")
	desk.zariba("verify", "case.tar").exits(0).says("the one that the sandbox enrolled with")
	desk.zariba("snapshots", "rm", "kept").exits(0).prints("kept\n")
	desk.zariba("snapshots").exits(0).neverSays("kept")

	node.box()
	desk.zariba("snapshot", "box", "stays").exits(0).says("is saved as stays on ").neverSays("on the hub")
	desk.zariba("snapshots").exits(0).neverSays("stays")
	node.zariba("snapshots", "--local").exits(0).says("stays")
}

func TestHubVerifiesEachCopyOfALog(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	node, desk := h.machine("node", "operator"), h.machine("desk", "viewer")
	id := node.detach("--", "true")
	node.zariba("stop", id).exits(0)
	node.zariba("verify", id).exits(0).says("is intact\n", "has countersigned all", "this machine's matches the hub's receipt")
	desk.zariba("verify", id, "--key", node.state+"/keys/log.pub").exits(0)
	desk.zariba("verify", id, "--key", desk.write("hub.pub", desk.zariba("whoami", "--hub-key").stdout)).exits(1).says("not by the trusted key")

	own, hubs := node.state+"/sandboxes/"+id+"/log/events.zlog", h.home+"/hub/logs/"+id+".zlog"
	log := node.read(own)
	flipped := log[:len(log)-80] + string([]byte{log[len(log)-80] ^ 1}) + log[len(log)-79:]
	for content, problem := range map[string]string{log[:len(log)-1]: "cut short", "": "cut short", flipped: "was changed", log + "x": "bytes were added"} {
		node.write(own, content)
		node.zariba("verify", id).exits(1).says("the hub's copy is whole, but not this machine's", problem)
	}
	node.check(os.Remove(own))
	node.zariba("verify", id).exits(1).says("the file is missing")
	desk.zariba("verify", id).exits(0)

	w.write(hubs, flipped)
	desk.zariba("verify", id).exits(1).says("was changed")
	desk.zariba("report", id).exits(1).says("was changed")
	var report story.Report
	served, err := h.client.Cases.GetReport(t.Context(), &zaribav1.GetReportRequest{Sandbox: id})
	if w.check(err, json.Unmarshal([]byte(served.GetJson()), &report)); report.Integrity.State != story.Damaged {
		t.Errorf("%+v", report.Integrity)
	}
	w.write(hubs, log[:len(log)-1])
	desk.zariba("verify", id).exits(1).says("the hub's copy", "cut short")

	// The hub's machine has the folder of a sandbox that ran there.
	id = w.with("ZARIBA_HOME="+h.home).detach("--", "echo", "beside the hub")
	h.inState(id, "exited")
	node.zariba("output", id).exits(0).prints("beside the hub\n")
	node.zariba("evidence", id, "-o", "whole.tar").exits(0)
	node.zariba("verify", "whole.tar").exits(0).says("whole.tar is intact", "asked for by node, through the hub")
	node.hostSh("tar -xOf whole.tar " + id + "/output/stdout").prints("beside the hub\n")
	desk.zariba("output", id).exits(125).says("needs the role operator")
}

func TestHubThatFailsIsNeverPassedOver(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	h := w.hub()
	node, desk := h.machine("node", "operator"), h.machine("desk", "operator")
	n := node.internet()
	asked := n.serve("asked.example.test", nil)
	warden := node.command("run", "--name=box", n.policy("network: {ask: [{host: asked.example.test}]}"), "--",
		"sh", "-c", "curl -s https://asked.example.test/a; curl -s https://asked.example.test/b")
	node.check(warden.Start())
	q := desk.questions(1)[0]
	id, _, _ := strings.Cut(q.ID, "-")

	commands := [][]string{
		{"ls"}, {"stop", "box"}, {"rm", "box"}, {"exec", "box", "--", "true"}, {"cp", "box:a", "b"}, {"isolate", "--selector=a=b"}, {"approvals"}, {"approve", q.ID},
		{"why", "box"}, {"verify", "box"}, {"output", "box"}, {"capture", "box", "-o=f"}, {"evidence", "box", "-o=f"}, {"diff", "box"}, {"snapshots"}, {"whoami"},
	}
	for _, command := range commands {
		node.with("ZARIBA_TOKEN=").zariba(command...).exits(125).says("ZARIBA_TOKEN is not").prints("")
		node.with("ZARIBA_TOKEN=wrong").zariba(command...).exits(125).says("does not accept ZARIBA_TOKEN").prints("")
	}
	h.kill()
	for _, command := range commands {
		node.zariba(command...).exits(125).says("cannot be reached").prints("")
	}
	asked.untouched()
	node.with("ZARIBA_HUB=").zariba("ls").exits(0).says("running")

	h.start()
	desk.eventually("the question is listed again", func() bool { return strings.Contains(desk.zariba("approvals").stdout, q.ID) })
	desk.zariba("approve", q.ID).exits(0)
	desk.eventually("the next is asked", func() bool { return strings.Contains(desk.zariba("approvals").stdout, "example.test/b") })
	asked.got("GET /a")

	node.check(warden.Process.Signal(syscall.SIGKILL))
	_ = warden.Wait()
	desk.eventually("the hub has lost it", func() bool { return strings.Contains(desk.zariba("ls").stdout, "unreachable") })
	desk.zariba("approvals").exits(125).says("do not answer the hub", id)
	desk.zariba("verify", id).exits(0).says("as far as the hub has it", "may have later events")
	desk.zariba("evidence", id, "-o", "lost.tar").exits(125).says("was not halted", "missing the end of the log")
	desk.zariba("verify", "lost.tar").exits(0).says("lost.tar is intact", "the sandbox had not ended")
	desk.zariba("isolate", id).exits(125).says("is unreachable")
	w.zariba("rm", id).exits(125).says("--unreachable")
	w.zariba("rm", id, "--unreachable").exits(0)
	desk.zariba("approvals").exits(0).says("no question")
}

func TestHubTokensAndAuditOnTheCommandLine(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.zariba("whoami").exits(125).says("needs a hub")
	w.hub()
	made := w.zariba("token", "create", "alice", "--role=Admin", "--tenant=lab", "--expires=2d").exits(0).says("in tenant lab")
	secret := strings.TrimSpace(made.stdout)
	alice := w.with("ZARIBA_TOKEN=" + secret)
	alice.zariba("whoami").exits(0).says("alice", "lab", "admin\n").neverSays("never")
	w.zariba("whoami", "--format=json").exits(0).says(`"root":true`, `"lab"`)
	for args, problem := range map[string]string{
		"ci": "--role takes", "ci --role=sandbox": "--role takes", "ci --role=viewer --expires=0": "--expires takes", "ci --role=viewer --tenant=": "--tenant is empty",
		"alice --role=viewer": "alice", "ci --role=admin --root": "root", "ci --role=viewer --tenant=default": "only in the tenant lab",
	} {
		alice.zariba(append([]string{"token", "create"}, strings.Fields(args)...)...).exits(125).says(problem).prints("")
	}
	ci := w.with("ZARIBA_TOKEN=" + strings.TrimSpace(alice.zariba("token", "create", "ci", "--role=operator").exits(0).stdout))
	ci.zariba("ls").exits(0)
	ci.zariba("token", "ls").exits(125).says("needs the role admin")
	alice.zariba("token", "ls").exits(0).says("alice", "ci", "operator").neverSays(secret)
	w.zariba("token", "ls").exits(0).neverSays("alice")
	alice.zariba("token", "revoke", "nobody", "ci").exits(125).prints("ci\n").says("nobody")
	ci.zariba("ls").exits(125).says("does not accept ZARIBA_TOKEN")

	alice.zariba("audit").exits(0).says("AccessService/CreateToken", `"name":"ci"`).neverSays(secret)
	var last struct{ Actor, Action, Detail, Outcome string }
	w.check(json.Unmarshal([]byte(alice.zariba("audit", "--limit=1", "--format=json").exits(0).stdout), &last))
	if last.Actor != "alice" || last.Action != "AccessService/RevokeToken" || last.Detail != `{"name":"ci"}` || last.Outcome != "ok" {
		t.Errorf("%+v", last)
	}
	alice.zariba("audit", "--actor=ci", "--format=json").exits(0).prints("")
	alice.zariba("audit", "--since=2999-01-01", "--format=json").exits(0).prints("")
}
