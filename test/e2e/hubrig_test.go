package e2e

import (
	"context"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
)

// testHub is a running zariba-hub. Its state folder is not the world's, as on another machine.
type testHub struct {
	w         *world
	url, home string
	log       string // the file that holds what it has printed
	admin     string // the root token
	client    *client.Hub
	flags     []string
	env       []string // added to the hub's own at its next start
	cmd       *exec.Cmd
	exited    chan struct{}
	tokens    atomic.Int32
}

// hub starts one, and points the world's commands at it with the root token.
func (w *world) hub(flags ...string) *testHub {
	w.Helper()
	h := w.newHub(flags...)
	h.start()
	w.useHub(h, h.admin)
	return h
}

// newHub does not start it.
func (w *world) newHub(flags ...string) *testHub {
	address := newMockAddress().String() + ":7443"
	h := &testHub{w: w, url: "http://" + address, home: w.dir + "/hub-state", log: w.dir + "/hub.log", flags: append([]string{"--listen", address}, flags...)}
	w.Cleanup(h.finish)
	return h
}

// useHub points the world's commands at a hub, which may be another world's.
func (w *world) useHub(h *testHub, token string) {
	w.env = append(withoutHub(w.env), "ZARIBA_HUB="+h.url, "ZARIBA_TOKEN="+token)
}

func withoutHub(env []string) []string {
	return slices.DeleteFunc(slices.Clone(env), func(v string) bool {
		return strings.HasPrefix(v, "ZARIBA_HUB=") || strings.HasPrefix(v, "ZARIBA_TOKEN=")
	})
}

// local runs zariba on a state folder, with no hub.
func (w *world) local(home string, args ...string) result {
	w.Helper()
	cmd := w.command(args...)
	cmd.Env = append(withoutHub(cmd.Env), "ZARIBA_HOME="+home)
	return w.finish(cmd)
}

func (h *testHub) command(args ...string) *exec.Cmd {
	cmd := h.w.host(bin+"/zariba-hub", args...)
	cmd.Dir, cmd.Env = h.w.dir, slices.Concat(withoutHub(cmd.Env), h.env, []string{"ZARIBA_HOME=" + h.home})
	return cmd
}

// start returns when the hub is healthy.
func (h *testHub) start() {
	w := h.w
	w.Helper()
	log, err := os.OpenFile(h.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	w.check(err)
	defer log.Close()
	cmd, exited := h.command(h.flags...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	w.check(cmd.Start())
	h.cmd, h.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	probe := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	w.eventually("the hub is healthy", func() bool {
		select {
		case <-exited:
			w.Fatalf("the hub has ended:\n%s", w.read(h.log))
		default:
		}
		response, err := probe.Get(h.url + "/health")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	h.admin = strings.TrimSpace(w.read(h.home + "/hub/admin.token"))
	h.client = h.as(h.admin)
}

func (h *testHub) signal(sig syscall.Signal) {
	if h.cmd != nil {
		_ = h.cmd.Process.Signal(sig)
		<-h.exited
	}
}

func (h *testHub) kill() { h.signal(syscall.SIGKILL) }
func (h *testHub) stop() { h.signal(syscall.SIGTERM) }

// finish ends the hub, and then the sandboxes of its state folder and the world's.
func (h *testHub) finish() {
	h.kill()
	tenants, _ := filepath.Glob(h.home + "/hub/hosted/*")
	for _, home := range append(tenants, h.home, h.w.state) {
		running, _ := os.ReadDir(home + "/running")
		if args := []string{"stop", "--timeout=0"}; len(running) > 0 {
			for _, marker := range running {
				args = append(args, marker.Name())
			}
			h.w.local(home, args...)
		}
	}
	if h.w.Failed() && exists(h.log) {
		h.w.Logf("the hub's log:\n%.8000s", h.w.read(h.log))
	}
}

// as returns a client with this token, and for a root token in this tenant.
func (h *testHub) as(token string, tenant ...string) *client.Hub {
	h.w.Helper()
	c, err := client.Dial(client.Config{URL: h.url, Token: token, Tenant: strings.Join(tenant, "")})
	h.w.check(err)
	h.w.Cleanup(c.Close)
	return c
}

// token makes one with the role viewer, operator or admin.
func (h *testHub) token(tenant, role string) string {
	h.w.Helper()
	made, err := h.as(h.admin, tenant).Access.CreateToken(context.Background(), &zaribav1.CreateTokenRequest{
		Name: role + "-" + strconv.Itoa(int(h.tokens.Add(1))), Role: zaribav1.Role(zaribav1.Role_value["ROLE_"+strings.ToUpper(role)]),
	})
	h.w.check(err)
	return made.GetSecret()
}

// sandbox waits until what the hub knows of a sandbox of the default tenant meets the condition.
func (h *testHub) sandbox(name, what string, condition func(*zaribav1.Sandbox) bool) (box *zaribav1.Sandbox) {
	h.w.Helper()
	h.w.eventually(name+" "+what, func() bool {
		response, err := h.client.Fleet.GetSandbox(context.Background(), &zaribav1.GetSandboxRequest{Sandbox: name})
		box = response.GetSandbox()
		return err == nil && condition(box)
	})
	return box
}

// inState waits until the hub shows the sandbox in a state.
func (h *testHub) inState(name, state string) *zaribav1.Sandbox {
	h.w.Helper()
	return h.sandbox(name, "is "+state, func(box *zaribav1.Sandbox) bool { return box.GetState() == state })
}
