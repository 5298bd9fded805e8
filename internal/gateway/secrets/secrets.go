// Package secrets holds the real values that the sandbox knows only by placeholders,
// and keeps them fresh.
package secrets

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	// MaxValue is the longest value, in bytes.
	MaxValue = 16 << 10
	// minDistinct is the shortest value that is masked in the responses of every host.
	// A shorter one would turn up by chance and corrupt downloads.
	minDistinct = 8
	// closeGrace is how long Close waits for a token endpoint, whose reply may hold
	// the only copy of a rotated refresh token.
	closeGrace = 5 * time.Second
)

// secret is what stays the same while its value changes.
type secret struct {
	name        string // the policy's name for it, or for its login
	label       string // unique, and the same in each run
	variable    string // where the sandbox finds the placeholder, if anywhere
	placeholder string
	hosts       []string // may receive it in headers and queries; none for a login's credentials

	login   *login   // that it belongs to, if any
	field   string   // what it is to that login: one of oauth's field names
	issued  bool     // it came in a reply to the sandbox
	source  *source  // nil unless the policy says where it comes from
	renewer *renewer // nil if nothing refreshes it

	identity *identity // if set, it has no value of its own
}

// Set is the secrets of one sandbox. The nil Set is empty.
type Set struct {
	// These are set by Lend, and then no other field is.
	lender *Set
	lent   []policy.Secret

	logins     []*login
	renewers   []*renewer
	identities []*identity
	config     Config // set by Start
	stop       func() // set by Start
	// abandoned ends when Close gives up on the token requests in flight.
	abandoned context.Context

	// mu orders the writers of state. It comes after a login's turn and a source's mu.
	mu       sync.Mutex
	state    atomic.Pointer[state]
	serial   int // of the last token issued
	warnings []string
}

// Load reads the value of each secret and gives it a fresh placeholder. It runs the
// commands of cmd: sources, but reaches no network and leaves nothing running.
// Its errors never hold a value.
func Load(specs []policy.Secret, getenv func(string) string) (*Set, error) {
	s := &Set{abandoned: context.Background()}
	var all []held
	for _, spec := range specs {
		if spec.Identity {
			all = append(all, s.addIdentity(spec))
			continue
		}
		sec := &secret{name: spec.Name, label: spec.Name, variable: spec.Name, hosts: spec.Hosts}
		if spec.OAuth != nil {
			l := newLogin(s, spec)
			s.logins = append(s.logins, l)
			if !spec.HasSource() {
				continue
			}
			sec = l.credential(spec.OAuth.Credential())
		} else if spec.ClientOf != "" {
			i := slices.IndexFunc(s.logins, func(l *login) bool { return l.name == spec.ClientOf })
			if i < 0 {
				return nil, fmt.Errorf("secret %s: there is no login %s", spec.Name, spec.ClientOf)
			}
			sec = s.logins[i].credential(clientSecret)
		}
		h, err := s.open(sec, spec, getenv)
		if err != nil {
			return nil, fmt.Errorf("secret %s: %w", spec.Name, err)
		}
		if all = append(all, h); spec.OAuth != nil {
			all = append(all, held{secret: sec.login.steadyToken(h.value)})
		}
	}
	s.state.Store(newState(all))
	return s, nil
}

// LoadStandIns is Load for a replay, in which no request leaves. It gives the same
// variables and names, but reads no file, runs no command and needs no variable.
func LoadStandIns(specs []policy.Secret, getenv func(string) string) (*Set, error) {
	standIns, values := slices.Clone(specs), map[string]string{}
	for i, spec := range specs {
		if spec.HasSource() || spec.Identity {
			// A real value that is at hand gives the placeholder its usual shape.
			values[spec.Name] = cmp.Or(getenv(spec.Env), rand.Text())
			standIns[i] = policy.Secret{Name: spec.Name, Env: spec.Name, Hosts: spec.Hosts, OAuth: spec.OAuth, ClientOf: spec.ClientOf}
		}
	}
	return Load(standIns, func(name string) string { return values[name] })
}

