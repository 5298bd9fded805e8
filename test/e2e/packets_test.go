package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

func TestBothFamiliesReachAHostThatHasOnlyIPv4(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	m := n.serve("api.test", nil)
	w.sh(`set -e; curl -fsS -6 https://api.test/six; curl -fsS -4 https://api.test/four; curl -fsS https://api.test/any
		for addr in ::ffff:198.19.0.1 64:ff9b::198.19.0.1; do curl -fsS --connect-to "::[$addr]:" https://api.test/wrapped; done`,
		n.policy("network: {allow: [{host: api.test, binaries: [curl]}]}")).exits(0)
	m.got("GET /six", "GET /four", "GET /any", "GET /wrapped", "GET /wrapped")
	w.logged(`kind == "net.connect" && net.addr.startsWith("2001:2::") && net.host == "api.test" && process.name == "curl"`)
	if denied := w.events(`verdict == "deny" && kind == "net.connect"`); len(denied) > 0 {
		t.Errorf("got %+v", denied[0])
	}
}

func TestPingNeedsAnICMPRule(t *testing.T) {
	testneed.Program(t, "ping")
	// This is a setting of the tests' own network namespace.
	testneed.Unless(t, os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte(fmt.Sprint(0, " ", ordinaryUID)), 0) == nil, "needs ping sockets")
	eachUser(t, func(w *world) {
		rules := fmt.Sprintf("network: {hosts: {far.test: %s, web.test: %[1]s}, allow: [{host: far.test, protocol: icmp, binaries: [ping]}, {host: web.test}]}", newMockAddress())
		w.sh("ping -4 -c1 -W30 far.test && ping -6 -c1 -W30 far.test && ! ping -c1 -W2 web.test", w.policy(rules)).exits(0)
		if allowed := w.events(`verdict == "allow" && net.protocol == "icmp" && process.name == "ping"`); len(allowed) != 2 || allowed[0].Process.ID == allowed[1].Process.ID {
			w.Errorf("got %+v", allowed)
		}
		w.logged(`verdict == "deny" && net.protocol == "icmp" && net.host == "web.test" && process.name == "ping"`)
	})
}

func TestPingsCapabilityOpensNoRawSocket(t *testing.T) {
	t.Parallel()
	testneed.Program(t, "python3")
	w := newWorld(t)
	w.write("open.py", `
from socket import *
for kind in (AF_INET, SOCK_DGRAM, 1), (AF_INET, SOCK_RAW, 1), (AF_INET, SOCK_RAW, 255), (AF_INET6, SOCK_RAW, 58), (AF_PACKET, SOCK_RAW), (AF_PACKET, SOCK_DGRAM):
    try: print(socket(*kind) and "open")
    except PermissionError: print("refused")
`)
	const want = "open\nrefused\nrefused\nrefused\nrefused\nrefused\n"
	w.sh("python3 open.py").exits(0).prints(want)
	w.zariba("run", "--", "python3", "open.py").exits(0).prints(want)
}

func TestDataInNamesReachesNoResolver(t *testing.T) {
	t.Parallel()
	testneed.Program(t, "dig")
	w := newWorld(t)
	n := w.internet()
	resolver := n.resolver()
	w.sh(`for server in 198.18.0.1 2001:db8::53; do for how in +notcp +tcp; do for type in A TXT NULL; do
			echo "@$server $how cargo.wild.test $type"; echo "@$server $how cargo.unlisted.test $type"
		done; done; done | dig -f - | grep -o 'status: [A-Z]*' | sort | uniq -c | tr -s ' '
		dig +tls +tries=1 @198.18.0.1 cargo.wild.test >/dev/null`,
		w.policy(fmt.Sprintf(`network: {resolvers: ["%s:53"], allow: [{host: "*.wild.test"}]}`, resolver.addr))).
		exits(9).prints(" 12 status: NOERROR\n 12 status: NXDOMAIN\n")
	w.logged(`verdict == "deny" && net.port == 853`)
	if asked := resolver.asked(); len(asked) > 0 {
		t.Errorf("the resolver saw %q", asked)
	}
}

