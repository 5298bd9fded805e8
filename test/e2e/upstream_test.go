package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
)

// corporateProxy starts a CONNECT proxy that wants the user "me" and alone knows where the mocks are.
// It returns the proxy's address.
func (n *internet) corporateProxy(password string) string {
	listener, err := net.Listen("tcp", netip.AddrPortFrom(newMockAddress(), 3128).String())
	n.w.check(err)
	mocks := map[string]string{}
	for _, m := range n.mocks {
		mocks[m.name+":443"] = netip.AddrPortFrom(m.addr, 443).String()
	}
	server := &http.Server{Handler: http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", r.Header.Get("Proxy-Authorization"))
		if user, given, _ := r.BasicAuth(); user != "me" || given != password {
			http.Error(rw, given, http.StatusProxyAuthRequired)
			return
		}
		far, err := net.Dial("tcp", mocks[r.RequestURI])
		if err != nil {
			rw.WriteHeader(http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(rw).Hijack()
		if err != nil {
			return
		}
		defer near.Close()
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near); far.Close() }()
		_, _ = io.Copy(near, far)
	})}
	n.w.Cleanup(func() { server.Close() })
	go func() { _ = server.Serve(listener) }() // until Close
	return listener.Addr().String()
}

func TestBehindACorporateProxyAndCA(t *testing.T) {
	t.Parallel()
	const password, fetch = "dummy-proxy-password", "curl -sS https://api.example.test/a; env"
	w := newUserWorld(t)
	w.needs("curl")
	n := w.internet()
	api := n.serve("api.example.test", nil)
	proxy := n.corporateProxy(password)
	network := fmt.Sprintf("network:\n  resolvers: [%s]\n  allow: [{host: api.example.test}]\n", n.resolver().addr)
	w.env = append(w.env, "SSL_CERT_FILE="+n.trustFile(), "https_proxy=http://me:"+password+"@"+proxy)

	if r := w.sh(fetch, w.policy(network)).exits(0).neverSays(password); !strings.HasPrefix(r.stdout, "GET /a\n") {
		t.Fatal(r)
	}
	api.got("GET /a")

	for settings, reason := range map[string]string{
		"proxy: none":                "cannot resolve api.example.test",
		"deny: [{cidr: 11.0.0.0/8}]": "the proxy is not given the name",
		"proxy: http://me:" + password + "-wrong@" + proxy: "status 407",
	} {
		w.sh(fetch, w.policy(network+"  "+settings)).neverSays(password)
		w.logged(fmt.Sprintf(`kind == "http.request" && reason.contains(%q)`, reason))
		w.zariba("events", "last", "--format=json").exits(0).neverSays(password)
		api.got()
	}
}

func TestARateRefusesTheExcessAndSaysWhenToRetry(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("curl")
	n := w.internet()
	slow, free := n.serve("slow.example.test", nil), n.serve("free.example.test", nil)
	w.sh(`curl -s -o /dev/null -w '%{http_code} %header{retry-after}\n' 'https://{slow,free}.example.test/[1-3]' | sed -E 's/ 1[78][0-9]{2}$/ later/'`,
		n.policy(`network: {allow: [{host: "*.example.test"}, {host: slow.example.test, rate: 2/h}]}`)).
		prints("200 \n200 \n429 later\n200 \n200 \n200 \n")
	slow.got("GET /1", "GET /2")
	free.got("GET /1", "GET /2", "GET /3")
	w.logged(`verdict == "deny" && rule == "network.allow[1]" && http.status == 429 && reason.contains("2/h")`)
}

func TestTheEgressBudgetIsExactAndCoversEveryProtocol(t *testing.T) {
	t.Parallel()
	w := newUserWorld(t)
	w.needs("curl", "socat")
	n := w.internet()
	api := n.serve("api.example.test", nil)
	sink, err := net.Listen("tcp", netip.AddrPortFrom(api.addr, 7000).String())
	w.check(err)
	defer sink.Close()
	received := make(chan int64, 2)
	go func() {
		for conn, err := sink.Accept(); err == nil; conn, err = sink.Accept() {
			count, _ := io.Copy(io.Discard, conn)
			conn.Close()
			received <- count
		}
	}()
	policy := n.policy("limits: {egress: 10kB}\nnetwork: {allow: [{host: api.example.test}, {host: api.example.test, protocol: tcp, port: 7000}]}")
	const send = "head -c %d /dev/zero | socat -t 20 - TCP:api.example.test:7000; curl -s -o /dev/null -w '%%{http_code}' https://api.example.test/a"

	w.sh(fmt.Sprintf(send, 1000), policy).prints("200")
	api.got("GET /a")
	w.sh(fmt.Sprintf(send, 20000), policy).prints("403")
	api.got()
	w.eventually("the sink has seen both flows end", func() bool { return len(received) == 2 })
	if within, beyond := <-received, <-received; within != 1000 || beyond != 10000 {
		t.Errorf("the sink received %d and %d bytes", within, beyond)
	}
	if limits := w.events(`kind == "sandbox.limit" && run.limit == "egress"`); len(limits) != 1 {
		t.Errorf("the limit was logged %d times", len(limits))
	}
	w.logged(`kind == "http.request" && verdict == "deny" && rule == "limits.egress"`)
}
