// Package ca is the certificate authority of one sandbox. Its keys exist only in memory, and in snapshots.
package ca

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	// MaxLeaves bounds the cache. Beyond it a leaf is dropped, and made again when needed.
	MaxLeaves = 1024

	rootLifetime = 10 * 365 * 24 * time.Hour
	leafLifetime = 7 * 24 * time.Hour
	renewBefore  = 24 * time.Hour
	backdate     = time.Hour // for a guest whose clock is behind
	maxCommon    = 64        // bytes in a common name, from RFC 5280
)

// Authority issues the certificates that the gateway shows to the sandbox.
type Authority struct {
	now       func() time.Time
	root      *x509.Certificate
	rootKey   *ecdsa.PrivateKey
	leafKey   *ecdsa.PrivateKey // shared by all leaves
	leafKeyID []byte

	mu     sync.Mutex
	leaves map[string]*tls.Certificate
}

// New makes an authority with fresh keys.
func New(now func() time.Time) (*Authority, error) {
	rootKey, rootKeyID, err := newKey()
	if err != nil {
		return nil, err
	}
	a := &Authority{now: now, rootKey: rootKey, leaves: make(map[string]*tls.Certificate)}
	if a.leafKey, a.leafKeyID, err = newKey(); err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// The name is unique, so that a trust store that has kept another sandbox's root finds this one.
		Subject:               pkix.Name{Organization: []string{"Zariba"}, CommonName: fmt.Sprintf("Zariba sandbox CA %x", rootKeyID[:6])},
		NotBefore:             now().Add(-24 * time.Hour),
		NotAfter:              now().Add(rootLifetime),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
		SubjectKeyId:          rootKeyID,
		AuthorityKeyId:        rootKeyID,
	}
	if a.root, err = a.sign(template, template, rootKey); err != nil {
		return nil, fmt.Errorf("making the sandbox's CA: %w", err)
	}
	return a, nil
}

// Export returns the root certificate and its key, for Import.
func (a *Authority) Export() (certificate, key []byte, err error) {
	key, err = x509.MarshalECPrivateKey(a.rootKey)
	return a.root.Raw, key, err
}

// Import makes an authority that a sandbox trusts already.
func Import(now func() time.Time, certificate, key []byte) (_ *Authority, err error) {
	a := &Authority{now: now, leaves: make(map[string]*tls.Certificate)}
	if a.root, err = x509.ParseCertificate(certificate); err == nil {
		a.rootKey, err = x509.ParseECPrivateKey(key)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the snapshot's CA: %w", err)
	}
	a.leafKey, a.leafKeyID, err = newKey()
	return a, err
}

// newKey returns a key and its identifier, by method 1 of RFC 7093.
func newKey() (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, fmt.Errorf("generating a key: %w", err)
	}
	public, err := key.PublicKey.Bytes()
	if err != nil {
		return nil, nil, fmt.Errorf("encoding a key: %w", err)
	}
	sum := sha256.Sum256(public)
	return key, sum[:20], nil
}

func (a *Authority) sign(template, parent *x509.Certificate, subject *ecdsa.PrivateKey) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, parent, &subject.PublicKey, a.rootKey)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// CertPEM returns the root certificate, for the sandbox to trust.
func (a *Authority) CertPEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.root.Raw})
}

// Leaf returns a certificate for host, a normalised name or an address, that is
// valid now and for at least another day.
func (a *Authority) Leaf(host string) (*tls.Certificate, error) {
	now := a.now()
	a.mu.Lock()
	defer a.mu.Unlock()
	if c := a.leaves[host]; c != nil && now.After(c.Leaf.NotBefore) && now.Add(renewBefore).Before(c.Leaf.NotAfter) {
		return c, nil
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"Zariba"}},
		NotBefore:             now.Add(-backdate),
		NotAfter:              now.Add(leafLifetime),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
		SubjectKeyId:          a.leafKeyID,
	}
	if len(host) <= maxCommon {
		template.Subject.CommonName = host
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		template.IPAddresses = []net.IP{addr.AsSlice()}
	} else {
		template.DNSNames = []string{host}
	}
	leaf, err := a.sign(template, a.root, a.leafKey)
	if err != nil {
		return nil, fmt.Errorf("making a certificate for %q: %w", host, err)
	}
	if len(a.leaves) >= MaxLeaves {
		for victim := range a.leaves {
			delete(a.leaves, victim)
			break
		}
	}
	c := &tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: a.leafKey, Leaf: leaf}
	a.leaves[host] = c
	return c, nil
}
