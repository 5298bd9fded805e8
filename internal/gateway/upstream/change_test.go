package upstream

import (
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

func TestNothingIsReusedAcrossAChange(t *testing.T) {
	const allow, url = "allow: [{host: a.corp.test}]", "https://a.corp.test:443/"
	for _, major := range []int{1, 2} {
		w := newWorld(t).start(allow + ", trust: [ca.pem]")
		w.set(w.names, "a.corp.test", "11.0.0.1")
		w.serveHTTP("11.0.0.1:443", true, says("public"))
		w.serveHTTP("10.0.0.1:443", true, says("pinned"))
		w.want(w.get(url, major), "public")
		w.want(w.get(url, major), "public")
		w.wantDialled("11.0.0.1:443")
		for _, step := range [][2]string{
			{", trust: [ca.pem], hosts: {a.corp.test: 10.0.0.1}", "pinned"},
			{", trust: [ca.pem]", "public"},
			{", trust: [ca.pem], deny: [{cidr: 11.0.0.0/8}]", "network.deny[0]: a.corp.test leads to 11.0.0.1"},
			{", trust: [ca.pem]", "public"},
			{"", "unknown authority"},
		} {
			if revoked := w.rules.Set(w.network(allow + step[0])); revoked != 0 {
				t.Errorf("%d pooled connections counted as flows", revoked)
			}
			w.want(w.get(url, major), step[1])
		}
	}
}

func TestAChangeClosesWhatItsAddressForbids(t *testing.T) {
	const allow = "allow: [{host: '*.corp.test', protocol: tcp, port: 7}]"
	w := newWorld(t).start(allow + ", hosts: {pinned.corp.test: 10.0.0.1}")
	w.set(w.names, "a.corp.test", "11.0.0.1")
	w.set(w.names, "b.corp.test", "12.0.0.1")
	for _, endpoint := range []string{"10.0.0.1:7", "11.0.0.1:7", "12.0.0.1:7"} {
		w.serve(endpoint, false, echo)
	}
	pinned, denied, kept := w.flow("", "pinned.corp.test", 7), w.flow("", "a.corp.test", 7), w.flow("", "b.corp.test", 7)
	w.rules.Set(w.network(allow + ", deny: [{cidr: 11.0.0.0/8}]"))
	if cut := w.TakeCut(); cut != 2 {
		t.Errorf("%d flows counted, want 2", cut)
	}
	_, err := denied.Write([]byte("late"))
	w.want(ruleOf(err), "network.deny[0]")
	_, err = pinned.Read(make([]byte, 1))
	w.want(ruleOf(err), "default")
	w.echoes(kept)

	// A flow that its owner fails to close does not last either, whatever changes follow.
	w.rules.Set(w.network(""))
	w.rules.Set(w.network("allow: [{host: other.test}]"))
	_, err = kept.Read(make([]byte, 1))
	w.want(ruleOf(err), "default")
}

func TestAChangeClosesWhatItNoLongerTrusts(t *testing.T) {
	const allow = "allow: [{host: a.corp.test}]"
	w := newWorld(t).start(allow + ", trust: [ca.pem]")
	w.set(w.names, "a.corp.test", "11.0.0.1")
	parts := make(chan string, 1)
	w.serveHTTP("11.0.0.1:443", true, func(rw http.ResponseWriter, r *http.Request) {
		for r.Context().Err() == nil {
			rw.(http.Flusher).Flush()
			select {
			case part := <-parts:
				_, _ = io.WriteString(rw, part)
			case <-r.Context().Done():
			}
		}
	})
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://a.corp.test:443/", nil)
	w.check(err)
	resp, failure := w.Send(req)
	if failure != nil {
		t.Fatal(failure)
	}
	defer resp.Body.Close()
	w.rules.Set(w.network(allow + ", trust: [ca.pem], deny: [{host: b.test}]"))
	parts <- "a"
	_, err = io.ReadFull(resp.Body, make([]byte, 1))
	w.check(err)
	w.rules.Set(w.network(allow))
	_, err = resp.Body.Read(make([]byte, 1))
	w.want(ruleOf(err), RuleTrust)
}

// The gate swaps the rules and nothing sweeps, so only the check after it can stop the bytes.
func TestAWriteIsHeldToTheRulesThatTheGateLeaves(t *testing.T) {
	w := newWorld(t)
	var isolate atomic.Bool
	w.start("allow: [{host: a.corp.test, port: 7, protocol: tcp}]", func(c *Config) {
		c.Gate = func() error {
			if isolate.Swap(false) {
				w.rules.Swap(w.rules.Current().Restricted(policy.Restrictions{Isolated: "caught"}))
			}
			return nil
		}
	})
	w.set(w.names, "a.corp.test", "11.0.0.1")
	w.serve("11.0.0.1:7", false, echo)
	open, flow := w.rules.Current(), w.flow("", "a.corp.test", 7)
	answer := func(p []byte) (int, error) { return w.Answer(p, false, io.Discard.Write) }
	for _, write := range []func([]byte) (int, error){flow.Write, answer} {
		w.rules.Swap(open)
		_, err := write([]byte("before"))
		w.check(err)
		isolate.Store(true)
		if n, err := write([]byte("after")); n != 0 || ruleOf(err) != policy.IsolateRule {
			t.Errorf("%d bytes left, and %v", n, err)
		}
	}
}
