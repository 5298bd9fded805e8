package e2e

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/guestinit"
	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

const idleService = "command: sleep infinity"

func (w *world) compose(services string) string {
	return w.write("compose.yaml", "services:\n"+services)
}

func TestAFailedStartOfAGroupLeavesNothing(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	const first = "  first: {" + idleService + "}\n"
	for second, says := range map[string][]string{
		"image: ./missing.tar":                         {"service second", "missing.tar"},
		"command: no-such-program":                     {"service second: no-such-program: not found"},
		"user: no-such-user, " + idleService:           {`the host's user "no-such-user"`},
		"user: nobody, " + idleService:                 {`"nobody" would own the system's files`, "such as daemon"},
		"command: 'true', healthcheck: {test: exit 1}": {"exited before its health check passed"},
		`command: [sh, -c, 'printf "bad\033[2J\n" >&2; exit 3'], healthcheck: {test: exit 1}`:                           {"exited with status 3", `| bad\x1b[2J`},
		"command: sh -c 'echo warming; sleep 999', healthcheck: {test: echo cold; exit 9, interval: 300ms, retries: 2}": {"is not healthy after", "status 9", "| cold", "| warming"},
		idleService + ", healthcheck: {test: sleep 999, timeout: 50ms, interval: 1ms, retries: 1}":                      {"ran out of time"},
	} {
		w.up("g", w.compose(first+"  second: {depends_on: [first], "+second+"}\n")).exits(125).prints("").says(says...)
		if w.nothingRemains(); len(w.listed()) > 0 {
			w.Fatalf("%s left logs: %v", second, w.listed())
		}
	}

	never := "  second: {depends_on: [first], " + idleService + ", healthcheck: {test: exit 1, retries: 99}}\n"
	w.up("g", w.compose(first+never), "--timeout=300ms").exits(125).says("not up after 300ms")
	w.nothingRemains()
	for signal, status := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGKILL: -1} {
		up := w.command("group", "up", "compose.yaml", "--name=g")
		w.check(up.Start())
		w.eventually("both run", func() bool { return len(w.listed()) == 2 })
		w.zariba("group", "ls").exits(0).says("starting")
		w.check(up.Process.Signal(signal))
		if _ = up.Wait(); up.ProcessState.ExitCode() != status {
			w.Errorf("%v: %v", signal, up.ProcessState)
		}
		if w.nothingRemains(); len(w.listed()) > 0 {
			w.Fatalf("%v left logs: %v", signal, w.listed())
		}
	}

	// A log with a finding is evidence.
	w.up("g", w.compose(first+"  second: {command: sh -c 'cat ~/.ssh/id_rsa; exit 1', depends_on: [first], healthcheck: {test: exit 1}}\n")).exits(125).says("finding", "stays")
	if w.nothingRemains(); len(w.listed()) != 1 {
		w.Fatalf("want one log, got %v", w.listed())
	}
	w.zariba("verify", "g/second").exits(0)

	w.compose(first)
	race := w.hostSh("for i in 1 2 3; do zariba group up -q compose.yaml --name g 2>/dev/null || echo lost & done; wait")
	if strings.Count(race.stdout, "g/first") != 1 || strings.Count(race.stdout, "lost") != 2 {
		w.Fatalf("want one winner, got %v", race)
	}
	w.within("g/first", "true").exits(0)
}

func TestAServiceRunsAsItsComposeFileSays(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.env = append(w.env, "GREETING=hi there", "API_KEY="+dummyKey, "COPY=Bearer "+dummyKey, "UNNAMED=x")
		w.write("site/index.html", "shared\n")
		w.write("other.yaml", "version: 1\nsecrets: {API_KEY: {from: 'env:API_KEY', hosts: [api.example.test]}}\n")
		services := `
  job: {command: "true", x-zariba: other.yaml}
  plain:
    entrypoint: sleep
    command: [infinity]
    user: daemon
    working_dir: /srv/new
    pids_limit: 20
    environment: {GREETING: , a.b: "${UNSET:-fallback} $$HOME"}
    depends_on: {job: {condition: service_completed_successfully}}
    networks: [inner]
  reader: {` + idleService + `, x-zariba: {files: {workspace: read}}}
networks: {inner: {internal: true}}
`
		w.up("g", w.compose(services), "--label=suite=one", "--task=t1").exits(0).says("g/job has completed")
		w.zariba("exec", "g/plain", "--", "printenv", "GREETING", "a.b", "USER").exits(0).prints("hi there\nfallback $HOME\ndaemon\n")
		w.within("g/plain", "id -un; pwd; hostname; touch here ~/there; test -z $UNNAMED && test ! -e "+w.workspace+" && ! touch /usr/x 2>/dev/null").exits(0).prints("daemon\n/srv/new\nplain\n")
		w.within("g/plain", "for i in $(seq 30); do sleep 1 & done").says("fork")
		w.memberLogged("plain", `run.labels["suite"] == "one" && task == "t1"`)
		w.within("g/reader", "cat site/index.html; cat compose.yaml other.yaml").exits(1).prints("shared\n")

		w.zariba("allow", "g/plain", "example.test").exits(125).says("only on internal networks")
		w.zariba("allow", "g/reader", "example.test").exits(0)
		w.zariba("policy", "set", "g/plain", w.write("open.yaml", "version: 1\nnetwork: {allow: [{host: example.test}]}\n")).exits(125).says("only on internal networks")
		w.zariba("policy", "set", "g/plain", w.write("open.yaml", "version: 1\nnetwork: {allow: [{peer: reader}]}\n")).exits(0)

		w.zariba("group", "ls").exits(0).says("running", "job (exited 0)")
		w.zariba("stop", "g").exits(125).says("zariba group down g")
		w.zariba("stop", "g/reader").exits(0)
		w.zariba("group", "ls").exits(0).says("degraded", "reader (stopped 143)")

		for old, leak := range map[string]string{"GREETING: ,": "COPY: ,", "$$HOME": "$COPY", "{files:": "{env: [COPY], files:"} {
			w.up("leak", w.compose(strings.Replace(services, old, leak, 1))).exits(125).says("COPY, which holds the real value of a secret of job").neverSays(dummyKey)
		}
	})
}

