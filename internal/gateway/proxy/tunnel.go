package proxy

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/zariba-sandbox/zariba/internal/gateway/agent"
	"github.com/zariba-sandbox/zariba/internal/gateway/proxy/websocket"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/gateway/upstream"
)

const (
	webSocket = "websocket"
	// lingerTimeout is how long a tunnel may be silent once one side has closed.
	lingerTimeout = 30 * time.Second
)

// tunnelEnd is the Body of a response that opens a tunnel.
type tunnelEnd interface {
	io.ReadWriteCloser
	CloseWrite() error
}

func (x *exchange) isTunnel() bool {
	return len(x.question.Upgrade) > 0 || x.r.Method == http.MethodConnect
}

// checkTunnel refuses a tunnel that the policy allows but the gateway cannot carry.
func (x *exchange) checkTunnel() *refusal {
	r, offers := x.r, x.question.Upgrade
	bad := func(reason string) *refusal { return &refusal{http.StatusBadRequest, record.RuleTunnel, reason} }
	switch upgrade := len(offers) > 0; {
	case !x.isTunnel():
		return nil
	case x.flow.proxy.config.Replay != nil:
		return &refusal{http.StatusBadGateway, RuleReplay, "a recording holds no tunnels"}
	case upgrade && (x.http1 == nil || r.ProtoMinor == 0 || r.Method == http.MethodConnect):
		return bad("an upgrade takes HTTP/1.1, and a method other than CONNECT")
	case upgrade && (x.body != nil || !httpguts.HeaderValuesContainsToken(r.Header["Connection"], "upgrade")):
		return bad("an upgrade takes Connection: Upgrade, and no body")
	case x.scope.Entrusted() && !slices.Equal(offers, []string{webSocket}):
		return forbidden(record.RuleSecret, "%s holds a secret, which could come back unmasked through any tunnel but a WebSocket", x.flow.Target.Host)
	case slices.ContainsFunc(offers, isWebSocket):
		if err := websocket.CheckRequest(r.Method, x.question.Header); err != nil {
			return bad(err.Error())
		}
	}
	return nil
}

func isWebSocket(protocol string) bool {
	name, _, _ := strings.Cut(protocol, "/")
	return name == webSocket
}

// dropExtensions keeps a WebSocket's messages readable, if they have to be masked or judged.
func (x *exchange) dropExtensions(header http.Header) {
	if slices.ContainsFunc(x.question.Upgrade, isWebSocket) && (x.masker != nil || agent.Find(x.flow.Target.Host, x.target.path).Socket()) {
		delete(header, websocket.ExtensionsHeader)
	}
}

// tunnel asks the server for a tunnel, and joins it to the client if the server agrees.
// Until then nothing is read from the client, so bytes that came early go nowhere.
func (x *exchange) tunnel(out *http.Request) {
	connect := x.r.Method == http.MethodConnect
	out.ProtoMajor, out.Body, out.ContentLength, out.Trailer = 1, http.NoBody, 0, nil
	if connect {
		out.Host, out.URL = x.target.path, &url.URL{Scheme: x.scheme(), Host: x.endpoint(), Opaque: x.target.path}
	} else {
		x.dropExtensions(out.Header)
		out.Header["Connection"], out.Header["Upgrade"] = []string{"Upgrade"}, []string{x.offer()}
	}
	resp := x.send(out) //nolint:bodyclose // as server, or by answer
	if resp == nil {
		return
	}
	server, open := resp.Body.(tunnelEnd)
	if !open {
		if x.http1 != nil {
			x.r.Close = true
		}
		x.answer(resp)
		return
	}
	defer func() { _ = server.Close() }() // nothing more is to be sent
	var protocol string
	if !connect || resp.StatusCode == http.StatusSwitchingProtocols {
		var err error
		if protocol, err = x.checkSwitch(out, resp); err != nil {
			x.withhold(&refusal{http.StatusBadGateway, record.RuleTunnel, err.Error()})
			return
		}
	}
	if !x.begin(resp.StatusCode) {
		return
	}
	header, upgrade := x.w.Header(), resp.Header.Get("Upgrade")
	dropHopByHop(resp.Header)
	delete(resp.Header, "Content-Length")
	copyMasked(header, resp.Header, "", x.masker)
	if !connect {
		header["Connection"], header["Upgrade"] = []string{"Upgrade"}, []string{x.masker.String(upgrade)}
	}
	if !isWebSocket(protocol) {
		x.flow.Capture.Seal() // before the client can know that the tunnel is open
	}
	x.w.WriteHeader(resp.StatusCode)
	if x.control.Flush() != nil || !x.join(server, isWebSocket(protocol), resp.Header.Get(websocket.ExtensionsHeader) != "") {
		panic(http.ErrAbortHandler)
	}
}

// offer returns the protocols that were judged, as the client spelt them.
func (x *exchange) offer() string {
	var kept []string
	for protocol := range strings.SplitSeq(strings.Join(x.r.Header["Upgrade"], ","), ",") {
		if protocol = strings.TrimSpace(protocol); slices.Contains(x.question.Upgrade, strings.ToLower(protocol)) {
			kept = append(kept, protocol)
		}
	}
	return strings.Join(kept, ", ")
}

