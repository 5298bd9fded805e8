package tape

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

// describe returns the tape's form of a request, less its body.
func describe(r *http.Request, origin string, n *names) *request {
	target := r.URL.RequestURI()
	if !strings.HasPrefix(target, "/") { // OPTIONS *
		target = "/" + target
	}
	q := &request{Method: r.Method, URL: n.url(origin + target), Header: make(http.Header)}
	for _, name := range requestHeaders {
		for _, value := range r.Header[name] {
			q.Header.Add(name, strings.ToValidUTF8(n.hide(value), "\ufffd"))
		}
	}
	if !isText([]byte(q.URL)) { // JSON would change it
		base, query, _ := strings.Cut(q.URL, "?")
		q.URL = base + "?" + escapeHigh(query)
	}
	return q
}

func escapeHigh(s string) string {
	var b strings.Builder
	for _, c := range []byte(s) {
		if c >= 0x80 {
			fmt.Fprintf(&b, "%%%02X", c)
		} else {
			b.WriteByte(c)
		}
	}
	return b.String()
}

// String names a request in a message. A query may hold a credential, so it is left out.
func (q *request) String() string {
	base, _, _ := strings.Cut(q.URL, "?")
	return q.Method + " " + shorten(base)
}

func shorten(s string) string {
	const most = 200
	if len(s) > most {
		return s[:most] + "..."
	}
	return s
}

// setBody takes the body with its coding undone, or as it is if that cannot be done.
func (q *request) setBody(body *spool, coding string, n *names) error {
	if body.size == 0 {
		return nil
	}
	if decoded, err := decode(body.reader(), strings.ToLower(strings.TrimSpace(coding))); err == nil {
		defer decoded.Close()
		if q.readBody(decoded, n) == nil {
			return nil
		}
	}
	return q.readBody(body.reader(), n)
}

func (q *request) readBody(src io.Reader, n *names) error {
	var inline []byte
	digest, size := sha256.New(), 0
	err := n.chunks(src, nil, func(chunk []byte) error {
		if size += len(chunk); size > 2*MaxBody {
			return errors.New("the request's body is too long")
		} else if size <= maxInline {
			inline = append(inline, chunk...)
		}
		_, err := digest.Write(chunk)
		return err
	})
	switch {
	case err != nil:
	case size > maxInline:
		q.SHA256 = hex.EncodeToString(digest.Sum(nil))
	case isText(inline):
		q.Text = string(inline)
	default:
		q.Base64 = inline
	}
	return err
}

func decode(src io.Reader, coding string) (io.ReadCloser, error) {
	switch coding {
	case "gzip", "x-gzip":
		return gzip.NewReader(src)
	case "deflate": // zlib, or from some clients bare DEFLATE
		var start [2]byte
		_, err := io.ReadFull(src, start[:])
		if src = io.MultiReader(bytes.NewReader(start[:]), src); start[0]&15 == 8 && (int(start[0])<<8|int(start[1]))%31 == 0 {
			return zlib.NewReader(src)
		}
		return flate.NewReader(src), err
	case "br":
		return io.NopCloser(brotli.NewReader(src)), nil
	case "zstd":
		decoder, err := zstd.NewReader(src, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8<<20))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return nil, errors.ErrUnsupported
}

type digest = [sha256.Size]byte

// address is all that must be equal for a request to match, but for its body.
type address struct {
	method, origin, path string
	query, byteRange     digest
}

func (q *request) address() (address, error) {
	scheme, rest, _ := strings.Cut(q.URL, "://")
	rest, query, _ := strings.Cut(rest, "?")
	authority, path, _ := strings.Cut(rest, "/")
	port := map[string]string{"http": "80", "https": "443"}[scheme]
	u, err := url.Parse("//" + authority)
	if err != nil || port == "" || u.Hostname() == "" || u.User != nil {
		return address{}, fmt.Errorf("the url %q is not like https://host/path", shorten(q.URL))
	}
	if len(q.URL) > maxURL {
		return address{}, fmt.Errorf("the url is longer than %d KiB", maxURL>>10)
	}
	if u.Port() != "" {
		port = u.Port()
	}
	// Parameters may come in any order, but those of one name keep theirs.
	var params [][2]string
	for param := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(param, "="); param != "" {
			params = append(params, [2]string{unescape(name), unescape(value)})
		}
	}
	slices.SortStableFunc(params, func(a, b [2]string) int { return strings.Compare(a[0], b[0]) })
	return address{
		method: strings.ToUpper(q.Method), origin: scheme + "://" + net.JoinHostPort(strings.ToLower(u.Hostname()), port), path: "/" + path,
		query: sha256.Sum256(fmt.Appendf(nil, "%q", params)), byteRange: sha256.Sum256([]byte(q.Header.Get("Range"))),
	}, nil
}

// bodyDigest is the same for bodies that mean the same.
func (q *request) bodyDigest() digest {
	if q.SHA256 != "" {
		sum, _ := hex.DecodeString(q.SHA256) // checked when the tape is opened
		return digest(sum)
	}
	body := q.Base64
	if q.Text != "" {
		body = []byte(q.Text)
	}
	if kind, params, _ := mime.ParseMediaType(q.Header.Get("Content-Type")); strings.HasPrefix(kind, "multipart/") && params["boundary"] != "" {
		body = bytes.ReplaceAll(body, []byte("--"+params["boundary"]), []byte("--"))
	} else if q.Text != "" && json.Valid(body) {
		return jsonDigest(body)
	}
	return sha256.Sum256(body)
}

// jsonDigest hashes valid JSON so that spacing, escapes and the order of keys do not count.
// It builds no tree, which could take many times the memory of the text.
func jsonDigest(body []byte) digest {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	return nextDigest(decoder)
}

// nextDigest recurses no deeper than json.Valid allows.
func nextDigest(decoder *json.Decoder) digest {
	token, _ := decoder.Token() // the text is valid
	sum := sha256.New()
	fmt.Fprintf(sum, "%T %v\x00", token, token)
	if token == json.Delim('[') || token == json.Delim('{') {
		var members []digest
		for decoder.More() {
			if first := nextDigest(decoder); token == json.Delim('[') {
				sum.Write(first[:])
			} else {
				value := nextDigest(decoder)
				members = append(members, sha256.Sum256(append(first[:], value[:]...)))
			}
		}
		_, _ = decoder.Token() // the closing bracket
		slices.SortFunc(members, func(a, b digest) int { return bytes.Compare(a[:], b[:]) })
		for _, member := range members {
			sum.Write(member[:])
		}
	}
	return digest(sum.Sum(nil))
}

// variant sums up the headers that choose among the answers to one request.
func (q *request) variant() digest {
	var values []string
	for _, name := range requestHeaders {
		if name != "Content-Type" {
			values = append(values, strings.Join(q.Header[name], ", "))
		}
	}
	return sha256.Sum256(fmt.Appendf(nil, "%q", values))
}

func (q *request) isConditional() bool {
	return q.Header.Get("If-None-Match") != "" || q.Header.Get("If-Modified-Since") != ""
}
