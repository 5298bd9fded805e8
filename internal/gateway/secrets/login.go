package secrets

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

const (
	accessToken, refreshToken, clientSecret = oauth.AccessToken, oauth.RefreshToken, oauth.ClientSecret

	// tokenTimeout bounds the wait for a login's turn, and then its request.
	tokenTimeout = 30 * time.Second
	// unknownLifetime is assumed of an access token whose reply gives none.
	unknownLifetime = time.Hour
	minRenewal      = 500 * time.Millisecond
)

// login is a secret with an oauth section. Its fields do not change once loaded.
type login struct {
	set   *Set
	name  string
	hosts []string
	spec  *policy.OAuth

	access  *secret // the one steady placeholder; nil if the policy gives no credential
	refresh *secret // the user's refresh token, or nil
	client  *secret // the client's secret, or nil

	// turn is held from choosing a refresh token until its successor is stored.
	turn chan struct{}
}

func newLogin(s *Set, spec policy.Secret) *login {
	return &login{set: s, name: spec.Name, hosts: spec.Hosts, spec: spec.OAuth, turn: make(chan struct{}, 1)}
}

// credential adds the refresh token or the client's secret. Neither has hosts: they go
// only where Trade and fetch put them.
func (l *login) credential(field string) *secret {
	sec := &secret{name: l.name, label: l.name + "." + field, login: l, field: field}
	if field == refreshToken {
		sec.variable, l.refresh = l.spec.RefreshTokenAs, sec
	} else {
		sec.variable, l.client = l.spec.ClientSecretAs, sec
	}
	return sec
}

// steadyToken adds the access token that the warden gets when a request first needs it.
func (l *login) steadyToken(credential string) *secret {
	l.access = &secret{
		name: l.name, label: l.name, variable: l.name, hosts: l.hosts, login: l, field: accessToken,
		placeholder: accessPlaceholder(credential),
	}
	l.set.addRenewer(l.access, 0, rejectionGap, l.fetch)
	return l.access
}

// takeTurn waits until nobody else is using a refresh token of the login, and returns
// the context for a request. That outlasts ctx: a reply that is not read is a login lost.
func (l *login) takeTurn(ctx context.Context, token *secret) (_ context.Context, done func(), err error) {
	wait, cancelWait := context.WithTimeout(ctx, tokenTimeout)
	defer cancelWait()
	select {
	case l.turn <- struct{}{}:
	case <-wait.Done():
		return nil, nil, errors.New("another request to the token endpoint is still under way")
	}
	unlock := func() {}
	if token != nil && token.source != nil && token.source.spec.File != "" {
		if unlock, err = token.source.lockFile(wait); err != nil {
			<-l.turn
			return nil, nil, err
		}
		// Another sandbox may have rotated it. If the file is unreadable, the last value may still do.
		if err := l.set.reload(wait, token); err != nil {
			l.set.report(token, "file", true, err.Error())
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tokenTimeout)
	stop := context.AfterFunc(l.set.abandoned, cancel)
	return ctx, func() { stop(); cancel(); unlock(); <-l.turn }, nil
}

// fetch gets an access token for the steady placeholder, and says when to get the next.
func (l *login) fetch(ctx context.Context) (next time.Duration, err error) {
	ctx, done, err := l.takeTurn(ctx, l.refresh)
	if err != nil {
		return 0, err
	}
	defer done()
	asked := time.Now()
	reply, err := l.ask(ctx)
	if err != nil {
		return 0, err
	}
	if l.refresh != nil {
		l.rotate(l.refresh, reply)
	}
	i := slices.IndexFunc(reply.Fields, func(f oauth.Field) bool { return f.Token() == accessToken && f.Text && !f.Nested })
	if i < 0 {
		return 0, errors.New("the token endpoint sent no access token")
	}
	token := reply.Fields[i]
	if err := checkValue("the access token", token.Value); err != nil {
		return 0, err
	}
	expires, lifetime := reply.Expiry(token, asked), unknownLifetime
	if !expires.IsZero() {
		lifetime = time.Until(expires)
	}
	l.set.put(l.access, token.Value, expires)
	next = max(lifetime/5*4, minRenewal)
	l.set.report(l.access, "oauth", false, fmt.Sprintf("the warden got an access token, and renews it in %v", next.Round(time.Second)))
	return next, nil
}

// ask sends the login's grant, and returns a successful reply.
func (l *login) ask(ctx context.Context) (*oauth.Message, error) {
	req, err := l.request(ctx)
	if err != nil {
		return nil, err
	}
	resp, err := l.set.config.Send(req)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the token endpoint: %w", err)
	}
	defer func() { _ = resp.Body.Close() }() // its errors have come from Read
	body, err := io.ReadAll(io.LimitReader(resp.Body, oauth.MaxReply+1))
	if err != nil || len(body) > oauth.MaxReply {
		return nil, errors.New("the token endpoint's reply broke off, or is too long")
	}
	reply, err := oauth.ParseReply(body)
	switch failed := resp.StatusCode/100 != 2 || err == nil && reply.Refuses(); {
	case failed && err == nil && reply.ErrorCode() != "":
		return nil, fmt.Errorf("the token endpoint answered %d %s", resp.StatusCode, reply.ErrorCode())
	case failed:
		return nil, fmt.Errorf("the token endpoint answered %d", resp.StatusCode)
	case err != nil:
		return nil, fmt.Errorf("cannot read the token endpoint's reply: %w", err)
	}
	return reply, nil
}

