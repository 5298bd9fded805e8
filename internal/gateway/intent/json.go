package intent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// Limits on a JSON text.
const (
	maxValues      = 200_000
	maxDepth       = 128
	maxNumberBytes = 128
	maxExponent    = len("e+308") // Rego's arithmetic is exact, so it would write 1e999999999 out
)

// ParseJSON decodes what all parsers read alike. Its errors continue "the body ...".
func ParseJSON(text []byte) (any, error) {
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	if !utf8.Valid(text) || !json.Valid(text) {
		return nil, errors.New("is not valid JSON in UTF-8")
	}
	p := jsonParser{Decoder: json.NewDecoder(bytes.NewReader(text))}
	p.UseNumber()
	return p.value(0)
}

// parsedSize estimates from above what ParseJSON keeps, which can be a hundred times the text.
func parsedSize(text []byte) int {
	const valueBytes, objectBytes = 64, 320
	count := func(s string) int { return min(bytes.Count(text, []byte(s)), maxValues) }
	return len(text) + (count(",")+count("["))*valueBytes + count("{")*objectBytes
}

type jsonParser struct {
	*json.Decoder
	values int
}

func (p *jsonParser) value(depth int) (any, error) {
	if p.values++; p.values > maxValues || depth > maxDepth {
		return nil, fmt.Errorf("holds more than %d values, or nests more than %d deep", maxValues, maxDepth)
	}
	token, err := p.Token()
	switch token {
	case json.Delim('['):
		return p.array(depth)
	case json.Delim('{'):
		return p.object(depth)
	}
	if n, ok := token.(json.Number); ok {
		if e := strings.IndexAny(string(n), "eE"); len(n) > maxNumberBytes || e >= 0 && len(n)-e > maxExponent {
			return nil, errors.New("holds a number that is too long or too large")
		}
	}
	return token, err
}

func (p *jsonParser) array(depth int) (any, error) {
	items := []any{}
	for p.More() {
		item, err := p.value(depth + 1)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	_, err := p.Token()
	return items, err
}

func (p *jsonParser) object(depth int) (any, error) {
	object, seen := map[string]any{}, map[string]bool{}
	for p.More() {
		token, err := p.Token()
		if err != nil {
			return nil, err
		}
		// Parsers differ on which of two keys wins, and some ignore letter case.
		key, _ := token.(string)
		if seen[fold(key)] {
			return nil, fmt.Errorf("has the key %.40q twice in one object, letter case aside", key)
		}
		seen[fold(key)] = true
		if object[key], err = p.value(depth + 1); err != nil {
			return nil, err
		}
	}
	_, err := p.Token()
	return object, err
}

func fold(s string) string { return strings.ToLower(strings.ToUpper(s)) }
