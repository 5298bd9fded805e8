package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path"
	"strings"
	"syscall"
	"testing"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/story"
)

const (
	child     = "/.zariba/init run "
	delegates = "delegation: {depth: 2, children: 8}\n"
)

// of returns the events of a sandbox that match, and waits for one.
func (w *world) of(sandbox, where string) (events []event.Event) {
	w.Helper()
	w.eventually(sandbox+" logs "+where, func() bool {
		for line := range strings.Lines(w.zariba("events", sandbox, "--format=json", "--where", where).stdout) {
			var e event.Event
			w.check(json.Unmarshal([]byte(line), &e))
			events = append(events, e)
		}
		return len(events) > 0
	})
	return events
}

// servant has a parent start a child that stays, and is called name in full. What it returns runs a script there.
func (w *world) servant(parent func(string) string, name, flags string) (ask func(script string) string) {
	w.Helper()
	own := path.Base(name)
	parent(fmt.Sprintf("(%s-n --name %s %s -- sh -c ': > %[2]s.up; exec sleep infinity' >/dev/null 2>%[2]s.err &)", child, own, flags))
	w.eventually("the child "+name+" runs", func() bool {
		if text, _ := os.ReadFile(w.path(own + ".err")); len(text) > 0 {
			w.Fatal(string(text))
		}
		return exists(w.path(own + ".up"))
	})
	return func(script string) string {
		r := w.zariba("exec", name, "--", "sh", "-c", script)
		return r.stdout + r.stderr
	}
}

func (w *world) replies(ask func(string) string, script, want string) {
	w.Helper()
	if got := ask(script); got != want {
		w.Fatalf("%s: got %q, want %q", script, got, want)
	}
}

func TestAChildHasStreamsSignalsAndAStatus(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.sh(child+"-- touch made").exits(125).says("the policy does not let the sandbox have children", "start a child by init")
	if w.logged(`kind == "child.request" && verdict == "deny" && rule == "default" && child.command[0] == "touch"`); exists(w.path("made")) {
		t.Error("the child has run")
	}

	ask := w.converse(w.policy("delegation: {children: 2, total: 11}"), "--name=p")
	w.replies(ask, `echo in | `+child+`--env A='b c' -- sh -c 'cat; echo "$A" "$1" >&2; touch made; exit 7' - "$(printf 'é &%%+;\377')" 2>err; echo $?; cat err; ls made`, "in\n7\nb c é &%+;\xff\nmade\n")
	w.replies(ask, `head -c 3000000 /dev/urandom > big; `+child+`cat < big | cmp - big && echo same`, "same\n")
	w.answers(ask, child+`-n -- nothing; echo $?`, "nothing: not found in the sandbox\n127\n")
	w.answers(ask, child+`-n --timeout 100ms -- sleep 60; echo $?`, "124\n")
	w.answers(ask, child+`-n -- `+child+`true; echo $?`, "delegation.depth allows no generation below this sandbox\n125\n")
	// The signal is behind more input than the child ever reads.
	w.replies(ask, child+`-- sh -c 'trap "echo caught; exit 9" TERM; touch up; while :; do sleep 0.05; done' < big & until [ -e up ]; do sleep 0.02; done; kill $!; wait $!; echo $?`, "caught\n9\n")
	w.answers(ask, `curl -s -d arg=sh -d arg=-c --data-urlencode 'arg=cat; exit 3' -d stdin=hello -d name=curled http://198.18.0.1:7700/v1/children`,
		`"name":"p/curled"}`+"\n"+`{"stdout":"hello"}`+"\n"+`{"end":"exited","status":3}`+"\n")

	w.servant(ask, "p/a", "")
	w.answers(ask, child+`-n --name a true`, "the name p/a is in use")
	w.servant(ask, "p/b", "")
	w.answers(ask, child+`-n true`, "delegation.children allows at once: 2")
	w.zariba("snapshot", "p", "s").exits(125).says("has children running")
	w.zariba("snapshot", "p/a", "s").exits(125).says("a child cannot run without its parent")
	for _, name := range []string{"a", "b"} {
		id := w.of("p/"+name, `kind == "sandbox.start"`)[0].Sandbox
		w.replies(ask, `curl -s -w '%{http_code}' -d signal=KILL http://198.18.0.1:7700/v1/children/`+id+`/signal`, "204")
		w.of("p", `kind == "child.end" && child.sandbox == "`+id+`" && child.status == 137 && child.end == "stopped"`)
	}
	w.answers(ask, child+`-n echo last; `+child+`-n true`, "last\nzariba: no child: the family has had all the children that delegation.total allows: 11")
	w.zariba("snapshot", "p", "s").exits(0)
	w.zariba("ls").says("p/1", "p/curled")
	w.zariba("report", "p").exits(0).says("Children", "p/curled", "exited status=3")
}