const cGetter = `#include <netdb.h>
#include <string.h>
#include <unistd.h>
int main(void) {
	struct addrinfo *a, hints = {.ai_socktype = SOCK_STREAM};
	char reply[12], *request = "GET /c HTTP/1.0\r\nHost: alias.test\r\n\r\n";
	if (getaddrinfo("alias.test", "80", &hints, &a)) return 1;
	for (; a; a = a->ai_next) {
		int s = socket(a->ai_family, SOCK_STREAM, 0);
		if (connect(s, a->ai_addr, a->ai_addrlen) || write(s, request, strlen(request)) < 0 || read(s, reply, 12) != 12) return 2;
	}
}`

const goGetter = `package main
import ("io"; "net")
func main() {
	c, err := net.Dial("tcp", "alias.test:80")
	if err != nil { panic(err) }
	io.WriteString(c, "GET /go HTTP/1.0\r\nHost: alias.test\r\n\r\n")
	io.ReadAll(c)
}`

func TestEachResolverFollowsAnAlias(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.write("get.c", cGetter)
	w.hostSh(testneed.Program(t, "cc") + " -o glibc get.c; " + testneed.Program(t, "musl-gcc") + " -static -o musl get.c")
	build := exec.Command("go", "build", "-o", w.path("pure"), w.write("get.go", goGetter))
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	w.finish(build).exits(0)
	n := w.internet()
	m := n.serve("real.test", nil)
	resolver := n.resolver("alias.test. CNAME real.test.", "real.test. A "+m.addr.String())
	w.sh("./glibc && ./musl && ./pure", w.policy(fmt.Sprintf(`network: {resolvers: ["%s:53"], allow: [{host: alias.test}, {cidr: %s/32}]}`, resolver.addr, m.addr))).exits(0)
	m.got("GET /c", "GET /c", "GET /c", "GET /c", "GET /go") // once for each family in C
	if asked := resolver.asked(); !slices.Contains(asked, "alias.test") {
		t.Errorf("the resolver saw %q", asked)
	}
}

const publishedServers = `
import http.server, socket, sys, threading
class Six(http.server.HTTPServer): address_family = socket.AF_INET6
for kind, address in (http.server.HTTPServer, ("", 3000)), (http.server.HTTPServer, ("127.0.0.1", 3001)), (Six, ("::1", 3002)):
    threading.Thread(target=kind(address, http.server.SimpleHTTPRequestHandler).serve_forever, daemon=True).start()
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 3003))
print("ready", flush=True)
text, peer = udp.recvfrom(99)
udp.sendto(text.upper(), peer)
sys.stdin.read()
`

func TestPublishedPortsReachServersInside(t *testing.T) {
	testneed.Program(t, "python3")
	eachUser(t, func(w *world) {
		w.write("page", "hello")
		addr := newMockAddress().String()
		cmd := w.command("run", "--publish", addr+":4000:3000", "--publish", addr+":3001", "--publish", "3002",
			"--publish", addr+":3003/udp", "--", "python3", "-c", publishedServers)
		stdin, inErr := cmd.StdinPipe()
		stdout, outErr := cmd.StdoutPipe()
		w.check(inErr, outErr, cmd.Start())
		_, err := bufio.NewReader(stdout).ReadString('\n')
		w.check(err)
		client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
		for _, endpoint := range []string{addr + ":4000", addr + ":3001", "127.0.0.1:3002"} {
			resp, err := client.Get("http://" + endpoint + "/page")
			w.check(err)
			if page, _ := io.ReadAll(resp.Body); resp.Body.Close() != nil || string(page) != "hello" {
				w.Errorf("%s: got %q", endpoint, page)
			}
		}
		for _, unpublished := range []string{addr + ":3000", addr + ":3002"} {
			if _, err := net.Dial("tcp", unpublished); err == nil {
				w.Errorf("%s is open", unpublished)
			}
		}
		udp, err := net.Dial("udp", addr+":3003")
		w.check(err)
		defer udp.Close()
		reply := make([]byte, 2)
		_, sendErr := udp.Write([]byte("hi"))
		w.check(sendErr, udp.SetDeadline(time.Now().Add(time.Minute)))
		if _, err := udp.Read(reply); string(reply) != "HI" {
			w.Errorf("got %q, %v", reply, err)
		}
		w.check(stdin.Close(), cmd.Wait())
		if accepted := w.events(`kind == "net.accept" && rule == "gateway:publish" && net.peer.startsWith("127.")`); len(accepted) != 4 {
			w.Errorf("got %+v", accepted)
		}
		w.logged(`kind == "net.close" && net.port == 3001 && net.sent > 0`)
	})
}
