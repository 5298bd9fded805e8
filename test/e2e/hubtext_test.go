package e2e

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// inert checks that a terminal would take all of the output as text, and no part of hostileWords as a line of its own.
func (r result) inert() result {
	r.t.Helper()
	all := r.stdout + r.stderr
	if strings.ContainsFunc(all, func(c rune) bool { return c != '\n' && !unicode.IsPrint(c) }) || !utf8.ValidString(all) ||
		strings.Contains(all, "\nforged") || strings.Contains(all, ": forged") {
		r.t.Errorf("not all is text: %.3000q", all)
	}
	return r
}

const (
	// hostileLabel has what gets past the check of a label or a reason, and hostileWords all the rest.
	hostileLabel = "<img src=x onerror=alert(1)>\u202e\u2028"
	hostileWords = hostileLabel + "\x1b]0;title\a\x1b[2J\u009b31m\r\t\nforged"
)

func TestHubShowsHostileTextAsText(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl", "python3")
	h, n := w.hub(), w.internet()
	n.serve("api.example.test", nil)
	w.write("ask.py", `import os, socket, sys
words = os.fsencode(sys.argv[1])
label = words[:60]
dns = socket.socket(type=socket.SOCK_DGRAM)
server = [line.split()[1] for line in open("/etc/resolv.conf") if line.startswith("nameserver")][0]
dns.sendto(b"\0\1\1\0\0\1\0\0\0\0\0\0" + bytes([len(label)]) + label + b"\4test\0\0\1\0\1", (server, 53))
dns.recv(512)
open(words + b"\xff", "w")
with socket.create_connection(("api.example.test", 80)) as web:
    web.sendall(b"GET /" + words.split(b"\x1b")[0].replace(b" ", b"+") + b" HTTP/1.1\r\nHost: api.example.test\r\n\r\n")
    web.recv(512)
`)
	id := w.detach("--name=odd", "--label=by="+hostileLabel, "--task="+hostileWords, n.policy("network: {ask: [{host: api.example.test}]}"), "--",
		"sh", "-c", `python3 ask.py "$0"; sleep infinity`, hostileWords)
	q := w.questions(1)[0]
	hosted := strings.TrimSpace(w.zariba("create", "--label=by="+hostileLabel, "--", "sh", "-c", "sleep infinity", hostileWords).exits(0).inert().stdout)
	policy := w.write("odd.yaml", "version: 1\n# <img src=x>\n")

	// A reason may be refused for its control characters, so each is given in both forms.
	for _, words := range []string{hostileWords, hostileLabel} {
		for _, command := range [][]string{
			{"finding", id, "--rule=odd", "--severity=low", "--message", words, "--binary=/" + words},
			{"block", "bad.example.test", "--reason", words},
			{"policy", "push", "odd", policy, "--note", words, "--selector=by=" + hostileLabel},
			{"pool", "set", "odd", "--size=0", "--label=by=" + hostileLabel, "--", "echo", words},
			{"blocklist", "set", "odd", w.write("list.txt", "a.example\n"+strings.ReplaceAll(words, "\nforged", "")+"\n")},
		} {
			if r := w.zariba(command...).inert(); words == hostileLabel && r.status != 0 {
				t.Errorf("%q: %v", command, r)
			}
		}
		for _, command := range [][]string{
			{"allow", id, words}, {"stop", words}, {"isolate", "--selector=a=" + words}, {"approve", id + "-" + words}, {"token", "create", words, "--role=viewer"},
			{"token", "revoke", words}, {"block", words}, {"snapshot", id, words}, {"snapshots", "rm", words}, {"exec", id, "--user", words, "--", "true"},
			{"cp", id + ":/" + words, "out"}, {"capture", id, "-o=f", "--host", words}, {"findings", "ack", words}, {"whoami", "--tenant", words},
		} {
			w.zariba(command...).inert().neverSays("panic")
		}
	}
	w.zariba("snapshot", hosted, "odd").exits(0).inert()
	var finding struct{ ID string }
	w.eventually("the hub has the findings", func() bool {
		return json.NewDecoder(strings.NewReader(w.zariba("findings", "--rule=external:odd", "--format=json").exits(0).stdout)).Decode(&finding) == nil
	})
	w.zariba("findings", "ack", finding.ID, "--note", hostileLabel).exits(0).inert()

	// A node names itself, and is no more trusted than its workload.
	lone, err := h.client.Link.Enrol(t.Context(), &zaribav1.EnrolRequest{Node: hostileWords, Command: []string{hostileWords}, LogKey: make([]byte, 32)})
	w.check(err)
	w.zariba("diff", lone.GetSandbox()).exits(125).inert().says("img")

	show := func(commands ...string) {
		t.Helper()
		for _, command := range commands {
			args := strings.Fields(strings.ReplaceAll(command, "ID", id))
			if r := w.zariba(args...).inert(); r.status != 0 || !strings.Contains(r.stdout, "img") {
				t.Errorf("%s shows nothing of the text: %v", command, r)
			}
			if r := w.zariba(append(args, "--format=json")...).inert(); r.status != 0 {
				t.Errorf("%s: %v", command, r)
			}
		}
	}
	show("ls", "approvals", "approvals ID", "events ID", "events", "events --group-by=task", "why ID", "report ID",
		"findings", "blocks", "audit", "snapshots", "policy history odd")
	for _, command := range []string{"pool ls", "pool ls --format=json", "inventory", "inventory ID", "blocklist ls", "policy ls", "policy status", "policy show odd", "policy learn ID", "verify ID", "responses", "token ls"} {
		if r := w.zariba(strings.Fields(strings.ReplaceAll(command, "ID", id))...).inert(); r.status != 0 {
			t.Errorf("%s: %v", command, r)
		}
	}
	w.zariba("reject", q.ID).exits(0).inert().says("img")
	w.zariba("evidence", id, "-o", "odd.tar", "--resume").exits(0).inert()
	w.zariba("verify", "odd.tar").exits(0).inert()

	served, err := h.client.Cases.GetReport(t.Context(), &zaribav1.GetReportRequest{Sandbox: id, Html: true})
	w.check(err)
	for _, page := range []string{served.GetHtml(), w.zariba("report", id, "--format=html").exits(0).stdout} {
		if strings.Contains(page, "<img") || !strings.Contains(page, "&lt;img src=x") || strings.ContainsAny(page, "\x1b\a\u009b\u202e\u2028") {
			t.Errorf("not all is text in the page: %.3000q", page)
		}
	}
	w.zariba("halt", "--reason", hostileLabel, "--wait=100ms").inert()
	w.zariba("blocks").exits(0).inert()
	w.sh("true").exits(125).inert().says("img")
	w.zariba("ls").exits(0).inert()
}
