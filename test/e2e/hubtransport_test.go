package e2e

import (
	"context"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/link"
)

// busy makes file, process and network events until the file named by $1 exists, for five minutes at most.
const busy = `end=$(($(date +%s) + 300))
while [ ! -e "$1" ] && [ $(date +%s) -lt $end ]; do
	for i in $(seq 300); do : > /tmp/f$i; done
	curl -sSf -o /dev/null http://api.example.test/$1 || echo cut off > failed
	sleep 0.05
done`

// load is some busy sandboxes, and the mock that they call.
type load struct {
	h      *testHub
	api    *mock
	ids    []string
	served int
}

func (h *testHub) load(count int) *load {
	n := h.w.internet()
	l := &load{h: h, api: n.serve("api.example.test", nil)}
	policy := n.policy("network: {allow: [{host: api.example.test}]}")
	for i := range count {
		l.ids = append(l.ids, strings.TrimSpace(h.w.zariba("run", "--detach", policy, "--", "sh", "-c", busy, "sh", fmt.Sprint("end", i)).exits(0).stdout))
	}
	return l
}

// carriesOn waits until each of the first count sandboxes has made a further request.
func (l *load) carriesOn(count int) {
	l.served += len(l.api.take())
	seen := map[string]bool{}
	l.h.w.eventually("the sandboxes carry on", func() bool {
		for _, r := range l.api.take() {
			seen[r.URL.Path] = true
			l.served++
		}
		return len(seen) >= count
	})
}

// reachesTheHub waits until the hub has further events of the first sandbox.
func (l *load) reachesTheHub() {
	written := uint64(len(l.h.w.read(l.h.w.state + "/sandboxes/" + l.ids[0] + "/log/events.zlog")))
	l.h.sandbox(l.ids[0], "is heard of", func(box *zaribav1.Sandbox) bool { return box.GetLogBytes() > written })
}

// endsWhole ends the sandboxes, and checks that the hub has each event once.
func (l *load) endsWhole() {
	w, requests := l.h.w, 0
	for i, id := range l.ids {
		w.write(fmt.Sprint("end", i), "")
		if box := l.h.holdsTheLog(id); box.GetState() != "exited" || box.GetStatus() != 0 {
			w.Fatalf("got %v", box)
		}
		requests += strings.Count(w.zariba("events", id, "--where", `kind == "http.request" && verdict == "allow"`).exits(0).stdout, "\n")
	}
	if l.served += len(l.api.take()); requests != l.served || exists(w.path("failed")) {
		w.Fatalf("the hub has %d requests, and the mock has served %d; a sandbox was cut off: %v", requests, l.served, exists(w.path("failed")))
	}
	w.local(w.state, "sync").exits(0)
	if left, _ := os.ReadDir(w.state + "/outbox"); len(left) > 0 {
		w.Fatalf("the outbox still has %v", left)
	}
}

func TestHubLosesAndRepeatsNothingWhenItIsKilled(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	l := h.load(3)
	for range 2 {
		l.reachesTheHub()
		h.kill()
		l.carriesOn(3)
		h.start()
	}
	l.reachesTheHub()
	h.kill()
	// One sandbox ends meanwhile. Its log stays until the hub has it, which takes no further command.
	w.write("end2", "")
	w.eventually("a sandbox has ended", func() bool { return !exists(w.state + "/running/" + l.ids[2]) })
	w.local(w.state, "rm", "--findings", l.ids[2]).exits(125).says("has events that its hub has not received")
	w.local(w.state, "sync", "--timeout=100ms").exits(125).says(l.ids[2])
	w.check(os.RemoveAll(h.home + "/hub/nats"))
	h.start()
	l.endsWhole()
	w.local(w.state, "rm", "--findings", l.ids[2]).exits(0)
}

func TestHubTakesItsSandboxesAlongToAnotherNATS(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	l := h.load(2)
	l.reachesTheHub()
	h.stop()
	// This one's sender has only the outbox to go by.
	w.write("end1", "")
	w.eventually("a sandbox has ended", func() bool { return !exists(w.state + "/running/" + l.ids[1]) })

	open, err := server.NewServer(&server.Options{Host: newMockAddress().String(), NoSigs: true, JetStream: true, StoreDir: t.TempDir()})
	w.check(err)
	open.Start()
	defer open.Shutdown()
	w.eventually("NATS is up", func() bool { return open.ReadyForConnections(time.Second) })
	h.flags = append(h.flags, "--nats", open.ClientURL())
	h.start()
	l.reachesTheHub()
	l.endsWhole()
	if !strings.Contains(w.read(h.log), "admits anybody") {
		t.Fatal("the hub does not warn of a server without authentication")
	}
}

