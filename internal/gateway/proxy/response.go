package proxy

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/gateway/mask"
	"github.com/zariba-sandbox/zariba/internal/gateway/record"
)

// smallBody is the size up to which a body of known length goes out with its header.
const smallBody = 4 << 10

// hopByHop lists the headers that describe one connection and not the message.
var hopByHop = []string{"Connection", "Proxy-Connection", "Keep-Alive", "Te", "Transfer-Encoding", "Upgrade", "Http2-Settings"}

func dropHopByHop(header http.Header) {
	for _, name := range tokens(header, "Connection") {
		header.Del(name)
	}
	for _, name := range hopByHop {
		delete(header, name)
	}
}

// copyMasked adds src to dst, with prefix before each name.
func copyMasked(dst, src http.Header, prefix string, masker *mask.Masker) {
	for name, values := range src {
		if masker.ContainsFold(name) {
			continue
		}
		for _, value := range values {
			dst[prefix+name] = append(dst[prefix+name], masker.String(value))
		}
	}
}

// dropBodyHeaders removes what is no longer true of a body that was decoded or edited.
func dropBodyHeaders(header http.Header) {
	for _, name := range []string{"Content-Encoding", "Content-Length", "Content-Md5", "Content-Digest", "Repr-Digest", "Digest"} {
		delete(header, name)
	}
}

func hasBody(method string, resp *http.Response) bool {
	return method != http.MethodHead && resp.ContentLength != 0 &&
		resp.StatusCode != http.StatusNoContent && resp.StatusCode != http.StatusNotModified
}

// inspect decides how a response is scanned. It returns the codings to undo, or why
// the response must not reach the sandbox.
func (x *exchange) inspect(resp *http.Response) (codings []string, problem *refusal) {
	if resp.StatusCode < 200 || resp.StatusCode > 999 {
		return nil, &refusal{http.StatusBadGateway, record.RuleUpstream, "the server switched protocols or sent an invalid status"}
	}
	if resp.StatusCode == http.StatusUnauthorized && x.flow.secure && x.flow.proxy.config.Replay == nil {
		x.scope.Rejected(x.r.Header, x.target.query)
	}
	if x.masker == nil || !hasBody(x.r.Method, resp) {
		return nil, nil
	}
	codings = contentCodings(resp.Header)
	decodable := len(codings) <= maxCodings && !slices.ContainsFunc(codings, func(c string) bool { return !isDecodable(c) })
	partial := resp.StatusCode == http.StatusPartialContent
	if !x.scope.Entrusted() {
		// This host was given no secret. A coding that the client did not ask for is part
		// of a stored file, whose checksum the client may test, so it stays.
		if !decodable || partial || slices.ContainsFunc(codings, func(c string) bool { return !accepts(x.r.Header, c) }) {
			return nil, nil
		}
		return codings, nil
	}
	compressed := func(name string) bool {
		return slices.ContainsFunc(tokens(resp.Header, name), func(c string) bool { return c != "identity" })
	}
	var what string
	switch {
	case !decodable:
		what = "a Content-Encoding"
	case partial:
		what = "a part of a body"
	case compressed("Grpc-Encoding") || compressed("Connect-Content-Encoding"):
		what = "compressed messages"
	default:
		return x.takeTokens(resp, codings)
	}
	return nil, &refusal{http.StatusBadGateway, record.RuleSecret, "the host holds a secret and sent " + what + " that cannot be scanned for it"}
}

// relay sends a response on to the sandbox. An error means that it is incomplete.
func (x *exchange) relay(resp *http.Response, codings []string) error {
	header := x.w.Header()
	dropHopByHop(resp.Header)
	copyMasked(header, resp.Header, "", x.masker)
	for _, name := range []string{"Content-Type", "Date"} {
		if header[name] == nil {
			header[name] = nil // or net/http makes one up
		}
	}
	for name := range resp.Trailer {
		if !x.masker.ContainsFold(name) {
			header.Add("Trailer", name)
		}
	}
	if len(codings) > 0 {
		dropBodyHeaders(header)
	}
	if hasBody(x.r.Method, resp) && x.masker.Resizes() {
		delete(header, "Content-Length")
	}
	out := flusher{w: x.w, control: http.NewResponseController(x.w)}
	if x.r.ProtoMajor == 1 { // HTTP/2 shares its connection
		out.cork = x.flow.cork
	}
	pass := x.relayPlain
	if x.agent.read {
		pass = x.relayAnswer
	}
	if err := pass(out, resp, codings); err != nil {
		return err
	}
	// The trailers come with the end of the body, which a decoder may have stopped short of.
	if _, err := io.CopyN(io.Discard, resp.Body, smallBody); !errors.Is(err, io.EOF) {
		return errors.Join(errors.New("the body does not end where it should"), err)
	}
	for name := range resp.Trailer {
		delete(header, name) // or net/http repeats a header of that name as a trailer
	}
	copyMasked(header, resp.Trailer, http.TrailerPrefix, x.masker)
	return nil
}

// relayPlain passes on the header and the body of a response that nobody reads.
func (x *exchange) relayPlain(out flusher, resp *http.Response, codings []string) error {
	x.writeHeader(resp.StatusCode)
	body := hasBody(x.r.Method, resp)
	// A gRPC error is a header that ends the stream, which a flush would split in two.
	if body && (resp.ContentLength < 0 || resp.ContentLength > smallBody) || len(resp.Trailer) > 0 {
		if err := out.control.Flush(); err != nil {
			return err
		}
	}
	if !body {
		return nil
	}
	return x.relayBody(out, resp, codings)
}

// decoded returns a body with its codings undone. Call done when it has been read.
func (x *exchange) decoded(resp *http.Response, codings []string) (body io.Reader, done func(), err error) {
	if len(codings) == 0 {
		return resp.Body, func() {}, nil
	}
	heavy := slices.ContainsFunc(codings, isHeavy)
	if heavy {
		select {
		case x.flow.proxy.decoders <- struct{}{}:
		case <-resp.Request.Context().Done():
			return nil, nil, resp.Request.Context().Err()
		}
	}
	var decoders []io.Closer
	done = func() {
		for _, d := range slices.Backward(decoders) {
			_ = d.Close() // its errors have come from Read
		}
		if heavy {
			<-x.flow.proxy.decoders
		}
	}
	body = resp.Body
	for _, coding := range slices.Backward(codings) {
		decoder, err := decode(body, coding)
		if err != nil {
			done()
			return nil, nil, err
		}
		body, decoders = decoder, append(decoders, decoder)
	}
	return body, done, nil
}

func (x *exchange) relayBody(out io.Writer, resp *http.Response, codings []string) error {
	body, done, err := x.decoded(resp, codings)
	if err != nil {
		return err
	}
	defer done()
	kind := resp.Header.Get("Content-Type")
	eager := strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect+")
	if x.r.ProtoMajor == 2 && resp.ContentLength > 4*fullRecord { // a stream has no length
		frames := &framer{next: out}
		return errors.Join(x.masker.Copy(frames, body, eager), frames.flush())
	}
	return x.masker.Copy(out, body, eager)
}

// flusher sends each write at once.
type flusher struct {
	w       io.Writer
	control *http.ResponseController
	cork    *cork // may be nil
}

func (f flusher) Write(p []byte) (n int, err error) {
	if f.cork != nil {
		f.cork.hold()
		defer func() { err = errors.Join(err, f.cork.release()) }()
	}
	if n, err = f.w.Write(p); err == nil {
		err = f.control.Flush()
	}
	return n, err
}
