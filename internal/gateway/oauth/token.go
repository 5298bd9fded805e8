package oauth

import (
	"encoding/base64"
	"encoding/json"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The fields that hold credentials.
const (
	AccessToken  = "access_token"
	RefreshToken = "refresh_token"
	IDToken      = "id_token"
	ClientSecret = "client_secret"
)

// maxLifetime keeps a lifetime within a Duration.
const maxLifetime = 10 * 365 * 24 * time.Hour

// Token returns which of the three tokens a field holds, or "". It also knows
// spellings such as accessToken.
func (f Field) Token() string {
	if !f.Text && f.Value == "null" || f.Value == "" {
		return ""
	}
	switch strings.ToLower(strings.ReplaceAll(strings.ReplaceAll(f.Name, "_", ""), "-", "")) {
	case "accesstoken":
		return AccessToken
	case "refreshtoken":
		return RefreshToken
	case "idtoken":
		return IDToken
	}
	return ""
}

// Expiry returns when a token of the reply stops working, or zero if that is unknown.
func (m *Message) Expiry(f Field, now time.Time) time.Time {
	now = now.Round(0) // the monotonic clock stands still while a laptop sleeps
	kind := f.Token()
	if kind == RefreshToken {
		return time.Time{}
	}
	if seconds, err := strconv.ParseFloat(m.Get("expires_in"), 64); err == nil && seconds > 0 && kind == AccessToken && !f.Nested {
		return now.Add(time.Duration(min(seconds, maxLifetime.Seconds()) * float64(time.Second)))
	}
	if signed, _, ok := SplitJWT(f.Value); ok {
		var claims struct{ Exp float64 }
		// A time that has passed says more about the clocks than about the token.
		if decodeSegment(strings.Split(signed, ".")[1], &claims) && claims.Exp > float64(now.Unix()) {
			return time.Unix(int64(min(claims.Exp, float64(now.Add(maxLifetime).Unix()))), 0)
		}
	}
	return time.Time{}
}

// Refuses reports whether a reply is an error. Some servers send one with status 200.
func (m *Message) Refuses() bool {
	i := m.Only("error")
	return i >= 0 && m.Fields[i].Text && m.Fields[i].Value != ""
}

// errorCodes are those of RFC 6749, section 5.2.
var errorCodes = []string{"invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type", "invalid_scope"}

// ErrorCode returns the reply's error if it is a standard one. Other text could quote a credential.
func (m *Message) ErrorCode() string {
	if code := m.Get("error"); slices.Contains(errorCodes, code) {
		return code
	}
	return ""
}

// minSignature is the fewest characters of a signature that is worth hiding by itself.
const minSignature = 32

// SplitJWT cuts a signed JSON Web Token after the dot that ends its header and claims.
func SplitJWT(token string) (signed, signature string, ok bool) {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 || len(parts[2]) < minSignature {
		return "", "", false
	}
	var header struct{ Alg string }
	if !decodeSegment(parts[0], &header) || header.Alg == "" || strings.EqualFold(header.Alg, "none") || !decodeSegment(parts[1], new(struct{})) {
		return "", "", false
	}
	return strings.TrimSuffix(token, parts[2]), parts[2], true
}

func decodeSegment(segment string, into any) bool {
	text, err := base64.RawURLEncoding.DecodeString(segment)
	return err == nil && json.Unmarshal(text, into) == nil
}

// Resembles reports whether a server might take one path, as it was sent, for the other.
func Resembles(a, b string) bool { return loosely(a) == loosely(b) }

func loosely(p string) string {
	for range 3 {
		if decoded, err := url.PathUnescape(p); err == nil {
			p = decoded
		}
	}
	segments := strings.Split(strings.ReplaceAll(strings.ToLower(p), `\`, "/"), "/")
	for i, segment := range segments {
		segment, _, _ = strings.Cut(segment, ";")
		segments[i] = strings.TrimSpace(segment)
	}
	p = path.Clean("/" + strings.Join(segments, "/"))
	return strings.TrimSuffix(p, path.Ext(p))
}