func TestResetDependsOnNothingThatHasChanged(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	version := func(text string) {
		w.layoutOf(w.imageOf(object{
			"Entrypoint": []string{"/bin/sh", "-c"}, "Cmd": []string{"echo $MODE >/home/app/ready; exec " + plan.InitPath + " " + guestinit.IdleArg}, "User": "app", "Env": []string{"MODE=image"},
			"Healthcheck": object{"Test": []string{"CMD", "cat", "/home/app/ready"}},
		}, w.baseLayer(), w.tarOf(layerFile("version", text, 0o644, 0))))
	}
	version("one\n")
	w.write("base.yaml", "version: 1\nprocesses: {deny: [ls]}\n")
	w.write("rules/app.yaml", "version: 1\nextends: [../base.yaml]\n")
	w.up("g", w.compose("  app: {image: ../layout, environment: [MODE=compose], x-zariba: rules/app.yaml}\n")).exits(0).says("g/app is healthy")
	const look = "cat /version /home/app/ready; id -u; pwd; mkdir /home/app/new && ls /"
	const first = "one\ncompose\n1234\n/\n"
	w.within("g/app", look).exits(126).prints(first)

	version("two\n")
	w.write("base.yaml", "version: 1\n")
	w.check(os.RemoveAll(w.path("rules")))
	w.compose("  other: {image: ../layout}\n")
	w.zariba("stop", "--timeout=0", "g/app").exits(0)
	w.zariba("image", "prune").exits(0)
	w.zariba("group", "reset", "g").exits(0)
	w.within("g/app", look).exits(126).prints(first)
	w.up("h", "compose.yaml").exits(0)
	w.within("h/other", look).exits(0).says("two\nimage\n")
}

func TestAGroupIsSavedHaltedAndProvedAsAWhole(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.peerGroup([2]string{"a", "networks: [one]"}, [2]string{"b", "networks: [one]"}, [2]string{"gone", "networks: [one]"})
	w.zariba("stop", "--timeout=0", "g/gone").exits(0)
	w.inMember("b", "echo saved >/tmp/state").exits(0)
	w.zariba("snapshot", "g", "ready").exits(0).says("group g is saved as ready")
	w.inMember("b", "echo later >/tmp/state").exits(0)
	paused := map[string]int64{}
	for _, service := range []string{"a", "b"} {
		paused[service] = w.memberLogged(service, `kind == "sandbox.pause"`).Time.UnixNano()
	}
	for line := range strings.Lines(w.hostSh(`zariba snapshots --format json | grep -o '"time":"[^"]*"' | cut -d'"' -f4 | date -f - +%s%N`).stdout) {
		var taken int64
		if _, err := fmt.Sscan(line, &taken); err != nil || taken < max(paused["a"], paused["b"]) {
			w.Errorf("a member was saved at %s, before all were paused: %v", line, paused)
		}
	}
	w.zariba("group", "snapshot", "g", "ready").exits(125).says("--replace")
	w.zariba("snapshot", "g/a", "ready").exits(125).says("snapshot of a group")
	w.zariba("run", "--from=ready").exits(125).says("group up --from ready")
	w.zariba("snapshots").exits(0).says("group g").neverSays("part")

	ask := []string{"exec", "copy/a", "--", "bash", "-c", tells("tcp", "b", 7000, "/tmp/state")}
	w.up("copy", "--from=ready").exits(0).neverSays("gone")
	w.zariba(ask...).exits(0).prints("198.18.1.1 saved\n")
	w.within("copy/b", "echo changed >/tmp/state").exits(0)
	w.zariba("snapshots", "rm", "ready").exits(0)
	w.zariba("group", "reset", "copy").exits(0)
	w.zariba(ask...).exits(0).prints("198.18.1.1 saved\n")
	w.zariba("group", "down", "--timeout=0", "copy").exits(0)
	w.hostSh("test -z \"$(find $ZARIBA_HOME/snapshots -mindepth 2)\"")
	w.zariba("group", "evidence", "copy", "-o", "copy.tar").exits(0)
	w.zariba("verify", "copy.tar").exits(0).says("members 2, children 0")

	hello := tells("tcp", "b", 7000, "hi")
	w.zariba("group", "freeze", "g").exits(0).says("(g/a) is frozen", "(g/b) is frozen")
	w.inMember("b", "true").exits(125).says("frozen")
	w.zariba("resume", "g").exits(0).says("still isolated")
	w.inMember("a", hello).exits(1)
	w.zariba("group", "release", "g").exits(0)
	w.zariba("evidence", "g", "-o", "case.tar", "--resume").exits(0)
	w.inMember("a", hello).exits(0)

	w.zariba("verify", "case.tar", "--key", w.state+"/keys/log.pub").exits(0).says("is intact", "members 3", "g/gone")
	w.zariba("events", "case.tar").exits(125).says("bundle of a group")
	w.hostSh("mkdir out; tar -xf case.tar -C out; for f in out/*/*.tar; do zariba verify $f; done")
	whole := []byte(w.read("case.tar"))
	rest := bytes.NewReader(whole)
	entries := tar.NewReader(rest)
	_, err1 := entries.Next()
	_, err2 := entries.Next()
	second, err3 := rest.Seek(-512, io.SeekCurrent)
	w.check(err1, err2, err3)
	w.zariba("verify", w.write("cut.tar", string(whole[second:]))).exits(1).says("removed")
	whole[second-2048] ^= 1
	w.zariba("verify", w.write("changed.tar", string(whole))).exits(1).says(".tar was changed")

	w.zariba("rm", "g/gone").exits(0)
	w.zariba("group", "evidence", "g", "-o", "short.tar").exits(125).says("lacks 1 of the group's 3 members")
	w.zariba("verify", "short.tar").exits(1).says("service gone", "1 of the 3 members that its logs tell of")
	w.zariba("group", "ls").exits(0).says("paused")
}

