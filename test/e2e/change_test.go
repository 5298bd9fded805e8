package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
)

func TestAllowOpensOneDestinationInMidRun(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		// A socket's address cannot be as long as this.
		w.env = append(w.env, "ZARIBA_HOME="+w.state+"/"+strings.Repeat("long", 30))
		api, other, banned := n.serve("api.example.test", nil), n.serve("other.example.test", nil), n.serve("banned.example.test", nil)
		ask := w.converse("--name=agent", n.policy("network: {deny: [{host: banned.example.test}]}"))
		const fetch = `for h in api other banned; do curl -sf -o /dev/null https://$h.example.test/ && echo $h; done`
		if reached := ask(fetch); reached != "" {
			w.Fatalf("reached %q", reached)
		}
		w.zariba("allow", "agent", "API.example.test").exits(0).says("may now reach API.example.test over HTTP and HTTPS")
		w.zariba("allow", "agent", "banned.example.test").exits(125).says("network.deny[0]", "stays in force")
		w.zariba("allow", "agent", "https://other.example.test/").exits(125).says("hint")
		if reached := ask(fetch); reached != "api\n" {
			w.Fatalf("reached %q", reached)
		}
		api.got("GET /")
		other.untouched()
		banned.untouched()
		change := w.logged(`kind == "policy.change" && verdict == "allow"`).Policy
		if change.Previous != w.logged(`kind == "sandbox.start"`).Run.Policy || change.Digest == change.Previous || !strings.HasPrefix(change.By, fmt.Sprintf("uid %d,", w.uid)) {
			w.Errorf("%+v", change)
		}
		w.logged(`kind == "policy.change" && verdict == "deny" && policy.allow == "banned.example.test"`)

		w.sh("true", "--name=ended").exits(0)
		w.zariba("allow", "ended", "api.example.test").exits(125).says("is not running")
	})
}

func TestPolicySetClosesWhatItNoLongerAllows(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		release := make(chan struct{})
		streaming := func(rw http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(rw, "first")
			_ = http.NewResponseController(rw).Flush()
			select {
			case <-release:
				fmt.Fprintln(rw, "second")
			case <-r.Context().Done():
			}
		}
		kept, dropped := n.serve("kept.example.test", streaming), n.serve("dropped.example.test", streaming)
		file := func(yaml string) string { return strings.TrimPrefix(n.policy(yaml), "--policy=") }
		ask := w.converse(n.policy(`network: {allow: [{host: "*.example.test"}]}`))
		ask(`for h in kept dropped; do (curl -sN https://$h.example.test/ > $h; echo "status $?" >> $h) & done`)
		has := func(name, text string) func() bool {
			return func() bool { return exists(w.path(name)) && strings.Contains(w.read(name), text) }
		}
		w.eventually("one stream is open", has("kept", "first"))
		w.eventually("the other is open", has("dropped", "first"))

		w.zariba("policy", "set", "last", file("network: {alow: []}")).exits(125).says("policy.yaml:", `"allow"`, "stays in force")
		w.zariba("policy", "set", "last", w.dir+"/missing.yaml").exits(125).says("missing.yaml", "stays in force")
		w.zariba("policy", "set", "last", file("limits: {processes: 9}\nfiles: {deny: [x]}")).exits(125).says("limits.processes", "files.deny", "cannot change")
		if has("dropped", "status")() {
			w.Fatal("a refused policy closed a stream")
		}

		w.hostSh("git init -q . || mkdir .git") // which is no change of policy
		w.zariba("policy", "set", "last", file("network: {allow: [{host: kept.example.test}]}")).exits(0).says("closed")
		close(release)
		ask("wait")
		if got := w.read("dropped"); !strings.HasPrefix(got, "first\nstatus ") || strings.Contains(got, "status 0") {
			w.Errorf("the stream that is now denied got %q", got)
		}
		if got := w.read("kept"); got != "first\nsecond\nstatus 0\n" {
			w.Errorf("the stream that is still allowed got %q", got)
		}
		ask("curl -s https://dropped.example.test/again https://kept.example.test/again")
		dropped.got("GET /")
		kept.got("GET /", "GET /again")
		w.eventually("the closing is logged", func() bool {
			return len(w.events(`verdict == "deny" && (net.host == "dropped.example.test" || http.host == "dropped.example.test")`)) > 0
		})

		w.check(os.Rename(file("network: {allow: []}"), w.path("inside.yaml")))
		w.zariba("policy", "set", "last", "inside.yaml").exits(0).says("warning: the sandbox can write to")
	})
}

func TestAnExpandedSecretBecomesItsPlaceholder(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api := n.serve("api.example.test", nil)
		w.env = append(w.env, "TOKEN="+envSecret)
		w.sh(`echo `+envSecret+`; curl -s -H "Authorization: `+envSecret+`" https://api.example.test/`, n.policy(""), "--secret=TOKEN@api.example.test").
			exits(0).says("warning", "api.example.test (1 request)").neverSays(envSecret)
		if got := api.got("GET /")[0].Header.Get("Authorization"); got != envSecret {
			w.Errorf("the server got %q", got)
		}
		w.zariba("events", "last", "--format=json").neverSays(envSecret)
		w.sh("true", "--allow=localhost:8080").says("is the sandbox itself")
	})
}
