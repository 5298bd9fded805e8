package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/creack/pty"
)

// dissect returns what tshark, with no settings, says of the packets in a file that pass a display filter.
func (w *world) dissect(file, filter string, fields ...string) result {
	w.Helper()
	w.needs("tshark")
	args := []string{"-n", "-r", file, "-Y", filter, "-T", "fields"}
	for _, field := range fields {
		args = append(args, "-e", field)
	}
	return w.finish(w.host("tshark", args...)).exits(0)
}

func (w *world) isPrivateFile(name string) {
	w.Helper()
	if info, err := os.Lstat(w.path(name)); err != nil || info.Mode() != 0o600 {
		w.Fatalf("%s is not a file of mode 0600: %v, %v", name, info, err)
	}
}

func TestTsharkShowsDecryptedRequests(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"ring", "full"} {
		t.Run(mode, func(t *testing.T) {
			w := newUserWorld(t)
			w.needs("curl")
			n := w.internet()
			api, _ := n.serve("api.example.test", nil), n.serve("other.example.test", nil)
			w.env = append(w.env, "KEY="+dummyKey)
			placeholder := w.sh(`printf %s $KEY; exec >/dev/null
				curl -fsS --http1.1 -H "Authorization: $KEY" https://api.example.test/one
				curl -fsS --http2 -H "Authorization: $KEY" https://api.example.test:8443/two
				curl -fsS https://other.example.test/three http://other.example.test/plain`,
				n.policy("capture: "+mode), "--secret=KEY@api.example.test", "--allow=api.example.test", "--allow=api.example.test:8443", "--allow=other.example.test").exits(0).stdout
			if got := api.got("GET /one", "GET /two")[0].Header.Get("Authorization"); got != dummyKey {
				t.Fatalf("the server got %q", got)
			}

			w.write("all.pcapng", "readable by all")
			w.zariba("capture", "last", "-o", "all.pcapng").exits(0).says("with TLS keys: 3")
			w.isPrivateFile("all.pcapng")
			w.dissect("all.pcapng", "http || http2 || dns", "http.request.uri", "http.authorization", "http.file_data",
				"http2.headers.path", "http2.headers.authorization", "dns.qry.name", "frame.comment").
				says("/one\t"+placeholder, "GET /one", "/two\t"+placeholder, "/three", "GET /plain", "api.example.test\tprocess=curl").
				says("exe=/usr/bin/curl", "remote=api.example.test:8443").neverSays(dummyKey)
			w.holdsNo(w.state, dummyKey)

			conn := w.logged(`http.path == "/two"`).HTTP.Conn
			piped := w.zariba("capture", "last", "--host=*.Example.test", "--process=curl", "--protocol=tcp", "--port=8443", "--since=1h", "-o-").exits(0).stdout
			if strings.Count(piped, "CLIENT_TRAFFIC_SECRET_0") != 1 || !strings.Contains(piped, fmt.Sprintf("conn=%d ", conn)) || strings.Contains(piped, "other.example") {
				t.Errorf("the filtered capture has other flows or other keys:\n%q", piped)
			}
		})
	}
}

// Wireshark takes port 5000 for another protocol, and 8080 for HTTP without TLS.
func TestTsharkReadsAnyPort(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	n := w.internet()
	api := n.serve("api.example.test", nil)
	listener, err := net.Listen("tcp", netip.AddrPortFrom(api.addr, 5000).String())
	w.check(err)
	defer listener.Close()
	go func() { _ = http.Serve(listener, http.NotFoundHandler()) }() // until Close
	w.sh("curl -sS http://api.example.test:5000/plain https://api.example.test:8080/secure",
		n.policy("network: {allow: [{host: api.example.test, port: [5000, 8080]}]}")).exits(0)
	w.zariba("capture", "last", "-o", "shown.pcapng").exits(0).says("misread their own: 2")
	w.dissect("shown.pcapng", "http.request || http2.headers.path", "frame.comment", "http.request.uri", "http2.headers.path").
		says(":5000 shown_as_port=80\t/plain", ":8080 shown_as_port=443\t\t/secure")
	w.zariba("capture", "last", "--real-ports", "-o", "real.pcapng").exits(0).neverSays("misread")
	w.dissect("real.pcapng", "tcp.flags == 2", "tcp.dstport").says("5000\n", "8080\n").neverSays("443")
}

