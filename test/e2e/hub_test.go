package e2e

import (
	"context"
	"strings"
	"testing"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
)

// holdsTheLog checks that the hub's copy of an ended sandbox's log is the node's, byte for byte.
func (h *testHub) holdsTheLog(id string) *zaribav1.Sandbox {
	w := h.w
	w.Helper()
	box := h.sandbox(id, "has ended", func(box *zaribav1.Sandbox) bool { return box.GetOutcome() != "" })
	if w.read(h.home+"/hub/logs/"+id+".zlog") != w.read(w.state+"/sandboxes/"+id+"/log/events.zlog") {
		w.Fatalf("the hub's copy of the log of %s differs from the node's", id)
	}
	if want := strings.Count(w.local(w.state, "events", id, "--format=json").exits(0).stdout, "\n"); box.GetEvents() != uint64(want) || box.GetAlarm() != "" {
		w.Fatalf("want %d events and no alarm, got %v", want, box)
	}
	return box
}

func TestHubTakesARunAndSteersIt(t *testing.T) {
	t.Parallel()
	eachUser(t, func(w *world) {
		h := w.hub()
		w.sh("cat .env; exit 3", "--name=first", "--label=team=red", "--session=s1").exits(3).neverSays("warning")
		box := h.holdsTheLog(h.inState("first", "exited").GetId())
		if box.GetStatus() != 3 || box.GetLabels()["team"] != "red" ||
			box.GetIdentity().GetId() != "spiffe://zariba.local/tenant/default/owner/admin/session/s1/sandbox/"+box.GetId() {
			w.Fatalf("got %v", box)
		}
		w.local(w.state, "events", "first", "--where", `owner != "admin" || session != "s1"`).exits(0).prints("")
		w.local(w.state, "events", "first", "--where", `owner == "admin"`).says("sandbox.end")

		id := w.detach("--", "sleep", "300")
		h.inState(id, "running")
		_, err := h.client.Warden(id).Pause(context.Background(), new(zaribav1.PauseRequest))
		w.check(err)
		h.inState(id, "paused")
		_, err = h.client.Warden("last").Stop(context.Background(), new(zaribav1.StopRequest))
		w.check(err)
		if box := h.holdsTheLog(id); box.GetState() != "stopped" || box.GetReason() != "asked for by admin, through the hub" {
			w.Fatalf("got %v", box)
		}
	})
}

func TestHubSaysThatARevokedTokenHasEndedACall(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h := w.hub()
	w.box()
	w.exec("true").exits(0)
	var said strings.Builder
	call := w.command("exec", "box", "--", "sh", "-c", "touch up; sleep 600")
	call.Env, call.Stderr = append(call.Env, "ZARIBA_TOKEN="+h.token("default", "operator")), &said
	w.check(call.Start())
	w.eventually("the command runs", func() bool { return exists(w.path("up")) })
	w.zariba("token", "revoke", "operator-1").exits(0)
	if _ = call.Wait(); call.ProcessState.ExitCode() != 125 || !strings.Contains(said.String(), "the token was revoked") {
		t.Errorf("%v: %s", call.ProcessState, &said)
	}
	w.zariba("audit").exits(0).says("the token was revoked").neverSays("canceled")
}
