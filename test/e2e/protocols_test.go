package e2e

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/testneed"
)

// farSide is a TCP server on port 443 that counts what reaches it and passes it on.
type farSide struct {
	addr               netip.Addr
	connections, bytes atomic.Int64
}

func (f *farSide) Write(p []byte) (int, error) {
	f.bytes.Add(int64(len(p)))
	return len(p), nil
}

func (w *world) farSide(serve func(in io.Reader, out net.Conn)) *farSide {
	f := &farSide{addr: newMockAddress()}
	listener, err := net.Listen("tcp", netip.AddrPortFrom(f.addr, 443).String())
	w.check(err)
	w.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			f.connections.Add(1)
			go func() {
				defer conn.Close()
				serve(io.TeeReader(conn, f), conn)
			}()
		}
	}()
	return f
}

// oneRule returns a policy that sends far.test to addr, and allows it with these further fields.
func (w *world) oneRule(addr netip.Addr, fields string) string {
	return w.policy(fmt.Sprintf("network: {hosts: {far.test: %q}, allow: [{host: far.test, %s}]}", addr, fields))
}

func (f *farSide) untouchedIn(w *world) {
	w.Helper()
	if f.connections.Load() != 0 || f.bytes.Load() != 0 {
		w.Fatalf("the far side had %d connections and %d bytes", f.connections.Load(), f.bytes.Load())
	}
}

// daemon runs a server on the host until the test ends, and waits until it listens.
func (w *world) daemon(cmd *exec.Cmd, endpoint string) {
	w.Helper()
	w.check(cmd.Start())
	w.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGINT) // it may have ended
		_ = cmd.Wait()
	})
	w.eventually(cmd.Path+" listens", func() bool {
		conn, err := net.Dial("tcp", endpoint)
		return err == nil && conn.Close() == nil
	})
}

func TestSocatTunnelNeedsATCPRule(t *testing.T) {
	t.Parallel()
	testneed.Program(t, "socat")
	w := newWorld(t)
	far := w.farSide(func(in io.Reader, out net.Conn) { _, _ = io.Copy(out, in) })
	const plain = "echo cargo | socat -t 20 - TCP:far.test:443"
	w.sh(plain+"; echo cargo | socat -t 20 - OPENSSL:far.test:443,verify=0; true", w.oneRule(far.addr, "port: 443")).prints("")
	w.logged(`rule == "gateway:protocol" && reason.endsWith("an unknown protocol") && process.name == "socat"`)
	w.logged(`rule == "gateway:protocol" && reason.contains("inside TLS")`)
	far.untouchedIn(w)
	w.sh(plain, w.oneRule(far.addr, "port: 443, protocol: tcp")).exits(0).prints("cargo\n")
}

func TestSSHNeedsAnSSHRule(t *testing.T) {
	t.Parallel()
	testneed.Program(t, "ssh")
	w := newUserWorld(t)
	sshd := testneed.Program(t, "sshd")
	if w.uid != os.Geteuid() {
		w = newWorldOf(t, 1) // ssh and sshd want a user who has a name and is not locked
	}
	name := strings.TrimSpace(w.hostSh("ssh-keygen -q -t ed25519 -N '' -f host; ssh-keygen -q -t ed25519 -N '' -f client; id -un").stdout)
	config := w.write("sshd_config", fmt.Sprintf("HostKey %s\nAuthorizedKeysFile %s\nStrictModes no\nUsePAM no\n", w.path("host"), w.path("client.pub")))
	far := w.farSide(func(in io.Reader, out net.Conn) {
		server := w.host(sshd, "-i", "-e", "-f", config)
		server.Stdin, server.Stdout = in, out
		_ = server.Run() // the client reports a failure
	})
	// That user may have no shell, so the session is a tunnel, to a server that answers in capitals.
	target := w.farSide(func(in io.Reader, out net.Conn) {
		text, _ := io.ReadAll(in)
		_, _ = io.WriteString(out, strings.ToUpper(string(text)))
	})
	script := fmt.Sprintf("echo cargo | ssh -F none -i client -o BatchMode=yes -o StrictHostKeyChecking=no -p 443 -W %s:443 %s@far.test", target.addr, name)

	w.sh("ssh -F none -p 4022 far.test; "+script, w.oneRule(far.addr, "port: 443")).exits(255)
	w.logged(`verdict == "deny" && net.application == "ssh" && net.port == 443 && rule == "gateway:protocol" && process.name == "ssh"`)
	w.logged(`verdict == "deny" && net.application == "ssh" && net.port == 4022`)
	far.untouchedIn(w)
	w.sh(script, w.oneRule(far.addr, "port: 443, protocol: ssh")).exits(0).prints("CARGO\n")
	w.logged(`kind == "net.close" && net.application == "ssh" && net.sent > 0`)
}

