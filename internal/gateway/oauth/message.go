// Package oauth reads and edits the messages of an OAuth 2.0 token endpoint. It holds
// no state. Its errors never quote a message.
package oauth

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/url"
	"regexp"
	"strings"
	"unicode"
)

// Limits on a message.
const (
	MaxRequest = 64 << 10  // bytes
	MaxReply   = 256 << 10 // bytes, once decoded

	maxDepth = 32
)

// The media types of a message.
const (
	Form = "application/x-www-form-urlencoded"
	JSON = "application/json"
)

var (
	errNotForm = errors.New("it is not a form")
	errNotJSON = errors.New("it is not a JSON object")
)

// Field is a name and its value, both decoded.
type Field struct {
	Name, Value string
	Nested      bool // it is not a member of the outermost object
	Text        bool // Value is a string; otherwise a number, true, false, null, { or [

	start, end int // of the value, in the body
}

// Message is a form or a JSON object.
type Message struct {
	Fields []Field

	body []byte
	json bool
}

// MediaType returns Form or JSON for a Content-Type that means one of them in UTF-8, or else "".
func MediaType(contentType string) string {
	kind, params, err := mime.ParseMediaType(contentType)
	switch charset := strings.ToLower(params["charset"]); {
	case err != nil, charset != "" && charset != "utf-8" && charset != "us-ascii" && charset != "iso-8859-1":
		return ""
	case kind == Form:
		return Form
	case kind == JSON || strings.HasSuffix(kind, "+json"):
		return JSON
	}
	return ""
}

// ParseRequest reads a body as its Content-Type says, and only so.
func ParseRequest(contentType string, body []byte) (*Message, error) {
	switch MediaType(contentType) {
	case Form:
		return parseForm(body)
	case JSON:
		return parseJSON(body)
	}
	return nil, errors.New("it is neither a form nor JSON")
}

// Almost any text parses as a form, so a reply must look like nothing else.
var strictForm = regexp.MustCompile(`^[\w.-]+=[\w.~%+/:,=*@-]*(&[\w.-]+=[\w.~%+/:,=*@-]*)*$`)

// ParseReply reads a body by its looks, since servers label their replies loosely.
func ParseReply(body []byte) (*Message, error) {
	body = bytes.TrimPrefix(body, []byte("\ufeff"))
	if trimmed := bytes.TrimSpace(body); strictForm.Match(trimmed) {
		return parseForm(trimmed)
	}
	m, err := parseJSON(body)
	if err != nil {
		return nil, errors.New("it is neither a form nor a JSON object")
	}
	return m, nil
}

func parseForm(body []byte) (*Message, error) {
	m, start := &Message{body: body}, 0
	for pair := range strings.SplitSeq(string(body), "&") {
		rawName, rawValue, _ := strings.Cut(pair, "=")
		name, nameErr := url.QueryUnescape(rawName)
		value, valueErr := url.QueryUnescape(rawValue)
		if nameErr != nil || valueErr != nil || strings.Contains(pair, ";") { // some servers split there too
			return nil, errNotForm
		}
		end := start + len(pair)
		if strings.Contains(pair, "=") {
			m.Fields = append(m.Fields, Field{Name: name, Value: value, Text: true, start: end - len(rawValue), end: end})
		}
		start = end + 1
	}
	return m, nil
}

func parseJSON(body []byte) (*Message, error) {
	m, d := &Message{body: body, json: true}, json.NewDecoder(bytes.NewReader(body))
	d.UseNumber()
	if first, err := d.Token(); err != nil || first != json.Delim('{') || !m.readMembers(d, true, 0) {
		return nil, errNotJSON
	}
	if _, err := d.Token(); !errors.Is(err, io.EOF) {
		return nil, errNotJSON
	}
	return m, nil
}

// readMembers reads an object or an array from after its opening bracket.
func (m *Message) readMembers(d *json.Decoder, object bool, depth int) bool {
	for d.More() {
		f := Field{Nested: depth > 0}
		if object {
			name, err := d.Token()
			if err != nil {
				return false
			}
			f.Name, _ = name.(string) // the decoder takes nothing else here
		}
		f.start = int(d.InputOffset())
		token, err := d.Token()
		if err != nil {
			return false
		}
		f.end = int(d.InputOffset())
		f.start = f.end - len(bytes.TrimLeft(m.body[f.start:f.end], ":, \t\r\n"))
		if f.Value, f.Text = token.(string); !f.Text {
			f.Value = string(m.body[f.start:f.end])
		}
		if object {
			m.Fields = append(m.Fields, f)
		}
		if open, ok := token.(json.Delim); ok && (depth == maxDepth || !m.readMembers(d, open == '{', depth+1)) {
			return false
		}
	}
	_, err := d.Token()
	return err == nil
}

// Only returns the index of the outermost field with this name, or -1 unless there is
// exactly one. Servers disagree on which of two counts, on letter case and on punctuation.
func (m *Message) Only(name string) int {
	found := -1
	for i, f := range m.Fields {
		if !f.Nested && strings.EqualFold(bareName(f.Name), bareName(name)) {
			if found >= 0 || f.Name != name {
				return -1
			}
			found = i
		}
	}
	return found
}

// bareName keeps a name's letters and digits.
func bareName(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return r
		}
		return -1
	}, name)
}

// Get returns the value of the field that Only finds, or "".
func (m *Message) Get(name string) string {
	if i := m.Only(name); i >= 0 {
		return m.Fields[i].Value
	}
	return ""
}

// With returns the body with other values for some text fields, by index. All else stays as it was.
func (m *Message) With(values map[int]string) []byte {
	var out []byte
	done := 0
	for i, f := range m.Fields {
		value, ok := values[i]
		if !ok {
			continue
		}
		encoded := []byte(url.QueryEscape(value))
		if m.json {
			encoded, _ = json.Marshal(value) // a string always can be
		}
		out, done = append(append(out, m.body[done:f.start]...), encoded...), f.end
	}
	return append(out, m.body[done:]...)
}

// Encode returns a request's body of a media type.
func Encode(mediaType string, fields map[string]string) []byte {
	if mediaType == JSON {
		body, _ := json.Marshal(fields) // strings always can be
		return body
	}
	form := url.Values{}
	for name, value := range fields {
		form.Set(name, value)
	}
	return []byte(form.Encode())
}
