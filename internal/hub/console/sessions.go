package console

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/zariba-sandbox/zariba/internal/hub/access"
)

const (
	lifetime = 24 * time.Hour
	// Past the first two limits, a new session takes the place of the oldest of its token or tenant, unless that one is
	// younger than minAge. Past the third, only root signs in. So no tenant can end another's sessions.
	maxOfToken  = 32
	maxOfTenant = 1024
	maxSessions = 16384
	// minAge also bounds how fast a token can add sign-ins to the audit trail.
	minAge = time.Minute
)

var errUnknownToken = errors.New("the token is unknown, revoked or expired")

type digest = [sha256.Size]byte

// session lets a browser use a token that it does not hold. It has two secrets, of which the hub keeps the hashes.
// The cookie is out of the reach of scripts, but a browser sends it to every port of the hub's host, such as one
// that a sandbox has published. The key is kept by the page, where no other port can read it.
type session struct {
	cookie, key digest
	token       string
	caller      access.Caller
	began       time.Time
	ended       bool
}

// sessions are kept in memory only, since they hold tokens.
type sessions struct {
	identify func(token string) (access.Caller, bool)
	now      func() time.Time

	mu       sync.Mutex
	byCookie map[digest]session
}

func newSessions(identify func(string) (access.Caller, bool), now func() time.Time) *sessions {
	return &sessions{identify: identify, now: now, byCookie: map[digest]session{}}
}

func (t *sessions) begin(token string) (s session, cookie, key string, _ error) {
	caller, ok := t.identify(token)
	if !ok {
		return s, "", "", errUnknownToken
	}
	cookie, key = rand.Text(), rand.Text()
	s = session{cookie: sha256.Sum256([]byte(cookie)), key: sha256.Sum256([]byte(key)), token: token, caller: caller, began: t.now()}

	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.byCookie, func(_ digest, old session) bool { return s.began.Sub(old.began) >= minAge && !t.holds(old) })
	err := t.makeRoom(maxOfToken, "token", func(old session) bool { return old.token == token })
	if err == nil {
		err = t.makeRoom(maxOfTenant, "tenant", func(old session) bool { return old.caller.Tenant == caller.Tenant && old.caller.Root == caller.Root })
	}
	if err == nil && len(t.byCookie) >= maxSessions && !caller.Root {
		err = fmt.Errorf("the hub has %d sessions, which is the limit", maxSessions)
	}
	if err != nil {
		return session{}, "", "", err
	}
	t.byCookie[s.cookie] = s
	return s, cookie, key, nil
}

// makeRoom drops the oldest of the sessions that match, if there are limit of them.
func (t *sessions) makeRoom(limit int, whose string, match func(session) bool) error {
	var oldest session
	count := 0
	for _, s := range t.byCookie {
		if match(s) {
			if count++; count == 1 || s.began.Before(oldest.began) {
				oldest = s
			}
		}
	}
	if count < limit {
		return nil
	} else if t.now().Sub(oldest.began) < minAge {
		return fmt.Errorf("the %s has signed in %d times within a minute; wait a little", whose, limit)
	}
	delete(t.byCookie, oldest.cookie)
	return nil
}

func (t *sessions) holds(s session) bool {
	_, valid := t.identify(s.token)
	return valid && !s.ended && t.now().Sub(s.began) < lifetime
}

// find returns the session that has one of the cookies and, unless that is nil, the key.
func (t *sessions) find(cookies []string, key *string) (session, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, cookie := range cookies {
		if s, ok := t.byCookie[sha256.Sum256([]byte(cookie))]; ok && t.holds(s) && (key == nil || sha256.Sum256([]byte(*key)) == s.key) {
			return s, true
		}
	}
	return session{}, false
}

// end leaves the session in the table, where it counts until it has minAge.
func (t *sessions) end(s session) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.ended = true
	t.byCookie[s.cookie] = s
}
