package inventory

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func use(v *Inventory, sandbox, host string, at time.Duration) {
	v.Add(&Contact{Sandbox: sandbox, Host: host, Time: start.Add(at), Kind: event.NetConnect, Verdict: event.Allow})
}

func TestEventsAreCountedOnce(t *testing.T) {
	v := New()
	for _, e := range []event.Event{
		{Kind: event.DNSQuery, Verdict: event.Allow, DNS: &event.DNS{Name: "API.test"}},
		{Kind: event.DNSQuery, Verdict: event.Allow, DNS: &event.DNS{Name: "only-asked.test"}},
		{Kind: event.DNSQuery, Verdict: event.Deny, DNS: &event.DNS{Name: "\x1b[2J"}},
		{Kind: event.NetConnect, Verdict: event.Allow, Net: &event.Net{Conn: 1, Host: "api.test", Port: 443}},
		{Kind: event.HTTPRequest, Verdict: event.Allow, HTTP: &event.HTTP{Host: "api.test", Port: 443, Upstream: "8.8.8.8:443"}},
		{Kind: event.HTTPRequest, Verdict: event.Deny, HTTP: &event.HTTP{Host: "api.test", Port: 443}},
		{Kind: event.NetSend, Net: &event.Net{Conn: 1, Host: "api.test", Sent: 1 << 20}},
		{Kind: event.NetClose, Time: start.Add(time.Hour), Net: &event.Net{Conn: 1, Host: "api.test", Sent: 2 << 20, Received: 5}},
	} {
		if c, ok := ContactOf(&e, start); ok {
			c.Sandbox = "a"
			v.Add(&c)
		}
	}
	e := v.Within("api.test")[0]
	if e.Allowed != 2 || e.Denied != 1 || e.Sent != 2<<20 || e.Received != 5 || !e.Last.Equal(start) || !slices.Equal(e.Related, []string{"8.8.8.8"}) || len(v.Within("")) != 3 {
		t.Errorf("%+v", e)
	}
	for target, want := range map[string]int{"api.test": 1, "*.api.test": 1, "*.test": 1, "8.8.8.8": 1, "8.0.0.0/8": 1, "only-asked.test": 0, "9.0.0.0/8": 0} {
		if got := v.Users(target, start, start); len(got) != want {
			t.Errorf("%s: %v", target, got)
		}
	}
	if len(v.Users("api.test", start.Add(-1), start))+len(v.Users("api.test", start, start.Add(Memory))) > 0 {
		t.Error("a use that is too new or too old counts")
	}
}

func TestFloodsPushOutOnlyTheirOwn(t *testing.T) {
	v := New()
	use(v, "quiet", "registry.test", 0)
	v.Add(&Contact{Sandbox: "quiet", Host: "denied.test", Time: start, Verdict: event.Deny})
	use(v, "flood0", "shared.test", 0)
	use(v, "quiet", "shared.test", 0)
	for s := range 30 {
		for i := range MaxSole + 500 {
			use(v, fmt.Sprint("flood", s), fmt.Sprintf("%d.%d.test", i, s), time.Minute)
		}
		if n := len(v.entries); n > min(MaxEntries, (s+1)*MaxSole+3) {
			t.Fatalf("%d entries", n)
		}
	}
	for _, host := range []string{"registry.test", "denied.test", "shared.test"} {
		if len(v.Within(host)) == 0 {
			t.Errorf("%s is gone", host)
		}
	}
	if total := 30*(MaxSole+500) + 3; int(v.Dropped)+len(v.entries) != total || len(v.changed) != len(v.entries) {
		t.Errorf("%d dropped, %d kept and %d to store, of %d", v.Dropped, len(v.entries), len(v.changed), total)
	}
}

func TestACrowdIsCountedAndItsUserIsKept(t *testing.T) {
	v := New()
	use(v, "user", "a.test", 0)
	for i := range 3 * 200 {
		v.Add(&Contact{Sandbox: fmt.Sprint(i % 200), Host: "a.test", Time: start.Add(time.Duration(i)), Verdict: event.Deny})
	}
	if e := v.Within("a.test")[0]; e.Sandboxes != 201 || len(e.Visitors) != MaxVisitors || !v.Users("a.test", start, start)["user"] {
		t.Errorf("%d sandboxes, %d kept", e.Sandboxes, len(e.Visitors))
	}
}
