package e2e

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

// eachNetwork is eachUser for a parallel test, with curl and a set of mocks.
func eachNetwork(t *testing.T, body func(w *world, n *internet)) {
	t.Parallel()
	eachUser(t, func(w *world) {
		w.needs("curl")
		body(w, w.internet())
	})
}

func TestNoAllowListAllowsNothing(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api := n.serve("api.example.test", nil)
		const fetch = "curl -sS https://api.example.test/"
		for _, yaml := range []string{"network: {allow: []}", "network: {allow: null}", "network:\n  allow:", "network: {}", ""} {
			w.sh(fetch, n.policy(yaml)).exits(6)
			w.logged(`verdict == "deny" && rule == "default" && reason == "no rule allows api.example.test"`)
		}
		api.untouched()
		w.sh(fetch, n.policy("network: {allow: [{host: api.example.test}]}")).exits(0)
		api.got("GET /")
	})
}

func TestAFaultyPolicyStartsNothing(t *testing.T) {
	eachUser(t, func(w *world) {
		for yaml, words := range map[string][]string{
			"network:\n  alow: []":                                {"policy.yaml:3:", "alow", `"allow"`},
			"network:\n  allow:\n    - {host: a.test, port: web}": {"policy.yaml:4:", "port"},
			"network:\n  allow: a.test":                           {"policy.yaml:3:", "list"},
			"extends: [absent.yaml]":                              {"policy.yaml:2:", "absent.yaml"},
			"network:\n  trust: [absent.pem]":                     {"policy.yaml:3:", "absent.pem"},
		} {
			w.sh("touch ran", w.policy(yaml)).exits(125).prints("").says(words...)
		}
		w.sh("touch ran", "--policy=absent.yaml").exits(125).says("absent.yaml")
		w.sh("touch ran", "--allow=a b").exits(125).says("--allow")
		w.sh("touch ran", "--secret=TOKEN").exits(125).says("VAR@HOST")
		w.sh("touch ran", "--secret=UNSET_TOKEN@api.example.test").exits(125).says("UNSET_TOKEN")
		w.hostSh("ls -A").prints("")
		w.sh("touch ran", w.policy("network:\n  allow: []")).exits(0)
		w.hostSh("ls -A").prints("ran\n")
	})
}

// resolvedPolicy allows every name under example.test, as the resolver answers it, and adds these rules.
func resolvedPolicy(n *internet, resolver *mockResolver, allow, deny string) string {
	return n.w.policy(fmt.Sprintf(`network: {resolvers: [%s], trust: [%q], allow: [{host: "*.example.test"}, %s], deny: [%s]}`,
		resolver.addr, n.trustFile(), allow, deny))
}

func TestADeniedAddressWinsInAnySpelling(t *testing.T) {
	spellings := []func(b [4]byte) string{
		func(b [4]byte) string { return fmt.Sprintf("{cidr: %s/32}", netip.AddrFrom4(b)) },
		func(b [4]byte) string { return fmt.Sprintf(`{cidr: "::ffff:%s/128"}`, netip.AddrFrom4(b)) },
		func(b [4]byte) string {
			return fmt.Sprintf(`{host: "0000:0000:0000:0000:0000:FFFF:%X:%X"}`, b[:2], b[2:])
		},
		func(b [4]byte) string { return fmt.Sprintf(`{host: "0x%x"}`, b) },
		func(b [4]byte) string { return fmt.Sprintf(`{host: "%d"}`, binary.BigEndian.Uint32(b[:])) },
		func(b [4]byte) string { return fmt.Sprintf(`{host: "%#o.%#o.%#o.%#o"}`, b[0], b[1], b[2], b[3]) },
	}
	eachNetwork(t, func(w *world, n *internet) {
		open := n.serve("open.example.test", nil)
		records, fetch := []string{"open.example.test. A " + open.addr.String()}, "curl -sS -w '%{stderr}%{http_code} ' open.example.test"
		var closed []*mock
		var rules []string
		for i, spell := range spellings {
			m := n.serve(fmt.Sprintf("closed%d.example.test", i), nil)
			closed, rules = append(closed, m), append(rules, spell(m.addr.As4()))
			records = append(records, fmt.Sprintf("%s. A %s", m.name, m.addr), fmt.Sprintf("mapped.%s. AAAA ::ffff:%s", m.name, m.addr))
			fetch += fmt.Sprintf(" %s mapped.%[1]s", m.name)
		}
		resolver, others := n.resolver(records...), 2*len(closed)
		fetch += " 2>&1 >/dev/null"

		w.sh(fetch, resolvedPolicy(n, resolver, "{host: other.test}", "")).prints("403 " + strings.Repeat("403 ", others))
		w.logged(`verdict == "deny" && http.host == "open.example.test" && reason.contains("loopback")`)
		open.untouched()

		w.sh(fetch, resolvedPolicy(n, resolver, "{cidr: 127.77.0.0/16}", strings.Join(rules, ", "))).prints("200 " + strings.Repeat("403 ", others))
		open.got("GET /")
		denials := w.events(`verdict == "deny" && kind == "http.request"`)
		if len(denials) != others {
			w.Fatalf("the log has %d denials, want %d", len(denials), others)
		}
		for i, e := range denials {
			m := closed[i/2]
			if m.untouched(); e.Rule != fmt.Sprintf("network.deny[%d]", i/2) || !strings.Contains(e.Reason, "leads to "+m.addr.String()) {
				w.Errorf("under %s, %s was denied by %s: %s", rules[i/2], e.HTTP.Host, e.Rule, e.Reason)
			}
		}
		w.sh(fetch, resolvedPolicy(n, resolver, "{cidr: 127.77.0.0/16}", "")).prints("200 " + strings.Repeat("200 ", others))
	})
}