func TestAChildIsRefusedWhatItsParentLacks(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	echo := func(rw http.ResponseWriter, r *http.Request) { fmt.Fprint(rw, r.Header.Get("Key")) }
	api, other, closed := n.serve("api.example.test", echo), n.serve("other.example.test", nil), n.serve("closed.example.test", nil)
	w.write(w.dir+"/corpus/book", "book\n")
	w.write(w.dir+"/private/diary", classified)
	w.write("out/.keep", "")
	w.write("locked/key", classified)
	w.check(os.Link(w.path("locked/key"), w.path("out/alias")))
	w.env = append(w.env, "HOST_ONLY="+classified)
	ask := w.converse("--name=p", n.policy(delegates+`
files: {read: [../corpus], deny: [locked]}
processes: {deny: [id]}
secrets: {KEY: {from: "cmd:echo once >> `+w.dir+`/runs; echo real-value-1234", refresh: never, hosts: [api.example.test]}}
network: {allow: [{host: api.example.test, methods: [GET]}, {host: other.example.test, rate: 2/h}]}`))
	ask("ln -s ../private link; ln -s ../corpus shelf")
	with := func(yaml string) string { return "--policy " + w.write("child.yaml", "version: 1\n"+yaml+"\n") }

	for _, c := range [][2]string{
		{"--allow closed.example.test", "the parent lacks closed.example.test"},
		{"--allow api.example.test:8443", "no rule allows port 8443"},
		{"--allow '*.example.test'", "the parent lacks *.example.test"},
		{"--secret HOST_ONLY@api.example.test", "the parent has no secret HOST_ONLY"},
		{"--secret NO_SUCH@api.example.test", "the parent has no secret NO_SUCH"},
		{"--secret KEY@other.example.test", "the parent's secret KEY is not for other.example.test"},
		{"network: {allow: [{host: api.example.test, methods: [POST]}]}", "no rule allows the method POST"},
		{"network: {allow: [{host: api.example.test, port: 443, protocol: tcp}]}", "no rule allows it over that protocol"},
		{"network: {hosts: {api.example.test: 127.0.0.1}}", `cannot have "hosts"`},
		{"files: {read: [../private]}", "the parent has no share with " + w.dir + "/private"},
		{"files: {read: [../absent]}", "the parent has no share with " + w.dir + "/absent"},
		{"files: {read: [locked/key]}", "the parent has no share with " + w.path("locked/key")},
		{"files: {read: [link/diary]}", "leads through a symlink"},
		{"files: {read: [link/absent]}", "leads through a symlink"},
		{"files: {workspace: read, write: [shelf]}", "leads through a symlink"},
		{"files: {write: [../corpus]}", "the parent may not write to " + w.dir + "/corpus"},
		{"files: {except: [.env]}", `cannot have "except"`},
		{"env: [HOST_ONLY]", "the parent does not get the host's variable HOST_ONLY"},
		{`secrets: {KEY: {from: "cmd:touch made", hosts: [api.example.test]}}`, `cannot have "from"`},
		{"extends: [../policy.yaml]", `cannot have "extends"`},
	} {
		flags := c[0]
		if flags[0] != '-' {
			flags = with(flags)
		}
		w.answers(ask, child+"-n "+flags+" -- touch made || echo status $?", c[1])
	}
	w.eventually("each refusal is logged", func() bool {
		return len(w.of("p", `kind == "child.request" && verdict == "deny" && rule.startsWith("delegation:") && process.name == "init"`)) == 20
	})
	if w.of("p", `verdict == "deny" && "closed.example.test" in child.hosts && reason.contains("lacks closed.example.test")`); exists(w.path("made")) {
		t.Fatal("a child has run")
	}

	// The parent's placeholder is of no use to a child that has not been lent the secret.
	const fetch = `curl -s -H "Key: $KEY" https://api.example.test/`
	placeholder := ask(`printf %s $KEY`)
	w.replies(ask, child+"-n --secret KEY@api.example.test -- sh -c '"+fetch+"; curl -sf -X POST https://api.example.test/ || curl -sf https://other.example.test/ || echo closed'", placeholder+"closed\n")
	w.replies(ask, child+"-n --allow api.example.test -- sh -c 'echo -$KEY-; KEY=$0; "+fetch+"' $KEY", "--\n"+placeholder)
	if got := api.got("GET /", "GET /"); got[0].Header.Get("Key") != "real-value-1234" || got[1].Header.Get("Key") != placeholder || w.read(w.dir+"/runs") != "once\n" {
		t.Errorf("the keys are %q and %q, after these runs of the command: %q", got[0].Header.Get("Key"), got[1].Header.Get("Key"), w.read(w.dir+"/runs"))
	}
	other.untouched()

	w.replies(ask, "curl -sf https://other.example.test/1; "+child+"-n --inherit -- sh -c 'curl -sf https://other.example.test/[2-3] https://closed.example.test/; cat ../corpus/book'", "GET /1\nGET /2\nbook\n")
	other.got("GET /1", "GET /2")
	closed.untouched()
	const probe = ` -- sh -c 'for a in "cat ../corpus/book" "touch top" "touch out/new" "cat out/alias" "cat locked/key" id uname; do $a >/dev/null 2>&1 && echo $a; done'`
	w.replies(ask, child+"-n"+probe, "touch top\ntouch out/new\nuname\n")
	w.replies(ask, child+"-n "+with("files: {workspace: read, read: [../corpus], write: [out]}\nprocesses: {deny: [uname]}")+probe, "cat ../corpus/book\ntouch out/new\n")
	w.replies(ask, child+"-n "+with("files: {workspace: none}")+" -- sh -c 'ls "+w.workspace+" 2>/dev/null || [ $PWD = $HOME ] && echo home'", "home\n")
}

