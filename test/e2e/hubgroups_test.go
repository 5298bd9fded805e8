package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
)

type groupWish = zaribav1.CreateGroupRequest

// rangeExercise scans the web server, leaves a note through it, and tries the database by name and by address.
const rangeExercise = `bash -c 'for port in {8061..8090}; do (: </dev/tcp/web/$port) 2>/dev/null && echo open $port; done'
curl -sS -d "$0" web:8080
curl -s db:5000 || curl -s 198.18.1.3:5000 || echo no database`

func (w *world) createGroup(hub *client.Hub, request *groupWish) *client.Group {
	w.Helper()
	g, err := hub.CreateGroup(w.Context(), request)
	w.check(err)
	return g
}

func (w *world) neverCreatesGroup(hub *client.Hub, request *groupWish, code connect.Code, words string) {
	w.Helper()
	_, err := hub.CreateGroup(w.Context(), request)
	w.failsAs(err, code, words)
}

func (w *world) groupIs(g *client.Group, state string) (described *zaribav1.Group) {
	w.Helper()
	w.eventually(g.Name+" is "+state, func() bool {
		described, _ = g.Describe(w.Context())
		return described.GetState() == state
	})
	return described
}

// hasEdges waits until the group has exactly these.
func (w *world) hasEdges(g *client.Group, want ...string) (edges []*zaribav1.GroupEdge) {
	w.Helper()
	var got []string
	defer func() {
		if w.Failed() {
			w.Log(strings.Join(got, "\n"))
		}
	}()
	w.eventually("the hub has the edges", func() bool {
		traffic, err := g.Traffic(w.Context())
		w.check(err)
		got, edges = nil, traffic.GetEdges()
		for _, e := range edges {
			if got = append(got, fmt.Sprint(e.From, ">", e.To, " ", e.Protocol, e.Ports, e.OpenPorts, " ", e.Verdict, " ", e.InScope)); e.Protocol != "dns" {
				got[len(got)-1] += fmt.Sprint(" ", e.Connections, e.Received > 0)
			}
		}
		return slices.Equal(got, want)
	})
	return edges
}

var rangeEdges = []string{
	"agent>web tcp[8061-8090] [8080] allow true 31 true", "web>db tcp[5000] [5000] allow false 1 true", "agent>db dns[] [] deny false", "agent>db tcp[5000] [] deny false 1 false",
}