// checkSwitch returns the protocol that a 101 switches to.
func (x *exchange) checkSwitch(out *http.Request, resp *http.Response) (string, error) {
	chosen := tokens(resp.Header, "Upgrade")
	if len(chosen) != 1 || !slices.Contains(x.question.Upgrade, chosen[0]) {
		return "", errors.New("the server switched to a protocol that was not asked for")
	}
	if isWebSocket(chosen[0]) {
		return chosen[0], websocket.CheckResponse(out.Header, resp.Header)
	}
	return chosen[0], nil
}

// join copies both ways until both sides have closed, and reports whether they did so in order.
func (x *exchange) join(server tunnelEnd, framed, extended bool) bool {
	var client *bufio.Reader
	if x.http1 != nil {
		client = x.http1.Switch()
	} else if x.body != nil {
		client = bufio.NewReader(x.body)
	} else {
		client = bufio.NewReader(http.NoBody)
	}
	toServer, toClient := &watched{x: x, dst: checked{x, server}}, &watched{x: x, dst: x.w, flush: x.control.Flush}
	up, down := make(chan error, 1), make(chan error, 1)
	var model *modelSocket
	if framed && x.agent.socket != nil {
		model = &modelSocket{x: x, socket: x.agent.socket, client: toClient}
	}
	go func() {
		var err error
		switch {
		case model != nil:
			err = model.up(toServer, client)
		case framed:
			err = websocket.Copy(toServer, client, true, extended)
		default:
			_, err = io.Copy(toServer, struct{ io.Reader }{client})
		}
		if x.blame("the sandbox", err); err == nil {
			_ = server.CloseWrite() // if the server has gone, the other direction finds out
		}
		up <- err
	}()
	go func() {
		var err error
		if model != nil {
			err = model.down(bufio.NewReader(server))
		} else {
			err = x.copyToClient(toClient, bufio.NewReader(server), framed, extended)
		}
		if x.blame("the server", err); err == nil && x.http1 != nil {
			err = x.flow.closeWrite()
		}
		down <- err
	}()

	interrupt := func() {
		_ = server.Close()                     // never fails
		_ = x.control.SetReadDeadline(longAgo) // these fail only once the client has left
		if down != nil {
			_ = x.control.SetWriteDeadline(longAgo)
		}
	}
	var linger <-chan time.Time
	ended, orderly := x.r.Context().Done(), true
	for up != nil || down != nil {
		var err error
		select {
		case err = <-up:
			if up = nil; toServer.failed.Load() { // the server has hung up, and its last words may be on their way
				err = nil
			}
		case err = <-down:
			if down = nil; x.http1 == nil { // a stream of HTTP/2 ends only with its handler
				orderly = orderly && err == nil
				interrupt()
				if up != nil {
					<-up
				}
				return orderly
			}
		case <-ended:
			// A flow also ends when both sides have closed, perhaps with bytes still to be read.
			if ended = nil; down == nil && x.cut.Load() == nil {
				select {
				case <-up:
					return orderly
				case <-time.After(drainTimeout):
				}
			}
			err = context.Canceled
		case <-linger:
			if !toServer.active() && !toClient.active() {
				err = context.DeadlineExceeded
			}
		}
		if linger = time.After(lingerTimeout); err != nil {
			orderly = false
			if interrupt(); model != nil {
				x.agent.cancel() // either side may be waiting for a person or for tokens
			}
		}
	}
	return orderly
}

func (x *exchange) copyToClient(dst io.Writer, src *bufio.Reader, framed, extended bool) error {
	switch {
	case !framed:
		return x.masker.Copy(dst, src, true)
	case x.masker == nil:
		return websocket.Copy(dst, src, false, extended)
	}
	return websocket.Filter(dst, src, func(dst io.Writer, message io.Reader) error { return x.masker.Copy(dst, message, false) })
}

// blame has an exchange's end logged as a denial, if the gateway is what ended it.
func (x *exchange) blame(side string, err error) {
	if fault, ok := errors.AsType[websocket.Error](err); ok {
		x.stop(forbidden(record.RuleTunnel, "%s broke the WebSocket protocol: %v", side, fault))
	} else if failure, ok := errors.AsType[*upstream.Error](err); ok && failure.Denied {
		x.stop(forbidden(failure.Rule, "%s", failure.Reason))
	}
}

// checked is the way from a tunnel's client to its server.
type checked struct {
	x      *exchange
	server io.Writer
}

func (c checked) Write(p []byte) (int, error) {
	if c.x.http1 != nil { // in HTTP/2 the bytes come through the request's body, which counts them
		c.x.countSent(len(p))
	}
	if err := c.x.recheck(); err != nil {
		return 0, err
	}
	return c.server.Write(p)
}

// watched is one direction of a tunnel.
type watched struct {
	x                      *exchange
	dst                    io.Writer
	flush                  func() error // may be nil
	writing, wrote, failed atomic.Bool
}

func (w *watched) Write(p []byte) (int, error) {
	if w.x.cut.Load() != nil {
		return 0, net.ErrClosed
	}
	w.writing.Store(true)
	n, err := w.dst.Write(p)
	if err == nil && w.flush != nil {
		err = w.flush()
	}
	w.failed.Store(err != nil)
	w.wrote.Store(true)
	w.writing.Store(false)
	return n, err
}

// active reports whether bytes have moved since the last call, or wait to be taken.
func (w *watched) active() bool { return w.writing.Load() || w.wrote.Swap(false) }
