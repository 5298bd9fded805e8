package secrets

import (
	"encoding/base64"
	"encoding/json"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
)

var percentEscape = regexp.MustCompile(`%[0-9A-F]{2}`)

// forms returns what to mask for a value of the secret. Of a JSON Web Token the
// signature is masked by itself too, as the sandbox may know the rest.
func (sec *secret) forms(value string) []mask.Pair {
	signed, signature, isJWT := oauth.SplitJWT(value)
	if !isJWT {
		return append(forms(value, sec.placeholder), runs(value, sec.placeholder)...)
	}
	pairs := append(forms(signature, sec.randomPart()), runs(signature, sec.randomPart())...)
	if !strings.HasPrefix(sec.placeholder, signed) {
		pairs = append(pairs, forms(value, sec.placeholder)...)
	}
	return pairs
}

// forms lists the spellings in which a server may hand value back, each with the
// same spelling of the placeholder. Escaping leaves a placeholder as it is.
func forms(value, placeholder string) []mask.Pair {
	var pairs []mask.Pair
	add := func(form, fake string) {
		if !slices.ContainsFunc(pairs, func(p mask.Pair) bool { return p.Real == form }) {
			pairs = append(pairs, mask.Pair{Real: form, Fake: fake})
		}
	}
	add(value, placeholder)

	strict := escape(value)
	urlForms := []string{
		strict,
		url.QueryEscape(value),
		url.PathEscape(value),
		(&url.URL{Path: value}).EscapedPath(),
		strings.ReplaceAll(strict, "%2F", "/"), // Python's quote
		strings.NewReplacer("%21", "!", "%27", "'", "%28", "(", "%29", ")", "%2A", "*").Replace(strict), // encodeURIComponent
		strings.NewReplacer("%20", "+", "%2A", "*", "~", "%7E").Replace(strict),                         // HTML forms
		escape(strict), // a URL inside a URL
	}
	for _, f := range urlForms {
		add(f, placeholder)
		add(percentEscape.ReplaceAllStringFunc(f, strings.ToLower), placeholder)
	}

	quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\t", `\t`).Replace(value)
	add(quoted, placeholder)
	add(strings.ReplaceAll(quoted, "/", `\/`), placeholder)
	if text, err := json.Marshal(value); err == nil {
		add(string(text[1:len(text)-1]), placeholder)
	}

	for _, pair := range escapedForms(value, placeholder) {
		add(pair.Real, pair.Fake)
	}

	for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
		add(encoding.EncodeToString([]byte(value)), encoding.EncodeToString([]byte(placeholder)))
		for offset := range 3 {
			// Too short a form would match by chance.
			if inner := base64Inner(encoding, value, offset); len(inner) >= minDistinct {
				add(inner, base64Inner(encoding, placeholder, offset))
			}
		}
	}
	return pairs
}

// escape percent-encodes every byte that is not unreserved, which is right for any
// part of a query.
func escape(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }

// base64Inner returns the characters that depend on s alone, when s starts at offset
// in a longer text that is encoded as a whole.
func base64Inner(encoding *base64.Encoding, s string, offset int) string {
	text := encoding.EncodeToString(append(make([]byte, offset), s...))
	first, end := (offset*8+5)/6, (offset+len(s))*8/6
	return text[min(first, end):end]
}