// natsCluster is three real servers that trust one hub.
type natsCluster struct {
	w       *world
	urls    []string
	servers [3]*exec.Cmd
}

func (w *world) natsCluster(trust string) *natsCluster {
	c := &natsCluster{w: w}
	w.goBuild(w.dir+"/nats-server", "github.com/nats-io/nats-server/v2")
	var hosts, routes []string
	for range c.servers {
		host := newMockAddress().String()
		hosts, routes, c.urls = append(hosts, host), append(routes, `"nats://`+host+`:6222"`), append(c.urls, "nats://"+host+":4222")
	}
	for i, host := range hosts {
		w.write(fmt.Sprint(w.dir, "/nats", i, ".conf"), fmt.Sprintf("server_name: n%d\nlisten: %q\nhttp: %q\njetstream: {store_dir: \"%s/nats%[1]d\"}\ncluster: {name: test, listen: %[5]q, routes: [%s]}\n%s",
			i, host+":4222", host+":8222", w.dir, host+":6222", strings.Join(routes, ", "), trust))
		c.start(i)
		w.Cleanup(func() { c.kill(i) })
	}
	for i := range hosts {
		c.healthy(i, "?js-enabled-only=true")
	}
	return c
}

func (c *natsCluster) start(i int) {
	c.servers[i] = c.w.host(c.w.dir+"/nats-server", "-c", fmt.Sprint(c.w.dir, "/nats", i, ".conf"))
	c.w.check(c.servers[i].Start())
}

func (c *natsCluster) kill(i int) {
	_ = c.servers[i].Process.Kill()
	_ = c.servers[i].Wait()
}

func (c *natsCluster) monitor(i int, path string) (body string, ok bool) {
	r := c.w.finish(c.w.host("curl", "-sf", "http://"+strings.Replace(strings.TrimPrefix(c.urls[i], "nats://"), "4222", "8222", 1)+path))
	return r.stdout, r.status == 0
}

func (c *natsCluster) healthy(i int, query string) {
	c.w.eventually("NATS is healthy", func() bool { _, ok := c.monitor(i, "/healthz"+query); return ok })
}

// leader returns the server that leads the stream.
func (c *natsCluster) leader() (leader int) {
	c.w.eventually("the stream has a leader", func() bool {
		body, _ := c.monitor(0, "/jsz?streams=true")
		_, stream, _ := strings.Cut(body, `"ZARIBA_LOGS"`)
		_, name, _ := strings.Cut(stream, `"leader": `)
		_, err := fmt.Sscanf(name, `"n%d"`, &leader)
		return err == nil
	})
	return leader
}

func TestHubLosesAndRepeatsNothingWhenANATSNodeIsKilled(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.newHub()
	cluster := w.natsCluster(w.finish(h.command("nats-config")).exits(0).stdout)
	h.flags = append(h.flags, "--nats", strings.Join(cluster.urls, ","))
	h.start()
	w.useHub(h, h.admin)
	h.confinesCredentials(cluster.urls[0], func(*zaribav1.EnrolResponse) nats.Option { return nats.NoReconnect() })
	if _, err := nats.Connect(cluster.urls[0]); !errors.Is(err, nats.ErrAuthorization) {
		t.Fatalf("without credentials: %v", err)
	}

	l := h.load(3)
	l.reachesTheHub()
	cluster.kill(cluster.leader())
	l.carriesOn(3)
	l.reachesTheHub()
	l.endsWhole()
	if strings.Contains(w.read(h.log), "admits anybody") {
		t.Fatal("the hub takes the cluster for an open one")
	}
}

