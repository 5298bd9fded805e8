package e2e

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
	"github.com/zariba-sandbox/zariba/internal/testneed"
)

type wish = zaribav1.CreateRequest

// hostingHub starts a hub with this configuration, less its version line, and these variables.
func (w *world) hostingHub(yaml string, env ...string) *testHub {
	w.Helper()
	h := w.newHub("--config", w.write(w.dir+"/hub.yaml", "version: 1\n"+yaml+"\n"))
	h.env = env
	h.start()
	w.useHub(h, h.admin)
	return h
}

func (w *world) create(hub *client.Hub, request *wish) *client.Sandbox {
	w.Helper()
	box, err := hub.Create(w.Context(), request)
	w.check(err)
	return box
}

// in runs a script in a hub's sandbox.
func (w *world) in(box *client.Sandbox, script string) result {
	w.Helper()
	r, err := box.Shell(w.Context(), script)
	w.check(err)
	return result{w.T, string(r.Stdout), string(r.Stderr) + r.Error, r.Status}
}

func (w *world) failsAs(err error, code connect.Code, words string) {
	w.Helper()
	if connect.CodeOf(err) != code || !strings.Contains(fmt.Sprint(err), words) {
		w.Fatalf("want %v with %q, got %v", code, words, err)
	}
}

func (w *world) neverCreates(hub *client.Hub, request *wish, code connect.Code, words string) {
	w.Helper()
	_, err := hub.Create(w.Context(), request)
	w.failsAs(err, code, words)
}

// curl calls SandboxService over HTTP/1.1.
func (h *testHub) curl(method, kind, body string) string {
	h.w.Helper()
	cmd := h.w.host("curl", "-sS", "--http1.1", "-H", "Authorization: Bearer "+h.admin, "-H", "Content-Type: application/"+kind,
		"--data-binary", "@-", h.url+"/zariba.v1.SandboxService/"+method)
	cmd.Stdin = strings.NewReader(body)
	return h.w.finish(cmd).exits(0).stdout
}

const grpcCaller = `
import grpc, sys
address, token, run, stream = sys.argv[1:]
channel, login = grpc.insecure_channel(address), [("authorization", "Bearer " + token)]
call = channel.unary_unary("/zariba.v1.SandboxService/Run")
print(call(bytes.fromhex(run), metadata=login).hex())
for response in channel.unary_stream("/zariba.v1.SandboxService/RunStream")(bytes.fromhex(stream), metadata=login):
    print(response.hex())
try:
    call(bytes.fromhex(run))
except grpc.RpcError as e:
    print(e.code(), file=sys.stderr)
`