func TestAPlantedProgramIsNotAllowedInAChild(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write("bin/.keep", "")
	policy := w.policy(delegates + "env: ['PATH=" + w.path("bin") + ":/usr/bin:/bin']\nprocesses: {allow: [sh, cp, ln, uname, tool, other, /.zariba/init]}")
	w.sh(`cp /usr/bin/id bin/tool; ln -s /usr/bin/whoami bin/other; `+child+`-n -- sh -c 'for p in tool other whoami uname; do $p >/dev/null 2>&1 && echo $p; done'`, policy).exits(0).prints("uname\n")
	w.logged(`verdict == "deny" && rule == "processes.allow" && process.exe.endsWith("/bin/tool")`)
}

func TestSensitiveDataDoesNotLeaveThroughAFamily(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api, model := n.serve("api.example.test", nil), n.serve("model.example.test", nil)
	w.write("customers/list", classified)
	parent := w.converse("--name=p", n.policy(delegates+sensitivePolicy))
	early := w.servant(parent, "p/early", "--inherit")
	sibling := w.servant(parent, "p/sibling", "")
	const send = `curl -sf -o /dev/null --data-binary @%s https://api.example.test/ && echo sent`
	w.write("plain", "harmless")

	for _, route := range []struct {
		name string
		leak func(file string) string
	}{
		{"an argument", func(file string) string {
			return parent(child + `-n --inherit -- curl -sf -o /dev/null -d "$(cat ` + file + `)" https://api.example.test/ && echo sent`)
		}},
		{"input after the start", func(file string) string {
			return parent(`rm -f up; (until [ -e up ]; do sleep 0.02; done; cat ` + file + `) | ` + child + `--allow api.example.test -- sh -c 'touch up; ` + fmt.Sprintf(send, "-") + `'`)
		}},
		{"the parent's copy", func(file string) string { return parent("cp "+file+" copy") + early(fmt.Sprintf(send, "copy")) }},
		{"a child's copy", func(file string) string { return sibling("cp "+file+" copy") + parent(fmt.Sprintf(send, "copy")) }},
		{"a sibling's copy", func(file string) string { return sibling("cp "+file+" copy") + early(fmt.Sprintf(send, "copy")) }},
		{"a grandchild's output", func(file string) string {
			return parent(child + "-n -- " + child + "-n -- cat " + file + " | " + fmt.Sprintf(send, "-"))
		}},
	} {
		if got := route.leak("plain"); got != "sent\n" || api.take()[0].body != "harmless" {
			t.Fatalf("%s, with a plain file: %q", route.name, got)
		}
		if got := route.leak("customers/list"); got != "" || len(api.take()) > 0 {
			t.Fatalf("%s has let the data out: %q", route.name, got)
		}
		w.replies(early, fetchBoth, "model\n")
		model.got("GET /")
		w.zariba("release", "--sensitive", "p").exits(0)
	}
	w.of("p/early", `verdict == "deny" && rule == "files.sensitive" && reason.contains("its parent")`)
	w.of("p", `policy.restrict == "sensitive" && policy.by.startsWith("child ")`)

	// A child that stands in a folder must not come by a sensitive file under the folder's old name.
	got := parent("mkdir d; (until [ -e in ]; do sleep 0.02; done; mv d customers/d && mv customers/list customers/d/; echo) | " +
		child + "--inherit -- sh -c 'cd d; touch ../in; read moved; echo moved; cp list /tmp/copy && " + fmt.Sprintf(send, "/tmp/copy") + "'")
	if !strings.Contains(got, "moved") || strings.Contains(got, "sent") || len(api.take()) > 0 {
		t.Errorf("the old name has let the data out: %q", got)
	}
	parent("cat customers/d/list")
	w.zariba("release", "--sensitive", "p/early").exits(125).says("whole family")
	w.answers(parent, child+"-n --allow api.example.test true", "only trusted rules are open")
}

