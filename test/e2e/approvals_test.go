package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/godbus/dbus/v5"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

type question struct{ ID, What, Detail, Rule string }

// questions waits until exactly so many are waiting.
func (w *world) questions(count int) (waiting []question) {
	w.Helper()
	w.eventually(fmt.Sprint(count, " questions wait"), func() bool {
		waiting = nil
		for line := range strings.Lines(w.zariba("approvals", "--format=json").exits(0).stdout) {
			var q question
			w.check(json.Unmarshal([]byte(line), &q))
			waiting = append(waiting, q)
		}
		return len(waiting) == count
	})
	return waiting
}

func TestAskHoldsTheVeryRequest(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api, other := n.serve("api.example.test", nil), n.serve("other.example.test", nil)
		ask := w.converse(n.policy(`network: {ask: [{host: "*.example.test"}], deny: [{paths: [/never]}]}`))
		start := func(args string) { ask("curl -s " + args + " > reply & true") }
		reply := func(want string) {
			w.Helper()
			if got := ask("wait; cat reply"); !strings.Contains(got, want) {
				w.Fatalf("got %q, want %q", got, want)
			}
		}

		start("-d the-body 'https://api.example.test/once?x=1'")
		q := w.questions(1)[0]
		if q.What != "POST https://api.example.test/once" || q.Detail != "x=1" || q.Rule != "network.ask[0]" {
			w.Errorf("%+v", q)
		}
		w.zariba("approvals", "last").says(q.ID, "curl -s -d the-body")
		api.untouched()
		w.zariba("approve", q.ID).exits(0)
		if reply("POST /once"); api.got("POST /once")[0].body != "the-body" {
			w.Error("the body is lost")
		}
		w.zariba("approve", q.ID).exits(125).says("not waiting")
		answer := w.logged(fmt.Sprintf(`approval.state == "approved" && approval.by.startsWith("uid %d,")`, w.uid)).Approval
		w.logged(fmt.Sprintf(`seq == %d && verdict == "ask" && http.path == "/once"`, answer.Cause))

		start("https://api.example.test/once") // once means once
		w.zariba("reject", w.questions(1)[0].ID).exits(0)
		reply("a person rejected it")
		api.got()

		start("-Z --parallel-immediate https://api.example.test/same https://api.example.test/same")
		w.zariba("approve", "--for-run", w.questions(2)[1].ID).exits(0).says("2 waiting")
		reply("GET /same")
		start("https://api.example.test/later https://api.example.test/never")
		reply("network.deny[0]")
		api.got("GET /same", "GET /same", "GET /later")

		start("https://other.example.test/")
		w.questions(1)
		w.zariba("isolate", "last").exits(0)
		w.questions(0)
		w.logged(`approval.state == "withdrawn"`)
		other.untouched()
	})
}

func TestAskBeatsAllowAndATimeoutDenies(t *testing.T) {
	w := newWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	r := w.sh(`u=https://api.example.test; curl -s --path-as-is $u/open $u/admin/x $u/open/../admin/x $u/%61dmin/x
		curl -s -H 'X-HTTP-Method-Override: DELETE' $u/open`, n.policy(`
approvals: {timeout: 100ms}
network:
  allow: [{host: api.example.test}]
  ask: [{host: api.example.test, paths: ["/admin/**"]}, {host: api.example.test, methods: [DELETE]}]`)).exits(0).says("expired ×4", "zariba approve ")
	if strings.Count(r.stdout, "nobody answered within 100ms") != 4 {
		t.Error(r)
	}
	api.got("GET /open")
}

func TestAskHoldsAFlow(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("socat")
	n := w.internet()
	far := n.serveTally("far.example.test")
	ask := w.converse(n.policy("network: {ask: [{host: far.example.test, port: 7000, protocol: tcp}, {host: far.example.test, port: 7000, protocol: udp}]}"))
	for i, protocol := range []string{"tcp", "udp"} {
		for _, answer := range []string{"reject", "approve"} {
			ask("echo clean | socat -t 30 - " + protocol + ":far.example.test:7000,readbytes=6 > reply 2>/dev/null & true")
			q := w.questions(1)[0]
			if q.What != protocol+" to far.example.test:7000" || far.clean.Load() != int64(i) {
				t.Fatalf("%+v, and the mock has had %d", q, far.clean.Load())
			}
			w.zariba(answer, q.ID).exits(0)
			if reply := ask("wait; cat reply"); (reply == "clean\n") != (answer == "approve") {
				t.Fatalf("%s after %s: %q", protocol, answer, reply)
			}
		}
	}
	ask("echo clean | socat - tcp:far.example.test:7000 2>/dev/null & true")
	w.questions(1)
	w.zariba("isolate", "last").exits(0)
	w.questions(0)
	ask("wait")
	w.zariba("stop", "--timeout=0", "last").exits(0)
	w.logged(`kind == "net.connect" && net.protocol == "tcp" && rule == "response:isolate"`)
	if denials := w.events(`kind == "net.connect" && verdict == "deny" && reason.contains("rejected")`); len(denials) != 2 {
		t.Errorf("%+v", denials)
	}
}

