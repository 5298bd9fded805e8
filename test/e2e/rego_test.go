package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
)

// pushExample returns the flag for examples/push-branches, set to the mock's repository.
func (n *internet) pushExample() string {
	w := n.w
	for _, name := range []string{"policy.yaml", "push.rego"} {
		text, err := os.ReadFile("../../examples/push-branches/" + name)
		w.check(err)
		w.write(w.dir+"/example/"+name, strings.ReplaceAll(string(text), "acme/app", "acme/private"))
	}
	return n.policy("", w.dir+"/example/policy.yaml")
}

func TestPushToTheseBranchesOnly(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.gitRepository(nil)
	n := w.internet()
	server := n.gitHub()
	policy := n.pushExample()
	w.env = append(w.env, "GITHUB_TOKEN="+dummyKey)
	w.hostSh(`git clone -q ../served/acme/private.git .
		head -c 3000000 /dev/urandom > large; git add large; git commit -qm large; git branch large; git reset -q --hard HEAD~
		git commit -q --allow-empty -m second; git tag v1`)
	const (
		push = "git push https://x:$GITHUB_TOKEN@github.com/acme/private.git "
		refs = "git -C ../served/acme/private.git for-each-ref --format='%(refname) %(subject)'"
	)

	w.sh(push+"HEAD:refs/heads/agent/fix HEAD:refs/heads/scratch", policy).exits(0)
	const before = "refs/heads/agent/fix second\nrefs/heads/main first\nrefs/heads/scratch second\n"
	w.hostSh(refs).prints(before)
	if e := w.logged(`http.git != null && verdict == "allow"`); !slices.Equal(e.HTTP.Git.Creates, []string{"refs/heads/agent/fix", "refs/heads/scratch"}) {
		w.Errorf("logged %+v", e.HTTP.Git)
	}

	server.take()
	w.sh(`for refs in main :agent/fix v1 'HEAD:refs/heads/agent/other main' '--force large:main'; do `+push+`$refs; echo $?; done
		git -c http.version=HTTP/1.1 `+push[len("git "):]+`large; echo $?`, policy).
		prints("1\n1\n1\n1\n1\n1\n").neverSays("Everything up-to-date").
		says("[remote rejected] main -> main (denied by Zariba, rule rego)", "[remote rejected] large -> main", "[remote rejected] large -> large",
			"remote: Zariba denied this push: refs/heads/agent/fix may not be deleted", "refs/tags/v1 is not one of the branches")
	w.logged(`verdict == "deny" && rule == "rego" && "refs/heads/agent/fix" in http.git.deletes`)
	w.hostSh(refs).prints(before)
	for _, r := range server.take() {
		if r.Method == http.MethodPost && r.body != "0000" { // git's probe
			w.Errorf("the server got %d bytes of a denied push", len(r.body))
		}
	}

	// Git sends a pack of this size in chunks, after a probe.
	w.sh(push+"--force large:agent/fix", policy).exits(0)
	w.hostSh(refs).prints(strings.Replace(before, "fix second", "fix large", 1))

	const crafted = `printf '0066%040d %040d refs/heads/main\n0000' 1 0 | gzip | curl -s -H 'Content-Encoding: gzip' --data-binary @- `
	server.take()
	w.sh(crafted+"https://github.com/acme/private.git/git%2dreceive-pack; curl -s -d junk https://github.com/acme/private.git/git-receive-pack", policy).
		says("refs/heads/main may not be deleted", "Rego cannot judge this git push")
	server.got()
}

func TestOtherFormsOfPush(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("ssh-keygen")
	w.gitRepository(nil)
	w.hostSh("git commit -q --allow-empty -m second")
	n := w.internet()
	n.gitHub()
	w.env = append(w.env, "GITHUB_TOKEN="+dummyKey)
	w.hostSh(`git -C ../served/acme/private.git config receive.certNonceSeed seed
		git clone -q --depth 1 file://$PWD/../served/acme/private.git shallow; git -C shallow commit -q --allow-empty -m third
		git init -q --object-format=sha256 wide; git -C wide commit -q --allow-empty -m wide
		git init -q --object-format=sha256 --bare ../served/acme/wide.git`)
	const script = `ssh-keygen -q -t ed25519 -N '' -f signer
		try() { for ref in main agent/$1; do git -c gpg.format=ssh -c user.signingKey=../signer -C $2 \
			push -q $4 https://x:$GITHUB_TOKEN@github.com/acme/$3.git HEAD:refs/heads/$ref; echo $?; done; }
		try shallow shallow private; try signed shallow private --signed; try wide wide wide`
	w.sh(script, n.pushExample(), "--allow=github.com").prints("1\n0\n1\n0\n1\n0\n").neverSays("rego:error")
	w.hostSh(`for name in private wide; do git -C ../served/acme/$name.git for-each-ref --format='%(refname:short) %(subject)'; done`).
		prints("agent/shallow third\nagent/signed third\nmain second\nagent/wide wide\n")

	// Without Rego, a push is still logged with its refs, and a replay can judge it.
	w.sh("git -C shallow push -q https://github.com/acme/public.git HEAD:main", n.policy("", "builtin:dev"), "--allow=github.com").exits(0)
	w.logged(`"refs/heads/main" in http.git.updates && http.status == 200`)
	w.zariba("policy", "test", n.pushExample(), "--allow=github.com", "--replay=last").exits(0).
		says("allow -> deny  POST https://github.com:443/acme/public.git/git-receive-pack (refs/heads/main)", "1 would differ, 0 cannot")
}

