package gateway_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway"
	"github.com/zariba-sandbox/zariba/internal/gateway/ca"
)

func TestUpstreamTLSIsVerified(t *testing.T) {
	var skew atomic.Int64
	w := newWorld(t, `allow: [{host: "*.test"}, {cidr: 127.0.0.1/32}]`, nil, func(c *gateway.Config) {
		c.Now = func() time.Time { return time.Now().Add(time.Duration(skew.Load())) }
		c.Resolve = func(context.Context, string) ([]netip.Addr, error) {
			return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
		}
	})
	client := w.client(1)
	fails := func(host, why string) {
		t.Helper()
		a := fetch(t, client, "GET", "https://"+host+"/?key="+w.key, "Authorization", w.key)
		if a.StatusCode != http.StatusBadGateway || !strings.Contains(a.text, why) {
			t.Fatalf("got %s %q, want %q", a.Status, a.text, why)
		}
		equal(t, "address", w.expect(event.HTTPRequest, event.Allow, why).HTTP.Upstream, "127.0.0.1:443")
		equal(t, "requests upstream", len(w.taken()), 0)
		equal(t, "secrets used", len(w.logged(event.SecretUse, event.Allow, "")), 0)
	}
	fails("wrong-name.test", "valid for api.test, not wrong-name.test")

	stranger, err := ca.New(time.Now)
	check(t, err)
	leaf, err := stranger.Leaf("api.test")
	check(t, err)
	w.leaf.Store(leaf)
	fails("api.test", "unknown authority")
	w.leaf.Store(nil)

	skew.Store(int64(30 * 24 * time.Hour)) // the client keeps its connection, and so its certificate
	fails("api.test", "expired")
	skew.Store(0)
	equal(t, "key", w.allowed(fetch(t, client, "GET", "https://api.test/", "Authorization", w.key)).Header.Get("Authorization"), realKey)
}

// The dialler opens no socket.
func TestOnlyVettedAddressesAreDialled(t *testing.T) {
	answers := map[string][]string{
		"loopback.test": {"127.0.0.1"}, "private.test": {"10.0.0.1"}, "mapped.test": {"::ffff:192.168.0.1"},
		"link-local.test": {"169.254.1.1"}, "denied.test": {"10.9.9.9"}, "mixed.test": {"127.0.0.1", "10.9.0.1"},
	}
	var mu sync.Mutex
	var asked, dialled []string
	w := newWorld(t, `allow: [{host: "*.test", methods: [GET]}, {cidr: 10.9.0.0/16}]`+"\ndeny: [{cidr: 10.9.9.9/32}]", nil, func(c *gateway.Config) {
		c.Resolve = func(_ context.Context, name string) (addrs []netip.Addr, _ error) {
			mu.Lock()
			defer mu.Unlock()
			asked = append(asked, name)
			for _, text := range answers[name] {
				addrs = append(addrs, netip.MustParseAddr(text))
			}
			return addrs, nil
		}
		c.Dial = func(_ context.Context, addr netip.AddrPort) (net.Conn, error) {
			mu.Lock()
			defer mu.Unlock()
			dialled = append(dialled, addr.String())
			return nil, errors.New("this dialler opens nothing")
		}
	})
	client := w.client(1)
	w.refused(fetch(t, client, "POST", "https://mixed.test/"), "methods")
	equal(t, "look-ups before the final verdict", len(asked), 0)
	for host, why := range map[string]string{
		"loopback.test": "the loopback address", "private.test": "the private address", "mapped.test": "the private address 192.168.0.1",
		"link-local.test": "the link-local address", "denied.test": "the policy denies",
	} {
		w.refused(fetch(t, client, "GET", "https://"+host+"/"), why)
	}
	equal(t, "no address", fetch(t, client, "GET", "https://none.test/").Header.Get("Zariba-Reason"), "none.test has no address")
	equal(t, "status", fetch(t, client, "GET", "https://mixed.test/").StatusCode, http.StatusBadGateway)
	equal(t, "dialled", strings.Join(dialled, " "), "10.9.0.1:443")
}