func TestPsqlNeedsAPostgresRule(t *testing.T) {
	t.Parallel()
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	testneed.Unless(t, len(found) > 0, "needs PostgreSQL's server")
	testneed.Program(t, "openssl")
	w, dir, addr := newUserWorld(t), filepath.Dir(found[0]), newMockAddress()
	if w.uid != os.Geteuid() {
		w = newWorldOf(t, 65534) // initdb wants a user who has a name
	}
	data := w.dir + "/data"
	w.hostSh(fmt.Sprintf(`%s/initdb -N -A trust -U tester --no-locale %s; cd %[2]s
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=far.test -keyout server.key -out server.crt`, dir, data))
	w.daemon(w.host(dir+"/postgres", "-D", data, "-h", addr.String(), "-k", "", "-l", "-F"), addr.String()+":5432")
	w.eventually("PostgreSQL is ready", func() bool { return w.finish(w.host(dir+"/pg_isready", "-h", addr.String())).status == 0 })
	script := `for mode in disable require; do ` + dir + `/psql -XAt "host=far.test user=tester dbname=postgres sslmode=$mode" \
		-c "select ssl, length('$(head -c 50000 /dev/zero | tr '\0' x)') from pg_stat_ssl where pid = pg_backend_pid()"; done`

	w.sh(script, w.oneRule(addr, "port: 5432, protocol: ssh")).exits(2).prints("")
	w.logged(`verdict == "deny" && rule == "gateway:protocol" && net.application == "postgres"`)
	w.sh(script, w.oneRule(addr, "port: 5432, protocol: postgres")).exits(0).prints("f|50000\nt|50000\n")
}

func TestPinnedTLSNeedsATLSRule(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.internet()
	leaf := n.leaf("pinned.test", patience)
	m, pin := n.serveWith("pinned.test", leaf, nil), sha256.Sum256(leaf.Leaf.RawSubjectPublicKeyInfo)
	script := "curl -ksS --pinnedpubkey sha256//" + base64.StdEncoding.EncodeToString(pin[:]) + " https://pinned.test/"
	w.sh(script, n.policy("network: {allow: [{host: pinned.test}]}")).exits(90)
	m.untouched()
	w.sh("curl -ks --connect-to ::pinned.test: https://other.test/; "+script+"; "+script+" --tls-max 1.2",
		n.policy("network: {allow: [{host: pinned.test, port: 443, protocol: tls}]}")).exits(0)
	m.got("GET /", "GET /")
	w.logged(`verdict == "deny" && rule == "gateway:host" && reason.contains("other.test")`)
}

func TestTheSummaryTellsAClosedPortFromADeniedOne(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.needs("socat")
	policy := w.policy(fmt.Sprintf("network: {hosts: {db.test: %s}, allow: [{host: db.test, port: 7000, protocol: tcp}]}", newMockAddress()))
	w.sh("socat /dev/null TCP:db.test:7000", policy).exits(1).says("failed    db.test:7000: ", "refused").neverSays("denied")
	w.sh("socat /dev/null TCP:db.test:7001", policy).exits(1).says("denied    reach db.test:7001").neverSays("  failed ")
}