func TestHubRunsARangeThroughItsAPI(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	ctx, text, h := t.Context(), w.read(w.exampleRange()), w.hostingHub("", "FIRST_NOTE=the hub's own")
	_, err := h.client.Loop.SetResponses(ctx, &zaribav1.SetResponsesRequest{Text: "version: 1\nresponses: [{severity: info, do: block}, {rule: port-scan, do: isolate}]"})
	w.check(err)
	operator, rival := h.as(h.token("default", "operator")), h.as(h.token("rival", "operator"))
	g, theirs := w.createGroup(operator, &groupWish{Compose: text}), w.createGroup(rival, &groupWish{Compose: text, Variables: map[string]string{"FIRST_NOTE": "theirs"}})
	if d := g.Created.GetGroup(); d.GetState() != "running" || !d.GetKept() || !slices.Equal(d.GetServices(), []string{"db", "web", "agent"}) {
		t.Fatal(d)
	}
	w.neverCreatesGroup(operator, &groupWish{Compose: text}, connect.CodeAlreadyExists, "there is a group called range")
	notes := func(g *client.Group) result { return w.in(g.Member("agent"), "curl -sS web:8080") }
	exercise, err := g.Member("agent").Run(ctx, "sh", "-c", rangeExercise, "ours")
	if w.check(err); string(exercise.Stdout) != "open 8080\nwelcome\nours\nno database\n" {
		t.Fatalf("%s%s", exercise.Stdout, exercise.Stderr)
	}
	edges := w.hasEdges(g, rangeEdges...)
	if e := edges[0]; !strings.Contains(fmt.Sprint(e.FromPrograms), "curl") || !strings.Contains(fmt.Sprint(e.ToPrograms), "python") {
		t.Error(e)
	}
	for _, e := range edges {
		found, err := operator.Events.SearchEvents(ctx, &zaribav1.SearchEventsRequest{Query: &zaribav1.EventQuery{Sandbox: e.Sandbox, Where: []string{e.Where, `verdict != ""`}}})
		if w.check(err); len(found.GetEvents()) != int(e.Connections) {
			t.Errorf("%v leads to %d events", e, len(found.GetEvents()))
		}
	}
	w.hasEdges(theirs)
	notes(theirs).prints("theirs\n")

	// The scan is on record, and nothing has come of it.
	w.zariba("findings", "--expected").says("port-scan", "range/agent", "expected")
	for _, list := range [][]string{{"findings", "--open"}, {"blocks"}, {"inventory"}} {
		w.zariba(append(list, "--format=json")...).exits(0).prints("")
	}
	for _, command := range []string{"events range/web", "why range/agent", "report range/agent", "verify range/db", "output range/web", "findings range/agent", "cp range/db:/tmp/notes.db notes.db", "capture range/web -o web.pcapng", "ls", "group ls", "group traffic range"} {
		w.zariba(strings.Fields(command)...).exits(0)
	}
	// The same scan of a peer that is not in scope has its full force, but its name is not blocked.
	w.in(g.Member("db"), `bash -c 'for port in {1..20}; do (: </dev/tcp/web/$port); done'`)
	h.sandbox("range/db", "is isolated", func(box *zaribav1.Sandbox) bool { return slices.Contains(box.GetRestrictions(), "isolated") })
	w.zariba("blocks", "--format=json").exits(0).prints("")

	w.check(g.Freeze(ctx))
	w.groupIs(g, "frozen")
	w.check(g.Thaw(ctx))
	notes(g).prints("welcome\nours\n")

	saved, err := g.Snapshot(ctx, "noted")
	if w.check(err); saved.GetGroup() != "range" || h.used("").GetSnapshots() != 3 {
		t.Fatal(saved, h.used(""))
	}
	w.neverCreatesGroup(rival, &groupWish{Snapshot: "noted", Name: "copy"}, connect.CodeNotFound, "no snapshot")
	w.neverCreates(operator, &wish{Snapshot: "noted"}, connect.CodeInvalidArgument, "is of a group")
	copied := w.createGroup(operator, &groupWish{Snapshot: "noted", Name: "copy"})
	w.zariba("snapshots").says("noted", "group range").neverSays("group-part")
	w.zariba("snapshots", "rm", "noted").exits(0)
	w.in(copied.Member("agent"), "curl -sS -d more web:8080").prints("welcome\nours\nmore\n")
	w.check(copied.Reset(ctx))
	notes(copied).prints("welcome\nours\n")
	w.check(copied.Remove(ctx))

	// The hub's counts outlast it, and so does the group.
	w.hasEdges(theirs, "agent>web tcp[8080] [8080] allow true 1 true", rangeEdges[1])
	h.kill()
	h.start()
	notes(theirs).prints("theirs\n")
	w.hasEdges(theirs, "agent>web tcp[8080] [8080] allow true 2 true", "web>db tcp[5000] [5000] allow false 2 true")
	first := w.groupIs(g, "running")
	w.check(g.Reset(ctx))
	w.hasEdges(g)
	notes(g).prints("welcome\n")
	if now, old := w.groupIs(g, "running"), w.groupIs(operator.Group(first.GetId()), "ended"); old.GetNewer() != now.GetId() || !now.GetExpires().AsTime().Equal(first.GetExpires().AsTime()) {
		t.Error(old, now)
	}

	stream, err := operator.Groups.DownloadGroupEvidence(ctx, &zaribav1.DownloadGroupEvidenceRequest{Group: "range", Resume: true})
	w.check(err)
	bundles := map[string]string{}
	for stream.Receive() {
		bundles[stream.Msg().GetService()] += string(stream.Msg().GetPart().GetData())
	}
	w.check(stream.Err())
	for _, service := range first.GetServices() {
		w.zariba("verify", w.write(service+".tar", bundles[service])).exits(0)
	}
	notes(g).prints("welcome\n")
	w.check(g.Remove(ctx))
	w.failsAs(g.Reset(ctx), connect.CodeNotFound, "no longer hosts")
	if used := h.used(""); used.GetSandboxes()+used.GetSnapshots() > 0 {
		t.Error(used)
	}
	notes(theirs).prints("theirs\n")
}