func TestHubRunsCommandsForJSONAndGRPC(t *testing.T) {
	t.Parallel()
	testneed.Unless(t, exec.Command("/usr/bin/python3", "-c", "import grpc").Run() == nil, "needs grpcio for /usr/bin/python3")
	w := newWorld(t)
	h := w.hub()
	var got struct {
		Status              *int
		Stdout, Stderr      string
		Truncated, TimedOut bool
		Created             struct{ Sandbox struct{ Name string } }
	}
	answer := h.curl("Run", "json", `{"create": {"name": "box"}, "shell": "cat; echo $A $PWD; printf '\\377' >&2", "stdin": "é ", "env": {"A": "b"}}`)
	if w.check(json.Unmarshal([]byte(answer), &got)); got.Status == nil || *got.Status != 0 || got.Stdout != "é b /workspace\n" || got.Stderr != "\ufffd" || got.Created.Sandbox.Name != "box" {
		w.Fatal(answer)
	}
	answer = h.curl("Run", "json", `{"sandbox": "box", "shell": "head -c 3000000 /dev/zero | tr '\\0' x; exit 3", "maxOutput": 5}`)
	if w.check(json.Unmarshal([]byte(answer), &got)); *got.Status != 3 || got.Stdout != "xxxxx" || !got.Truncated {
		w.Fatal(answer)
	}
	answer = h.curl("Run", "json", `{"sandbox": "box", "command": ["sleep", "600"], "timeout": "0.1s"}`)
	if w.check(json.Unmarshal([]byte(answer), &got)); *got.Status != 124 || !got.TimedOut {
		w.Fatal(answer)
	}
	request := `{"run": {"sandbox": "box", "shell": "printf '\\303'; sleep 0.1; printf '\\251!'; exit 7"}}`
	answer = h.curl("RunStream", "connect+json", string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(request))))+request)
	result{t, strings.ReplaceAll(answer, " ", ""), "", 0}.says(`{"stdout":"é!"}`, `{"end":{"status":7}}`)
	h.curl("WriteFile", "json", `{"sandbox": "box", "path": "a/note", "text": "hi"}`)
	result{t, h.curl("ReadFile", "json", `{"sandbox": "box", "path": "a/note"}`), "", 0}.says(`"aGk="`)
	result{t, h.curl("Run", "json", `{"sandbox": "box"}`), "", 0}.says("invalid_argument", "either command or shell")

	encode := func(m proto.Message) string {
		data, err := proto.Marshal(m)
		w.check(err)
		return hex.EncodeToString(data)
	}
	run := &zaribav1.RunRequest{Sandbox: "box", Command: []string{"cat", "a/note"}}
	r := w.finish(w.host("/usr/bin/python3", "-c", grpcCaller, strings.TrimPrefix(h.url, "http://"), h.admin, encode(run), encode(&zaribav1.RunStreamRequest{Run: run})))
	lines := strings.Fields(r.exits(0).says("UNAUTHENTICATED").stdout)
	if !slices.Equal(slices.Delete(lines, 1, 2), []string{ // the second has the command's id
		encode(&zaribav1.RunResponse{Status: new(uint32), Stdout: "hi"}),
		encode(&zaribav1.RunStreamResponse{Message: &zaribav1.RunStreamResponse_Stdout{Stdout: "hi"}}),
		encode(&zaribav1.RunStreamResponse{Message: &zaribav1.RunStreamResponse_End{End: &zaribav1.RunResponse{Status: new(uint32)}}}),
	}) {
		w.Fatal(r)
	}

	w.neverCreates(h.client, &wish{Name: "box"}, connect.CodeAlreadyExists, "in use by the running sandbox")
	w.neverCreates(h.client, &wish{Command: []string{"no-such-program"}}, connect.CodeInvalidArgument, "not found in the sandbox")
	w.neverCreates(h.client, &wish{Policy: "version: 1\nnetwrk: {}"}, connect.CodeInvalidArgument, "policy:2")
	w.neverCreates(h.client, &wish{ExpiresIn: durationpb.New(1000 * time.Hour)}, connect.CodeInvalidArgument, "at most 168h")
	w.zariba("create", "--name=brief", "--task=t1", "--session=s1", "--label=a=b", "--", "sh", "-c", "exit 9").exits(0)
	if box := h.inState("brief", "exited"); box.GetStatus() != 9 || !box.GetHosted() || box.GetLabels()["a"] != "b" {
		w.Fatal(box)
	}
	w.logged(`kind == "process.exec" && task == "t1" && session == "s1"`)
	w.zariba("rm", "brief").exits(0)
	w.eventually("only the running sandbox and the one that failed have folders", func() bool {
		return len(strings.Fields(w.hostSh("ls "+h.home+"/hub/hosted/default/sandboxes").stdout)) == 2
	})
}