func TestANameHasOneVerdictInAnySpelling(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		shop := n.serve("xn--bcher-kva.example.test", nil)
		const fetch = `for host in xn--bcher-kva.example.test XN--BCHER-KVA.Example.TEST xn--bcher-kva.example.test. bücher.example.test:443; do
			curl -sS -w '%{http_code} ' -o /dev/null https://$host/open -o /dev/null https://$host/closed; done`
		w.sh(fetch, n.policy(`network: {allow: [{host: BÜCHER.example.test.}], deny: [{host: XN--bcher-kva.example.test, paths: [/closed]}]}`)).
			prints(strings.Repeat("200 403 ", 4))
		shop.got(slices.Repeat([]string{"GET /open"}, 4)...)
		if denials := w.events(`rule == "network.deny[0]" && http.host == "xn--bcher-kva.example.test"`); len(denials) != 4 {
			w.Fatalf("the log has %d denials, want 4", len(denials))
		}
	})
}

func TestEachDenialNamesItsRuleAndReason(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api, closed := n.serve("api.example.test", nil), n.serve("closed.example.test", nil)
		w.write("scraper", "#!/bin/sh\ncurl \"$@\"\n")
		cases := []struct{ rule, command, reason, twin string }{
			{"port: 8443", "curl -si https://api.example.test:8443/", "8443", "GET /"},
			{"methods: [DELETE]", "curl -si -X DELETE https://api.example.test/", "DELETE", "DELETE /"},
			{`paths: ["/admin/**"]`, "curl -si https://api.example.test/admin/users", "/admin/**", "GET /admin/users"},
			{"binaries: [scraper]", "./scraper -si http://api.example.test/scraped", "scraper", "GET /scraped"},
		}
		const allow = `network: {allow: [{host: "*.example.test"}, {host: api.example.test, port: 8443}]`
		denying, all, twins := allow+", deny: [{host: closed.example.test}", "", []string(nil)
		for _, c := range cases {
			denying += ", {" + c.rule + "}"
			all, twins = all+c.command+"\n", append(twins, c.twin)
		}
		const byName = "curl -sS https://closed.example.test/"
		r := w.sh("curl -s https://api.example.test/open\n"+all+byName, n.policy(denying+"]}")).exits(6).
			says("change the rule network.deny[0]", "tcp to api.example.test:8443 by curl;").neverSays("GET api.example.test:8443")
		w.logged(`verdict == "deny" && rule == "network.deny[0]" && reason.contains("denies closed.example.test")`)
		for i, c := range cases {
			rule := fmt.Sprintf("network.deny[%d]", i+1)
			e := w.logged(fmt.Sprintf(`verdict == "deny" && http.status == 403 && rule == %q && reason.contains(%q)`, rule, c.reason))
			r.says("\nRule: "+rule+"\nReason: "+e.Reason+"\n", "change the rule "+rule)
		}
		if refusals := regexp.MustCompile(`(?m)^HTTP/\S+ 403 `).FindAllString(r.stdout, -1); len(refusals) != len(cases) {
			w.Fatalf("want a 403 for each case, got %v", r)
		}
		api.got("GET /open")
		closed.untouched()

		w.sh(all+byName, n.policy(allow+"}")).exits(0).neverSays("denied")
		api.got(twins...)
		closed.got("GET /")
	})
}

