package secrets

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// signatureSize is that of ES256 in base64. A placeholder has it too, so that masking keeps Content-Length true.
	signatureSize = 86
	// maxTokens bounds the tokens of one secret that a server might still take. All of them stay masked.
	maxTokens = 256
	// issuerTimeout is how long a request waits for a token, and issuerPause how long the issuer is left alone after a failure.
	issuerTimeout, issuerPause = 5 * time.Second, 5 * time.Second
)

// Issuer returns a signed JSON Web Token that names the sandbox to one host, and how long it is good for.
type Issuer func(ctx context.Context, audience string) (token string, life time.Duration, err error)

// identity is the source of a secret that stands for another token at each host.
type identity struct {
	set    *Set
	secret *secret
	turn   chan struct{} // is held while the issuer is asked, and comes before mu

	// mu comes before the Set's.
	mu       sync.Mutex
	issuer   Issuer
	era      int // counts the issuers
	tokens   []token
	failure  error
	failedAt time.Time
}

type token struct {
	spelling
	host         string
	era          int
	stale, spent time.Time // when another is asked for, and when it expires
}

func (s *Set) addIdentity(spec policy.Secret) held {
	sec := &secret{name: spec.Name, label: spec.Name, variable: spec.Name, hosts: spec.Hosts}
	sec.placeholder = string(randomText(alphabets[len(alphabets)-1], signatureSize))
	sec.identity = &identity{set: s, secret: sec, turn: make(chan struct{}, 1)}
	s.identities = append(s.identities, sec.identity)
	return held{secret: sec}
}

// Identify has the tokens of `from: identity` come from issuer. Those of an earlier one stay masked, but are not sent again.
func (s *Set) Identify(issuer Issuer) {
	for _, id := range s.identities {
		id.mu.Lock()
		id.issuer, id.failure, id.era = issuer, nil, id.era+1
		id.mu.Unlock()
	}
}

// tokenFor prefers a token that has not expired to a failure, so a short outage of the issuer goes unnoticed.
func (id *identity) tokenFor(ctx context.Context, host string) (string, error) {
	if t := id.newest(host); time.Now().Before(t.stale) {
		return t.value, nil
	}
	select {
	case id.turn <- struct{}{}:
		defer func() { <-id.turn }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	err := errors.New("the sandbox's identity has just changed")
	if !time.Now().Before(id.newest(host).stale) {
		if failure := id.renew(ctx, host); failure != nil {
			err = failure
		}
	}
	if t := id.newest(host); time.Now().Before(t.spent) {
		return t.value, nil
	}
	return "", fmt.Errorf("there is no identity token for %s: %w", id.secret.name, err)
}

func (id *identity) newest(host string) token {
	id.mu.Lock()
	defer id.mu.Unlock()
	for _, t := range slices.Backward(id.tokens) {
		if t.host == host && t.era == id.era {
			return t
		}
	}
	return token{}
}

// renew needs the turn.
func (id *identity) renew(ctx context.Context, host string) error {
	began := time.Now()
	id.mu.Lock()
	id.tokens = slices.DeleteFunc(id.tokens, func(t token) bool { return began.After(t.spent.Add(expirySlack)) })
	issuer, era, count, failure, failedAt := id.issuer, id.era, len(id.tokens), id.failure, id.failedAt
	id.mu.Unlock()
	switch {
	case issuer == nil:
		return errors.New("the sandbox has no hub")
	case count >= maxTokens:
		return fmt.Errorf("%d of its tokens have yet to expire", maxTokens)
	case failure != nil && began.Sub(failedAt) < issuerPause:
		return failure
	}
	// A request that is given up must not count as a failure of the issuer's.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), issuerTimeout)
	defer cancel()
	value, life, err := issuer(ctx, host)
	_, signature, isJWT := oauth.SplitJWT(value)
	if err == nil && (!isJWT || life <= 0 || checkValue("", value) != nil) {
		err = errors.New("the hub's answer is no token")
	}
	id.mu.Lock()
	if id.failure, id.failedAt = err, time.Now(); err == nil {
		// The header and the claims say nothing that the sandbox may not know.
		masked := spelling{value, append(forms(signature, id.secret.placeholder), runs(signature, id.secret.placeholder)...)}
		id.tokens = append(id.tokens, token{masked, host, era, began.Add(life / 2), began.Add(life)})
		id.mask()
	}
	id.mu.Unlock()
	refresh := Refresh{Name: id.secret.name, Host: host, Where: "identity", Reason: "the hub has issued a token"}
	if err != nil {
		refresh.Failed, refresh.Reason = true, "the hub has issued no token: "+err.Error()
	}
	if report := id.set.config.Report; report != nil && (err == nil || failure == nil) {
		report(refresh)
	}
	return err
}

// mask needs mu, so that no token can be sent before it is masked.
func (id *identity) mask() {
	var masked []spelling
	for _, t := range id.tokens {
		masked = append(masked, t.spelling)
	}
	id.set.mu.Lock()
	defer id.set.mu.Unlock()
	st := id.set.now()
	all := slices.Clone(st.all)
	all[st.index(id.secret)].masked = masked
	id.set.state.Store(newState(all))
}
