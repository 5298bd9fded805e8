package proxy

import (
	"encoding/base64"
	"io"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/leak"
)

// maxSightings bounds the secret.seen events of one request, for each class.
const maxSightings = 8

// sightings is what has been found in one request. Its head and its body are never scanned at once.
type sightings struct {
	body leak.Stream
	seen []event.Secret
}

// scanHead logs the credentials in the request's path, query and header, whatever its verdict.
func (x *exchange) scanHead() {
	x.scanText(unescaped(x.target.path), "path")
	x.scanText(unescaped(x.target.query), "query")
	for name, values := range x.r.Header {
		for _, value := range values {
			if scheme, encoded, _ := strings.Cut(value, " "); strings.EqualFold(scheme, "Basic") {
				if decoded, err := base64.RawStdEncoding.DecodeString(strings.Trim(encoded, " =")); err == nil {
					x.scanText(string(decoded), "basic")
				}
			}
			x.scanText(value, name)
		}
	}
}

func unescaped(text string) string {
	if decoded, err := url.PathUnescape(text); err == nil {
		return decoded
	}
	return text
}

func (x *exchange) scanText(text, where string) {
	if len(text) < leak.Shortest {
		return
	}
	x.flow.proxy.config.Leaks.Scan([]byte(text), func(m leak.Match) { x.sight(m, where) })
	for _, name := range x.scope.Foreign(text) {
		x.sight(leak.Match{Class: event.ClassPlaceholder, Name: name}, where)
	}
}

// scanBody takes the next part of the body, and returns how much of its end may be the start of a credential.
func (x *exchange) scanBody(part []byte, last bool) (undecided int) {
	return x.flow.proxy.config.Leaks.Next(&x.sightings.body, part, last, x.sightInBody)
}

func (x *exchange) scanDecoded(content []byte) {
	x.flow.proxy.config.Leaks.Scan(content, x.sightInBody)
}

func (x *exchange) sightInBody(m leak.Match) { x.sight(m, "body") }

func (x *exchange) sight(m leak.Match, where string) {
	f, alike := x.flow, 0
	secret := event.Secret{Conn: f.Net.Conn, Request: x.id, Host: f.Target.Host, Class: m.Class, Name: m.Name, Where: where}
	for _, earlier := range x.sightings.seen {
		if earlier.Class == m.Class {
			alike++
		}
	}
	if alike < maxSightings && !slices.Contains(x.sightings.seen, secret) {
		x.sightings.seen = append(x.sightings.seen, secret)
		f.proxy.config.Recorder.Record(&event.Event{Kind: event.SecretSeen, Process: f.Process, Secret: &secret})
	}
}

// refusedBodyWait is how long a refusal waits for the start of a body that did not come with its head.
const refusedBodyWait = 50 * time.Millisecond

// scanRefused looks at the start of a refused request's body: to try is to show intent.
func (x *exchange) scanRefused() {
	size := int(min(x.r.ContentLength, contentStep))
	switch {
	case x.body == nil || x.r.Header["Expect"] != nil || x.isTunnel():
	case x.http1 != nil && size > 0 && x.http1.Buffered() >= size:
		x.scanBody(x.http1.Unread(size), true)
	case size > 0 && x.control.SetReadDeadline(time.Now().Add(refusedBodyWait)) == nil:
		start := make([]byte, size)
		n, _ := io.ReadFull(x.body.src, start) // what has come will do
		x.scanBody(start[:n], true)
	}
}