func TestPolicyResolversFollowCNAMEs(t *testing.T) {
	var asked sync.Map
	w := newWorld(t, `allow: [{host: "*.test"}, {cidr: 127.0.0.1/32}]`+"\nresolvers: [127.0.0.1:5354, 127.0.0.1:5353]", nil)
	socket, err := net.ListenPacket("udp", "127.0.0.1:5353")
	check(t, err)
	defer drop(socket)
	server := &dns.Server{PacketConn: socket, Handler: dns.HandlerFunc(func(rw dns.ResponseWriter, query *dns.Msg) {
		q, reply := query.Question[0], new(dns.Msg).SetReply(query)
		asked.Store(q.Name, true)
		reply.RecursionAvailable = true
		if q.Name != "alias.test." {
			reply.Rcode = dns.RcodeNameError
		} else if q.Qtype == dns.TypeA {
			alias, _ := dns.NewRR("alias.test. 60 CNAME edge.cdn.example.")
			address, _ := dns.NewRR("edge.cdn.example. 60 A 127.0.0.1")
			reply.Answer = []dns.RR{alias, address}
		}
		_ = rw.WriteMsg(reply)
	})}
	go func() { _ = server.ActivateAndServe() }()

	w.allowed(fetch(t, w.client(1), "GET", "https://alias.test/"))
	w.allowed(fetch(t, w.client(1), "GET", "https://api.test/"))
	equal(t, "reason", fetch(t, w.client(1), "GET", "https://gone.test/").Header.Get("Zariba-Reason"), "cannot resolve gone.test: no such host")
	check(t, server.Shutdown())
	asked.Range(func(name, _ any) bool {
		equal(t, "a name that was asked for: "+name.(string), name == "alias.test." || name == "gone.test.", true)
		return true
	})
}

func TestBarrierStandsBeforeEveryWrite(t *testing.T) {
	eachWay(t, func(t *testing.T, version int, scheme string) {
		var closed atomic.Bool
		arrived, got := make(chan struct{}), make(chan string, 1)
		w := newWorld(t, openRules, func(_ http.ResponseWriter, r *http.Request) {
			first := make([]byte, 6)
			_, _ = io.ReadFull(r.Body, first)
			close(arrived)
			rest, _ := io.ReadAll(r.Body)
			got <- string(first) + string(rest)
		}, func(c *gateway.Config) {
			c.Barrier = func() error {
				if closed.Load() {
					return errors.New("closed")
				}
				return nil
			}
		})
		upload, feed := io.Pipe()
		go func() {
			defer drop(feed)
			_, _ = io.WriteString(feed, "before")
			<-arrived
			closed.Store(true)
			_, _ = io.WriteString(feed, "after")
		}()
		resp, err := w.client(version).Do(request(t, "POST", scheme+"://api.test/", upload))
		if a := readAnswer(t, resp, err); a.StatusCode < 500 {
			t.Errorf("got %s", a.Status)
		}
		equal(t, "bytes upstream", <-got, "before")
		equal(t, "the request's own event", len(w.logged(event.HTTPRequest, event.Allow, "")), 1)

		a := fetch(t, w.client(version), "GET", scheme+"://other.test/")
		equal(t, "rule", a.Header.Get("Zariba-Rule"), "gateway:barrier")
		equal(t, "upstream connections", w.mockDialed.Load(), 1)
	})
}

func TestNothingLeavesOnceAnEventIsLost(t *testing.T) {
	for _, lost := range []event.Kind{event.DNSQuery, event.NetConnect, event.SecretUse} {
		eachVersion(t, string(lost), func(t *testing.T, version int) {
			full := errors.New("disk full")
			var armed atomic.Bool
			w := newWorld(t, openRules, nil, func(c *gateway.Config) {
				c.Emit = func(e *event.Event) error {
					if e.Kind == lost && armed.Swap(false) {
						return full
					}
					return nil
				}
			})
			open := w.client(version)
			w.allowed(fetch(t, open, "GET", "https://api.test/"))
			armed.Store(true)
			for _, client := range []*http.Client{w.client(version), open} {
				if resp, err := client.Do(request(t, "GET", "https://api.test/", nil, "Authorization", w.key)); err == nil {
					equal(t, "a failure", readAnswer(t, resp, nil).StatusCode >= 500, true)
				}
			}
			equal(t, "requests upstream", len(w.taken()), 0)
			equal(t, "Close reports it", errors.Is(w.gateway.Close(), full), true)
		})
	}
}
