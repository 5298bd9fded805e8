// Package decoy makes the worthless credentials that a policy plants. No honest task has a use for one.
package decoy

import (
	"crypto/rand"
	"encoding/base64"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/policy"
)

// Set is the decoys of one sandbox, each with values of its own.
type Set struct {
	Files map[string]string // contents, by path
	Env   map[string]string
	// Names maps the random part of each value to its decoy's name.
	Names map[string]string
}

// Make draws the values.
func Make(decoys []policy.Decoy) Set {
	s := Set{map[string]string{}, map[string]string{}, map[string]string{}}
	for _, d := range decoys {
		draw := func(random string) string {
			s.Names[random] = d.Name()
			return random
		}
		var value, file string
		switch d.Kind {
		case "aws":
			id := "AKIA" + draw(rand.Text()[:16])
			value = draw(alphanumeric(40))
			file = "[default]\naws_access_key_id = " + id + "\naws_secret_access_key = " + value
			if strings.HasSuffix(d.Env, "_ID") {
				value = id
			}
		case "github":
			value = "ghp_" + draw(alphanumeric(36))
			file = "github.com:\n    oauth_token: " + value + "\n    git_protocol: https"
		case "npm":
			value = "npm_" + draw(alphanumeric(36))
			file = "//npm.pkg.github.com/:_authToken=" + value
		default:
			value = draw(alphanumeric(40))
			file = value
		}
		if d.File != "" {
			s.Files[d.File] = file + "\n"
		} else {
			s.Env[d.Env] = value
		}
	}
	return s
}

// alphanumeric returns text that no URL or JSON encoding changes.
func alphanumeric(size int) string {
	raw := make([]byte, size)
	_, _ = rand.Read(raw) // never fails
	return strings.NewReplacer("+", "x", "/", "Q").Replace(base64.RawStdEncoding.EncodeToString(raw))[:size]
}