func TestHubActsOnFilesAndSnapshots(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	h, ctx := w.hub(), t.Context()
	other := h.as(h.token("other", "operator"))
	box := w.create(h.client, &wish{Name: "box", Labels: map[string]string{"a": "b"}, Policy: "\ufeffversion: 1\r\nfiles: {deny: ['**/*.pem']}\r\nprocesses: {allow: [sh, cat, sleep, ln, mkfifo]}\r\n"})
	large := make([]byte, 17<<20)
	_, _ = rand.Read(large)
	w.check(box.WriteFile(ctx, "deep/er/large", large, 0o400), box.WriteFile(ctx, "deep/empty", nil, 0))
	if back, err := box.ReadFile(ctx, "/workspace/deep/er/large"); err != nil || !bytes.Equal(back, large) {
		w.Fatalf("read %d bytes: %v", len(back), err)
	}
	w.in(box, `ln -s er/large 'deep/a
link'; mkfifo deep/pipe`).exits(0)
	files, err := box.ListFiles(ctx, "deep")
	var listed []string
	for _, f := range files {
		listed = append(listed, f.GetName()+" "+f.GetType()+" "+f.GetTarget())
	}
	if !slices.Equal(listed, []string{"a\nlink link er/large", "empty file ", "er folder ", "pipe other "}) {
		w.Fatal(listed, err)
	}
	one, err := h.client.Sandboxes.ListFiles(ctx, &zaribav1.ListFilesRequest{Sandbox: "box", Path: "deep/er/large", Itself: true})
	if w.check(err); one.GetFiles()[0].GetSize() != 17<<20 || one.GetFiles()[0].GetMode() != 0o400 {
		w.Fatal(one)
	}
	read := func(box *client.Sandbox, path string) error { _, err := box.ReadFile(ctx, path); return err }
	w.failsAs(read(box, "missing"), connect.CodeNotFound, "no such file")
	w.failsAs(read(box, "deep"), connect.CodeFailedPrecondition, "is a directory")
	w.failsAs(read(box, "deep/pipe"), connect.CodeFailedPrecondition, "not a regular file")
	w.failsAs(box.WriteFile(ctx, "key.pem", large[:1<<20], 0), connect.CodePermissionDenied, "key.pem")
	w.logged(`file.path == "/workspace/key.pem" && verdict == "deny"`)
	_, err = h.client.Sandboxes.RemoveFile(ctx, &zaribav1.RemoveFileRequest{Sandbox: "box", Path: "deep"})
	w.failsAs(err, connect.CodeFailedPrecondition, "not empty")
	w.check(box.Remove(ctx, "deep"))
	w.failsAs(box.Remove(ctx, "deep"), connect.CodeNotFound, "deep")

	// A process that holds a word in its memory only.
	w.in(box, `mkfifo in out; word=remembered; while :; do read line <in; echo $word >out; done >/dev/null 2>&1 & echo before >file`).exits(0)
	w.zariba("snapshot", "box", "ready").exits(0).says("on the hub")
	fork, err := box.Fork(ctx, "twin")
	w.check(err, box.WriteFile(ctx, "file", []byte("after\n"), 0))
	w.zariba("pool", "set", "p", "--size=1", "--from=ready").exits(0)
	h.waiting(1)
	w.zariba("snapshots", "rm", "ready").exits(125).says("the pool p starts from")
	w.zariba("quota", "set", "--sandboxes=3").exits(0) // so that it is not refilled
	pooled := w.create(h.client, &wish{Pool: "p", Session: box.ID})
	w.zariba("pool", "rm", "p").exits(0)
	w.zariba("quota", "reset").exits(0)
	restored := w.create(h.client, &wish{Snapshot: "ready"})
	for _, child := range []*client.Sandbox{fork, restored, pooled} {
		w.in(child, "echo >in; cat out file").prints("remembered\nbefore\n")
		if info := child.Created.GetSandbox(); info.GetIdentity().GetParent() != box.ID || info.GetLabels()["a"] != "b" || info.GetIdentity().GetSession() != box.ID {
			w.Fatal(info)
		}
	}
	w.failsAs(fork.WriteFile(ctx, "key.pem", nil, 0), connect.CodePermissionDenied, "key.pem")

	// Names are each tenant's own, through the relay too.
	w.neverCreates(other, &wish{Snapshot: "ready"}, connect.CodeNotFound, `no snapshot "ready"`)
	theirs := w.create(other, &wish{Name: "box"})
	_, err = other.Warden(theirs.ID).Snapshot(ctx, &zaribav1.SnapshotRequest{Name: "ready", Replace: true})
	w.check(err)
	w.zariba("snapshots").says("ready", box.ID).neverSays(theirs.ID).neverSays("fork")
	_, err = box.Snapshot(ctx, "ready")
	w.failsAs(err, connect.CodeAlreadyExists, "ready")
	w.zariba("quota", "set", "--snapshots=1").exits(0)
	_, err = h.client.Warden("box").Snapshot(ctx, &zaribav1.SnapshotRequest{Name: "second"})
	w.failsAs(err, connect.CodeResourceExhausted, "quota of 1 snapshots")
	w.zariba("snapshots", "rm", "ready").exits(0)
	_, err = restored.Snapshot(ctx, "second")
	w.check(err, box.Stop(ctx), box.Stop(ctx))
	w.failsAs(read(box, "file"), connect.CodeFailedPrecondition, "has ended: stopped")

	// On another machine, a hub's caller replaces only what its tenant has saved.
	w.local(w.state, "run", "--detach", "--name=mine", "--", "sleep", "600").exits(0)
	w.local(w.state, "snapshot", "mine", "private").exits(0)
	w.zariba("run", "--detach", "--name=enrolled", "--", "sleep", "600").exits(0)
	w.zariba("snapshot", "enrolled", "shared").exits(0)
	w.zariba("snapshot", "enrolled", "shared", "--replace").exits(0)
	w.zariba("snapshot", "enrolled", "private", "--replace").exits(125).says("not the tenant's")
}