func TestAGroupsVerbsReachItsChildren(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.up("g", w.compose("  a: {command: "+child+"--name kid -- sleep infinity, x-zariba: {delegation: {depth: 1, children: 2}}}\n")).exits(0)
	kid := w.memberLogged("a", `kind == "child.start"`).Child.Sandbox
	w.zariba("group", "snapshot", "g", "ready").exits(125).says(kid, "holds no children")
	w.zariba("group", "ls").exits(0).says("running").neverSays("paused")
	w.zariba("snapshots").exits(0).neverSays("ready")
	w.zariba("group", "freeze", "g").exits(0).says("(g/a) is frozen", "(g/a/kid) is frozen")
	w.zariba("evidence", "g", "-o", "whole.tar").exits(0)
	w.zariba("verify", "whole.tar").exits(0).says("members 1, children 1")
	w.zariba("group", "down", "g").exits(0)
	w.nothingRemains()

	w.zariba("rm", "--findings", kid).exits(0)
	w.zariba("group", "evidence", "g", "-o", "short.tar").exits(0)
	w.zariba("verify", "short.tar").exits(1).says("lacks sandbox " + kid + ", a child of")
}

func TestTheMembersOfALocalGroupEnrolWithAHub(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	w.up("g", w.compose("  a: {"+idleService+", healthcheck: {test: [CMD, 'true']}}\n")).exits(0)
	h.inState("g/a", "running")
	w.within("g/a", "hostname").exits(0).prints("a\n")
	w.zariba("isolate", "g").exits(0).says("(g/a) is isolated")
	w.zariba("group", "reset", "g").exits(0)
	w.zariba("group", "down", "g").exits(0)
	w.eventually("the hub has both ends", func() bool {
		rows := w.listed("--selector=zariba.group=g")
		return len(rows) == 2 && rows[0].State == "stopped" && rows[1].State == "stopped"
	})
	w.zariba("group", "evidence", "g", "-o", "case.tar").exits(0)
	w.zariba("verify", "case.tar").exits(0).says("members 1")
}

func TestAStartNamesTheLimitThatIsTooTightToBoot(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.cgroupPolicy("limits: {memory: 1GiB}")
	w.up("g", w.compose("  a: {"+idleService+", mem_limit: 4m}\n")).exits(125).says("service a: it has hit its memory limit")
	w.nothingRemains()
}

func TestAKilledUpLeavesNoCgroup(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.cgroupPolicy("limits: {memory: 1GiB}")
	up := w.command("group", "up", "--name=g", w.compose("  a: {"+idleService+", mem_limit: 1g, healthcheck: {test: exit 1, retries: 99}}\n"))
	w.check(up.Start())
	var cgroups []string
	w.eventually("it has a cgroup", func() bool {
		for _, row := range w.listed("--selector=zariba.group=g") {
			cgroups = row.Cgroups
		}
		return len(cgroups) > 0 && exists(cgroups[0])
	})
	w.check(up.Process.Kill())
	_ = up.Wait() // it was killed
	if w.nothingRemains(); slices.ContainsFunc(cgroups, exists) {
		w.Errorf("left behind: %q", cgroups)
	}
}