func TestAFamilyIsTightenedTogetherAndEndsTogether(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	api, model := n.serve("api.example.test", nil), n.serve("model.example.test", nil)
	rules := w.ruleFile(w.dir+"/rules.yaml", `rules: [{id: trip, severity: high, message: tripped, when: 'task == "user" && kind == "file.create" && file.path.endsWith("/trip")'}]`) + "respond: {high: isolate}\n" +
		"rego: [" + w.write(w.dir+"/r.rego", `package zariba
deny contains "no perl" if input.child.command[0] == "perl"
deny contains "not in this task" if { input.task == "user"; input.http.path == "/deploy" }`) + "]\n" + delegates
	both := rules + `network: {allow: [{host: api.example.test}, {host: model.example.test}]}`
	id := w.detach("--name=box", "--task=user", "--trace-id=t1", n.policy(both), "--", "sleep", "infinity")
	parent := func(script string) string { r := w.exec(script); return r.stdout + r.stderr }
	mid := w.servant(parent, "box/mid", "--inherit --task=own")
	low := w.servant(mid, "box/mid/low", "--inherit")
	w.replies(low, fetchBoth+"; curl -sf https://api.example.test/deploy", "api\nmodel\n")
	w.answers(mid, child+"-n perl", "no perl")

	denial := w.of("box/mid/low", `verdict == "deny" && http.path == "/deploy" && task == "own" && trace_id == "t1"`)[0]
	w.of("box", `kind == "child.start"`)
	w.of("box/mid", `kind == "child.start"`)
	var c *story.Chain
	w.check(json.Unmarshal([]byte(w.zariba("why", "box/mid/low", fmt.Sprint(denial.Seq), "--format=json").exits(0).stdout), &c))
	if c.Parent == nil || c.Parent.Parent == nil || c.Parent.Parent.Sandbox != id || !strings.HasPrefix(outline(c.Parent.Parent), "child.request < init < sh") {
		t.Fatal(w.zariba("why", "box/mid/low", fmt.Sprint(denial.Seq)))
	}

	n.policy(rules + `network: {allow: [{host: model.example.test}]}`)
	w.zariba("policy", "set", "box", w.dir+"/policy.yaml").exits(0)
	w.replies(low, fetchBoth, "model\n")
	w.zariba("allow", "box/mid", "api.example.test").exits(125).says("follows that", id)
	w.zariba("isolate", "box").exits(0)
	w.zariba("release", "box/mid/low")
	w.replies(low, fetchBoth, "")
	w.answers(parent, child+"-n true", "the sandbox is isolated")
	w.zariba("release", "box").exits(0)
	w.replies(low, fetchBoth, "model\n")

	// A finding in a grandchild costs the whole family its network, and its next child.
	w.replies(low, "touch trip; "+fetchBoth, "")
	w.replies(parent, fetchBoth, "")
	w.answers(parent, child+"-n true", "after the response isolate in its child "+denial.Sandbox)
	api.got("GET /")
	model.got("GET /", "GET /", "GET /")
	w.zariba("release", "box").exits(0)

	low("(" + ticking + ") >/dev/null 2>&1 &")
	for _, halt := range []func(){
		func() { w.zariba("pause", "box").exits(0) },
		func() {
			_, err := client.Local(w.state+"/sandboxes/"+id).Isolate(w.Context(), &zaribav1.IsolateRequest{Freeze: true})
			w.check(err)
		},
	} {
		w.ticksOn()
		halt()
		w.standsStill()
		w.zariba("resume", "box").exits(0)
	}
	w.ticksOn()
	w.check(syscall.Kill(w.wardenIn(w.state+"/sandboxes/"+id), syscall.SIGKILL))
	w.of("box/mid/low", `run.end == "parent-ended"`)
	w.standsStill()
	w.zariba("verify", "box/mid/low").says("warden")
}

