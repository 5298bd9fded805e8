// Package identity signs the tokens with which a sandbox's gateway says who it is, and publishes the keys for them.
package identity

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/lestrrat-go/jwx/v3/jwa"
	"github.com/lestrrat-go/jwx/v3/jwk"
	"github.com/lestrrat-go/jwx/v3/jws"
	"google.golang.org/protobuf/types/known/durationpb"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/hub/access"
	"github.com/zariba-sandbox/zariba/internal/hub/db"
	"github.com/zariba-sandbox/zariba/internal/hub/fleet"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	life = 5 * time.Minute
	// listed is how long a key stays public after its last token, for servers whose clocks are behind.
	listed = 2 * life
	// maxRetired bounds the keys that are listed beside the one that signs.
	maxRetired = 16
)

// keyring is what is stored.
type keyring struct {
	Private []byte    `json:"private"` // a P-256 scalar
	Retired []retired `json:"retired,omitempty"`
}

type retired struct {
	Public []byte    `json:"public"` // an uncompressed point
	Until  time.Time `json:"until"`
}

var table = db.NewTable[keyring]("identity")

const ringKey = "keys"

// Issuer implements IdentityService.
type Issuer struct {
	db     *db.DB
	domain string

	mu   sync.RWMutex
	ring *keyring
	key  *ecdsa.PrivateKey
	kid  string
}

// Open loads the signing key, or makes the first.
func Open(d *db.DB, trustDomain string) (*Issuer, error) {
	i := &Issuer{db: d, domain: trustDomain}
	var ring *keyring
	if err := d.View(func(tx *db.Tx) (err error) { ring, err = table.Get(tx, ringKey); return err }); err != nil {
		return nil, err
	} else if ring == nil {
		return i, i.renew(nil)
	}
	return i, i.use(ring)
}

func (i *Issuer) use(ring *keyring) error {
	key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), ring.Private)
	if err != nil {
		return fmt.Errorf("the key for identity tokens is damaged: %w", err)
	}
	public, err := describe(&key.PublicKey)
	if err == nil {
		i.ring, i.key, i.kid = ring, key, public.GetKid()
	}
	return err
}

func (i *Issuer) renew(old []retired) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	ring := &keyring{Retired: old}
	if ring.Private, err = key.Bytes(); err != nil {
		return err
	}
	if err := i.db.Update(func(tx *db.Tx) error { return table.Put(tx, ringKey, ring) }); err != nil {
		return err
	}
	return i.use(ring)
}

func describe(public *ecdsa.PublicKey) (*zaribav1.IdentityKey, error) {
	key, err := jwk.Import(public)
	if err != nil {
		return nil, err
	}
	thumbprint, err1 := key.Thumbprint(crypto.SHA256)
	point, err2 := public.Bytes()
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	encode := base64.RawURLEncoding.EncodeToString
	return &zaribav1.IdentityKey{Kty: "EC", Crv: "P-256", Alg: "ES256", Use: "sig", Kid: encode(thumbprint), X: encode(point[1:33]), Y: encode(point[33:])}, nil
}

type claims struct {
	Issuer   string   `json:"iss"`
	Subject  string   `json:"sub"`
	Audience []string `json:"aud"`
	Issued   int64    `json:"iat"`
	Expires  int64    `json:"exp"`
	ID       string   `json:"jti"`
	Tenant   string   `json:"tenant"`
	Owner    string   `json:"owner"`
	Session  string   `json:"session"`
	Parent   string   `json:"parent,omitempty"`
	Sandbox  string   `json:"sandbox"`
}

// Issue signs a token for a sandbox that runs.
func (i *Issuer) Issue(_ context.Context, b *fleet.Box, r *zaribav1.IssueTokenRequest) (*zaribav1.IssueTokenResponse, error) {
	host, err := policy.NormalizeHost(r.GetAudience())
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, fmt.Errorf("the audience: %w", err))
	} else if !b.Live() {
		return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("the sandbox has ended"))
	}
	who, now := b.Info().GetIdentity(), time.Now()
	payload, err := json.Marshal(claims{
		Issuer: "spiffe://" + i.domain, Subject: who.GetId(), Audience: []string{host}, Issued: now.Unix(), Expires: now.Add(life).Unix(), ID: rand.Text(),
		Tenant: b.Tenant, Owner: who.GetOwner(), Session: who.GetSession(), Parent: who.GetParent(), Sandbox: b.ID,
	})
	i.mu.RLock()
	defer i.mu.RUnlock()
	header := jws.NewHeaders()
	if err := errors.Join(err, header.Set(jws.KeyIDKey, i.kid), header.Set(jws.TypeKey, "JWT")); err != nil {
		return nil, err
	}
	token, err := jws.Sign(payload, jws.WithKey(jwa.ES256(), i.key, jws.WithProtectedHeaders(header)))
	return &zaribav1.IssueTokenResponse{Token: string(token), Life: durationpb.New(life - time.Second)}, err // exp is rounded down
}

func (i *Issuer) stillListed() []retired {
	return slices.DeleteFunc(slices.Clone(i.ring.Retired), func(r retired) bool { return time.Now().After(r.Until) })
}

// GetKeys implements IdentityService.
func (i *Issuer) GetKeys(context.Context, *zaribav1.GetKeysRequest) (*zaribav1.GetKeysResponse, error) {
	i.mu.RLock()
	defer i.mu.RUnlock()
	keys := []*ecdsa.PublicKey{&i.key.PublicKey}
	for _, r := range i.stillListed() {
		key, err := ecdsa.ParseUncompressedPublicKey(elliptic.P256(), r.Public)
		if err != nil {
			return nil, err
		}
		keys = append(keys, key)
	}
	response := new(zaribav1.GetKeysResponse)
	for _, key := range keys {
		described, err := describe(key)
		if err != nil {
			return nil, err
		}
		response.Keys = append(response.Keys, described)
	}
	return response, nil
}

// RotateKey implements IdentityService.
func (i *Issuer) RotateKey(ctx context.Context, r *zaribav1.RotateKeyRequest) (*zaribav1.RotateKeyResponse, error) {
	if err := access.From(ctx).NeedRoot(); err != nil {
		return nil, err
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	public, err := i.key.PublicKey.Bytes()
	if err != nil {
		return nil, err
	}
	old := append(i.stillListed(), retired{public, time.Now().Add(listed)})
	if r.GetRevoke() {
		old = nil
	} else if len(old) > maxRetired {
		return nil, connect.NewError(connect.CodeResourceExhausted, fmt.Errorf("%d old keys are still listed; wait, or revoke them", maxRetired))
	}
	err = i.renew(old)
	return &zaribav1.RotateKeyResponse{Kid: i.kid}, err
}
