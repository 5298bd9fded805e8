package secrets

import (
	"crypto/rand"
	"errors"
	"regexp"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
)

// minRandom is the fewest random characters in a placeholder.
const minRandom = 16

// publicPrefixes are the fixed beginnings of well-known kinds of key. Nothing but
// one of these is ever copied from a value, since any other part may be secret.
var publicPrefixes = []string{
	"sk-", "sk-proj-", "sk-svcacct-", "sk-admin-", "sk-or-v1-",
	"sk-ant-", "sk-ant-api03-", "sk-ant-oat01-", "sk-ant-ort01-", "sk-ant-admin01-",
	"ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-",
	"npm_", "pypi-", "hf_", "dckr_pat_", "gsk_", "xai-", "pplx-", "r8_", "AIza", "ya29.", "AKIA", "ASIA",
	"xoxb-", "xoxp-", "xapp-", "sk_live_", "sk_test_", "rk_live_", "rk_test_", "lin_api_", "dop_v1_", "hvs.",
}

// alphabets go from narrow to wide. Each is safe in a header, a URL and a shell word.
var alphabets = []string{
	"0123456789abcdef",
	"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ",
	"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz",
}

var uuid = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// newPlaceholder returns a placeholder for the secret's first value. A login's JSON Web
// Token keeps its header and claims, from which clients read its expiry and the account.
func (sec *secret) newPlaceholder(value string) (string, error) {
	signed, signature, ok := oauth.SplitJWT(value)
	if !ok || sec.login == nil || sec.field == clientSecret {
		return newPlaceholder(value)
	}
	random := randomText(alphabets[len(alphabets)-1], len(signature))
	random[len(random)-1] = 'A' // strict base64 decoders want the spare bits clear
	return signed + string(random), nil
}

// randomPart returns the placeholder, less the header and claims that it may have kept.
func (sec *secret) randomPart() string {
	if _, signature, ok := oauth.SplitJWT(sec.placeholder); ok {
		return signature
	}
	return sec.placeholder
}

// accessPlaceholder returns a placeholder for an access token that is not known yet.
func accessPlaceholder(credential string) string {
	random := string(randomText(alphabets[len(alphabets)-1], 40))
	switch {
	case strings.HasPrefix(credential, "sk-ant-ort01-"):
		return "sk-ant-oat01-" + random
	case strings.HasPrefix(credential, "ghr_"):
		return "ghu_" + random[:36]
	}
	return random
}

// newPlaceholder returns a random string with the public prefix, the alphabet and
// the length of value, so that clients accept it and masking keeps Content-Length
// true. A short value gets a longer one.
func newPlaceholder(value string) (string, error) {
	prefix := publicPrefix(value)
	rest := value[len(prefix):]
	isUUID := uuid.MatchString(rest)
	alphabet := alphabets[len(alphabets)-1]
	for _, a := range alphabets {
		if isUUID || strings.Trim(rest, a) == "" {
			alphabet = a
			break
		}
	}
	size := len(rest)
	for size < minRandom {
		size += 3 // keeps whatever follows it in base64 aligned
	}
	for range 100 {
		random := randomText(alphabet, size)
		if isUUID {
			random[8], random[13], random[14], random[18], random[19], random[23] = '-', '-', '4', '-', '8', '-'
		}
		if placeholder := prefix + string(random); !strings.Contains(placeholder, value) {
			return placeholder, nil
		}
	}
	return "", errors.New("its value is too short to hide")
}

func publicPrefix(value string) (prefix string) {
	for _, p := range publicPrefixes {
		if len(p) > len(prefix) && len(value) >= len(p)+minDistinct && strings.HasPrefix(value, p) {
			prefix = p
		}
	}
	return prefix
}

func randomText(alphabet string, size int) []byte {
	text := make([]byte, size)
	_, _ = rand.Read(text) // never fails
	for i, b := range text {
		text[i] = alphabet[int(b)%len(alphabet)] // the bias is harmless: a placeholder is not secret
	}
	return text
}
