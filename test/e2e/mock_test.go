package e2e

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
)

// dummyKey stands for a real secret: mocks must receive it, and sandboxes must never hold it.
const dummyKey = "sk-dummy0realvalue0that0stays0outside0123456789"

var mockAddresses atomic.Uint32

// newMockAddress returns a loopback address of its own, so that each mock can have the standard ports.
func newMockAddress() netip.Addr {
	n := mockAddresses.Add(1)
	return netip.AddrFrom4([4]byte{127, 77, byte(n / 250), byte(1 + n%250)})
}

// internet is the set of mock servers that a world's sandboxes can be sent to, with their CA.
type internet struct {
	w     *world
	ca    tls.Certificate
	mocks []*mock
}

func (w *world) internet() *internet {
	return &internet{w: w, ca: w.certificate(&x509.Certificate{
		Subject: pkix.Name{CommonName: "Test CA"}, IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign, NotAfter: time.Now().Add(time.Hour),
	}, nil)}
}

// certificate makes a key and has issuer, or else that key, sign it.
func (w *world) certificate(template *x509.Certificate, issuer *tls.Certificate) tls.Certificate {
	w.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	w.check(err)
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore = time.Now().Add(-48 * time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, &key.PublicKey, issuer.PrivateKey)
	w.check(err)
	leaf, err := x509.ParseCertificate(der)
	w.check(err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

func (n *internet) leaf(name string, validFor time.Duration) tls.Certificate {
	return n.w.certificate(&x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(validFor)}, &n.ca)
}

// trustFile writes the CA's certificate and returns its path.
func (n *internet) trustFile() string {
	return n.w.write(n.w.dir+"/test-ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: n.ca.Leaf.Raw})))
}

// policy is like world.policy, and extends a file that routes each mock's name to it but allows nothing.
func (n *internet) policy(yaml string, extends ...string) string {
	var hosts []string
	for _, m := range n.mocks {
		hosts = append(hosts, fmt.Sprintf("%s: %s", m.name, m.addr))
	}
	routes := n.w.write(n.w.dir+"/mocks.yaml", fmt.Sprintf("version: 1\nnetwork: {hosts: {%s}, trust: [%q]}\n", strings.Join(hosts, ", "), n.trustFile()))
	return n.w.policy("extends: [" + strings.Join(append([]string{routes}, extends...), ", ") + "]\n" + yaml)
}

// mock is a server that records what it receives. It has HTTP on ports 80 and 8080, and HTTPS on 443 and 8443.
type mock struct {
	w           *world
	name        string
	addr        netip.Addr
	connections atomic.Int32

	mu       sync.Mutex
	received []mockRequest
}

type mockRequest struct {
	*http.Request
	body string
}

// serve starts a mock. Without a handler, it answers with the request's method and path.
func (n *internet) serve(name string, handler http.HandlerFunc) *mock {
	return n.serveWith(name, n.leaf(name, time.Hour), handler)
}

func (n *internet) serveWith(name string, certificate tls.Certificate, handler http.HandlerFunc) *mock {
	if handler == nil {
		handler = func(rw http.ResponseWriter, r *http.Request) { fmt.Fprintln(rw, r.Method, r.URL.Path) }
	}
	m := &mock{w: n.w, name: name, addr: newMockAddress()}
	server := &http.Server{
		Handler:  m.recording(handler),
		ErrorLog: log.New(io.Discard, "", 0),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				m.connections.Add(1)
			}
		},
	}
	n.w.Cleanup(func() { server.Close() })
	for _, port := range []uint16{80, 8080, 443, 8443} {
		listener, err := net.Listen("tcp", netip.AddrPortFrom(m.addr, port).String())
		n.w.check(err)
		if port == 443 || port == 8443 {
			listener = tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: []string{"h2", "http/1.1"}})
		}
		go func() { _ = server.Serve(listener) }() // until Close
	}
	n.mocks = append(n.mocks, m)
	return m
}

func (m *mock) recording(handler http.HandlerFunc) http.HandlerFunc {
	return func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a request that was cut short counts too
		m.mu.Lock()
		m.received = append(m.received, mockRequest{r.Clone(r.Context()), string(body)})
		m.mu.Unlock()
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		handler(rw, r)
	}
}

// take returns the requests that have come since the last call.
func (m *mock) take() []mockRequest {
	m.mu.Lock()
	defer m.mu.Unlock()
	requests := m.received
	m.received = nil
	return requests
}

// got takes the requests, which must be exactly these, each written as "METHOD /path".
func (m *mock) got(want ...string) []mockRequest {
	m.w.Helper()
	requests := m.take()
	var lines []string
	for _, r := range requests {
		lines = append(lines, r.Method+" "+r.URL.Path)
	}
	if !slices.Equal(lines, want) {
		m.w.Fatalf("%s received %q, want %q", m.name, lines, want)
	}
	return requests
}

// untouched checks that nothing has so much as connected.
func (m *mock) untouched() {
	m.w.Helper()
	if n := m.connections.Load(); n > 0 {
		m.w.Fatalf("%s had %d connections, want none", m.name, n)
	}
}

// mockResolver is a DNS server that records the names it is asked for.
type mockResolver struct {
	addr netip.Addr

	mu    sync.Mutex
	names []string
}

// resolver serves records in zone-file form over UDP and TCP. It follows one CNAME.
func (n *internet) resolver(records ...string) *mockResolver {
	var zone []dns.RR
	for _, text := range records {
		record, err := dns.NewRR(text)
		n.w.check(err)
		zone = append(zone, record)
	}
	m := &mockResolver{addr: newMockAddress()}
	handler := dns.HandlerFunc(func(rw dns.ResponseWriter, query *dns.Msg) {
		name, reply := query.Question[0].Name, new(dns.Msg).SetReply(query)
		m.mu.Lock()
		m.names = append(m.names, strings.TrimSuffix(name, "."))
		m.mu.Unlock()
		reply.RecursionAvailable = true
		for _, record := range zone {
			alias, isAlias := record.(*dns.CNAME)
			if h := record.Header(); h.Name == name && (isAlias || h.Rrtype == query.Question[0].Qtype) {
				if reply.Answer = append(reply.Answer, record); isAlias {
					name = alias.Target
				}
			}
		}
		_ = rw.WriteMsg(reply) // the asker reports a lost answer
	})
	address := netip.AddrPortFrom(m.addr, 53).String()
	packets, udpErr := net.ListenPacket("udp", address)
	listener, tcpErr := net.Listen("tcp", address)
	n.w.check(udpErr, tcpErr)
	n.w.Cleanup(func() { packets.Close(); listener.Close() })
	go func() { _ = dns.ActivateAndServe(nil, packets, handler) }()
	go func() { _ = dns.ActivateAndServe(listener, nil, handler) }()
	return m
}

// asked returns each name that the resolver has been asked for, sorted.
func (m *mockResolver) asked() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(m.names)))
}
