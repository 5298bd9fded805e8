// Package websocket checks the handshake and the frames of a WebSocket (RFC 6455) that
// passes through the proxy, and filters what the server says.
package websocket

import (
	"crypto/sha1" //nolint:gosec // the protocol's checksum, which protects no secret
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
)

// ExtensionsHeader offers and accepts extensions, such as compression.
const ExtensionsHeader = "Sec-Websocket-Extensions"

// CheckRequest says why a request is not an opening handshake.
func CheckRequest(method string, header http.Header) error {
	keys := header["Sec-Websocket-Key"]
	switch {
	case method != http.MethodGet:
		return errors.New("a WebSocket handshake must be a GET")
	case !slices.Equal(header["Sec-Websocket-Version"], []string{"13"}):
		return errors.New("a WebSocket handshake must ask for version 13")
	case len(keys) != 1 || keys[0] == "":
		return errors.New("a WebSocket handshake must have one Sec-WebSocket-Key")
	}
	return nil
}

// Accept returns the Sec-WebSocket-Accept that answers key.
func Accept(key string) string {
	sum := sha1.Sum([]byte(key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11")) //nolint:gosec // as above
	return base64.StdEncoding.EncodeToString(sum[:])
}

// CheckResponse says why a 101 does not complete the handshake.
func CheckResponse(request, response http.Header) error {
	switch {
	case !slices.Equal(response["Sec-Websocket-Accept"], []string{Accept(request.Get("Sec-Websocket-Key"))}):
		return errors.New("the server's Sec-WebSocket-Accept does not answer the key")
	case request[ExtensionsHeader] == nil && slices.ContainsFunc(response[ExtensionsHeader], func(v string) bool { return v != "" }):
		return errors.New("the server chose a WebSocket extension that it was not offered")
	}
	return nil
}