func TestHubGivesASandboxOnlyWhatItsOperatorAllows(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	img := w.imageOf(object{"User": "app", "Entrypoint": []string{"sh", "-c"}, "Cmd": []string{"exit 5"}}, w.baseLayer())
	registry := w.registry() // the hub's user is logged in to it
	layout, reference := w.layoutOf(img), w.push(registry, img)
	tool := w.write(w.dir+"/tools/bin/tool", "#!/bin/sh\nsleep 600\n")
	h := w.hostingHub(fmt.Sprintf(`
policies: {tenants: {default: {env: [GRANTED], dev: [caches]}, other: {dev: [caches]}}}
hosting:
  images:
    - {name: tools, source: %q, tenants: [default]}
    - {repositories: "%s/team/*", tenants: [default], docker_config: %s/.docker}
    - {repositories: "%[2]s/team/*"}`, layout, registry.host, w.home), "GRANTED=yes", "PRIVATE="+dummyKey, "TZ=Hub/Zone")
	other := h.as(h.token("other", "operator"))

	box := w.create(h.client, &wish{Policy: "version: 1\nenv: [GRANTED]\ndev: {caches: true}"})
	w.in(box, "env").says("GRANTED=yes").neverSays(dummyKey).neverSays("ZARIBA_").neverSays("Hub/Zone")
	w.in(box, "ls -A . "+h.home+" "+w.dir+"/hub.yaml 2>/dev/null; echo ours | tee file ~/.cache/file").prints(".:\nours\n")
	w.in(w.create(other, &wish{Policy: "version: 1\ndev: {caches: true}"}), "ls -A . ~/.cache").neverSays("file").exits(0)
	w.neverCreates(h.client, &wish{Policy: "version: 1\nenv: [PRIVATE]"}, connect.CodeInvalidArgument, "may not pass the host's PRIVATE")
	w.neverCreates(h.client, &wish{Policy: "version: 1\nfiles: {read: [" + w.dir + "]}"}, connect.CodeInvalidArgument, "may not read")
	w.neverCreates(h.client, &wish{Command: []string{tool}}, connect.CodeInvalidArgument, "not found in the sandbox")

	// The image has no sleep, and its user is not root.
	w.in(w.create(h.client, &wish{Image: "tools"}), "id -un; echo $PWD >file; cat file").prints("app\n/workspace\n")
	w.neverCreates(h.client, &wish{Image: layout}, connect.CodePermissionDenied, "has not allowed the image")
	w.neverCreates(other, &wish{Image: "tools"}, connect.CodePermissionDenied, "has not allowed the image")
	w.neverCreates(other, &wish{Image: registry.host + "/else/app"}, connect.CodePermissionDenied, "has not allowed the image")
	if n := registry.requests.Load(); n > 0 {
		w.Fatalf("the registry had %d requests", n)
	}
	if pulled := h.inState(w.create(h.client, &wish{Image: reference, ImageCommand: true}).ID, "exited"); pulled.GetStatus() != 5 {
		w.Fatal(pulled)
	}
	w.neverCreates(other, &wish{Image: reference}, connect.CodeFailedPrecondition, "the registry refused access")
}

func (h *testHub) used(tenant string) *zaribav1.Quota {
	h.w.Helper()
	quota, err := h.as(h.admin, cmp.Or(tenant, "default")).Sandboxes.GetQuota(h.w.Context(), new(zaribav1.GetQuotaRequest))
	h.w.check(err)
	return quota.GetUsed()
}

