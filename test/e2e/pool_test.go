package e2e

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/client"
)

func (h *testHub) pool() *zaribav1.Pool {
	h.w.Helper()
	pools, err := h.client.Sandboxes.ListPools(h.w.Context(), new(zaribav1.ListPoolsRequest))
	h.w.check(err)
	return pools.GetPools()[0]
}

// waiting returns the ids of the sandboxes in the only pool, once that has n.
func (h *testHub) waiting(n int) (ids []string) {
	h.w.Helper()
	h.w.eventually("the pool is full", func() bool {
		listed, err := h.client.Fleet.ListSandboxes(h.w.Context(), &zaribav1.ListSandboxesRequest{Live: true})
		h.w.check(err)
		ids = nil
		for _, box := range listed.GetSandboxes() {
			if box.GetWaiting() && box.GetState() != "starting" { // as is one that a killed hub had enrolled, and never started
				ids = append(ids, box.GetId())
			}
		}
		return len(ids) == n && int(h.pool().GetReady()) == n && h.pool().GetStarting() == 0
	})
	slices.Sort(ids)
	return ids
}

func TestHubHandsOutEachSandboxOfAPoolOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	h, ctx := w.hub(), t.Context()
	w.zariba("pool", "set", "p", "--size=2", "--label=kind=pooled", "--warm-up=echo warm >file").exits(0)
	ids := h.waiting(2)
	w.zariba("pool", "ls").says("p     2     2")
	w.zariba("exec", ids[0], "--", "true").exits(125).says("waits in a pool")
	w.zariba("allow", ids[0], "example.test").exits(125).says("waits in a pool")
	w.failsAs(h.client.Sandbox(ids[0]).WriteFile(ctx, "file", nil, 0), connect.CodeFailedPrecondition, "waits in a pool")
	w.neverCreates(h.client, &wish{Pool: "p", Command: []string{"true"}}, connect.CodeInvalidArgument, "has its own command")
	w.neverCreates(h.as(h.admin, "other"), &wish{Pool: "p"}, connect.CodeNotFound, "no pool")

	h.kill()
	h.start()
	if again := h.waiting(2); !slices.Equal(again, ids) {
		w.Fatalf("%v waited before the restart, and %v after it", ids, again)
	}
	boxes, errs := make([]*client.Sandbox, 3), make([]error, 3)
	var claims sync.WaitGroup
	operator := h.as(h.token("default", "operator"))
	for i := range boxes {
		claims.Go(func() {
			boxes[i], errs[i] = operator.Create(ctx, &wish{Pool: "p", Name: fmt.Sprint("box", i), Session: "s1", Task: "t1", Labels: map[string]string{"n": fmt.Sprint(i)}})
		})
	}
	claims.Wait()
	w.check(errs...)
	refilled := h.waiting(2)
	var warm []string
	for i, box := range boxes {
		info := box.Created.GetSandbox()
		if info.GetLabels()["kind"] != "pooled" || info.GetLabels()["n"] != fmt.Sprint(i) || !strings.Contains(info.GetIdentity().GetId(), "/owner/operator-1/session/s1/") ||
			slices.Contains(refilled, box.ID) || slices.Contains(warm, box.ID) {
			w.Fatal(info, warm, refilled)
		}
		if box.Created.GetWarm() {
			warm = append(warm, box.ID)
		}
	}
	if !slices.Contains(warm, ids[0]) || !slices.Contains(warm, ids[1]) {
		w.Fatalf("%v were handed out, of %v", warm, ids)
	}

	// A claim stands although the hub is killed at once, and one that has had a finding is not handed out.
	_, err := h.client.Warden(refilled[0]).SubmitFinding(ctx, &zaribav1.SubmitFindingRequest{Rule: "odd", Severity: "low", Message: "odd"})
	w.check(err)
	h.inState(refilled[0], "stopped")
	h.waiting(2)
	box := w.create(operator, &wish{Pool: "p", Name: "kept", Task: "t2"})
	h.kill()
	h.start()
	if info := h.inState("kept", "running"); info.GetId() != refilled[1] || info.GetWaiting() || slices.Contains(h.waiting(2), box.ID) {
		w.Fatal(info)
	}
	w.zariba("exec", "last", "--", "cat", "file").prints("warm\n")
	w.logged(`kind == "process.exec" && process.name == "cat" && task == "t2" && owner == "operator-1"`)

	w.zariba("pool", "set", "p", "--size=1", "--warm-up=exit 3").exits(0)
	w.eventually("the pool says what is wrong", func() bool { return strings.Contains(h.pool().GetError(), "the warm-up has failed: its status is 3") })
	w.zariba("pool", "rm", "p").exits(0)
	w.eventually("only those that were handed out run", func() bool { return h.used("").GetSandboxes() == 4 })
}

func TestHubPutsTheRightPolicyInForceBeforeAClaimReturns(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	api := w.internet().serve("api.example.test", nil)
	h, ctx := w.hostingHub(fmt.Sprintf("policies: {tenants: {default: {addresses: [%s]}}}", api.addr)), t.Context()
	for team, yaml := range map[string]string{
		"web":    fmt.Sprintf("network: {allow: [{host: api.example.test}], hosts: {api.example.test: %s}}", api.addr),
		"closed": "network: {deny: [{host: api.example.test}]}",
		"strict": "files: {deny: [/tmp/private]}",
	} {
		_, err := h.client.Policies.PutPolicy(ctx, &zaribav1.PutPolicyRequest{
			Name: team, Source: &zaribav1.PolicySource{Policy: []byte("version: 1\n" + yaml)}, Selector: &zaribav1.PolicySelector{Labels: map[string]string{"team": team}},
		})
		w.check(err)
	}
	// The pool has all of the quota, so a claim that finds it empty must wait for its next sandbox.
	w.zariba("quota", "set", "--sandboxes=1").exits(0)
	w.zariba("pool", "set", "p", "--size=1", "--label=team=web").exits(0)
	claim := func(team, script string, warm bool) result {
		w.Helper()
		r, err := h.client.Sandboxes.Run(ctx, &zaribav1.RunRequest{Create: &wish{Pool: "p", Labels: map[string]string{"team": team}}, Shell: script})
		if w.check(err, h.client.Sandbox(r.GetCreated().GetSandbox().GetId()).Stop(ctx)); r.GetCreated().GetWarm() != warm {
			w.Fatal(r)
		}
		return result{t, r.GetStdout(), r.GetStderr(), int(r.GetStatus())}
	}
	h.waiting(1)
	claim("closed", "curl -sS http://api.example.test/closed", true).says("Could not resolve")
	api.untouched()
	w.eventually("the pool has the quota again", func() bool { return h.used("").GetSandboxes() == 1 })
	claim("web", "curl -sS http://api.example.test/web && echo >/tmp/private", true).exits(0)
	api.got("GET /web")
	h.waiting(1)
	claim("strict", "echo >/tmp/private", false).says("Permission denied")
	w.zariba("pool", "rm", "p").exits(0)
	w.eventually("none runs", func() bool { return h.used("").GetSandboxes() == 0 })
}