// confinesCredentials checks that a sandbox's NATS credentials reach its own subjects, and no others.
func (h *testHub) confinesCredentials(url string, via func(*zaribav1.EnrolResponse) nats.Option) {
	w := h.w
	var boxes [2]*zaribav1.EnrolResponse
	for i := range boxes {
		var err error
		boxes[i], err = h.client.Link.Enrol(context.Background(), &zaribav1.EnrolRequest{LogKey: make([]byte, ed25519.PublicKeySize)})
		w.check(err)
	}
	own, other, transport := boxes[0].GetSandbox(), boxes[1].GetSandbox(), boxes[0].GetTransport()
	refusals := make(chan error, 16)
	conn, err := nats.Connect(url, via(boxes[0]), nats.UserJWTAndSeed(transport.GetUserJwt(), transport.GetUserSeed()), nats.CustomInboxPrefix(link.Inbox(own)),
		nats.Timeout(time.Minute), nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { refusals <- err }))
	w.check(err)
	defer conn.Close()
	w.eventually("its own subject takes a message", func() bool {
		ack, err := conn.Request(link.LogSubjects+own, []byte("no batch"), 5*time.Second)
		return err == nil && strings.Contains(string(ack.Data), `"stream":"ZARIBA_LOGS"`)
	})
	refused := func(subject string, err error) {
		w.check(err)
		select {
		case err := <-refusals:
			if !errors.Is(err, nats.ErrPermissionViolation) || !strings.Contains(err.Error(), subject) {
				w.Fatalf("%s: %v", subject, err)
			}
		case <-time.After(time.Minute):
			w.Fatalf("%s is open", subject)
		}
	}
	for _, subject := range []string{link.LogSubjects + other, link.Inbox(other) + ".x", "$JS.API.STREAM.INFO.ZARIBA_LOGS"} {
		refused(subject, conn.Publish(subject, nil))
	}
	for _, subject := range []string{link.LogSubjects + other, link.LogSubjects + "*", link.Inbox(other) + ".>", "_INBOX.>", ">"} {
		_, err := conn.SubscribeSync(subject)
		refused(subject, err)
	}
	if box := h.inState(own, "starting"); box.GetAlarm() != "" || box.GetLogBytes() != 0 {
		w.Fatalf("a message that is no batch has counted: %v", box)
	}
}

// throughTheHub reaches the embedded NATS as a warden does.
type throughTheHub struct{ url, credential string }

func (d throughTheHub) Dial(string, string) (net.Conn, error) {
	conn, err := net.Dial("tcp", strings.TrimPrefix(d.url, "http://"))
	if err != nil {
		return nil, err
	}
	fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: hub\r\nUpgrade: %s\r\n%s: 1\r\nAuthorization: Bearer %s\r\n\r\n", link.NATSRoute, link.Protocol, link.NonceHeader, d.credential)
	for head, b := "", make([]byte, 1); !strings.HasSuffix(head, "\r\n\r\n") && err == nil; head += string(b) {
		_, err = conn.Read(b)
	}
	return conn, err
}

func TestHubHoldsASandboxToItsOwnSubjects(t *testing.T) {
	t.Parallel()
	h := newWorld(t).hub()
	h.confinesCredentials("nats://127.0.0.1:1", func(e *zaribav1.EnrolResponse) nats.Option {
		return nats.SetCustomDialer(throughTheHub{h.url, e.GetCredential()})
	})
}

func TestHubNoticesALogThatIsCutShort(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	for _, name := range []string{"untouched", "cut", "rolled-back"} {
		run := w.startLive("echo ready; while [ ! -e go ]; do sleep 0.05; done; rm go; cat .env; touch secret; sleep 300", "--name="+name)
		id := h.sandbox(name, "has events", func(box *zaribav1.Sandbox) bool { return box.GetEvents() > 0 }).GetId()
		log, head := w.state+"/sandboxes/"+id+"/log/events.zlog", w.state+"/keys/open/"+id
		earlyHead := w.read(head)
		early := w.read(log)
		w.write("go", "")
		w.eventually("the hub has the act", func() bool { return w.zariba("events", id, "--where", `file.path.endsWith("/secret")`).stdout != "" })
		w.check(run.Process.Signal(syscall.SIGKILL))
		_ = run.Wait()
		switch name {
		case "untouched":
			w.local(w.state, "ls").exits(0)
			if box := h.holdsTheLog(id); box.GetState() != "warden-lost" {
				t.Fatalf("got %v", box)
			}
			w.zariba("verify", id).says("warden")
			w.check(os.Remove(w.path("secret")))
			continue
		case "rolled-back": // with its head, the node seals the short log, and finds nothing wrong with it
			w.write(head, earlyHead)
		}
		w.write(log, early)
		w.local(w.state, "ls")
		box := h.sandbox(id, "has an alarm", func(box *zaribav1.Sandbox) bool { return box.GetAlarm() != "" && box.GetState() == "failed" })
		if !strings.Contains(box.GetAlarm(), "cut short") && !strings.Contains(box.GetAlarm(), "countersigned") {
			t.Fatalf("got %v", box)
		}
		w.zariba("events", id).says("/secret")
		w.zariba("verify", id).exits(1).says("the hub has raised an alarm")
		w.zariba("ls").says(",alarm")
		w.check(os.Remove(w.path("secret")))
	}
}