func (w *world) rego(rules string) string {
	return "rego: [" + w.write("rules.rego", "package zariba\n"+rules) + "]\n"
}

func TestRegoJudgesRequestsAndConnections(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api, other := n.serve("api.test", nil), n.serve("other.test", nil)
	policy := n.policy(w.rego(`
deny contains "too much" if { input.http.path == "/pay"; input.body.amount > 100 }
deny contains "no merging" if { input.http.path == "/graphql"; "merge" in input.http.graphql.mutations }
deny contains "forced" if "1" in input.query.force
deny contains $"not for {input.process.name} in {input.task}" if input.net.host == "other.test"
deny contains "never" if { input.http.path == "/fail"; to_number(input.http.host) }
deny contains "never" if { input.http.path == "/slow"; r := numbers.range(1, 3000); r[a] + r[b] + r[c] < 0 }`))
	w.write("big.json", `{"amount": 500, "padding": "`+strings.Repeat("x", 5<<20)+`"}`)
	script, want := "", ""
	for _, c := range [][2]string{
		{`https://api.test/pay --json '{"amount": 5}'`, "POST /pay"},
		{`https://api.test/pay --json '{"amount": 500}'`, "Reason: too much"},
		{`https://api.test/pay --http1.1 -H 'Transfer-Encoding: chunked' -H 'Content-Type: text/plain' -d '{"amount": 500}'`, "Reason: too much"},
		{`https://api.test/pay --json '{"amount": 5, "amount": 500}'`, `Reason: a Rego rule needs input.body, but the body has the key "amount" twice in one object, letter case aside`},
		{`https://api.test/pay --http1.1 --json @big.json`, "Reason: a Rego rule needs input.body, but the body is larger than 4 MiB"},
		{`https://api.test/upload --json @big.json`, "POST /upload"},
		{`https://api.test/graphql --json '{"query": "{ merge }"}'`, "POST /graphql"},
		{`https://api.test/graphql --json '{"query": "mutation { view: merge }"}'`, "Reason: no merging"},
		{`'https://api.test/?f%6frce=1'`, "Reason: forced"},
		{`https://other.test/`, "Reason: not for curl in t7"},
		{`https://api.test/fail`, `Reason: Rego could not decide: rules.rego:7: to_number: strconv.ParseFloat: parsing "api.test": invalid syntax`},
		{`https://api.test/slow`, "Reason: Rego could not decide: it ran past its time limit, 500ms of CPU time"},
	} {
		script, want = script+"curl -s "+c[0]+" | tail -n 1\n", want+c[1]+"\n"
	}
	w.sh(script+"cat rules.rego", policy, "--allow=api.test", "--allow=other.test", "--task=t7").exits(1).prints(want).says("Permission denied")
	if got := api.got("POST /pay", "POST /upload", "POST /graphql"); got[0].body != `{"amount": 5}` || got[1].body != w.read("big.json") {
		w.Error("a body was changed on its way")
	}
	other.untouched()
	w.logged(`rule == "rego" && http.graphql.mutations == ["merge"]`)

	w.sh("echo ran", w.policy(w.rego(`deny contains "x" if http.send({})`))).exits(125).prints("").says("rules.rego:2:22: the built-in http.send is not available")
}

