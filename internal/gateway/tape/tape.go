// Package tape records a sandbox's HTTP exchanges in a file, and answers from it.
//
// It works on the sandbox's side of the proxy, so it meets placeholders and never a real
// value. docs/replay.md describes the file.
package tape

import (
	"bytes"
	"encoding/json"
	"net/http"
	"unicode/utf8"
)

const version = 1

// Limits, in bytes unless they count things.
const (
	MaxBody      = 1 << 30 // one request or response
	MaxTape      = 8 << 30
	MaxExchanges = 100_000

	maxSpooled    = 2 << 30  // all bodies in flight
	maxInline     = 8 << 20  // a longer request body is kept as its digest
	maxLine       = 64 << 20 // holds the longest inline body, escaped
	maxChunk      = 48 << 10
	maxBoundaries = 1 << 16 // of one response; later chunks are joined
	maxURL        = 64 << 10
)

// Options is what a Recorder or a Player needs. Its functions are called concurrently.
type Options struct {
	// Placeholders maps the name of each secret to what the sandbox holds for it now.
	Placeholders func() map[string]string
	// OnLoss reports an exchange that a Recorder does not save.
	OnLoss func(reason string)
	// TempDir is where long bodies wait, in files without a name. Empty means os.TempDir.
	TempDir string
}

func (o *Options) placeholders() map[string]string {
	if o.Placeholders == nil {
		return nil
	}
	return o.Placeholders()
}

// line is one line of a tape, with one field set. An exchange is a request, a response,
// any number of chunks (Text or Base64) and an end.
type line struct {
	Version  *int      `json:"zariba_tape,omitempty"`
	Request  *request  `json:"request,omitempty"`
	Response *response `json:"response,omitempty"`
	Text     *string   `json:"text,omitempty"`
	Base64   *[]byte   `json:"base64,omitempty"`
	End      *end      `json:"end,omitempty"`
}

type request struct {
	Method string      `json:"method"`
	URL    string      `json:"url"`
	Header http.Header `json:"header,omitempty"`
	// At most one of these gives the body, which is free of any Content-Encoding.
	Text    string `json:"text,omitempty"`
	Base64  []byte `json:"base64,omitempty"`
	SHA256  string `json:"sha256,omitempty"`
	AnyBody bool   `json:"any_body,omitempty"`
}

type response struct {
	Status int         `json:"status"`
	Header http.Header `json:"header,omitempty"`
}

type end struct {
	Trailer http.Header `json:"trailer,omitempty"`
	Broken  bool        `json:"broken,omitempty"` // the body broke off
}

// isText reports whether b survives as a JSON string that people can read.
func isText(b []byte) bool { return utf8.Valid(b) && bytes.IndexByte(b, 0) < 0 }

func chunkLine(b []byte) line {
	if isText(b) {
		return line{Text: new(string(b))}
	}
	return line{Base64: &b}
}

func (l *line) chunk() []byte {
	if l.Text != nil {
		return []byte(*l.Text)
	}
	return *l.Base64
}

func (l line) encode() []byte {
	var b bytes.Buffer
	encoder := json.NewEncoder(&b)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(l) // it has only strings and numbers
	return b.Bytes()
}
