package slim

import (
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/zariba-sandbox/zariba/internal/profile/used"
)

// maxSettings bounds the files that are searched for a login.
const maxSettings = 1 << 20

var settingsNames = []string{"npmrc", "pip.conf", ".gitconfig", ".yarnrc", ".yarnrc.yml", ".condarc", "config"}

// loginLine finds a login outside a comment. Its group is the value, if the name alone leaves doubt.
var loginLine = sync.OnceValue(func() *regexp.Regexp {
	const is = `["']?[ \t]*[=:][ \t]*`
	return regexp.MustCompile(`(?mi)^[^#;\n]*?(?:` + strings.Join([]string{
		`(?:_auth|_?authToken|_password|extraheader)` + is + `["']?[^\s$"']`,
		`(?:password|token|(?:api|access|secret)[_-]?key|[_-]secret)` + is + `("[^"$\n][^"\n]*"|'[^'$\n][^'\n]*'|[^\s$"'{\[]\S*[ \t\r]*(?:$|[#;]))`,
		`://[^/\s:@]*:[^/\s@$]+@`,
		`https?://[\w-]{20,}@`,
		`PRIVATE KEY(?: BLOCK)?-----`,
	}, "|") + `)`)
})

func showsLogin(content []byte) bool {
	return slices.ContainsFunc(loginLine().FindAllSubmatch(content, -1), func(match [][]byte) bool {
		value := strings.ToLower(strings.Trim(string(match[1]), "\"' \t\r#;,"))
		return !slices.Contains([]string{"yes", "no", "true", "false", "null", "none"}, value)
	})
}

// holdsLogin reports whether a file of settings has a password, a token or a private key, as an npmrc may.
func (m *Image) holdsLogin(p string, info used.Info) bool {
	if !info.Is(unix.S_IFREG) || info.Size > maxSettings || !strings.Contains(p, "/etc/") && !strings.Contains(p, "/.config/") && !slices.Contains(settingsNames, path.Base(p)) {
		return false
	}
	content, _ := m.run.Files.ReadFile(p) // what cannot be read is not copied either
	return showsLogin(content)
}