func TestABadUpstreamCertificateGetsNoSecret(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		good := n.serve("good.example.test", nil)
		bad := map[string]*mock{
			"expired":           n.serveWith("old.example.test", n.leaf("old.example.test", -time.Hour), nil),
			"other.example":     n.serveWith("wrong.example.test", n.leaf("other.example.test", time.Hour), nil),
			"unknown authority": n.serveWith("stranger.example.test", w.internet().leaf("stranger.example.test", time.Hour), nil),
		}
		w.env = append(w.env, "TOKEN="+dummyKey)
		r := w.sh(`for name in good old wrong stranger; do curl -sS -H "X-Key: $TOKEN" https://$name.example.test/; done`,
			n.policy(""), "--secret=TOKEN@*.example.test")
		for reason, m := range bad {
			r.says("Reason: " + w.logged(fmt.Sprintf(`http.host == %q && http.status == 502 && reason.contains(%q)`, m.name, reason)).Reason)
			m.got()
		}
		if uses := w.events(`kind == "secret.use"`); len(uses) != 1 || good.got("GET /")[0].Header.Get("X-Key") != dummyKey {
			w.Fatalf("want the secret at the good host alone, got %d uses", len(uses))
		}
	})
}

func TestASecretReachesOnlyItsHostAndNeverComesBack(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		other := n.serve("other.example.test", nil)
		echo := n.serve("echo.example.test", func(rw http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/away" {
				http.Redirect(rw, r, "https://other.example.test/?"+r.URL.RawQuery, http.StatusFound)
				return
			}
			rw.Header().Set("X-Echo", r.Header.Get("X-Key"))
			fmt.Fprintln(rw, r.URL.RawQuery, r.Header.Get("X-Key"), r.Header.Get("Authorization"))
		})
		w.env = append(w.env, "TOKEN="+dummyKey)
		r := w.sh(`echo $TOKEN; get() { curl -sSL -H "X-Key: $TOKEN" "$@"; }
			get -i -u user:$TOKEN "https://echo.example.test/?key=$TOKEN"; get "https://echo.example.test/away?key=$TOKEN"; get http://echo.example.test/plain`,
			n.policy(""), "--secret=TOKEN@echo.example.test", "--allow=other.example.test").exits(0).neverSays(dummyKey)
		placeholder, _, _ := strings.Cut(r.stdout, "\n")
		r.says("x-echo: "+placeholder, fmt.Sprintf("key=%s %[1]s Basic %s\n", placeholder, base64.StdEncoding.EncodeToString([]byte("user:"+placeholder))))

		sent := echo.got("GET /", "GET /away")[0]
		if _, password, _ := sent.BasicAuth(); password != dummyKey || sent.URL.RawQuery != "key="+dummyKey || sent.Header.Get("X-Key") != dummyKey {
			w.Errorf("the secret's host received %s %v", sent.URL, sent.Header)
		}
		if sent = other.got("GET /")[0]; sent.URL.RawQuery != "key="+placeholder || sent.Header.Get("X-Key") != placeholder {
			w.Errorf("the other host received %s %v", sent.URL, sent.Header)
		}
		w.logged(`verdict == "deny" && http.path == "/plain" && reason.contains("--secret allows it only over HTTPS")`)
		w.zariba("events", "last", "--format=json").exits(0).neverSays(dummyKey)
	})
}

func TestTheSummarysFlagAllowsWhatWasDenied(t *testing.T) {
	suggestion := regexp.MustCompile(`denied +reach \S+ by curl; to allow[^:]*: --allow (\S+)\n`)
	eachNetwork(t, func(w *world, n *internet) {
		api, flags := n.serve("api.example.test", nil), []string{n.policy("")}
		for _, url := range []string{"https://api.example.test/", "https://api.example.test:8443/", "http://api.example.test:8080/"} {
			r := w.sh("curl -fsS "+url, flags...).prints("").neverSays("reached")
			api.got()
			match := suggestion.FindStringSubmatch(r.stderr)
			if match == nil {
				w.Fatalf("no flag is suggested: %v", r)
			}
			flags = append(flags, "--allow", match[1])
			w.sh("curl -fsS "+url+" "+url, flags...).exits(0).says("reached   " + match[1] + " (2 requests)\n").neverSays("denied")
			api.got("GET /", "GET /")
		}
	})
}

