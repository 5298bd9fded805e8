package mock

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"time"
)

// CA vouches for mocks under any name. Its key never leaves memory.
type CA struct{ root *tls.Certificate }

// NewCA makes one that lasts a day.
func NewCA() (*CA, error) {
	root, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "Zariba drill"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
	return &CA{root}, err
}

// PEM returns the certificate for network.trust.
func (ca *CA) PEM() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.root.Leaf.Raw}))
}

func (ca *CA) leaf(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	return issue(&x509.Certificate{DNSNames: []string{hello.ServerName}}, ca.root)
}

// issue makes a key and has issuer, or else that key, sign it.
func issue(template *x509.Certificate, issuer *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, &key.PublicKey, issuer.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}
