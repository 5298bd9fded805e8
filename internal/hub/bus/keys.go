package bus

import (
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/zariba-sandbox/zariba/internal/link"
)

// Keys are the hub's NATS operator and accounts. They follow from its secret, so nothing more is stored.
type Keys struct {
	secret                    []byte
	operator, account, system keyPair
}

type keyPair struct {
	nkeys.KeyPair
	public string
}

// NewKeys derives the keys.
func NewKeys(secret []byte) (k Keys, err error) {
	k.secret = secret
	if k.operator, err = k.derive(nkeys.PrefixByteOperator, "operator"); err != nil {
		return k, err
	}
	if k.account, err = k.derive(nkeys.PrefixByteAccount, "account"); err != nil {
		return k, err
	}
	k.system, err = k.derive(nkeys.PrefixByteAccount, "system")
	return k, err
}

func (k Keys) derive(kind nkeys.PrefixByte, purpose string) (pair keyPair, _ error) {
	seed, err := hkdf.Key(sha256.New, k.secret, nil, purpose, 32)
	if err == nil {
		pair.KeyPair, err = nkeys.FromRawSeed(kind, seed)
	}
	if err == nil {
		pair.public, err = pair.PublicKey()
	}
	return pair, err
}

// user returns the credentials of a user of the account, after limit has cut down its rights.
func (k Keys) user(name string, limit func(*jwt.UserClaims)) (token, seed string, _ error) {
	pair, err := k.derive(nkeys.PrefixByteUser, "user "+name)
	if err != nil {
		return "", "", err
	}
	claims := jwt.NewUserClaims(pair.public)
	claims.Name = name
	limit(claims)
	if token, err = claims.Encode(k.account); err != nil {
		return "", "", err
	}
	raw, err := pair.Seed()
	return token, string(raw), err
}

// Sandbox returns credentials that reach the subjects of one sandbox, and no others.
func (k Keys) Sandbox(id string) (token, seed string, _ error) {
	return k.user("sandbox "+id, func(c *jwt.UserClaims) {
		c.Pub.Allow.Add(link.LogSubjects + id)
		c.Sub.Allow.Add(link.Inbox(id) + ".>")
		c.Subs = 8
	})
}

// trust is what a server must know to admit the hub and its wardens.
type trust struct{ operator, account, system string }

func (k Keys) trust() (t trust, err error) {
	operator := jwt.NewOperatorClaims(k.operator.public)
	operator.Name, operator.SystemAccount = "zariba", k.system.public
	if t.operator, err = operator.Encode(k.operator); err != nil {
		return t, err
	}
	account := jwt.NewAccountClaims(k.account.public)
	account.Name = "zariba"
	account.Limits.JetStreamLimits = jwt.JetStreamLimits{DiskStorage: jwt.NoLimit, Streams: jwt.NoLimit, Consumer: jwt.NoLimit}
	if t.account, err = account.Encode(k.operator); err != nil {
		return t, err
	}
	system := jwt.NewAccountClaims(k.system.public)
	system.Name = "system"
	t.system, err = system.Encode(k.operator)
	return t, err
}

// ServerConfig returns the lines that make a NATS server trust this hub. They hold no secret.
func (k Keys) ServerConfig() (string, error) {
	t, err := k.trust()
	return fmt.Sprintf("operator: %q\nsystem_account: %q\nresolver: MEMORY\nresolver_preload: {\n  %s: %q\n  %s: %q\n}\n",
		t.operator, k.system.public, k.system.public, t.system, k.account.public, t.account), err
}