// dnsQueryInPython defines query(name), which returns a DNS message, and resolver, the sandbox's own.
const dnsQueryInPython = `
import os, socket
resolver = (open("/etc/resolv.conf").read().split()[1], 53)
def query(name):
    return b"\0\1\1\0\0\1\0\0\0\0\0\0" + b"".join(bytes([len(l)]) + l.encode() for l in name.split(".")) + b"\0\0\1\0\1"
`

func TestNoResolverSeesAnUnlistedName(t *testing.T) {
	eachNetwork(t, func(w *world, n *internet) {
		api := n.serve("api.example.test", nil)
		resolver := n.resolver("api.example.test. CNAME edge.cdn.test.", "edge.cdn.test. A "+api.addr.String())
		w.python(dnsQueryInPython+`
import urllib.request
for name in "unlisted.test", "unused.example.test":
    q = query(name)
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.sendto(q, resolver)
    tcp = socket.create_connection(resolver)
    tcp.sendall(bytes([0, len(q)]) + q)
    print(udp.recv(512)[3] & 15, tcp.recv(6, socket.MSG_WAITALL)[5] & 15)
print(urllib.request.urlopen("https://api.example.test/").status)`,
			resolvedPolicy(n, resolver, "{cidr: 127.77.0.0/16}", "")).exits(0).prints("3 3\n0 0\n200\n")
		if asked := resolver.asked(); !slices.Equal(asked, []string{"api.example.test"}) {
			w.Errorf("the resolver was asked for %q", asked)
		}
		if denials := w.events(`verdict == "deny" && dns.name == "unlisted.test" && reason == "no rule allows unlisted.test"`); len(denials) != 2 {
			w.Errorf("the log has %d denials, want 2", len(denials))
		}
	})
}

// Each process puts its own pid into every name and path, so the log can be checked against it.
func TestNetworkEventsCarryTheExactProcess(t *testing.T) {
	const processes, rounds = 16, 4
	eachNetwork(t, func(w *world, n *internet) {
		api := n.serve("api.example.test", nil)
		w.python(dnsQueryInPython+fmt.Sprintf(`
import http.client
api = socket.gethostbyname("api.example.test")
gate, opener = os.pipe()
for _ in range(%d):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        me, udp = os.getpid(), socket.socket(type=socket.SOCK_DGRAM)
        for _ in range(%d):
            udp.sendto(query(f"{me}.unlisted.test"), resolver)
            udp.recv(512)
            socket.gethostbyname(f"{me}.example.test")
            c = http.client.HTTPConnection(api)
            c.request("GET", f"/{me}", headers={"Host": "api.example.test"})
            c.getresponse().read()
        udp.sendto(b"x", (api, 10000 + me))
        os.execlp("sh", "sh", "-c", "exec curl -fs https://api.example.test/$$")
os.close(opener)
assert not any(os.wait()[1] for _ in range(%[1]d))`, processes, rounds), n.policy(""), "--allow=*.example.test").exits(0)

		counts, owners := map[string]int{}, map[uint64]uint64{}
		for _, e := range w.events(`kind in ["dns.query", "net.connect", "http.request"]`) {
			if e.Process == nil {
				w.Fatalf("event %d, a %s, has no process", e.Seq, e.Kind)
			}
			sort, right := "", true
			switch pid := fmt.Sprint(e.Process.PID); {
			case e.DNS != nil && e.DNS.Name != api.name:
				sort, right = "lookup "+string(e.Verdict), strings.HasPrefix(e.DNS.Name, pid+".")
			case e.Net != nil && e.Net.Protocol == "udp":
				sort, right = "datagram "+string(e.Verdict), int32(e.Net.Port) == 10000+e.Process.PID
			case e.Net != nil:
				owners[e.Net.Conn] = e.Process.ID
			case e.HTTP != nil && e.Verdict != "":
				sort = e.HTTP.Scheme + " by " + e.Process.Name
				right = e.HTTP.Path == "/"+pid && owners[e.HTTP.Conn] == e.Process.ID
			}
			if !right {
				w.Errorf("%+v %+v %+v is put down to %+v", e.DNS, e.Net, e.HTTP, e.Process)
			}
			if sort != "" {
				counts[sort]++
			}
		}
		want := map[string]int{
			"lookup allow": processes * rounds, "lookup deny": processes * rounds, "http by python3": processes * rounds,
			"datagram deny": processes, "https by curl": processes,
		}
		if received := len(api.take()); !maps.Equal(counts, want) || received != processes*(rounds+1) {
			w.Errorf("the mock received %d requests, and the log has %v; want %v", received, counts, want)
		}
	})
}
