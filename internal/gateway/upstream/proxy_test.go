package upstream

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
)

// serveProxy starts a proxy at proxy.corp.test:3128 that wants the user "me". It refuses a destination
// with the status in w.servers under "refuse DESTINATION". The result lists what it has been asked for.
func (w *world) serveProxy(secure bool) (asked func() string) {
	var seen []string
	w.set(w.names, "proxy.corp.test", "10.9.9.9")
	w.serve("10.9.9.9:3128", secure, func(conn net.Conn) {
		req, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil {
			return
		}
		w.mu.Lock()
		seen = append(seen, req.RequestURI)
		status, server := cmp.Or(w.servers["refuse "+req.RequestURI], "200"), w.servers[req.RequestURI]
		w.mu.Unlock()
		if req.Header.Get("Proxy-Authorization") != "Basic "+base64.StdEncoding.EncodeToString([]byte("me:hunter2@")) {
			status = "407"
		}
		fmt.Fprintf(conn, "HTTP/1.1 %s hunter2\r\nVia: test\r\n\r\n", status)
		if far, err := net.Dial("tcp", server); err == nil && status == "200" {
			defer far.Close()
			go func() { _, _ = io.Copy(far, conn); _ = far.(*net.TCPConn).CloseWrite() }()
			_, _ = io.Copy(conn, far)
		}
	})
	return func() string {
		w.mu.Lock()
		defer w.mu.Unlock()
		all := fmt.Sprint(seen)
		seen = nil
		return all
	}
}

func TestProxyIsAskedForTheVettedAddress(t *testing.T) {
	for _, scheme := range []string{"http", "https"} {
		w := newWorld(t)
		w.env["https_proxy"], w.env["NO_PROXY"] = scheme+"://me:hunter2%40@proxy.corp.test:3128", "x.test, .direct.corp.test,direct.corp.test"
		w.start(`allow: [{host: "*.corp.test"}, {host: a.corp.test, protocol: tcp, port: 7}, {cidr: 10.1.0.0/16}],
 trust: [ca.pem], hosts: {pinned.corp.test: 11.0.0.1}`)
		asked := w.serveProxy(scheme == "https")
		for name, addr := range map[string]string{"a": "11.0.0.1", "direct": "11.0.0.1", "inner": "10.1.0.1", "closed": "10.2.0.1"} {
			w.set(w.names, name+".corp.test", addr)
		}
		w.serveHTTP("11.0.0.1:443", true, says("public"))
		w.serveHTTP("11.0.0.1:80", false, says("plain"))
		w.serveHTTP("10.1.0.1:443", true, says("inner"))
		w.serve("11.0.0.1:7", false, func(conn net.Conn) { _, _ = io.WriteString(conn, "banner "); echo(conn) })

		w.want(w.get("https://a.corp.test:443/", 2), "public")
		conn := w.flow("", "a.corp.test", 7)
		_, err := io.WriteString(conn, "ping")
		w.check(err)
		w.check(conn.(interface{ CloseWrite() error }).CloseWrite())
		answer, _ := io.ReadAll(conn)
		w.want(string(answer), "banner ping")
		w.want(asked(), "[11.0.0.1:443 11.0.0.1:7]")
		w.wantDialled("10.9.9.9:3128", "10.9.9.9:3128")

		w.want(w.get("https://direct.corp.test:443/", 1), "public")
		w.want(w.get("https://pinned.corp.test:443/", 1), "public")
		w.want(w.get("https://inner.corp.test:443/", 1), "inner")
		w.want(w.get("http://a.corp.test:80/", 1), "plain") // HTTP_PROXY is not set
		w.want(w.get("https://closed.corp.test:443/", 1), "default: ", "private")
		w.want(asked(), "[]")
		w.wantDialled("11.0.0.1:443", "11.0.0.1:443", "10.1.0.1:443", "11.0.0.1:80")
	}
}

