// Package intent works out what a request means: the refs that a git push changes, the
// GraphQL operations that it runs, and its JSON body. Where a server might read the request
// otherwise than this package does, it says that the request is unread.
package intent

import (
	"bytes"
	"cmp"
	"fmt"
	"mime"
	"net/http"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxBodyBytes bounds a body that is read whole, once its coding is undone.
const maxBodyBytes = 4 << 20

// Request is one HTTP request, as it was sent.
type Request struct {
	Path, Query string
	Header      http.Header
	Length      int64 // of the body: 0 if there is none, negative if it is not known
	Upgrade     bool
	// Content returns up to limit bytes from the start of the body, with its coding
	// undone, and whether that is all of it. It may be called again for more.
	Content func(limit int) (content []byte, whole bool, err error)
	// Reserve, if it is set, is asked for the memory that a parsed body will take.
	Reserve func(bytes int) error
}

// Intent is what a request means.
type Intent struct {
	Push *Push
	// GraphQL is empty, rather than nil, if the request may hold operations that were not read.
	GraphQL *event.GraphQL
	Body    any // as encoding/json decodes it, with json.Number
	// Unread says what keeps Body or GraphQL from being known.
	Unread string
}

// Read with thorough unset looks only at what calls itself a push or GraphQL, and leaves
// the body of any other request alone. It fails only for a push that it cannot read.
func Read(r Request, thorough bool) (in Intent, err error) {
	if r.Length != 0 && isPush(r) {
		if in.Push, err = readPush(r); err != nil {
			return in, err
		}
	}
	if !thorough && !containsFold(r.Path, "graphql") {
		return in, nil
	}
	g := graphQL{named: namesGraphQL(r), reserve: r.Reserve}
	if !thorough && (!g.named || r.Length < 0) {
		return in, nil
	}
	g.readForm(r.Query)
	if r.Upgrade && g.named {
		g.unread = "GraphQL on a WebSocket is not read"
	}
	if r.Length != 0 && (in.Push == nil || len(r.Header["Content-Type"]) > 1) {
		in.Body, in.Unread = readBody(r, &g)
	}
	in.GraphQL, in.Unread = g.result(), cmp.Or(g.unread, in.Unread)
	return in, nil
}

// readBody returns the body if it is JSON, or else why a rule about JSON cannot rule it out.
// It returns neither for a file or the like. What it finds of GraphQL goes to g.
func readBody(r Request, g *graphQL) (body any, unread string) {
	media, err := mediaType(r.Header)
	if err != nil {
		return nil, g.miss(err.Error())
	}
	isForm := media == "application/x-www-form-urlencoded"
	if !isForm && !g.named && r.Header["Content-Encoding"] == nil && !isJSONType(media) {
		if unread, settled := glance(r, media); settled {
			return nil, unread
		}
	}
	content, err := readWhole(r)
	if err != nil {
		return nil, g.miss(err.Error())
	}
	// Rack takes a body with no type for a form.
	isForm = (isForm || media == "") && bytes.ContainsAny(content, "=")
	switch looksJSON := mayBeJSON(content); {
	case len(content) == 0:
		return nil, ""
	case media == "application/graphql":
		g.readDocument(string(content))
		return nil, "the body is GraphQL, not JSON"
	case isForm && looksJSON:
		return nil, g.miss("the body could be read as JSON or as a form, and its Content-Type does not say JSON")
	case isForm:
		g.readForm(string(content))
		g.expect()
		return nil, "the body is a form, not JSON"
	case !looksJSON && !isJSONType(media) && !g.named:
		return nil, unreadType(media)
	case strings.HasPrefix(media, "multipart/"):
		return nil, g.miss(unreadType(media))
	}
	if r.Reserve != nil {
		if err := r.Reserve(parsedSize(content)); err != nil {
			return nil, g.miss(err.Error())
		}
	}
	if body, err = ParseJSON(content); err != nil {
		return nil, g.miss("the body " + err.Error())
	}
	g.readJSON(body)
	return body, ""
}

// glance settles a body by its first byte if it can, so that uploads and streams are not held up.
func glance(r Request, media string) (unread string, settled bool) {
	if r.Length < 0 && hasPrefix(media, "application/grpc", "application/connect+", "application/x-ndjson", "application/jsonl", "application/json-seq") {
		return unreadType(media), true // the client may send nothing until the server has spoken
	}
	first, _, err := r.Content(1)
	if err != nil || len(first) == 0 || mayBeJSON(first) || first[0] <= ' ' || first[0] >= 0xef {
		start, _, err := r.Content(512)
		if err != nil || mayBeJSON(start) || len(bytes.TrimLeftFunc(start, isBlank)) == 0 {
			return "", false
		}
	}
	// Only the whole of a body with no type can tell whether it is a form.
	return unreadType(media), media != "" || r.Length < 0 || r.Length > maxBodyBytes
}

func readWhole(r Request) ([]byte, error) {
	tooLarge := fmt.Errorf("the body is larger than %d MiB", maxBodyBytes>>20)
	if r.Length > maxBodyBytes {
		return nil, tooLarge
	}
	content, whole, err := readStart(r, maxBodyBytes)
	if err == nil && !whole {
		err = tooLarge
	}
	return content, err
}

func readStart(r Request, limit int) (content []byte, whole bool, err error) {
	// The other codings have no signature, so the same bytes could mean
	// something else to a server that ignores the header.
	codings := r.Header["Content-Encoding"]
	if len(codings) > 1 || len(codings) == 1 && !slices.Contains([]string{"", "identity", "gzip", "x-gzip", "zstd"}, strings.ToLower(codings[0])) {
		return nil, false, fmt.Errorf("the body's Content-Encoding, %.40q, is neither gzip nor zstd", strings.Join(codings, ", "))
	}
	return r.Content(limit)
}

func mediaType(header http.Header) (string, error) {
	values := header["Content-Type"]
	if len(values) == 0 || len(values) == 1 && values[0] == "" {
		return "", nil
	}
	media, params, err := mime.ParseMediaType(values[0])
	if err != nil || len(values) > 1 {
		return "", fmt.Errorf("the Content-Type, %.80q, is malformed", strings.Join(values, ", "))
	}
	if charset := strings.ToLower(params["charset"]); !slices.Contains([]string{"", "utf-8", "utf8", "us-ascii", "iso-8859-1"}, charset) {
		return "", fmt.Errorf("the body's charset, %.40q, is not UTF-8", charset)
	}
	return media, nil
}

func isJSONType(media string) bool {
	return strings.HasSuffix(media, "/json") || strings.HasSuffix(media, "+json") || strings.HasPrefix(media, "application/x-amz-json")
}

// unreadType returns "" for the types of plain files. In any other, such as XML, a server
// may take the same parameters that it takes in JSON.
func unreadType(media string) string {
	if media == "" || hasPrefix(media, "application/octet-stream", "application/x-git-", "text/plain", "image/", "audio/", "video/",
		"application/zip", "application/gzip", "application/x-gzip", "application/x-tar", "application/pdf") {
		return ""
	}
	return fmt.Sprintf("the body is %.80s, not JSON", media)
}

// mayBeJSON reports whether a lenient parser could find an object or array in a body that starts so:
// it may skip a byte-order mark, comments, control characters and the NULs of UTF-16.
func mayBeJSON(start []byte) bool {
	start = bytes.TrimLeftFunc(start, isBlank)
	return hasPrefix(string(start[:min(len(start), 4)]), "{", "[", "/", "#", ")", "\xef\xbb\xbf", "\xff\xfe", "\xfe\xff")
}

func isBlank(r rune) bool { return r <= ' ' }

func hasPrefix(s string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(s, p) })
}

// containsFold takes a word in lower case. It does not allocate, since every request meets it.
func containsFold(s, word string) bool {
	for i := range len(s) - len(word) + 1 {
		if s[i]|0x20 == word[0] && strings.EqualFold(s[i:i+len(word)], word) {
			return true
		}
	}
	return false
}

// endsIn reports whether any way to read a path has a last segment, in lower case, that matches.
func endsIn(path string, match func(segment string) bool) bool {
	return slices.ContainsFunc(append(policy.PathReadings(path), path), func(p string) bool {
		p = strings.TrimRight(p, "/")
		return match(strings.ToLower(p[strings.LastIndexByte(p, '/')+1:]))
	})
}
