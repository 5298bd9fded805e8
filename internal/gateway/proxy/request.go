package proxy

import (
	"cmp"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
)

// outgoing returns the request to send upstream. It may hold real secrets.
func (x *exchange) outgoing() (*http.Request, error) {
	r := x.r
	header := r.Header.Clone()
	dropHopByHop(header)
	delete(header, "Host")
	if slices.Contains(tokens(r.Header, "Te"), "trailers") {
		header.Set("Te", "trailers")
	}
	if header["User-Agent"] == nil {
		header["User-Agent"] = nil // or net/http adds its own
	}
	if x.scope.Entrusted() {
		askScannable(header)
	}
	target := x.target
	var uses []secrets.Use
	if x.flow.secure { // then the request goes over verified TLS or not at all
		swapped, err := x.scope.Swap(r.Context(), header, target.query)
		if err != nil {
			return nil, err
		}
		target.query, uses, x.masker = swapped.Query, swapped.Uses, swapped.Masker
	}
	authority := cmp.Or(r.Host, x.endpoint())
	out := &http.Request{
		Method:        r.Method,
		URL:           target.url(x.scheme(), x.endpoint(), authority),
		Host:          authority,
		ProtoMajor:    r.ProtoMajor,
		Header:        header,
		Body:          http.NoBody,
		ContentLength: r.ContentLength,
		Trailer:       r.Trailer, // filled in when the body ends
	}
	if x.body != nil {
		out.Body = x.body
		out.Close = mayGoUnread(r.Method)
		// The answer may begin before the body ends. HTTP/2 needs no leave for that.
		if err := http.NewResponseController(x.w).EnableFullDuplex(); err != nil {
			return nil, err
		}
	} else if header["Content-Length"] != nil {
		out.TransferEncoding = []string{"identity"} // keeps "Content-Length: 0"
	}
	ctx := r.Context()
	if x.asksForTokens() {
		trade, err := x.trade(out)
		if err != nil {
			return nil, err
		}
		ctx, uses = trade.Context, append(uses, trade.Uses...)
	}
	return out.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) {
			x.mu.Lock()
			x.upstream = info.Conn.RemoteAddr().String()
			x.mu.Unlock()
			// The server is verified and nothing is written yet. If one of these
			// events is lost, the gate lets nothing be written.
			x.recordUses(uses)
			uses = nil // a stale connection makes the transport try another
		},
		Got1xxResponse: x.relayInterim,
	})), nil
}

// mayGoUnread reports whether servers tend to ignore a body with this method. On a
// connection that is used again, they would take it for the start of the next request.
func mayGoUnread(method string) bool {
	return method != http.MethodPost && method != http.MethodPut && method != http.MethodPatch && method != http.MethodConnect
}

func (x *exchange) recordUses(uses []secrets.Use) {
	f := x.flow
	for _, use := range uses {
		f.proxy.config.Recorder.Record(&event.Event{
			Kind: event.SecretUse, Verdict: event.Allow, Rule: x.verdict.Rule, Process: f.Process,
			Reason: "the policy lets " + f.Target.Host + " receive " + use.Name,
			Secret: &event.Secret{Conn: f.Net.Conn, Request: x.id, Name: use.Name, Host: f.Target.Host, Where: use.Where},
		})
	}
}

// relayInterim passes on a 1xx response. net/http sends 100 by itself, when the body is first read.
func (x *exchange) relayInterim(status int, fields textproto.MIMEHeader) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.settled || status <= http.StatusSwitchingProtocols || !x.r.ProtoAtLeast(1, 1) {
		return nil
	}
	header := x.w.Header()
	copyMasked(header, http.Header(fields), "", x.masker)
	x.w.WriteHeader(status)
	clear(header)
	return nil
}