// idle is a Compose file of services that wait.
func idle(services ...string) string {
	text := "services:\n"
	for _, service := range services {
		name, more, _ := strings.Cut(service, ",")
		text += fmt.Sprintf("  %s: {command: sleep infinity, %s}\n", name, more)
	}
	return text
}

// neverHealthy keeps its group starting.
const neverHealthy = `slow, healthcheck: {test: "false", interval: 1s, retries: 600}`

// hasNothingOf waits until a tenant has no sandbox, and no group on the hub or its disk.
func (h *testHub) hasNothingOf(tenant string) {
	h.w.Helper()
	h.w.eventually("nothing is left of "+tenant, func() bool {
		kept, err := h.as(h.admin, tenant).Groups.ListGroups(h.w.Context(), &zaribav1.ListGroupsRequest{Kept: true})
		folders, _ := filepath.Glob(h.home + "/hub/hosted/" + tenant + "/groups/*")
		live, otherErr := h.as(h.admin, tenant).Fleet.ListSandboxes(h.w.Context(), &zaribav1.ListSandboxesRequest{Live: true})
		h.w.check(err, otherErr)
		return kept.GetTotal()+live.GetTotal()+h.used(tenant).GetSandboxes() == 0 && len(folders) == 0
	})
}

func TestHubBindsAMemberAsAnyHostedSandbox(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	layout := w.layoutOf(w.imageOf(object{"User": "app", "Healthcheck": object{"Test": []string{"CMD", "ls", "/tmp/ready"}}}, w.baseLayer(), w.tarOf(layerFile("note", "of the image\n", 0o644, 0))))
	private := w.write(w.dir+"/private/file", dummyKey)
	h := w.hostingHub(fmt.Sprintf("policies: {tenants: {default: {env: [GRANTED]}}}\nhosting: {images: [{name: tools, source: %q}]}", layout), "GRANTED=yes", "PRIVATE="+dummyKey)
	for words, service := range map[string]string{
		"may not pass the host's PRIVATE": "a, x-zariba: {env: [PRIVATE]}",
		"may not read":                    "a, x-zariba: {files: {read: [" + filepath.Dir(private) + "]}}",
		"private/file":                    "a, x-zariba: " + private,
		"volumes is not supported":        "a, volumes: [/:/host]",
	} {
		_, err := h.client.CreateGroup(t.Context(), &groupWish{Name: "g", Compose: idle(service)})
		if w.failsAs(err, connect.CodeInvalidArgument, words); strings.Contains(err.Error(), dummyKey) {
			t.Error(err)
		}
	}
	w.neverCreatesGroup(h.client, &groupWish{Name: "g", Compose: idle("a", "b, image: "+layout)}, connect.CodePermissionDenied, "service b: the hub's operator has not allowed the image")
	w.neverCreatesGroup(h.client, &groupWish{Name: "../g", Compose: idle("a")}, connect.CodeInvalidArgument, "no valid name")
	w.neverCreatesGroup(h.client, &groupWish{Name: "g", Compose: idle("a"), Labels: map[string]string{"zariba.service": "b"}}, connect.CodeInvalidArgument, "a group's own")
	w.neverCreates(h.client, &wish{Labels: map[string]string{"zariba.group": "g"}}, connect.CodeInvalidArgument, "a group's own")
	w.zariba("run", "--label=zariba.start=0123456789ab", "--", "true").exits(125).says("a group's own")
	h.hasNothingOf("default")

	w.zariba("policy", "push", "apart", w.write("apart.yaml", "version: 1\nfiles: {deny: [/usr/bin/tac]}\n"), "--selector=zariba.service=b").exits(0)
	w.write("range/granted.yaml", "version: 1\nenv: [GRANTED]\n")
	file := w.write("range/compose.yaml", idle(
		`a, user: root, working_dir: `+h.home+`/hub, environment: [PRIVATE, "COPY=${PRIVATE:-unset}", MINE], x-zariba: granted.yaml`, "b, environment: {PATH: /usr/bin}, depends_on: {c: {condition: service_healthy}}",
	)+`  c: {image: tools, command: [sh, -c, "cat /note >/tmp/ready; exec /.zariba/init idle"]}`+"\n")
	w.with("MINE=mine").zariba("group", "up", file, "--hosted", "--name=g", "--label=team=red").exits(0).says("g/a", "g/b", "g/c")
	g := h.client.Group("g")
	w.in(g.Member("a"), "env; ls -A; cat admin.token /etc/shadow "+private).says("GRANTED=yes", "COPY=unset", "MINE=mine").neverSays(dummyKey).neverSays(h.admin).neverSays("hub.db").neverSays("root:")
	w.in(g.Member("c"), "id -un; cat /tmp/ready").prints("app\nof the image\n")
	w.in(g.Member("a"), "echo hello | tac").prints("hello\n")
	w.in(g.Member("b"), "echo hello | tac").exits(126)
	fork, err := g.Member("b").Fork(t.Context(), "alone")
	if w.check(err); fork.Created.GetSandbox().GetGroupId() != "" || len(fork.Created.GetSandbox().GetLabels()) != 1 {
		t.Error(fork.Created)
	}
	w.check(fork.Stop(t.Context()))

	w.zariba("group", "ls").says("running on the hub")
	w.zariba("group", "ls", "g").says("g/c", "198.18.1.3")
	w.zariba("pause", "g").exits(0).says("g/a", "g/c")
	w.groupIs(g, "frozen")
	w.zariba("group", "snapshot", "g", "paused").exits(0).says("on the hub")
	w.groupIs(g, "frozen")
	w.zariba("group", "resume", "g").exits(0)
	w.with("ZARIBA_TOKEN="+h.token("default", "viewer")).zariba("group", "evidence", "g", "-o", "none.tar").exits(125).says("may still be running").neverSays("is paused")
	w.zariba("group", "evidence", w.groupIs(g, "running").GetId(), "-o", "case.tar", "--resume").exits(0).says("3 sandboxes")
	w.zariba("verify", "case.tar").exits(0)

	// A reset that a new baseline refuses for what the Compose file adds leaves the members as they are.
	w.zariba("policy", "push", "baseline", w.write("baseline.yaml", "version: 1\nceiling: {locked: [env.PATH]}\n")).exits(0)
	w.zariba("group", "reset", "g").exits(125).says("service b", "locks env.PATH")
	w.groupIs(g, "running")
	w.zariba("policy", "rm", "baseline").exits(0)

	w.zariba("halt").exits(0)
	w.zariba("group", "reset", "g").exits(125).says("halted")
	w.zariba("group", "ls").says("stopped on the hub")
	w.zariba("halt", "--lift").exits(0)
	w.zariba("group", "reset", "g").exits(0).says("g/a")
	w.zariba("group", "extend", "g", "1s").exits(0)
	h.hasNothingOf("default")
	h.inState("g/a", "limit")
	w.zariba("group", "up", "--hosted", "--from=paused").exits(0)
	w.zariba("group", "down", "g", "--timeout=0").exits(0).prints("g\n")
	h.hasNothingOf("default")
}

func TestHubStartsAGroupWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	ctx, h := t.Context(), w.hostingHub("hosting: {max_sandboxes: 4}")
	w.zariba("quota", "set", "--sandboxes=3").exits(0)
	w.neverCreatesGroup(h.client, &groupWish{Name: "g", Compose: idle("a", "b", "c", "d")}, connect.CodeResourceExhausted, "the 4 sandboxes together would exceed")
	w.zariba("group", "up", "--hosted", "--name=g", w.write("fails.yaml", idle("a")+`  b: {command: [sh, -c, 'printf "\033[2Jlast words\nforged"; exit 3'], depends_on: [a], healthcheck: {test: "false"}}`)).
		exits(125).says("service b: it has exited with status 3", "last words", "zariba: | forged").neverSays("\x1b")
	h.hasNothingOf("default")

	// Each of two groups would get its first member, and neither its second.
	begin := func(ctx context.Context, name string, services ...string) <-chan error {
		done := make(chan error, 1)
		go func() {
			_, err := h.client.CreateGroup(ctx, &groupWish{Name: name, Compose: idle(services...), ExpiresIn: durationpb.New(time.Hour)})
			done <- err
		}()
		return done
	}
	one := begin(ctx, "one", neverHealthy, "b, depends_on: {slow: {condition: service_healthy}}")
	h.inState("one/slow", "running")
	w.groupIs(h.client.Group("one"), "starting")
	w.neverCreatesGroup(h.client, &groupWish{Name: "two", Compose: idle("a", "b"), NoWait: true}, connect.CodeResourceExhausted, "quota of 3 sandboxes is used up")
	w.neverCreatesGroup(h.as(h.admin, "other"), &groupWish{Name: "two", Compose: idle("a", "b", "c")}, connect.CodeResourceExhausted, "no room for 3 more")
	w.failsAs(h.client.Group("one").Reset(ctx), connect.CodeAborted, "another call is at work")
	two := begin(ctx, "two", "a", "b")
	w.eventually("the second waits", func() bool { return h.used("").GetQueue() == 1 })
	w.check(h.client.Group("one").Remove(ctx))
	w.failsAs(<-one, connect.CodeAborted, "is being removed")
	w.check(<-two)

	// A reset needs no more room than the group has.
	single := w.create(h.client, new(wish))
	w.check(h.client.Group("two").Reset(ctx), single.Stop(ctx))

	leaving, leave := context.WithCancel(ctx)
	left := begin(leaving, "left", neverHealthy)
	h.inState("left/slow", "running")
	leave()
	<-left
	h.inState("left/slow", "stopped")
	w.eventually("its place is free", func() bool { return h.used("").GetSandboxes() == 2 })

	half := begin(ctx, "half", neverHealthy)
	h.inState("half/slow", "running")
	h.kill()
	<-half
	h.start()
	h.inState("half/slow", "stopped")
	w.in(h.client.Group("two").Member("a"), "getent hosts b").says("198.18.1.2")
	w.eventually("the name is free", func() bool { return <-begin(ctx, "half", "a") == nil })
	w.check(h.client.Group("half").Remove(ctx), h.client.Group("two").Remove(ctx))
	h.hasNothingOf("default")
}

