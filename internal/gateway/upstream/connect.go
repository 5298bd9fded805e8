package upstream

import (
	"bufio"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
)

// sendConnect passes on the guest's CONNECT over a connection of its own, which net/http
// would not hand over afterwards. Req.Host names where the tunnel is to lead.
func (c *Client) sendConnect(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	stream, err := c.connect(ctx, req.URL.Host, req.URL.Scheme == "https", []string{"http/1.1"})
	if err != nil {
		return nil, err
	}
	if trace := httptrace.ContextClientTrace(ctx); trace != nil && trace.GotConn != nil {
		trace.GotConn(httptrace.GotConnInfo{Conn: stream})
	}
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })() // to end the wait
	head := *req
	head.Body, head.ContentLength, head.TransferEncoding = nil, 0, nil
	limited := &io.LimitedReader{R: stream, N: MaxHeaderBytes}
	buffered := bufio.NewReader(limited)
	var resp *http.Response
	if err = head.Write(stream); err == nil {
		resp, err = http.ReadResponse(buffered, req)
	}
	if err != nil {
		_ = stream.Close() // the exchange's error says more
		return nil, err
	}
	limited.N = math.MaxInt64
	if resp.StatusCode/100 == 2 {
		resp.Body = &tunnelBody{buffered, stream}
	} else {
		resp.Body = struct {
			io.Reader
			io.Closer
		}{resp.Body, stream}
	}
	return resp, nil
}

// tunnelBody is both directions of a tunnel.
type tunnelBody struct {
	io.Reader
	stream net.Conn
}

func (t *tunnelBody) Write(p []byte) (int, error) { return t.stream.Write(p) }

func (t *tunnelBody) Close() error { return t.stream.Close() }

// CloseWrite ends the sending half.
func (t *tunnelBody) CloseWrite() error {
	if half, ok := t.stream.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
