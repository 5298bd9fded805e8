package e2e

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// pushPolicy stores a hub's policy, less its version line.
func (w *world) pushPolicy(name, yaml string, flags ...string) result {
	w.Helper()
	return w.zariba(append([]string{"policy", "push", name, w.write(w.dir+"/central/"+name+".yaml", "version: 1\n"+yaml+"\n")}, flags...)...)
}

func (w *world) policyStatus(name string, texts ...string) {
	w.Helper()
	w.eventually(fmt.Sprintf("the status of %s has %q", name, texts), func() bool {
		status := w.zariba("policy", "status", name).stdout
		for _, text := range texts {
			if !strings.Contains(status, text) {
				return false
			}
		}
		return true
	})
}

const fetchAB = `for h in a b; do curl -sf -o /dev/null https://$h.example.test/ && echo $h; done`

func (w *world) reached(ask func(string) string, want string) {
	w.Helper()
	if got := strings.Join(strings.Fields(ask(fetchAB)), " "); got != want {
		w.Fatalf("reached %q, want %q", got, want)
	}
}

func TestHubPolicyFollowsItsVersionsInARunningSandbox(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n, h := w.internet(), w.hub()
	a, b := n.serve("a.example.test", nil), n.serve("b.example.test", nil)
	const allowBoth = `network: {allow: [{host: "*.example.test"}]}`
	w.pushPolicy("ci", allowBoth, "--selector=role=ci", "--note=first\x1b[31m").exits(0).says("ci@1 is stored")
	w.pushPolicy("ci", allowBoth).exits(0).says("ci@1 says that already")
	w.pushPolicy("idle", allowBoth).exits(0).says("for no sandbox")
	w.pushPolicy("ci", "network: {alow: []}").exits(125).says("ci.yaml:2:", `"allow"`)
	w.pushPolicy("ci", "respond: {no-such-rule: kill}").exits(125).says("ci@2:2:", "neither a severity")
	w.pushPolicy("ci", "", "--replaces=7").exits(125).says("is 1, not 7")

	ask, other := w.converse("--name=agent", "--label=role=ci", "--label=team=red", n.policy("")), w.converse("--name=other", n.policy(""))
	w.reached(ask, "a b")
	w.reached(other, "")
	w.policyStatus("agent", "applied", "ci@1")

	// Each change is in force when the command returns.
	w.pushPolicy("baseline", "network: {deny: [{host: b.example.test}]}").exits(0).says("2 applied")
	w.reached(ask, "a")
	a.got("GET /", "GET /")
	b.got("GET /")
	w.zariba("allow", "agent", "b.example.test").exits(125).says("baseline@1:network.deny[0]", "the hub's policy beats")
	w.zariba("policy", "set", "agent", strings.TrimPrefix(n.policy(allowBoth), "--policy=")).exits(0)
	w.reached(ask, "a")
	w.zariba("policy", "explain", "--label=role=ci", "https://b.example.test").exits(0).says("baseline@1:network.deny[0]")
	w.pushPolicy("red", "network: {deny: [{host: a.example.test}]}", "--selector=role=ci", "--selector=team=red").exits(0).says("1 applied")
	w.reached(ask, "")
	w.pushPolicy("ci", allowBoth, "--priority=1").exits(0)
	w.policyStatus("agent", "baseline@1, ci@2")
	w.reached(ask, "a")

	// What a running sandbox cannot take costs it its network, which only the policy gives back.
	w.write("notes", "text")
	w.pushPolicy("baseline", "files: {deny: [notes]}").exits(0).says("2 isolated")
	w.policyStatus("agent", "isolated", "baseline@2", "files.deny cannot be tightened")
	w.zariba("release", "agent").says("still isolated")
	w.eventually("the list has it as isolated", func() bool { return strings.Contains(w.zariba("ls").stdout, "isolated") })
	if got := ask("curl -s http://a.example.test/; " + fetchAB); strings.Contains(got, "a\n") {
		w.Fatalf("got %q", got)
	}
	w.sh("cat notes").exits(1).says("baseline@2:files.deny[0]")
	w.pushPolicy("baseline", "files: {deny: [notes]}", "--when-stale=keep").exits(0).says("2 partial")
	w.reached(ask, "a b")
	w.zariba("policy", "rollback", "baseline", "1", "--note=too wide").exits(0).says("baseline@4 is a copy of version 1", "2 applied")
	w.reached(ask, "a")

	w.eventually("the list has none as isolated", func() bool { return !strings.Contains(w.zariba("ls").stdout, "isolated") })

	// A restore takes the layers of now, and without a hub those of its snapshot.
	w.local(w.state, "snapshot", "agent", "then").exits(0)
	w.zariba("policy", "rm", "baseline").exits(0)
	w.zariba("run", "--from=then", "--", "sh", "-c", fetchAB).prints("a\nb\n")
	w.local(w.state, "run", "--from=then", "--", "sh", "-c", fetchAB).prints("a\n")
	w.pushPolicy("baseline", "processes: {deny: [nc]}").exits(0)
	w.zariba("run", "--from=then", "--", "true").exits(125).says("does not meet the hub's policy", "processes.deny")

	h.kill()
	h.start()
	w.zariba("policy", "rollback", "baseline").exits(0).says("baseline@7 is a copy of version 4")
	w.policyStatus("agent", "applied", "baseline@7, ci@2")
	w.reached(ask, "a")
	w.zariba("policy", "history", "baseline").exits(0).says("removed", "back to 1", "too wide", "admin")
	w.zariba("policy", "history", "ci").exits(0).says("first").neverSays("\x1b")
	w.zariba("policy", "diff", "baseline", "1", "3").exits(0).says("+when stale: keep", "-network: {deny", "+files: {deny: [notes]}")
	w.zariba("policy", "show", "ci@1").exits(0).prints("version: 1\n" + allowBoth + "\n")
	w.zariba("policy", "ls").exits(0).says("role=ci,team=red")
	w.local(w.state, "events", "agent", "--where", `kind == "policy.change" && policy.file == "hub:baseline@2,ci@2"`, "--format=json").says("cannot be tightened")
	w.hostSh("grep -rq '==> baseline@1/policy.yaml' " + w.state + "/sandboxes/*/policies")
}