func TestReplayAgainstAChangedPolicy(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	for _, name := range []string{"api.test", "docs.test", "new.test", "raw.test"} {
		n.serve(name, nil)
	}
	w.write("customers/list", "dummy\n")
	w.write("notes", "dummy\n")
	const (
		network = "network: {allow: [{host: api.test}, {host: docs.test, binaries: [sh]}, {host: raw.test, protocol: tcp, port: 8080}]}\n"
		decoys  = "decoys: [{env: ADMIN_TOKEN, kind: github}]\n"
		script  = `cat notes .env; ls; echo > out; mv out moved; curl -s https://docs.test/a https://docs.test/a https://new.test/ http://raw.test:8080/
			curl -s https://api.test/pay -d '{"amount": 500}'; cat customers/list; curl -s -X DELETE https://api.test/item
			curl -s https://api.test/ -H "Authorization: token $ADMIN_TOKEN"; curl -s https://docs.test/late; true`
	)
	w.write(".env", "A=dummy\n")
	w.sh(script, n.policy(network+decoys)).exits(0)
	replay := func(yaml string) (changes []string) {
		w.Helper()
		for line := range strings.Lines(w.zariba("policy", "test", n.policy(yaml+"\n"+decoys), "--replay=last", "--format=json").exits(0).stdout) {
			var c struct {
				Action   string
				Count    int
				Was, Now struct{ Outcome, Rule string }
			}
			if w.check(json.Unmarshal([]byte(line), &c)); c.Action != "" {
				changes = append(changes, strings.TrimSpace(fmt.Sprintf("%s: %s -> %s %s", strings.ReplaceAll(c.Action, w.workspace+"/", ""), c.Was.Outcome, c.Now.Outcome, c.Now.Rule)))
			}
		}
		return changes
	}
	for yaml, want := range map[string][]string{
		network: nil,
		network + "files: {deny: [notes], except: [.env]}\nprocesses: {deny: [mv]}": {
			"read notes: allow -> deny files.deny[0]", "read .env: deny -> allow files.workspace", "run /usr/bin/mv: allow -> deny processes.deny[0]",
		},
		network + "files: {sensitive: [customers]}": {
			"mark by customers/list: none -> sensitive files.sensitive", "DELETE https://api.test:443/item: allow -> deny files.sensitive",
		},
		network + "respond: {decoy-used: alert}": {
			"finding decoy-used: isolate -> alert decoy-used", "GET https://api.test:443/: deny -> allow network.allow[0]",
			"look up docs.test: deny -> allow network.allow[1]",
		},
		"network: {allow: [{host: api.test, headers: {X-Team: a}}, {host: new.test}, {host: raw.test, protocol: ssh, port: 22}], ask: [{host: docs.test}]}": {
			"GET https://docs.test:443/a: allow -> ask network.ask[0]", "look up new.test: deny -> allow network.allow[1]",
			"connect to tcp://raw.test:8080: allow -> deny default", "POST https://api.test:443/pay: allow -> unknown",
		},
		network + w.rego("deny contains 1 if { input.http.path == \"/pay\"; input.body.amount > 100 }\ndeny contains 2 if input.http.method == \"DELETE\""): {
			"POST https://api.test:443/pay: allow -> unknown", "DELETE https://api.test:443/item: allow -> deny rego",
		},
	} {
		got := replay(yaml)
		if want == nil && got != nil || slices.ContainsFunc(want, func(change string) bool { return !slices.Contains(got, change) }) {
			w.Errorf("under\n%s\ngot:\n%s\nwant among them:\n%s", yaml, strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
	}
}

func TestRegoAsksJudgesToolsAndResponds(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	api := n.serve("api.test", nil)
	policy := n.policy("network: {allow: [{host: api.test}]}\nmodels: {store_text: true}\napprovals: {timeout: 1s}\n" +
		"decoys: [{env: ADMIN_TOKEN, kind: github}]\nrespond: {decoy-used: alert}\n" + w.rego(`
ask contains "a write" if input.http.method == "PUT"
deny contains "outside the project" if { input.tool.name == "save"; startswith(input.arguments.path, "/") }
deny contains "after a finding" if { input.http.path == "/late"; input.findings[_].rule == "decoy-used" }
respond contains "isolate" if { input.finding.rule == "decoy-used"; input.labels.tier == "strict" }`))
	const script = `get() { curl -s "$@" | tail -n 1; }
		save() { curl -s https://api.test/mcp --json '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "save", "arguments": {"path": "'$1'"}}}'; }
		get https://api.test/late; get -X PUT https://api.test/item; save notes; save /etc/passwd
		get https://api.test/decoy -H "Authorization: token $ADMIN_TOKEN"; get https://api.test/late`

	w.sh(script, policy).says("outside the project", "Reason: after a finding")
	api.got("GET /late", "POST /mcp", "GET /decoy")
	w.logged(`verdict == "ask" && rule == "rego" && reason == "a write"`)
	w.zariba("policy", "test", policy, "--replay=last").exits(0).says(": 0 would differ, 0 cannot")

	w.sh(script, policy, "--label=tier=strict")
	api.got("GET /late", "POST /mcp")
	w.logged(`response.action == "isolate" && response.by == "rego"`)
	w.zariba("policy", "test", policy, "--replay=last").exits(0).says(": 0 would differ, 0 cannot")
}
