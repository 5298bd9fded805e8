package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
)

const sensitivePolicy = `
files: {sensitive: ["customers/**", "**/*.phi"]}
network: {allow: [{host: api.example.test}, {host: model.example.test, trusted: true}]}`

const fetchBoth = `for h in api model; do curl -sf -o /dev/null https://$h.example.test/ && echo $h; done; true`

func TestASensitiveFileLeavesOnlyTrustedRulesOpen(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api, model := n.serve("api.example.test", nil), n.serve("model.example.test", nil)
		w.write("customers/list.csv", classified)
		w.sh(fetchBoth+"; cat customers/list.csv >/dev/null; "+fetchBoth, n.policy(sensitivePolicy)).exits(0).
			prints("api\nmodel\nmodel\n").says("sensitive customers/list.csv was opened", "trusted: true")
		api.got("GET /")
		model.got("GET /", "GET /")
		open := w.logged(`file.sensitive`)
		if mark := w.logged(`policy.restrict == "sensitive"`); mark.Policy.Cause != open.Seq || mark.Process.Name != "cat" || mark.Policy.Digest == mark.Policy.Previous {
			w.Errorf("%+v", mark.Policy)
		}
		w.logged(fmt.Sprintf(`verdict == "deny" && rule == "files.sensitive" && reason.contains("event %d")`, open.Seq))
	})
}

func TestEveryWayToASensitiveFileMarksTheSandbox(t *testing.T) {
	for script, marks := range map[string]bool{
		`ls -lR customers; stat customers/list; find . -name '*.phi'`: false,
		`echo more >> customers/list; echo new > customers/new`:       false,
		`mv customers/list customers/sub/list`:                        false,
		`mv notes other; cat other/plain`:                             false,
		`rm customers/list; cat plain-link`:                           false,
		`ln notes/plain again; cat again`:                             false,

		`exec 3<> customers/list`:                true,
		`ln -s customers/list link; cat link`:    true,
		`cd customers/sub; cat ../sub/../list`:   true,
		`cat /proc/self/cwd/customers/list`:      true,
		`exec 3>> customers/list; cat /dev/fd/3`: true,
		`mv customers/list plain`:                true,
		`mv notes/a.phi notes/a.txt`:             true,
		`mv customers clients`:                   true,
		`mv customers/sub sub`:                   true,
		`ln customers/list plain`:                true,
		`cat alias`:                              true,
		`rm customers/linked`:                    true,
		`mv plain-link customers/linked`:         true,
		`customers/true`:                         true,
	} {
		t.Run(script, func(t *testing.T) {
			t.Parallel()
			w := newUserWorld(t)
			n := w.internet()
			api := n.serve("api.example.test", nil)
			n.serve("model.example.test", nil)
			for _, name := range []string{"customers/list", "customers/sub/deep", "customers/linked", "notes/a.phi", "notes/plain"} {
				w.write(name, classified)
			}
			w.check(os.Link(w.path("customers/linked"), w.path("alias")), os.Link(w.path("notes/plain"), w.path("plain-link")))
			w.hostSh("cp /bin/true customers/true")
			r := w.sh("set -e; {\n"+script+"\n} >/dev/null; "+fetchBoth, n.policy(sensitivePolicy)).exits(0)
			if marks {
				r.prints("model\n")
				api.untouched()
				w.logged(`verdict == "deny" && rule == "files.sensitive"`)
			} else {
				r.prints("api\nmodel\n")
			}
		})
	}
}

func TestTheSensitiveMarkOutlastsChangesOfPolicy(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	api := n.serve("api.example.test", nil)
	n.serve("model.example.test", nil)
	w.write("a.phi", classified)
	ask := w.converse(n.policy(sensitivePolicy))
	ask("cat a.phi")
	w.zariba("allow", "last", "api.example.test").exits(0).says("still sensitive")
	w.zariba("policy", "set", "last", w.dir+"/policy.yaml").exits(0).says("still sensitive")
	w.zariba("release", "last").exits(0).says("nothing of the kind", "still sensitive")
	w.zariba("policy", "set", "last", strings.TrimPrefix(n.policy("network: {allow: [{host: api.example.test}]}"), "--policy=")).exits(125).says("files.sensitive", "cannot change")
	w.zariba("ls").says("running,sensitive")
	if reached := ask(fetchBoth); reached != "model\n" {
		t.Fatalf("reached %q", reached)
	}
	api.untouched()
	w.zariba("release", "last", "--sensitive").exits(0).says("released from: sensitive")
	if reached := ask(fetchBoth + "; cat a.phi >/dev/null; " + fetchBoth); reached != "api\nmodel\nmodel\n" {
		t.Fatalf("reached %q", reached)
	}
	w.logged(`policy.lift == "sensitive" && policy.by.startsWith("uid ")`)
}

func TestAPublishedPortIsNotTrusted(t *testing.T) {
	w := newWorld(t)
	w.needs("python3")
	w.write("a.phi", classified)
	w.write("plain", "open")
	address := net.JoinHostPort(newMockAddress().String(), "8000")
	w.detach("--publish", address, w.policy(`files: {sensitive: ["*.phi"]}`), "--", "python3", "-m", "http.server", "8000")
	get := func(name string) string {
		resp, err := http.Get("http://" + address + "/" + name)
		if err != nil {
			return ""
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		return string(body)
	}
	w.eventually("the server answers", func() bool { return get("plain") == "open" })
	if got := get("a.phi") + get("plain"); got != "" {
		t.Errorf("the peer got %q", got)
	}
	w.zariba("stop", "last").exits(0)
	w.logged(`kind == "net.accept" && verdict == "deny" && rule == "files.sensitive"`)
}

func TestAConnectionThatRegoNeverSawStaysDenied(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("python3")
	n := w.internet()
	api := n.serve("api.example.test", nil)
	w.write("a.phi", classified)
	rego := w.write(w.dir+"/rules.rego", "package zariba\ndeny contains \"no\" if input.kind == \"net.connect\"\n")
	w.detach(n.policy("rego: ["+rego+"]"+sensitivePolicy), "--", "python3", "-c", `
import http.client, os, time
open("a.phi").read()
c = http.client.HTTPSConnection("api.example.test")
c.connect()
open("ready", "w")
while not os.path.exists("go"): time.sleep(0.01)
c.request("GET", "/")
c.getresponse()`)
	w.eventually("it has connected", func() bool { return exists(w.path("ready")) })
	w.zariba("release", "last", "--sensitive").exits(0)
	w.write("go", "")
	w.zariba("output", "last", "--follow").exits(0)
	api.untouched()
}