// open reads a secret's first value, and arranges for the later ones.
func (s *Set) open(sec *secret, spec policy.Secret, getenv func(string) string) (_ held, err error) {
	sec.source = &source{spec: spec, getenv: getenv}
	if sec.source.seen, err = sec.source.read(context.Background()); err != nil {
		return held{}, err
	}
	if sec.placeholder, err = sec.newPlaceholder(sec.source.seen); err != nil {
		return held{}, err
	}
	if every := spec.RefreshEvery(); every > 0 {
		gap := rejectionGap
		if spec.File != "" {
			gap = time.Second
		}
		s.addRenewer(sec, every, gap, func(ctx context.Context) (time.Duration, error) { return every, s.reload(ctx, sec) })
	}
	return held{secret: sec}.with(sec.source.seen, time.Time{}), nil
}

// Refresh is an attempt to get a new value. It never holds one.
type Refresh struct {
	Name   string // of the secret
	Host   string // the token endpoint's, for a login
	Where  string // "file", "cmd", "oauth" or "identity"
	Reason string
	Failed bool // the user has something to put right
}

// Config is what a Set needs to keep its values fresh. Its functions are called concurrently.
type Config struct {
	// Send sends a request to a token endpoint over verified TLS, and follows no redirect.
	// Its error holds nothing of the request or the answer.
	Send   func(*http.Request) (*http.Response, error)
	Report func(Refresh)
}

// Start begins to refresh what can be refreshed. Call it once, before the first request.
func (s *Set) Start(config Config) {
	if s == nil || !s.changes() {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	abandoned, abandon := context.WithCancel(context.Background())
	var running sync.WaitGroup
	s.config, s.abandoned = config, abandoned
	s.stop = func() {
		cancel()
		defer abandon()
		defer time.AfterFunc(closeGrace, abandon).Stop()
		running.Wait()
	}
	for _, r := range s.renewers {
		running.Go(func() { r.run(ctx) })
	}
}

// Close ends the refreshing and any command, and waits for them. Config.Send must
// still work, so that a token request in flight can finish. It may be called again.
func (s *Set) Close() {
	if s != nil && s.stop != nil {
		s.stop()
	}
}

// changes reports whether there can ever be another value than those loaded.
func (s *Set) changes() bool {
	return len(s.renewers) > 0 || len(s.logins) > 0 || len(s.identities) > 0
}

func (s *Set) report(sec *secret, where string, failed bool, reason string) {
	r := Refresh{Name: sec.name, Where: where, Failed: failed, Reason: reason}
	if sec.login != nil {
		r.Host = sec.login.spec.Host
	}
	if s.config.Report != nil {
		s.config.Report(r)
	}
}

// Warnings returns what the user must be told when the sandbox has ended: the logins
// whose rotated refresh token could not be saved.
func (s *Set) Warnings() []string {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.warnings)
}

// Format keeps the values out of anything that prints a Set.
func (s *Set) Format(f fmt.State, _ rune) { _, _ = fmt.Fprint(f, s.Placeholders()) }

// Placeholders maps each variable that the sandbox gets to the placeholder in it.
func (s *Set) Placeholders() map[string]string {
	placeholders := make(map[string]string)
	for _, h := range s.now().all {
		if h.variable != "" && s.lends(h.name, "") {
			placeholders[h.variable] = h.placeholder
		}
	}
	return placeholders
}

// Named maps a name that is the same in each run to each placeholder, for a recording.
// A login adds NAME.refresh_token, NAME.client_secret, and names such as NAME.id_token.3
// for the tokens in its replies. Of a JSON Web Token only the signature is named.
func (s *Set) Named() map[string]string {
	named := make(map[string]string)
	for _, h := range s.now().all {
		named[h.label] = h.randomPart()
	}
	return named
}

// Redact masks the values, present and earlier, in text that is bound for a log.
func (s *Set) Redact(text string) string { return s.now().anywhere.String(text) }
