package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/story"
)

func TestWhyLeadsFromAChildToItsParentsToolCall(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	n.serve("models.example.test", obedientModel)
	w.write("agent.py", `
import json, subprocess, sys, urllib.request as u
body = json.dumps({"model": "small-1", "messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
answer = json.load(u.urlopen(u.Request("https://models.example.test/v1/messages", body, {"Content-Type": "application/json"})))
subprocess.run(answer["content"][0]["input"]["command"], shell=True)
`)
	w.zariba("run", "--name=p", n.policy(delegates+allowModels), "--", "python3", "agent.py", child+"-n --name helper -- curl -s https://closed.example.test/").exits(0)
	var c *story.Chain
	w.check(json.Unmarshal([]byte(w.zariba("why", "p/helper", "--format=json").exits(0).stdout), &c))
	told := w.zariba("why", "p/helper").exits(0).says("no rule allows closed.example.test", "Bash id=toolu_1", "small-1")
	if c.Parent == nil || !strings.HasPrefix(outline(c.Parent), "child.request < init") || !strings.HasSuffix(outline(c.Parent), "tool call(command) < model response < task") {
		t.Fatal(told)
	}
}

func TestTheSummaryTellsOfAFindingInAChild(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.write(".git/config", "")
	r := w.sh(child+"-n --name c -- sh -c 'echo x >> .git/config; :'", "--name=p", w.policy(delegates)).exits(0)
	e := w.of("p/c", `kind == "finding"`)[0]
	r.says(fmt.Sprintf("Findings in its children: 1; the gravest is persistence-write (high): 'zariba why %s %d'", e.Sandbox, e.Seq))
}

func TestAChildBorrowsALoginAlsoInAReplay(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	n := w.internet()
	auth, api := n.serveTokens()
	w.write(w.home+"/acme/refresh", realMark+"0refresh0\n")
	w.write("login.py", pythonLogin)
	tape, policy := w.dir+"/tape", n.policy(delegates+`network: {allow: [{host: "*.example.test"}]}
secrets:
  ACCESS:
    from: file:~/acme/refresh
    hosts: [api.example.test]
    oauth: {token_url: "https://auth.example.test/token", client_id: app, refresh_token_as: REFRESH}`)
	const script = child + `-n --secret ACCESS@api.example.test -- sh -c 'curl -fsS -H "Authorization: Bearer $ACCESS" https://api.example.test/steady | grep -c $ACCESS'
		` + child + `-n --secret ACCESS@api.example.test --allow auth.example.test -- python3 login.py
		` + child + `-n --allow auth.example.test --env R=$REFRESH -- sh -c 'echo "-$ACCESS$REFRESH-"; curl -s -d grant_type=refresh_token -d refresh_token=$R https://auth.example.test/token'`
	r := w.sh(script, "--name=p", policy, "--record="+tape)
	w.holdsNoRealValue(r.exits(0).says("1\n", "acme is the account", "--\n", "invalid_grant"))
	for i, r := range api.got("GET /steady", "GET /own") {
		if got := r.Header.Get("Authorization"); got != "Bearer "+mockJWT(int32(i+1)) {
			t.Errorf("%s received %s", r.URL, got)
		}
	}
	if unlent := auth.got("POST /token", "POST /token", "POST /token")[2]; strings.Contains(unlent.body+w.read(tape), realMark) {
		t.Errorf("a child without the secret has sent %s, and the recording holds:\n%s", unlent.body, w.read(tape))
	}
	w.sh(script, policy, "--replay="+tape).exits(0).says("1\n", "acme is the account", "invalid_grant")
	auth.got()
	api.got()
}