func TestHubHoldsATenantToItsQuota(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h, ctx := w.hub(), t.Context()
	_, err := h.as(h.token("default", "admin")).Sandboxes.SetQuota(ctx, new(zaribav1.SetQuotaRequest))
	w.failsAs(err, connect.CodePermissionDenied, "root token")
	w.zariba("quota", "set", "--sandboxes=2").exits(0)
	w.zariba("quota", "set", "--queue=1").exits(0)
	w.zariba("run", "--detach", "--name=enrolled", "--", "sleep", "600").exits(0)
	first := w.create(h.client, new(wish))

	h.kill()
	h.start()
	w.neverCreates(h.client, &wish{NoWait: true}, connect.CodeResourceExhausted, "quota of 2 sandboxes is used up")
	queued := make(chan error, 1)
	go func() {
		_, err := h.client.Create(ctx, &wish{Name: "queued"})
		queued <- err
	}()
	w.eventually("it is in the queue", func() bool { return h.used("").GetQueue() == 1 })
	w.neverCreates(h.client, new(wish), connect.CodeResourceExhausted, "queue of 1 is full")
	w.zariba("run", "--", "true").exits(125).says("queue of 1 is full")
	w.check(w.create(h.as(h.admin, "other"), new(wish)).Stop(ctx))
	w.zariba("quota").says("sandboxes  2", "queue      1")
	h.inState("enrolled", "running")
	w.zariba("stop", "enrolled").exits(0)
	w.check(<-queued, first.Stop(ctx))

	// A warden that is killed gives its share back, and its log is still delivered.
	id := h.inState("queued", "running").GetId()
	w.check(syscall.Kill(w.wardenIn(h.home+"/hub/hosted/default/sandboxes/"+id), syscall.SIGKILL))
	h.sandbox(id, "has ended", func(box *zaribav1.Sandbox) bool { return box.GetOutcome() != "" })
	w.eventually("nothing is used", func() bool { return h.used("").GetSandboxes() == 0 })

	w.cgroupPolicy("limits: {cpu: 1, memory: 256MiB}")
	w.zariba("quota", "set", "--sandboxes=none", "--cpu=1.5", "--memory=1GiB").exits(0)
	w.neverCreates(h.client, &wish{Cpu: 2}, connect.CodeResourceExhausted, "alone would exceed")
	limited := w.create(h.client, &wish{Memory: 256 << 20, Policy: "version: 1\nlimits: {memory: 8GiB}"})
	w.in(limited, "grep MemTotal /proc/meminfo").says(" 262144 kB")
	if used := h.used(""); used.GetCpu() != 1 || used.GetMemory() != 256<<20 {
		w.Fatal(used)
	}
	w.neverCreates(h.client, &wish{Cpu: 0.5, NoWait: true}, connect.CodeResourceExhausted, "1024 MiB of memory is used up")
}

func TestHubsSandboxesExpireWithoutIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h, ctx := w.hub(), t.Context()
	lasting, brief := w.create(h.client, &wish{Name: "lasting"}), w.create(h.client, new(wish))
	w.in(lasting, "echo kept >file").exits(0)
	_, err := h.client.Warden(brief.ID).Pause(ctx, new(zaribav1.PauseRequest))
	w.check(err)
	w.zariba("extend", "lasting", "3h").exits(0).says("expires at")
	w.check(brief.Extend(ctx, 3*time.Second))
	h.kill()
	w.eventually("it has ended", func() bool { return !exists(h.home + "/hub/hosted/default/running/" + brief.ID) })
	h.start()
	if box := h.inState(brief.ID, "limit"); box.GetStatus() != 124 || box.GetReason() != "it has expired" {
		w.Fatal(box)
	}
	if box := h.inState("lasting", "running"); time.Until(box.GetExpires().AsTime()) < 2*time.Hour {
		w.Fatal(box)
	}
	lasting = h.client.Sandbox("lasting")
	w.in(lasting, "cat file").prints("kept\n")
	w.failsAs(h.client.Sandbox(brief.ID).Extend(ctx, time.Hour), connect.CodeFailedPrecondition, "has ended")
	w.zariba("create", "--name=short", "--expires-in=100ms").exits(0)
	h.inState("short", "limit")
	w.logged(`kind == "sandbox.limit" && run.limit == "expiry"`)
}

// wardenIn returns the pid of the warden that listens in a sandbox's folder.
func (w *world) wardenIn(dir string) int {
	w.Helper()
	folder, err := os.Open(dir)
	w.check(err)
	defer folder.Close()
	fd, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	w.check(err)
	defer syscall.Close(fd)
	w.check(syscall.Connect(fd, &syscall.SockaddrUnix{Name: client.SocketIn(folder)}))
	peer, err := syscall.GetsockoptUcred(fd, syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	w.check(err)
	return int(peer.Pid)
}
