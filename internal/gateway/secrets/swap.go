package secrets

import (
	"context"
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
)

// maxSwaps bounds the work, the growth and the events that one request can cause.
const maxSwaps = 32

// Use says that a secret went into a request.
type Use struct {
	Name  string
	Where string // a header's name, "basic", "query" or a token request's field
}

// Swapped is the result of putting real values into a request.
type Swapped struct {
	Query  string
	Uses   []Use
	Masker *mask.Masker // for the response to this request
}

// Swap replaces the placeholders of the host's secrets in header, in place, and in
// the raw query. The caller must send the result over verified TLS or not at all.
// It waits only for an access token that is missing or has expired.
func (s *Scope) Swap(ctx context.Context, header http.Header, query string) (Swapped, error) {
	return s.swap(header, query, func(h held) (string, error) {
		if h.identity != nil {
			return h.identity.tokenFor(ctx, s.host)
		} else if h.renewer != nil && (h.value == "" || h.expired()) {
			return h.renewer.await(ctx)
		}
		return h.value, nil
	})
}

// Rejected brings forward the refresh of the secrets in a request that got a 401.
// header and query are as the sandbox sent them.
func (s *Scope) Rejected(header http.Header, query string) {
	if s.Entrusted() && s.set.changes() {
		_, _ = s.swap(header.Clone(), query, func(h held) (string, error) { // Swap has accepted the same
			if h.renewer != nil {
				h.renewer.reject()
			}
			return h.placeholder, nil
		})
	}
}

func (s *Scope) swap(header http.Header, query string, valueOf func(held) (string, error)) (Swapped, error) {
	result := Swapped{Query: query, Masker: s.masker}
	if !s.Entrusted() {
		return result, nil
	}
	var swaps int
	var failure error
	own := s.view().own
	swap := func(text, where string, encode func(string) string) string {
		for _, sec := range own {
			n := strings.Count(text, sec.placeholder)
			if n > 0 && !s.borrower.lends(sec.name, s.host) {
				continue
			}
			if swaps += n; n == 0 || swaps > maxSwaps || failure != nil {
				continue
			}
			var value string
			value, failure = valueOf(sec)
			text = strings.ReplaceAll(text, sec.placeholder, encode(value))
			if use := (Use{sec.name, where}); !slices.Contains(result.Uses, use) {
				result.Uses = append(result.Uses, use)
			}
		}
		return text
	}
	asIs := func(s string) string { return s }

	for name, values := range header {
		for i, value := range values {
			if encoded, decoded, ok := basicCredentials(name, value); ok {
				if swapped := swap(decoded, "basic", asIs); swapped != decoded {
					sent := base64.StdEncoding.EncodeToString([]byte(swapped))
					values[i] = strings.TrimSuffix(value, encoded) + sent
					result.Masker = result.Masker.With(mask.Pair{Real: sent, Fake: base64.StdEncoding.EncodeToString([]byte(decoded))})
					continue
				}
			}
			values[i] = swap(value, name, asIs)
		}
	}
	result.Query = swap(query, "query", escape)
	if failure != nil {
		return Swapped{}, failure
	}
	if swaps > maxSwaps {
		return Swapped{}, errors.New("the request holds too many placeholders")
	}
	return result, nil
}

// basicCredentials returns the end of a Basic header's value, as sent and decoded.
func basicCredentials(name, value string) (encoded, decoded string, ok bool) {
	scheme, encoded, _ := strings.Cut(value, " ")
	if name != "Authorization" || !strings.EqualFold(scheme, "Basic") {
		return "", "", false
	}
	encoded = strings.TrimLeft(encoded, " ")
	text, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(encoded, "="))
	return encoded, string(text), err == nil
}
