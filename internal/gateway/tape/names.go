package tape

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"
)

// A tape has {{secret:NAME}} for a placeholder, and {{secret:}} for markStart itself.
const (
	markStart = "{{secret:"
	markEnd   = "}}"
	redacted  = "REDACTED"
)

var markPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\{\{secret:([^{}\s]{0,256})\}\}`) })

// names turns placeholders into marks.
type names struct {
	needles  [][]byte
	longest  int
	replacer *strings.Replacer
}

func newNames(placeholders map[string]string) *names {
	pairs := [][2]string{{markStart, markStart + markEnd}}
	for name, placeholder := range placeholders {
		if placeholder != "" {
			pairs = append(pairs, [2]string{placeholder, markStart + name + markEnd})
		}
	}
	// The longest goes first, in case another is its prefix.
	slices.SortFunc(pairs, func(a, b [2]string) int { return cmp.Or(len(b[0])-len(a[0]), strings.Compare(a[1], b[1])) })
	n := &names{longest: len(pairs[0][0])}
	var flat []string
	for _, pair := range pairs {
		n.needles, flat = append(n.needles, []byte(pair[0])), append(flat, pair[:]...)
	}
	n.replacer = strings.NewReplacer(flat...)
	return n
}

func (n *names) hide(s string) string { return n.replacer.Replace(s) }

// chunks reads src to its end and emits it with marks. It cuts at each of the rising
// offsets in cuts and after maxChunk bytes, but never within a placeholder or a character.
func (n *names) chunks(src io.Reader, cuts []uint32, emit func([]byte) error) error {
	r := bufio.NewReaderSize(src, 2*(maxChunk+n.longest))
	for offset := 0; ; {
		for len(cuts) > 0 && int(cuts[0]) <= offset {
			cuts = cuts[1:]
		}
		size := maxChunk
		if len(cuts) > 0 {
			size = min(size, int(cuts[0])-offset)
		}
		window, err := r.Peek(size + n.longest)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if len(window) == 0 {
			return nil
		}
		size, found := n.cut(window, min(size, len(window)))
		chunk := window[:size]
		if found {
			chunk = []byte(n.hide(string(chunk)))
		}
		if err := emit(chunk); err != nil {
			return err
		}
		_, _ = r.Discard(size) // they are buffered
		offset += size
	}
}

// cut moves the end of window[:size] past what it would split, and says whether it holds a needle.
func (n *names) cut(window []byte, size int) (_ int, found bool) {
	for start := size - 1; start >= max(0, size-utf8.UTFMax+1); start-- {
		if _, width := utf8.DecodeRune(window[start:]); start+width > size {
			size = start + width
			break
		}
	}
	last := size
	for _, needle := range n.needles {
		if i := bytes.LastIndex(window[:min(len(window), size+len(needle)-1)], needle); i >= 0 {
			last, found = max(last, i+len(needle)), true
		}
	}
	return last, found
}

// reveal turns marks into placeholders.
func reveal(text []byte, placeholders map[string]string) []byte {
	if !bytes.Contains(text, []byte(markStart)) {
		return text
	}
	return markPattern().ReplaceAllFunc(text, func(mark []byte) []byte {
		name := mark[len(markStart) : len(mark)-len(markEnd)]
		return []byte(cmp.Or(placeholders[string(name)], markStart))
	})
}

// requestHeaders are those that a tape keeps of a request. They hold no credentials.
var requestHeaders = []string{"Accept", "Accept-Encoding", "Content-Type", "Git-Protocol", "If-Modified-Since", "If-None-Match", "Range"}

// credentialWords mark the name of a response header or of a query parameter as that of a
// credential, once it is in lower case and without separators. "token" and "key" alone
// more often name a page or a record, and requests that differ in them must not match.
var credentialWords = []string{
	"apikey", "accesskey", "secret", "password", "passwd", "credential", "signature", "authorization", "authenticationinfo", "cookie",
	"accesstoken", "authtoken", "apitoken", "idtoken", "refreshtoken", "privatetoken", "securitytoken", "sessiontoken", "subjecttoken",
	"csrf", "xsrf",
}

func isCredential(name string) bool {
	name = strings.Map(func(r rune) rune {
		if r == '-' || r == '_' || r == '.' {
			return -1
		}
		return r
	}, strings.ToLower(name))
	return name == "sig" || name == "jwt" || slices.ContainsFunc(credentialWords, func(word string) bool { return strings.Contains(name, word) })
}

// url returns a URL with marks, and without the credentials that are not placeholders.
func (n *names) url(raw string) string {
	base, query, ok := strings.Cut(n.hide(raw), "?")
	if !ok {
		return base
	}
	params := strings.Split(query, "&")
	for i, param := range params {
		if name, value, _ := strings.Cut(param, "="); value != "" && isCredential(unescape(name)) && !isMark(value) {
			params[i] = name + "=" + redacted
		}
	}
	return base + "?" + strings.Join(params, "&")
}

func isMark(s string) bool {
	return strings.HasPrefix(s, markStart) && markPattern().FindString(s) == s
}

func unescape(s string) string {
	if text, err := url.QueryUnescape(s); err == nil {
		return text
	}
	return s
}

// header returns what a tape keeps of a response's headers or trailers.
func (n *names) header(h http.Header) http.Header {
	kept := make(http.Header)
	for name, values := range h {
		if isCredential(name) || name == "Connection" || strings.HasPrefix(name, http.TrailerPrefix) {
			continue
		}
		for _, value := range values {
			if name == "Location" {
				kept.Add(name, n.url(value))
			} else {
				kept.Add(name, n.hide(value))
			}
		}
	}
	return kept
}
