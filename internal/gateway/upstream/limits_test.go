package upstream

import (
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestRatesSurviveAChange(t *testing.T) {
	const rules = "{host: a.test, rate: 3/m}, {host: b.test, rate: 1/h}"
	now := time.Unix(1e9, 0)
	w := newWorld(t).start("allow: ["+rules+"]", func(c *Config) { c.Now = func() time.Time { return now } })
	// admits takes n turns and checks the wait for the next.
	admits := func(host string, n int, wait time.Duration) {
		t.Helper()
		d := w.rules.Current().DecideConnect(policy.Target{Host: host, Port: 443})
		for i := range n {
			if refusal := w.Admit(d); refusal != nil {
				t.Fatalf("turn %d: %v", i, refusal)
			}
		}
		if refusal := w.Admit(d); refusal == nil || !refusal.Denied || refusal.Rule != d.Rule || refusal.RetryAfter != wait {
			t.Fatalf("got %#v, want a wait of %v", refusal, wait)
		}
	}
	admits("a.test", 3, 20*time.Second)
	admits("b.test", 1, time.Hour)
	now = now.Add(19500 * time.Millisecond)
	admits("a.test", 0, time.Second)
	now = now.Add(500 * time.Millisecond)
	admits("a.test", 1, 20*time.Second)
	w.rules.Set(w.network("allow: [{host: c.test}, " + rules + "]"))
	admits("a.test", 0, 20*time.Second)
	w.rules.Set(w.network("allow: [{host: a.test, rate: 6/m}]"))
	admits("a.test", 0, 10*time.Second)
	now = now.Add(time.Hour)
	admits("a.test", 6, 10*time.Second)
}

func TestConcurrentWritesSpendTheBudgetExactly(t *testing.T) {
	const budget, flows = 1_000_003, 8
	w := newWorld(t).start(rawRule, func(c *Config) { c.Egress = budget })
	w.set(w.names, "a.corp.test", "11.0.0.1")
	counts := make(chan int64, flows+1)
	w.serve("11.0.0.1:7", false, func(conn net.Conn) {
		n, _ := io.Copy(io.Discard, conn)
		counts <- n
	})
	var conns []net.Conn
	for range flows {
		conns = append(conns, w.flow("", "a.corp.test", 7))
	}
	var writers sync.WaitGroup
	for i, conn := range conns {
		writers.Go(func() {
			defer conn.Close()
			var err error
			for n := 0; err == nil && n < budget; n++ {
				_, err = conn.Write(make([]byte, 1000+i))
			}
			w.want(ruleOf(err), RuleEgress)
		})
	}
	writers.Wait()
	var received int64
	for range flows {
		received += <-counts
	}
	w.want(w.refusal("", "a.corp.test", 7), RuleEgress)
	if received != budget || w.Sent() != budget || len(w.limits) != 1 {
		t.Errorf("received %d, counted %d, told %q", received, w.Sent(), w.limits)
	}

	w.SetEgress(budget - 1)
	w.want(w.refusal("", "a.corp.test", 7), RuleEgress)
	w.SetEgress(budget + 5)
	if n, err := w.flow("", "a.corp.test", 7).Write(make([]byte, 6)); n != 5 || ruleOf(err) != RuleEgress || len(w.limits) != 2 {
		t.Errorf("after a raise: wrote %d, %v, told %q", n, err, w.limits)
	}
}

func TestHandshakesAndLookUpsCountAsEgress(t *testing.T) {
	for _, major := range []int{1, 2} {
		w := newWorld(t).start("allow: [{host: a.corp.test}], trust: [ca.pem]", func(c *Config) { c.Egress = 100 })
		w.set(w.names, "a.corp.test", "11.0.0.1")
		w.serveHTTP("11.0.0.1:443", true, says("hello"))
		w.want(w.get("https://a.corp.test:443/", major), RuleEgress)
		w.SetEgress(0)
		w.want(w.get("https://a.corp.test:443/", major), "hello")
		w.SetEgress(w.Sent() + 1)
		w.want(w.get("https://a.corp.test:443/", major), RuleEgress)
	}

	resolver, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer resolver.Close()
	w := newWorld(t).start(rawRule+", resolvers: ['"+resolver.LocalAddr().String()+"']", func(c *Config) { c.Egress, c.Resolve = 10, nil })
	w.want(w.refusal("", "a.corp.test", 7), RuleEgress)
}
