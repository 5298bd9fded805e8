package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"

	"github.com/zariba-sandbox/zariba/internal/gateway/oauth"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/secrets"
)

// asksForTokens reports whether a login's credentials may go into the request.
func (x *exchange) asksForTokens() bool {
	if !x.scope.Entrusted() || !x.flow.secure || x.r.Method != http.MethodPost || x.body == nil || x.isTunnel() {
		return false
	}
	return x.scope.IsTokenURL(x.flow.Target.Port, x.pathAndQuery())
}

// trade reads the whole body of a token request, and puts the credentials into out.
func (x *exchange) trade(out *http.Request) (*secrets.Trade, error) {
	body, err := io.ReadAll(io.LimitReader(x.body, oauth.MaxRequest+1))
	if err != nil || len(body) > oauth.MaxRequest {
		return nil, fmt.Errorf("the body of a token request broke off, or has more than %d bytes", oauth.MaxRequest)
	}
	trade, err := x.scope.Trade(x.r.Context(), x.flow.Target.Port, x.pathAndQuery(), out.Header, body)
	if err != nil {
		return nil, err
	}
	x.body.trade, x.masker = trade, x.masker.With(trade.Masks...)
	delete(out.Header, "Expect") // the client has had its 100
	out.ContentLength, out.Trailer = int64(len(trade.Body)), nil
	// With this the transport can take another connection, if nothing went out on a stale one.
	out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(trade.Body)), nil }
	out.Body, err = out.GetBody()
	return trade, err
}

// takeTokens turns the tokens in a response of a login's token host into placeholders.
// It returns the codings that are left to undo.
func (x *exchange) takeTokens(resp *http.Response, codings []string) ([]string, *refusal) {
	watch := x.scope.Watch(x.target.path)
	switch {
	case watch == secrets.Unwatched, x.flow.proxy.config.Replay != nil: // a tape holds placeholders already
		return codings, nil
	case watch == secrets.TokenPath:
	case oauth.MediaType(resp.Header.Get("Content-Type")) == "", resp.ContentLength > oauth.MaxReply,
		watch == secrets.APIPath && x.r.Method == http.MethodGet && resp.ContentLength < 0: // it may be a feed, which must not wait
		return codings, nil
	}
	var trade *secrets.Trade
	if x.body != nil {
		trade = x.body.trade
	}
	withheld := func(why string) *refusal {
		return &refusal{http.StatusBadGateway, record.RuleSecret, "the reply may hold tokens that cannot be made placeholders: " + why}
	}
	src, done, err := x.decoded(resp, codings)
	if err != nil {
		return nil, withheld("it cannot be decoded")
	}
	rest := &readBody{finish: sync.OnceFunc(done), upstream: resp.Body}
	resp.Body = rest
	body, err := io.ReadAll(io.LimitReader(src, oauth.MaxReply+1))
	if err != nil {
		rest.finish()
		return nil, withheld("it broke off, or cannot be decoded")
	}
	edited, whole := body, len(body) <= oauth.MaxReply
	if whole && len(body) > 0 {
		edited, err = x.scope.Absorb(trade, x.target.path, resp.StatusCode, body)
	}
	// An error page, or another path's answer, need not be a token reply at all.
	strict := watch == secrets.TokenPath && resp.StatusCode/100 == 2
	switch {
	case strict && !whole:
		err = fmt.Errorf("it has more than %d bytes", oauth.MaxReply)
	case !strict && errors.Is(err, secrets.ErrUnreadable):
		edited, err = body, nil
	}
	if whole || err != nil {
		rest.finish()
	}
	if err != nil {
		return nil, withheld(err.Error())
	}
	if len(codings) > 0 || !bytes.Equal(edited, body) {
		dropBodyHeaders(resp.Header)
		if resp.ContentLength = -1; whole {
			resp.ContentLength = int64(len(edited))
			resp.Header.Set("Content-Length", strconv.Itoa(len(edited)))
		}
	}
	if rest.Reader = bytes.NewReader(edited); !whole {
		rest.Reader = io.MultiReader(rest.Reader, src)
	}
	return nil, nil
}

func (x *exchange) pathAndQuery() string {
	if x.target.hasQuery {
		return x.target.path + "?" + x.target.query
	}
	return x.target.path
}

// readBody stands in for a response's body that has been read, wholly or in part.
type readBody struct {
	io.Reader
	finish   func() // releases the decoders
	upstream io.Closer
}

func (b *readBody) Close() error {
	b.finish()
	return b.upstream.Close()
}