func TestTheWorkloadCanNeitherAnswerNorFlood(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.state = w.workspace + "/state" // the worst place for it
	w.env = append(w.env, "ZARIBA_HOME="+w.state)
	w.hostSh("cp " + bin + "/zariba .")
	ask := w.converse(n.policy("network: {ask: [{host: api.example.test}]}"))
	ask("curl -s -Z --parallel-max 50 --parallel-immediate 'https://api.example.test/[1-50]' > replies 2>/dev/null & true")
	id := w.questions(32)[0].ID
	w.eventually("the others are refused", func() bool { return len(w.events(`verdict == "deny" && rule == "approvals:limit"`)) == 18 })
	socket := "state/sandboxes/" + id[:strings.Index(id, "-")] + "/warden.sock"
	call := fmt.Sprintf(`curl -sf --unix-socket %s --json '{"id": %q, "approve": true}' http://w/zariba.v1.WardenService/AnswerApproval`, socket, id)
	if reply := ask("(ZARIBA_HOME=$PWD/state ./zariba approve " + id + " || " + call + ") >/dev/null 2>&1 || echo refused"); reply != "refused\n" {
		t.Errorf("%q", reply)
	}
	w.questions(32)
	api.untouched()
	w.hostSh(call)
	w.zariba("reject", "--for-run", w.questions(31)[0].ID).exits(0).says("31 waiting")
	if ask("wait"); len(api.take()) != 1 {
		t.Error("not just the approved request arrived")
	}
}

const askAPI = "network: {ask: [{host: api.example.test}]}"

func TestAQuestionIsNoticedBehindAFullScreenProgram(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	n.serve("api.example.test", nil)
	s := w.newScreen().start(w.command("run", n.policy(askAPI), "--", "sh", "-c", "stty raw -echo; sleep 0.2; echo ready; curl -s https://api.example.test/"))
	s.shows("ready", "\a", "\x1b]9;Zariba: a question waits", "GET https://api.example.test/\a")
	w.zariba("approve", w.questions(1)[0].ID).exits(0)
	s.shows("GET /").exits(0)
}

type notifications chan string

func (n notifications) Notify(_ string, _ uint32, _, title, body string, _ []string, _ map[string]dbus.Variant, _ int32) (uint32, *dbus.Error) {
	n <- title + "\n" + body
	return 1, nil
}

func TestAQuestionReachesTheDesktop(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	n.serve("api.example.test", nil)
	daemon := w.host(testneed.Program(t, "dbus-daemon"), "--session", "--nofork", "--print-address", "--address=unix:path="+w.dir+"/bus")
	out, err := daemon.StdoutPipe()
	w.check(err, daemon.Start())
	t.Cleanup(func() { _ = daemon.Process.Kill(); _ = daemon.Wait() })
	address, err := bufio.NewReader(out).ReadString('\n')
	w.check(err)
	bus, err := dbus.Connect(strings.TrimSpace(address))
	w.check(err)
	defer bus.Close()
	shown := make(notifications, 8)
	_, err = bus.RequestName("org.freedesktop.Notifications", 0)
	w.check(err, bus.Export(shown, "/org/freedesktop/Notifications", "org.freedesktop.Notifications"))

	w.env = append(w.env, "DBUS_SESSION_BUS_ADDRESS="+strings.TrimSpace(address))
	w.detach(n.policy(askAPI), "--", "curl", "-s", "https://api.example.test/<b>")
	select {
	case text := <-shown:
		if !strings.Contains(text, "/&lt;b&gt;") || !strings.Contains(text, "zariba approve "+w.questions(1)[0].ID) {
			t.Errorf("%q", text)
		}
	case <-time.After(time.Minute):
		t.Error("the desktop was not told")
	}
}

func TestAnApprovalDoesNotAnswerALaterQuestion(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.write("a.phi", classified)
	rego := w.write(w.dir+"/rules.rego", "package zariba\nask contains \"it has read a record\" if input.sensitive\n")
	ask := w.converse(n.policy("rego: [" + rego + "]\nfiles: {sensitive: ['*.phi']}\nnetwork: {ask: [{host: api.example.test, trusted: true}]}"))
	ask("curl -s https://api.example.test/ > reply & true")
	first := w.questions(1)[0]
	ask("cat a.phi")
	w.zariba("approve", first.ID).exits(0)
	second := w.questions(1)[0]
	if api.untouched(); second.Rule != "rego" {
		t.Errorf("%+v", second)
	}
	w.zariba("approve", second.ID).exits(0)
	ask("wait")
	api.got("GET /")
}