func TestHubBaselineHoldsAgainstFlagsAndOtherTenants(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	a, b := n.serve("a.example.test", nil), n.serve("b.example.test", nil)
	w.env = append(w.env, "HUB_DUMMY=dummy-value-0123456789")
	h := w.hub("--config", w.write(w.dir+"/hub.yaml", fmt.Sprintf(`version: 1
policies:
  organisation: {addresses: [127.77.0.0/16], trust: true}
  tenants:
    acme: {secrets: [{from: "env:HUB_DUMMY", hosts: [a.example.test]}], read: [%s/shared]}
`, w.dir)))
	w.write(w.dir+"/central/no-put.rego", "package zariba\nsafe if input.http.method == \"GET\"\ndeny contains \"reads only\" if {\n input.kind == \"http.request\"\n not safe\n}\n")
	routes := fmt.Sprintf("network: {hosts: {a.example.test: %s, b.example.test: %s}, trust: [%q]}\n", a.addr, b.addr, n.trustFile())
	w.sh(fetchAB, "--record="+w.dir+"/tape", n.policy(`network: {allow: [{host: "*.example.test"}]}`)).prints("a\nb\n")
	a.take()
	b.take()
	w.pushPolicy("organisation", routes+"ceiling: {network: [{host: a.example.test}]}\nrego: [no-put.rego]\nlimits: {processes: 99}").exits(0)

	w.useHub(h, h.token("acme", "admin"))
	w.pushPolicy("organisation", "").exits(125).says("root token")
	w.zariba("policy", "rm", "organisation").exits(125).says("root token")
	w.zariba("policy", "show", "organisation").exits(0).says("==> no-put.rego <==")
	w.write(w.dir+"/own.rego", "package zariba\nsafe if input.kind == \"http.request\"\ndeny contains \"x\" if {\n safe\n input.http.path == \"/x\"\n}\n")
	loose := w.policy("mode: learn\ncapture: off\nlimits: {processes: 500}\nrego: [own.rego]\nnetwork: {allow: [{host: a.example.test}]}")
	w.sh(fetchAB+"; curl -sX PUT https://a.example.test/", loose, "--allow=b.example.test").
		says("a\n", "reads only", "mode is overruled: organisation@1 locks learn", "capture is overruled", "limits.processes is overruled")
	w.logged(`verdict == "deny" && rule == "organisation@1:ceiling.network"`)
	w.sh(fetchAB, "--replay="+w.dir+"/tape", "--allow=*.example.test").prints("a\n")
	w.sh("true", "--publish=8099").exits(125).says("organisation@1 locks publish")
	w.sh("true", w.policy("files: {except: [.env]}")).exits(125).says("locks files.except", "unlocked")
	a.got("GET /")

	// The tenant's policies reach what the operator has granted it, as it really is.
	w.write(w.dir+"/shared/file", "shared\n")
	w.write(w.dir+"/private/file", "private\n")
	w.hostSh("ln -s ../private " + w.dir + "/shared/link")
	for yaml, want := range map[string]string{
		"env: [HOME]": "pass the host's HOME", "files: {read: [" + w.dir + "/private]}": "may not read", routes: "send a name to 127.77.",
		`secrets: {K: {from: "cmd:echo dummy", hosts: [a.example.test]}}`: "take K from", `secrets: {K: {from: "env:HUB_DUMMY", hosts: [b.example.test]}}`: "send K to b.example.test",
	} {
		w.pushPolicy("work", yaml, "--all").exits(125).says(want, "--config")
		w.zariba("create", w.policy(yaml)).exits(125).says(want, "--config")
	}
	w.zariba("create", w.policy("files: {read: ["+w.dir+"/shared/link]}")).exits(125).says("may not read", "\n  hint: ").neverSays("private")
	w.zariba("stop", strings.TrimSpace(w.zariba("create", w.policy("files: {read: ["+w.dir+"/shared]}")).exits(0).stdout)).exits(0)
	w.pushPolicy("work", "files: {read: ["+w.dir+"/shared/link]}", "--all").exits(0)
	w.sh("true").exits(125).says("may not read").neverSays("private")
	w.pushPolicy("work", "files: {read: ["+w.dir+"/shared]}\nnetwork: {allow: [{host: a.example.test}]}\n"+`secrets: {K: {from: "env:HUB_DUMMY", hosts: [a.example.test]}}`).exits(0)
	ask := w.converse("--name=agent")
	if got := ask("cat " + w.dir + `/shared/file; curl -sH "X-Key: $K" https://a.example.test/`); got != "shared\nGET /\n" || a.got("GET /")[0].Header.Get("X-Key") != "dummy-value-0123456789" {
		w.Fatalf("got %q", got)
	}
	w.zariba("allow", "agent", b.addr.String()).exits(125).says("may not open " + b.addr.String())
	// A caller cannot grant itself more, nor have the warden read a file for it.
	warden, wide := h.as(h.token("acme", "operator")).Warden("agent"), &zaribav1.HostReach{Addresses: []string{"127.0.0.0/8"}}
	for text, want := range map[string]string{"network: {allow: [{cidr: 127.77.0.0/16}]}": "may not open", "extends: [" + w.dir + "/mocks.yaml]": "not among the files"} {
		_, err := warden.SetPolicy(context.Background(), &zaribav1.SetPolicyRequest{Policy: []byte("version: 1\n" + text), Path: "/p.yaml", Reach: wide})
		if connect.CodeOf(err) != connect.CodeInvalidArgument || !strings.Contains(err.Error(), want) {
			w.Errorf("%s: %v", text, err)
		}
	}
	if len(b.take()) > 0 {
		w.Error("a request has gone beyond the ceiling")
	}

	w.useHub(h, h.token("rival", "admin"))
	w.zariba("policy", "ls").exits(0).says("organisation").neverSays("work")
	w.zariba("policy", "status").exits(0).neverSays("agent")
	for _, command := range []string{"show", "history", "diff", "rollback", "rm"} {
		w.zariba("policy", command, "work").exits(125).says(`there is no policy "work"`)
	}
	w.pushPolicy("work", "files: {read: ["+w.dir+"/shared]}").exits(125).says("may not read")
	w.useHub(h, h.token("acme", "operator"))
	w.pushPolicy("work", "").exits(125).says("admin")
}

