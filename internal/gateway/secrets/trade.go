package secrets

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
)

// Trade is a request of the sandbox's own to a token URL.
type Trade struct {
	Body []byte // to send; it may hold real credentials
	Uses []Use
	// Masks are for the response, besides the scope's.
	Masks []mask.Pair
	// Context is the one to send with. It may outlast the client's.
	Context context.Context

	login *login
	spent *secret // the refresh token in Body, if any
	end   func()
}

// End lets the login's next request go. Call it when the reply is absorbed or will
// not come. It may be called again, and on nil.
func (t *Trade) End() {
	if t != nil && t.end != nil {
		t.end()
	}
}

// loginsAt returns the logins whose token URL has exactly this port, path and query.
func (s *Scope) loginsAt(port uint16, target string) (found []*login) {
	for _, l := range s.logins {
		if l.spec.Port == port && l.spec.Target == target {
			found = append(found, l)
		}
	}
	return found
}

// IsTokenURL reports whether a path and query, as they were sent, are exactly those of a token URL.
func (s *Scope) IsTokenURL(port uint16, target string) bool { return len(s.loginsAt(port, target)) > 0 }

// Trade puts a login's credentials into a POST for which IsTokenURL holds, changing header
// in place. A placeholder counts only as the whole value of the field that is meant
// for it, since a server may echo or store any other. The caller must send the result
// over verified TLS or not at all.
func (s *Scope) Trade(ctx context.Context, port uint16, target string, header http.Header, body []byte) (*Trade, error) {
	logins := s.loginsAt(port, target)
	message, err := oauth.ParseRequest(header.Get("Content-Type"), body)
	if err != nil || len(header["Content-Type"]) != 1 || header["Content-Encoding"] != nil {
		message = new(oauth.Message) // the body goes as it is
	}
	encoded, basic, _ := basicCredentials("Authorization", header.Get("Authorization"))
	user, password, _ := strings.Cut(basic, ":")

	t := &Trade{Body: body, Context: ctx, login: logins[0]}
	if i := slices.IndexFunc(logins, func(l *login) bool { return l.spec.ClientID == message.Get("client_id") }); i >= 0 {
		t.login = logins[i]
	}
	find := func(field, placeholder string) *secret {
		for _, h := range s.set.now().all {
			if h.field == field && h.placeholder == placeholder && slices.Contains(logins, h.login) && s.borrower.lends(h.name, "") {
				t.login, logins = h.login, []*login{h.login}
				return h.secret
			}
		}
		return nil
	}
	if message.Get("grant_type") == refreshToken {
		t.spent = find(refreshToken, message.Get(refreshToken))
	}
	inBody, inBasic := find(clientSecret, message.Get(clientSecret)), find(clientSecret, password)
	if !t.login.hasRoom() {
		return nil, fmt.Errorf("the sandbox holds %d tokens of %s that have not expired", maxIssued, t.login.name)
	}

	values := map[int]string{}
	if t.spent != nil {
		var end func()
		if t.Context, end, err = t.login.takeTurn(ctx, t.spent); err != nil {
			return nil, err
		}
		t.end = sync.OnceFunc(end)
		values[message.Only(refreshToken)] = s.set.get(t.spent).value
		t.Uses = append(t.Uses, Use{t.login.name, refreshToken})
	}
	if inBody != nil {
		values[message.Only(clientSecret)] = s.set.get(inBody).value
		t.Uses = append(t.Uses, Use{t.login.name, clientSecret})
	}
	if len(values) > 0 {
		t.Body = message.With(values)
	}
	if inBasic != nil {
		sent := base64.StdEncoding.EncodeToString([]byte(user + ":" + url.QueryEscape(s.set.get(inBasic).value)))
		header.Set("Authorization", "Basic "+sent)
		t.Uses, t.Masks = append(t.Uses, Use{t.login.name, "basic"}), []mask.Pair{{Real: sent, Fake: encoded}}
	}
	// A reply that cannot be read is withheld, and a rotated token would be lost with it.
	if accept := strings.ToLower(strings.Join(header["Accept"], ",")); strings.Contains(accept, "xml") || strings.Contains(accept, "html") {
		header.Set("Accept", oauth.JSON)
	}
	return t, nil
}