func TestAChildEndsWithItsParentAndDrawsOnItsBudget(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.write("half", strings.Repeat("x", 60_000))
	const send = `curl -sf -o /dev/null --data-binary @half http://api.example.test/ && echo sent`
	w.sh(fmt.Sprintf(`%s-n --inherit -- sh -c '%s'; %[1]s-n --inherit -- sh -c '%[2]s'; %[1]s-n --name left -- sh -c 'touch up; sleep 600' & until [ -e up ]; do sleep 0.02; done`, child, send),
		"--name=p", n.policy(delegates+"limits: {egress: 100kB}\nnetwork: {allow: [{host: api.example.test}]}")).exits(0).prints("sent\n").says("children  3: ", "parent-ended with status 137")
	whole := 0
	for _, r := range api.take() {
		whole += len(r.body) / 60_000
	}
	if w.of("p/left", `run.end == "parent-ended" && run.status == 137`); whole != 1 {
		t.Errorf("%d bodies have arrived", whole)
	}
	w.zariba("verify", "p/left").exits(0)

	// With an image, and with the workspace under review.
	image := "--image=" + w.layoutOf(w.imageOf(object{"User": "app"}, w.baseLayer()))
	w.write("r.yaml", "version: 1\nfiles: {workspace: read}\n")
	w.write("w.yaml", "version: 1\nfiles: {workspace: write}\n")
	w.sh(fmt.Sprintf(`%s-n -- sh -c 'id -un; cat $0/up || echo none' $PWD; %[1]s-n --policy r.yaml -- sh -c 'ls up; mkdir new || echo read-only'; %[1]s-n --policy w.yaml ls`, child),
		image, w.policy(delegates+"files: {workspace: review}")).exits(125).prints("app\nnone\nup\nread-only\n").says("the child has no workspace", "a child cannot write there")
}