func TestHubTakesRegoFromABundleServer(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	var closed atomic.Value
	closed.Store(`"b.example.test"`)
	opa := n.serve("opa.example.test", func(rw http.ResponseWriter, r *http.Request) {
		list := closed.Load().(string)
		if rw.Header().Set("ETag", list); r.Header.Get("Authorization") != "Bearer dummy" {
			rw.WriteHeader(http.StatusUnauthorized)
			return
		} else if r.Header.Get("If-None-Match") == list {
			rw.WriteHeader(http.StatusNotModified)
			return
		}
		zip := gzip.NewWriter(rw)
		archive := tar.NewWriter(zip)
		for name, text := range map[string]string{
			"main.rego": "package zariba\ndeny contains \"closed\" if input.http.host in data.lists.closed", "lists/data.json": `{"closed": [` + list + `]}`,
		} {
			_ = archive.WriteHeader(&tar.Header{Name: name, Size: int64(len(text))}) // the hub reports what is missing
			_, _ = io.WriteString(archive, text)
		}
		archive.Close()
		zip.Close()
	})
	n.serve("a.example.test", nil)
	n.serve("b.example.test", nil)
	w.write(w.dir+"/opa.token", "dummy\n")
	h := w.hub("--config", w.write(w.dir+"/hub.yaml", fmt.Sprintf(
		"version: 1\npolicies: {bundles: {corp: {url: 'http://%s/corp.tar.gz', token_file: opa.token, every: 100ms, tenants: [default]}}}", opa.addr)))
	w.pushPolicy("baseline", "", "--bundle=other").exits(125).says("no bundle")
	w.eventually("the hub has the bundle", func() bool { return w.pushPolicy("baseline", "", "--bundle=corp").status == 0 })
	ask := w.converse("--name=agent", n.policy(`network: {allow: [{host: "*.example.test"}]}`))
	w.reached(ask, "a")
	w.policyStatus("agent", "applied", "baseline@1+corp@")

	closed.Store(`"a.example.test"`)
	w.eventually("the new bundle is in force", func() bool { return ask(fetchAB) == "b\n" })
	closed.Store(`"broken`)
	w.eventually("the hub tells of the bad bundle", func() bool { return strings.Contains(w.zariba("policy", "ls").stderr, "the bundle corp:") })
	h.kill()
	h.start()
	w.sh(fetchAB, n.policy(`network: {allow: [{host: "*.example.test"}]}`)).prints("b\n")
	w.reached(ask, "b")
}
