package secrets

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
)

const (
	// maxIssued is how many tokens of one login the sandbox may hold before its
	// token requests are refused. A token leaves the table only when it has expired,
	// or a flood of new ones would unmask one that works.
	maxIssued = 256
	// issueSlack is room for the replies to requests that were already under way.
	issueSlack = 64
	// expirySlack allows for a server that still takes a token just after its time.
	expirySlack = 5 * time.Minute
)

// Watch says how far a response may be expected to hold new tokens.
type Watch int

// The kinds of Watch.
const (
	Unwatched Watch = iota // the host has no token URL
	// APIPath is another path of a host that has a token URL and also takes the access token.
	APIPath
	// OtherPath is another path of a host that is there for its token URL.
	OtherPath
	// TokenPath is a token URL's path, however it is spelt.
	TokenPath
)

// Watch classes a path, as it was sent.
func (s *Scope) Watch(path string) Watch {
	switch {
	case len(s.logins) == 0:
		return Unwatched
	case s.loginLike(path) != nil:
		return TokenPath
	case slices.ContainsFunc(s.logins, func(l *login) bool { return matches(l.hosts, s.host) }):
		return APIPath
	}
	return OtherPath
}

func (s *Scope) loginLike(path string) *login {
	for _, l := range s.logins {
		if own, _, _ := strings.Cut(l.spec.Target, "?"); oauth.Resembles(own, path) {
			return l
		}
	}
	return nil
}

// ErrUnreadable is the error for a reply that is neither a form nor a JSON object.
var ErrUnreadable = errors.New("it is neither a form nor a JSON object")

// Absorb takes the tokens out of a watched response's decoded body, and returns the
// body with placeholders for them. trade is nil unless the request was one. After any
// error but ErrUnreadable, the body is known to hold a token.
func (s *Scope) Absorb(trade *Trade, path string, status int, body []byte) ([]byte, error) {
	defer trade.End()
	reply, err := oauth.ParseReply(body)
	if err != nil {
		return nil, ErrUnreadable
	}
	l, values := s.loginLike(path), map[int]string{}
	if l == nil || status/100 != 2 || reply.Refuses() {
		return s.discard(reply, body), nil
	}
	if trade != nil {
		// Only the successor of a token takes its place. Were a login that the workload
		// made to do so, it could leave the user logged in to an account of its choice.
		if l = trade.login; trade.spent != nil {
			if i := l.rotate(trade.spent, reply); i >= 0 {
				values[i] = trade.spent.placeholder
			}
		}
	}
	if err := l.issue(reply, values); err != nil {
		return nil, err
	}
	if len(values) == 0 {
		return body, nil
	}
	l.set.report(&secret{name: l.name, login: l}, "oauth", false, fmt.Sprintf("tokens in a reply to the sandbox became placeholders: %d", len(values)))
	return reply.With(values), nil
}

// discard replaces the tokens of a reply that is no grant with placeholders for nothing.
// Such a reply may echo the workload, which must not choose what is masked: it could
// test guesses at a part of a secret, or blot words out of the log.
func (s *Scope) discard(reply *oauth.Message, body []byte) []byte {
	values, all := map[int]string{}, s.set.now().all
	for i, f := range reply.Fields {
		if f.Token() == "" || !f.Text {
			continue
		}
		if at := slices.IndexFunc(all, func(h held) bool { return h.value == f.Value || h.placeholder == f.Value }); at >= 0 {
			values[i] = all[at].placeholder
		} else {
			values[i] = accessPlaceholder("")
		}
	}
	if len(values) == 0 {
		return body
	}
	return reply.With(values)
}

// issue adds to placeholders one for each token of the reply that has none.
func (l *login) issue(reply *oauth.Message, placeholders map[int]string) error {
	s := l.set
	s.mu.Lock()
	defer s.mu.Unlock()
	all, changed := slices.Clone(s.now().all), false
	for i, f := range reply.Fields {
		field := f.Token()
		if field == "" || placeholders[i] != "" {
			continue
		}
		if !f.Text || checkValue("", f.Value) != nil {
			return errors.New("a token in it is not text that fits in a header")
		}
		expires := reply.Expiry(f, time.Now())
		at := slices.IndexFunc(all, func(h held) bool {
			return h.login == l && h.field == field && h.secret != l.access && (h.value == f.Value || h.placeholder == f.Value)
		})
		if at < 0 {
			if all = l.makeRoom(all); l.count(all) >= maxIssued+issueSlack {
				return errors.New("the table of tokens is full")
			}
			sec, err := l.newToken(field, f.Value)
			if err != nil {
				return errors.New("a token in it is too short to hide")
			}
			at, all, changed = len(all), append(all, held{secret: sec}.with(f.Value, expires)), true
		} else if h := &all[at]; !h.expires.IsZero() && (expires.IsZero() || expires.After(h.expires)) {
			h.expires, changed = expires, true
		}
		placeholders[i] = all[at].placeholder
	}
	if changed {
		s.state.Store(newState(all))
	}
	return nil
}

// newToken is called with the Set's mu held.
func (l *login) newToken(field, value string) (_ *secret, err error) {
	l.set.serial++
	sec := &secret{name: l.name, label: fmt.Sprintf("%s.%s.%d", l.name, field, l.set.serial), login: l, field: field, issued: true}
	if field != refreshToken {
		sec.hosts = l.hosts
	}
	sec.placeholder, err = sec.newPlaceholder(value)
	return sec, err
}

func (l *login) count(all []held) (n int) {
	for _, h := range all {
		if h.login == l && h.issued {
			n++
		}
	}
	return n
}

// makeRoom drops the login's expired tokens from all, if it has many.
func (l *login) makeRoom(all []held) []held {
	if l.count(all) < maxIssued/8 {
		return all
	}
	cutoff := time.Now().Add(-expirySlack)
	return slices.DeleteFunc(all, func(h held) bool { return h.login == l && h.issued && !h.expires.IsZero() && h.expires.Before(cutoff) })
}

func (l *login) hasRoom() bool { return l.count(l.makeRoom(slices.Clone(l.set.now().all))) < maxIssued }