func TestProxyIsGivenANameOnlyWhereThatIsSafe(t *testing.T) {
	const exact, byAddress, byName = "allow: [{host: a.corp.test}]", "[11.0.0.1:443]", "[a.corp.test:443]"
	for _, tc := range []struct{ rules, addrs, refusal, asked, want string }{
		{exact, "", "", byName, "hello"},
		{"allow: [{host: '*.corp.test'}]", "", "", byName, "hello"},
		{"allow: [{host: '*'}]", "", "", "[]", "default: cannot resolve a.corp.test: no such host, and the proxy is not given the name"},
		{exact + ", deny: [{cidr: 12.0.0.0/8}]", "", "", "[]", "cannot be checked without the address"},
		{exact + ", deny: [{cidr: 12.0.0.0/8, port: 22}]", "", "", byName, "hello"},
		{exact, "11.0.0.1", "403", "[11.0.0.1:443 a.corp.test:443]", "hello"},
		{"allow: [{host: '*'}]", "11.0.0.1", "403", byAddress, "status 403, and the proxy is not given the name"},
		{exact, "11.0.0.1 10.0.0.1", "403", byAddress, "status 403"},
		{exact, "11.0.0.1", "502", byAddress, "status 502"},
		{exact, "11.0.0.1", "407", byAddress, "user and password"},
		{exact, "11.0.0.1", "what", byAddress, "its answer is not HTTP"},
		{exact, "11.0.0.1", strings.Repeat("x", maxProxyAnswer), byAddress, "too long"},
	} {
		w := newWorld(t).start(tc.rules + ", trust: [ca.pem], proxy: 'http://me:hunter2%40@proxy.corp.test:3128'")
		asked := w.serveProxy(false)
		w.set(w.names, "a.corp.test", tc.addrs)
		w.set(w.servers, "refuse 11.0.0.1:443", tc.refusal)
		w.serveHTTP("a.corp.test:443", true, says("hello"))
		w.want(w.get("https://a.corp.test:443/", 1), tc.want)
		w.want(asked(), tc.asked)
	}
	w := newWorld(t).start("allow: [{host: '*.corp.test'}], proxy: 'http://proxy.corp.test:3128'")
	w.want(w.get("http://a.corp.test:80/", 1), "the proxy is not given the name") // no certificate stands in for the address
}

func TestABadProxyIsNotBypassed(t *testing.T) {
	for proxy, want := range map[string]string{
		"socks5://me:hunter2@proxy.corp.test":     "cannot use the host's HTTPS_PROXY",
		"http://me:hunter2@proxy.corp.test:1":     "cannot connect to the proxy proxy.corp.test:1",
		"http://me:hunter2@none.corp.test:1":      "cannot resolve the proxy none.corp.test",
		"https://me:hunter2@proxy.corp.test:3128": "unknown authority",
	} {
		w := newWorld(t)
		w.env["HTTPS_PROXY"] = proxy
		w.start(rawRule)
		asked := w.serveProxy(true)
		w.set(w.names, "a.corp.test", "11.0.0.1")
		w.serve("11.0.0.1:7", false, echo)
		w.want(w.refusal("", "a.corp.test", 7), want)
		w.want(asked(), "[]")
		w.rules.Set(w.network(rawRule + ", proxy: none"))
		w.echoes(w.flow("", "a.corp.test", 7))
	}
}

func FuzzProxyAnswer(f *testing.F) {
	f.Add([]byte("HTTP/1.1 200 OK\r\nA: b\r\n\r\nrest"))
	f.Add([]byte("HTTP/1.0 407\n\n"))
	f.Fuzz(func(t *testing.T, answer []byte) {
		reader := bytes.NewReader(answer)
		status, err := askForTunnel(struct {
			io.Reader
			io.Writer
		}{reader, io.Discard}, nil, "a.test:1")
		read := answer[:len(answer)-reader.Len()]
		if len(read) > maxProxyAnswer || err == nil && (status < 200 || status > 999 || !bytes.HasSuffix(read, []byte("\n"))) {
			t.Errorf("status %d after %q", status, read)
		}
	})
}