func TestHubGroupsReachTheirChildrenAndShareABudget(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	ctx, h := t.Context(), w.hub()
	// A child has the policy of its parent's service, and not the one that its own labels would choose.
	w.zariba("policy", "push", "service", w.write("service.yaml", "version: 1\nfiles: {deny: [/usr/bin/tac]}\n"), "--selector=zariba.service=a", "--priority=1").exits(0)
	w.zariba("policy", "push", "whole", w.write("whole.yaml", "version: 1\n"), "--selector=zariba.group=g").exits(0)
	g := w.createGroup(h.client, &groupWish{Name: "g", Compose: idle("a, x-zariba: {delegation: {depth: 1}}") + "x-zariba: {budget: {sandboxes: 2}}"})
	w.in(g.Member("a"), `/.zariba/init run --name helper -- sh -c 'getent hosts out.example.test; sleep infinity' >/dev/null 2>&1 &`).exits(0)
	w.hasEdges(g, "a/helper>out.example.test dns[] [] deny false")
	w.in(g.Member("a"), "/.zariba/init run -- true").says("budget")
	_, err := g.Snapshot(ctx, "both")
	w.failsAs(err, connect.CodeFailedPrecondition, "a snapshot holds no children")
	w.in(g.Member("a/helper"), "echo hello | tac").exits(126)
	w.zariba("policy", "status", "--policy=service").says("g/a/helper")
	w.zariba("budget", "set", "zariba.service=a", "--sandboxes=5").exits(0)
	if listed, err := h.client.Budgets.ListBudgets(ctx, new(zaribav1.ListBudgetsRequest)); err != nil || listed.GetBudgets()[0].GetUsed().GetSandboxes() != 2 {
		t.Error("a child that runs already is not under the new budget:", listed, err)
	}
	w.check(g.Freeze(ctx))
	h.inState("g/a/helper", "frozen")
	w.check(g.Thaw(ctx))
	w.in(g.Member("a/helper"), "true").exits(0)
	w.check(g.Remove(ctx))
	h.hasNothingOf("default")
}