func (l *login) request(ctx context.Context) (*http.Request, error) {
	spec, mediaType := l.spec, oauth.Form
	if spec.JSON {
		mediaType = oauth.JSON
	}
	header := http.Header{"Content-Type": {mediaType}, "Accept": {oauth.JSON}, "Accept-Encoding": {"identity"}, "User-Agent": {"zariba"}}
	fields := map[string]string{"grant_type": spec.Grant}
	if l.refresh != nil {
		fields[refreshToken] = l.set.get(l.refresh).value
	}
	if len(spec.Scopes) > 0 {
		fields["scope"] = strings.Join(spec.Scopes, " ")
	}
	if spec.Audience != "" {
		fields["audience"] = spec.Audience
	}
	switch {
	case l.client != nil && spec.BasicAuth:
		// RFC 6749, section 2.3.1, has both parts encoded first.
		credentials := url.QueryEscape(spec.ClientID) + ":" + url.QueryEscape(l.set.get(l.client).value)
		header.Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(credentials)))
	case l.client != nil:
		fields["client_id"], fields[clientSecret] = spec.ClientID, l.set.get(l.client).value
	case spec.ClientID != "":
		fields["client_id"] = spec.ClientID
	}
	endpoint := net.JoinHostPort(spec.Host, strconv.Itoa(int(spec.Port)))
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+endpoint+spec.Target, bytes.NewReader(oauth.Encode(mediaType, fields)))
	if err != nil {
		return nil, err
	}
	req.Header, req.Host = header, strings.TrimSuffix(endpoint, ":443")
	return req, nil
}

// rotate stores the successor of a refresh token that was sent, if the reply has one,
// and returns the index of that field or -1. Call it during the login's turn.
func (l *login) rotate(token *secret, reply *oauth.Message) int {
	i := slices.IndexFunc(reply.Fields, func(f oauth.Field) bool { return f.Token() == refreshToken && f.Text && !f.Nested })
	if i < 0 || checkValue("", reply.Fields[i].Value) != nil {
		return -1
	}
	s, src, value := l.set, token.source, reply.Fields[i].Value
	if value == s.get(token).value {
		return i
	}
	if src == nil || src.spec.File == "" {
		s.put(token, value, time.Time{})
		if src != nil {
			s.noteRotation(token, errors.New("only a file: source can be written"))
		}
		return i
	}
	src.mu.Lock()
	defer src.mu.Unlock()
	s.put(token, value, time.Time{})
	s.noteRotation(token, src.save(value))
	return i
}

// noteRotation reports whether the user's newest refresh token will outlast the sandbox.
func (s *Set) noteRotation(token *secret, unsaved error) {
	about := "the server replaced the refresh token of " + token.name + ", and "
	text := about + "the new one is saved to its file"
	s.mu.Lock()
	s.warnings = slices.DeleteFunc(s.warnings, func(w string) bool { return strings.HasPrefix(w, about) })
	if unsaved != nil {
		text = fmt.Sprintf("%sthe new one is not saved (%v); you may have to log in again", about, unsaved)
		s.warnings = append(s.warnings, text)
	}
	s.mu.Unlock()
	s.report(token, "oauth", unsaved != nil, text)
}
