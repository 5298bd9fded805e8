package dns

import (
	"fmt"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/live"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/wire"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

func newServer(t testing.TB) (*Server, *[]*event.Event) {
	parsed, err := policy.Parse([]byte(`{version: 1, network: {allow: [{host: "*.test"}]}}`), policy.Options{Workspace: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	var events []*event.Event
	emit := func(e *event.Event) error { events = append(events, e); return nil }
	return &Server{Rules: live.New(parsed.Network), Names: new(Names), Recorder: record.New(emit, time.Now, func(s string) string { return s })}, &events
}

func query(t testing.TB, name string) []byte {
	packet, err := new(dns.Msg).SetQuestion(name, dns.TypeA).SetEdns0(4096, true).Pack()
	if err != nil {
		t.Fatal(err)
	}
	return packet
}

func TestFullTableKeepsItsBindings(t *testing.T) {
	s, events := newServer(t)
	for i := range MaxNames {
		name := fmt.Sprintf("n%d.test", i)
		addr, ok := s.Names.Bind(name)
		if back, _ := s.Names.Lookup(addr); !ok || back != name || !wire.Synthetic.Contains(addr) {
			t.Fatalf("%s got %s, which leads to %q", name, addr, back)
		}
	}
	for _, c := range []struct {
		name  string
		rcode int
	}{{"n0.test.", dns.RcodeSuccess}, {"new.test.", dns.RcodeServerFailure}} {
		var reply dns.Msg
		if err := reply.Unpack(s.Answer(query(t, c.name), nil)); err != nil || reply.Rcode != c.rcode {
			t.Errorf("%s: %v %v", c.name, reply, err)
		}
	}
	if known, refused := (*events)[0], (*events)[1]; known.DNS.Answer != "198.19.0.1" || refused.Rule != record.RuleLimit || refused.Verdict != event.Deny {
		t.Errorf("got %+v and %+v", known, refused)
	}
}

func TestBothFamiliesLeadBackToTheName(t *testing.T) {
	s, _ := newServer(t)
	ask := func(name string, kind uint16) (reply dns.Msg) {
		packet, err := new(dns.Msg).SetQuestion(name, kind).Pack()
		if err == nil {
			err = reply.Unpack(s.Answer(packet, nil))
		}
		if err != nil {
			t.Fatal(err)
		}
		return reply
	}
	for _, kind := range []uint16{dns.TypeAAAA, dns.TypeA} {
		reverse, err := dns.ReverseAddr(dns.Field(ask("a.test.", kind).Answer[0], 1))
		if reply := ask(reverse, dns.TypePTR); err != nil || len(reply.Answer) != 1 || dns.Field(reply.Answer[0], 1) != "a.test." {
			t.Errorf("%s: %v %v", reverse, reply, err)
		}
	}
	for _, name := range []string{"unlisted.example.", "2.0.19.198.in-addr.arpa."} {
		if reply := ask(name, dns.TypePTR); reply.Rcode != dns.RcodeNameError || len(reply.Ns) > 0 {
			t.Errorf("want a refusal that may not be cached, got %v", reply)
		}
	}
}

func FuzzAnswer(f *testing.F) {
	f.Add(query(f, "a.test."))
	f.Add(query(f, "a.example."))
	f.Add(make([]byte, 12))
	s, events := newServer(f)
	f.Fuzz(func(t *testing.T, packet []byte) {
		*events = nil
		out := s.Answer(packet, nil)
		if len(*events) != 1 || len(out) > dns.MinMsgSize {
			t.Fatalf("%d events, %d bytes", len(*events), len(out))
		}
		var reply dns.Msg
		if e := (*events)[0]; reply.Unpack(out) == nil && len(reply.Answer) > 0 && (e.Verdict != event.Allow || !policy.MatchHost("*.test", e.DNS.Name) && !policy.MatchHost("*.test", e.DNS.Answer)) {
			t.Fatalf("%v answers %+v", reply, e)
		}
	})
}