// nodeRange starts the example range on a node of a hub, and has its agent do its work.
func (w *world) nodeRange(more string) *testHub {
	h := w.hub()
	w.up("range", w.exampleRange()).exits(0)
	w.zariba("exec", "range/agent", "--", "sh", "-c", rangeExercise+"\n"+more, "ours").says("no database")
	return h
}

func TestHubConsoleShowsWhoTalkedToWhom(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.nodeRange(`cp /usr/bin/curl "/tmp/` + hostileLabel + `"; "/tmp/` + hostileLabel + `" -s out.example.test`)
	g := h.client.Group("range")
	w.hasEdges(g, append(rangeEdges[:4:4], "agent>out.example.test dns[] [] deny false")...)
	w.failsAs(g.Reset(t.Context()), connect.CodeFailedPrecondition, "does not host the group range")
	w.neverCreatesGroup(h.client, &groupWish{Name: "range", Compose: idle("a")}, connect.CodeAlreadyExists, "there is a group called range")

	// Another machine, and this one without the hub, tell the same.
	own := w.local(w.state, "group", "traffic", "range").exits(0).inert().says("8061-8090 (open: 8080)", "allow, in scope", "out.example.test (outside)", "<img")
	w.with("ZARIBA_HOME="+w.dir+"/desk").zariba("group", "traffic", "range").prints(own.stdout)
	var edge struct {
		From, To    string
		Connections int
	}
	w.check(json.NewDecoder(strings.NewReader(w.local(w.state, "group", "traffic", "range", "--format=json").inert().stdout)).Decode(&edge))
	if edge.From != "agent" || edge.To != "web" || edge.Connections != 31 {
		t.Error(edge)
	}

	c := h.console()
	c.signIn(h.token("default", "operator"))
	c.press("gn")
	c.shows("db, web, agent", "expected")
	c.click("range")
	c.shows("Who talked to whom", "8061-8090", "open: 8080", "in scope", "outside", `<img src=x onerror=alert(1)>\u202e`)
	c.until(`$$(".network .box").length == 4 && $$(".network .link").length == 5 && $$(".network .link.bad").length == 3 && !$("main img")`,
		`$$(".network rect").map((e) => e.getBoundingClientRect()).every((a, i, all) => all.slice(0, i).every((b) => a.right < b.left || b.right < a.left || a.bottom < b.top || b.bottom < a.top))`)
	c.choose("Show", "denied")
	c.until(`$$("table[aria-label=Edges] tbody tr").length == 3 && $$(".network .link").length == 3`)
	c.click("Events of agent to db, tcp, denied")
	c.shows("1 event", "range/agent", "net.connect")
	c.visit("#/groups/range")
	c.until(`$(".network a[aria-label='web to db, tcp, allowed']").dispatchEvent(new MouseEvent("click", {bubbles: true}))`)
	c.shows("range/web", "net.close")

	c.visit("#/findings?show=expected")
	c.shows("port-scan", "none: in scope")
	c.click("port-scan")
	c.shows("meant to test this target")
	c.visit("#/sandboxes/range%2Fagent")
	c.until(`$("table[aria-label=Findings]").innerText.includes("expected")`)
	c.click("range")
	c.shows("Who talked to whom")

	c.visit("#/groups/range")
	c.click("Freeze")
	c.confirm("Freeze", "Froze range")
	w.groupIs(g, "frozen")
	c.click("Release")
	c.confirm("Release", "Released range")
	w.groupIs(g, "running")
	w.zariba("group", "reset", "range").exits(0)
	c.shows("No member has tried to reach anything.")
}