func TestHubLossIsolatesAfterTheGrace(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h, n := w.hub(), w.internet()
	api := n.serve("api.example.test", nil)
	n.serve("other.example.test", nil)
	w.detach(n.policy("network: {allow: [{host: api.example.test}]}\nhub: {grace: 4s}"), "--name=short", "--", "sleep", "300")
	w.detach(n.policy("network: {allow: [{host: api.example.test}]}"), "--name=long", "--", "sleep", "300")
	h.inState("short", "running")
	h.inState("long", "running")
	get := func(name, url string) result { return w.local(w.state, "exec", name, "--", "curl", "-sSf", url) }
	isolated := func() bool { return strings.Contains(w.local(w.state, "ls").stdout, "isolated") }

	// Something else takes the port that the hub leaves, and says yes to everything.
	h.kill()
	var upgrades atomic.Int32
	listener, err := net.Listen("tcp", strings.TrimPrefix(h.url, "http://"))
	w.check(err)
	stranger := &http.Server{Handler: http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
		upgrades.Add(1)
		rw.WriteHeader(http.StatusSwitchingProtocols)
	})}
	go func() { _ = stranger.Serve(listener) }()
	w.eventually("the grace has passed", func() bool { return isolated() && upgrades.Load() > 0 })
	w.check(stranger.Close())

	w.local(w.state, "release", "short").says("still isolated")
	get("short", "http://api.example.test/short").exits(6)
	get("long", "http://api.example.test/long").exits(0)
	get("long", "http://other.example.test/").exits(6)
	api.got("GET /long")
	w.eventually("the denial is logged", func() bool {
		return strings.Contains(w.local(w.state, "events", "short", "--where", `verdict == "deny"`).stdout, "its hub has not been following it for 4s")
	})

	h.start()
	w.eventually("the hub is back", func() bool { return !isolated() && get("short", "http://api.example.test/back").status == 0 })
	api.got("GET /back")
}

func TestHubNeedsTLSOffLoopback(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h, n := w.newHub(), w.internet()
	w.finish(h.command("--listen=0.0.0.0:7451")).exits(1).says("needs TLS")
	if _, err := client.Dial(client.Config{URL: "http://hub.example.test", Token: "x"}); err == nil || !strings.Contains(err.Error(), "must be https") {
		t.Fatal(err)
	}

	leaf := n.leaf("localhost", time.Hour)
	key, err := x509.MarshalPKCS8PrivateKey(leaf.PrivateKey)
	w.check(err)
	w.daemon(h.command("--listen=0.0.0.0:7451",
		"--tls-cert", w.write(w.dir+"/hub.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: leaf.Certificate[0]}))),
		"--tls-key", w.write(w.dir+"/hub.key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))), "127.0.0.1:7451")
	w.eventually("there is a token", func() bool { return exists(h.home + "/hub/admin.token") })
	h.url = "https://localhost:7451"
	w.useHub(h, w.read(h.home+"/hub/admin.token"))
	w.sh("touch ran").exits(125).says("certificate")
	if exists(w.path("ran")) {
		t.Fatal("the sandbox ran without its hub")
	}
	w.env = append(slices.Clip(w.env), "ZARIBA_HUB_CA="+n.trustFile())
	w.box()
	w.exec("echo through TLS").exits(0).prints("through TLS\n")
	w.zariba("stop", "--timeout=0", "box").exits(0)
	w.zariba("events", "box").exits(0).says("sandbox.end")
}

func TestHubOnAnotherFolderCostsNoEvents(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	id, home := w.detach("--", "sleep", "300"), h.home
	h.inState(id, "running")
	h.kill()
	h.home += "-mistaken"
	h.start()
	w.local(w.state, "stop", "--timeout=0", id).exits(0)
	w.local(w.state, "sync", "--timeout=4s").exits(125).says("has events that its hub has not received")
	h.kill()
	h.home = home
	h.start()
	w.local(w.state, "sync").exits(0)
	h.holdsTheLog(id)
}
