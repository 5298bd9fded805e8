package live

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func allowing(t *testing.T, hosts ...string) *policy.Network {
	p, err := policy.Load(policy.Options{Workspace: t.TempDir(), Allow: hosts})
	if err != nil {
		t.Fatal(err)
	}
	return p.Network
}

func to(host string) func(*policy.Network) policy.Decision {
	return func(n *policy.Network) policy.Decision { return n.DecideName(host) }
}

func TestAChangeRevokesOnlyWhatItDenies(t *testing.T) {
	r := New(allowing(t, "a.test", "b.test", "c.test"))
	var revoked []string
	holds := map[string]*Hold{}
	for _, host := range []string{"a.test", "b.test", "c.test", "d.test"} {
		_, holds[host] = r.Hold(to(host), func(d policy.Decision) { revoked = append(revoked, d.Reason) })
	}
	holds["c.test"].Release()
	holds["d.test"].Release()
	count := r.Set(allowing(t, "a.test")) + r.Set(allowing(t, "a.test"))
	if holds["d.test"] != nil || count != 1 || len(revoked) != 1 || revoked[0] != "no rule allows b.test" {
		t.Fatalf("revoked %d: %q", count, revoked)
	}
}

func TestNoHoldSlipsPastAChange(t *testing.T) {
	open, shut := allowing(t, "a.test"), allowing(t)
	for range 200 {
		r := New(open)
		var standing atomic.Int32
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				if d, _ := r.Hold(to("a.test"), func(policy.Decision) { standing.Add(-1) }); d.Allowed {
					standing.Add(1)
				}
			})
		}
		r.Set(shut)
		if wg.Wait(); standing.Load() != 0 {
			t.Fatalf("%d permissions outlived the change", standing.Load())
		}
	}
}
