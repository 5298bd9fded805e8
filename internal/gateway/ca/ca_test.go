package ca

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/zariba-sandbox/zariba/internal/testneed"
	"github.com/zariba-sandbox/zariba/internal/testnet"
)

func TestMain(m *testing.M) { os.Exit(testnet.Run(m.Run)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestLeavesAreValidAndRenewed(t *testing.T) {
	now := time.Now()
	a, err := New(func() time.Time { return now })
	must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(a.CertPEM())
	for _, host := range []string{"api.test", "under_score.test", "10.0.0.1", strings.Repeat("a.", 60) + "test"} {
		for range 30 {
			now = now.Add(20 * time.Hour)
			cert, err := a.Leaf(host)
			must(t, err)
			for _, at := range []time.Time{now, now.Add(renewBefore)} {
				_, err = cert.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots, CurrentTime: at})
				must(t, err)
			}
			if again, _ := a.Leaf(host); again != cert {
				t.Fatal("a fresh leaf was not kept")
			}
		}
	}
}

func TestCacheIsBounded(t *testing.T) {
	a, err := New(time.Now)
	must(t, err)
	for i := range MaxLeaves + 10 {
		_, err := a.Leaf(fmt.Sprint("n", i, ".test"))
		must(t, err)
	}
	if len(a.leaves) != MaxLeaves {
		t.Errorf("%d leaves", len(a.leaves))
	}
}

const pythonClient = `
import ssl, sys, urllib.request
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT
print(urllib.request.urlopen(sys.argv[2], context=context).read().decode())`

const javaClient = `
import java.security.*; import javax.net.ssl.*;
class Fetch { public static void main(String[] args) throws Exception {
  KeyStore roots = KeyStore.getInstance("JKS"); roots.load(null, null);
  roots.setCertificateEntry("ca", java.security.cert.CertificateFactory.getInstance("X.509").generateCertificate(new java.io.FileInputStream(args[0])));
  TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX"); trust.init(roots);
  SSLContext context = SSLContext.getInstance("TLS"); context.init(null, trust.getTrustManagers(), null); SSLContext.setDefault(context);
  System.out.println(new String(java.net.URI.create(args[1]).toURL().openStream().readAllBytes()));
} }`

func TestRealClientsTrustIt(t *testing.T) {
	a, err := New(time.Now)
	must(t, err)
	leaf, err := a.Leaf("localhost")
	must(t, err)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "trusted") }))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*leaf}}
	server.StartTLS()
	defer server.Close()
	url, dir := strings.Replace(server.URL, "127.0.0.1", "localhost", 1), t.TempDir()
	root, source := filepath.Join(dir, "ca.pem"), filepath.Join(dir, "Fetch.java")
	must(t, os.WriteFile(root, a.CertPEM(), 0o600))
	must(t, os.WriteFile(source, []byte(javaClient), 0o600))
	for program, args := range map[string][]string{
		"python3": {"-c", pythonClient, root, url},
		"node":    {"-e", "fetch(process.argv[1]).then(r => r.text()).then(console.log)", url},
		"java":    {source, root, url},
		"curl":    {"-sS", "--cacert", root, url},
		"wget":    {"-qO-", "--ca-certificate", root, url}, // GnuTLS on Debian
	} {
		t.Run(program, func(t *testing.T) {
			cmd := exec.Command(testneed.Program(t, program), args...)
			cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME"), "NODE_EXTRA_CA_CERTS=" + root}
			if out, err := cmd.CombinedOutput(); err != nil || strings.TrimSpace(string(out)) != "trusted" {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
}