func TestTheChildOfAMemberHasNoPeersAndAnswersToItsGroup(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	n.serve("model.example.test", nil)
	rego := w.write(w.dir+"/r.rego", "package zariba\nask contains \"all rights\" if input.child.inherit")
	n.policy(delegates + "rego: [" + rego + "]\nrespond: {medium: block}\nnetwork: {allow: [{host: '*.example.test'}]}")
	w.zariba("group", "up", "--name=g", w.write(w.dir+"/compose.yaml", `
services:
  agent: {command: [sleep, infinity], x-zariba: {extends: [policy.yaml]}}
  web: {command: [sleep, infinity]}
x-zariba: {budget: {sandboxes: 3}}`)).exits(0)
	t.Cleanup(func() { w.zariba("group", "down", "g") })
	in := func(name, script string) result { return w.zariba("exec", name, "--", "sh", "-c", script) }
	in("g/agent", "("+child+"-n --inherit --name kid sleep infinity >/dev/null 2>&1 &)").exits(0)
	w.zariba("approve", w.questions(1)[0].ID).exits(0).says("a child sandbox, with all that its parent has")
	w.of("g/agent/kid", `kind == "process.exec"`)
	in("g/agent", "getent hosts web").exits(0)
	in("g/agent/kid", "getent hosts web || hostname; "+fetchBoth).prints("zariba\napi\nmodel\n")
	in("g/agent", child+"-n true").says("budget-sandboxes")

	w.zariba("finding", "g/agent/kid", "--rule=judge", "--severity=medium", "--host=api.example.test", "--message=bad").exits(0)
	in("g/agent", fetchBoth).prints("model\n")
	api.got("GET /")
	w.zariba("group", "down", "g").exits(0)
	w.zariba("ls").neverSays("running")
}

func TestHubEnrolsChildrenUnderTheirParent(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n, h := w.internet(), w.hub()
	api := n.serve("api.example.test", nil)
	n.serve("model.example.test", nil)
	w.pushPolicy("organisation", "delegation: {depth: 1}").exits(0)
	w.zariba("quota", "set", "--sandboxes=2").exits(0)

	box := w.create(h.client, &wish{Name: "hosted", Labels: map[string]string{"team": "a"}, Session: "s1", Policy: "version: 1\n" + delegates})
	w.in(box, child+"-n --name=kid -- sh -c 'echo $PWD; "+child+"true'").exits(125).prints("/workspace\n").says("delegation.depth allows no generation")
	parent, kid := h.inState("hosted", "running"), h.inState("hosted/kid", "exited")
	if kid.GetChildOf() != parent.GetId() || !kid.GetHosted() || kid.GetLabels()["team"] != "a" ||
		kid.GetIdentity().GetOwner() != parent.GetIdentity().GetOwner() || kid.GetIdentity().GetSession() != "s1" {
		t.Errorf("%v under %v", kid, parent)
	}
	w.of("hosted", `kind == "child.end"`)
	w.zariba("why", "hosted/kid").exits(0).says("is a child of "+parent.GetId(), "child.request")
	if chain, err := h.client.Cases.GetChain(w.Context(), &zaribav1.GetChainRequest{Sandbox: "hosted/kid"}); !strings.Contains(chain.GetJson(), `"sandbox":"`+parent.GetId()) {
		t.Error(chain, err)
	}
	w.zariba("stop", "hosted").exits(0)

	ask := w.converse("--name=p", n.policy(delegates+`network: {allow: [{host: "*.example.test"}]}`))
	one := w.servant(ask, "p/one", "--inherit")
	w.answers(ask, child+"-n true", "the hub's quota has no room")
	w.replies(one, fetchBoth, "api\nmodel\n")
	w.zariba("block", "api.example.test").exits(0)
	w.replies(one, fetchBoth, "model\n")
	w.pushPolicy("organisation", "network: {deny: [{host: model.example.test}]}\nceiling: {locked: [delegation]}").exits(0)
	w.replies(one, fetchBoth, "")
	w.answers(ask, child+"-n true", "does not let the sandbox have children")
	api.got("GET /")
}
