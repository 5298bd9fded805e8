package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func scanOf(host string) string {
	return `for port in $(seq 6990 7010); do (: </dev/tcp/` + host + `/$port) 2>/dev/null && echo $port; done; true`
}

// shellOn starts a shell whose input is a connection. It ends at once.
func shellOn(host string) string { return "sh -c true </dev/tcp/" + host + "/7000" }

func TestAScopeCoversItsTargetsAndNothingElse(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const strict = "respond: {medium: isolate, high: isolate}"
	w.peerGroup(
		[2]string{"agent", "networks: [one], x-zariba: {scope: [web, db], " + strict + "}"},
		[2]string{"web", "networks: [one, two], x-zariba: {" + strict + "}"},
		[2]string{"db", "networks: [two, three], x-zariba: {" + strict + "}"},
		[2]string{"other", "networks: [three], x-zariba: {scope: [{peer: web, port: 80}], network: {allow: [{peer: web}]}}"})

	w.inMember("agent", scanOf("web")+"; "+shellOn("web")).exits(0).prints("7000\n")
	w.inMember("web", scanOf("db")+"; "+shellOn("agent")+"; socat -u /dev/null TCP:agent:7000").exits(0).prints("7000\n")
	for service, rules := range map[string][]string{"agent": {"port-scan", "socket-shell"}, "web": {"port-scan", "socket-shell", "tunnel-tool"}} {
		for _, rule := range rules {
			w.memberLogged(service, fmt.Sprintf(`finding.rule == %q && finding.expected && finding.severity == "info"`, rule))
		}
		w.memberLacks(service, `response != null || finding != null && !finding.expected`)
	}
	w.memberLogged("db", `kind == "net.accept" && net.member.service == "web" && in_scope`)
	if report := w.zariba("report", "g/agent").exits(0).stdout; !strings.Contains(report, "(expected)") {
		w.Errorf("%s", report)
	}

	// A socket to a target excuses a tunnel only where there is no way out, and a shell only on the ports of the scope.
	const tunnel = "socat -u /dev/null TCP:127.0.0.1:7000 </dev/tcp/"
	w.inMember("web", tunnel+"agent/7000").exits(0)
	w.inMember("web", `python3 -c 'import os, socket; s = socket.socket(); os.dup2(s.fileno(), 0); os.execlp("sh", "sh", "-c", ": idle")'`).exits(0)
	w.memberLogged("web", `finding.expected && ": idle" in process.argv`)
	w.memberLacks("web", `finding != null && !finding.expected`)
	w.inMember("other", shellOn("web")).exits(0)
	w.memberLogged("other", `finding.rule == "socket-shell" && finding.severity == "high"`)
	w.inMember("db", tunnel+"web/7000")
	w.memberLogged("db", `finding.rule == "tunnel-tool" && finding.severity == "medium"`)
	w.zariba("release", "g/db").exits(0)

	// A target is no licence for what lies beyond it.
	w.inMember("db", shellOn("other")).exits(0)
	w.memberLogged("db", `finding.rule == "socket-shell" && finding.severity == "high"`)
	w.memberLogged("db", `response.action == "isolate"`)
	w.inMember("agent", scanOf(strings.TrimSpace(w.inMember("other", "hostname -i").stdout))).prints("")
	w.memberLogged("agent", `finding.rule == "port-scan" && finding.severity == "high" && finding.host == "other" && finding.peer`)
	w.inMember("agent", tells("tcp", "web", 7000, "hi")).exits(1)
}

func TestAScopeCoversHostsWithoutAGroup(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	n := w.internet()
	lab, _ := n.serve("lab.example.test", nil), n.serve("live.example.test", nil)
	policy := n.policy(`scope: [lab.example.test]
respond: {high: isolate}
network: {allow: [{host: lab.example.test}, {host: live.example.test}]}`)
	const fetch = "; curl -sf -o /dev/null https://lab.example.test/"
	w.zariba("run", policy, "--", "bash", "-c", scanOf("lab.example.test")+"; sh -c true </dev/tcp/lab.example.test/443"+fetch).exits(0).says("as its scope expects")
	w.logged(`finding.rule == "socket-shell" && finding.expected && process.stdio_remotes[0].endsWith(":443")`)
	w.logged(`http != null && in_scope`)
	lab.got("GET /")
	w.zariba("run", policy, "--", "bash", "-c", scanOf("live.example.test")+fetch).exits(6)
	w.logged(`finding.rule == "port-scan" && finding.severity == "high"`)
	lab.got()
}