func TestCaptureOfARunningSandbox(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("curl")
	n := w.internet()
	n.serve("api.example.test", nil)
	cmd := w.command("run", n.policy(""), "--allow=api.example.test", "--", "sh", "-c",
		"curl -fsS https://api.example.test/live; ln -s ../home planted; ln -s ../home/victim link; touch ready; cat")
	stdin, err := cmd.StdinPipe()
	w.check(err, cmd.Start())
	w.eventually("the request is made", func() bool { return exists(w.path("ready")) })
	w.zariba("capture", "last", "-o", "live.pcapng").exits(0).neverSays("not closed")
	w.check(stdin.Close(), cmd.Wait())
	w.dissect("live.pcapng", "http2.headers.path", "http2.headers.path").prints("/live\n")

	w.zariba("capture", "last", "-o", "link").exits(125).says("link is a symbolic link")
	w.zariba("capture", "last", "-o", "planted/victim").exits(125).says("planted is a symbolic link")
	if exists(w.home + "/victim") {
		t.Fatal("the capture went through a link")
	}
	master, terminal, err := pty.Open()
	w.check(err)
	defer master.Close()
	defer terminal.Close()
	toTerminal := w.command("capture", "last", "-o", "-")
	toTerminal.Stdout = terminal
	w.finish(toTerminal).exits(125).says("not written to a terminal")
	w.zariba("capture", "last").exits(125).says("needs -o FILE")
	w.zariba("capture", "last", "-o", "f", "--since=yesterday").exits(125).says("--since takes a duration")
	w.zariba("capture", "last", "-o", "f", "--host=absent.test").exits(0).says("no flow passes the filters")

	w.sh("curl -fsS https://api.example.test/", n.policy("capture: off"), "--allow=api.example.test").exits(0)
	w.zariba("capture", "last", "-o", "off.pcapng").exits(125).says("has no capture")
	w.hostSh("ls -A | xargs").prints("f link live.pcapng planted ready\n")
}

func TestCaptureKeepsOnlyHeadersOfRawFlows(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("socat")
	addr := newMockAddress()
	listener, err := net.Listen("tcp", netip.AddrPortFrom(addr, 7000).String())
	w.check(err)
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.Copy(conn, conn) // the client checks the echo
			conn.Close()
		}
	}()
	for setting, copies := range map[string]int{"ring": 0, "full": 0, "{opaque: true}": 2} {
		policy := w.policy(fmt.Sprintf("capture: %s\nnetwork: {hosts: {echo.test: %s}, allow: [{host: echo.test, port: 7000, protocol: tcp}]}", setting, addr))
		w.sh("printf 'raw-%s' payload | socat -t 30 - TCP:echo.test:7000", policy).exits(0).prints("raw-payload")
		w.zariba("capture", "last", "-o", "raw.pcapng").exits(0)
		if got := strings.Count(w.read("raw.pcapng"), "raw-payload"); got != copies {
			t.Errorf("capture: %s has the payload %d times, want %d", setting, got, copies)
		}
		if setting == "ring" {
			w.dissect("raw.pcapng", `tcp.len == 11 && frame.comment contains "process=socat"`, "frame.packet_flags_direction").prints("0x00000002\n0x00000001\n")
		}
	}
}

func TestAFindingKeepsItsPackets(t *testing.T) {
	t.Parallel()
	for mode, rolls := range map[string]bool{"{mode: ring, size: 1MiB}": true, "full": false} {
		w := newWorld(t)
		w.needs("curl")
		n := w.internet()
		n.serve("api.example.test", nil)
		n.serve("bulk.example.test", func(rw http.ResponseWriter, _ *http.Request) { _, _ = rw.Write(make([]byte, 200000)) })
		w.sh(`exec >/dev/null; curl -fsS https://api.example.test/before; cat ~/.aws/credentials; curl -fsS https://api.example.test/after
			for i in $(seq 8); do curl -fsS https://bulk.example.test/; done`,
			n.policy("decoys: [{file: ~/.aws/credentials, kind: aws}]\ncapture: "+mode), "--allow=*.example.test").exits(0)
		finding := fmt.Sprint("--finding=", w.logged(`finding.rule == "decoy-read"`).Seq)

		w.zariba("capture", "last", "--host=api.example.test", "-o", "now.pcapng").exits(0)
		if got := w.dissect("now.pcapng", "http2.headers.path", "http2.headers.path").stdout; (got == "") != rolls {
			t.Errorf("capture: %s still has %q", mode, got)
		}
		w.zariba("capture", "last", finding, "--host=api.example.test", "-o", "kept.pcapng").exits(0).says("with TLS keys: 2").neverSays("not closed")
		w.dissect("kept.pcapng", "http2.headers.path", "http2.headers.path").prints("/before\n/after\n")
		w.zariba("capture", "last", "--finding=1", "-o", "none.pcapng").exits(125).says("has no finding 1")
	}
}
